"""Active learning: chooses the tracks whose names would teach most, in groups that one answer can name."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.classification.classifier import (
    Classifier,
    Examples,
    Floats,
    Prediction,
    estimate_distribution,
    normalize_embeddings,
)
from fishray.classification.crop_store import Embeddings
from fishray.corrections.box_table import IntArray

_CLUSTER_COUNT, _CLUSTER_SIZE, _MAX_POOL_SIZE = 12, 2, 1000
_FEW_EXAMPLES, _REPRESENTATIVE_COUNT, _MARGIN_DECAY = 60, 12, 2
_UNCERTAIN_COUNT, _UNFAMILIAR_COUNT, _CANDIDATES_PER_TRACK = 18, 6, 3
_REDUNDANCY_PENALTY = 1.0  # in units of familiarity, for a track that is identical to one already chosen
_MIN_SUGGESTED_FAMILIARITY = 0.7
_MIN_GROUP_SIMILARITY = 0.35


class TrackGroup(NamedTuple):
    rows: IntArray
    class_name: str | None = None  # the suggestion
    probability: float | None = None  # its mean over the rows


class _Pool(NamedTuple):
    """A sample of the unnamed tracks."""

    rows: IntArray
    similarities: Floats  # (rows, rows)
    coverage: Floats  # each row's similarity to the nearest example
    is_available: NDArray[np.bool_]

    def iter_centres(self, weights: Floats) -> Iterator[int]:
        """Greedy facility location: each centre best represents the rows that no example or earlier centre does."""
        coverage = self.coverage
        while self.is_available.any():
            gains = weights * ((self.similarities - coverage).clip(0) @ weights)
            centre = int(np.where(self.is_available, gains, -1).argmax())
            coverage, self.is_available[centre] = np.maximum(coverage, self.similarities[centre]), False
            yield centre


def suggest_groups(
    embeddings: Embeddings,
    examples: Examples,
    classifier: Classifier | None,
    prediction: Prediction | None,
    rng: np.random.Generator,
) -> list[TrackGroup]:
    """Return groups of rows of `embeddings`, the most informative first. `prediction` is that of all the rows."""
    if not len(embeddings):
        return []
    if not (classifier and prediction):
        return _find_clusters(_sample_pool(embeddings, examples, rng))
    second, best = np.sort(prediction.familiarities)[:, -2:].T
    # A small margin marks a boundary between two classes, and a low score a species that has no examples yet.
    if len(examples) < _FEW_EXAMPLES:  # Most tracks are still uncertain, so those that stand for many others go first.
        pool = _sample_pool(embeddings, examples, rng)
        weights = np.exp(-_MARGIN_DECAY * (best - second)[pool.rows])
        rows = pool.rows[list(itertools.islice(pool.iter_centres(weights), _REPRESENTATIVE_COUNT))]
    else:
        uncertain = _select_diverse(classifier, embeddings, best - second, _UNCERTAIN_COUNT, [])
        rows = np.array(_select_diverse(classifier, embeddings, best, _UNFAMILIAR_COUNT, uncertain))
        rows = rows[np.argsort((best - second)[rows], kind="stable")]
    classes, vectors = prediction.probabilities[rows].argmax(1), classifier.normalize_embeddings(embeddings[rows])
    has_suggestion = best[rows] >= _MIN_SUGGESTED_FAMILIARITY
    is_same_class = has_suggestion[:, None] & has_suggestion & (classes[:, None] == classes)
    is_similar = ~has_suggestion[:, None] & ~has_suggestion & (vectors @ vectors.T >= _MIN_GROUP_SIMILARITY)
    is_joined, is_left, groups = is_same_class | is_similar, np.ones(len(rows), np.bool_), []
    for index in range(len(rows)):
        if is_left[index]:
            is_member = is_left & (is_joined[index] | (np.arange(len(rows)) == index))
            is_left &= ~is_member
            probability = float(prediction.probabilities[rows[is_member], classes[index]].mean())
            suggestion = (classifier.class_names[classes[index]], probability) if has_suggestion[index] else ()
            groups.append(TrackGroup(rows[is_member], *suggestion))
    return groups


def _select_diverse(
    classifier: Classifier, embeddings: Embeddings, costs: Floats, count: int, selected: list[int]
) -> list[int]:
    """Extend `selected` by up to `count` rows of low cost. A row costs more if it resembles a selected one."""
    order = np.argsort(costs, kind="stable")
    rows = np.concatenate([selected, order[~np.isin(order, selected)][: _CANDIDATES_PER_TRACK * count]]).astype(
        np.int64
    )
    vectors, chosen = classifier.normalize_embeddings(embeddings[rows]), list(range(len(selected)))
    similarities = vectors @ vectors.T
    while len(chosen) < min(len(rows), len(selected) + count):
        totals = costs[rows] + _REDUNDANCY_PENALTY * similarities[chosen].max(0, initial=0)
        totals[chosen] = np.inf
        chosen.append(int(totals.argmin()))
    return rows[chosen].tolist()


def _sample_pool(embeddings: Embeddings, examples: Examples, rng: np.random.Generator) -> _Pool:
    rows = np.sort(rng.permutation(len(embeddings))[:_MAX_POOL_SIZE])
    distribution = estimate_distribution(embeddings[rows])
    vectors, coverage = normalize_embeddings(embeddings[rows], *distribution), np.zeros(len(rows), np.float32)
    if len(examples):
        coverage = (normalize_embeddings(examples.embeddings, *distribution) @ vectors.T).max(0, initial=0)
    return _Pool(rows, vectors @ vectors.T, coverage, np.ones(len(rows), np.bool_))


def _find_clusters(pool: _Pool) -> list[TrackGroup]:
    groups = []
    for centre in itertools.islice(pool.iter_centres(np.ones(len(pool.rows), np.float32)), _CLUSTER_COUNT):
        similarities = pool.similarities[centre]
        others = np.flatnonzero(pool.is_available & (similarities >= _MIN_GROUP_SIMILARITY))
        members = np.r_[centre, others[np.argsort(-similarities[others], kind="stable")][: _CLUSTER_SIZE - 1]]
        pool.is_available[members] = False
        groups.append(TrackGroup(pool.rows[members]))
    return groups
