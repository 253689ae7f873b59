"""`fishray reid train`: train a re-identification network."""

import json
from collections.abc import Mapping
from typing import Any

from fishray.progress import Progress, ignore_progress
from fishray.reid.crop_dataset import CropSet, open_crop_set
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from fishray.settings.loading import load_settings
from fishray.settings.models import ReidTrainSettings
from fishray.storage.files import reject_existing_model
from fishray.storage.location import Location, PathLike

_MODEL_FILE, _SCORES_FILE = "model.safetensors", "scores.json"


def train_reid_model(
    crops: PathLike,
    out: PathLike,
    *,
    model: PathLike | None = None,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> dict[str, Any]:
    """Train a ReID model, and write `model.safetensors` and `scores.json`. A rerun resumes after the last full epoch.

    Args:
        crops: A directory that `fishray.reid_crops` wrote, local or on S3.
        out: The output directory.
        model: `"osnet"`, `"resnet50-mid"` or a ReID model file to fine-tune. The default is `reid.train.model`.
        config: A YAML settings file.
        overrides: Settings by dotted key, such as `{"reid.train.epochs": 10}`.
        progress: Called with (activity, unit, done, total).

    Returns:
        `model` (the file's path) and the contents of `scores.json`, with `mAP` and `rank1` on the held-out identities.

    Raises:
        UsageError: `out` holds a model, or an unfinished training with other settings; or `model` is unknown.
        FishrayError: The crops, the model or the checkpoint cannot be read, or the loss diverged.
    """
    settings = load_settings(config, {**(overrides or {}), **({"reid.train.model": str(model)} if model else {})})
    directory = Location.from_path(out)
    reject_existing_model(directory / _MODEL_FILE)
    with open_crop_set(Location.from_path(crops)) as crop_set:
        scores = _run_training(crop_set, directory, settings.reid.train, progress)
    return {"model": (directory / _MODEL_FILE).url, **scores}


def _run_training(crops: CropSet, directory: Location, settings: ReidTrainSettings, progress: Progress) -> dict:
    from fishray.reid.networks import serialise_network  # imported after validation: torch loads slowly
    from fishray.reid.trainer import ReidTrainer

    trainer, checkpoint = ReidTrainer(crops, settings), directory / "_work" / "checkpoint.safetensors"
    with acquire_lease(Results(directory.url)):
        reject_existing_model(directory / _MODEL_FILE)  # another process may have finished since the first check
        scores = trainer.train_network(checkpoint, lambda done: progress("Training", "epochs", done, settings.epochs))
        scores = _describe_crop_set(crops) | scores
        (directory / _SCORES_FILE).write(json.dumps(scores, indent=2).encode())
        (directory / _MODEL_FILE).write(serialise_network(trainer.network))
        checkpoint.delete()
    return scores


def _describe_crop_set(crops: CropSet) -> dict[str, Any]:
    return {
        "model_labelled": crops.settings.source == "tracks",
        "training_identities": len(crops.training),
        "held_out_identities": len(crops.held_out),
    }
