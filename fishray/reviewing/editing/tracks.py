"""Edits of whole tracks: their status, class and identity."""

import numpy as np

from fishray.corrections.box_table import (
    AnnotationKind,
    BoxOrigin,
    IntArray,
)
from fishray.errors import UsageError
from fishray.reviewing.editing.builder import EditBuilder, EditResult, describe_frame, describe_tracks
from fishray.reviewing.requests import (
    SetClassAction,
    SetIdAction,
    SwapAction,
)


def set_class(edit: EditBuilder, action: SetClassAction) -> EditResult:
    edit.update_rows(edit.find_track_rows(*action.tracks), class_names=action.class_name, checked=True)
    return EditResult(f"Set {describe_tracks(action.tracks)} to {action.class_name}")


def accept_tracks(edit: EditBuilder, track_ids: list[int]) -> EditResult:
    """Mark the tracks as checked, and restore those that were deleted."""
    rows = edit.find_track_rows(*track_ids)
    is_deleted = edit.rows.kinds[rows] == AnnotationKind.FALSE_TRACK
    is_unchecked = edit.rows.is_animal[rows] & ~edit.rows.checked[rows]
    edit.update_rows(rows[is_deleted | is_unchecked], kinds=AnnotationKind.ANIMAL, checked=True)
    return EditResult(f"Accepted {describe_tracks(track_ids)}")


def delete_tracks(edit: EditBuilder, track_ids: list[int]) -> EditResult:
    edit.delete_rows(edit.filter_animal_rows(edit.find_track_rows(*track_ids)), AnnotationKind.FALSE_TRACK)
    return EditResult(f"Deleted {describe_tracks(track_ids)}")


def set_id(edit: EditBuilder, action: SetIdAction) -> EditResult:
    sources, target = [track for track in action.tracks if track != action.to], action.to or edit.allocate_track_id()
    if not sources:
        raise UsageError(f"the track already has id {target}")
    subject = describe_tracks(sources)
    for track in sources:
        edit.require_animal_rows(track)
    rows, key = edit.find_track_rows(*sources), edit.get_frame_key(action.step) if action.step else 0
    is_moved, is_merge = edit.rows.frame_keys[rows] >= key, target in edit.rows.track_ids
    moved, remaining = edit.filter_animal_rows(rows[is_moved]), edit.filter_animal_rows(rows[~is_moved])
    if not len(moved) or not (action.to or len(remaining)):
        raise UsageError(f"{subject} has no box {'before' if len(moved) else 'from'} this frame")
    merged = np.r_[edit.require_animal_rows(target), moved] if is_merge else moved
    class_name = _choose_class_name(edit, [target, *sources] if is_merge else sources)
    columns = {"track_ids": target, "class_names": class_name, "checked": True}
    duplicates = _find_duplicate_rows(edit, merged)
    edit.update_rows(duplicates, kinds=AnnotationKind.NO_BOX, **columns)
    edit.update_rows(np.setdiff1d(np.union1d(merged, rows[is_moved]), duplicates), **columns)
    edit.pin_rows(remaining)
    prefix = f"Merged {subject} into" if is_merge else f"Split {subject} into" if len(remaining) else f"Made {subject}"
    return EditResult(f"{prefix} track {target}" + (f" from {describe_frame(key)}" if len(remaining) else ""), target)


def _choose_class_name(edit: EditBuilder, track_ids: list[int]) -> str | None:
    """Prefer a name that a reviewer typed, then one that she checked, then the first of `track_ids`."""

    def rank_track(track_id: int) -> tuple[bool, bool, bool]:
        name, is_checked = edit.get_class_name(track_id), edit.rows.checked[edit.require_animal_rows(track_id)].any()
        return name is not None, name not in edit.frame_index.chapters[0].class_names, bool(is_checked)

    return edit.get_class_name(max(track_ids, key=rank_track))


def _find_duplicate_rows(edit: EditBuilder, merged: IntArray) -> IntArray:
    """Return all but one row of `merged` per frame. The first row that is not `GAP_FILLED` is kept, if there is one."""
    is_gap_filled = edit.rows.origins[merged] == BoxOrigin.GAP_FILLED
    rows = merged[np.lexsort([is_gap_filled, edit.rows.frame_keys[merged]])]
    is_repeat = np.diff(edit.rows.frame_keys[rows]) == 0
    kept, extra = edit.rows[rows[:-1][is_repeat]], edit.rows[rows[1:][is_repeat]]
    is_disjoint = ((kept.boxes[:, 2:] < extra.boxes[:, :2]) | (extra.boxes[:, 2:] < kept.boxes[:, :2])).any(1)
    for row in np.flatnonzero(is_disjoint & (extra.origins != BoxOrigin.GAP_FILLED))[:1]:
        raise UsageError(
            f"tracks {kept.track_ids[row]} and {extra.track_ids[row]} do not overlap in "
            f"{describe_frame(kept.frame_keys[row])}, so they are different animals; swap or split them first"
        )
    return rows[1:][is_repeat]


def swap_tracks(edit: EditBuilder, action: SwapAction) -> EditResult:
    (left, right), key = action.tracks, edit.get_frame_key(action.step)
    if left == right:
        raise UsageError("a swap needs two different tracks")
    for source, target in ((left, right), (right, left)):
        rows = edit.find_track_rows(source)
        is_later = edit.rows.frame_keys[rows] >= key
        edit.update_rows(rows[is_later], track_ids=target, class_names=edit.get_class_name(target), checked=True)
        edit.update_rows(rows[~is_later], checked=True)
    return EditResult(f"Swapped tracks {left} and {right} from {describe_frame(key)}", left)
