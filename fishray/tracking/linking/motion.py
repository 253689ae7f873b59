"""Estimate the motion model and the box noise of a sequence from its tracklets.

The variances from box noise, diffusion and speed (see kalman.py) are constant, linear and quadratic in the lag. The
variances of box differences at several lags therefore identify all three components.
"""

from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Mask, Record, Records, entry_point, kernel, make_record_dtype
from fishray.tracking.linking.boxes import AXES, WIDTH, LinkerInput, Timeline
from fishray.tracking.linking.kalman import DYNAMICS, Measurements, allocate_path, fill_path
from fishray.tracking.linking.tracklets import Tracklets

LAG_COUNT = 7
MAX_LAG_S = 1.0
WINDOW_LENGTH = 256  # boxes
SAMPLED_WINDOWS = 12  # more would cost time and barely change the estimate

# Sums over triples of boxes, for one lag and one axis. Lengths are in diagonals.
TOTALS = make_record_dtype(**dict.fromkeys(("count", "lag_s", "first", "second", "noise_scale"), np.float64))

COMPONENTS = ("box_noise", "diffusion", "speed_variance")
BOX_NOISE = COMPONENTS.index("box_noise")
DECAY_TIMES_S = np.array([0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0])
FIT_ITERATIONS = 20
SCORE_GROUPS = 5
# The centre is the mean of two edges, so it cannot be much noisier than their difference. Without this
# limit, erratic motion at a low frame rate is estimated as noise.
MAX_CENTRE_NOISE_RATIO = 1.5

# The prior: a fast swimmer and a typical detector.
_CENTRE_PRIOR, _SIDE_PRIOR = (0.04**2, 3e-3, 1.0, 1.0), (0.04**2, 3e-3, 0.05, 0.5)
PRIOR = np.array([_CENTRE_PRIOR, _CENTRE_PRIOR, _SIDE_PRIOR, _SIDE_PRIOR], DYNAMICS)
PRIOR_SAMPLES_PER_LAG = 3.0
PRIOR_SAMPLES_PER_SCORE_GROUP = 10.0
COMPONENT_PRIOR_WEIGHT = 0.05  # matters only where the data do not identify a component
DECAY_PRIOR_WEIGHT = 0.25


class _LagStatistics(NamedTuple):
    lags_s: Floats
    sample_counts: Floats  # of triples that do not overlap
    variances: Floats  # (AXES, 2 × lags): of first differences at each lag, then of second differences
    side_fractions: Floats  # (AXES,) the mean of (side along this axis / diagonal)²
    boxes: Indices
    jitters: Floats  # the deviation of each box's size from the linear interpolation of its neighbours


class MotionModel(NamedTuple):
    dynamics: Records  # (AXES,) of DYNAMICS
    measurements: Measurements  # all input boxes, with the noise factors of their scores


def estimate_motion(inputs: LinkerInput, tracklets: Tracklets, is_animal: Mask) -> MotionModel:
    """Estimate from the tracklets in `is_animal` or, if none of those is long enough, from the others."""
    statistics = _measure_lags(inputs, tracklets, is_animal) or _measure_lags(inputs, tracklets, ~is_animal)
    if statistics is None:
        return MotionModel(PRIOR, Measurements(inputs.steps, inputs.boxes, np.ones(len(inputs))))
    noise_factors = _estimate_noise_factors(inputs, statistics)
    return MotionModel(_fit_dynamics(statistics), Measurements(inputs.steps, inputs.boxes, noise_factors))


