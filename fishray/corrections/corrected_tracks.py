"""Writes a sequence's `corrected_tracks` from its tracks and edits, and the `disagreements` between the two."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fishray.corrections.box_table import (
    AnalysedFrameIndex,
    BoxOrigin,
    BoxTable,
    IntArray,
    build_box_columns,
    convert_to_box_table,
    decode_annotations,
    decode_frame_keys,
    find_consecutive_runs,
    is_in_sorted,
)
from fishray.corrections.overlay import CorrectedSequence, apply_annotations, match_boxes
from fishray.results.edit_log import EditHistory, EditLogReference, find_edit_logs
from fishray.results.manifest import Row
from fishray.results.readers import get_static_track_ids
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, EDITED_FRAMES

DISAGREEMENT_COLUMNS = ("frames", "differing_frames", "labels", "missed", "false_boxes", "wrong_classes", "id_switches")
CONFIRMED_FRAMES = "confirmed_frames"  # metadata key of `corrected_tracks`: the reviewed frame ranges, by video
_TRACK_COLUMNS = ["video_id", "frame", "sequence_time_s", "track_id", "score", "class_name", "interpolated"]


@dataclass(frozen=True)
class Disagreement:
    frame_keys: IntArray  # the reviewed frames that differ from the tracks
    counts: dict[str, int]  # by `DISAGREEMENT_COLUMNS`


def write_corrected_tracks(results: Results, edited: tuple[list[Video], EditLogReference]) -> Row:
    """Write the sequence's file, or delete it if every edit was undone. Return its row of `disagreements`."""
    chapters, edit_log = edited
    sequence_id, tracked = chapters[0].sequence_id, read_tracked_boxes(results, chapters)
    annotations = get_active_annotations(EditHistory.from_results(results, edit_log), chapters)
    corrected = apply_annotations(tracked, annotations, AnalysedFrameIndex.from_results(results, chapters))
    if len(annotations):
        metadata = {EDITED_FRAMES: find_edited_frames(corrected), CONFIRMED_FRAMES: find_confirmed_frames(corrected)}
        results.write_table("corrected_tracks", sequence_id, build_corrected_table(corrected), metadata)
    else:
        results.get_file("corrected_tracks", sequence_id).delete()
    return get_model_columns(chapters) | compare_with_review(tracked, corrected).counts


def read_tracked_boxes(results: Results, chapters: list[Video]) -> BoxTable:
    tracks = results.read_table("tracks", chapters[0].sequence_id, [*_TRACK_COLUMNS, *BOX_COLUMNS])
    boxes = convert_to_box_table(tracks, chapters)
    if not (static_ids := get_static_track_ids(tracks)):
        return boxes
    is_static, is_gap_filled = np.isin(boxes.track_ids, static_ids), boxes.origins == BoxOrigin.GAP_FILLED
    boxes = boxes.replace_columns(origins=np.where(is_static, BoxOrigin.STATIC, boxes.origins))
    return boxes[~(is_static & is_gap_filled)]


def get_active_annotations(history: EditHistory, chapters: list[Video]) -> BoxTable:
    return decode_annotations(history.get_active_rows(), chapters, history.video_keys)


def build_corrected_table(corrected: CorrectedSequence) -> pa.Table:
    is_shown = corrected.is_shown
    rows = corrected.rows if is_shown.all() else corrected.rows[is_shown]
    flags = {"interpolated": ~corrected.is_counted[is_shown], "reviewed": rows.checked}
    return pa.table(build_box_columns(rows, corrected.frame_index.chapters) | flags)


def find_edited_frames(corrected: CorrectedSequence) -> dict[str, list[list[int]]]:
    """Return the confirmed or changed [start, stop) frame ranges by video ID. They are the only record of deletions."""
    edited_keys = np.union1d(corrected.rows.frame_keys[corrected.rows.checked], corrected.reviewed_frames.frame_keys)
    return _find_frame_ranges(corrected.frame_index, edited_keys)


def find_confirmed_frames(corrected: CorrectedSequence) -> dict[str, list[list[int]]]:
    """Return the reviewed [start, stop) frame ranges by video ID."""
    return _find_frame_ranges(corrected.frame_index, corrected.reviewed_frames.frame_keys)


