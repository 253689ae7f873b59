"""Applies review annotations to the tracker's boxes.

Annotations match boxes by frame and IoU, never by track ID, so they remain valid for any tracker and model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fishray.corrections.box_table import (
    UNSAVED_ID,
    AnalysedFrameIndex,
    AnnotationKind,
    BoxOrigin,
    BoxTable,
    IntArray,
    concatenate_ranges,
    is_in_sorted,
)

SAME_BOX_IOU = 0.5
ANIMAL_IOU = 0.3  # lower, because an unmatched box would count its animal twice
_DUPLICATE_MIN_COVERAGE, _DUPLICATE_MIN_IOU = 0.45, 0.1  # The IoU keeps a small animal in front of a large one.
_EXACT_IOU, _EXACT_WEIGHT = 0.999, 3  # An annotation's original box outweighs any two approximate matches.
_UNMATCHED = -1


@dataclass(frozen=True)
class CorrectedSequence:
    frame_index: AnalysedFrameIndex
    rows: BoxTable  # the box annotations and the remaining tracker boxes, sorted by frame
    reviewed_frames: BoxTable  # the `REVIEWED_FRAME` annotations, sorted by frame
    superseded_ids: IntArray  # the stored annotations that the `UNSAVED_ID` rows of both tables replace

    @cached_property
    def is_shown(self) -> NDArray[np.bool_]:
        return (
            self.rows.is_animal
            & ~self.rows.is_scenery
            & is_in_sorted(self.rows.frame_keys, self.frame_index.frame_keys)
        )

    @cached_property
    def is_counted(self) -> NDArray[np.bool_]:
        """A box that the tracker interpolated counts only in a reviewed frame."""
        is_reviewed = is_in_sorted(self.rows.frame_keys, self.reviewed_frames.frame_keys)
        return self.is_shown & ((self.rows.origins != BoxOrigin.GAP_FILLED) | is_reviewed)


def apply_annotations(tracked: BoxTable, annotations: BoxTable, index: AnalysedFrameIndex) -> CorrectedSequence:
    """A reviewed frame keeps only its annotations. Other frames also keep the tracker boxes that repeat none."""
    if not len(annotations):
        return CorrectedSequence(index, tracked, annotations, annotations.annotation_ids)
    annotations, superseded_ids = _resample_annotations(index, annotations)
    is_frame = annotations.kinds == AnnotationKind.REVIEWED_FRAME
    reviewed, annotations = annotations[is_frame], annotations[~is_frame]
    matches = _match_annotations(tracked, annotations)
    is_unedited = (matches == _UNMATCHED) & ~is_in_sorted(tracked.frame_keys, reviewed.frame_keys)
    animal_rows = np.flatnonzero(annotations.is_animal)
    covered_rows, covering = find_duplicate_pairs(tracked, annotations[animal_rows])
    is_unedited[covered_rows[annotations.exclusive[animal_rows[covering]]]] = False
    sources = _reassign_deleted_duplicates(matches, annotations, covered_rows, animal_rows[covering])
    unedited = _propagate_annotations(tracked, is_unedited, sources, annotations)
    rows = (_refresh_annotations(annotations, tracked, matches) + unedited).sort_by_frame()
    return CorrectedSequence(index, rows, reviewed, superseded_ids)


def find_overlaps(left: BoxTable, right: BoxTable) -> tuple[IntArray, IntArray, NDArray[np.float64]]:
    """Return (row in `left`, row in `right`, IoU) for each pair of boxes that overlap in one frame."""
    frame_keys = np.unique(right.frame_keys)
    rows = np.flatnonzero(is_in_sorted(left.frame_keys, frame_keys))
    if not len(rows):
        return rows, rows, np.empty(0)
    from fishray.metrics.trajectories import Trajectories, find_overlapping_boxes  # Numba takes a second to import.

    sides = (left.frame_keys[rows], left.boxes[rows]), (right.frame_keys, right.boxes)
    trajectories = (Trajectories(frame_keys.searchsorted(keys), np.arange(len(keys)), boxes) for keys, boxes in sides)
    edges = find_overlapping_boxes(*trajectories)
    return rows[edges["row"]], edges["column"].astype(np.int64), edges["weight"]


def find_duplicate_pairs(left: BoxTable, right: BoxTable) -> tuple[IntArray, IntArray]:
    """Return (row in `left`, row in `right`) for each pair that may be one animal, such as its head and its body.

    This includes every pair whose IoU is at least `ANIMAL_IOU`.
    """
    rows, columns, ious = find_overlaps(left, right)
    areas = [np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) for boxes in (left.boxes[rows], right.boxes[columns])]
    intersections = ious * np.add(*areas) / (1 + ious)
    is_duplicate = (ious >= _DUPLICATE_MIN_IOU) & (intersections >= _DUPLICATE_MIN_COVERAGE * np.minimum(*areas))
    return rows[is_duplicate], columns[is_duplicate]


def select_best_pairs(rows: IntArray, columns: IntArray, weights: NDArray) -> tuple[IntArray, IntArray]:
    """Return the maximum-weight bipartite matching."""
    if not len(rows):
        return rows, columns
    from fishray.tracking.assignment import solve_assignment

    selected = solve_assignment(rows, columns, weights)
    return rows[selected], columns[selected]


def match_boxes(left: BoxTable, right: BoxTable) -> tuple[IntArray, IntArray]:
    rows, columns, ious = find_overlaps(left, right)
    is_close = ious >= SAME_BOX_IOU
    return select_best_pairs(rows[is_close], columns[is_close], ious[is_close])


def match_track_ids(left: BoxTable, right: BoxTable) -> dict[int, int]:
    """Map track IDs of `left` one-to-one to those of `right`, maximizing the number of matched boxes."""
    rows, columns = match_boxes(left, right)
    left_ids, left_indices = np.unique(left.track_ids[rows], return_inverse=True)
    right_ids, right_indices = np.unique(right.track_ids[columns], return_inverse=True)
    pairs, box_counts = np.unique(left_indices * len(right_ids) + right_indices, return_counts=True)
    left_indices, right_indices = select_best_pairs(*np.divmod(pairs, max(len(right_ids), 1)), box_counts)
    return dict(zip(left_ids[left_indices].tolist(), right_ids[right_indices].tolist(), strict=True))


def map_track_ids(track_ids: IntArray, new_ids: dict[int, int]) -> IntArray:
    distinct, inverse = np.unique(track_ids, return_inverse=True)
    return np.array([new_ids.get(track_id, track_id) for track_id in distinct.tolist()], np.int64)[inverse]


def _resample_annotations(index: AnalysedFrameIndex, annotations: BoxTable) -> tuple[BoxTable, IntArray]:
    """Interpolate onto frames that a run at another `detect.fps` added within the spans. Also return replaced IDs."""
    frame_keys = annotations.frame_keys
    first_steps = index.find_steps(frame_keys + 1)
    if (index.find_steps(frame_keys + annotations.spans) == first_steps).all():
        return annotations, np.empty(0, np.int64)
    end_keys, next_rows = _find_annotation_ends(annotations)
    stop_steps = index.find_steps(end_keys)
    sources, is_source = np.repeat(np.arange(len(annotations)), stop_steps - first_steps), stop_steps > first_steps
    new_frames = index.make_annotations(concatenate_ranges(first_steps, stop_steps))
    start, end = annotations[sources], annotations[next_rows[sources]]
    fractions = ((new_frames.frame_keys - start.frame_keys) / (end_keys[sources] - start.frame_keys))[:, None]
    interpolated = start.replace_columns(
        frame_keys=new_frames.frame_keys,
        times_s=new_frames.times_s,
        spans=np.minimum(new_frames.spans, end_keys[sources] - new_frames.frame_keys),
        boxes=start.boxes + fractions * (end.boxes - start.boxes),
        original_boxes=start.original_boxes + fractions * (end.original_boxes - start.original_boxes),
        origins=np.where((start.origins == BoxOrigin.GAP_FILLED) | start.is_scenery, start.origins, BoxOrigin.BETWEEN),
        annotation_ids=UNSAVED_ID,
    )
    new_spans = index.frame_keys[first_steps[is_source]] - frame_keys[is_source]
    shortened = annotations[is_source].replace_columns(spans=new_spans, annotation_ids=UNSAVED_ID)
    return (annotations[~is_source] + shortened + interpolated).sort_by_frame(), annotations.annotation_ids[is_source]


def _find_annotation_ends(annotations: BoxTable) -> tuple[IntArray, IntArray]:
    """Return the frame key at which each span ends, and the row of the track's annotation there (or the same row)."""
    keys, track_ids, kinds = annotations.frame_keys, annotations.track_ids, annotations.kinds
    order = np.lexsort((keys, track_ids, kinds))
    earlier, later = order[:-1], order[1:]
    end_keys, next_rows = keys + annotations.spans, np.arange(len(annotations))
    is_adjacent = (track_ids[earlier] == track_ids[later]) & (kinds[earlier] == kinds[later])
    is_adjacent &= (keys[earlier] < keys[later]) & (keys[later] <= end_keys[earlier])
    end_keys[earlier[is_adjacent]], next_rows[earlier[is_adjacent]] = keys[later[is_adjacent]], later[is_adjacent]
    return end_keys, next_rows


