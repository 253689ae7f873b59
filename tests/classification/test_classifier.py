"""The classifier and the choice of tracks to name, on Gaussian clusters."""

import numpy as np
import pytest

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.class_list import ClassList
from fishray.classification.classifier import Examples, fit_classifier
from fishray.classification.stored_state import SpeciesState
from fishray.classification.suggestions import suggest_groups
from fishray.settings.models import ClassifySettings

DIMENSIONS = 128
CENTRES = np.random.default_rng(0).normal(size=(12, DIMENSIONS))


def sample_examples(sizes, noise, seed, centres=CENTRES, names="abcdefghijkl"):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    embeddings = centres[classes] + np.random.default_rng(seed).normal(0, noise, (len(classes), DIMENSIONS))
    return Examples(embeddings.astype(np.float16), [names[index] for index in classes], [None] * len(classes))


def decide_classes(examples, embeddings, other_names=(), **settings):
    classifier, class_list = fit_classifier(examples), ClassList().add_names([*examples.class_names, *other_names])
    species = SpeciesAssigner(SpeciesState(class_list), ClassifySettings(**settings), ["fish"])
    return species.decide_classes(classifier, classifier.predict_classes(embeddings))


@pytest.mark.parametrize("noise", [2.5, 3.5])
def test_probabilities_are_calibrated(noise):
    classifier, tracks = fit_classifier(sample_examples([40] * 8, noise, 1)), sample_examples([200] * 8, noise, 2)
    probabilities = classifier.predict_classes(tracks.embeddings).probabilities
    accuracy = np.mean(np.array(classifier.class_names)[probabilities.argmax(1)] == tracks.class_names)
    assert 0.4 < accuracy < 0.97
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.06)


@pytest.mark.parametrize("sizes", [[10] * 8, [60, 5], [5, 5]])
def test_species_without_examples_stays_unnamed_and_may_be_a_listed_one(sizes):
    tracks = sample_examples([20] * 12, 0.7, 2)
    decisions = np.array(
        [each.class_name for each in decide_classes(sample_examples(sizes, 0.7, 1), tracks.embeddings)]
    )
    is_known = np.arange(len(tracks)) < 20 * len(sizes)
    assert np.mean(decisions[is_known] == np.array(tracks.class_names)[is_known]) > 0.9
    assert np.mean([name is None for name in decisions[~is_known]]) > 0.8
    unnamed = decide_classes(sample_examples(sizes, 0.7, 1), CENTRES[-1:].astype(np.float16), ["Cod"])[0]
    assert (unnamed.class_name, unnamed.probability, unnamed.candidates[-1]) == (None, None, "Cod")


def test_indistinguishable_species_fall_back_to_their_genus_or_family():
    names = ["Labridae Coris julis", "Labridae Coris gaimard", "Sparidae Boops boops", "Sparidae Sarpa salpa", "Cod"]
    examples = sample_examples([30] * 5, 0.5, 1, CENTRES[[0, 0, 1, 1, 2]], names)
    decisions = decide_classes(examples, CENTRES[:3].astype(np.float16))
    assert [(each.class_name, set(each.candidates)) for each in decisions] == [
        ("Coris spp", set(names[:2])),
        ("Sparidae spp", set(names[2:4])),
        ("Cod", set()),
    ]
    listed = decide_classes(examples, CENTRES[:1].astype(np.float16), ["Labridae Coris"])
    assert listed[0].class_name == "Labridae Coris"


def test_offered_tracks_include_rare_species():
    tracks, named, rng = sample_examples([600, 300, 100, *[3] * 9], 1, 1), [], np.random.default_rng(0)
    while len(named) < 80:
        examples, pool = tracks.select_rows(np.array(named, int)), np.setdiff1d(np.arange(len(tracks)), named)
        classifier = fit_classifier(examples) if examples.is_trainable else None
        prediction = classifier and classifier.predict_classes(tracks.embeddings[pool])
        groups = suggest_groups(tracks.embeddings[pool], examples, classifier, prediction, rng)
        named += [row for group in groups for row in pool[group.rows]]
    assert len(set(named)) == len(named)
    assert len({tracks.class_names[row] for row in named}) == 12  # As many at random find 5 species on average.
