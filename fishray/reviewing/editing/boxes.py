"""Edits of a track's boxes: drawing, deleting, interpolating and following."""

import numpy as np

from fishray.corrections.box_table import (
    AnnotationKind,
    BoxOrigin,
    BoxTable,
    IntArray,
    is_in_sorted,
)
from fishray.corrections.overlay import CorrectedSequence
from fishray.errors import UsageError
from fishray.reviewing.editing.builder import EditBuilder, EditResult, describe_frame, get_default_class_name
from fishray.reviewing.requests import (
    AddBoxesAction,
    DeleteBoxAction,
    InterpolateAction,
    SetBoxAction,
)


def start_track(edit: EditBuilder, action: SetBoxAction) -> EditResult:
    key, track = edit.get_frame_key(action.step), edit.allocate_track_id()
    class_name = action.class_name or get_default_class_name(edit.frame_index.chapters)
    edit.add_annotations(np.array([action.step]), track_ids=track, boxes=action.box, class_names=class_name)
    return EditResult(f"Started track {track} in {describe_frame(key)}", track)


def set_box(edit: EditBuilder, action: SetBoxAction, track: int) -> EditResult:
    """Make the box a keyframe, and recompute the interpolated boxes up to the adjacent keyframes."""
    rows, key = edit.require_animal_rows(track), edit.get_frame_key(action.step)
    keys, steps = edit.rows.frame_keys, np.array([action.step])
    current, others = rows[keys[rows] == key], rows[keys[rows] != key]
    if len(current):
        edit.update_rows(current, boxes=action.box, origins=BoxOrigin.DRAWN, scores=np.nan, checked=True)
    else:
        edit.add_annotations(steps, track_ids=track, boxes=action.box, class_names=edit.get_class_name(track))
    is_between = edit.rows.origins[others] == BoxOrigin.BETWEEN
    drawn = edit.frame_index.make_annotations(steps, boxes=action.box)
    keyframes = (edit.rows[others[~is_between]] + drawn).sort_by_frame()
    index = np.searchsorted(keyframes.frame_keys, key)
    previous_key, next_key = keyframes.frame_keys.take([index - 1, index + 1], mode="clip")
    dependent = others[is_between & (keys[others] > previous_key) & (keys[others] < next_key)]
    edit.update_rows(dependent, boxes=_interpolate_boxes(keyframes, edit.rows[dependent]))
    edit.pin_rows(rows)
    return EditResult(f"{'Moved' if len(current) else 'Added'} track {track}'s box in {describe_frame(key)}", track)


def _interpolate_boxes(keyframes: BoxTable, targets: BoxTable) -> np.ndarray:
    return np.column_stack([np.interp(targets.times_s, keyframes.times_s, edge) for edge in keyframes.boxes.T])


def delete_box(edit: EditBuilder, action: DeleteBoxAction) -> EditResult:
    rows, key = edit.require_animal_rows(action.track), edit.get_frame_key(action.step)
    if not len(current := rows[edit.rows.frame_keys[rows] == key]):
        raise UsageError(f"track {action.track} has no box in this frame")
    edit.delete_rows(current, AnnotationKind.NO_BOX)
    if edit.rows.origins[current[0]] != BoxOrigin.BETWEEN:
        _update_dependent_boxes(edit, np.setdiff1d(rows, current), key)
    edit.pin_rows(rows)
    return EditResult(f"Deleted track {action.track}'s box in {describe_frame(key)}", action.track)


def _update_dependent_boxes(edit: EditBuilder, rows: IntArray, key: int) -> None:
    """Recompute the boxes interpolated from the deleted keyframe at `key`, or delete them if it ended the track."""
    keys, is_between = edit.rows.frame_keys[rows], edit.rows.origins[rows] == BoxOrigin.BETWEEN
    earlier, later = keys[~is_between & (keys < key)], keys[~is_between & (keys > key)]
    dependent = rows[is_between & (keys > earlier.max(initial=-1)) & (keys < later.min(initial=np.iinfo(np.int64).max))]
    if len(earlier) and len(later):
        edit.update_rows(dependent, boxes=_interpolate_boxes(edit.rows[rows[~is_between]], edit.rows[dependent]))
    else:
        edit.delete_rows(dependent, AnnotationKind.NO_BOX)


