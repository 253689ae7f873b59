"""Appearance as evidence for a link: the calibrated similarity of one tracklet's end and another's start."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Mask, Records, entry_point, to_read_only
from fishray.tracking.assignment import NONE
from fishray.tracking.linking.boxes import WIDTH, LinkerInput, compute_squared_distance
from fishray.tracking.linking.tracklets import Tracklets
from fishray.tracking.online.association import Vectors, compute_dot_product
from fishray.tracking.settings import LinkerSettings

MAX_SAMPLED_PAIRS = 1000
MIN_Z_SCORE = 4.0  # of the sign test that the positive's cosine exceeds the negative's
COSINE_TOLERANCE = 0.01  # smaller differences may be rounding error
SLOPE_PRIOR_DEVIATION = 30.0  # of the log odds per unit of cosine; the prior keeps the slope finite
NEWTON_STEPS = 12

WINDOW_S = 0.5  # tracklets often end at a partial occlusion, so earlier boxes are averaged in
MAX_LOG_ODDS = 4.0  # animals can look identical, and a whole window can show another animal
MIN_LAG_S = 0.125
LAG_FACTOR = 0.9  # a lag slightly below an integer number of steps selects the same frame despite timestamp jitter


class CosineCalibration(NamedTuple):
    """The log odds of same against different identity, as a linear function of the cosine."""

    slope: float = 0.0
    offset: float = 0.0


class _Triplets(NamedTuple):
    """Cosines of an anchor box with a later box of its tracklet (positive) and of another (negative)."""

    positive: Floats
    negative: Floats
    is_negative_nearer: Mask


@dataclass(frozen=True)
class _CalibrationSet:
    """The boxes that have an embedding and belong to a probable animal, grouped by tracklet."""

    inputs: LinkerInput
    embeddings: Vectors  # by detection row
    boxes: Indices
    tracklet_ids: Indices  # per box of `inputs`; NONE unless the box is in this set

    def fit_calibrations(self, lags_s: Floats) -> list[CosineCalibration]:
        """Return one calibration per lag."""
        spacing_s = np.ptp(self.inputs.timeline.times_s) + 2 * lags_s.max() + 1  # gives tracklets disjoint time ranges
        offset_times_s = self.inputs.get_times_s(self.boxes) + spacing_s * self.tracklet_ids[self.boxes]
        step_bounds = self.inputs.compute_step_bounds(self.inputs.steps)
        triplets = [self._build_triplets(*self._sample_pairs(offset_times_s, lag_s), step_bounds) for lag_s in lags_s]
        if _encodes_position(_Triplets(*map(np.concatenate, zip(*triplets, strict=True)))):
            return [CosineCalibration()] * len(lags_s)
        return [fit_calibration(triplet.positive, triplet.negative) for triplet in triplets]

    def _sample_pairs(self, offset_times_s: Floats, lag_s: float) -> tuple[Indices, Indices]:
        """Pair boxes with later boxes of their tracklet, over disjoint intervals to avoid double counting."""
        earlier = np.flatnonzero(np.diff(offset_times_s // lag_s, prepend=-np.inf))
        later = np.searchsorted(offset_times_s, offset_times_s[earlier] + lag_s)
        valid = np.flatnonzero(np.append(offset_times_s, np.inf)[later] < offset_times_s[earlier] + 2 * lag_s)
        sample = valid[:: len(valid) // MAX_SAMPLED_PAIRS + 1]
        return self.boxes[earlier[sample]], self.boxes[later[sample]]

    def _build_triplets(self, earlier: Indices, later: Indices, step_bounds: Indices) -> _Triplets:
        inputs, negatives = self.inputs, np.full(len(later), NONE)
        _find_negatives(earlier, later, inputs.steps, step_bounds, inputs.boxes, self.tracklet_ids, negatives)
        earlier, *others = np.stack([earlier, later, negatives])[:, negatives != NONE]
        rows = inputs.detection_rows
        cosines = [_compute_cosines(self.embeddings, rows[earlier], self.embeddings, rows[boxes]) for boxes in others]
        distances = [np.linalg.norm((inputs.boxes[box] - inputs.boxes[earlier])[:, :WIDTH], axis=1) for box in others]
        return _Triplets(cosines[0], cosines[1], distances[1] < distances[0])


class _Windows(NamedTuple):
    """Per tracklet, the means over the boxes that have an embedding and are within WINDOW_S of one endpoint."""

    embeddings: Vectors  # not normalized, so the dot product of two is the mean cosine between their boxes
    times_s: Floats  # NaN if there are no such boxes


@dataclass(frozen=True)
class AppearanceModel:
    inputs: LinkerInput
    embeddings: Vectors  # by detection row
    has_embedding: Mask  # by box
    lags_s: Floats
    weight: float

    @staticmethod
    def from_boxes(inputs: LinkerInput, embeddings: Vectors, settings: LinkerSettings) -> "AppearanceModel":
        min_lag_s = LAG_FACTOR * max(inputs.median_step_s, MIN_LAG_S)
        doublings = np.log2(max((settings.max_gap_s + WINDOW_S) / min_lag_s, 1))
        lags_s = min_lag_s * 2.0 ** np.arange(round(doublings) + 1)
        is_embedded = np.take(embeddings.any(axis=1), inputs.detection_rows)
        return AppearanceModel(inputs, to_read_only(embeddings), is_embedded, lags_s, settings.appearance_weight)

    def build_scorer(self, tracklets: Tracklets, is_animal: Mask) -> "AppearanceScorer | None":
        """Return None if appearance does not discriminate between the animals in `tracklets`."""
        animals = tracklets.select_subset(is_animal)
        is_embedded, tracklet_ids = self.has_embedding[animals.members], np.full(len(self.inputs), NONE)
        tracklet_ids[animals.members[is_embedded]] = animals.member_ids[is_embedded]
        calibration_set = _CalibrationSet(self.inputs, self.embeddings, animals.members[is_embedded], tracklet_ids)
        slopes, offsets = np.array(calibration_set.fit_calibrations(self.lags_s)).T
        if not slopes.any():
            return None
        ends, starts = self._average_windows(tracklets, 1), self._average_windows(tracklets, -1)
        return AppearanceScorer(ends, starts, self.lags_s, slopes, offsets, self.weight)

    def _average_windows(self, tracklets: Tracklets, direction: int) -> _Windows:
        members, endpoints = tracklets.members, tracklets.last_boxes if direction == 1 else tracklets.first_boxes
        times_s = self.inputs.get_times_s(members)
        is_near = np.abs(times_s - tracklets.repeat_per_box(self.inputs.get_times_s(endpoints))) <= WINDOW_S
        indices = np.flatnonzero(is_near & self.has_embedding[members])
        tracklet_ids = tracklets.member_ids[indices]
        weights = 1 / np.bincount(tracklet_ids)[tracklet_ids]
        means = np.zeros((len(tracklets), self.embeddings.shape[1]), np.float32)
        _add_weighted_rows(self.embeddings, self.inputs.detection_rows[members[indices]], tracklet_ids, weights, means)
        mean_times_s = np.bincount(tracklet_ids, weights * times_s[indices], len(tracklets))
        return _Windows(means, np.where(np.bincount(tracklet_ids, minlength=len(tracklets)), mean_times_s, np.nan))


@dataclass(frozen=True)
class AppearanceScorer:
    ends: _Windows
    starts: _Windows
    lags_s: Floats
    slopes: Floats  # per lag; see CosineCalibration
    offsets: Floats
    weight: float

    @property
    def max_log_odds(self) -> float:
        return self.weight * MAX_LOG_ODDS

    def score_edges(self, edges: Records) -> Floats:
        """Return the log odds of each edge from an end to a start; 0 where either has no embedding."""
        ends, starts = (np.ascontiguousarray(edges[field]) for field in ("row", "column"))
        intervals_s = self.starts.times_s[starts] - self.ends.times_s[ends]
        slopes, offsets = (np.interp(intervals_s, self.lags_s, values) for values in (self.slopes, self.offsets))
        log_odds = slopes * _compute_cosines(self.ends.embeddings, ends, self.starts.embeddings, starts) + offsets
        return np.where(np.isnan(intervals_s), 0.0, self.weight * log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))


def fit_calibration(positive: Floats, negative: Floats) -> CosineCalibration:
    """Fit a logistic regression. With balanced classes, its log odds are a log likelihood ratio."""
    wins = np.count_nonzero(positive > negative + COSINE_TOLERANCE)
    losses = np.count_nonzero(positive < negative - COSINE_TOLERANCE)
    if wins - losses <= MIN_Z_SCORE * np.sqrt(wins + losses):
        return CosineCalibration()
    values, is_positive = np.concatenate([positive, negative]), np.repeat([1.0, 0.0], len(positive))
    features, weights = np.column_stack([values - values.mean(), np.ones_like(values)]), np.zeros(2)
    prior = np.diag([SLOPE_PRIOR_DEVIATION**-2, 1.0])
    for _ in range(NEWTON_STEPS):
        probabilities = (1 + np.tanh(features @ weights / 2)) / 2
        hessian = features.T * (probabilities * (1 - probabilities)) @ features + prior
        weights += np.linalg.solve(hessian, features.T @ (is_positive - probabilities) - prior @ weights)
    slope, offset = weights
    return CosineCalibration(slope, offset - slope * values.mean()) if slope > 0 else CosineCalibration()


def _encodes_position(triplets: _Triplets) -> bool:
    """Detect embeddings of the background, which only repeat the motion evidence less accurately."""
    margins = (triplets.positive - triplets.negative)[triplets.is_negative_nearer]
    return bool(np.sign(margins).sum() < 0)


def _compute_cosines(first: Vectors, first_rows: Indices, second: Vectors, second_rows: Indices) -> Floats:
    """Return the dot product of each pair of rows, without copying the vectors."""
    products = np.empty(len(first_rows))
    _fill_dot_products(to_read_only(first), first_rows, to_read_only(second), second_rows, products)
    return products


@entry_point
def _find_negatives(
    earlier: Indices, later: Indices, steps: Indices, bounds: Indices, boxes: Floats, ids: Indices, negatives: Indices
) -> None:
    """In the step of each `later` box, find the box of another tracklet that is nearest to the `earlier` box."""
    for index in range(len(later)):
        box, min_distance = later[index], np.inf
        for other in range(bounds[steps[box]], bounds[steps[box] + 1]):
            distance = compute_squared_distance(boxes, earlier[index], other)
            if other != box and ids[other] != NONE and distance < min_distance:
                negatives[index], min_distance = other, distance


@entry_point
def _fill_dot_products(left: Vectors, left_rows: Indices, right: Vectors, right_rows: Indices, out: Floats) -> None:
    for index in range(len(out)):
        out[index] = compute_dot_product(left, left_rows[index], right, right_rows[index])


@entry_point
def _add_weighted_rows(embeddings: Vectors, rows: Indices, ids: Indices, weights: Floats, means: Vectors) -> None:
    for index in range(len(rows)):
        for axis in range(means.shape[1]):
            means[ids[index], axis] += weights[index] * embeddings[rows[index], axis]
