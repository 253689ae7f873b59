"""Join the surfacings of animals that travel as a group and dive for longer than their own motion can be predicted.

The group's path is integrated from the velocities of whichever animals are visible. formation.py then assigns the
surfacings to animals by their positions relative to that path. Points are complex numbers, x + iy.
"""

from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Mask
from fishray.tracking.assignment import NONE
from fishray.tracking.columns import SequenceDetections, Tracks, assign_track_classes
from fishray.tracking.linking.boxes import build_timeline, to_bounds
from fishray.tracking.linking.formation import Points, Surfacings, assign_surfacings
from fishray.tracking.linking.tracklets import Tracklets
from fishray.tracking.settings import LinkerSettings

ENDPOINT_WINDOW_S = 3.0  # positions are averaged over this much of each end of a surfacing
VELOCITY_WINDOW_S = 2.0  # on each side of a step
FULL_WEIGHT_S = 3.0  # a shorter track may be a wave, so it has less weight in the group's velocity
MIN_JUMP_DIAGONALS = 0.8  # from the position that the velocity around a link predicts
MIN_JUMP_RATIO = 6.0  # to the 90th percentile of that error, so that erratic motion does not split tracks
JUMP_VELOCITY_BOXES = 5  # on each side of the link


class _Boxes(NamedTuple):
    """The detected boxes of one encounter, sorted by track and then by step."""

    steps: Indices
    times_s: Floats
    positions: Points  # relative to the background, in median box diagonals


def link_dives(detections: SequenceDetections, tracks: Tracks, settings: LinkerSettings) -> Tracks:
    """Give the surfacings of one animal one track id. No boxes are interpolated during a dive."""
    if len(tracks.steps) == 0:
        return tracks
    camera_motion, times_s = build_timeline(detections).camera_motion, detections.times_s
    animal_ids = np.full(len(tracks.steps), NONE)  # the row at which each row's animal first appears
    breaks = np.flatnonzero(np.diff(times_s[tracks.steps]) > max(settings.max_dive_s, settings.max_gap_s)) + 1
    for encounter in np.split(np.arange(len(tracks.steps)), breaks):
        rows = encounter[np.argsort(tracks.track_ids[encounter], kind="stable")]
        detected = np.flatnonzero(tracks.detection_rows[rows] >= 0)
        if len(detected):
            boxes = _stabilize_boxes(detections, tracks.detection_rows[rows[detected]], camera_motion)
            pieces = _split_at_jumps(boxes, tracks.track_ids[rows[detected]])
            first_rows, last_rows = detected[pieces.first_boxes], detected[pieces.last_boxes]
            first_indices = assign_surfacings(_measure_surfacings(boxes, pieces, times_s), settings)
            for first, last, animal_id in zip(first_rows, last_rows, rows[first_rows[first_indices]], strict=True):
                animal_ids[rows[first : last + 1]] = animal_id
    kept = np.flatnonzero(animal_ids != NONE)
    track_ids, detection_rows = np.unique(animal_ids[kept], return_inverse=True)[1] + 1, tracks.detection_rows[kept]
    scores = np.where(detection_rows >= 0, detections.scores[detection_rows], 0)
    class_ids = assign_track_classes(track_ids, detections.class_ids[detection_rows], scores)
    return Tracks(tracks.steps[kept], track_ids, detection_rows, tracks.boxes[kept], class_ids)


def _stabilize_boxes(detections: SequenceDetections, rows: Indices, camera_motion: Floats) -> _Boxes:
    steps = detections.steps[rows]
    scales, shifts = (
        column[steps - steps.min()] for column in _compute_stabilization(camera_motion[steps.min() : steps.max() + 1])
    )
    top_left, bottom_right = detections.boxes[rows].astype(np.float64).view(np.complex128).T
    diagonal = np.median(np.abs(scales * (bottom_right - top_left)))
    return _Boxes(steps, detections.times_s[steps], (scales * (top_left + bottom_right) / 2 + shifts) / diagonal)


