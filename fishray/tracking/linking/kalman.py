"""Kalman filter and smoother along a path. The four axes of a box are independent.

Each axis has a decaying velocity (an Ornstein-Uhlenbeck process), position diffusion and measurement noise. The decay
keeps predictions over long gaps near the last position, even for erratic motion.

A path is a tracklet's boxes with camera motion subtracted. Camera shifts are accumulated along each path: warping
every box to the first frame would collapse the coordinates towards zero over hours of forward travel.
"""

import math
from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Record, Records, kernel, make_record_dtype
from fishray.tracking.linking.boxes import AXES, HEIGHT, WIDTH, Timeline, X, Y, warp_point

DYNAMICS = make_record_dtype(
    box_noise=np.float64,  # variance, in squared sides of the box
    diffusion=np.float64,  # diagonals² / s
    speed_variance=np.float64,  # (diagonals / s)²
    decay_time_s=np.float64,  # the time in which a velocity decays to 1/e
)
# The transition of one axis over `span_s`, in diagonals. All zeros is a valid initial value.
TRANSITION = make_record_dtype(
    span_s=np.float64,
    travel_s=np.float64,
    decay=np.float64,  # the fraction of the velocity that decays
    position_variance=np.float64,
    covariance=np.float64,
    velocity_variance=np.float64,
)
SPAN_TOLERANCE_S = 1e-6
DIFFUSE_VARIANCE = 1e3  # diagonals²


class KalmanState(NamedTuple):
    """The state of one axis. Compiled code keeps this tuple in registers; arrays store it as KALMAN_STATE."""

    position: float
    velocity: float
    position_variance: float
    covariance: float
    velocity_variance: float


KALMAN_STATE = make_record_dtype(**dict.fromkeys(KalmanState._fields, np.float64))
# One axis of one box. A path is (boxes, AXES) of these.
SAMPLE = make_record_dtype(
    time_s=np.float64,  # absolute time from the path's first box
    diagonal=np.float64,
    drift=np.float64,  # the accumulated camera shift since the path's first box
    measured=np.float64,  # without the drift
    noise_scale=np.float64,  # the squared side along this axis, times the box's noise factor
    state=KALMAN_STATE,
)


class Measurements(NamedTuple):
    """The boxes from which paths are built."""

    steps: Indices
    boxes: Floats
    noise_factors: Floats  # infinite for the placeholder of a missed detection


def allocate_path(length: int) -> Records:
    return np.empty((length, AXES), SAMPLE)


@kernel
def fill_path(
    timeline: Timeline, measurements: Measurements, members: Indices, first: int, direction: int, path: Records
) -> None:
    """Fill `path` from `members[first]` onwards, forwards in time if `direction` is 1, backwards if −1."""
    steps, boxes, noise_factors = measurements
    origin_s, previous = timeline.times_s[steps[members[first]]], members[first]
    for row in range(len(path)):
        box = members[first + direction * row]
        shift = _compute_camera_shift(timeline, boxes, min(previous, box), steps[previous], steps[box])
        diagonal = math.sqrt(boxes[box, WIDTH] * boxes[box, WIDTH] + boxes[box, HEIGHT] * boxes[box, HEIGHT])
        for axis in range(AXES):
            sample, side = path[row, axis], boxes[box, WIDTH + axis % 2]
            sample.time_s, sample.diagonal = abs(timeline.times_s[steps[box]] - origin_s), diagonal
            sample.drift = path[row - 1, axis].drift + direction * shift[axis] if row else 0.0
            sample.measured = boxes[box, axis] - sample.drift
            sample.noise_scale = side * side * noise_factors[box]
        previous = box


@kernel
def _compute_camera_shift(
    timeline: Timeline, boxes: Floats, earlier: int, from_step: int, to_step: int
) -> tuple[float, float, float, float]:
    """Return the camera's shift of each axis of box `earlier` between two steps, given in either order."""
    x, y, zoom = boxes[earlier, X], boxes[earlier, Y], 1.0
    for step in range(min(from_step, to_step) + 1, max(from_step, to_step) + 1):
        x, y = warp_point(timeline.camera_motion, step, x, y)
        zoom *= timeline.zoom[step]
    growth = zoom - 1
    return x - boxes[earlier, X], y - boxes[earlier, Y], growth * boxes[earlier, WIDTH], growth * boxes[earlier, HEIGHT]


