"""The linker's input: sorted boxes in centre-size form, camera motion, and each box's neighbourhood."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Record, Records, entry_point, kernel, make_record_dtype
from fishray.tracking.columns import SequenceDetections
from fishray.tracking.online.tracker import compute_median_step_s
from fishray.tracking.overlaps import BOX, compute_iou

X, Y, WIDTH, HEIGHT = range(4)  # the axes of a centred box; the side along centre axis `a` is `a + WIDTH`
AXES = 4
MAX_STEP_S = 1.0  # the maximum duration that one frame represents
MAX_ZOOM = 2.0  # per step; a larger zoom is treated as a failed estimate

NEIGHBOUR_RADIUS = 1.5  # in box diagonals

# Distances are over all four axes, so boxes of very different sizes are distant.
NEIGHBOURHOOD = make_record_dtype(
    overlap=np.float64,  # the maximum IoU with a box of higher score
    other_class_overlap=np.float64,  # the same, among boxes of other classes
    other_class_box=np.int64,  # the box that has that IoU, if it is positive
    squared_spacing=np.float64,  # to the nearest box that is confident or scores higher
    neighbour_count=np.int64,  # confident boxes within one diagonal, if this one is confident too
)


class Timeline(NamedTuple):
    times_s: Floats
    camera_motion: Floats  # the identity where unknown
    zoom: Floats


@dataclass(frozen=True)
class LinkerInput:
    """Boxes sorted by step, then by centre x. The linker identifies a box by its index in these columns."""

    timeline: Timeline
    median_step_s: float
    durations_s: Floats  # the duration that each step represents
    viewport: Floats  # [[left, top], [right, bottom]]
    detection_rows: Indices
    steps: Indices
    corners: Records  # of BOX
    boxes: Floats  # (boxes, AXES)
    diagonals: Floats
    scores: Floats
    class_ids: Indices

    def __len__(self) -> int:
        return len(self.steps)

    def get_times_s(self, boxes: Indices) -> Floats:
        return self.timeline.times_s[self.steps[boxes]]

    def compute_step_bounds(self, sorted_steps: Indices) -> Indices:
        """Return the index in `sorted_steps` at which each step begins, followed by the total length."""
        return to_bounds(np.bincount(sorted_steps, minlength=len(self.durations_s)))


def find_usable_rows(detections: SequenceDetections, min_score: float) -> Indices:
    x1, y1, x2, y2 = detections.boxes.T
    return np.flatnonzero((detections.scores >= min_score) & (x2 > x1) & (y2 > y1))


def build_linker_input(detections: SequenceDetections, rows: Indices) -> LinkerInput:
    rows = _sort_rows(detections, rows)
    corners = detections.boxes.take(rows, axis=0).astype(np.float64)
    boxes = _to_centre_size(corners)
    return LinkerInput(
        timeline=build_timeline(detections),
        median_step_s=compute_median_step_s(detections),
        durations_s=_compute_durations_s(detections.times_s),
        viewport=_compute_viewport(detections.frame_size, corners),
        detection_rows=rows,
        steps=detections.steps[rows],
        corners=corners.view(BOX).ravel(),
        boxes=boxes,
        diagonals=np.sqrt(boxes[:, WIDTH] ** 2 + boxes[:, HEIGHT] ** 2),
        scores=detections.scores[rows].astype(np.float64),
        class_ids=detections.class_ids[rows],
    )


def to_corners(boxes: Floats) -> Floats:
    x, y, half_width, half_height = boxes[:, X], boxes[:, Y], boxes[:, WIDTH] / 2, boxes[:, HEIGHT] / 2
    return np.stack([x - half_width, y - half_height, x + half_width, y + half_height], axis=1)


def to_bounds(lengths: Indices) -> Indices:
    return np.concatenate([[0], np.cumsum(lengths)])


def find_neighbours(inputs: LinkerInput, confident_score: float) -> Records:
    """Return one NEIGHBOURHOOD per box."""
    neighbours = np.zeros(len(inputs), NEIGHBOURHOOD)
    neighbours["squared_spacing"] = (NEIGHBOUR_RADIUS * inputs.diagonals) ** 2
    step_ends = inputs.compute_step_bounds(inputs.steps)[inputs.steps + 1]
    columns = (inputs.corners, inputs.boxes, inputs.diagonals, inputs.scores, inputs.class_ids)
    _scan_neighbours(step_ends, *columns, confident_score, neighbours)
    return neighbours


def _to_centre_size(corners: Floats) -> Floats:
    x1, y1, x2, y2 = corners.T
    return np.stack([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], axis=1)


def _sort_rows(detections: SequenceDetections, rows: Indices) -> Indices:
    x1, _, x2, _ = detections.boxes.T
    x = x1[rows].astype(np.float64) + x2[rows]
    return rows[np.argsort(detections.steps[rows] + (x - x.min()) / (2 * np.ptp(x) + 1), kind="stable")]


def build_timeline(detections: SequenceDetections) -> Timeline:
    motion = detections.camera_motion.astype(np.float64)
    zoom = np.sqrt(np.abs(motion[:, X, X] * motion[:, Y, Y] - motion[:, X, Y] * motion[:, Y, X]))
    is_valid = (zoom > 1 / MAX_ZOOM) & (zoom < MAX_ZOOM) & ~np.isnan(motion[:, X, -1] + motion[:, Y, -1])
    motion[~is_valid], zoom[~is_valid] = np.eye(2, 3), 1.0
    return Timeline(detections.times_s.copy(), motion, zoom)


def _compute_durations_s(times_s: Floats) -> Floats:
    """Use the shorter of the two intervals next to each step, so that a pause in the recording adds nothing."""
    intervals = np.concatenate([[np.inf], np.diff(times_s), [np.inf]])
    return np.minimum(intervals[:-1], intervals[1:]).clip(max=MAX_STEP_S)


def _compute_viewport(frame_size: tuple[int, int] | None, corners: Floats) -> Floats:
    """Return the frame's bounds or, if `frame_size` is None, the extent from the origin to the furthest box.

    The top and left edges move only if a box's centre lies beyond them.
    """
    if frame_size is not None:
        return np.array([(0, 0), frame_size], np.float64)
    x1, y1, x2, y2 = corners.T
    top_left = [low.min() if (low + high).min() < 0 else 0.0 for low, high in ((x1, x2), (y1, y2))]
    return np.array([top_left, (x2.max(initial=1), y2.max(initial=1))])


@kernel
def warp_point(camera_motion: Floats, step: int, x: float, y: float) -> tuple[float, float]:
    """Map a background point from the previous step's pixels to those of `step`."""
    return (
        camera_motion[step, X, X] * x + camera_motion[step, X, Y] * y + camera_motion[step, X, -1],
        camera_motion[step, Y, X] * x + camera_motion[step, Y, Y] * y + camera_motion[step, Y, -1],
    )


