"""Accumulates the annotations that one edit adds and removes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.corrections.box_table import (
    TRACKER_BOX_ID,
    UNSAVED_ID,
    AnnotationKind,
    BoxTable,
    IntArray,
    decode_frame_keys,
)
from fishray.corrections.overlay import CorrectedSequence, find_duplicate_pairs
from fishray.errors import UsageError
from fishray.results.columns import collect_class_names
from fishray.results.videos import Video
from fishray.reviewing.requests import (
    Corners,
)


class EditBuilder:
    """Accumulates one edit. `rows` arguments index `self.rows`; each row may be updated at most once."""

    def __init__(self, corrected: CorrectedSequence, max_tracker_id: int) -> None:
        self.corrected, self.frame_index, self.rows = corrected, corrected.frame_index, corrected.rows
        self._is_replaced = np.zeros(len(self.rows), np.bool_)
        self._is_review_removed = np.zeros(len(corrected.reviewed_frames), np.bool_)
        self._added = self.rows[:0]
        self._next_id = max(int(self.rows.track_ids.max(initial=0)), max_tracker_id) + 1

    def get_frame_key(self, step: int) -> int:
        if step >= len(self.frame_index):
            raise UsageError(f"the sequence has only {len(self.frame_index):,} analysed frames")
        return int(self.frame_index.frame_keys[step])

    def clip_box(self, step: int, box: Corners) -> Corners:
        """Return the part of `box` that is inside the frame; raise `UsageError` if there is none."""
        video = self.frame_index.chapters[int(decode_frame_keys(np.array(self.get_frame_key(step)))[0])]
        x1, y1, x2, y2 = np.clip(box, 0, [video.width or np.inf, video.height or np.inf] * 2).tolist()
        if x2 <= x1 or y2 <= y1:
            raise UsageError("the box has no area inside the frame")
        return x1, y1, x2, y2

    def find_track_rows(self, *track_ids: int) -> IntArray:
        """Return the rows of `track_ids` in frame order, including deleted boxes."""
        rows = np.flatnonzero(np.isin(self.rows.track_ids, track_ids))
        for missing in set(track_ids) - set(np.unique(self.rows.track_ids[rows]).tolist()):
            raise UsageError(f"there is no track {missing}")
        return rows

    def filter_animal_rows(self, rows: IntArray) -> IntArray:
        return rows[self.rows.kinds[rows] == AnnotationKind.ANIMAL]

    def require_animal_rows(self, track_id: int) -> IntArray:
        """Return the track's rows that are not deleted; raise `UsageError` if there is none."""
        if not len(rows := self.filter_animal_rows(self.find_track_rows(track_id))):
            raise UsageError(f"track {track_id} is deleted; accept it to restore it")
        return rows

    def get_class_name(self, track_id: int) -> str | None:
        return self.rows.class_names[self.require_animal_rows(track_id)[0]]

    def allocate_track_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def add_annotations(self, steps: IntArray, **columns: Any) -> None:
        self._added += self.frame_index.make_annotations(steps, **columns)

    def update_rows(self, rows: IntArray, **columns: Any) -> None:
        """Replace `rows` with annotations that have the values in `columns`. Tracker boxes become annotations."""
        self._is_replaced[rows] = True
        annotations = self.rows[rows]
        spans = self.frame_index.spans.take(self.frame_index.find_steps(annotations.frame_keys), mode="clip")
        spans = np.where(annotations.annotation_ids == TRACKER_BOX_ID, spans, annotations.spans)
        self._added += annotations.replace_columns(spans=spans, **columns)

    def delete_rows(self, rows: IntArray, kind: AnnotationKind) -> None:
        """Annotate `rows` as `kind`. For `NO_BOX`, a drawn box that replaced no tracker box is removed instead."""
        is_drawn = np.isnan(self.rows.original_boxes[rows, 0]) & (kind == AnnotationKind.NO_BOX)
        self._is_replaced[rows[is_drawn]] = True
        self.update_rows(rows[~is_drawn], kinds=kind, checked=True)

    def pin_rows(self, rows: IntArray) -> None:
        """Store the tracker's boxes in `rows` unchanged, so that they and their track ids survive re-tracking."""
        self.update_rows(rows[(self.rows.annotation_ids[rows] == TRACKER_BOX_ID) & ~self._is_replaced[rows]])

    def remove_reviews(self, is_removed: NDArray[np.bool_]) -> None:
        self._is_review_removed |= is_removed

    def build_edit(self) -> tuple[BoxTable, IntArray]:
        """Return the annotations to add, and the ids of the annotations to remove."""
        if not (len(self._added) or self._is_replaced.any() or self._is_review_removed.any()):
            raise UsageError("this edit changes nothing")
        self._pin_overlapping_rows()
        added = self._added.replace_columns(exclusive=self._added.checked)
        rows, reviewed = self.rows, self.corrected.reviewed_frames
        unsaved = rows[(rows.annotation_ids == UNSAVED_ID) & ~self._is_replaced]
        unsaved += reviewed[(reviewed.annotation_ids == UNSAVED_ID) & ~self._is_review_removed]
        replaced_ids = rows.annotation_ids[self._is_replaced]
        review_ids = reviewed.annotation_ids[self._is_review_removed]
        removed_ids = np.r_[replaced_ids, review_ids, self.corrected.superseded_ids]
        return added + unsaved, removed_ids[removed_ids > 0]

    def _pin_overlapping_rows(self) -> None:
        """Pin the tracker's boxes that overlap a checked or deleted box.

        Another tracker's duplicate of a checked box can then be told from its neighbour, and the animal under a deleted
        duplicate keeps a box even if another tracker chooses the deleted one.
        """
        edited = self._added[self._added.checked & (self._added.kinds != AnnotationKind.REVIEWED_FRAME)]
        self.pin_rows(np.unique(find_duplicate_pairs(self.rows, edited.sort_by_frame())[0]))


class EditResult(NamedTuple):
    description: str
    track: int | None = None  # for the client to select
    step: int | None = None  # for the client to seek to


def describe_tracks(track_ids: list[int]) -> str:
    return f"track {track_ids[0]}" if len(track_ids) == 1 else f"{len(track_ids):,} tracks"


def describe_frame(key: int) -> str:
    return f"frame {decode_frame_keys(np.array(key))[1]}"


def get_default_class_name(chapters: list[Video]) -> str | None:
    """Return the class of an unnamed animal: the model's, if it has only one."""
    names = collect_class_names(chapters)
    return names[0] if len(names) == 1 else None
