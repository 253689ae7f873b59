"""Cross-validates the classifier on its examples. A fold holds whole deployments, whose tracks share a background."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.classifier import Examples, fit_classifier

_FOLD_COUNT = 5
_MAX_CONFUSIONS = 10


@dataclass(frozen=True)
class ClassScore:
    class_name: str
    example_count: int
    deployment_count: int  # A class with examples from only one deployment is unknown to the fold that tests it.
    precision: float | None  # None if no example was given this name
    recall: float  # an example that stays unnamed, or gets only its genus or family, is not recalled
    unnamed_count: int  # those examples


@dataclass(frozen=True)
class Confusion:
    true_class: str
    predicted_class: str
    track_count: int


@dataclass(frozen=True)
class Validation:
    scores: list[ClassScore]
    confusions: list[Confusion]
    split_by: str


def cross_validate(species: SpeciesAssigner, examples: Examples) -> Validation:
    """Each fold's classifier is fitted and calibrated without the fold, and applies the directory's thresholds."""
    if is_single_deployment := len(set(examples.deployments)) == 1:
        groups: list[object] = list(range(len(examples)))
    else:  # An external example is a group of its own.
        groups = [name or row for row, name in enumerate(examples.deployments)]
    folds, predicted = _assign_folds(groups, examples.class_names), np.full(len(examples), None, np.object_)
    for fold in np.unique(folds):
        if (training_set := examples.select_rows(np.flatnonzero(folds != fold))).is_trainable:
            classifier = fit_classifier(training_set)
            decisions = species.decide_classes(
                classifier, classifier.predict_classes(examples.embeddings[folds == fold])
            )
            predicted[folds == fold] = [
                each.class_name if each.class_name in classifier.class_names else None for each in decisions
            ]
    pairs = Counter(zip(examples.class_names, predicted.tolist(), strict=True))
    confusions = [Confusion(*pair, count) for pair, count in pairs.most_common() if pair[1] not in (None, pair[0])]
    scores = [_score_class(name, pairs, examples) for name in sorted(set(examples.class_names))]
    return Validation(scores, confusions[:_MAX_CONFUSIONS], "track" if is_single_deployment else "deployment")


def _assign_folds(groups: list[object], class_names: list[str]) -> NDArray[np.int64]:
    """Put each group, largest first, into the fold that has the fewest examples of its classes."""
    members: dict[object, Counter[str]] = {}
    for group, name in zip(groups, class_names, strict=True):
        members.setdefault(group, Counter())[name] += 1
    totals, contents, fold_by_group = Counter(class_names), [Counter[str]() for _ in range(_FOLD_COUNT)], {}
    for group, names in sorted(members.items(), key=lambda item: -item[1].total()):
        costs = [
            (sum(fold[name] * names[name] / totals[name] ** 2 for name in names), fold.total()) for fold in contents
        ]
        fold_by_group[group] = costs.index(min(costs))
        contents[fold_by_group[group]] += names
    return np.array([fold_by_group[group] for group in groups])


def _score_class(name: str, pairs: Counter[tuple[str, str | None]], examples: Examples) -> ClassScore:
    deployments = [
        each for each, other in zip(examples.deployments, examples.class_names, strict=True) if other == name
    ]
    predicted_count = sum(count for (_, predicted), count in pairs.items() if predicted == name)
    precision = pairs[name, name] / predicted_count if predicted_count else None
    recall = pairs[name, name] / len(deployments)
    return ClassScore(name, len(deployments), len(set(deployments) - {None}), precision, recall, pairs[name, None])
