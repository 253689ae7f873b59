"""Candidate links from tracklet ends to tracklet starts. Pairs are gated before their odds are computed."""

import math
from typing import NamedTuple

import numpy as np

from fishray.jit import Indices, Record, Records, entry_point, kernel, make_record_dtype
from fishray.tracking.assignment import EDGE, set_edge
from fishray.tracking.linking.birth_death import Population
from fishray.tracking.linking.boxes import AXES, HEIGHT, WIDTH, LinkerInput, Timeline, X, Y, find_x_index, warp_point
from fishray.tracking.linking.endpoints import Endpoints
from fishray.tracking.linking.kalman import KALMAN_STATE, TRANSITION, predict_state, set_transition
from fishray.tracking.linking.likelihood import BIRTH, compute_gap_probability, compute_link_ratio, convert_starts

CANDIDATES_PER_END = 6
GATE_DEVIATIONS = 12.0
GATE_DIAGONALS = 1.5
CACHED_TRANSITIONS = 128

SEARCH_CONFIG = make_record_dtype(
    horizon_s=np.float64,  # the maximum time for which an animal may be missed
    max_span_s=np.float64,  # between two linked boxes, including any pause in the recording
    miss_probability=np.float64,
    bias=np.float64,  # multiplies the odds
)


class _Starts(NamedTuple):
    endpoints: Endpoints  # with their states converted to measurements
    births: Records
    step_bounds: Indices


def find_candidates(
    inputs: LinkerInput, ends: Endpoints, starts: Endpoints, dynamics: Records, population: Population, config: Record
) -> Records:
    """Return EDGEs from ends (rows, in order) to starts (columns), weighted by their positive log odds.

    `starts.states` is overwritten.
    """
    edges = np.zeros(len(ends.attributes) * CANDIDATES_PER_END, EDGE)
    edges["weight"] = 1.0  # a candidate must exceed even odds
    births = _compute_birth_densities(starts, population)
    targets = _Starts(starts, births, inputs.compute_step_bounds(starts.attributes["step"]))
    convert_starts(starts.attributes, starts.states, births, dynamics)
    transitions, expected = np.zeros((CACHED_TRANSITIONS, AXES), TRANSITION), np.empty(AXES, KALMAN_STATE)
    _search_candidates(inputs.timeline, ends, targets, dynamics, config, transitions, expected, edges)
    edges = edges.take(np.flatnonzero(edges["weight"] > 1))
    edges["weight"] = np.log(edges["weight"])
    return edges


def _compute_birth_densities(starts: Endpoints, population: Population) -> Records:
    """In steady state births equal deaths, so the birth density is the stop probability times the animal density."""
    births = np.empty(len(starts.attributes), BIRTH)
    births["position_density"] = starts.attributes["stop_probability"] * population.animals_per_pixel
    births["size_density"] = 1 / (population.size_spread * starts.boxes[:, WIDTH] * starts.boxes[:, HEIGHT])
    return births


@kernel
def _predict_axis(expected: Record, state: Record, transition: Record, diagonal: float, warped: float) -> None:
    """`warped` is the state's position after camera motion alone."""
    predicted = predict_state(state, transition, diagonal)
    expected.position, expected.velocity = predicted.position + warped - state.position, predicted.velocity
    expected.position_variance, expected.covariance = predicted.position_variance, predicted.covariance
    expected.velocity_variance = predicted.velocity_variance


@kernel
def _insert_candidate(edges: Records, end: int, start: int, odds: float) -> None:
    worst = end * CANDIDATES_PER_END
    for index in range(worst + 1, worst + CANDIDATES_PER_END):
        if edges[index].weight < edges[worst].weight:
            worst = index
    if odds > edges[worst].weight:
        set_edge(edges, worst, end, start, odds)


@kernel
def _compute_gate(expected: Record, diagonal: float) -> float:
    return GATE_DEVIATIONS * math.sqrt(expected.position_variance) + GATE_DIAGONALS * diagonal


@kernel
def _score_starts(
    end: int, source: Record, expected: Records, starts: _Starts, step: int, gap_s: float, odds: float, edges: Records
) -> None:
    attributes, boxes, states = starts.endpoints
    x_gate, y_gate = _compute_gate(expected[X], source.diagonal), _compute_gate(expected[Y], source.diagonal)
    stop = starts.step_bounds[step + 1]
    for start in range(find_x_index(boxes, starts.step_bounds[step], stop, expected[X].position - x_gate), stop):
        if boxes[start, X] > expected[X].position + x_gate:
            break
        # An animal that left the frame is never linked to one that enters it, however similar they are.
        has_exited = gap_s > max(source.exit_s, attributes[start].exit_s)
        if abs(boxes[start, Y] - expected[Y].position) < y_gate and not has_exited:
            diagonal = max(source.diagonal, attributes[start].diagonal)
            ratio = compute_link_ratio(expected, states[start], starts.births[start], diagonal)
            if odds * ratio > 1:
                _insert_candidate(edges, end, start, odds * ratio)


@entry_point
def _search_candidates(
    timeline: Timeline,
    ends: Endpoints,
    starts: _Starts,
    dynamics: Records,
    config: Record,
    transitions: Records,
    expected: Records,
    edges: Records,
) -> None:
    """Warp each end forward with the camera, step by step, and score the starts within its gate."""
    times_s = timeline.times_s
    for end in range(len(ends.attributes)):
        endpoint, states = ends.attributes[end], ends.states[end]
        x, y, zoom = states[X].position, states[Y].position, 1.0
        for step in range(endpoint.step + 1, len(times_s)):
            gap_s, span_s = times_s[step - 1] - times_s[endpoint.step], times_s[step] - times_s[endpoint.step]
            if gap_s > config.horizon_s or span_s > config.max_span_s:
                break
            x, y = warp_point(timeline.camera_motion, step, x, y)
            zoom *= timeline.zoom[step]
            if starts.step_bounds[step] == starts.step_bounds[step + 1]:
                continue
            warped = (x, y, zoom * states[WIDTH].position, zoom * states[HEIGHT].position)
            for axis in range(AXES):
                transition = transitions[min(step - endpoint.step, CACHED_TRANSITIONS - 1), axis]
                set_transition(transition, dynamics[axis], span_s)
                _predict_axis(expected[axis], states[axis], transition, endpoint.diagonal, warped[axis])
            gap_probability = compute_gap_probability(config.miss_probability, gap_s, span_s - gap_s)
            odds = config.bias * gap_probability / endpoint.stop_probability
            _score_starts(end, endpoint, expected, starts, step, gap_s, odds, edges)
