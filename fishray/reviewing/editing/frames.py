"""Edits that declare frames to be reviewed."""

import numpy as np
import pyarrow.compute as pc

from fishray.corrections.box_table import (
    AnnotationKind,
    BoxOrigin,
    IntArray,
    decode_frame_keys,
    is_in_sorted,
)
from fishray.corrections.overlay import find_duplicate_pairs, map_track_ids, match_track_ids
from fishray.corrections.reviewed_labels import ImportedLabels
from fishray.errors import UsageError
from fishray.reviewing.editing.builder import EditBuilder, EditResult, describe_frame, get_default_class_name
from fishray.reviewing.requests import (
    ConfirmFrameAction,
    FrameRangeAction,
)


def apply_range_action(edit: EditBuilder, action: FrameRangeAction, imported: ImportedLabels) -> EditResult:
    if action.stop <= action.start:
        raise UsageError("a range must end after it starts")
    first, last = edit.get_frame_key(action.start), edit.get_frame_key(action.stop - 1)
    steps, reviewed = np.arange(action.start, action.stop), edit.corrected.reviewed_frames
    keys = edit.frame_index.frame_keys[steps]
    if action.action == "unreview":
        stop_key = last + edit.frame_index.spans[steps[-1]]
        edit.remove_reviews((reviewed.frame_keys >= first) & (reviewed.frame_keys < stop_key))
        return EditResult(f"Withdrew the review of {len(steps):,} frame(s)")
    _reject_peak_only_labels(keys, imported)
    if action.action == "take_imported":
        return _convert_imported_labels(edit, steps[is_in_sorted(keys, imported.labelled_frame_keys)], imported)
    visible = _find_visible_rows(edit, steps)
    is_scenery = edit.rows.is_scenery[visible]
    edit.update_rows(visible[~edit.rows.checked[visible] & ~is_scenery], checked=True)
    edit.delete_rows(visible[is_scenery], AnnotationKind.NO_BOX)
    _mark_reviewed(edit, steps)
    return EditResult(f"Marked {len(steps):,} frame(s) as reviewed")


def confirm_frame(edit: EditBuilder, action: ConfirmFrameAction) -> EditResult:
    key, steps = edit.get_frame_key(action.step), np.array([action.step])
    visible = _find_visible_rows(edit, steps)
    visible_ids = edit.rows.track_ids[visible]
    for track in {*action.kept, *action.false_tracks} - set(visible_ids.tolist()):
        raise UsageError(f"track {track} has no box in {describe_frame(key)}")
    for track in set(action.kept) & set(action.false_tracks):
        raise UsageError(f"track {track} cannot be both kept and false")
    kept, is_false = visible[np.isin(visible_ids, action.kept)], np.isin(visible_ids, action.false_tracks)
    edit.update_rows(kept[~edit.rows.checked[kept]], checked=True)
    edit.delete_rows(np.setdiff1d(visible[~is_false], kept), AnnotationKind.NO_BOX)
    for row in visible[is_false].tolist():
        _delete_false_boxes(edit, row, kept)
    for added in action.added:
        columns = {"boxes": edit.clip_box(action.step, added.box), "track_ids": edit.allocate_track_id()}
        edit.add_annotations(
            steps, class_names=added.class_name or get_default_class_name(edit.frame_index.chapters), **columns
        )
    _mark_reviewed(edit, steps)
    return EditResult(f"Confirmed {len(kept) + len(action.added)} animal(s) in {describe_frame(key)}")