@kernel
def set_transition(transition: Record, dynamics: Record, span_s: float) -> None:
    """Recompute `transition` only if `span_s` changed; nearly all steps are equally long."""
    if abs(span_s - transition.span_s) > SPAN_TOLERANCE_S:
        decay_time_s, speed_variance = dynamics.decay_time_s, dynamics.speed_variance
        decay = -math.expm1(-span_s / decay_time_s)
        travel_variance = decay_time_s * (2 * span_s - decay_time_s * decay * (2 + decay))
        transition.span_s, transition.travel_s, transition.decay = span_s, decay_time_s * decay, decay
        transition.position_variance = speed_variance * travel_variance + dynamics.diffusion * span_s
        transition.covariance = speed_variance * decay_time_s * decay * decay
        transition.velocity_variance = speed_variance * decay * (2 - decay)


@kernel
def predict_state(state: Record, transition: Record, diagonal: float) -> KalmanState:
    travel_s, retained, scale = transition.travel_s, 1 - transition.decay, diagonal * diagonal
    covariance = state.covariance + travel_s * state.velocity_variance
    position_variance = state.position_variance + travel_s * (state.covariance + covariance)
    return KalmanState(
        state.position + travel_s * state.velocity,
        retained * state.velocity,
        position_variance + scale * transition.position_variance,
        retained * covariance + scale * transition.covariance,
        retained * retained * state.velocity_variance + scale * transition.velocity_variance,
    )


@kernel
def filter_path(path: Records, dynamics: Records, transitions: Records) -> None:
    """Set each sample's state to the posterior given that sample and the earlier ones."""
    for axis in range(AXES):
        first = path[0, axis]
        scale = first.diagonal * first.diagonal
        prior = KalmanState(first.measured, 0.0, scale * DIFFUSE_VARIANCE, 0.0, scale * dynamics[axis].speed_variance)
        _correct_sample(first, prior, dynamics[axis].box_noise)
    for row in range(1, len(path)):
        for axis in range(AXES):
            earlier, sample = path[row - 1, axis], path[row, axis]
            set_transition(transitions[axis], dynamics[axis], sample.time_s - earlier.time_s)
            predicted = predict_state(earlier.state, transitions[axis], sample.diagonal)
            _correct_sample(sample, predicted, dynamics[axis].box_noise)


@kernel
def smooth_path(path: Records, dynamics: Records, transitions: Records) -> None:
    """Smooth the positions and velocities of a filtered path (Rauch-Tung-Striebel)."""
    for row in range(len(path) - 1, 0, -1):
        for axis in range(AXES):
            earlier, sample = path[row - 1, axis], path[row, axis]
            set_transition(transitions[axis], dynamics[axis], sample.time_s - earlier.time_s)
            _smooth_state(earlier.state, sample.state, transitions[axis], sample.diagonal)


@kernel
def _correct_sample(sample: Record, expected: KalmanState, box_noise: float) -> None:
    state, error = sample.state, sample.measured - expected.position
    precision = 1 / (expected.position_variance + box_noise * sample.noise_scale)
    position_gain, velocity_gain = expected.position_variance * precision, expected.covariance * precision
    state.position = expected.position + position_gain * error
    state.velocity = expected.velocity + velocity_gain * error
    state.position_variance = expected.position_variance * (1 - position_gain)
    state.covariance = expected.covariance * (1 - position_gain)
    state.velocity_variance = expected.velocity_variance - velocity_gain * expected.covariance


@kernel
def _smooth_state(state: Record, later: Record, transition: Record, diagonal: float) -> None:
    position, velocity, position_variance, covariance, velocity_variance = predict_state(state, transition, diagonal)
    position_error, velocity_error = later.position - position, later.velocity - velocity
    inverse = 1 / (position_variance * velocity_variance - covariance * covariance)
    position_adjoint = (velocity_variance * position_error - covariance * velocity_error) * inverse
    later_adjoint = (position_variance * velocity_error - covariance * position_error) * inverse
    velocity_adjoint = transition.travel_s * position_adjoint + (1 - transition.decay) * later_adjoint
    state.position += state.position_variance * position_adjoint + state.covariance * velocity_adjoint
    state.velocity += state.covariance * position_adjoint + state.velocity_variance * velocity_adjoint