def read_confirmed_frames(results: Results, chapters: list[Video]) -> dict[str, list[list[int]]]:
    """Return `find_confirmed_frames` of the stored sequence. The files of releases up to 0.2.0 do not record them."""
    metadata = results.read_settings("corrected_tracks", sequence_id := chapters[0].sequence_id)
    if not metadata or CONFIRMED_FRAMES in metadata or not (edit_log := find_edit_logs(results).get(sequence_id)):
        return metadata.get(CONFIRMED_FRAMES, {})
    annotations = get_active_annotations(EditHistory.from_results(results, edit_log), chapters)
    index = AnalysedFrameIndex.from_results(results, chapters)
    return find_confirmed_frames(apply_annotations(annotations[:0], annotations, index))


def _find_frame_ranges(index: AnalysedFrameIndex, sorted_keys: IntArray) -> dict[str, list[list[int]]]:
    chapter_indices, frames = decode_frame_keys(index.frame_keys)
    ranges: dict[str, list[list[int]]] = {}
    for start, stop in find_consecutive_runs(np.flatnonzero(is_in_sorted(index.frame_keys, sorted_keys))).tolist():
        for chapter_index in np.unique(chapter_indices[start:stop]).tolist():
            run = frames[start:stop][chapter_indices[start:stop] == chapter_index]
            ranges.setdefault(index.chapters[chapter_index].video_id, []).append([int(run[0]), int(run[-1]) + 1])
    return ranges


def compare_with_review(tracked: BoxTable, corrected: CorrectedSequence) -> Disagreement:
    reviewed, rows = corrected.reviewed_frames, corrected.rows
    frame_keys = reviewed.frame_keys[reviewed.origins != BoxOrigin.BETWEEN]
    frame_keys = frame_keys[is_in_sorted(frame_keys, corrected.frame_index.frame_keys)]
    boxes = tracked[is_in_sorted(tracked.frame_keys, frame_keys) & ~tracked.is_scenery]
    labels = rows[rows.is_animal & is_in_sorted(rows.frame_keys, frame_keys)]
    box_rows, label_rows = match_boxes(boxes, labels)
    order = np.lexsort([label_rows, labels.track_ids[label_rows]])
    predicted, reference = boxes[box_rows[order]], labels[label_rows[order]]
    is_switch = (np.diff(reference.track_ids) == 0) & (np.diff(predicted.track_ids) != 0)
    errors = {
        "missed": np.delete(labels.frame_keys, label_rows),
        "false_boxes": np.delete(boxes.frame_keys, box_rows),
        "wrong_classes": reference.frame_keys[predicted.class_names != reference.class_names],
        "id_switches": reference.frame_keys[1:][is_switch],
    }
    differing_keys = np.unique(np.concatenate(list(errors.values())))
    counts = {"frames": len(frame_keys), "differing_frames": len(differing_keys), "labels": len(labels)}
    return Disagreement(differing_keys, counts | {name: len(keys) for name, keys in errors.items()})


def get_model_columns(chapters: list[Video]) -> Row:
    video = next((video for video in chapters if video.has_detections), chapters[0])
    return {"sequence_id": video.sequence_id, "model": video.model, "detect_key": video.config_key}


def store_disagreements(results: Results, new_rows: list[Row], edited_ids: Collection[str]) -> None:
    """Keep the rows of previous models: they cannot be recomputed, and they show whether retraining still helps."""
    stored = results.read_rows("disagreements")
    rounds = {row["detect_key"]: row["round"] for row in stored}
    for row in new_rows:
        rounds.setdefault(row["detect_key"], max(rounds.values(), default=0) + 1)
    rows = {(row["detect_key"], row["sequence_id"]): row for row in [*stored, *new_rows]}
    current_keys = {row["detect_key"] for row in new_rows}
    kept = [
        row | {"round": rounds[key]}
        for (key, name), row in rows.items()
        if row["frames"] and (name in edited_ids or key not in current_keys)  # drops a renamed sequence's old row
    ]
    kept.sort(key=lambda row: (row["round"], row["sequence_id"]))
    if kept != stored:
        results.write_rows("disagreements", kept, {})