def _delete_false_boxes(edit: EditBuilder, row: int, kept: IntArray) -> None:
    """Delete the box at `row` and the rest of its track, up to the nearest checked box on each side.

    A second box on a `kept` animal is deleted only where the two tracks overlap, because it may be real elsewhere.
    """
    rows, key = edit.require_animal_rows(int(edit.rows.track_ids[row])), edit.rows.frame_keys[row]
    keys = edit.rows.frame_keys[rows]
    checked_keys = keys[edit.rows.checked[rows] & (keys != key)]
    deleted = rows[(checked_keys.searchsorted(keys) == checked_keys.searchsorted(key)) & ~edit.rows.checked[rows]]
    if len(covering := kept[find_duplicate_pairs(edit.rows[kept], edit.rows[row : row + 1])[0]]):
        animals = edit.filter_animal_rows(edit.find_track_rows(*edit.rows.track_ids[covering].tolist()))
        deleted = deleted[find_duplicate_pairs(edit.rows[deleted], edit.rows[animals])[0]]
    deleted = np.union1d(deleted, [row])
    edit.delete_rows(deleted, AnnotationKind.FALSE_TRACK if len(deleted) == len(rows) else AnnotationKind.NO_BOX)
    edit.pin_rows(rows)


def _find_visible_rows(edit: EditBuilder, steps: IntArray) -> IntArray:
    return np.flatnonzero(edit.rows.is_animal & is_in_sorted(edit.rows.frame_keys, edit.frame_index.frame_keys[steps]))


def _mark_reviewed(edit: EditBuilder, steps: IntArray) -> None:
    """Add a `REVIEWED_FRAME` annotation at each step, replacing any that was only interpolated (`BETWEEN`)."""
    reviewed, keys = edit.corrected.reviewed_frames, edit.frame_index.frame_keys[steps]
    is_explicit = reviewed.origins != BoxOrigin.BETWEEN
    edit.remove_reviews(~is_explicit & is_in_sorted(reviewed.frame_keys, keys))
    new_steps = steps[~is_in_sorted(keys, reviewed.frame_keys[is_explicit])]
    edit.add_annotations(new_steps, kinds=AnnotationKind.REVIEWED_FRAME)


def _reject_peak_only_labels(keys: IntArray, imported: ImportedLabels) -> None:
    for chapter in filter(imported.has_only_peaks, np.unique(decode_frame_keys(keys)[0]).tolist()):
        raise UsageError(
            f"{imported.chapters[chapter].video_id} has EventMeasure labels, which cover only peak frames and cannot "
            "be mixed with reviewed frames. Corrections are still counted; create labels in another results directory"
        )


def _convert_imported_labels(edit: EditBuilder, steps: IntArray, imported: ImportedLabels) -> EditResult:
    """Convert imported labels to annotations, which are editable and counted."""
    if not len(steps):
        raise UsageError("no analysed frame in this range has imported labels")
    keys, visible = edit.frame_index.frame_keys[steps], _find_visible_rows(edit, steps)
    if is_in_sorted(imported.select_boxes(~pc.field("ignore") & (pc.field("count") != 1)).frame_keys, keys).any():
        raise UsageError("an imported label in this range represents several animals, so it cannot become a track")
    labels = imported.boxes[is_in_sorted(imported.boxes.frame_keys, keys)]
    identities = np.where(labels.track_ids < 0, -1 - np.arange(len(labels)), labels.track_ids)
    matched_ids = match_track_ids(labels.replace_columns(track_ids=identities), edit.rows[visible])
    new_ids = {old: matched_ids.get(old) or edit.allocate_track_id() for old in np.unique(identities).tolist()}
    edit.delete_rows(visible, AnnotationKind.NO_BOX)
    edit.add_annotations(
        edit.frame_index.find_steps(labels.frame_keys),
        track_ids=map_track_ids(identities, new_ids),
        boxes=labels.boxes,
        class_names=[name or get_default_class_name(edit.frame_index.chapters) for name in labels.class_names],
        origins=np.where(labels.origins == BoxOrigin.GAP_FILLED, BoxOrigin.BETWEEN, BoxOrigin.DRAWN),
    )
    _mark_reviewed(edit, steps)
    return EditResult(f"Took {len(labels):,} imported boxes in {len(steps):,} frame(s)")
