"""Detectors that decode their own boxes: ONNX exports, and transformers' DETR family."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fishray.detector.loading import ONNX_SUFFIX, ModelFile
from fishray.detector.postprocess import Boxes, Letterbox, decode_boxes, to_logit

_MIN_PROBABILITY = 1e-6


class ExternalDetector(Protocol):
    name: str  # backend and precision
    architecture: str
    class_names: list[str]
    image_size: int

    def __call__(self, image: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        """Return corners (boxes, 4) in the pixels of the RGB `image`, and probabilities (boxes, classes)."""


def load_external_detector(file: ModelFile, device: str = "cpu", threads: int = 1) -> ExternalDetector:
    if file.suffix == ONNX_SUFFIX:
        from fishray.detector.backends.onnx_detector import OnnxDetector

        return OnnxDetector(file.content, threads)
    from fishray.detector.backends.transformers_detector import TransformersDetector

    return TransformersDetector(file.content, device, threads)


class ExternalNetwork:
    """A `DetectorBackend` for a model without `strides`: it returns corners in place of edge distributions."""

    batch_size = 1

    def __init__(self, detector: ExternalDetector, min_score: float) -> None:
        self._detector, self._min_score, self.name = detector, min_score, detector.name

    def __call__(self, images: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        (image,) = images
        corners, probabilities = self._detector(image)
        logits = to_logit(probabilities.astype(np.float32).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        return corners.T[None].astype(np.float32), logits.T[None]

    def detect_boxes(self, images: NDArray[np.uint8], letterbox: Letterbox, nms_iou: float) -> list[Boxes]:
        outputs = [self(image[None]) for image in images]
        return [decode_boxes(edges, logits, (), letterbox, self._min_score, nms_iou) for (edges,), (logits,) in outputs]


def spread_scores(scores: NDArray, class_ids: NDArray, class_count: int) -> NDArray:
    """Return probabilities (boxes, classes) from one score and class per box."""
    return (class_ids[:, None] == np.arange(class_count)) * scores[:, None]
