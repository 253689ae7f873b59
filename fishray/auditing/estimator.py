"""The sampling design and the estimator, on arrays.

The design is stratified random sampling with two frames per stratum. The estimator is the difference estimator
(Särndal, Swensson and Wretman 1992, 6.3): the model's mean over all frames, plus its mean error in the sampled frames.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

MIN_INTERVAL_FRAMES = 10
_CONFIDENCE = 0.95
# Errors grow with the count, so crowded frames are sampled more often, in proportion to sqrt(count + offset). The
# offset keeps frames that the model takes for empty well represented, because missed animals are there.
_COUNT_OFFSET = 4
# With a good model few sampled frames have an error, and their variance alone gives too narrow an interval. Half an
# error is added to it, and the half-width is at least three errors, which is the "rule of three" for none observed.
_PSEUDO_ERROR_COUNT, _MIN_HALF_WIDTH_ERRORS = 0.5, 3
# Corrects Satterthwaite's degrees of freedom for strata of two frames. Normal errors would give 3, but a model's errors
# have heavy tails: 2 gives a mean coverage of 95% on clips of DeepFish's training and validation habitats.
_DEGREES_OF_FREEDOM_FACTOR = 2

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]


class Draws(NamedTuple):
    """Sampled frames in random order, so that every prefix is a probability sample too."""

    indices: IntArray  # into the population's arrays
    strata: IntArray
    probabilities: FloatArray  # of inclusion


@dataclass(frozen=True)
class SampleDesign:
    order: IntArray  # the population's frames; each stratum is a contiguous range of it
    edges: IntArray  # (strata + 1,)
    sample_sizes: IntArray  # (strata,)

    def draw_frames(self, rng: np.random.Generator) -> Draws:
        frame_counts = np.diff(self.edges)
        strata = np.repeat(np.arange(len(frame_counts)), self.sample_sizes)
        offsets = [rng.choice(*sizes, replace=False) for sizes in zip(frame_counts, self.sample_sizes, strict=True)]
        indices, shuffled = self.order[self.edges[strata] + np.concatenate(offsets)], rng.permutation(len(strata))
        return Draws(indices[shuffled], strata[shuffled], (self.sample_sizes / frame_counts)[strata[shuffled]])


def build_design(deployment_ids: IntArray, counts: NDArray, weights_s: FloatArray, sample_size: int) -> SampleDesign:
    """Stratify frames by deployment, the model's count and time. The arrays have one entry per frame, in time order.

    A model's errors depend mostly on the scene, so the deployment is the first key if each can have a stratum.
    Otherwise the count is the first key. A `sample_size` above the number of frames selects them all.
    """
    sample_size = min(sample_size, len(counts))
    sample_sizes = np.full(max(1, sample_size // 2), 2)
    sample_sizes[-1] += sample_size - sample_sizes.sum()
    frame_counts = np.bincount(deployment_ids)
    mean_counts = np.bincount(deployment_ids, counts) / np.maximum(frame_counts, 1)
    ranks = mean_counts.argsort(kind="stable").argsort()[deployment_ids]
    weight_classes = np.log2(weights_s / np.median(weights_s)).round()  # they differ under adaptive sampling
    has_few_deployments = np.count_nonzero(frame_counts) <= len(sample_sizes)
    keys = (weight_classes, counts, ranks) if has_few_deployments else (ranks, weight_classes, counts)
    order = np.lexsort(keys)
    cumulative_size = np.cumsum((weights_s * np.sqrt(counts + _COUNT_OFFSET))[order])
    sampled_before = np.r_[0, sample_sizes.cumsum()]
    edges = _divide_evenly(cumulative_size, np.flatnonzero(np.diff(keys[-1][order])), len(sample_sizes))
    # No stratum may have fewer frames than its sample size, so the number of unsampled frames must never decrease.
    unsampled_before = np.maximum.accumulate(edges - sampled_before).clip(0, len(counts) - sample_size)
    return SampleDesign(order, sampled_before + unsampled_before, sample_sizes)


def _divide_evenly(cumulative_size: FloatArray, group_ends: IntArray, stratum_count: int) -> IntArray:
    """Return the edges of strata of about equal size, with an edge after each index in `group_ends` if one is near.

    One stratum that spans two unlike deployments could otherwise contribute most of the variance.
    """
    total, end_sizes = cumulative_size[-1], cumulative_size[group_ends]
    sizes = np.r_[0, total, end_sizes]  # `unique` keeps the first of the entries that share an edge
    edge_indices, kept = np.unique((sizes / total * stratum_count).round(), return_index=True)
    edge_sizes = np.interp(np.arange(stratum_count + 1), edge_indices, sizes[kept])
    return np.searchsorted(cumulative_size, edge_sizes, "right")


@dataclass(frozen=True)
class AnsweredDraws:
    """The answered part of one sample. The arrays have one entry per answered frame."""

    strata: IntArray
    probabilities: FloatArray
    weights_s: FloatArray
    errors: FloatArray  # the true count minus the model's
    is_in_domain: NDArray[np.bool_]  # the domain is the part of the campaign whose mean is estimated
    sample_size: int  # including the frames that are not answered
    model_mean: float  # over all frames of the domain

    @property
    def expansions_s(self) -> FloatArray:
        """The duration of the domain that each frame would represent in the complete sample, times its size."""
        return self.is_in_domain * self.weights_s / self.probabilities * self.sample_size


class MeanEstimate(NamedTuple):
    mean: float
    low: float | None  # None with fewer than `MIN_INTERVAL_FRAMES` frames
    high: float | None


def estimate_mean(samples: list[AnsweredDraws]) -> MeanEstimate | None:
    """Pool independent `samples` of one population. Return None if no answered frame is in the domain."""
    samples = [sample for sample in samples if len(sample.errors)]
    if not (frame_count := sum(int(sample.is_in_domain.sum()) for sample in samples)):
        return None
    total_s = sum(sample.expansions_s.sum() for sample in samples)
    mean_error = sum(sample.expansions_s @ sample.errors for sample in samples) / total_s
    model_mean = np.average([item.model_mean for item in samples], weights=[len(item.errors) for item in samples])
    mean, components, unit_variance = max(0.0, round(float(model_mean + mean_error), 9)), np.empty(0), 0.0
    for sample in samples:
        weights, answered_fraction = sample.expansions_s / total_s, len(sample.errors) / sample.sample_size
        residuals = weights * (sample.errors - mean_error)  # the ratio, linearized
        components = np.r_[components, _estimate_variance_components(sample, residuals)]
        unit_variance += float(weights**2 @ (1 - sample.probabilities * answered_fraction)) / frame_count
    if frame_count < MIN_INTERVAL_FRAMES and unit_variance > 0:
        return MeanEstimate(mean, None, None)
    variance, degrees_of_freedom = components.sum(), max(1.0, frame_count // 2)
    if variance > unit_variance:
        satterthwaite = float(variance**2 / (components @ components))
        degrees_of_freedom = min(degrees_of_freedom, _DEGREES_OF_FREEDOM_FACTOR * satterthwaite)
    quantile = stdtrit(degrees_of_freedom, (1 + _CONFIDENCE) / 2)
    half_width = max(
        float(quantile * np.sqrt(variance + _PSEUDO_ERROR_COUNT * unit_variance)),
        float(_MIN_HALF_WIDTH_ERRORS * np.sqrt(unit_variance)),
    )
    return MeanEstimate(mean, max(0.0, mean - half_width), mean + half_width)


def _estimate_variance_components(sample: AnsweredDraws, values: FloatArray) -> FloatArray:
    """Return terms whose sum estimates the variance of `values.sum()`.

    The answered frames are a random subsample of the sample, so an unfinished audit has terms for a second phase.
    """
    answered_count, sizes = len(values), np.bincount(sample.strata)
    unstratified = (values - values.mean()) ** 2 * answered_count / max(1, answered_count - 1)
    if not (paired_count := sizes[sizes > 1].sum()):
        return unstratified
    deviations = values - (np.bincount(sample.strata, values) / np.maximum(sizes, 1))[sample.strata]
    corrections = (1 - sample.probabilities) * (sizes / np.maximum(sizes - 1, 1))[sample.strata]
    stratified = np.bincount(sample.strata, deviations**2 * corrections) * answered_count / paired_count
    answered_fraction = answered_count / sample.sample_size
    return np.r_[answered_fraction * stratified, (1 - answered_fraction) * unstratified]
