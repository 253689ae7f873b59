"""Assign surfacings to animals by a beam search, in which each hypothesis has a Kalman filter of the whole formation.

The filter's state is the position of each animal. Its process noise moves each animal alone, shifts all of them, and
rotates them about their centre, so one animal's surfacing corrects the positions of those that are submerged. The
noise scale and the duration of dives are estimated from the best hypothesis, and the search is repeated with them.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Floats, Indices
from fishray.tracking.assignment import NONE
from fishray.tracking.settings import LinkerSettings

Points = NDArray[np.complex128]

BEAM_WIDTH = 32
ITERATIONS = 3
DEPARTURE_PROBABILITY = 0.008  # that an animal leaves the group during a dive
BRIEF_GAP_S = 1.0  # the median run of missed detections that splits a surfacing
MIN_GROUP_DEVIATION = 1.5  # in box diagonals
DEGREES_OF_FREEDOM = 6  # of the Student's t distribution of position errors

# Variances per axis, in squared box diagonals. `_DiveModel.noise_scale` multiplies them all.
POSITION_VARIANCE = 0.03
INDIVIDUAL_VARIANCE_PER_S = 0.004
SHIFT_VARIANCE_PER_S = 0.02
ROTATION_VARIANCE_PER_S = 0.001  # in squared radians

# Priors, weighted as PRIOR_DIVES dives.
PRIOR_DIVES = 3.0
PRIOR_MEDIAN_FRACTION = 0.33  # the median dive, as a fraction of `max_dive_s`
PRIOR_SPREAD = 0.4
PRIOR_BRIEF_PROBABILITY = 0.15


class Surfacings(NamedTuple):
    """One element per track, sorted by `start_s`. Positions are relative to the group, in box diagonals."""

    start_s: Floats
    end_s: Floats
    start_positions: Points
    end_positions: Points


class _DiveModel(NamedTuple):
    """Dive durations have a log-logistic distribution."""

    log_median_s: float
    spread: float
    brief_probability: float  # that a gap is a run of missed detections instead of a dive
    noise_scale: float

    def compute_survival(self, durations_s: Floats) -> Floats:
        """Return the probability that a dive lasts longer than each of `durations_s`."""
        return (1 - np.tanh((np.log(np.maximum(durations_s, 1e-3)) - self.log_median_s) / (2 * self.spread))) / 2

    def compute_density(self, durations_s: Floats) -> Floats:
        survival, brief = self.compute_survival(durations_s), BRIEF_GAP_S / (BRIEF_GAP_S + durations_s) ** 2
        dive = survival * (1 - survival) / (self.spread * durations_s)
        return (1 - self.brief_probability) * dive + self.brief_probability * brief


@dataclass
class _Beam:
    """The first axis is the hypotheses. The others are slots, each of which holds an animal until its dive expires."""

    log_odds: Floats
    positions: Points
    covariances: Points
    end_s: Floats  # of the animal's latest surfacing; -inf in an unused slot
    latest: Indices  # the index of that surfacing

    def select_hypotheses(self, indices: Indices) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))

    def add_slot(self) -> None:
        padding = ((0, 0), (0, 1))
        self.positions, self.latest = np.pad(self.positions, padding), np.pad(self.latest, padding)
        self.end_s = np.pad(self.end_s, padding, constant_values=-np.inf)
        self.covariances = np.pad(self.covariances, (*padding, (0, 1)))

    def predict_formation(self, elapsed_s: float, is_used: NDArray[np.bool_]) -> None:
        centres = (self.positions * is_used).sum(axis=1) / is_used.sum(axis=1).clip(1)
        offsets = (self.positions - centres[:, None]) * is_used
        noise = ROTATION_VARIANCE_PER_S * offsets[:, :, None] * offsets[:, None].conj()
        self.covariances += elapsed_s * (
            noise + SHIFT_VARIANCE_PER_S + INDIVIDUAL_VARIANCE_PER_S * np.eye(noise.shape[1])
        )

    def correct_formation(self, slots: Indices, errors: Points, variances: Floats) -> None:
        """Apply one measurement per hypothesis. An infinite variance leaves the hypothesis unchanged."""
        columns = self.covariances[np.arange(len(slots)), :, slots]
        gains = columns * (1 / variances)[:, None]
        self.positions += gains * errors[:, None]
        self.covariances -= gains[:, :, None] * columns[:, None].conj()

    def init_animals(self, hypotheses: Indices, slots: Indices, position: complex) -> None:
        self.covariances[hypotheses, slots] = self.covariances[hypotheses, :, slots] = 0
        self.covariances[hypotheses, slots, slots], self.positions[hypotheses, slots] = POSITION_VARIANCE, position


def assign_surfacings(surfacings: Surfacings, settings: LinkerSettings) -> Indices:
    """Return, for each surfacing, the index of the first surfacing of the same animal."""
    prior = model = _DiveModel(
        np.log(PRIOR_MEDIAN_FRACTION * settings.max_dive_s), PRIOR_SPREAD, PRIOR_BRIEF_PROBABILITY, 1.0
    )
    for _ in range(ITERATIONS):
        predecessors, squared_errors = _search_assignments(surfacings, model, settings)
        is_linked = predecessors != NONE
        durations_s = (surfacings.start_s - surfacings.end_s[predecessors])[is_linked]
        model = _fit_model(prior, durations_s, squared_errors[is_linked])
    first_indices = np.arange(len(predecessors))
    for index in np.flatnonzero(is_linked):
        first_indices[index] = first_indices[predecessors[index]]
    return first_indices


def _compute_birth_log_densities(surfacings: Surfacings, model: _DiveModel, max_dive_s: float) -> Floats:
    """A new animal has joined the group or was submerged when the encounter began, and may be anywhere in the group."""
    start_s, steps = surfacings.start_s, np.abs(np.diff(surfacings.start_positions))
    variance = max(np.median(steps) ** 2 / (4 * np.log(2)) if len(steps) else 0, MIN_GROUP_DEVIATION**2)
    rate = len(start_s) / (surfacings.end_s.max() - start_s[0] + np.exp(model.log_median_s))
    probabilities = DEPARTURE_PROBABILITY + model.compute_survival(start_s - start_s[0])
    return np.log(rate * probabilities / (2 * np.pi * np.e * variance))


def _search_assignments(surfacings: Surfacings, model: _DiveModel, settings: LinkerSettings) -> tuple[Indices, Floats]:
    """Return each surfacing's predecessor or NONE, and its robustly weighted squared error per unit of variance."""
    births = _compute_birth_log_densities(surfacings, model, settings.max_dive_s) - settings.dive_link_bias
    beam = _Beam(
        np.zeros(1), np.zeros((1, 0), complex), np.zeros((1, 0, 0), complex), np.zeros((1, 0)), np.zeros((1, 0), int)
    )
    history, previous_s = [], surfacings.start_s[0]
    for index, (start_s, end_s, start, end) in enumerate(zip(*surfacings, strict=True)):
        if (start_s - beam.end_s <= settings.max_dive_s).all(axis=1).any():
            beam.add_slot()
        gaps_s = start_s - beam.end_s
        is_used = gaps_s <= settings.max_dive_s
        beam.predict_formation(start_s - previous_s, is_used)
        errors, variances = start - beam.positions, np.einsum("hii->hi", beam.covariances).real + POSITION_VARIANCE
        squared_errors = np.abs(errors) ** 2 / variances
        tails = 1 + squared_errors / (DEGREES_OF_FREEDOM * model.noise_scale)
        densities = model.compute_density(gaps_s.clip(1e-3, settings.max_dive_s)) / (
            2 * np.pi * variances * model.noise_scale
        )
        link_log_odds = np.log(densities) - (DEGREES_OF_FREEDOM / 2 + 1) * np.log(tails)
        options = np.where(is_used & (gaps_s > 0), link_log_odds, -np.inf)
        # A birth is charged for the animal's departure, which is refunded for as long as it may still be submerged.
        options[np.arange(len(options)), is_used.argmin(axis=1)] = births[index] + np.log(DEPARTURE_PROBABILITY)
        refunds = np.log1p(model.compute_survival(gaps_s) * is_used / DEPARTURE_PROBABILITY)
        totals = beam.log_odds[:, None] + options
        ranks = totals + refunds.sum(axis=1, keepdims=True) - refunds
        best = np.argsort(-ranks, axis=None, kind="stable")[: min(BEAM_WIDTH, np.isfinite(ranks).sum())]
        chosen = parents, slots = np.unravel_index(best, ranks.shape)
        is_link, weights = is_used[chosen], (1 + 2 / DEGREES_OF_FREEDOM) / tails[chosen]
        history.append((parents, np.where(is_link, beam.latest[chosen], NONE), weights * squared_errors[chosen] / 2))
        beam, hypotheses = beam.select_hypotheses(parents), np.arange(len(best))
        beam.correct_formation(
            slots, errors[chosen], np.where(is_link, variances[chosen] / weights.clip(max=1), np.inf)
        )
        beam.init_animals(hypotheses[~is_link], slots[~is_link], start)
        beam.positions[hypotheses, slots] += end - start
        beam.log_odds, beam.end_s[hypotheses, slots], beam.latest[hypotheses, slots] = totals[chosen], end_s, index
        previous_s = start_s
    predecessors, link_errors, hypothesis = np.empty(len(history), np.int64), np.empty(len(history)), 0
    for index in reversed(range(len(history))):
        hypothesis, predecessors[index], link_errors[index] = (column[hypothesis] for column in history[index])
    return predecessors, link_errors


def _fit_model(prior: _DiveModel, durations_s: Floats, squared_errors: Floats) -> _DiveModel:
    def compute_mean(values: Floats, prior_value: float) -> float:
        return float((values.sum() + PRIOR_DIVES * prior_value) / (len(values) + PRIOR_DIVES))

    is_brief = durations_s <= 2 * BRIEF_GAP_S
    log_durations, brief_probability = (
        np.log(durations_s[~is_brief]),
        compute_mean(is_brief.astype(np.float64), prior.brief_probability),
    )
    log_median_s = compute_mean(log_durations, prior.log_median_s)
    spread = compute_mean(np.abs(log_durations - log_median_s) / (2 * np.log(2)), prior.spread)
    return _DiveModel(log_median_s, spread, brief_probability, compute_mean(squared_errors, prior.noise_scale))
