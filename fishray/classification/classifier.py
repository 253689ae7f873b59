"""A ridge classifier of track embeddings. Its leave-one-out scores have a closed form, and calibrate it.

A score is near 1 for a typical member of a class, and near 0 for an animal that is unlike its examples. That tells a
species without examples from the others, which a softmax alone cannot (Vaze et al. 2022).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fishray.classification.crop_store import Embeddings

Floats = NDArray[np.float32]

_RIDGE_PENALTY = 0.1  # for unit vectors
_VARIANCE_FLOOR = 0.05  # of the mean variance; few examples underestimate that of some dimensions
_REJECTED_FRACTION = 0.12  # of the examples, whose leave-one-out score lies below the threshold of familiarity
_THRESHOLD_RANGE = 0.33, 0.48  # The screen offers hard examples, and easy classes would otherwise lose good tracks.
_PRIOR_EXAMPLE_COUNT = 5  # draws the threshold of a class with few examples towards that of all classes
_SCALES = np.geomspace(2, 40, 40)  # candidates for the softmax's inverse temperature
_PRIOR_SCALE = 10
_BATCH_SIZE = 2048


@dataclass(frozen=True)
class Examples:
    embeddings: Embeddings
    class_names: list[str]
    deployments: list[str | None]  # None for an example from outside the campaign

    @classmethod
    def concatenate(cls, sets: Sequence[Self]) -> Self:
        sets = [each for each in sets if len(each)] or sets[:1]
        return cls(
            np.concatenate([each.embeddings for each in sets]),
            [name for each in sets for name in each.class_names],
            [name for each in sets for name in each.deployments],
        )

    def __len__(self) -> int:
        return len(self.class_names)

    @property
    def is_trainable(self) -> bool:
        return len(set(self.class_names)) > 1

    def select_rows(self, rows: NDArray[np.int64]) -> Self:
        names, deployments = [self.class_names[row] for row in rows], [self.deployments[row] for row in rows]
        return type(self)(self.embeddings[rows], names, deployments)


class Prediction(NamedTuple):
    """Both arrays have the shape (tracks, classes)."""

    probabilities: Floats  # given that the track is of one of the classes
    familiarities: Floats  # the scores in units of their threshold: below 1, the track is unlike that class's examples


@dataclass(frozen=True)
class Classifier:
    class_names: list[str]
    mean: Floats
    deviation: Floats
    weights: Floats  # (dimensions, classes)
    intercepts: Floats
    thresholds: Floats  # of familiarity, per class
    scale: Floats  # one value: the softmax's inverse temperature

    def normalize_embeddings(self, embeddings: Embeddings) -> Floats:
        return normalize_embeddings(embeddings, self.mean, self.deviation)

    def predict_classes(self, embeddings: Embeddings) -> Prediction:
        batches = (embeddings[start : start + _BATCH_SIZE] for start in range(0, len(embeddings), _BATCH_SIZE))
        products = [self.normalize_embeddings(batch) @ self.weights for batch in batches]
        scores = np.concatenate([self.weights[:0], *products]) + self.intercepts
        familiarities = _remove_intercepts(scores, self.intercepts) / self.thresholds
        return Prediction(_compute_softmax(self.scale * scores), familiarities.astype(np.float32))


def fit_classifier(examples: Examples) -> Classifier:
    """`examples` must be trainable. The time grows with the cube of their number."""
    class_names, classes = np.unique(np.array(examples.class_names, np.object_), return_inverse=True)
    # Without weights, the mean would be that of the commonest class, whose members would then look unrelated.
    mean, deviation = estimate_distribution(examples.embeddings, 1 / np.bincount(classes)[classes])
    vectors, targets = normalize_embeddings(examples.embeddings, mean, deviation), np.eye(len(class_names))[classes]
    inverse = np.linalg.inv(vectors @ vectors.T + 1 + _RIDGE_PENALTY * np.eye(len(vectors)))  # The 1 is the intercept.
    coefficients = inverse @ targets
    intercepts = coefficients.sum(0)
    has_peers = np.bincount(classes)[classes] > 1  # Leaving out a class's only example says nothing about the class.
    scores = (targets - coefficients / inverse.diagonal()[:, None])[has_peers]
    thresholds = _fit_thresholds(_remove_intercepts(scores, intercepts), classes[has_peers])
    arrays = vectors.T @ coefficients, intercepts, thresholds, [_fit_scale(scores, classes[has_peers])]
    return Classifier(class_names.tolist(), mean, deviation, *(np.array(array, np.float32) for array in arrays))


def estimate_distribution(embeddings: Embeddings, weights: NDArray | None = None) -> tuple[Floats, Floats]:
    """Return the weighted mean and the standard deviation of each dimension."""
    values = embeddings.astype(np.float32)
    variances = values.var(0)
    mean = np.average(values, 0, weights).astype(np.float32)
    return mean, np.sqrt(variances + _VARIANCE_FLOOR * variances.mean() + 1e-12)


def normalize_embeddings(embeddings: Embeddings, mean: Floats, deviation: Floats) -> Floats:
    """Standardize each dimension, and scale each row to unit length."""
    vectors = embeddings.astype(np.float32)
    vectors -= mean
    vectors /= deviation
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-12
    return vectors


def _remove_intercepts[Scores: np.ndarray](scores: Scores, intercepts: NDArray) -> Scores:
    """An unrelated animal scores the intercepts, which are the classes' shares. Map those to 0, and keep 1."""
    return (scores - intercepts) / (1 - intercepts)


def _compute_softmax(logits: NDArray) -> NDArray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def _fit_thresholds(scores: NDArray, classes: NDArray[np.int64]) -> NDArray:
    """A compact class scores its members higher than a varied one, and gets a proportionally higher threshold."""
    class_count = scores.shape[1]
    if not len(scores):
        return np.full(class_count, _THRESHOLD_RANGE[0])
    true_class_scores = scores[np.arange(len(scores)), classes].clip(0.01)
    sums = np.bincount(classes, true_class_scores / true_class_scores.mean(), class_count) + _PRIOR_EXAMPLE_COUNT
    ratios = sums / (np.bincount(classes, minlength=class_count) + _PRIOR_EXAMPLE_COUNT)
    return ratios * np.clip(np.quantile((scores / ratios).max(1), _REJECTED_FRACTION), *_THRESHOLD_RANGE)


def _fit_scale(scores: NDArray, classes: NDArray[np.int64]) -> float:
    """Temperature scaling (Guo et al. 2017). The prior keeps a few examples without errors from implying certainty."""
    rows = np.arange(len(scores))
    losses = [-np.log(_compute_softmax(scale * scores)[rows, classes] + 1e-12).sum() for scale in _SCALES]
    return float(_SCALES[np.argmin(losses + 2 * np.log(_SCALES / _PRIOR_SCALE) ** 2)])