def _measure_lags(inputs: LinkerInput, tracklets: Tracklets, is_selected: Mask) -> _LagStatistics | None:
    """Measure a uniform sample of the selected tracklets; return None if none has three boxes."""
    offsets, lengths = _sample_windows(tracklets, is_selected)
    if len(offsets) == 0:
        return None
    totals, jitters = np.zeros((LAG_COUNT, AXES), TOTALS), np.full(len(tracklets.members), -1.0)
    measurements = Measurements(inputs.steps, inputs.boxes, np.ones(len(inputs)))
    scratch = allocate_path(WINDOW_LENGTH)
    _add_windows(inputs.timeline, measurements, tracklets.members, offsets, lengths, scratch, totals, jitters)
    measured = np.flatnonzero(jitters >= 0)
    return _LagStatistics(*_summarise_totals(totals), tracklets.members[measured], jitters[measured])


def _sample_windows(tracklets: Tracklets, is_selected: Mask) -> tuple[Indices, Indices]:
    cuts = np.sort(np.concatenate([tracklets.bounds, np.arange(0, len(tracklets.members), WINDOW_LENGTH)]))
    offsets, lengths = cuts[:-1], np.diff(cuts)
    offsets, lengths = offsets[lengths >= 3], lengths[lengths >= 3]
    keep = is_selected[np.searchsorted(tracklets.bounds, offsets, side="right") - 1]
    stride = lengths[keep].sum() // (WINDOW_LENGTH * SAMPLED_WINDOWS) + 1
    return offsets[keep][::stride].copy(), lengths[keep][::stride].copy()


def _summarise_totals(totals: Records) -> tuple[Floats, Floats, Floats, Floats]:
    totals = totals[totals["count"][:, 0] > 0]
    lags_s = totals["lag_s"][:, 0] / totals["count"][:, 0]
    lag_count = max(1, int(np.sum(lags_s <= MAX_LAG_S)))
    totals, counts = totals[:lag_count], totals["count"][:lag_count]
    # Unlike the mean square, the mean absolute value is robust to a few sudden moves or wrong links.
    deviations = np.concatenate([totals["first"] / counts, totals["second"] / counts]).T
    side_fractions = totals["noise_scale"][0] / counts[0]
    return lags_s[:lag_count], counts[:, 0] / 2 ** np.arange(lag_count), deviations**2 * np.pi / 2, side_fractions


def _fit_dynamics(statistics: _LagStatistics) -> Records:
    prior = np.stack([PRIOR[component] for component in COMPONENTS], axis=1)
    prior[:, BOX_NOISE] *= statistics.side_fractions
    counts = np.tile(statistics.sample_counts, 2)
    expected = (_build_design_matrix(statistics.lags_s, PRIOR["decay_time_s"]) @ prior[:, :, None])[:, :, 0]
    variances = (counts * statistics.variances + PRIOR_SAMPLES_PER_LAG * expected) / (counts + PRIOR_SAMPLES_PER_LAG)
    # The model is approximate, so the many samples at short lags must not dominate the long lags.
    weights = np.sqrt(counts + PRIOR_SAMPLES_PER_LAG)
    design = _build_design_matrix(statistics.lags_s, DECAY_TIMES_S)
    components, losses = _fit_components(design, variances, weights, prior)
    best = np.argmin(losses + DECAY_PRIOR_WEIGHT * np.log(DECAY_TIMES_S[:, None] / PRIOR["decay_time_s"]) ** 2, axis=0)
    fitted = components[best, np.arange(AXES)]
    fitted[:, BOX_NOISE] /= statistics.side_fractions
    return np.column_stack([fitted, DECAY_TIMES_S[best]]).view(DYNAMICS).ravel()


def _build_design_matrix(lags_s: Floats, decay_times_s: Floats) -> Floats:
    """Return (decay times, 2 × lags, components): each component's coefficient in `_LagStatistics.variances`."""
    first = _compute_displacement_terms(lags_s, decay_times_s)
    return np.concatenate([first, 4 * first - _compute_displacement_terms(2 * lags_s, decay_times_s)], axis=1)