def _match_annotations(tracked: BoxTable, annotations: BoxTable) -> IntArray:
    """For each tracker box, return the row of the annotation whose box or original box matches it, or `_UNMATCHED`."""
    originals = annotations.original_boxes
    moved = np.flatnonzero(np.isfinite(originals).all(1) & (originals != annotations.boxes).any(1))
    by_box = find_overlaps(tracked, annotations)
    by_original = find_overlaps(tracked, annotations[moved].replace_columns(boxes=originals[moved]))
    rows, ious = np.r_[by_box[0], by_original[0]], np.r_[by_box[2], by_original[2]]
    columns = np.r_[by_box[1], moved[by_original[1]]]
    weights = np.where((ious > _EXACT_IOU) & (tracked.boxes[rows] == originals[columns]).all(1), _EXACT_WEIGHT, ious)
    is_close = ious >= np.where(annotations.is_animal[columns], ANIMAL_IOU, SAME_BOX_IOU)
    rows, columns = select_best_pairs(rows[is_close], columns[is_close], weights[is_close])
    matches = np.full(len(tracked), _UNMATCHED)
    matches[rows] = columns
    return matches


def _refresh_annotations(annotations: BoxTable, tracked: BoxTable, matches: IntArray) -> BoxTable:
    """Set `original_boxes` to the matched boxes, and give `GAP_FILLED` and `STATIC` boxes the current origin."""
    rows = np.flatnonzero(matches != _UNMATCHED)
    original_boxes, origins, matched = annotations.original_boxes.copy(), annotations.origins.copy(), matches[rows]
    original_boxes[matched] = tracked.boxes[rows]
    is_provisional = (origins[matched] == BoxOrigin.GAP_FILLED) | annotations.is_scenery[matched]
    origins[matched] = np.where(is_provisional, tracked.origins[rows], origins[matched])
    return annotations.replace_columns(original_boxes=original_boxes, origins=origins)


