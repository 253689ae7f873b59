"""`fishray diagnose` against ultralytics' validator: python -m benchmarks.diagnosis_speed DATA.yaml [MODEL]

Both get the same weights, the same evenly spaced validation images and all cores, each in a new process. A side is
timed as a whole, and from its 32nd image to its last, which leaves out imports, loading and warming up.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fishray.detector
from tests.support.ultralytics_validator import run_validator

WARM_UP_IMAGES = 32  # two of the validator's batches


def measure_side(side: str, data: Path, checkpoint: Path) -> dict[str, float]:
    timestamps = {}

    def record_progress(images: int) -> None:
        timestamps[images] = time.perf_counter(), time.process_time()

    if side == "fishray":
        options = {
            "overrides": {"detect.backend": "openvino"},
            "progress": lambda _, __, done, ___: record_progress(done),
        }
        scores = fishray.diagnose(data, checkpoint, **options).overall
        metrics = {"P": scores.precision, "R": scores.recall, "mAP50": scores.map50, "mAP50-95": scores.map50_95}
    else:
        metrics = dict(
            zip(
                ("P", "R", "mAP50", "mAP50-95"),
                run_validator(data, checkpoint, record_progress).mean_results(),
                strict=True,
            )
        )
    images, (first, last) = max(timestamps) - WARM_UP_IMAGES, (timestamps[WARM_UP_IMAGES], timestamps[max(timestamps)])
    rates = {"images/s": images / (last[0] - first[0]), "images/CPU s": images / (last[1] - first[1])}
    return metrics | rates | {"whole CPU s": time.process_time()}


def measure_in_new_process(side: str, data: Path, checkpoint: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.diagnosis_speed", data, checkpoint, "--side", side]
    started_s = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1]) | {"whole s": time.perf_counter() - started_s}


def copy_sample(data: Path, directory: Path, count: int) -> Path:
    from fishray.formats.yolo import get_label_path, read_dataset

    dataset = read_dataset(data)
    (directory / "val").mkdir()
    for index, image in enumerate(dataset.val[:: max(1, len(dataset.val) // count)][:count]):
        for file in filter(Path.exists, (image.path, get_label_path(image.path))):
            shutil.copy(file, directory / "val" / f"{index:06}{file.suffix.lower()}")
    (directory / "data.yaml").write_text(json.dumps({"train": "val", "val": "val", "names": dataset.class_names}))
    return directory / "data.yaml"


def save_checkpoint(name: str, path: Path) -> Path:
    import torch

    from fishray.detector.loading import fetch_model, prepare_model
    from fishray.diagnostics.model_info import open_model

    model = open_model(name)
    torch.save({"model": model.network, "train_args": {"task": "detect", "imgsz": model.image_size}}, path)
    prepare_model(fetch_model(str(path)))  # converted once per model, so not timed
    return path


def compare_sides(data: Path, model: str, images: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        sample, checkpoint = copy_sample(data, Path(scratch), images), save_checkpoint(model, Path(scratch, "model.pt"))
        fishray_metrics, peer_metrics = (
            measure_in_new_process(side, sample, checkpoint) for side in ("fishray", "ultralytics")
        )
    print(f"{'':<14}{'fishray':>12}{'ultralytics':>12}{'ratio':>8}")
    for name, value in fishray_metrics.items():
        print(
            f"{name:<14}{value:>12.5g}{peer_metrics[name]:>12.5g}{value / (peer_metrics[name] or float('nan')):>8.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?", default="starter")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--side", choices=["fishray", "ultralytics"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure_side(arguments.side, arguments.data, Path(arguments.model))))
    else:
        compare_sides(arguments.data, arguments.model, arguments.images)


if __name__ == "__main__":
    main()
