"""The demo's second half: a simulated reviewer names a few tracks, and the classifier names the others."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fishray.analysis.query import run_query
from fishray.analysis.report import write_report
from fishray.progress import Progress
from fishray.reid.backbone import COLOUR_BACKBONE
from fishray.reid.embedder import extract_crop
from fishray.results.store import Results
from fishray.reviewing.species_session import SpeciesSession
from fishray.synthetic.scene import SPECIES, Scene
from fishray.training.species import classify_tracks
from fishray.video.encode import encode_image

TrueBox = tuple[float, tuple[float, float, float, float], str | None]  # sequence time, corners and species

_EXAMPLES_PER_SPECIES, _NAMED_TRACK_COUNT = 10, 3
_EXAMPLE_SEED, _EXAMPLE_SCENE_SIZE = 100, (384, 216)


@dataclass(frozen=True)
class SpeciesDemo:
    results: str  # the directory
    named_track_count: int
    classified_track_count: int
    counts: list[dict[str, Any]]  # the rows of `counts`


def run_species_demo(directory: Path, truth: dict[str, list[TrueBox]], progress: Progress) -> SpeciesDemo:
    """Work in a copy of `directory / "results"`. The colour backbone keeps the demo free of downloads."""
    results, taxa_file = directory / "species-results", directory / "taxa.csv"
    if not results.exists():  # Otherwise it may hold names that the user gave.
        shutil.copytree(directory / "results", results)
    write_taxa(taxa_file)
    write_examples(directory / "examples")
    overrides = {"classify.backbone": COLOUR_BACKBONE}
    summary = classify_tracks(
        results, examples=directory / "examples", classes=taxa_file, overrides=overrides, progress=progress
    )
    if not summary.reviewed_track_counts:
        _name_offered_tracks(results, truth)
        summary = classify_tracks(results, progress=progress)
    write_report(results, title="Demo survey by species, on synthetic footage")
    track_counts = (sum(counts.values()) for counts in (summary.reviewed_track_counts, summary.predicted_track_counts))
    return SpeciesDemo(str(results), next(track_counts), next(track_counts), Results(results).read_rows("counts"))


def write_taxa(path: Path) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("class_name", "family", "genus", "species"), *((s.name, *s.taxon) for s in SPECIES)]
        )


def write_examples(directory: Path) -> None:
    """Cut each example from a scene of its own, which is none of the demo's videos."""
    for index in range(_EXAMPLES_PER_SPECIES * len(SPECIES)):
        number, species = divmod(index, len(SPECIES))
        scene = Scene(_EXAMPLE_SEED + index, 1, 0, _EXAMPLE_SCENE_SIZE, species=[SPECIES[species]])
        frame, path = scene.render_frame(1), directory / SPECIES[species].name / f"example-{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_image(extract_crop(frame.pixels, np.array(frame.boxes[1]), 0), "png", 100))


def _name_offered_tracks(results: Path, truth: dict[str, list[TrueBox]]) -> None:
    """Answer the first tracks of the species screen, each with the species of the nearest true box."""
    session = SpeciesSession(Results(results))
    offered = [track for group in session.build_suggestions()["groups"] for track in group["tracks"]]
    boxes = run_query(results, "FROM counted_tracks").to_pylist()
    boxes_by_key = {(box["sequence_id"], box["track_id"], round(box["sequence_time_s"], 3)): box for box in boxes}
    for track in offered[:_NAMED_TRACK_COUNT]:
        box = boxes_by_key[track["sequence"], track["track"], round(track["time"], 3)]
        corners = np.array([box[name] for name in ("x1", "y1", "x2", "y2")])
        candidates = [each for each in truth[track["sequence"]] if abs(each[0] - track["time"]) < 1e-3]
        distances = [np.abs(corners - true_corners).sum() for _, true_corners, _ in candidates]
        name = candidates[int(np.argmin(distances))][2] if candidates else None
        session.name_tracks([(track["sequence"], track["track"])], name)
