"""The filter, the likelihoods and the estimators, against independently computed results."""

import numpy as np
import pytest

from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion
from fishray.tracking.linking.birth_death import BirthDeathRates
from fishray.tracking.linking.boxes import AXES, X, build_linker_input
from fishray.tracking.linking.completion import complete_tracks
from fishray.tracking.linking.endpoints import compute_endpoints
from fishray.tracking.linking.kalman import DYNAMICS, Measurements
from fishray.tracking.linking.likelihood import compute_gap_probability, convert_to_measurement
from fishray.tracking.linking.motion import PRIOR, MotionModel, estimate_motion
from fishray.tracking.linking.tracklets import Tracklets

WIDTH, DIAGONAL = 80, 100  # of a box of 80 × 60
BOX_NOISE, DIFFUSION, SPEED_VARIANCE, DECAY_TIME_S = 0.03**2, 0.01, 2.0, 0.5
TIMES_S = np.array([0.0, 0.1, 0.15, 0.4, 0.5, 0.9, 1.0, 1.1])
MEASURED_X = np.array([500.0, 512, 515, 560, 565, 590, 585, 570])


def make_tracklet(times_s, steps, x, sides=(WIDTH, 60), scores=0.9):
    centres, half_sizes = np.column_stack([x, np.full_like(x, 500)]), np.divide(sides, 2)
    boxes, classes = np.hstack([centres - half_sizes, centres + half_sizes]), np.zeros(len(x), int)
    motion = make_unknown_camera_motion(len(times_s))
    detections = SequenceDetections(times_s, motion, steps, boxes, np.broadcast_to(scores, len(x)), classes)
    return build_linker_input(detections, np.arange(len(x))), Tracklets(np.arange(len(x)), np.array([0, len(x)]))


def make_known_motion(inputs):
    dynamics = np.array([(BOX_NOISE, DIFFUSION, SPEED_VARIANCE, DECAY_TIME_S)] * AXES, DYNAMICS)
    return MotionModel(dynamics, Measurements(inputs.steps, inputs.boxes, np.ones(len(inputs))))


def compute_travel_covariance(times_s):
    """Return the covariance of the displacement since time 0, as a Gaussian process instead of a filter."""

    def compute_variance(span_s):
        travel_variance = 2 * DECAY_TIME_S * (span_s + DECAY_TIME_S * np.expm1(-span_s / DECAY_TIME_S))
        return DIAGONAL**2 * (SPEED_VARIANCE * travel_variance + DIFFUSION * span_s)

    return (
        compute_variance(times_s[:, None])
        + compute_variance(times_s)
        - compute_variance(np.abs(times_s[:, None] - times_s))
    ) / 2


def test_smoothing_equals_gaussian_process_regression():
    detected_steps = np.array([0, 1, 2, 5, 6, 7])
    inputs, tracklets = make_tracklet(TIMES_S, detected_steps, MEASURED_X[detected_steps])
    boxes = complete_tracks(inputs, tracklets, make_known_motion(inputs)).boxes
    prior = compute_travel_covariance(TIMES_S) + 1e9
    observed = prior[np.ix_(detected_steps, detected_steps)] + np.eye(len(detected_steps)) * BOX_NOISE * WIDTH**2
    expected = prior[:, detected_steps] @ np.linalg.solve(observed, MEASURED_X[detected_steps])
    np.testing.assert_allclose((boxes[:, 0] + boxes[:, 2]) / 2, expected, atol=0.01)


def test_a_start_measures_position_and_velocity_as_least_squares_would():
    inputs, tracklets = make_tracklet(TIMES_S, np.arange(8), MEASURED_X)
    starts = compute_endpoints(
        inputs, tracklets, make_known_motion(inputs), BirthDeathRates(0.1, 0.1), np.ones(1), direction=-1
    )
    start, prior_variance = starts.states.view(np.recarray)[0, X], SPEED_VARIANCE * DIAGONAL**2
    convert_to_measurement(start, prior_variance)

    travel_s = -DECAY_TIME_S * np.expm1(-TIMES_S / DECAY_TIME_S)
    design = np.column_stack([np.ones(8), travel_s])
    noise = (
        compute_travel_covariance(TIMES_S)
        - prior_variance * np.outer(travel_s, travel_s)
        + np.eye(8) * BOX_NOISE * WIDTH**2
    )
    covariance = np.linalg.inv(design.T @ np.linalg.solve(noise, design))
    expected = [*covariance @ design.T @ np.linalg.solve(noise, MEASURED_X), *covariance[np.triu_indices(2)]]
    np.testing.assert_allclose(start.tolist(), expected, rtol=1e-3)


@pytest.mark.parametrize("step_s", [1 / 60, 0.2])
def test_gap_probabilities_sum_to_one(step_s):
    assert sum(compute_gap_probability(0.3, missed * step_s, step_s) for missed in range(10_000)) == pytest.approx(
        1, abs=1e-3
    )


@pytest.mark.parametrize(("speed", "noise"), [(0.3, 0.02), (5.0, 0.02), (1.0, 0.08)])
def test_speed_and_box_noise_are_recovered(speed, noise):
    rng, count, fps = np.random.default_rng(0), 3000, 30
    retained, velocities = np.exp(-1 / (fps * DECAY_TIME_S)), np.zeros(count)
    for step in range(1, count):
        velocities[step] = retained * velocities[step - 1] + speed * np.sqrt(1 - retained**2) * rng.normal()
    x = DIAGONAL * velocities.cumsum() / fps + rng.normal(0, noise * WIDTH, count)
    sides = (WIDTH, 60) * rng.normal(1, noise, (count, 2))
    inputs, tracklets = make_tracklet(np.arange(count) / fps, np.arange(count), x, sides)
    estimate = estimate_motion(inputs, tracklets, np.ones(1, bool)).dynamics[X]
    assert np.sqrt(estimate["speed_variance"]) == pytest.approx(speed, rel=0.25)
    assert np.sqrt(estimate["box_noise"]) == pytest.approx(noise, rel=0.2)


def test_low_scores_are_trusted_less_only_where_their_boxes_jitter_more():
    rng, steps = np.random.default_rng(0), np.arange(1000)
    scores = np.where(steps // 50 % 2, 0.9, 0.3)

    def compute_noise_ratio(noise):
        sides = (WIDTH, 60) * rng.normal(1, noise[:, None], (1000, 2))
        inputs, tracklets = make_tracklet(steps / 30, steps, steps * 1.0, sides, scores)
        factors = estimate_motion(inputs, tracklets, np.ones(1, bool)).measurements.noise_factors
        return factors[0] / factors[50]

    assert compute_noise_ratio(np.where(scores < 0.5, 0.06, 0.02)) == pytest.approx(9, rel=0.3)
    assert compute_noise_ratio(np.full(1000, 0.02)) == pytest.approx(1, rel=0.3)


def test_two_boxes_leave_the_prior_as_it_is():
    inputs, tracklets = make_tracklet(TIMES_S, np.arange(2), MEASURED_X[:2])
    assert estimate_motion(inputs, tracklets, np.ones(1, bool)).dynamics.tolist() == PRIOR.tolist()
