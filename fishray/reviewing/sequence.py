"""A sequence under review with its edit history, and statistics of its tracks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fishray.corrections.box_table import (
    AnalysedFrameIndex,
    AnnotationKind,
    BoxTable,
    IntArray,
    decode_frame_keys,
    encode_annotations,
    is_in_sorted,
)
from fishray.corrections.corrected_tracks import (
    build_corrected_table,
    find_edited_frames,
    get_active_annotations,
    read_tracked_boxes,
)
from fishray.corrections.overlay import CorrectedSequence, apply_annotations
from fishray.corrections.reviewed_labels import ImportedLabels, merge_reviewed_frames
from fishray.deployments.observations import (
    CountSource,
    VideoObservations,
    build_labelled_observations,
    build_tracked_observations,
    select_detected_boxes,
)
from fishray.errors import UsageError
from fishray.results.edit_log import ANNOTATION_SCHEMA, EditHeader, EditHistory, EditLogReference
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.reviewing.editing.actions import apply_action
from fishray.reviewing.editing.builder import EditBuilder, EditResult
from fishray.reviewing.requests import EditAction
from fishray.storage.files import compute_digest

_UNANALYSED_FPS = 5  # the rate at which a video without detections is shown and labelled


def is_analysed(chapters: list[Video]) -> bool:
    return any(video.has_detections and video.frames_analysed for video in chapters)


def can_review(chapters: list[Video], has_tracks: bool) -> bool:
    """An analysed sequence needs current tracks. Any other needs a video file that has been indexed."""
    if is_analysed(chapters):
        return has_tracks
    return any(video.size_bytes and video.fps and video.frames_expected for video in chapters)


@dataclass(frozen=True)
class ReviewSequence:
    source_digest: str  # of all inputs except the edits
    frame_index: AnalysedFrameIndex
    tracked: BoxTable
    imported: ImportedLabels
    history: EditHistory
    sliced_annotations: BoxTable | None = None  # replaces those of `history` in the result of `slice_steps`

    @classmethod
    def from_results(
        cls, results: Results, chapters: list[Video], edit_log: EditLogReference, source_digest: str
    ) -> Self:
        if len(index := AnalysedFrameIndex.from_results(results, chapters)):
            tracked = read_tracked_boxes(results, chapters)
        else:
            index = AnalysedFrameIndex.from_video_files(results, chapters, _UNANALYSED_FPS)
            tracked = index.make_annotations(index.frame_keys[:0])
        imported, history = ImportedLabels.from_results(results, chapters), EditHistory.from_results(results, edit_log)
        return cls(source_digest, index, tracked, imported, history)

    @property
    def chapters(self) -> list[Video]:
        return self.frame_index.chapters

    @property
    def revision(self) -> str:
        return compute_digest(self.source_digest, self.history.lengths)

    @cached_property
    def annotations(self) -> BoxTable:
        sliced = self.sliced_annotations
        return get_active_annotations(self.history, self.chapters) if sliced is None else sliced

    @cached_property
    def corrected(self) -> CorrectedSequence:
        return apply_annotations(self.tracked, self.annotations, self.frame_index)

    def slice_steps(self, start: int, stop: int) -> Self:
        """Return an interval of the sequence, for counting only."""
        index = self.frame_index.slice_steps(start, stop)
        tracked, annotations = (
            boxes[boxes.find_frame_slice(*index.frame_keys[[0, -1]])] for boxes in (self.tracked, self.annotations)
        )
        return replace(self, frame_index=index, tracked=tracked, sliced_annotations=annotations)

    def apply_edit(self, action: EditAction) -> tuple[Self, EditResult]:
        """Store the edit durably, then return the updated sequence."""
        builder = EditBuilder(self.corrected, int(self.tracked.track_ids.max(initial=0)))
        result = apply_action(builder, action, self.imported)
        rows = encode_annotations(*builder.build_edit(), self.chapters, self.history.video_keys)
        header: EditHeader = {"action": action.action, "description": result.description}
        if step := getattr(action, "step", None):
            header["sequence_time_s"] = float(self.frame_index.sequence_times_s[step])
        return replace(self, history=self.history.append_edit(rows, header)), result

    def apply_history_action(self, action: str) -> tuple[Self, EditResult]:
        """Append an "undo" or "redo" `action` to the history, as an edit without annotations."""
        if not (target := self.history.get_next_edit(action)):
            raise UsageError(f"there is nothing to {action}")
        number, header = target
        description = f"{action.capitalize()}ne: {header['description']}"
        time_s = header.get("sequence_time_s")
        step = None if time_s is None else int(np.abs(self.frame_index.sequence_times_s - time_s).argmin())
        result = EditResult(description, step=step)
        header = {"action": action, f"{action}es": number, "description": description, "videos": header["videos"]}
        return replace(self, history=self.history.append_edit(ANNOTATION_SCHEMA.empty_table(), header)), result

    def get_observations(self, source: CountSource) -> list[VideoObservations]:
        """Return the observations that counting would read if the tables were up to date."""
        if source not in self._observation_cache:
            iterate = self._iter_track_observations if source == "tracks" else self._iter_label_observations
            self._observation_cache[source] = list(iterate())
        return self._observation_cache[source]

    @cached_property
    def _observation_cache(self) -> dict[CountSource, list[VideoObservations]]:
        return {}

    def _iter_track_observations(self) -> Iterator[VideoObservations]:
        index, edited = self.frame_index, find_edited_frames(self.corrected)
        if not is_analysed(self.chapters):
            return
        detected = select_detected_boxes(build_corrected_table(self.corrected))
        chapter_indices, frames = decode_frame_keys(index.frame_keys)
        for chapter in np.unique(chapter_indices).tolist():
            in_chapter = chapter_indices == chapter
            analysed = frames[in_chapter], index.times_s[in_chapter], index.weights_s[in_chapter]
            yield build_tracked_observations(self.chapters[chapter], analysed, detected, edited)

    def _iter_label_observations(self) -> Iterator[VideoObservations]:
        imported = self.imported
        merged = {video.video_id: tables for video, *tables in merge_reviewed_frames(imported, self.annotations)}
        for chapter, video in enumerate(self.chapters):
            labels, ranges = merged.get(video.video_id, (imported.labels[chapter], imported.ranges[chapter]))
            if video.fps:
                yield build_labelled_observations(video, labels, ranges, imported.has_only_peaks(chapter))


@dataclass(frozen=True)
class TrackStatistics:
    """Boxes are sorted by track, then by time. `starts` and the properties have one value per track."""

    rows: BoxTable
    order: IntArray  # index of each box in `rows`
    starts: IntArray  # index of each track's first box
    steps: IntArray
    is_counted: NDArray[np.bool_]

    @classmethod
    def from_corrected(cls, corrected: CorrectedSequence) -> Self:
        """Include deleted tracks, so that they can be restored."""
        rows, index = corrected.rows, corrected.frame_index
        has_step = is_in_sorted(rows.frame_keys, index.frame_keys)
        selected = np.flatnonzero((rows.kinds != AnnotationKind.NO_BOX) & has_step)
        by_track = np.argsort(rows.track_ids[selected], kind="stable")
        order, steps = selected[by_track], index.find_steps(rows.frame_keys[selected])[by_track]
        starts = np.flatnonzero(np.diff(rows.track_ids[order], prepend=-1))
        return cls(rows, order, starts, steps, corrected.is_counted[order])

    def reduce_per_track(self, reduction: np.ufunc, values: NDArray) -> NDArray:
        return reduction.reduceat(values, self.starts) if len(self.starts) else values[:0]

    @property
    def ids(self) -> IntArray:
        return self.rows.track_ids[self.order[self.starts]]

    @property
    def lengths(self) -> IntArray:
        return np.diff(self.starts, append=len(self.order))

    @property
    def ends(self) -> IntArray:
        return self.starts + self.lengths - 1

    @property
    def class_names(self) -> NDArray[np.object_]:
        return self.rows.class_names[self.order[self.starts]]

    @property
    def mean_scores(self) -> NDArray[np.float64]:
        """1 for a track without scores, such as a drawn track."""
        scores = self.rows.scores[self.order]
        sums = self.reduce_per_track(np.add, np.nan_to_num(scores))
        counts = self.reduce_per_track(np.add, 1 * np.isfinite(scores))
        return np.where(counts > 0, sums / np.maximum(counts, 1), 1)

    @property
    def states(self) -> NDArray[np.str_]:
        is_deleted = ~self.reduce_per_track(np.logical_or, self.rows.is_animal[self.order])
        is_accepted = self.reduce_per_track(np.logical_and, self.rows.checked[self.order])
        is_scenery = self.reduce_per_track(np.logical_and, self.rows.is_scenery[self.order])
        return np.select([is_deleted, is_accepted, is_scenery], ["deleted", "accepted", "scenery"], "open")

    def to_json(self, class_names: Mapping[int, str | None]) -> list[dict]:
        """`class_names`, by track ID, take precedence over the stored names."""
        columns = {
            "id": self.ids,
            "first": self.steps[self.starts],
            "last": self.steps[self.ends],
            "boxes": self.lengths,
            "score": self.mean_scores.round(2),
            "className": np.array(list(map(class_names.get, self.ids.tolist(), self.class_names)), np.object_),
            "state": self.states,
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
