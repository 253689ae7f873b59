"""LRU cache of open sequences, shared by all clients."""

import threading
import unicodedata
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fishray.classification.class_list import ClassList, add_class, rename_class, validate_class_name
from fishray.corrections.corrected_tracks import find_confirmed_frames
from fishray.corrections.review_status import read_summed_scores, review_classes
from fishray.deployments.observations import CountTask, DeploymentObservations, VideoObservations
from fishray.deployments.sheets import Sheets
from fishray.errors import FishrayError, UsageError
from fishray.formats.tabular.cells import normalize_class_name
from fishray.pipeline.count import CountPlan
from fishray.pipeline.track import get_video_fingerprints
from fishray.results.columns import collect_class_names
from fishray.results.edit_log import EDIT_REVISIONS, EditConflictError, EditLogReference, find_edit_logs, get_revisions
from fishray.results.labels import read_imported_settings
from fishray.results.manifest import Manifest
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.reviewing.editing.builder import EditResult
from fishray.reviewing.requests import (
    AddedBox,
    ConfirmFrameAction,
    EditAction,
    EditRequest,
    HistoryAction,
    SetBoxAction,
    SetClassAction,
)
from fishray.reviewing.responses import DeploymentReview, build_overview, map_frames_to_steps
from fishray.reviewing.sequence import ReviewSequence, can_review, is_analysed
from fishray.storage.files import compute_digest
from fishray.storage.location import get_version

_MAX_OPEN_SEQUENCES, _MIN_OPEN_SEQUENCES, _MAX_OPEN_BOXES = 8, 3, 4_000_000


@dataclass(frozen=True)
class OpenSequence:
    """A sequence, with the inputs for counting the deployments that contain it."""

    results: Results
    sequence: ReviewSequence
    tasks: list[CountTask]
    is_counted: bool  # False for a rig's second camera; `tasks` then counts the sequence in isolation
    sibling_observations: dict[str, list[VideoObservations]]  # by id, for the deployments' other sequences
    sibling_confirmed_frames: dict[str, list[list[int]]]
    class_names: list[str]  # for completion
    summed_scores: dict[str, NDArray[np.float64]] = field(default_factory=dict)  # by deployment; edits keep it

    @property
    def deployment_rows(self) -> list[dict[str, Any]]:
        name, deployment = self.sequence.chapters[0].sequence_id, self.tasks[0].deployment
        return [item.values | {"sequence_id": name} for item in deployment.counted_sequences]

    @cached_property
    def reviews(self) -> list[DeploymentReview]:
        return list(map(self._review_deployment, self.tasks))

    @cached_property
    def overview(self) -> dict[str, Any]:
        overview = build_overview(self.sequence, self.reviews)
        names = dict.fromkeys([*self.class_names, *(row["class_name"] for row in overview["counts"])])
        return overview | {"classNames": list(filter(None, names))}

    @property
    def has_overview(self) -> bool:
        return "overview" in vars(self)

    def read_observations(self, task: CountTask) -> DeploymentObservations:
        def read_sequence(_: Results, chapters: list[Video]) -> list[VideoObservations]:
            name = chapters[0].sequence_id if chapters else ""
            is_current = name == self.sequence.chapters[0].sequence_id
            return (
                self.sequence.get_observations(task.source) if is_current else self.sibling_observations.get(name, [])
            )

        return task.read_observations(self.results, read_sequence)

    def _review_deployment(self, task: CountTask) -> DeploymentReview:
        observations, name = self.read_observations(task), task.deployment.name
        if name not in self.summed_scores:
            self.summed_scores[name] = read_summed_scores(self.results, observations)
        confirmed_frames = self.sibling_confirmed_frames | find_confirmed_frames(self.sequence.corrected)
        classes = review_classes(observations, self.summed_scores[name], confirmed_frames)
        return DeploymentReview(observations, classes, map_frames_to_steps(observations, self.sequence.frame_index))