def interpolate_track(edit: EditBuilder, action: InterpolateAction) -> EditResult:
    """Interpolate the frames in which the track has no box, or only a `GAP_FILLED` box."""
    rows = edit.require_animal_rows(action.track)
    is_gap_filled = edit.rows.origins[rows] == BoxOrigin.GAP_FILLED
    keyframes = edit.rows[rows[~is_gap_filled]]
    first, stop = edit.frame_index.find_steps(keyframes.frame_keys[[0, -1]]) if len(keyframes) else (0, 0)
    steps = np.arange(max(first, action.start), min(stop, action.stop or stop))
    if not len(steps := steps[~is_in_sorted(edit.frame_index.frame_keys[steps], keyframes.frame_keys)]):
        raise UsageError(f"track {action.track} has no gap to fill; draw its box in a later frame first")
    gaps = edit.frame_index.make_annotations(steps)
    gap_filled = rows[is_gap_filled & is_in_sorted(edit.rows.frame_keys[rows], gaps.frame_keys)]
    boxes = _interpolate_boxes(keyframes, edit.rows[gap_filled])
    edit.update_rows(gap_filled, boxes=boxes, origins=BoxOrigin.BETWEEN, checked=True)
    is_empty = ~is_in_sorted(gaps.frame_keys, edit.rows.frame_keys[gap_filled])
    boxes, name = _interpolate_boxes(keyframes, gaps[is_empty]), edit.get_class_name(action.track)
    edit.add_annotations(
        steps[is_empty], track_ids=action.track, class_names=name, boxes=boxes, origins=BoxOrigin.BETWEEN
    )
    edit.pin_rows(rows)
    return EditResult(f"Interpolated {len(gaps):,} boxes of track {action.track}", action.track)


def find_follow_limit(corrected: CorrectedSequence, track: int, step: int) -> int:
    """Return the first step after `step` that is reviewed, or in which `track` has a checked box or a tracker's box."""
    rows, index = corrected.rows, corrected.frame_index
    is_fixed = rows.is_animal & (rows.checked | np.isfinite(rows.scores)) & (rows.track_ids == track)
    steps = index.find_steps(np.r_[rows.frame_keys[is_fixed], corrected.reviewed_frames.frame_keys])
    return int(steps[steps > step].min(initial=len(index)))


def add_boxes(edit: EditBuilder, action: AddBoxesAction) -> EditResult:
    """The boxes are a model's, so they stay unchecked, and following the track again replaces them."""
    rows, key = edit.require_animal_rows(action.track), edit.get_frame_key(action.step)
    keys, limit = edit.rows.frame_keys[rows], find_follow_limit(edit.corrected, action.track, action.step)
    boxes = {step: edit.clip_box(step, box) for step, box in sorted(action.boxes.items()) if action.step < step < limit}
    if not boxes or key not in keys:
        raise UsageError(f"track {action.track} cannot be extended from {describe_frame(key)}")
    followed = edit.frame_index.make_annotations(np.array(list(boxes)), boxes=list(boxes.values()))
    steps = np.arange(action.step + 1, max(boxes) + 1)
    edit.delete_rows(rows[(keys > key) & (keys <= followed.frame_keys[-1])], AnnotationKind.NO_BOX)
    edit.add_annotations(
        steps,
        track_ids=action.track,
        class_names=edit.get_class_name(action.track),
        boxes=_interpolate_boxes(edit.rows[rows[keys == key]] + followed, edit.frame_index.make_annotations(steps)),
        origins=np.where(np.isin(steps, list(boxes)), BoxOrigin.DETECTED, BoxOrigin.BETWEEN),
        checked=False,
    )
    edit.pin_rows(rows)
    return EditResult(f"Followed track {action.track} through {len(steps):,} frame(s)", action.track)
