"""Summarises a sequence for the classifier: one row per track, with its embedding and the names that people gave it.

The summaries are cached in `_species/tracks/`, so that training and the species screen read no boxes.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.classification.crop_store import (
    CropStore,
    Embeddings,
    SequenceCrops,
    encode_embeddings,
    get_cache_directory,
)
from fishray.corrections.box_table import (
    AnalysedFrameIndex,
    AnnotationKind,
    BoxOrigin,
    BoxTable,
    IntArray,
    concatenate_ranges,
    decode_frame_keys,
)
from fishray.corrections.corrected_tracks import get_active_annotations, read_tracked_boxes
from fishray.corrections.overlay import ANIMAL_IOU, apply_annotations, find_overlaps
from fishray.corrections.reviewed_labels import ImportedLabels
from fishray.results.edit_log import EditHistory, EditLogReference
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.storage.location import Location

SUMMARY_SCHEMA = pa.schema(
    [
        ("sequence_id", pa.string()),
        ("track_id", pa.int64()),
        ("class_name", pa.string()),  # as the tracker or an edit stores it
        ("reviewed", pa.bool_()),  # a reviewer drew or confirmed one of its boxes
        ("deleted", pa.bool_()),
        ("label_name", pa.string()),  # the class of the imported labels that fall on it
        ("step", pa.int64()),  # this and the following columns describe its best crop, and are NULL without one
        ("sequence_time_s", pa.float64()),
        ("crop_file", pa.string()),
        ("crop_row", pa.int64()),
        ("embedding", pa.binary()),  # the mean over its crops
    ]
)
_MAX_LABEL_OFFSET_S = 0.26  # reaches the nearest analysed frame at 2 frames per second
_POINT_MARGIN = 0.1  # of the box's size; EventMeasure's points are often on the snout
_MIN_LABEL_AGREEMENT = 2 / 3


@dataclass(frozen=True)
class SequenceTracks:
    frame_index: AnalysedFrameIndex
    boxes: BoxTable  # the counted boxes and those of deleted tracks, sorted by frame

    @classmethod
    def from_results(cls, results: Results, chapters: list[Video], edit_log: EditLogReference | None) -> Self:
        index, tracked = AnalysedFrameIndex.from_results(results, chapters), read_tracked_boxes(results, chapters)
        annotations = tracked[:0]
        if edit_log:
            annotations = get_active_annotations(EditHistory.from_results(results, edit_log), chapters)
        corrected = apply_annotations(tracked, annotations, index)
        rows = corrected.rows
        is_deleted = (rows.kinds == AnnotationKind.FALSE_TRACK) & (rows.origins != BoxOrigin.GAP_FILLED)
        is_deleted &= ~np.isin(rows.track_ids, rows.track_ids[corrected.is_counted])
        return cls(index, _drop_deleted_duplicates(rows[corrected.is_counted | is_deleted]))

    def build_summary(self, results: Results, store: CropStore | None) -> pa.Table:
        boxes, chapters = self.boxes, self.frame_index.chapters
        crops = SequenceCrops.from_store(store, chapters)
        tracks = TrackColumns.from_boxes(boxes, crops)
        label_names = self._match_labels(ImportedLabels.from_results(results, chapters))
        frame_keys = crops.boxes.frame_keys[tracks.best_crops]
        steps = self.frame_index.find_steps(frame_keys).clip(0, len(self.frame_index) - 1)
        file_names = pa.array([store.get_file(video).name for video in chapters] if store else [], pa.string())
        crop_columns = {
            "step": pa.array(steps),
            "sequence_time_s": pa.array(self.frame_index.sequence_times_s[steps]),
            "crop_file": file_names.take(decode_frame_keys(frame_keys)[0]),
            "crop_row": pa.array(crops.file_rows[tracks.best_crops]),
            "embedding": encode_embeddings(tracks.embeddings),
        }
        crop_indices = pa.array(np.cumsum(tracks.is_embedded) - 1, mask=~tracks.is_embedded)
        columns = {
            "sequence_id": pa.repeat(chapters[0].sequence_id, len(tracks.ids)),
            "track_id": tracks.ids,
            "class_name": tracks.class_names,
            "reviewed": tracks.is_reviewed,
            "deleted": ~np.isin(tracks.ids, boxes.track_ids[boxes.is_animal]),
            "label_name": [label_names.get(track_id) for track_id in tracks.ids.tolist()],
        }
        return pa.table(
            columns | {name: each.take(crop_indices) for name, each in crop_columns.items()}, SUMMARY_SCHEMA
        )

    def _match_labels(self, imported: ImportedLabels) -> dict[int, str]:
        """Return, by track ID, the class of the labelled boxes and points that fall on that track and on no other."""
        labels = imported.select_boxes(~pc.field("ignore") & pc.field("class_name").is_valid())
        index, boxes = self.frame_index, self.boxes[self.boxes.is_animal]
        if not (len(labels) and len(boxes)):
            return {}
        steps = (index.find_steps(labels.frame_keys)[:, None] + [-1, 0]).clip(0, len(index) - 1)
        offsets_s = np.abs(index.sequence_times_s[steps] - labels.times_s[:, None])
        nearest_keys = index.frame_keys[steps[np.arange(len(labels)), offsets_s.argmin(1)]]
        labels = labels.replace_columns(frame_keys=nearest_keys)[offsets_s.min(1) <= _MAX_LABEL_OFFSET_S]
        labels = labels.sort_by_frame()
        is_point = (labels.boxes[:, :2] == labels.boxes[:, 2:]).all(1)
        votes: dict[int, Counter[str]] = defaultdict(Counter)
        for selected, match in ((labels[is_point], _match_points), (labels[~is_point], _match_boxes)):
            label_rows, box_rows = match(selected, boxes)
            is_unique = np.bincount(label_rows, minlength=len(selected))[label_rows] == 1
            track_ids, names = boxes.track_ids[box_rows[is_unique]], selected.class_names[label_rows[is_unique]]
            for track_id, name in zip(track_ids.tolist(), names, strict=True):
                votes[track_id][name] += 1
        majorities = ((track_id, *names.most_common(1)[0], names.total()) for track_id, names in votes.items())
        return {track_id: name for track_id, name, count, total in majorities if count >= _MIN_LABEL_AGREEMENT * total}


@dataclass(frozen=True)
class TrackColumns:
    """One value per track, sorted by ID. `embeddings` and `best_crops` have rows only where `is_embedded`."""

    ids: IntArray
    class_names: list[str | None]
    is_reviewed: NDArray[np.bool_]
    is_embedded: NDArray[np.bool_]
    embeddings: Embeddings
    best_crops: IntArray

    @classmethod
    def from_boxes(cls, boxes: BoxTable, crops: SequenceCrops) -> Self:
        """The class of a track is that of its first reviewed box, or else of its first box."""
        order = np.argsort(~boxes.checked, kind="stable")
        ids, first = np.unique(boxes.track_ids[order], return_index=True)
        embedded_ids, embeddings, best_crops = crops.pool_tracks(boxes)
        names, is_reviewed = boxes.class_names[order[first]].tolist(), boxes.checked[order[first]]
        return cls(ids, names, is_reviewed, np.isin(ids, embedded_ids), embeddings, best_crops)


def get_summary_file(results: Results, sequence_id: str) -> Location:
    return get_cache_directory(results) / "tracks" / results.get_file("tracks", sequence_id).name


def _drop_deleted_duplicates(boxes: BoxTable) -> BoxTable:
    """A track that was deleted because another one follows the same animal is no example of a false positive."""
    deleted = boxes[~boxes.is_animal]
    rows, _, ious = find_overlaps(deleted, boxes[boxes.is_animal])
    ids, tracks = np.unique(deleted.track_ids, return_inverse=True)
    overlap_counts = np.bincount(tracks[np.unique(rows[ious >= ANIMAL_IOU])], minlength=len(ids))
    return boxes[~np.isin(boxes.track_ids, ids[2 * overlap_counts >= np.bincount(tracks)])]


def _match_points(points: BoxTable, boxes: BoxTable) -> tuple[IntArray, IntArray]:
    starts, stops = (np.searchsorted(boxes.frame_keys, points.frame_keys, side) for side in ("left", "right"))
    point_rows, box_rows = np.repeat(np.arange(len(points)), stops - starts), concatenate_ranges(starts, stops)
    corners, positions = boxes.boxes[box_rows], points.boxes[point_rows, :2]
    margins = _POINT_MARGIN * (corners[:, 2:] - corners[:, :2])
    is_inside = ((positions >= corners[:, :2] - margins) & (positions <= corners[:, 2:] + margins)).all(1)
    return point_rows[is_inside], box_rows[is_inside]


def _match_boxes(labels: BoxTable, boxes: BoxTable) -> tuple[IntArray, IntArray]:
    label_rows, box_rows, ious = find_overlaps(labels, boxes)
    return label_rows[ious >= ANIMAL_IOU], box_rows[ious >= ANIMAL_IOU]
