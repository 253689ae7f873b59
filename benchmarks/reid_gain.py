"""What appearance adds to tracking, on synthetic identities: the whole chain, with scenes that training never saw.

python -m benchmarks.reid_gain DIRECTORY [--models osnet resnet50-mid]

DIRECTORY keeps the footage, models and results, and running again uses them.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import fishray
from benchmarks.tracking_sets import measure_cpu_seconds, print_table
from fishray.evaluation.ground_truth import LabelledSequence
from fishray.metrics.scoring import pool, score_sequence
from fishray.reid.embedder import load_embedder, prepare_embedder
from fishray.results.store import Results
from fishray.results.videos import by_sequence, read_videos
from fishray.synthetic.scene import Scene
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.support.reid_videos import make_uninformative_embeddings, render_labelled_videos, run_and_import_labels

JOB_FILE = Path(__file__).parents[1] / "jobs" / "reid-quick.yaml"
RESNET = {"model": "resnet50-mid", "frozen_stages": 3, "epochs": 4, "step_epochs": 3, "learning_rate": 0.001}
MODELS = {"osnet": {}, "resnet50-mid": {f"reid.train.{name}": value for name, value in RESNET.items()}}
TRAINING = {"seeds": range(100, 116), "fish": 10, "seconds": 10, "fps": 2}
CROWDS = {"seeds": range(300, 306), "fish": 24, "seconds": 12, "fps": 10}
ANALYSED_FPS = (10, 2.5)
TRACKERS = ("botsort", "linked")


def train_model(directory: Path, name: str) -> dict:
    if not (directory / name / "model.safetensors").exists():
        results = run_and_import_labels(
            render_labelled_videos(directory / "training", **TRAINING), directory / "training" / "results", fps=0.1
        )
        fishray.reid_crops(results, directory / "crops", config=JOB_FILE)
        fishray.reid_train(directory / "crops", directory / name, config=JOB_FILE, overrides=MODELS[name])
    return json.loads((directory / name / "scores.json").read_text())


def measure_ms_per_box(reid_model: str) -> float:
    embedder, shot = load_embedder(prepare_embedder(reid_model), False, 1), Scene(0, 24, 1).render_frame(0.5)
    return 1000 * measure_cpu_seconds(lambda: embedder(shot.pixels, np.array([*shot.boxes.values()]))) / len(shot.boxes)


def format_metrics(metrics: dict[str, float]) -> list[str]:
    return [f"{metrics['HOTA']:.2f}", f"{metrics['IDF1']:.2f}", f"{metrics['IDSW']}", f"{metrics['identities']}"]


def measure_gain_rows(results: Path, model: str, fps: float) -> list[list[str]]:
    rows = []
    for comparison in fishray.evaluate(results, trackers=TRACKERS).reid:
        off, on = comparison.motion_only, comparison.with_reid
        gains = np.array([on.sequences[name]["HOTA"] - off.sequences[name]["HOTA"] for name in on.sequences])
        changes = [
            f"{before} → {after}"
            for before, after in zip(format_metrics(off.pooled), format_metrics(on.pooled), strict=True)
        ]
        rows.append([f"{fps:g}", f"`{comparison.tracker}`", model, *changes, f"{sum(gains > 0)} / {sum(gains < 0)}"])
    return rows


def measure_control_rows(results: Path, fps: float) -> list[list[str]]:
    store, scores = Results.existing(results), {}
    for chapters in by_sequence(read_videos(store)).values():
        sequence = LabelledSequence(store, chapters)
        for kind, vectors in make_uninformative_embeddings(sequence.detections[0]).items():
            detections = replace(
                sequence.detections[0], embeddings=vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            )
            for name in TRACKERS:
                tracks = track_sequence(detections, PRESETS[name].model_copy(update={"with_reid": True}))
                scores.setdefault((name, kind), []).append(score_sequence(sequence.truth, tracks))
    return [
        [f"{fps:g}", f"`{name}`", kind, *format_metrics(pool(scores[name, kind]).metrics())]
        for name, kind in sorted(scores)
    ]


def main(directory: Path, models: list[str]) -> None:
    rankings, gains, controls, crowds = [], [], [], render_labelled_videos(directory / "crowds", **CROWDS)
    for model in models:
        scores, reid_model = train_model(directory, model), str(directory / model / "model.safetensors")
        names = ("mAP", "rank1", "mAP_in_sequence", "rank1_in_sequence")
        changes = (f"{scores['before_training'][name]:.2f} → {scores[name]:.2f}" for name in names)
        rankings.append([model, *changes, f"{measure_ms_per_box(reid_model):.1f}"])
        for fps in ANALYSED_FPS:
            results = run_and_import_labels(crowds, crowds / f"{model}-{fps:g}", fps=fps, reid_model=reid_model)
            gains += measure_gain_rows(results, model, fps)
            controls += measure_control_rows(results, fps) if model == models[0] else []
    metrics = ["HOTA", "IDF1", "IDSW", "Identities"]
    print_table(["Model", "mAP", "Rank-1", "mAP in sequence", "Rank-1 in sequence", "ms per box"], rankings)
    print_table(["Frames/s", "Tracker", "Model", *metrics, "Scenes better / worse"], sorted(gains))
    print_table(["Frames/s", "Tracker", "Embeddings", *metrics], controls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    main(**vars(parser.parse_args()))