def _split_at_jumps(boxes: _Boxes, track_ids: Indices) -> Tracklets:
    """Return the tracks' pieces in order of their first steps.

    A track jumps if the linker joined an animal that dived to a neighbour that surfaced a moment later.
    """
    _, times_s, positions = boxes
    after = np.flatnonzero(track_ids[1:] == track_ids[:-1]) + 1
    before, ids = after - 1, track_ids[after]
    first = np.maximum(np.searchsorted(track_ids, ids), before - JUMP_VELOCITY_BOXES)
    last = np.minimum(np.searchsorted(track_ids, ids, "right") - 1, after + JUMP_VELOCITY_BOXES)
    moves, gaps_s = positions[after] - positions[before], times_s[after] - times_s[before]
    velocities = (positions[last] - positions[first] - moves) / (times_s[last] - times_s[first] - gaps_s).clip(1e-3)
    is_start = np.ones(len(positions), np.bool_)
    errors = np.abs(moves - velocities * gaps_s)
    min_jump = max(MIN_JUMP_DIAGONALS, MIN_JUMP_RATIO * np.quantile(errors, 0.9) if len(errors) else 0)
    is_start[after] = (errors > min_jump) & (first < before) & (last > after)
    starts = np.flatnonzero(is_start)
    lengths, order = np.diff(starts, append=len(positions)), np.argsort(boxes.steps[starts], kind="stable")
    members = np.argsort(np.repeat(np.argsort(order), lengths), kind="stable")
    return Tracklets(members, to_bounds(lengths[order]))


def _measure_surfacings(boxes: _Boxes, pieces: Tracklets, step_times_s: Floats) -> Surfacings:
    steps, times_s, positions = _Boxes._make(column[pieces.members] for column in boxes)
    start_s, end_s = boxes.times_s[pieces.first_boxes], boxes.times_s[pieces.last_boxes]
    weights = pieces.repeat_per_box(np.minimum((end_s - start_s) / FULL_WEIGHT_S, 1) ** 2)
    weights[pieces.bounds[:-1]] = 0  # a first box has no displacement
    steps, step_times_s = steps - steps.min(), step_times_s[steps.min() : steps.max() + 1]
    positions -= _integrate_group_path(positions, steps, weights, step_times_s)[steps]

    def compute_mean_positions(mask: Mask) -> Points:
        totals: Points = np.add.reduceat(positions * mask, pieces.bounds[:-1])
        return totals * (1 / np.add.reduceat(mask, pieces.bounds[:-1]))

    is_near_start = times_s <= pieces.repeat_per_box(start_s) + ENDPOINT_WINDOW_S
    is_near_end = times_s >= pieces.repeat_per_box(end_s) - ENDPOINT_WINDOW_S
    return Surfacings(start_s, end_s, compute_mean_positions(is_near_start), compute_mean_positions(is_near_end))


def _compute_stabilization(camera_motion: Floats) -> tuple[Points, Points]:
    """Return each step's similarity transform to fixed coordinates, as `scale * point + shift`."""
    (xx, xy, x), (yx, yy, y) = camera_motion.transpose(1, 2, 0)
    factors = (xx + yy) / 2 + 1j * (yx - xy) / 2
    scales = np.cumprod(1 / np.where(factors == 0, 1, factors), dtype=np.complex128)
    return scales, -np.cumsum(scales * (x + 1j * y))


def _integrate_group_path(positions: Points, steps: Indices, weights: Floats, times_s: Floats) -> Points:
    """Return the group's position at each of `times_s`. `weights` are those of the displacements into each row."""
    rows = np.flatnonzero(weights)
    if len(rows) == 0:
        return np.zeros(len(times_s), np.complex128)
    rows = rows[np.argsort(steps[rows], kind="stable")]
    sample_times_s, moves = times_s[steps[rows]], weights[rows] * (positions[rows] - positions[rows - 1])
    durations_s = weights[rows] * (sample_times_s - times_s[steps[rows - 1]])
    observed_s = np.unique(sample_times_s)
    first, stop = np.searchsorted(sample_times_s, [observed_s - VELOCITY_WINDOW_S, observed_s + VELOCITY_WINDOW_S])
    total_moves, total_durations_s = np.cumsum(np.r_[0, moves]), np.cumsum(np.r_[0, durations_s])
    means = (total_moves[stop] - total_moves[first]) / (total_durations_s[stop] - total_durations_s[first])
    return np.cumsum(np.interp(times_s, observed_s, means) * np.diff(times_s, prepend=times_s[0]))
