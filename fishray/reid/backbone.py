"""Fetch and load the pretrained network that embeds track crops for the species classifier. Does not import torch."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fishray.detector.loading import GRAPH_FILE, GRAPH_WEIGHTS_FILE, MAX_MODEL_BYTES, ModelFile, convert_cached
from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD
from fishray.detector.pretrained import DINOV2_DIRECTORY_VARIABLE, DINOV2_REPOSITORY, fetch_hub_file
from fishray.errors import FishrayError
from fishray.reid.embedder import GPU_BATCH_SIZE, Embedder, EmbedFunction, Pixels, load_openvino_network
from fishray.storage.files import compute_digest

COLOUR_BACKBONE = "colour"  # a colour histogram, which needs no weights
_CONFIG_FILE, _PREPROCESSOR_FILE, _WEIGHTS_FILE = "config.json", "preprocessor_config.json", "model.safetensors"
_REQUIRED_FILES = (_CONFIG_FILE, _WEIGHTS_FILE)
_EMBEDDING_VERSION = "backbone1"  # increment when the same weights give other embeddings
_COLOUR_IMAGE_SIZE, _COLOUR_LEVELS = 32, 6
_CPU_S_PER_PIXEL = 3e-6  # roughly that of DINOv2-small


@dataclass(frozen=True)
class PreparedBackbone:
    """A converted backbone as picklable data, so that it can be sent to nodes without a shared file system."""

    key: str  # a digest of everything that determines the embeddings
    image_size: int
    file: ModelFile | None = None  # None for `COLOUR_BACKBONE`
    graph: bytes = b""
    graph_weights: bytes = b""

    @property
    def cpu_s_per_crop(self) -> float:
        return _CPU_S_PER_PIXEL * self.image_size**2 if self.file else 0


def fetch_backbone(name: str, image_size: int) -> PreparedBackbone:
    """Read `name`, a directory or a Hugging Face repository of a transformers or timm model. Do not convert it."""
    if name == COLOUR_BACKBONE:
        return PreparedBackbone(compute_digest(_EMBEDDING_VERSION, name), _COLOUR_IMAGE_SIZE)
    paths = _find_files(name)
    try:
        config = json.loads(paths[_CONFIG_FILE].read_bytes())
        preprocessor = json.loads(paths[_PREPROCESSOR_FILE].read_bytes()) if _PREPROCESSOR_FILE in paths else {}
        if paths[_WEIGHTS_FILE].stat().st_size > MAX_MODEL_BYTES:
            raise ValueError("it is larger than the limit for a model, 2 GiB")
        weights, timm_config = paths[_WEIGHTS_FILE].read_bytes(), config.get("pretrained_cfg", {})
        mean = list(preprocessor.get("image_mean") or timm_config.get("mean") or IMAGENET_MEAN)
        std = list(preprocessor.get("image_std") or timm_config.get("std") or IMAGENET_STD)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise FishrayError(f"{name}: the backbone cannot be read: {error}") from error
    description = json.dumps({"config": config, "mean": mean, "std": std, "image_size": image_size}, sort_keys=True)
    entries = {"description": description.encode(), "weights": weights}
    content = safetensors.numpy.save({key: np.frombuffer(value, np.uint8) for key, value in entries.items()})
    key = compute_digest(_EMBEDDING_VERSION, hashlib.sha256(weights).hexdigest(), mean, std, image_size)
    return PreparedBackbone(key, image_size, ModelFile(name, ".safetensors", content))


def unpack_backbone(file: ModelFile) -> tuple[dict[str, Any], bytes]:
    """Return the description and the weights that `fetch_backbone` packed."""
    entries = safetensors.numpy.load(file.content)
    return json.loads(entries["description"].tobytes()), entries["weights"].tobytes()


def convert_backbone(backbone: PreparedBackbone) -> PreparedBackbone:
    """Add the OpenVINO graph. The first call for a backbone converts it, which takes some seconds."""
    if not backbone.file:
        return backbone
    directory = convert_cached(backbone.file, "fishray.reid.backbone_network", _EMBEDDING_VERSION)
    graph, weights = ((directory / name).read_bytes() for name in (GRAPH_FILE, GRAPH_WEIGHTS_FILE))
    return PreparedBackbone(backbone.key, backbone.image_size, backbone.file, graph, weights)


def load_backbone(backbone: PreparedBackbone, on_gpu: bool, threads: int) -> Embedder:
    """Load `backbone` in float32: on CUDA if `on_gpu` and torch can use a GPU, otherwise with OpenVINO."""
    size = backbone.image_size, backbone.image_size
    if not backbone.file:
        return Embedder(_compute_colour_histograms, size, 1)
    if on_gpu and (network := _load_cuda_network(backbone.file)):
        return Embedder(network, size, GPU_BATCH_SIZE, upscaling=cv2.INTER_CUBIC)
    network = load_openvino_network(backbone.graph, backbone.graph_weights, threads)
    return Embedder(network, size, 1, upscaling=cv2.INTER_CUBIC)


def _load_cuda_network(file: ModelFile) -> EmbedFunction | None:
    import torch

    from fishray.reid.backbone_network import load_backbone_network

    return load_backbone_network(file).cuda().embed_crops if torch.cuda.is_available() else None


def _compute_colour_histograms(crops: Pixels) -> NDArray[np.float32]:
    """Return the square root of a smoothed RGB histogram of each crop's centre."""
    offsets = np.linspace(-1, 1, crops.shape[1]) ** 2
    weights = np.exp(-4 * (offsets[:, None] + offsets))
    # Each value is shared between its two nearest levels, so that the histogram changes continuously.
    levels = (1 - np.abs(crops[..., None] * ((_COLOUR_LEVELS - 1) / 255) - np.arange(_COLOUR_LEVELS))).clip(0)
    red, green, blue = np.moveaxis(levels, 3, 0)
    histograms = np.einsum("yx,nyxr,nyxg,nyxb->nrgb", weights / weights.sum(), red, green, blue)
    return np.sqrt(histograms.reshape(len(crops), -1)).astype(np.float32)


def _find_files(name: str) -> dict[str, Path]:
    """Return the paths by file name. The preprocessor's file is optional."""
    source = (name == DINOV2_REPOSITORY and os.environ.get(DINOV2_DIRECTORY_VARIABLE)) or name
    if Path(source).is_dir():
        paths = {each: Path(source, each) for each in (*_REQUIRED_FILES, _PREPROCESSOR_FILE)}
        for missing in (each for each in _REQUIRED_FILES if not paths[each].is_file()):
            raise FishrayError(f"{source}: a backbone's directory needs {missing}")
        return {each: path for each, path in paths.items() if path.is_file()}
    paths = {each: fetch_hub_file(name, each) for each in _REQUIRED_FILES}
    # DINOv2's file only repeats the defaults, and timm keeps its statistics in the config.
    if name != DINOV2_REPOSITORY and b'"pretrained_cfg"' not in paths[_CONFIG_FILE].read_bytes():
        paths[_PREPROCESSOR_FILE] = fetch_hub_file(name, _PREPROCESSOR_FILE)
    return paths
