"""A campaign of drawn fish of three species, whose detections and tracks are the ground truth. No model runs."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fishray
from fishray.results.store import Results
from fishray.reviewing.species_session import SpeciesSession
from fishray.schemas import BOX_COLUMNS
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import SPECIES, Scene
from fishray.synthetic.species import write_examples, write_taxa
from tests.support.tracked_results import describe_video, query_rows, store_survey

ANTHIAS, SERGEANT, SNAPPER = (species.name for species in SPECIES)
COLOUR = {"classify.backbone": "colour"}
FPS, FRAME_COUNT = 5, 60
SCENES = {"north": (11, 9, SPECIES), "south": (12, 8, SPECIES[:2]), "sand": (13, 0, SPECIES)}  # south has no snapper


@dataclass
class SpeciesCampaign:
    directory: Path  # has videos/, results/, examples/ and taxa.csv
    truth: dict[str, list]  # the ground-truth boxes by sequence

    def get_species(self, sequence_id):
        """Return the species by track ID."""
        return {box.track_id: box.class_name for box in self.truth[sequence_id]}

    def compute_max_ns(self, new_names=()):
        """Return the true MaxN by (deployment, species). `new_names` are other species by (sequence, track ID)."""
        counts = Counter(
            (name, dict(new_names).get((name, box.track_id), box.class_name), box.frame)
            for name, boxes in self.truth.items()
            for box in boxes
        )
        return {
            (name, species.name): max(counts[name, species.name, frame] for frame in range(FRAME_COUNT))
            for name in self.truth
            for species in SPECIES
        }

    def name_tracks(self, results, sequence_id, track_ids):
        session = SpeciesSession(Results(results))
        for track_id in track_ids:
            session.name_tracks([(sequence_id, track_id)], self.get_species(sequence_id)[track_id])


def write_species_campaign(directory):
    truth, videos, boxes = {}, [], []
    for name, (seed, fish_count, species) in SCENES.items():
        scene, path = Scene(seed, fish_count, FRAME_COUNT / FPS, (480, 270), False, species), f"{name}.mp4"
        truth[name] = record_scene(scene, [directory / "videos" / path], FRAME_COUNT, FPS)
        videos.append(describe_video(directory / "videos" / path, path))
        constants = {"video_id": path, "class_name": "fish", "interpolated": False, "score": 0.9}
        boxes += [
            constants
            | {"track_id": box.track_id, "frame": box.frame, "detection_index": box.track_id}
            | dict(zip(BOX_COLUMNS, box.corners, strict=True))
            for box in truth[name]
        ]
    store_survey(Results(directory / "results"), videos, boxes, np.arange(FRAME_COUNT) / FPS, 1, ["fish"])
    write_examples(directory / "examples")
    write_taxa(directory / "taxa.csv")
    return SpeciesCampaign(directory, truth)


def read_max_ns(results):
    """Return MaxN by (deployment, class), without the rows of unnamed tracks."""
    rows = query_rows(results, "SELECT deployment, class_name, max_n FROM counts WHERE class_name != 'fish'")
    return {(deployment, name): max_n for deployment, name, max_n in rows}


def read_track_classes(results, sequence_id):
    sql = "SELECT track_id, class_name FROM track_classes WHERE sequence_id = ?"
    return {row["track_id"]: row["class_name"] for row in fishray.query(results, sql, [sequence_id]).to_pylist()}