class SequenceCache:
    def __init__(self, results: Results) -> None:
        self.results, self._lock = results, threading.RLock()
        self._entries: OrderedDict[str, OpenSequence] = OrderedDict()
        self._snapshot: ResultsSnapshot | None = None

    def get_snapshot(self) -> "ResultsSnapshot":
        """Reuse the last snapshot while its tables are unchanged, because planning a large campaign is slow."""
        versions = [_get_table_version(self.results, table) for table in ("videos", "deployments")]
        if not self._snapshot or self._snapshot.versions != versions or None in versions:
            self._snapshot = ResultsSnapshot(self.results, versions)
        return self._snapshot

    def get_sequence(self, name: str) -> OpenSequence:
        """Return the cached entry without checking storage, or load it."""
        return self._entries.get(name) or self.load_sequence(name)

    def load_sequence(self, name: str) -> OpenSequence:
        """Reload from storage. While a run is replacing the sequence's tracks, return the cached entry."""
        with self._lock:
            snapshot, cached = self.get_snapshot(), self._entries.get(name)
            if cached and not snapshot.is_ready(name):
                return cached
            entry = self._entries[name] = snapshot.load_sequence(name, cached.sequence if cached else None)
            self._entries.move_to_end(name)
            while self._is_over_capacity():
                self._entries.popitem(last=False)
            return entry

    def apply_edit(self, request: EditRequest) -> tuple[OpenSequence, EditResult]:
        """Raise `EditConflictError` if `request.revision` is not the sequence's current revision."""
        with self._lock:
            entry, edit = self.get_sequence(request.sequence), request.edit
            if entry.sequence.revision != request.revision:
                raise EditConflictError
            edit, names = self._resolve_class_names(entry, edit)
            if isinstance(edit, HistoryAction):
                sequence, result = entry.sequence.apply_history_action(edit.action)
            else:
                sequence, result = entry.sequence.apply_edit(edit)
            entry = self._entries[request.sequence] = replace(entry, sequence=sequence)
            if names - {None, *entry.class_names}:  # Its count tasks hold the previous class list.
                entry = self.load_sequence(request.sequence)
            return entry, result

    def _resolve_class_names(
        self, entry: OpenSequence, edit: EditAction | HistoryAction
    ) -> tuple[EditAction | HistoryAction, set[str | None]]:
        """Return `edit` with the class list's spelling of each name, and those names."""

        def resolve_name[Named: SetClassAction | SetBoxAction | AddedBox](item: Named) -> Named:
            if item.class_name is None or item.class_name in entry.class_names:
                return item
            name = self._store_class_name(entry, item, item.class_name)
            return cast(Named, item.model_copy(update={"class_name": name}))

        if isinstance(edit, ConfirmFrameAction):
            added = list(map(resolve_name, edit.added))
            return edit.model_copy(update={"added": added}), {box.class_name for box in added}
        if isinstance(edit, SetClassAction | SetBoxAction):
            named = resolve_name(edit)
            return named, {named.class_name}
        return edit, set()

    def _store_class_name(self, entry: OpenSequence, edit: object, text: str) -> str:
        """Return the listed spelling of `text`. Retyping the name that tracks already have changes that spelling."""
        name, text = add_class(self.results, text), validate_class_name(unicodedata.normalize("NFC", text))
        is_respelling = text != name and normalize_class_name(text) == normalize_class_name(name)
        if isinstance(edit, SetClassAction) and is_respelling:
            rows, class_list = entry.sequence.corrected.rows, ClassList.from_results(self.results)
            stored_names = set(rows.class_names[np.isin(rows.track_ids, edit.tracks)].tolist())
            if name in class_list.names and set(map(class_list.resolve_name, stored_names)) == {name}:
                return rename_class(self.results, name, text)
        return name

    def _is_over_capacity(self) -> bool:
        box_count = sum(len(entry.sequence.tracked) for entry in self._entries.values())
        return len(self._entries) > (_MIN_OPEN_SEQUENCES if box_count > _MAX_OPEN_BOXES else _MAX_OPEN_SEQUENCES)


class ResultsSnapshot:
    """The videos, manifest and deployments of a results directory, read once."""

    def __init__(self, results: Results, versions: list[str | None]) -> None:
        self._results, self.videos, self._manifest = results, read_videos(results), Manifest.from_results(results)
        self.sequences, self.versions = by_sequence(self.videos), versions

    @cached_property
    def plan(self) -> CountPlan:
        return self._build_plan(self.videos, Sheets.from_results(self._results))

    def includes_all_edits(self) -> bool:
        """Whether the count tables are finished, and include every edit that is stored now."""
        revisions = get_revisions(find_edit_logs(self._results, self.videos))
        return bool(self._manifest.finished_digest) and self._manifest.settings.get(EDIT_REVISIONS, {}) == revisions

    def is_ready(self, name: str) -> bool:
        return can_review(self.sequences.get(name, []), name in self._manifest.tracks_keys)

    def load_sequence(self, name: str, cached: ReviewSequence | None) -> OpenSequence:
        if name not in self.sequences:
            raise UsageError(f"there is no sequence '{name}'")
        if not self.is_ready(name):
            raise FishrayError(f"{name} has no tracks to review yet; see `fishray status`")
        edit_logs = find_edit_logs(self._results, self.videos)
        tasks = _create_tasks(replace(self.plan), name)  # The copy reads the labels and classes again.
        observations, confirmed_frames = {}, dict[str, list[list[int]]]()
        for task in tasks:
            for other in filter(self.is_ready, {video.sequence_id for video in task.deployment.videos} - {name}):
                sibling = self._read_sequence(other, edit_logs.get(other))
                observations[other] = sibling.get_observations(task.source)
                confirmed_frames |= find_confirmed_frames(sibling.corrected)
        return OpenSequence(
            self._results,
            self._read_sequence(name, edit_logs.get(name), cached),
            tasks or _create_tasks(self._build_plan(self.sequences[name], Sheets([], [], [])), name),
            bool(tasks),
            observations,
            confirmed_frames,
            [*filter(None, collect_class_names(self.sequences[name])), *ClassList.from_results(self._results).names],
        )

    def _build_plan(self, videos: list[Video], sheets: Sheets) -> CountPlan:
        return CountPlan.from_sheets(self._results, videos, sheets, self._manifest.count_settings)

    def _read_sequence(
        self, name: str, edit_log: EditLogReference | None, cached: ReviewSequence | None = None
    ) -> ReviewSequence:
        chapters = self.sequences[name]
        edit_log = edit_log or EditLogReference.create_empty(chapters)
        imports = [read_imported_settings(self._results, "labels", video.video_id) for video in chapters]
        paths = [video.path for video in chapters]
        tracks_key = self._manifest.tracks_keys[name] if is_analysed(chapters) else None
        digest = compute_digest(tracks_key, get_video_fingerprints(chapters), paths, imports)
        if cached and (cached.source_digest, cached.history.lengths) == (digest, edit_log.log_lengths):
            return cached
        return ReviewSequence.from_results(self._results, chapters, edit_log, digest)


def _create_tasks(plan: CountPlan, sequence_id: str) -> list[CountTask]:
    return [
        plan.create_task(deployment)
        for deployment in plan.deployments
        if any(item.sequence_id == sequence_id for item in deployment.counted_sequences)
    ]


def _get_table_version(results: Results, table: str) -> str | None:
    try:
        return get_version(results.get_file(table).get_info())
    except FileNotFoundError:
        return None
