"""Chooses the boxes of each track to embed: large, unoccluded, inside the frame, and spread in time."""

import numpy as np
from numpy.typing import NDArray

from fishray.corrections.box_table import BoxTable, IntArray, decode_frame_keys
from fishray.corrections.overlay import find_overlaps
from fishray.results.videos import Video

_EDGE_MARGIN_PX = 2
_TRUNCATION_FACTOR = 0.5  # of the quality of a box at the frame's edge
_MAX_SIZE_RATIO = 1.25  # of the track's median; a still larger box often holds two animals


def select_crop_candidates(
    boxes: BoxTable, has_crop: NDArray[np.bool_], chapters: list[Video], crops_per_track: int
) -> IntArray:
    """Return two rows of `boxes` for each crop that a track lacks. The sharper of the two is to be embedded.

    A track is cut into `crops_per_track` intervals. The first row is the best box of an interval that has no crop. The
    second is its better neighbour, which costs little to decode, or the same row.
    """
    if not len(boxes):
        return np.empty((0, 2), np.int64)
    order = np.argsort(boxes.track_ids, kind="stable")
    _, starts, tracks, lengths = np.unique(
        boxes.track_ids[order], return_index=True, return_inverse=True, return_counts=True
    )
    sizes = np.sqrt(np.prod((boxes.boxes[:, 2:] - boxes.boxes[:, :2]).clip(0), axis=1))[order]
    median_sizes = sizes[np.lexsort([sizes, tracks])][starts + lengths // 2]
    qualities = np.minimum(sizes, _MAX_SIZE_RATIO * median_sizes[tracks]) * compute_visibility(boxes, chapters)[order]
    intervals = tracks * crops_per_track + (np.arange(len(order)) - starts[tracks]) * crops_per_track // lengths[tracks]

    ranked = np.lexsort([-qualities, intervals])
    best = ranked[np.diff(intervals[ranked], prepend=-1) != 0]
    best = best[~np.isin(intervals[best], intervals[has_crop[order]])]
    best = best[np.lexsort([-qualities[best], tracks[best]])]
    ranks = np.arange(len(best)) - np.searchsorted(tracks[best], tracks[best])
    best = best[ranks < crops_per_track - np.bincount(tracks, has_crop[order])[tracks[best]]]

    neighbours = (best[:, None] + [-1, 1]).clip(0, len(order) - 1)
    chapter_indices = decode_frame_keys(boxes.frame_keys[order])[0]
    is_eligible = intervals[neighbours] == intervals[best, None]
    is_eligible &= chapter_indices[neighbours] == chapter_indices[best, None]
    is_eligible &= qualities[neighbours] >= 0.9 * qualities[best, None]
    choices = np.where(is_eligible, qualities[neighbours], -1).argmax(1)
    second = np.where(is_eligible.any(1), neighbours[np.arange(len(best)), choices], best)
    return order[np.column_stack([best, second])]


def compute_visibility(boxes: BoxTable, chapters: list[Video]) -> NDArray[np.float64]:
    """Return a factor from 0 to 1 that is lower for an occluded, truncated or low-scoring box."""
    rows, others, ious = find_overlaps(boxes, boxes)
    areas = np.prod(boxes.boxes[:, 2:] - boxes.boxes[:, :2], axis=1, dtype=float).clip(1e-6)
    intersections = ious * (areas[rows] + areas[others]) / (1 + ious)
    covered = np.bincount(rows, (rows != others) * intersections / areas[rows], len(boxes)).clip(0, 0.9)
    frame_sizes = np.array([(video.width or np.inf, video.height or np.inf) for video in chapters])
    limits = frame_sizes[decode_frame_keys(boxes.frame_keys)[0]] - _EDGE_MARGIN_PX
    is_truncated = ((boxes.boxes[:, :2] < _EDGE_MARGIN_PX) | (boxes.boxes[:, 2:] > limits)).any(1)
    scores = np.nan_to_num(boxes.scores, nan=1).clip(0.01, 1)
    return (1 - covered) ** 2 * np.where(is_truncated, _TRUNCATION_FACTOR, 1) * np.sqrt(scores)
