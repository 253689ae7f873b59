"""ultralytics with fishray's weights: its speed from video to tracks, and its float32 boxes."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

from fishray.detector.postprocess import Letterbox
from fishray.diagnostics.model_info import open_model
from fishray.metrics.detection_errors import FrameBoxes

WARM_UP_FRAMES = 15
_THRESHOLDS = {"conf": 0.05, "iou": 0.7}  # fishray's defaults for a `.pt` checkpoint


@dataclass(frozen=True)
class Peer:
    checkpoint: Path
    image_size: int

    @classmethod
    def from_model(cls, model_name: str, image_size: int | None, directory: Path) -> "Peer":
        """`model_name` is `starter`, a model file, or an architecture, which gets random weights."""
        model, checkpoint = open_model(model_name), directory / "model.pt"
        torch.save({"model": model.network, "train_args": {"task": "detect"}}, checkpoint)
        return cls(checkpoint, image_size or model.image_size)

    def _load_model(self, path: Path | str):
        from ultralytics import YOLO

        return YOLO(path, task="detect")

    def measure_track_rate(self, videos: Sequence[Path], frames: int, openvino: bool = False, **options) -> float:
        """Analysed frames per second once it is under way, with all cores for PyTorch and OpenCV."""
        weights, size = self.checkpoint, self.image_size
        if openvino:
            size = Letterbox.from_frame_size((1920, 1080), size, 32).input_size[
                ::-1
            ]  # or it pads each frame to a square
            weights = self.checkpoint.with_name("model_openvino_model")
            if not weights.exists():
                self._load_model(self.checkpoint).export(format="openvino", imgsz=size)
        listing = self.checkpoint.with_name("videos.txt")
        listing.write_text("\n".join(map(str, videos)))
        options = {"tracker": "botsort.yaml", "imgsz": size, "stream": True, "verbose": False} | options
        tracked = self._load_model(weights).track(listing, **options)
        next(tracked)
        torch.set_num_threads(os.cpu_count())  # it has just picked one core fewer than there are
        cv2.setNumThreads(os.cpu_count())  # and switched these off
        times_s = [time.perf_counter() for _ in itertools.islice(tracked, WARM_UP_FRAMES + frames)]
        return (len(times_s) - WARM_UP_FRAMES) / (times_s[-1] - times_s[WARM_UP_FRAMES - 1])

    def predict_boxes(self, video: Path, frames: Sequence[int], **options) -> list[FrameBoxes]:
        """In float32, and in the network's pixels."""
        model, capture, predictions = self._load_model(self.checkpoint), cv2.VideoCapture(str(video)), []
        for frame in range(max(frames) + 1):
            if capture.grab() and frame in frames:
                image = capture.retrieve()[1]
                (result,) = model.predict(image, imgsz=self.image_size, verbose=False, **_THRESHOLDS, **options)
                rows = result.boxes.data.cpu().numpy()
                predictions.append(
                    (rows[:, :4] * self.image_size / max(image.shape), rows[:, 5].astype(np.int64), rows[:, 4])
                )
        return predictions
