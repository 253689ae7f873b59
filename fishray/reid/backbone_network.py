"""A transformers or timm model as an embedder of crops. As a program, it converts one for OpenVINO:

python -m fishray.reid.backbone_network MODEL_FILE OUTPUT_DIRECTORY DISPLAY_NAME
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fishray.detector.export import export_graph, run_converter
from fishray.detector.loading import ModelFile
from fishray.errors import FishrayError
from fishray.reid.backbone import unpack_backbone
from fishray.reid.embedder import Pixels

_DEPTH_FRACTIONS = (0.75, 1)  # of the transformer blocks whose tokens are pooled
_SEED_STD, _PRIOR_STD = 0.15, 0.5  # of two Gaussians around the crop's centre, in half crop sizes
_MASK_THRESHOLD, _MASK_SLOPE = 0.15, 20


class BackboneNetwork(nn.Module):
    """Maps uint8 crops of shape (batch, size, size, RGB) to embeddings.

    A transformer's embedding is the mean and the standard deviation of the animal's patch tokens in two blocks.
    """

    def __init__(self, description: dict[str, Any], weights: bytes) -> None:
        super().__init__()
        self.image_size, config = description["image_size"], description["config"]
        self.is_timm = "architecture" in config and "model_type" not in config
        self.model: Any = (
            _load_timm(config, weights, self.image_size) if self.is_timm else _load_transformers(config, weights)
        )
        self.mean = nn.Buffer(255 * torch.tensor(description["mean"]))
        self.std = nn.Buffer(255 * torch.tensor(description["std"]))

    def forward(self, crops: Tensor) -> Tensor:
        images = ((crops.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        if self.is_timm:
            return self.model.forward_head(self.model.forward_features(images), pre_logits=True)
        states = self.model(pixel_values=images, output_hidden_states=True).hidden_states
        if states[-1].ndim == 4:  # A convolutional network's cells see too much of the crop to separate the animal.
            return states[-1].mean((2, 3))
        normalize = getattr(self.model, "layernorm", None) or _normalize_tokens
        blocks = [states[round(fraction * (len(states) - 1))] for fraction in _DEPTH_FRACTIONS]
        side = math.isqrt(states[-1].shape[1])  # The patch tokens follow any class and register tokens.
        # In a hierarchical transformer, an earlier block has another grid.
        patches = [normalize(each)[:, -side * side :] for each in blocks if each.shape == states[-1].shape]
        weights = _compute_foreground_weights(patches[-1], side)[..., None]
        means = [(weights * each).sum(1, keepdim=True) for each in patches]
        spreads = [
            (weights * (each - mean) ** 2).sum(1, keepdim=True).sqrt()
            for each, mean in zip(patches, means, strict=True)
        ]
        return torch.cat([*means, *spreads], 2)[:, 0]

    @torch.inference_mode()
    def embed_crops(self, crops: Pixels) -> NDArray[np.float32]:
        return self(torch.from_numpy(crops).to(self.mean.device)).cpu().numpy()


def load_backbone_network(file: ModelFile) -> BackboneNetwork:
    """Load `file` in eval mode, without executing code from it."""
    try:
        return BackboneNetwork(*unpack_backbone(file)).eval()
    except Exception as error:  # each library raises its own types
        raise FishrayError(
            f"{file.name}: not a transformers or timm image model that can be loaded: {error}"
        ) from error


def _normalize_tokens(tokens: Tensor) -> Tensor:
    return nn.functional.layer_norm(tokens, tokens.shape[-1:])


def _compute_foreground_weights(patches: Tensor, side: int) -> Tensor:
    """Weight the patches that resemble the crop's centre more than its corners, however tightly the box fits."""
    offsets = ((torch.arange(side, device=patches.device) + 0.5) * (2 / side) - 1) ** 2
    squared_radii = (offsets[:, None] + offsets).flatten()
    seed, prior = (torch.softmax(-squared_radii / (2 * std**2), 0) for std in (_SEED_STD, _PRIOR_STD))
    corners = (squared_radii > 1).float()
    vectors = nn.functional.normalize(patches, dim=2)
    direction = (vectors * (seed - corners / corners.sum().clamp(min=1))[:, None]).sum(1, keepdim=True)
    weights = prior * torch.sigmoid(_MASK_SLOPE * ((vectors * direction).sum(2) - _MASK_THRESHOLD))
    return weights / weights.sum(1, keepdim=True)


def _load_timm(config: dict[str, Any], weights: bytes, image_size: int) -> nn.Module:
    import timm

    options = {"num_classes": config.get("num_classes", 0), **config.get("model_args", {})}
    model: Any = timm.create_model(config["architecture"], pretrained=False, **options)
    model.load_state_dict(safetensors.torch.load(weights))
    if hasattr(model, "set_input_size"):  # A transformer resamples its position embeddings.
        model.set_input_size(img_size=(image_size, image_size))
    return model


def _load_transformers(config: dict[str, Any], weights: bytes) -> nn.Module:
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        Path(directory, "config.json").write_text(json.dumps(config))
        Path(directory, "model.safetensors").write_bytes(weights)
        model = AutoModel.from_pretrained(directory, dtype=torch.float32, trust_remote_code=False)
    return getattr(model, "vision_model", model)  # CLIP and SigLIP also have a text model


def convert_model_file(path: Path, directory: Path, display_name: str) -> None:
    network = load_backbone_network(ModelFile(display_name, path.suffix, path.read_bytes()))
    export_graph(network, torch.zeros(1, network.image_size, network.image_size, 3, dtype=torch.uint8), directory)


if __name__ == "__main__":
    run_converter(convert_model_file)
