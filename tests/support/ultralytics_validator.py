import importlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


def run_validator(data: Path, checkpoint: Path, on_images: Callable[[int], None] | None = None, **options: Any) -> Any:
    """Return ultralytics' metrics. It writes a cache beside the labels, so `data` should be a copy."""
    import torch
    from matplotlib import get_data_path
    from ultralytics import YOLO
    from ultralytics.utils import USER_CONFIG_DIR

    importlib.import_module("fishray.detector.serialization")  # allows fishray's layers in a checkpoint
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):  # prevents their download
        shutil.copy(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), USER_CONFIG_DIR / font)
    model = YOLO(checkpoint)
    # By default ultralytics leaves one core idle.
    model.add_callback("on_val_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))
    if on_images:
        model.add_callback("on_val_batch_end", lambda validator: on_images(validator.seen))
    return model.val(data=data, device="cpu", plots=False, verbose=False, project=data.parent / "runs", **options).box
