"""Writes `labels` and `label_ranges`, which contain a video's imported labels overlaid with its reviewed frames.

While a video has reviewed frames, `edits/imported/` keeps a backup of its imported files. These tables have a separate,
brief lease, so that edits can update them while a run holds the lease on the rest of the directory.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.results.edit_log import EditLogReference
from fishray.results.lease import acquire_lease
from fishray.results.store import Results, get_stored_settings, read_parquet
from fishray.results.videos import Video
from fishray.schemas import SCHEMAS
from fishray.storage.files import map_io
from fishray.storage.location import Location

LABEL_TABLES = ("labels", "label_ranges")
PEAKS_ONLY = "peaks_only"  # metadata key of `label_ranges`: the range was watched, but only peak frames were labelled
_WITH_REVIEW = "with_review"  # metadata key of a file that includes reviewed frames

FrameNumbers = NDArray[np.int64]


def is_labelled(results: Results, video: Video) -> bool:
    """Return whether `video` has fully labelled ranges. Peak-only labels can be counted, but cannot score a tracker."""
    exists = results.get_file("label_ranges", video.video_id).has_file()
    return exists and PEAKS_ONLY not in results.read_settings("label_ranges", video.video_id)


def select_labelled_videos(results: Results, videos: Iterable[Video], peaks_only: bool = False) -> list[Video]:
    """Return the `videos` with fully labelled ranges, or those with peak-only ones. Unlabelled ones cost no request."""
    file_names = {file.name for file, _ in (results.root / "label_ranges").iter_children()}
    listed = [video for video in videos if results.get_file("label_ranges", video.video_id).name in file_names]
    settings = map_io(lambda video: results.read_settings("label_ranges", video.video_id), listed, results.root)
    return [video for video, stored in zip(listed, settings, strict=True) if (PEAKS_ONLY in stored) == peaks_only]


def build_range_rows(video: Video, frames: FrameNumbers) -> pa.Table:
    starts, stops = np.setdiff1d(frames, frames + 1), np.setdiff1d(frames + 1, frames)
    return pa.table({"video_id": pa.repeat(video.video_id, len(starts)), "start_frame": starts, "stop_frame": stops})


def find_imported_file(results: Results, table: str, video_id: str) -> Location | None:
    is_overlaid = _WITH_REVIEW in results.read_settings(table, video_id)
    file = _get_backup_file(results, table, video_id) if is_overlaid else results.get_file(table, video_id)
    return file if file.has_file() else None


def read_imported_settings(results: Results, table: str, video_id: str) -> dict[str, Any] | None:
    file = find_imported_file(results, table, video_id)
    return get_stored_settings(read_parquet(file, [])) if file else None


def read_imported(results: Results, table: str, video_id: str) -> pa.Table:
    file = find_imported_file(results, table, video_id)
    return read_parquet(file) if file else SCHEMAS[table].empty_table()


def write_imported(
    results: Results, video_id: str, labels: pa.Table, ranges: pa.Table | None, settings: Mapping[str, Any]
) -> None:
    """Delete the ranges first and write them last, so that an interrupted import marks no frame as fully labelled."""
    results.confirm_lease()
    with lock_label_tables(results) as tables:
        tables.mark_stale(video_id)
        results.get_file("label_ranges", video_id).delete()
        results.write_table("labels", video_id, labels, settings)
        if ranges is not None:
            results.write_table("label_ranges", video_id, ranges, settings)


def read_applied_revisions(results: Results) -> dict[str, str | None]:
    """Return the edit revision that each video's label tables include, by video ID. None means unknown."""
    try:
        return json.loads(_get_revisions_file(results).read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def get_expected_revisions(edit_logs: Mapping[str, EditLogReference]) -> dict[str, str | None]:
    return {video_id: log.revision for log in edit_logs.values() for video_id in log.video_keys}


@contextlib.contextmanager
def lock_label_tables(results: Results) -> Iterator["LabelTables"]:
    writer = Results(results.root.url)  # A lease attaches to one `Results`, and the caller's may already have one.
    with acquire_lease(writer, brief=True, scope="labels-lease"):
        yield LabelTables(writer)


class LabelTables:
    def __init__(self, results: Results) -> None:
        self._results, self.revisions = results, read_applied_revisions(results)

    def mark_stale(self, video_id: str) -> None:
        if video_id in self.revisions:
            self.write_revisions(self.revisions | {video_id: None})

    def write_revisions(self, revisions: dict[str, str | None]) -> None:
        if revisions != self.revisions:
            _get_revisions_file(self._results).write(json.dumps(revisions, indent=1).encode())
            self.revisions = revisions

    def write_overlay(self, video_id: str, labels: pa.Table, ranges: pa.Table) -> None:
        """Back up the imported files, and write the tables that combine imported and reviewed labels."""
        for table, content in zip(LABEL_TABLES, (labels, ranges), strict=True):
            backup = _get_backup_file(self._results, table, video_id)
            if (imported := find_imported_file(self._results, table, video_id)) is None:
                backup.delete()
            elif imported != backup:
                backup.write(imported.read())
            self._results.write_table(table, video_id, content, {_WITH_REVIEW: True})

    def remove_overlay(self, video_id: str) -> None:
        """Restore the imported files, or delete the tables if nothing was imported."""
        for table in reversed(LABEL_TABLES):
            backup = _get_backup_file(self._results, table, video_id)
            if (imported := find_imported_file(self._results, table, video_id)) is None:
                self._results.get_file(table, video_id).delete()
            elif imported == backup:
                self._results.get_file(table, video_id).write(backup.read())
            backup.delete()


def _get_backup_file(results: Results, table: str, video_id: str) -> Location:
    return results.edits_directory / "imported" / table / results.get_file(table, video_id).name


def _get_revisions_file(results: Results) -> Location:
    return results.edits_directory / "in-labels.json"