def _reassign_deleted_duplicates(
    matches: IntArray, annotations: BoxTable, covered_rows: IntArray, covering: IntArray
) -> IntArray:
    """If a tracker's only box of an animal is one that was deleted as its duplicate, its track is that animal's.

    Each of the tracker's `covered_rows` overlaps the animal annotation at the same index of `covering`.
    """
    is_reassigned = np.r_[~annotations.is_animal, False][matches[covered_rows]] & ~np.isin(covering, matches)
    sources = matches.copy()
    sources[covered_rows[is_reassigned]] = covering[is_reassigned]
    return sources


def _propagate_annotations(
    tracked: BoxTable, is_unedited: NDArray[np.bool_], matches: IntArray, annotations: BoxTable
) -> BoxTable:
    """Give each unedited box the `track_id` and `class_name` of the temporally nearest annotated box of its track.

    Drop it if that annotation is `FALSE_TRACK` and at least half of the track's boxes are.
    """
    track_ids, class_names = _shift_colliding_ids(tracked.track_ids, annotations.track_ids), tracked.class_names.copy()
    rows, nearest = _find_nearest_annotated(tracked, matches != _UNMATCHED)
    rows, nearest = rows[is_unedited[rows]], nearest[is_unedited[rows]]
    sources, is_kept = matches[nearest], is_unedited.copy()
    is_false = annotations.kinds[sources] == AnnotationKind.FALSE_TRACK
    false_track_ids = _find_false_tracks(tracked, matches, annotations)
    is_kept[rows[is_false & is_in_sorted(tracked.track_ids[rows], false_track_ids)]] = False
    rows, nearest, sources = rows[~is_false], nearest[~is_false], sources[~is_false]
    run_ids = 2 * nearest + (rows > nearest)  # The boxes on one side of an annotated box change together or not at all.
    animals = annotations[annotations.is_animal]
    is_duplicate = _is_duplicate(animals, annotations.track_ids[sources], tracked.frame_keys[rows])
    is_changed = ~np.isin(run_ids, run_ids[is_duplicate])
    rows, sources = rows[is_changed], sources[is_changed]
    track_ids[rows], class_names[rows] = annotations.track_ids[sources], annotations.class_names[sources]
    return tracked.replace_columns(track_ids=track_ids, class_names=class_names)[is_kept]


