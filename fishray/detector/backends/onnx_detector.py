"""Runs ONNX exports of the YOLO and DETR families with OpenVINO. docs/models.md lists the layouts."""

import ast
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import openvino
from numpy.typing import NDArray

from fishray.detector.backends.external import spread_scores
from fishray.detector.backends.openvino_backend import build_compile_options
from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD, Letterbox, Size, to_scores
from fishray.errors import FishrayError
from fishray.formats.images import resize_image

_DEFAULT_IMAGE_SIZE, _DEFAULT_STRIDE = 640, 32
_MAX_QUERIES = 1000  # a longer output has one row per anchor
_SIZES_INPUT = "orig_target_sizes"
_NAMES_HINT = "add them as the metadata entry `names`"

_Outputs = dict[str, NDArray]  # without the batch axis
_Decoder = Callable[[_Outputs, Size, int], tuple[NDArray, NDArray]]  # takes the input size and the number of classes


class _Layout(NamedTuple):
    name: str
    decode: _Decoder  # returns corners in input pixels, and probabilities
    class_count: int | None  # None if the outputs have class IDs
    scaling: Literal["pad", "stretch"]
    is_standardized: bool = False  # with ImageNet's mean and deviation


class OnnxDetector:
    name = "openvino f32"

    def __init__(self, content: bytes, threads: int) -> None:
        core = openvino.Core()
        graph = core.read_model(content)
        metadata = graph.get_rt_info(["framework"]).astype(dict) if graph.has_rt_info(["framework"]) else {}
        self._metadata = {key: openvino.OVAny(value).astype(str) for key, value in metadata.items()}
        shape = graph.inputs[0].partial_shape
        if len(shape) != 4 or not shape[1].compatible(openvino.Dimension(3)):
            raise FishrayError(f"its input has the shape {shape}, but a detector's is [batch, 3, height, width]")
        if (task := self._metadata.get("task", "detect")) != "detect":
            raise FishrayError(f"a model for the task '{task}', but a detection model is needed")
        batch_size, _, height, width = (axis.get_length() if axis.is_static else None for axis in shape)
        self._batch_size, self._fixed_size = batch_size or 1, (width, height) if width and height else None
        self._stride = int(self._metadata.get("stride", _DEFAULT_STRIDE))
        exported_size = np.max(ast.literal_eval(self._metadata.get("imgsz", str(_DEFAULT_IMAGE_SIZE))))
        self.image_size = int(max(self._fixed_size or [exported_size]))
        self._network = core.compile_model(graph, "CPU", build_compile_options("f32", threads))
        self._square_size = self._fixed_size or (self.image_size, self.image_size)
        probe = self._run_graph(np.full((*self._square_size[::-1], 3), 0.5, np.float32))
        self._layout = _identify_layout(probe, self._metadata, self._square_size)
        self.architecture, self.class_names = f"{self._layout.name} (ONNX)", self._read_class_names()

    def __call__(self, image: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        letterbox = self._plan_letterbox((image.shape[1], image.shape[0]))
        pixels = letterbox.pad_images([resize_image(image, letterbox.scaled_size)])[0] / np.float32(255)
        if self._layout.is_standardized:
            pixels = ((pixels - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
        outputs = self._run_graph(pixels)
        corners, probabilities = self._layout.decode(outputs, letterbox.input_size, len(self.class_names))
        return letterbox.to_normalized(corners) * (letterbox.frame_size * 2), probabilities

    def _plan_letterbox(self, size: Size) -> Letterbox:
        if self._layout.scaling == "stretch":
            return Letterbox(size, self._square_size, self._square_size)
        if not self._fixed_size:
            return Letterbox.from_frame_size(size, max(size), self._stride)
        scale = min(np.divide(self._fixed_size, size))
        width, height = (max(1, round(side * scale)) for side in size)
        return Letterbox(size, (width, height), self._fixed_size)

    def _run_graph(self, pixels: NDArray[np.float32]) -> _Outputs:
        height, width, _ = pixels.shape
        extras = {_SIZES_INPUT: np.array([width, height]), "pixel_mask": np.ones((height, width), np.int64)}
        names = [port.any_name for port in self._network.inputs[1:]]
        if unknown := set(names) - extras.keys():
            raise FishrayError(f"it has the unknown input '{min(unknown)}'")
        inputs = [pixels.transpose(2, 0, 1), *(extras[name] for name in names)]
        outputs = self._network([np.repeat(values[None], self._batch_size, 0) for values in inputs])
        return {port.any_name: values[0] for port, values in outputs.items()}

    def _read_class_names(self) -> list[str]:
        count = self._layout.class_count
        if "names" not in self._metadata:
            if count is None:
                raise FishrayError(f"its outputs do not tell the number of classes; {_NAMES_HINT}")
            return [f"class {index}" for index in range(count)]
        stored = ast.literal_eval(self._metadata["names"])
        names = [str(name) for name in (dict(sorted(stored.items())).values() if isinstance(stored, dict) else stored)]
        if count not in (None, len(names)):
            raise FishrayError(f"its metadata names {len(names)} classes, but its output has {count}")
        return names


def _identify_layout(outputs: _Outputs, metadata: dict[str, str], input_size: Size) -> _Layout:
    """`outputs` are those for a plain grey image."""
    if {"dets", "labels"} == outputs.keys():
        return _Layout("RF-DETR", _decode_rf_detr, outputs["labels"].shape[-1], "stretch", True)
    if {"boxes", "labels", "scores"} == outputs.keys():
        return _Layout("RT-DETR", _decode_rt_detr, None, "stretch")
    if {"logits", "pred_boxes"} <= outputs.keys():
        class_count = outputs["logits"].shape[-1] - 1
        if class_count and (outputs["logits"].argmax(-1) == class_count).mean() > 0.9:  # the class "no object"
            return _Layout("DETR", _decode_detr, class_count, "stretch", True)
        raise FishrayError("its preprocessing is unknown; give --model the directory that transformers saved instead")
    rows = next(iter(outputs.values()))
    if rows.ndim == 2 and min(rows.shape) >= 5 and all(other.ndim > 3 for other in list(outputs.values())[1:]):
        is_selected = rows.shape[1] == 6 and len(rows) <= _MAX_QUERIES and not (rows[:, 5] % 1).any()
        if "rtdetr" in (metadata.get("head", "") + metadata.get("description", "")).replace("-", "").lower():
            return _Layout("RT-DETR", _decode_ultralytics_detr, None if is_selected else rows.shape[1] - 4, "stretch")
        if is_selected:
            return _Layout("end-to-end YOLO", _decode_selected, None, "pad")
        if len(rows) < rows.shape[1]:
            return _Layout("YOLO", _decode_yolo, len(rows) - 4, "pad")
        cell_counts = np.cumsum([np.prod(np.divide(input_size, stride)) for stride in (8, 16, 32, 64)])
        if len(rows) in 3 * cell_counts and rows.shape[1] > 5:
            return _Layout("YOLOv5", _decode_yolov5, rows.shape[1] - 5, "pad")
    shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in outputs.items())
    raise FishrayError(f"its outputs ({shapes}) are not those of a YOLO or DETR detector that fishray knows")


def _to_corners(centred: NDArray) -> NDArray:
    return np.hstack([centred[:, :2] - centred[:, 2:4] / 2, centred[:, :2] + centred[:, 2:4] / 2])


def _decode_yolo(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    rows = next(iter(outputs.values())).T
    return _to_corners(rows), rows[:, 4:]


def _decode_yolov5(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    rows = next(iter(outputs.values()))
    return _to_corners(rows), rows[:, 4:5] * rows[:, 5:]  # objectness × class probability


def _decode_selected(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    rows = next(iter(outputs.values()))
    return rows[:, :4], spread_scores(rows[:, 4], rows[:, 5], class_count)


def _decode_ultralytics_detr(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    rows = next(iter(outputs.values()))
    is_selected = rows.shape[1] == 6 and not (rows[:, 5] % 1).any()
    return _to_corners(rows) * (size * 2), _decode_selected(outputs, size, class_count)[1] if is_selected else rows[
        :, 4:
    ]


def _decode_rt_detr(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    return outputs["boxes"], spread_scores(outputs["scores"], outputs["labels"], class_count)


def _decode_rf_detr(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    return _to_corners(outputs["dets"]) * (size * 2), to_scores(outputs["labels"])


def _decode_detr(outputs: _Outputs, size: Size, class_count: int) -> tuple[NDArray, NDArray]:
    weights = np.exp(outputs["logits"] - outputs["logits"].max(1, keepdims=True))
    return _to_corners(outputs["pred_boxes"]) * (size * 2), weights[:, :-1] / weights.sum(1, keepdims=True)
