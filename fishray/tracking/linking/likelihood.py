"""The likelihood ratio of a tracklet's start: the continuation of an earlier tracklet against a track birth.

Errors follow a bivariate Student's t distribution. Each factor also has an outlier term for what a smooth model does
not predict: a sudden turn, a box that merges with a neighbour, or a camera jolt.
"""

import math

import numpy as np

from fishray.jit import Record, Records, entry_point, kernel, make_record_dtype
from fishray.tracking.linking.boxes import AXES, HEIGHT, WIDTH, X, Y

TURN_PROBABILITY = 0.05  # that the velocity after a link is independent of the velocity before it
RESIZE_PROBABILITY = 0.02  # the same for the size
JUMP_PROBABILITY = 0.01  # that the position comes from the wider distribution below
JUMP_DIAGONALS = 0.3
JUMP_DEVIATIONS = 2.0
TYPICAL_GAP_S = 0.2
MIN_INFORMATION_FRACTION = 1e-6

# The densities of a start under the track birth hypothesis.
BIRTH = make_record_dtype(position_density=np.float64, velocity_density=np.float64, size_density=np.float64)


@kernel
def compute_gap_probability(miss_probability: float, gap_s: float, step_s: float) -> float:
    """Return the probability that the next detection follows a gap of `gap_s`. Gap lengths follow a power law."""
    if gap_s == 0:
        return 1 - miss_probability
    longer_s, shorter_s = TYPICAL_GAP_S + gap_s, TYPICAL_GAP_S + max(gap_s - step_s, 0.0)
    return miss_probability * TYPICAL_GAP_S * (1 / shorter_s - 1 / longer_s)


@kernel
def convert_to_measurement(start: Record, prior_variance: float) -> None:
    """Reverse a start's state in time, and divide out its velocity prior, which the end's state replaces."""
    information = max(1 - start.velocity_variance / prior_variance, MIN_INFORMATION_FRACTION)
    slope = start.covariance / start.velocity_variance
    velocity, velocity_variance = start.velocity / information, start.velocity_variance / information
    start.position += slope * (velocity - start.velocity)
    start.position_variance += slope * (slope * velocity_variance - start.covariance)
    start.velocity, start.velocity_variance = -velocity, velocity_variance
    start.covariance = -slope * velocity_variance


@kernel
def _compute_birth_density(x: Record, y: Record, x_prior_variance: float, y_prior_variance: float) -> float:
    """Return the density of a start's measured velocity under the prior."""
    x_variance, y_variance = x.velocity_variance + x_prior_variance, y.velocity_variance + y_prior_variance
    return _compute_t_density(x.velocity, x_variance, y.velocity, y_variance)


@kernel
def compute_link_ratio(expected: Records, measured: Records, birth: Record, diagonal: float) -> float:
    """Return the likelihood ratio of a start's four `measured` axes, given the state `expected` from an end."""
    velocity, position = _compute_densities(expected[X], measured[X], expected[Y], measured[Y])
    _, size = _compute_densities(expected[WIDTH], measured[WIDTH], expected[HEIGHT], measured[HEIGHT])
    smooth = position * (velocity / birth.velocity_density + TURN_PROBABILITY)
    jump = JUMP_PROBABILITY * _compute_jump_density(expected, measured, diagonal)
    return (smooth + jump) / birth.position_density * (size / birth.size_density + RESIZE_PROBABILITY)


@kernel
def _compute_t_density(x: float, x_variance: float, y: float, y_variance: float) -> float:
    """Return the density at (x, y) of Student's t with four degrees of freedom."""
    base = 1 + (x * x / x_variance + y * y / y_variance) / 4
    return 1 / (2 * math.pi * math.sqrt(x_variance * y_variance) * base * base * base)


@kernel
def _compute_jump_density(expected: Records, measured: Records, diagonal: float) -> float:
    """Return the density of an isotropic Student's t with two degrees of freedom."""
    mean_variance = (expected[X].position_variance + expected[Y].position_variance) / 2
    base_variance = JUMP_DIAGONALS * JUMP_DIAGONALS * diagonal * diagonal
    variance = base_variance + JUMP_DEVIATIONS * JUMP_DEVIATIONS * mean_variance
    x, y = measured[X].position - expected[X].position, measured[Y].position - expected[Y].position
    base = 1 + (x * x + y * y) / (2 * variance)
    return 1 / (2 * math.pi * variance * base * base)


@kernel
def _compute_errors(expected: Record, measured: Record) -> tuple[float, float, float, float]:
    """Return the velocity error and its variance, then the position error and its variance conditional on it."""
    velocity_error = measured.velocity - expected.velocity
    variance = expected.velocity_variance + measured.velocity_variance
    covariance = expected.covariance + measured.covariance
    slope = covariance / variance
    position_error = measured.position - expected.position - slope * velocity_error
    position_variance = expected.position_variance + measured.position_variance - slope * covariance
    return velocity_error, variance, position_error, position_variance


@kernel
def _compute_densities(
    expected_x: Record, measured_x: Record, expected_y: Record, measured_y: Record
) -> tuple[float, float]:
    """Return the densities of the velocity error and of the position error, over a pair of axes."""
    vx, vx_variance, x, x_variance = _compute_errors(expected_x, measured_x)
    vy, vy_variance, y, y_variance = _compute_errors(expected_y, measured_y)
    return _compute_t_density(vx, vx_variance, vy, vy_variance), _compute_t_density(x, x_variance, y, y_variance)


@entry_point
def convert_starts(attributes: Records, states: Records, births: Records, dynamics: Records) -> None:
    """Convert `states` to measurements in place, and fill in the velocity densities of `births`."""
    for start in range(len(attributes)):
        scale = attributes[start].diagonal * attributes[start].diagonal
        for axis in range(AXES):
            convert_to_measurement(states[start, axis], scale * dynamics[axis].speed_variance)
        x_prior, y_prior = scale * dynamics[X].speed_variance, scale * dynamics[Y].speed_variance
        births[start].velocity_density = _compute_birth_density(states[start, X], states[start, Y], x_prior, y_prior)