def _compute_displacement_terms(spans_s: Floats, decay_times_s: Floats) -> Floats:
    scaled_spans = spans_s / decay_times_s[:, None]
    speed_term = 2 * decay_times_s[:, None] ** 2 * (scaled_spans + np.expm1(-scaled_spans))
    return np.stack([np.full_like(speed_term, 2.0), np.zeros_like(speed_term) + spans_s, speed_term], axis=-1)


def _fit_components(design: Floats, variances: Floats, weights: Floats, prior: Floats) -> tuple[Floats, Floats]:
    """Return the fitted (decay times, AXES, components) and their losses. Multiplicative updates keep them positive."""
    components, transposed = np.tile(prior, (len(design), 1, 1)), design.transpose(0, 2, 1)
    centre_noise, side_noise = components[:, :WIDTH, BOX_NOISE], components[:, WIDTH:, BOX_NOISE]
    for _ in range(FIT_ITERATIONS):
        fitted, penalty = components @ transposed, COMPONENT_PRIOR_WEIGHT / components
        fit_weights = weights / fitted
        numerator = (fit_weights * variances / fitted) @ design + penalty * np.sqrt(prior / components)
        components *= numerator / (fit_weights @ design + penalty)
        np.minimum(centre_noise, MAX_CENTRE_NOISE_RATIO * side_noise, out=centre_noise)
    ratios = variances / (components @ transposed)
    return components, (ratios - np.log(ratios)) @ weights


def _estimate_noise_factors(inputs: LinkerInput, statistics: _LagStatistics) -> Floats:
    """Return each box's noise variance relative to the mean, as a non-increasing function of its score."""
    scores, jitters = inputs.scores[statistics.boxes], statistics.jitters + 1e-6
    edges = np.linspace(scores.min(), scores.max() + 1e-6, SCORE_GROUPS + 1)
    groups = np.searchsorted(edges[1:], scores)
    totals = np.bincount(groups, jitters / jitters.mean(), SCORE_GROUPS) + PRIOR_SAMPLES_PER_SCORE_GROUP
    factors = (totals / (np.bincount(groups, minlength=SCORE_GROUPS) + PRIOR_SAMPLES_PER_SCORE_GROUP)) ** 2
    return np.interp(inputs.scores, (edges[:-1] + edges[1:]) / 2, np.maximum.accumulate(factors[::-1])[::-1])


@kernel
def _add_triple(totals: Record, before: Record, middle: Record, after: Record) -> float:
    """Add to `totals`, and return the absolute second difference. Uneven steps are rescaled to their mean."""
    before_s, after_s = middle.time_s - before.time_s, after.time_s - middle.time_s
    move_before, move_after = middle.measured - before.measured, after.measured - middle.measured
    lag_s = (before_s + after_s) / 2
    second = abs(move_after * before_s - move_before * after_s) / (lag_s * middle.diagonal)
    totals.count += 1
    totals.lag_s += lag_s
    totals.first += (abs(move_before) + abs(move_after)) / (2 * middle.diagonal)
    totals.second += second
    totals.noise_scale += middle.noise_scale / (middle.diagonal * middle.diagonal)
    return second


@kernel
def _add_path(path: Records, totals: Records, jitters: Floats, offset: int) -> None:
    for level in range(LAG_COUNT):
        lag = 1 << level
        for row in range(lag, len(path) - lag):
            jitter = 0.0
            for axis in range(AXES):
                second = _add_triple(totals[level, axis], path[row - lag, axis], path[row, axis], path[row + lag, axis])
                jitter += second * (axis >= WIDTH)
            if lag == 1:
                jitters[offset + row] = jitter


@entry_point
def _add_windows(
    timeline: Timeline,
    measurements: Measurements,
    members: Indices,
    offsets: Indices,
    lengths: Indices,
    scratch: Records,
    totals: Records,
    jitters: Floats,
) -> None:
    for window in range(len(offsets)):
        path = scratch[: lengths[window]]
        fill_path(timeline, measurements, members, offsets[window], 1, path)
        _add_path(path, totals, jitters, offsets[window])
