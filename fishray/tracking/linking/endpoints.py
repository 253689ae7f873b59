"""The start and end of each tracklet: its Kalman state, and the probability that the track stops there."""

import math
from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Record, Records, entry_point, kernel, make_record_dtype
from fishray.tracking.linking.birth_death import BORDER_MARGIN, BirthDeathRates
from fishray.tracking.linking.boxes import AXES, WIDTH, LinkerInput, Timeline, X, Y
from fishray.tracking.linking.kalman import (
    KALMAN_STATE,
    TRANSITION,
    Measurements,
    allocate_path,
    fill_path,
    filter_path,
)
from fishray.tracking.linking.likelihood import TYPICAL_GAP_S
from fishray.tracking.linking.motion import MotionModel
from fishray.tracking.linking.tracklets import Tracklets

MAX_FILTERED_BOXES = 20  # earlier boxes barely change the state at the endpoint
BORDER_LIFETIME_S = 4.0  # how long an animal stays at the frame's border
MAX_STOP_PROBABILITY = 0.7
CLUTTER_STOP_PROBABILITY = 0.3
MAX_EXIT_S = 0.25

ENDPOINT = make_record_dtype(
    step=np.int64,
    duration_s=np.float64,
    diagonal=np.float64,
    is_at_border=np.bool_,
    exit_s=np.float64,  # time until it leaves the frame; infinite unless it is at the border and moving outward
    stop_probability=np.float64,
)


class Endpoints(NamedTuple):
    """One endpoint per tracklet. Velocities point away from the tracklet, so they are reversed at its start."""

    attributes: Records  # of ENDPOINT
    boxes: Floats
    states: Records  # (endpoints, AXES) of KALMAN_STATE


def compute_endpoints(
    inputs: LinkerInput,
    tracklets: Tracklets,
    motion: MotionModel,
    rates: BirthDeathRates,
    probabilities: Floats,
    direction: int,
) -> Endpoints:
    """Return the tracklets' ends if `direction` is 1, or their starts if it is −1."""
    indices = tracklets.bounds[1:] - 1 if direction == 1 else tracklets.bounds[:-1]
    endpoints = _init_endpoints(inputs, tracklets.members[indices])
    lengths = np.minimum(tracklets.lengths, MAX_FILTERED_BOXES)
    scratch, transitions = allocate_path(MAX_FILTERED_BOXES), np.zeros(AXES, TRANSITION)
    _filter_endpoints(
        inputs.timeline, motion.measurements, tracklets.members, indices, lengths, direction,
        motion.dynamics, inputs.viewport, scratch, transitions, endpoints,
    )  # fmt: skip
    times_s, attributes = inputs.timeline.times_s, endpoints.attributes
    remaining_s = np.abs(times_s[-1 if direction == 1 else 0] - times_s[attributes["step"]])
    attributes["stop_probability"] = _compute_stop_probabilities(attributes, remaining_s, rates, probabilities)
    return endpoints


def _init_endpoints(inputs: LinkerInput, boxes: Indices) -> Endpoints:
    attributes, steps = np.zeros(len(boxes), ENDPOINT), inputs.steps[boxes]
    attributes["step"], attributes["duration_s"] = steps, inputs.durations_s[steps]
    attributes["diagonal"], attributes["exit_s"] = inputs.diagonals[boxes], np.inf
    return Endpoints(attributes, inputs.boxes.take(boxes, axis=0), np.empty((len(boxes), AXES), KALMAN_STATE))


def _compute_stop_probabilities(
    attributes: Records, remaining_s: Floats, rates: BirthDeathRates, probabilities: Floats
) -> Floats:
    """A tracklet stops if its animal leaves, is missed for the rest of the recording, or is clutter."""
    stop_rates = rates.interior_rate + attributes["is_at_border"] / BORDER_LIFETIME_S
    missed = rates.miss_probability * TYPICAL_GAP_S / (TYPICAL_GAP_S + remaining_s)
    if_animal = np.minimum(stop_rates * attributes["duration_s"] + missed, MAX_STOP_PROBABILITY)
    return probabilities * if_animal + (1 - probabilities) * CLUTTER_STOP_PROBABILITY


@kernel
def _check_border(endpoint: Record, distance: float, outward_speed: float, speed_deviation: float, side: float) -> None:
    """Extrapolate by one step: at a low frame rate, a fast animal's last box is well inside the frame."""
    if distance - max(outward_speed, 0.0) * endpoint.duration_s < BORDER_MARGIN * side:
        endpoint.is_at_border = True
        if outward_speed > speed_deviation:
            endpoint.exit_s = min(min(endpoint.exit_s, MAX_EXIT_S), max(distance, 0.0) / outward_speed)


@kernel
def _store_endpoint(path: Records, viewport: Floats, endpoints: Endpoints, index: int) -> None:
    for axis in range(AXES):
        sample = path[len(path) - 1, axis]
        sample.state.position += sample.drift
        endpoints.states[index, axis] = sample.state
    for axis in (X, Y):
        state, centre = endpoints.states[index, axis], endpoints.boxes[index, axis]
        side, deviation = endpoints.boxes[index, axis + WIDTH], math.sqrt(state.velocity_variance)
        _check_border(endpoints.attributes[index], centre - viewport[0, axis], -state.velocity, deviation, side)
        _check_border(endpoints.attributes[index], viewport[1, axis] - centre, state.velocity, deviation, side)


@entry_point
def _filter_endpoints(
    timeline: Timeline,
    measurements: Measurements,
    members: Indices,
    indices: Indices,
    lengths: Indices,
    direction: int,
    dynamics: Records,
    viewport: Floats,
    scratch: Records,
    transitions: Records,
    endpoints: Endpoints,
) -> None:
    for index in range(len(indices)):
        path = scratch[: lengths[index]]
        fill_path(timeline, measurements, members, indices[index] - direction * (len(path) - 1), direction, path)
        # With a constant scale, `convert_to_measurement` can divide out the velocity prior.
        for row in range(len(path)):
            for axis in range(AXES):
                path[row, axis].diagonal = endpoints.attributes[index].diagonal
        filter_path(path, dynamics, transitions)
        _store_endpoint(path, viewport, endpoints, index)