def _shift_colliding_ids(track_ids: IntArray, reserved_ids: IntArray) -> IntArray:
    """After re-tracking, annotated track 7 and tracker track 7 are unrelated, so the latter becomes 107."""
    shift, reserved_ids = 10 ** max(2, len(str(track_ids.max(initial=0)))), np.unique(reserved_ids)
    track_ids, rows = track_ids.copy(), np.flatnonzero(is_in_sorted(track_ids, reserved_ids))
    while len(rows):
        track_ids[rows] += shift
        rows = rows[is_in_sorted(track_ids[rows], reserved_ids)]
    return track_ids


def _find_nearest_annotated(tracked: BoxTable, is_annotated: NDArray[np.bool_]) -> tuple[IntArray, IntArray]:
    """Return the rows of the tracks that have an annotated box, and for each the temporally nearest annotated row."""
    rows = np.flatnonzero(is_in_sorted(tracked.track_ids, np.unique(tracked.track_ids[is_annotated])))
    rows = rows[np.argsort(tracked.track_ids[rows], kind="stable")]
    annotated = np.flatnonzero(is_annotated[rows])
    after = np.searchsorted(annotated, np.arange(len(rows)))
    neighbours = rows[annotated.take([after - 1, after], mode="clip")] if len(rows) else np.empty((2, 0), np.int64)
    gaps_s = np.abs(tracked.times_s[neighbours] - tracked.times_s[rows])
    gaps_s[tracked.track_ids[neighbours] != tracked.track_ids[rows]] = np.inf
    return rows, np.where(gaps_s[0] <= gaps_s[1], neighbours[0], neighbours[1])


def _find_false_tracks(tracked: BoxTable, matches: IntArray, annotations: BoxTable) -> IntArray:
    """Require half of the boxes to be `FALSE_TRACK`, because a new tracker may link a real animal to a deleted rock."""
    is_false = np.r_[annotations.kinds == AnnotationKind.FALSE_TRACK, False][matches]
    candidates, false_counts = np.unique(tracked.track_ids[is_false], return_counts=True)
    box_counts = np.unique(tracked.track_ids[is_in_sorted(tracked.track_ids, candidates)], return_counts=True)[1]
    return candidates[2 * false_counts >= box_counts]


def _is_duplicate(animals: BoxTable, track_ids: IntArray, frame_keys: IntArray) -> NDArray[np.bool_]:
    """Return whether each (track ID, frame key) is in `animals` or earlier in the input."""
    track_ids, frame_keys = np.r_[animals.track_ids, track_ids], np.r_[animals.frame_keys, frame_keys]
    order, is_repeat = np.lexsort([frame_keys, track_ids]), np.zeros(len(frame_keys), np.bool_)
    is_repeat[order[1:]] = (np.diff(track_ids[order]) == 0) & (np.diff(frame_keys[order]) == 0)
    return is_repeat[len(animals) :]
