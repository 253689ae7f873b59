"""The queue with a simulated reviewer: python -m benchmarks.review_queue DATA WORK [MODEL] [--validation]

WORK is that of `benchmarks.starter.score`; its clips and results are made if they are missing or stale. The reviewer
works on a copy, through the HTTP API. She sees the labels of the asked frame only: she removes each box that is on no
labelled fish, and adds each fish that has no box. Only `--validation` may guide a choice.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from fastapi.testclient import TestClient

import fishray
from benchmarks.starter.score import prepare_sets
from benchmarks.starter.sites import list_deepfish_clips, read_images
from benchmarks.starter_dataset import TEST_HABITATS, VALIDATION_HABITATS
from fishray.corrections.box_table import BoxTable
from fishray.corrections.overlay import find_overlaps, select_best_pairs
from fishray.results.store import Results
from fishray.reviewing.refresher import TableRefresher
from fishray.reviewing.routes import build_app

_ANSWERS_PER_CLIP = (1, 2, 3, 4, 6)
_MIN_IOU = 0.1  # A box that is clearly on a fish counts it, however loose it is.

type Labels = dict[str, list[np.ndarray]]  # by clip, the (fish, 4) corners in each frame


def build_answer(question: dict, labels: np.ndarray) -> dict:
    tracks, shown = ([box[key] for box in question["boxes"]] for key in ("track", "corners"))
    tables = (
        BoxTable.from_frame_keys(np.zeros(len(boxes), np.int64), np.zeros(len(boxes)), boxes=np.reshape(boxes, (-1, 4)))
        for boxes in (shown, labels)
    )
    rows, columns, ious = find_overlaps(*tables)
    rows, columns = select_best_pairs(*(values[ious >= _MIN_IOU] for values in (rows, columns, ious)))
    return {"action": "confirm_frame", "step": question["step"], "kept": [tracks[row] for row in rows]} | {
        "false_tracks": np.delete(tracks, rows).tolist(),
        "added": [{"box": box} for box in np.delete(labels, columns, 0).tolist()],
    }


def print_scores(results: Path, labels: Labels, stage: str, answer_count: int) -> None:
    rows = fishray.status(results).counts
    counts = [list(map(len, labels[row["deployment"]])) for row in rows]
    errors = np.array([row["max_n"] - max(expected) for row, expected in zip(rows, counts, strict=True)])
    mean_errors = [row["mean_count"] - np.mean(expected) for row, expected in zip(rows, counts, strict=True)]
    is_confirmed = np.array([row["review_status"] == "confirmed" for row in rows])
    print(
        f"| {stage} | {answer_count / len(rows):.1f} | {(errors == 0).sum()} of {len(rows)} | "
        f"{(errors < 0).sum()} / {(errors > 0).sum()} | {(errors[is_confirmed] == 0).sum()} of {is_confirmed.sum()} | "
        f"{np.abs(mean_errors).mean():.2f} |"
    )


def simulate_review(results: Path, labels: Labels) -> None:
    """Answer in the queue's order, and go on with its unlikely questions once it has no open one."""
    app = build_app(Results(results), TableRefresher(lambda: None), None)
    http, is_finished = TestClient(app, base_url="http://localhost"), False
    print("| Stage | Answers per clip | Exact MaxN | Too low / high | Exact, of those confirmed | Error of MeanCount |")
    print("|---|--:|--:|--:|--:|--:|")
    for answer_count in range(max(_ANSWERS_PER_CLIP) * len(labels) + 1):
        response = http.post("/api/queue", json={"is_exhaustive": True}).raise_for_status().json()
        if not (is_finished or response["work"]["questions"]):
            is_finished = True
            print_scores(results, labels, "The queue has no open question", answer_count)
        if answer_count / len(labels) in (0, *_ANSWERS_PER_CLIP):
            print_scores(results, labels, "Fixed budget" if answer_count else "Unreviewed", answer_count)
        question = response["questions"][0]
        edit = build_answer(question, labels[question["sequence"]][question["frame"]])
        request = {"sequence": question["sequence"], "revision": question["revision"], "edit": edit}
        http.post("/api/edits", json=request).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("model", nargs="?", default="starter")
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_args()
    data, directory = arguments.data, arguments.work_directory / ("validation" if arguments.validation else "test")
    if not (directory / "clips").exists():
        prepare_sets(data, directory, arguments.validation)
    results = directory / f"results-{Path(arguments.model).stem}"
    fishray.run(directory / "clips", results, arguments.model, redo=True)
    clips = list_deepfish_clips(data, VALIDATION_HABITATS if arguments.validation else TEST_HABITATS)
    labels = {name: [image.fish_boxes for image in read_images(data, paths)] for name, paths in clips.items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        simulate_review(shutil.copytree(results, Path(temporary_directory, "results")), labels)


if __name__ == "__main__":
    main()