@kernel
def find_x_index(boxes: Floats, low: int, high: int, x: float) -> int:
    """Return the index of the first of one step's `boxes[low:high]` whose centre is right of `x`."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if boxes[middle, X] > x else (middle + 1, high)
    return low


@kernel
def compute_squared_distance(boxes: Floats, first: int, second: int) -> float:
    total = 0.0
    for axis in range(AXES):
        difference = boxes[first, axis] - boxes[second, axis]
        total += difference * difference
    return total


@kernel
def _update_overlap(lower: Record, higher: int, iou: float, classes_differ: bool) -> None:
    lower.overlap = max(lower.overlap, iou)
    if classes_differ and iou > lower.other_class_overlap:
        lower.other_class_overlap, lower.other_class_box = iou, higher


@kernel
def _update_spacing(higher: Record, lower: Record, distance: float, radius: float, both_confident: bool) -> None:
    """Both `distance` and `radius` are squared."""
    lower.squared_spacing = min(lower.squared_spacing, distance)
    if both_confident:
        higher.squared_spacing = min(higher.squared_spacing, distance)
        higher.neighbour_count += distance < radius
        lower.neighbour_count += distance < radius


@entry_point
def _scan_neighbours(
    step_ends: Indices,
    corners: Records,
    boxes: Floats,
    diagonals: Floats,
    scores: Floats,
    class_ids: Indices,
    confident_score: float,
    neighbours: Records,
) -> None:
    for left in range(len(boxes)):
        for right in range(left + 1, step_ends[left]):
            if boxes[right, X] - boxes[left, X] > NEIGHBOUR_RADIUS * diagonals[left]:
                break
            higher, lower = (left, right) if scores[left] >= scores[right] else (right, left)
            iou = compute_iou(corners[left], corners[right])
            _update_overlap(neighbours[lower], higher, iou, class_ids[left] != class_ids[right])
            distance, radius = compute_squared_distance(boxes, left, right), diagonals[left] * diagonals[right]
            _update_spacing(neighbours[higher], neighbours[lower], distance, radius, scores[lower] >= confident_score)
