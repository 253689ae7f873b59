"""Labelled synthetic videos and uninformative embeddings, for the ReID tests and benchmarks."""

from pathlib import Path

import numpy as np

import fishray
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from fishray.tracking.columns import SequenceDetections


def render_labelled_videos(
    directory: Path, seeds: range, fish_count: int, duration_s: int, fps: int, size: tuple[int, int] = (640, 360)
) -> Path:
    """Write one video per seed to `videos/`, and its ground-truth tracks as a VIAME file to `labels/`."""
    (directory / "labels").mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if not (labels := directory / "labels" / f"scene{seed}.csv").exists():
            truth = record_scene(
                Scene(seed, fish_count, duration_s, size),
                [directory / "videos" / f"scene{seed}.mp4"],
                duration_s * fps,
                fps,
            )
            rows = ([box.track_id, "", box.frame, *box.corners, 1, -1, "fish", 1] for box in truth)
            header = f"# metadata,fps: {fps}\n"
            labels.write_text(header + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return directory


def run_and_import_labels(directory: Path, results: Path, **detect: object) -> Path:
    overrides = {f"detect.{name}": value for name, value in detect.items()}
    fishray.run(directory / "videos", results, "starter", overrides=overrides)
    fishray.import_viame(directory / "labels", results, frames="all")
    return results


def make_uninformative_embeddings(detections: SequenceDetections) -> dict[str, np.ndarray]:
    """`place only` simulates a model that encodes the background instead of the animal."""
    rng, centres = np.random.default_rng(0), (detections.boxes[:, :2] + detections.boxes[:, 2:]) / 2
    waves = centres @ rng.normal(0, 1 / 100, (2, 64)) + rng.uniform(0, 2 * np.pi, 64)
    return {"constant": np.ones_like(waves), "random": rng.normal(size=waves.shape), "place only": np.cos(waves)}
