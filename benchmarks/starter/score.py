"""Accuracy on unseen cameras: python -m benchmarks.starter.score DATA WORK [MODEL ...] [--validation]

WORK keeps the prepared images and clips, and a results directory per model, so a second run only tracks and counts.
`--validation` scores the training sites that were left out. Only those may guide a choice.
"""

import argparse
import itertools
import json
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

import fishray
from benchmarks.starter.sites import SiteImage, list_deepfish_clips, read_images
from benchmarks.starter_dataset import TEST_HABITATS, VALIDATION_HABITATS
from fishray.detector.backends.base import load_network
from fishray.detector.loading import fetch_model, prepare_model
from fishray.detector.postprocess import Letterbox
from fishray.formats.images import resize_image
from fishray.formats.yolo import read_labels
from fishray.settings import Settings
from fishray.video.encode import write_video

_CLIP_FPS = 10
_FALSE_POSITIVE_MIN_SCORE = 0.25


def write_image_set(directory: Path, images: Iterable[SiteImage]) -> None:
    (directory / "val").mkdir(parents=True, exist_ok=True)
    for image in images:
        cv2.imwrite(str(directory / "val" / f"{image.name}.jpg"), image.pixels[..., ::-1])
        corners = image.fish_boxes.reshape(-1, 2, 2) / image.pixels.shape[1::-1]
        rows = np.column_stack([np.zeros(len(corners)), corners.mean(1), corners[:, 1] - corners[:, 0]])
        np.savetxt(directory / "val" / f"{image.name}.txt", rows, fmt="%g")
    describe_image_set(directory, directory / "val")


def describe_image_set(directory: Path, image_directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    (directory / "data.yaml").write_text(json.dumps({"val": str(image_directory.resolve()), "names": ["fish"]}))


def prepare_sets(data: Path, directory: Path, is_validation: bool, frame_stride: int = 1) -> None:
    """Write the clips, and a subdirectory with a `data.yaml` for each image set."""
    clips = list_deepfish_clips(data, VALIDATION_HABITATS if is_validation else TEST_HABITATS)
    frames = {name: read_images(data, paths) for name, paths in clips.items()}
    write_image_set(directory / "habitats", list(itertools.chain(*frames.values()))[::frame_stride])
    if is_validation:
        write_image_set(directory / "aquarium", read_images(data, sorted(data.glob("aquarium/test/images/*.jpg"))))
    else:
        describe_image_set(directory / "close-ups", data / "other-sites/close-ups/images")
        fishray.dataset(data / "tank-voc", directory / "tank-copy")
        describe_image_set(directory / "tank", directory / "tank-copy/images")
        (directory / "tank-copy/data.yaml").unlink()  # its splits would leave images out
    (directory / "clips").mkdir()
    for name, images in frames.items():
        size = images[0].pixels.shape[1::-1]
        write_video(directory / "clips" / f"{name}.mp4", (image.pixels for image in images), size, _CLIP_FPS)


def count_boxes_per_image(paths: list[Path], model_name: str) -> float:
    model, settings, box_counts = prepare_model(fetch_model(model_name)), Settings().detect, []
    network = load_network(model, settings.backend, settings.precision, 2, _FALSE_POSITIVE_MIN_SCORE)
    images = sorted((cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths), key=np.shape)
    for shape, group in itertools.groupby(images, np.shape):
        letterbox = Letterbox.from_frame_size(shape[1::-1], model.image_size, model.stride)
        batch = letterbox.pad_images([resize_image(pixels, letterbox.scaled_size) for pixels in group])
        box_counts += [len(boxes.scores) for boxes in network.detect_boxes(batch, letterbox, model.nms_iou)]
    return float(np.mean(box_counts))


def score_counts(data: Path, clips_path: Path, results: Path, model_name: str, overrides: dict) -> dict[str, object]:
    """MaxN of each clip, against the largest number of labels in one of its frames."""
    summary = fishray.run(clips_path, results, model_name, overrides=overrides)
    rows = sorted(summary.counts, key=lambda row: row["deployment"])
    clips = list_deepfish_clips(data, TEST_HABITATS + VALIDATION_HABITATS)
    names = [Path(row["deployment"]).stem for row in rows]
    expected = np.array([max(len(read_labels(path, 1).boxes) for path in clips[name]) for name in names])
    actual = np.array([row["max_n"] for row in rows])
    return {
        f"Mean error of MaxN, {len(rows)} clips": round(np.abs(actual - expected).mean(), 2),
        "Clips with the exact MaxN": (actual == expected).sum(),
        f"False animals in {(expected == 0).sum()} empty clips": actual[expected == 0].sum(),
        "MaxN, counted/labelled": " ".join(map("{}/{}".format, actual, expected)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("models", nargs="*", default=["starter"])
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--precision", choices=["auto", "half", "float32"], default="auto")
    parser.add_argument("--frame-stride", type=int, default=1, help="for the habitats' mAP, when WORK is prepared")
    arguments = parser.parse_args()
    data, directory = arguments.data, arguments.work_directory / ("validation" if arguments.validation else "test")
    if not (directory / "clips").exists():
        prepare_sets(data, directory, arguments.validation, arguments.frame_stride)
    overrides = {"detect.precision": arguments.precision}
    for model_name in arguments.models:
        for description in sorted(directory.glob("*/data.yaml")):
            diagnosis = fishray.diagnose(description, model_name, overrides=overrides)
            print(f"| {model_name} | mAP50, {description.parent.name} ({diagnosis.images} images) |", end=" ")
            print(f"{diagnosis.overall.map50:.3f} (mAP50-95 {diagnosis.overall.map50_95:.3f}) |", flush=True)
        suffix = "" if arguments.precision == "auto" else f"-{arguments.precision}"
        results = directory / f"results-{Path(model_name).stem}{suffix}"
        figures = score_counts(data, directory / "clips", results, model_name, overrides)
        if not arguments.validation:
            paths = sorted(data.glob("other-sites/seabed-no-fish/images/*.jpg"))
            figures["Boxes above 0.25 per image, seabed"] = round(count_boxes_per_image(paths, model_name), 2)
        for name, value in figures.items():
            print(f"| {model_name} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
