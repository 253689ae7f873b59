"""Commits the `videos` table while a run detects. This repeats all night, so it makes as few requests as it can."""

from collections.abc import Collection, Mapping
from typing import Any

from fishray.pipeline.moves import commit_videos
from fishray.results.label_transfer import has_detached_labels
from fishray.results.manifest import Manifest, invalidate_sequences
from fishray.results.store import Results
from fishray.results.transaction import Transaction, mark_stale
from fishray.results.videos import Video, read_videos, write_videos


class ProgressCommitter:
    """The caller holds the lease, so what the first commit reads changes only through later ones."""

    def __init__(self, results: Results, settings: Mapping[str, Any]) -> None:
        self._results, self._settings = results, settings
        self._sequence_ids: dict[str, str] | None = None  # as committed, by video ID
        self._tracked_ids, self._has_detached_labels = set[str](), False

    def commit_rows(self, rows: Mapping[str, Video], finished: Collection[Video], arrived_ids: Collection[str]) -> None:
        """The sequences of `finished` count as untracked until the run tracks them."""
        results = self._results
        if self._sequence_ids is None:
            mark_stale(results)
            self._sequence_ids = {video.video_id: video.sequence_id for video in read_videos(results)}
            self._tracked_ids = set(Manifest.from_results(results).tracks_keys)
            self._has_detached_labels = has_detached_labels(results)
        invalidate_sequences(results, stale_ids := self._tracked_ids & {video.sequence_id for video in finished})
        self._tracked_ids -= stale_ids
        sequence_ids = {video_id: video.sequence_id for video_id, video in rows.items()}
        if sequence_ids != self._sequence_ids or (arrived_ids and self._has_detached_labels):  # Labels may move.
            commit_videos(results, Transaction(results), rows, self._settings, (), arrived_ids)
        else:
            write_videos(results, rows.values(), self._settings)
        self._sequence_ids = sequence_ids
