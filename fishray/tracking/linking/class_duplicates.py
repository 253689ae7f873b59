"""Merge the boxes of an animal that was detected as several classes. Detectors suppress duplicates per class."""

from dataclasses import replace

import numpy as np

from fishray.jit import Indices, Mask
from fishray.tracking.columns import SequenceDetections, Tracks
from fishray.tracking.linking.boxes import build_linker_input, find_neighbours, find_usable_rows

MIN_DUPLICATE_IOU = 0.45
MAX_CROSSING_FRACTION = 0.25  # of the shorter of two online tracks; an overlap that lasts longer is one animal


def merge_class_duplicates(detections: SequenceDetections, online: Tracks, min_score: float) -> SequenceDetections:
    """Make the highest-scoring box of each animal the score-weighted mean of its boxes, and the others empty.

    Without the mean, the box would jump whenever another class scores highest, and each class would get a track. Rows
    keep their indices, and the linker skips empty boxes.
    """
    rows = find_usable_rows(detections, min_score)
    if len(rows) == 0 or np.ptp(detections.class_ids) == 0:
        return detections
    inputs = build_linker_input(detections, rows)
    neighbours, rows = find_neighbours(inputs, np.inf), inputs.detection_rows
    duplicates = np.flatnonzero(neighbours["other_class_overlap"] >= MIN_DUPLICATE_IOU)
    track_ids = np.zeros(len(detections.steps), np.int64)
    track_ids[online.detection_rows] = online.track_ids
    pairs = track_ids[rows[np.stack([duplicates, neighbours["other_class_box"][duplicates]])]]
    duplicates = duplicates[~_is_crossing(pairs, np.bincount(online.track_ids, minlength=1))]
    winners = np.arange(len(rows))
    winners[duplicates] = neighbours["other_class_box"][duplicates]
    while (winners[winners] != winners).any():
        winners = winners[winners]
    weights, boxes, merged = inputs.scores + 1e-6, detections.boxes.copy(), np.unique(winners[duplicates])
    totals = np.column_stack([np.bincount(winners, weights * corner) for corner in boxes[rows].T])
    boxes[rows[merged]] = totals[merged] / np.bincount(winners, weights)[merged, None]
    boxes[rows[duplicates]] = 0
    return replace(detections, boxes=boxes)


def _is_crossing(pairs: Indices, track_lengths: Indices) -> Mask:
    """`pairs` is (2, overlaps) of online track ids. Id 0 is a box without a track, and has length 0."""
    keys = pairs.min(axis=0) * len(track_lengths) + pairs.max(axis=0)
    _, indices, overlap_counts = np.unique(keys, return_inverse=True, return_counts=True)
    return overlap_counts[indices] < MAX_CROSSING_FRACTION * track_lengths[pairs].min(axis=0)
