"""`fishray train`: train or fine-tune a detector."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fishray.detector.serialization import serialise_model
from fishray.detector.tiling import count_small_boxes, iter_small_box_warnings
from fishray.detector.training.initialization import initialize_network
from fishray.detector.training.trainer import LAST_CHECKPOINT, train_model
from fishray.errors import UsageError
from fishray.formats.images import read_image
from fishray.formats.yolo import YoloDataset, fetch_dataset_yaml, read_dataset
from fishray.progress import Progress, ignore_progress
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from fishray.settings import TrainSettings
from fishray.settings.loading import load_settings
from fishray.storage.files import reject_existing_model
from fishray.storage.location import Location, PathLike

_MAX_MEASURED_IMAGES = 500
_log = logging.getLogger("fishray")


def train_detector(
    data: PathLike,
    out: PathLike,
    model: PathLike | None = None,
    *,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> dict[str, Any]:
    """Train a detector, and write `model.safetensors` and `scores.json`. A rerun resumes after the last full epoch.

    Args:
        data: The YAML file of a YOLO data set, local or on S3.
        out: The output directory.
        model: `"starter"`, a model file or an architecture name. Optional if `train.architecture` is set.
        config: A YAML settings file.
        overrides: Settings by dotted key, such as `{"train.epochs": 10}`.
        progress: Called with (activity, unit, done, total).

    Returns:
        `model` (the file's path), `precision`, `recall`, `map50`, `map50_95`, `epoch` and `share_pretrained`.

    Raises:
        UsageError: `out` holds a model, or an unfinished training with other settings; or `model` is incompatible.
        FishrayError: The data set or the model cannot be read, or another process is writing to `out`.
    """
    settings, directory = load_settings(config, overrides).train, Location.from_path(out)
    name = str(model) if model else None
    file, work_directory = directory / "model.safetensors", directory / "_work"
    reject_existing_model(file)
    output = Results(directory.url)

    def report_epoch(epochs_done: int) -> None:
        output.confirm_lease()
        progress("Training", "epochs", epochs_done, settings.epochs)

    with fetch_dataset_yaml(data) as yaml_path:
        dataset = read_dataset(yaml_path)
        _warn_of_small_labels(dataset, settings)
        initial = initialize_network(name, settings.architecture, dataset.class_names, settings.seed)
        provenance = {"data": Location.from_path(data).url, "classes": dataset.class_names, "model": name}
        provenance |= settings.model_dump(exclude={"threads"})
        with acquire_lease(output):
            reject_existing_model(file)  # another process may have finished since the first check
            _record_training_config(work_directory, provenance)
            report_epoch(0)
            trained, scores = train_model(initial.network, dataset, settings, work_directory / "weights", report_epoch)
            scores["share_pretrained"] = round(initial.pretrained_fraction, 3)
            output.confirm_lease()
            (directory / "scores.json").write(json.dumps(scores | {"recipe": provenance}, indent=2).encode())
            file.write(serialise_model(trained))
    work_directory.filesystem.rm(work_directory.url, recursive=True)
    return {"model": file.url, **scores}


def _warn_of_small_labels(dataset: YoloDataset, settings: TrainSettings) -> None:
    labelled = [image for image in dataset.train if len(image.boxes)]
    counts = []
    for image in labelled[:: 1 + len(labelled) // _MAX_MEASURED_IMAGES]:
        _, size = read_image(Location(image.path.as_posix()))
        counts.append(count_small_boxes(image.boxes[:, 2:] * size, size, settings.image_size, settings.tile_px))
    for warning in iter_small_box_warnings(counts, "labels", "train"):
        _log.warning("warning: %s", warning)


def _record_training_config(work_directory: Location, provenance: dict[str, Any]) -> None:
    """Write `provenance` to `recipe.json`. Raise `UsageError` if a checkpoint was trained with other values."""
    file = work_directory / "recipe.json"
    stored = json.loads(file.read()) if (work_directory / "weights" / LAST_CHECKPOINT).exists() else {}
    if changes := [f"{key} was {value}" for key, value in stored.items() if provenance.get(key) != value]:
        raise UsageError(
            f"{work_directory.parent} holds an unfinished training with other settings ({'; '.join(changes)}); "
            "choose another --out"
        )
    file.write(json.dumps(provenance, indent=2).encode())
