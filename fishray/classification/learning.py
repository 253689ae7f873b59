"""Assembles the training set from the campaign and the external examples, and stores the classifier."""

from collections import Counter

import numpy as np

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.campaign import CampaignTracks
from fishray.classification.classifier import Classifier, Examples
from fishray.classification.classifier_file import encode_classifier
from fishray.classification.stored_state import get_classifier_file
from fishray.results.store import Results
from fishray.schemas import NOT_AN_ANIMAL

_MAX_EXAMPLES = 1500  # Training time grows with the cube of this.


def list_example_names(species: SpeciesAssigner, campaign: CampaignTracks, external: list[Examples]) -> list[str]:
    """Return the classes that people have used, which all belong in the class list."""
    names = {*campaign.list_given_names(species)[1], *(name for each in external for name in each.class_names)}
    return sorted(name for name in names if name != NOT_AN_ANIMAL and not species.is_generic(name))


def collect_examples(species: SpeciesAssigner, campaign: CampaignTracks, external: list[Examples]) -> Examples:
    """Omit the tracks that are named only to genus or family. Thin out the commonest classes if there are too many."""
    examples = Examples.concatenate([*external, campaign.collect_examples(species)])
    resolved = {name: species.resolve_name(name) for name in set(examples.class_names)}
    taught = {name: str(new) for name, new in resolved.items() if not species.is_generic(new)}
    taught = {name: new for name, new in taught.items() if not species.list_possible_classes(new)}
    examples = examples.select_rows(np.flatnonzero([name in taught for name in examples.class_names]))
    examples = Examples(examples.embeddings, [taught[name] for name in examples.class_names], examples.deployments)
    if len(examples) <= _MAX_EXAMPLES:
        return examples
    order, seen = np.random.default_rng(0).permutation(len(examples)), Counter[str]()
    ranks = np.empty(len(examples), np.int64)
    for row in order.tolist():
        ranks[row] = seen[examples.class_names[row]] = seen[examples.class_names[row]] + 1
    return examples.select_rows(np.sort(np.argsort(ranks, kind="stable")[:_MAX_EXAMPLES]))


def store_classifier(
    results: Results, species: SpeciesAssigner, classifier: Classifier | None, examples: Examples
) -> None:
    """Replace the stored classifier, or delete it. The next refresh applies the change."""
    file, backbone = get_classifier_file(results), species.state.backbone
    if classifier and backbone:
        file.write(encode_classifier(classifier, examples, backbone, species.class_list))
    else:
        file.delete()
