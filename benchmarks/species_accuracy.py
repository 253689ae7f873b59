"""Measure the species classifier on a directory of crops, `SPECIES/TRACK_N.jpg`:

python -m benchmarks.species_accuracy DIRECTORY CACHE.parquet [--tracks all|development|held-out] [--seeds 5]

The embeddings are kept in CACHE.parquet. The design was chosen on the development tracks, half of each species.
"""

import argparse
import tempfile
from collections.abc import Iterator

import numpy as np

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.class_list import ClassList
from fishray.classification.classifier import Examples, fit_classifier
from fishray.classification.embedding import EmbeddingPool
from fishray.classification.examples import (
    get_examples_file,
    list_example_images,
    read_external_examples,
    store_example_images,
)
from fishray.classification.stored_state import SpeciesState
from fishray.classification.suggestions import suggest_groups
from fishray.cluster.executor import Executor
from fishray.progress import ignore_progress
from fishray.reid.backbone import convert_backbone, fetch_backbone
from fishray.results.store import Results
from fishray.settings import ClusterSettings
from fishray.settings.models import ClassifySettings
from fishray.storage.location import Location

SETTINGS = ClassifySettings()
BUDGETS = (50, 75, 100, 150, 300)
SPLIT_SEED = 2027


def embed_tracks(directory: Location, cache: Location) -> Examples:
    backbone, cluster = fetch_backbone(SETTINGS.backbone, SETTINGS.image_size), ClusterSettings()
    with tempfile.TemporaryDirectory() as temporary, Executor(cluster) as executor:
        file = get_examples_file(results := Results(temporary))
        if cache.exists():
            file.write(cache.read())
        pool = EmbeddingPool(lambda: convert_backbone(backbone), cluster, executor, ignore_progress)
        store_example_images(results, directory, list_example_images(directory), backbone.key, pool)
        cache.write(file.read())
        return read_external_examples(results, backbone.key)[0]


def select_split(tracks: Examples, split: str) -> Examples:
    rng, names = np.random.default_rng(SPLIT_SEED), np.array(tracks.class_names)
    is_development = np.zeros(len(tracks), np.bool_)
    for name in np.unique(names):
        rows = rng.permutation(np.flatnonzero(names == name))
        is_development[rows[: (len(rows) + 1) // 2]] = True
    return tracks if split == "all" else tracks.select_rows(np.flatnonzero(is_development == (split == "development")))


def iter_offered_rows(tracks: Examples, rng: np.random.Generator, whole_screens: bool) -> Iterator[int]:
    """Yield the tracks as the species screen offers them. It updates after each group, or after `whole_screens`."""
    named: list[int] = []
    while len(pool := np.setdiff1d(np.arange(len(tracks)), named)):
        examples, embeddings = tracks.select_rows(np.array(named, np.int64)), tracks.embeddings[pool]
        classifier = fit_classifier(examples) if examples.is_trainable else None
        prediction = classifier.predict_classes(embeddings) if classifier else None
        for group in suggest_groups(embeddings, examples, classifier, prediction, rng)[: None if whole_screens else 1]:
            named += pool[group.rows].tolist()
            yield from pool[group.rows].tolist()


def score_rest(tracks: Examples, named: np.ndarray, unknown: tuple[str, ...] = ()) -> dict[str, float]:
    """Train on the rows `named`, and score the others. The species `unknown` are scored separately."""
    classifier, rest = fit_classifier(tracks.select_rows(named)), np.setdiff1d(np.arange(len(tracks)), named)
    prediction, truth = classifier.predict_classes(tracks.embeddings[rest]), np.array(tracks.class_names)[rest]
    species = SpeciesAssigner(SpeciesState(ClassList().add_names(classifier.class_names)), SETTINGS, ["fish"])
    outputs, indices, _ = species.choose_classes(classifier, prediction)
    is_known, is_named = ~np.isin(truth, unknown), indices < len(outputs) - 1
    is_right = np.array(classifier.class_names)[prediction.probabilities.argmax(1)] == truth
    confidences = prediction.probabilities.max(1)
    bins = (confidences[is_known] * 10).astype(int).clip(max=9)
    return {
        "species": len(classifier.class_names),
        "likeliest right": is_right[is_known].mean(),
        "by species": np.mean([is_right[truth == name].mean() for name in np.unique(truth[is_known])]),
        "named": is_named[is_known].mean(),
        "named right": is_right[is_known & is_named].mean(),
        "calibration error": np.abs(np.bincount(bins, (is_right - confidences)[is_known])).sum() / is_known.sum(),
    } | ({"unknown unnamed": 1 - is_named[~is_known].mean()} if unknown else {})


def sample_examples(tracks: Examples, count: int, rng: np.random.Generator, unknown: tuple[str, ...]) -> np.ndarray:
    """Take `count` tracks of each species, or half of its tracks if that is fewer."""
    names = np.array(tracks.class_names)
    by_species = [rng.permutation(np.flatnonzero(names == name)) for name in np.unique(names) if name not in unknown]
    return np.concatenate([rows[: min(count, max(1, len(rows) // 2))] for rows in by_species])


def print_scores(title: str, runs: list[dict[str, float]]) -> None:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    cells = (f"{name} {np.mean(values):.3f} ({min(values):.3f}–{max(values):.3f})" for name, values in columns.items())
    print(f"{title}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Location.from_path)
    parser.add_argument("cache", type=Location.from_path)
    parser.add_argument("--tracks", choices=("all", "development", "held-out"), default="all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--whole-screens", action="store_true", help="name all groups between updates")
    arguments = parser.parse_args()
    tracks = select_split(embed_tracks(arguments.directory, arguments.cache), arguments.tracks)
    rngs = [np.random.default_rng(seed) for seed in range(arguments.seeds)]

    offered = [
        np.fromiter(iter_offered_rows(tracks, rng, arguments.whole_screens), np.int64, BUDGETS[-1]) for rng in rngs
    ]
    for budget in BUDGETS:
        print_scores(f"{budget} offered", [score_rest(tracks, order[:budget]) for order in offered])
    shuffled = [rng.permutation(len(tracks)) for rng in rngs]
    for budget in (size for size in (150, 225, 300, 450, 600, 900, 1100) if size < 0.9 * len(tracks)):
        print_scores(f"{budget} at random", [score_rest(tracks, order[:budget]) for order in shuffled])
    print_scores("10 per species", [score_rest(tracks, sample_examples(tracks, 10, rng, ())) for rng in rngs])
    for title, count in (("10 per species", 10), ("half of each species", len(tracks))):
        draws = [(rng, tuple(rng.choice(sorted(set(tracks.class_names)), 5, False))) for rng in rngs for _ in range(4)]
        runs = [score_rest(tracks, sample_examples(tracks, count, rng, unknown), unknown) for rng, unknown in draws]
        print_scores(f"{title}, 5 species left out", runs)


if __name__ == "__main__":
    main()
