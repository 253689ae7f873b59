"""Load a ReID model and compute embeddings for a frame's boxes. torch and OpenVINO are imported lazily."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fishray.detector.loading import GRAPH_FILE, GRAPH_WEIGHTS_FILE, ModelFile, convert_cached, fetch_model
from fishray.errors import UsageError
from fishray.settings.models import Section

Pixels = NDArray[np.uint8]  # (height, width, RGB)

CONFIG_FILE = "design.json"  # beside the converted graph

Architecture = Literal["osnet", "resnet50-mid"]
ARCHITECTURES = get_args(Architecture)
_Size = Annotated[int, Field(gt=0, le=4096)]

_CONVERSION_VERSION = "reid2"  # increment when the output of `reid.export` changes
GPU_BATCH_SIZE = 16

EmbedFunction = Callable[[Pixels], NDArray[np.float32]]  # from (batch, height, width, RGB) to (batch, dimensions)


class ReidNetworkConfig(Section):
    architecture: Architecture
    osnet_width: float = Field(gt=0, le=4)
    embedding_size: _Size | None  # None selects the architecture's default
    input_size: tuple[_Size, _Size]  # width, height
    padding: float  # padding of the training crops


@dataclass(frozen=True)
class PreparedEmbedder:
    """A converted model as picklable data, so that it can be sent to nodes without a shared file system."""

    file: ModelFile
    config: ReidNetworkConfig
    graph: bytes
    graph_weights: bytes

    @property
    def sha256(self) -> str:
        return self.file.sha256


class Embedder:
    """Pads every batch to `batch_size`, so that a box's embedding does not depend on the other boxes."""

    def __init__(
        self,
        network: EmbedFunction,
        input_size: tuple[int, int],
        batch_size: int,
        padding: float = 0,
        upscaling: int = cv2.INTER_LINEAR,
    ) -> None:
        self._network, self._input_size, self._padding, self._upscaling = network, input_size, padding, upscaling
        self._batch_size, self._batch_shape = batch_size, (batch_size, *input_size[::-1], 3)
        self.dimensions = network(np.zeros(self._batch_shape, np.uint8)).shape[1]

    def __call__(self, pixels: Pixels, corners: NDArray[np.floating]) -> NDArray[np.float16]:
        """Return the embedding of each row (x1, y1, x2, y2) of `corners` in the upright RGB frame `pixels`."""
        return self.embed_crops([self.prepare_crop(extract_crop(pixels, box, self._padding)) for box in corners])

    def prepare_crop(self, crop: Pixels) -> Pixels:
        return resize_crop(crop, self._input_size, self._upscaling)

    def embed_crops(self, crops: list[Pixels]) -> NDArray[np.float16]:
        """`crops` are outputs of `prepare_crop`."""
        embeddings = np.empty((len(crops), self.dimensions), np.float16)
        for start in range(0, len(crops), self._batch_size):
            batch = crops[start : start + self._batch_size]
            embeddings[start : start + len(batch)] = self._network(np.resize(batch, self._batch_shape))[: len(batch)]
        return embeddings


def extract_crop(pixels: Pixels, corners: NDArray[np.floating], padding: float) -> Pixels:
    """Crop `corners`, extended by `padding` times the box size on each side. The result is at least 1 × 1 pixels."""
    frame_size = np.array(pixels.shape[1::-1])
    margin = padding * (corners[2:] - corners[:2])
    left, top = top_left = np.clip(np.round(corners[:2] - margin), 0, frame_size - 1).astype(int)
    right, bottom = np.clip(np.round(corners[2:] + margin), top_left + 1, frame_size).astype(int)
    return pixels[top:bottom, left:right]


def resize_crop(crop: Pixels, size: tuple[int, int], upscaling: int = cv2.INTER_LINEAR) -> Pixels:
    """Resize `crop` to `size` (width, height), ignoring its aspect ratio."""
    is_larger = crop.shape[1] > size[0] or crop.shape[0] > size[1]
    return np.asarray(cv2.resize(crop, size, interpolation=cv2.INTER_AREA if is_larger else upscaling), np.uint8)


def fetch_reid_model(name: str) -> ModelFile:
    """Read the model `name`: a path, `s3://bucket/key` or `hf://owner/repository/file`."""
    if not name.lower().endswith(".safetensors"):
        raise UsageError(f"{name}: a ReID model is the model.safetensors file that `fishray reid train` writes")
    return fetch_model(name)


def prepare_embedder(name: str) -> PreparedEmbedder:
    """Return the model `name` with its OpenVINO graph. The first call converts it, which takes some seconds."""
    return prepare_embedder_file(fetch_reid_model(name))


def prepare_embedder_file(file: ModelFile) -> PreparedEmbedder:
    directory = convert_cached(file, "fishray.reid.export", _CONVERSION_VERSION)
    config = ReidNetworkConfig.model_validate_json((directory / CONFIG_FILE).read_bytes())
    graph, weights = ((directory / file_name).read_bytes() for file_name in (GRAPH_FILE, GRAPH_WEIGHTS_FILE))
    return PreparedEmbedder(file, config, graph, weights)


def load_embedder(prepared: PreparedEmbedder, on_gpu: bool, threads: int) -> Embedder:
    """Load `prepared` in float32: on CUDA if `on_gpu` and torch can use a GPU, otherwise with OpenVINO."""
    size, padding = prepared.config.input_size, prepared.config.padding
    if on_gpu and (network := _load_cuda_network(prepared)):
        return Embedder(network, size, GPU_BATCH_SIZE, padding)
    return Embedder(load_openvino_network(prepared.graph, prepared.graph_weights, threads), size, 1, padding)


def _load_cuda_network(prepared: PreparedEmbedder) -> EmbedFunction | None:
    import torch

    from fishray.reid.networks import load_reid_network

    return load_reid_network(prepared.file).cuda().embed_crops if torch.cuda.is_available() else None


def load_openvino_network(graph: bytes, weights: bytes, threads: int) -> EmbedFunction:
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(core.read_model(graph, weights), "CPU", options)
    request = compiled.create_infer_request()
    return lambda crops: request.infer(crops)[0]
