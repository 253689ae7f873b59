"""Run ultralytics' training loop with fishray's network, data sets and checkpoint storage."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel, torch_safe_load
from ultralytics.utils import SETTINGS

from fishray.detector.serialization import DetectorModel
from fishray.detector.training.datasets import ImageDataset, WindowDataset
from fishray.detector.training.muon import Muon
from fishray.detector.training.resampling import resample_positives
from fishray.detector.training.tiles import write_tiles
from fishray.formats.yolo import YoloDataset
from fishray.settings import TrainSettings
from fishray.storage.location import Location

LAST_CHECKPOINT, BEST_CHECKPOINT = "last.pt", "best.pt"

_ARGUMENT_NAMES = {
    "image_size": "imgsz",
    "epochs": "epochs",
    "batch_size": "batch",
    "seed": "seed",
    "frozen_layers": "freeze",
    "cosine_decay": "cos_lr",
    "mosaic": "mosaic",
    "flip_across": "fliplr",
    "flip_down": "flipud",
    "hue": "hsv_h",
    "brightness": "hsv_v",
}
_LOGGERS = ("sync", "clearml", "comet", "dvc", "hub", "mlflow", "neptune", "raytune", "tensorboard", "wandb")
_METRICS = {"precision": "precision", "recall": "recall", "map50": "mAP50", "map50_95": "mAP50-95"}


def train_model(
    network: DetectionModel,
    dataset: YoloDataset,
    settings: TrainSettings,
    checkpoints: Location,
    on_epoch: Callable[[int], None],
) -> tuple[DetectorModel, dict[str, float]]:
    """Train, resuming from `checkpoints`. Return the model that `settings.keep` selects and its validation scores."""
    SETTINGS.update({name: False for name in _LOGGERS if name in SETTINGS})
    names = [BEST_CHECKPOINT, LAST_CHECKPOINT] if settings.keep == "best" else [LAST_CHECKPOINT]

    def finish_epoch(trainer: _Trainer) -> None:
        if trainer.epoch + 1 < settings.epochs:  # ultralytics cannot resume after the final epoch
            for name in names:
                (checkpoints / name).write((trainer.wdir / name).read_bytes())
        on_epoch(trainer.epoch + 1)

    # ultralytics overwrites its checkpoints non-atomically and only on a local disk, so `checkpoints` holds copies.
    with tempfile.TemporaryDirectory() as temporary:
        for name in names if (checkpoints / LAST_CHECKPOINT).exists() else []:
            Location.from_path(Path(temporary, "weights", name)).write((checkpoints / name).read())
        if settings.tile_px:
            dataset = write_tiles(dataset, settings.tile_px, settings.image_size, Path(temporary, "tiles"))
        trainer = _Trainer(network, dataset, settings, Path(temporary))
        torch.set_num_threads(settings.threads or os.cpu_count() or 1)
        trainer.add_callback("on_model_save", finish_epoch)
        trainer.train()
        checkpoint, _ = torch_safe_load(str(trainer.wdir / names[0]), safe_only=True)
    scores = {name: float(checkpoint["train_metrics"][f"metrics/{key}(B)"]) for name, key in _METRICS.items()}
    return DetectorModel(checkpoint["ema"], settings.image_size), scores | {"epoch": checkpoint["epoch"] + 1}


def _build_arguments(settings: TrainSettings, directory: Path) -> dict[str, Any]:
    checkpoint = directory / "weights" / LAST_CHECKPOINT
    arguments = {
        "model": "fishray.yaml",  # placeholder: `get_model` supplies the network
        "save_dir": str(directory),
        "exist_ok": True,
        "resume": checkpoint.exists() and str(checkpoint),
        **{argument: getattr(settings, setting) for setting, argument in _ARGUMENT_NAMES.items()},
        "workers": 4,
        "val": settings.keep == "best",
        "patience": 0,
        "plots": False,
        # `amp=True` would download a model for its self-check.
        "amp": "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else False,
    }
    if settings.optimizer == "adamw":
        # ultralytics' default warm-up learning rate for biases suits only SGD.
        arguments |= {"optimizer": "AdamW", "lr0": settings.learning_rate, "warmup_bias_lr": 0.0}
    if settings.window_px:
        arguments["close_mosaic"] = 0
    if settings.optimizer == "muon":
        arguments |= {"nbs": settings.batch_size, "momentum": 0.9, "warmup_epochs": 1}
    return arguments


class _Trainer(DetectionTrainer):
    def __init__(self, network: DetectionModel, dataset: YoloDataset, settings: TrainSettings, directory: Path) -> None:
        self._initial_network, self._dataset, self._settings = network, dataset, settings
        super().__init__(overrides=_build_arguments(settings, directory))
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def get_dataset(self) -> dict[str, Any]:
        names = self._dataset.class_names
        return {"train": "train", "val": "val", "names": dict(enumerate(names)), "nc": len(names), "channels": 3}

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> DetectionModel:
        if weights is not None:
            self._initial_network.load_state_dict(weights.state_dict())
        return self._initial_network.train().to(memory_format=torch.channels_last)

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> ImageDataset:
        options = {"imgsz": self.args.imgsz, "batch_size": batch, "hyp": self.args, "data": self.data}
        if mode == "val":
            return ImageDataset(self._dataset.val, augment=False, rect=True, **options)
        images = resample_positives(self._dataset.train, self._settings.positive_ratio, self._settings.seed)
        if self._settings.window_px:
            return WindowDataset(images, self._settings.window_px, self._settings.min_epoch_steps, **options)
        return ImageDataset(images, **options)

    def preprocess_batch(self, batch: dict) -> dict:
        batch["img"] = batch["img"].contiguous(memory_format=torch.channels_last)
        return super().preprocess_batch(batch)

    def build_optimizer(self, model: torch.nn.Module, **options: Any) -> torch.optim.Optimizer:
        if self._settings.optimizer == "muon":
            return Muon(model, self._settings.learning_rate, options["momentum"])
        return super().build_optimizer(model, **options)

    def final_eval(self) -> None:
        """Do nothing: the base method would validate the last epoch again, and download a font."""
