"""Runs an object detector of the transformers library with PyTorch. No code from its repository is executed."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from fishray.detector.backends.external import spread_scores
from fishray.detector.loading import unpack_files

_UNUSED_LABEL = "N/A"  # fills the gaps in COCO's class numbers
_DEFAULT_IMAGE_SIZE = 640


class TransformersDetector:
    def __init__(self, content: bytes, device: str, threads: int) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with tempfile.TemporaryDirectory() as directory:
            for name, file_content in unpack_files(content).items():
                Path(directory, Path(name).name).write_bytes(file_content)
            options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
            self._processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
            self._network, report = transformers.AutoModelForObjectDetection.from_pretrained(
                directory, dtype=torch.float32, output_loading_info=True, **options
            )
            self._network.to(device).eval()
        if report["missing_keys"]:  # transformers would leave them random
            raise ValueError(f"its file has no weights for {min(report['missing_keys'])}")
        torch.set_num_threads(threads)
        self.name, self.architecture = f"torch {device} f32", self._network.config.model_type
        labels = [label for _, label in sorted(self._network.config.id2label.items())]
        self.class_names = [label for label in dict.fromkeys(labels) if label != _UNUSED_LABEL]
        self._class_ids = np.array([self.class_names.index(n) if n != _UNUSED_LABEL else -1 for n in labels] + [-1])
        size = {key: value for key, value in dict(self._processor.size).items() if value}
        self.image_size = max(size.values(), default=_DEFAULT_IMAGE_SIZE)
        # A model that takes any size gets the frame as `detect.image_size` has scaled it.
        self._resizes = "shortest_edge" not in size

    @torch.inference_mode()
    def __call__(self, image: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        options = {"do_resize": self._resizes, "input_data_format": "channels_last", "return_tensors": "pt"}
        outputs = self._network(**self._processor(image, **options).to(self._network.device))
        (boxes,) = self._processor.post_process_object_detection(outputs, threshold=-1, target_sizes=[image.shape[:2]])
        corners, scores, labels = (boxes[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        return corners, spread_scores(scores, self._class_ids[labels], len(self.class_names))
