"""Convert tracklets to tracks: a smoothed box at every step, and one class per track."""

from dataclasses import dataclass

import numpy as np

from fishray.jit import Floats, Indices, Mask, Records, entry_point
from fishray.tracking.assignment import EDGE, NONE, select_edges, set_edge
from fishray.tracking.columns import Tracks, assign_track_classes
from fishray.tracking.linking.boxes import AXES, WIDTH, LinkerInput, Timeline, X, Y, find_x_index, to_bounds, to_corners
from fishray.tracking.linking.kalman import TRANSITION, Measurements, allocate_path, fill_path, filter_path, smooth_path
from fishray.tracking.linking.motion import MotionModel
from fishray.tracking.linking.tracklets import Tracklets
from fishray.tracking.overlaps import BOX, compute_iou

MIN_GAP_FILL_IOU = 0.5
MIN_SIDE_FRACTION = 0.25  # smoothing overshoots where a box shrinks abruptly


@dataclass(frozen=True)
class _DenseTracks:
    """One row per step of each track, grouped by track. The member of a missed step is NONE."""

    tracklets: Tracklets
    steps: Indices


def complete_tracks(inputs: LinkerInput, tracklets: Tracklets, motion: MotionModel) -> Tracks:
    dense = _expand_to_all_steps(inputs, tracklets)
    boxes = _smooth_boxes(inputs, dense, motion)
    gaps, matched = _match_unused_boxes(inputs, dense, boxes)
    if len(gaps):
        dense.tracklets.members[gaps] = matched
        boxes = _smooth_boxes(inputs, dense, motion)
    return _to_tracks(inputs, dense, boxes, _assign_classes(inputs, tracklets))


def _expand_to_all_steps(inputs: LinkerInput, tracklets: Tracklets) -> _DenseTracks:
    first_steps = inputs.steps[tracklets.first_boxes]
    bounds = to_bounds(inputs.steps[tracklets.last_boxes] - first_steps + 1)
    dense, offsets = Tracklets(np.full(bounds[-1], NONE), bounds), bounds[:-1] - first_steps
    dense.members[inputs.steps[tracklets.members] + tracklets.repeat_per_box(offsets)] = tracklets.members
    return _DenseTracks(dense, np.arange(bounds[-1]) - dense.repeat_per_box(offsets))


def _smooth_boxes(inputs: LinkerInput, dense: _DenseTracks, motion: MotionModel) -> Floats:
    measurements = _build_measurements(inputs, dense, motion)
    rows, bounds, boxes = np.arange(len(dense.steps)), dense.tracklets.bounds, np.empty_like(measurements.boxes)
    scratch, transitions = allocate_path(int(dense.tracklets.lengths.max())), np.zeros(AXES, TRANSITION)
    _smooth_paths(inputs.timeline, measurements, rows, bounds, motion.dynamics, scratch, transitions, boxes)
    return boxes


def _build_measurements(inputs: LinkerInput, dense: _DenseTracks, motion: MotionModel) -> Measurements:
    """Interpolate a box in each gap. It has zero weight, and only locates where camera motion is evaluated."""
    members = dense.tracklets.members
    boxes, noise_factors = inputs.boxes.take(members, axis=0), motion.measurements.noise_factors[members]
    gaps, detected = np.flatnonzero(members == NONE), np.flatnonzero(members != NONE)
    following = np.searchsorted(detected, gaps)
    before, after = detected[following - 1], detected[following]
    fractions = ((gaps - before) / (after - before))[:, None]
    boxes[gaps], noise_factors[gaps] = (1 - fractions) * boxes[before] + fractions * boxes[after], np.inf
    return Measurements(dense.steps, boxes, noise_factors)


def _match_unused_boxes(inputs: LinkerInput, dense: _DenseTracks, boxes: Floats) -> tuple[Indices, Indices]:
    """Return gap rows, and the unused detections that overlap their interpolated boxes."""
    members = dense.tracklets.members
    gaps, is_unused = np.flatnonzero(members == NONE), np.ones(len(inputs), np.bool_)
    is_unused[members[members != NONE]] = False
    targets, edges = to_corners(boxes.take(gaps, axis=0)).view(BOX).ravel(), np.zeros(len(gaps), EDGE)
    step_bounds = inputs.compute_step_bounds(inputs.steps)
    _find_best_overlaps(targets, dense.steps[gaps], step_bounds, inputs.boxes, inputs.corners, is_unused, edges)
    edges = edges[edges["weight"] > MIN_GAP_FILL_IOU]
    edges = edges[select_edges(edges)]
    return gaps[edges["row"]], edges["column"]


def _assign_classes(inputs: LinkerInput, tracklets: Tracklets) -> Indices:
    class_ids, scores = inputs.class_ids[tracklets.members], inputs.scores[tracklets.members]
    return assign_track_classes(tracklets.member_ids, class_ids, scores)[tracklets.bounds[:-1]]


def _to_tracks(inputs: LinkerInput, dense: _DenseTracks, boxes: Floats, classes: Indices) -> Tracks:
    members = dense.tracklets.members
    visible = np.flatnonzero((members != NONE) | _is_in_viewport(inputs, boxes))
    visible = visible[np.argsort(dense.steps[visible], kind="stable")]
    track_indices, members = dense.tracklets.member_ids[visible], members[visible]
    rows = np.where(members == NONE, NONE, inputs.detection_rows[members])
    corners = to_corners(boxes).astype(np.float32).take(visible, axis=0)
    return Tracks(dense.steps[visible], track_indices + 1, rows, corners, classes[track_indices])


def _is_in_viewport(inputs: LinkerInput, boxes: Floats) -> Mask:
    """The camera may pan away from an animal and back; no box is interpolated outside the viewport."""
    (left, top), (right, bottom) = inputs.viewport
    return (boxes[:, X] >= left) & (boxes[:, X] <= right) & (boxes[:, Y] >= top) & (boxes[:, Y] <= bottom)


@entry_point
def _smooth_paths(
    timeline: Timeline,
    measurements: Measurements,
    rows: Indices,
    bounds: Indices,
    dynamics: Records,
    scratch: Records,
    transitions: Records,
    boxes: Floats,
) -> None:
    for tracklet in range(len(bounds) - 1):
        first, path = bounds[tracklet], scratch[: bounds[tracklet + 1] - bounds[tracklet]]
        fill_path(timeline, measurements, rows, first, 1, path)
        filter_path(path, dynamics, transitions)
        smooth_path(path, dynamics, transitions)
        for row in range(len(path)):
            for axis in range(AXES):
                minimum = MIN_SIDE_FRACTION * measurements.boxes[first + row, axis] if axis >= WIDTH else -np.inf
                boxes[first + row, axis] = max(path[row, axis].state.position + path[row, axis].drift, minimum)


@entry_point
def _find_best_overlaps(
    targets: Records, steps: Indices, bounds: Indices, boxes: Floats, corners: Records, is_unused: Mask, edges: Records
) -> None:
    for gap in range(len(targets)):
        stop = bounds[steps[gap] + 1]
        # Two boxes with an IoU above one half contain each other's centres.
        for box in range(find_x_index(boxes, bounds[steps[gap]], stop, targets[gap].x1), stop):
            if boxes[box, X] > targets[gap].x2:
                break
            iou = compute_iou(targets[gap], corners[box])
            if is_unused[box] and iou > edges[gap].weight:
                set_edge(edges, gap, gap, box, iou)
