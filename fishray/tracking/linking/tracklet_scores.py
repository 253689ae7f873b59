"""The log odds that a tracklet is an animal and not clutter.

Clutter can also persist and move smoothly, so detection scores decide: the tracklet's own, never those of unrelated
boxes. Frames are weighted by their effective number of independent samples.
"""

import math
from dataclasses import dataclass

import numpy as np

from fishray.jit import Floats, Indices, Mask, Records, entry_point
from fishray.tracking.linking.boxes import LinkerInput
from fishray.tracking.linking.tracklets import Tracklets

PRIOR_LOG_ODDS = -2.5  # that a tracklet is an animal
SAMPLE_INTERVAL_S = 0.1  # the detector's errors are correlated within this interval, so it counts as one sample
MAX_LOG_ODDS_PER_SAMPLE = 1.5  # a single sample can be a false positive, whatever its score
LOG_ODDS_PER_MISSED_SAMPLE = -0.5  # scattered false positives can be linked, but only sparsely
LOG_ODDS_PER_OVERLAP = -2.0  # spurious boxes tend to overlap real animals
ANCHOR_LOG_ODDS_PER_OVERLAP = -3.5  # the box of an occluded animal is too inaccurate to anchor a link across a gap

# An animal's mean score is similar before and after a gap. Differences are in log odds.
TOLERATED_DIFFERENCE_FRACTION = 0.4  # of log(score_odds_ratio)
LOG_ODDS_PER_SCORE_DIFFERENCE = -3.0
MAX_COMPARED_SCORE = 0.95  # higher scores saturate

# Thresholds on the IoU with a box of higher score.
WEAK_DUPLICATE_IOU = 0.3  # above this, a box that is not confident is a duplicate
PART_IOU = 0.5  # a box is no evidence of a second animal
DUPLICATE_IOU = 0.8  # any box is a duplicate


@dataclass(frozen=True)
class BoxEvidence:
    log_odds: Floats  # each box's contribution to the log odds of its tracklet
    steps: Indices
    samples_before: Floats  # per step, the effective samples in all earlier steps
    is_confident: Mask
    is_anchor: Mask  # may begin or end a link across a gap
    is_distinct: Mask  # not a duplicate of another box

    def score_tracklets(self, tracklets: Tracklets) -> Floats:
        """Return the log odds of each tracklet's best interval, so that later low scores do not reject it."""
        best = np.zeros(len(tracklets))
        _find_max_sums(tracklets.members, tracklets.bounds, self.log_odds, self.steps, self.samples_before, best)
        return PRIOR_LOG_ODDS + best

    def compute_probabilities(self, tracklets: Tracklets) -> Floats:
        return 1 / (1 + np.exp(-self.score_tracklets(tracklets)))


def compute_evidence(inputs: LinkerInput, neighbours: Records, neutral_score: float) -> BoxEvidence:
    overlap = np.ascontiguousarray(neighbours["overlap"])
    score_log_odds = _compute_logit(inputs.scores) - _compute_logit(np.array(neutral_score))
    per_sample = score_log_odds + LOG_ODDS_PER_OVERLAP * overlap
    is_confident, is_anchor = per_sample > 0, score_log_odds + ANCHOR_LOG_ODDS_PER_OVERLAP * overlap > 0
    # A low-score box is never stronger evidence against an animal than a missed detection.
    per_sample = per_sample.clip(LOG_ODDS_PER_MISSED_SAMPLE, MAX_LOG_ODDS_PER_SAMPLE * (overlap < PART_IOU))
    is_distinct = (overlap < WEAK_DUPLICATE_IOU) | (is_confident & (overlap < DUPLICATE_IOU))
    samples = _count_effective_samples(inputs.durations_s)
    samples_before = np.cumsum(samples) - samples
    log_odds = per_sample * samples[inputs.steps]
    return BoxEvidence(log_odds, inputs.steps, samples_before, is_confident, is_anchor, is_distinct)


def score_link_consistency(inputs: LinkerInput, tracklets: Tracklets, edges: Records, odds_ratio: float) -> Floats:
    """Return the log odds, at most 0, that the difference between two tracklets' mean scores adds to each edge."""
    logits = _compute_logit(tracklets.compute_means(inputs.scores).clip(max=MAX_COMPARED_SCORE))
    differences = np.abs(logits[edges["row"]] - logits[edges["column"]])
    return LOG_ODDS_PER_SCORE_DIFFERENCE * (differences - TOLERATED_DIFFERENCE_FRACTION * math.log(odds_ratio)).clip(0)


def _count_effective_samples(durations_s: Floats) -> Floats:
    """At low frame rates an animal has few boxes, so each counts as more than one sample."""
    samples = durations_s / SAMPLE_INTERVAL_S
    return np.minimum(samples, np.sqrt(samples))


def _compute_logit(scores: Floats) -> Floats:
    bounded = scores.clip(1e-3, 1 - 1e-3)
    return np.log(bounded / (1 - bounded))


@entry_point
def _find_max_sums(
    members: Indices, bounds: Indices, log_odds: Floats, steps: Indices, samples_before: Floats, best: Floats
) -> None:
    for tracklet in range(len(best)):
        running_sum = 0.0
        for index in range(bounds[tracklet], bounds[tracklet + 1]):
            box = members[index]
            if running_sum > 0:
                missed_samples = samples_before[steps[box]] - samples_before[steps[members[index - 1]] + 1]
                running_sum = max(running_sum + LOG_ODDS_PER_MISSED_SAMPLE * missed_samples, 0.0)
            running_sum = max(running_sum + log_odds[box], 0.0)
            best[tracklet] = max(best[tracklet], running_sum)
