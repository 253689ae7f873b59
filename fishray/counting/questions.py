"""Chooses the frames whose check is most likely to change MaxN.

A frame's true count is modelled as the detector's evidence plus a Gaussian process in time, conditioned on the
confirmed frames. Its value is the expected change in MaxN: the expected improvement of Bayesian optimization. An answer
removes the variance of its neighbours, so near-duplicates are skipped.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_EXPECTED_CHANGE = 0.03  # in animals; a smaller change is not worth a question
_MAX_PLANNED_QUESTIONS = 12
_COUNT_WEIGHT, _SCORE_WEIGHT, _GAP_WEIGHT = 0.1, 0.8, 0.3
_BASE_VARIANCE, _VARIANCE_PER_ANIMAL = 0.05, 0.35
_KERNEL_TERMS = ((0.15, np.inf), (0.22, 30.0), (0.6, 3.0))  # (fraction of the variance, correlation time in seconds)
_DUPLICATE_TIME_S = 0.4  # Closer than this to a confirmed frame, a change in the evidence is mostly noise.
_PRIOR_ANSWER_COUNT = 6  # the weight of the prior variance against that of the answers' residuals
_REPEAT_DISCOUNT = 0.8  # per confirmed frame that came close to MaxN without exceeding it
_BASE_COST_S, _COST_PER_ANIMAL_S = 3.0, 0.3
_MAX_BLOCKS, _MAX_CONDITIONING_FRAMES = 400, 64
_MAX_COVERING_BOXES = 16  # per frame; this bounds the cost in a dense school
_LOGISTIC_SCALE = 0.59  # the logistic distribution with this scale approximates the standard normal

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]


@dataclass(frozen=True)
class CountEvidence:
    """One class of one deployment. Each array has a value per analysed frame."""

    times_s: Floats
    counts: Integers
    summed_scores: Floats  # of the counted boxes and the uncounted detections, weighted as by `weight_detections`
    detector_scores: Floats  # the class's fraction of the scores of all detections, which no edit changes
    gap_counts: Integers  # tracks that have no box in the frame, as when two animals merge into one box
    is_confirmed: NDArray[np.bool_]


class Question(NamedTuple):
    step: int
    expected_change: float  # in MaxN
    cost_s: float  # estimated time to answer

    @property
    def priority(self) -> float:
        return self.expected_change / self.cost_s

    @property
    def is_open(self) -> bool:
        return self.expected_change >= MIN_EXPECTED_CHANGE


def weight_detections(frames: Integers, boxes: NDArray, scores: NDArray) -> Floats:
    """Return each detection's evidence for an animal. The rows are sorted by frame, then by descending score.

    The square root lets weak boxes vary more than those that are certain anyway. A box that lies within a stronger one,
    or around it, is probably the same animal.
    """
    first_rows, coverages = np.searchsorted(frames, frames), np.zeros(len(frames))
    (x1, y1, x2, y2), rows = np.ascontiguousarray(boxes.T), np.arange(len(frames))
    areas = np.maximum((x2 - x1) * (y2 - y1), 1e-6)
    for rank in range(_MAX_COVERING_BOXES):
        rows = rows[rows > first_rows[rows] + rank]
        others = first_rows[rows] + rank
        widths, heights = (
            np.maximum(np.minimum(high[rows], high[others]) - np.maximum(low[rows], low[others]), 0)
            for low, high in ((x1, x2), (y1, y2))
        )
        coverages[rows] = np.maximum(coverages[rows], widths * heights / np.minimum(areas[rows], areas[others]))
    return np.sqrt(scores) * (1 - np.minimum(coverages, 1) ** 2)


def plan_questions(evidence: CountEvidence) -> list[Question]:
    """Return the best question, followed by the open ones that would remain if each answer were as expected.

    The list is empty only if every frame is confirmed. While no confirmed frame holds MaxN, the first question is open.
    """
    means = _COUNT_WEIGHT * evidence.counts + _SCORE_WEIGHT * evidence.summed_scores + _GAP_WEIGHT * evidence.gap_counts
    candidates, confirmed = _select_candidates(evidence, means), np.flatnonzero(evidence.is_confirmed)
    max_confirmed = int(evidence.counts[confirmed].max(initial=-1))
    max_n, times_s = int(evidence.counts.max(initial=0)), evidence.times_s
    repeat_count = _count_runs(confirmed[evidence.counts[confirmed] >= max(max_n - 1, min(max_n, 1))])
    confirmed, residuals = _compute_residuals(evidence, means)
    questions: list[Question] = []
    while len(candidates) and len(questions) < _MAX_PLANNED_QUESTIONS:
        shifts, scales = _predict_residuals(times_s[confirmed], residuals, times_s[candidates])
        deviations = _get_deviations(means[candidates])
        predictions, scales = means[candidates] + shifts * deviations, scales * deviations
        changes = _compute_expected_excess(predictions - max_n, scales) * _REPEAT_DISCOUNT ** max(repeat_count - 1, 0)
        distances_s = np.abs(times_s[candidates, None] - times_s[confirmed]).min(1, initial=np.inf)
        changes *= 1 - np.exp(-distances_s / _DUPLICATE_TIME_S)
        if max_confirmed < max_n:  # MaxN rests on unchecked boxes, so it may also fall.
            decreases = np.minimum(_compute_expected_excess(max_n - predictions, scales), min(max_n, 1))
            is_peak = evidence.counts[candidates] == max_n
            # The mean decrease breaks no ties, so that the peak with the strongest evidence is asked first.
            changes += is_peak * max(decreases[is_peak].mean(), MIN_EXPECTED_CHANGE)
        best = int(changes.argmax())
        cost_s = _BASE_COST_S + _COST_PER_ANIMAL_S * max(float(predictions[best]), 0)
        question = Question(int(candidates[best]), float(changes[best]), cost_s)
        if question.is_open or not questions:
            questions.append(question)
        if not question.is_open:
            break
        answer = max(round(predictions[best]), int(evidence.counts[candidates[best]]))
        max_confirmed, max_n = max(max_confirmed, answer), max(max_n, answer)
        confirmed = np.r_[confirmed, candidates[best]]
        residuals = np.r_[residuals, (answer - means[candidates[best]]) / deviations[best]]
        candidates, repeat_count = np.delete(candidates, best), repeat_count + 1
    return questions


def _select_candidates(evidence: CountEvidence, means: Floats) -> Integers:
    """Return, per block of frames, the unconfirmed ones with the strongest evidence and with the highest count."""
    block_size = max(1, -(-len(means) // _MAX_BLOCKS))
    steps = []
    for values in (means, evidence.counts + means / (1 + means)):
        padded = np.pad(np.where(evidence.is_confirmed, -1, values), (0, -len(means) % block_size), constant_values=-1)
        steps.append(padded.reshape(-1, block_size).argmax(1) + np.arange(0, len(means), block_size))
    candidates = np.union1d(*steps)
    return candidates[~evidence.is_confirmed[candidates]]


def _compute_residuals(evidence: CountEvidence, means: Floats) -> tuple[Integers, Floats]:
    """Return the confirmed steps that have an unconfirmed neighbour, and their standardized residuals.

    A confirmed frame's own boxes are the answer, so the evidence that it had is estimated from that neighbour's.
    """
    edges = np.flatnonzero(np.diff(evidence.is_confirmed))
    edges = edges[:: -(-len(edges) // _MAX_CONDITIONING_FRAMES) or 1]
    answered, neighbours = edges + ~evidence.is_confirmed[edges], edges + evidence.is_confirmed[edges]
    score_changes = evidence.detector_scores[answered] - evidence.detector_scores[neighbours]
    steps, indices = np.unique(answered, return_inverse=True)
    priors = np.bincount(indices, np.maximum(means[neighbours] + _SCORE_WEIGHT * score_changes, 0)) / np.bincount(
        indices
    )
    return steps, (evidence.counts[steps] - priors) / _get_deviations(priors)


def _count_runs(steps: Integers) -> int:
    return int((np.diff(steps, prepend=-2) > 1).sum())


def _get_deviations(means: Floats) -> Floats:
    return np.sqrt(_BASE_VARIANCE + _VARIANCE_PER_ANIMAL * means)


def _compute_kernel(left_s: Floats, right_s: Floats) -> Floats:
    distances_s = np.abs(left_s[:, None] - right_s)
    return np.sum([fraction * np.exp(-distances_s / time_s) for fraction, time_s in _KERNEL_TERMS], axis=0)


def _predict_residuals(known_s: Floats, residuals: Floats, times_s: Floats) -> tuple[Floats, Floats]:
    """Return the posterior mean and standard deviation at `times_s`. Large `residuals` widen it, as in a t process."""
    covariance, cross = _compute_kernel(known_s, known_s), _compute_kernel(times_s, known_s)
    np.fill_diagonal(covariance, 1)  # The rest of the variance is independent between frames.
    precision = np.linalg.inv(covariance)
    variance = (_PRIOR_ANSWER_COUNT + residuals @ precision @ residuals) / (_PRIOR_ANSWER_COUNT + len(residuals))
    return cross @ precision @ residuals, np.sqrt(variance * (1 - (cross @ precision * cross).sum(1)))


def _compute_expected_excess(means: Floats, deviations: Floats) -> Floats:
    """Return E[max(0, round(x))], in the softplus form that a logistic distribution gives it."""
    scales = _LOGISTIC_SCALE * deviations
    first_animal = 0.5 + 0.5 * np.tanh((means - 0.5) / (2 * scales))
    return first_animal + scales * np.logaddexp(0, (means - 1) / scales)
