"""The default precision against float32: python -m benchmarks.precision_accuracy DATA WORK [MODEL]

DeepFish's test clips are enlarged to 1080p, so that a run downscales them as it does a camera's files. WORK keeps them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import fishray
from benchmarks.starter.score import score_counts
from benchmarks.starter.sites import SiteImage, list_deepfish_clips, read_images
from benchmarks.starter_dataset import TEST_HABITATS
from benchmarks.videos import Encoding, encode_video
from fishray.metrics.detection import ImageBoxes, Matching, rank_classes

_ENCODING = Encoding(fps=10)


def compute_map50(results: Path, clips: dict[str, list[SiteImage]]) -> float:
    """Score the stored detections, which omit the boxes below `detect.min_score`."""
    predictions, labels = [], []
    for name, images in clips.items():
        sql = f"SELECT frame, x1, y1, x2, y2, score FROM detections WHERE video_id = '{name}.mp4' ORDER BY score DESC"
        rows = np.column_stack(fishray.query(results, sql).columns)
        for frame, image in enumerate(images):
            boxes, expected = rows[rows[:, 0] == frame], image.fish_boxes / np.tile(image.pixels.shape[1::-1], 2)
            predictions.append((boxes[:, 1:5] / np.tile(_ENCODING.size, 2), np.zeros(len(boxes)), boxes[:, 5]))
            labels.append((expected, np.zeros(len(expected)), np.ones(len(expected))))
    matching = Matching.from_boxes(ImageBoxes.from_images(predictions), ImageBoxes.from_images(labels))
    return rank_classes(matching, 1)[0].average_precisions[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("model", nargs="?", default="starter")
    arguments = parser.parse_args()
    data, directory = arguments.data, arguments.work_directory / "clips-1080p"
    clips = {name: read_images(data, paths) for name, paths in list_deepfish_clips(data, TEST_HABITATS).items()}
    for name, images in clips.items():
        encode_video(directory / f"{name}.mp4", (image.pixels for image in images), _ENCODING)
    for precision in ("float32", "auto"):
        with tempfile.TemporaryDirectory() as results:
            figures = score_counts(data, directory, Path(results), arguments.model, {"detect.precision": precision})
            print(precision, figures | {"mAP50": round(compute_map50(Path(results), clips), 4)}, flush=True)


if __name__ == "__main__":
    main()
