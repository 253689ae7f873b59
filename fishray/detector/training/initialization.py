"""Build the network that training starts from, and load every compatible weight of a pretrained model into it."""

import copy
import tempfile
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import nn
from ultralytics.nn.tasks import DetectionModel

from fishray.detector.architectures import dinov2, mobilenet
from fishray.detector.architectures.builder import (
    ARCHITECTURE_PATTERN,
    NECK_P3,
    build_architecture_config,
    build_network,
)
from fishray.detector.loading import ModelFile, fetch_model
from fishray.detector.pretrained import read_dinov2_weights
from fishray.detector.serialization import load_model
from fishray.errors import FishrayError, UsageError

_LAYERS_AFTER_P3 = 7  # in YOLO11, including the head
_MIN_PRETRAINED_FRACTION = 0.4  # models of different scales have some equal shapes by chance


@dataclass(frozen=True)
class InitialNetwork:
    network: DetectionModel
    pretrained_fraction: float  # fraction of the parameters that were loaded


def initialize_network(
    model: str | None, architecture_name: str | None, class_names: list[str], seed: int
) -> InitialNetwork:
    """`model` is a model file or an architecture name. `architecture_name` overrides a file's architecture."""
    if model and ARCHITECTURE_PATTERN.fullmatch(model.lower()):
        model, architecture_name = None, model
    if not model and not architecture_name:
        raise UsageError("give --model, or a --config file that sets train.architecture")
    if architecture_name and not ARCHITECTURE_PATTERN.fullmatch(architecture_name.lower()):
        raise UsageError(f"train.architecture: unknown name '{architecture_name}'; try fishdet-xr-s or yolo11n")
    source = _read_weights(fetch_model(model)) if model else None
    if isinstance(source, dict) and "mobile" not in str(architecture_name).lower():
        raise UsageError(f"{model}: these are a backbone's weights, for train.architecture=fishdet-xr-mobile")
    torch.manual_seed(seed)
    config = build_architecture_config(architecture_name.lower()) if architecture_name else getattr(source, "yaml", {})
    network = build_network(config, class_names)
    if backbone := dinov2.find_backbone(network):
        backbone.load_pretrained(read_dinov2_weights())
    if source is None:
        return InitialNetwork(network, 0.0)
    fraction = _load_weights(network, source, str(model))
    if fraction < _MIN_PRETRAINED_FRACTION:
        raise UsageError(f"{model}: its weights fit only {fraction:.0%} of {architecture_name}; is it another scale?")
    return InitialNetwork(network, fraction)


def _read_weights(file: ModelFile) -> DetectionModel | dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as directory:
        path = file.write_to_directory(directory)
        try:
            return load_model(path, file.name).network
        except FishrayError:
            if f'"{mobilenet.TIMM_FIRST_WEIGHT}"'.encode() not in file.content:
                raise
            return safetensors.torch.load_file(path)


def _load_weights(network: DetectionModel, source: DetectionModel | dict[str, torch.Tensor], name: str) -> float:
    """Load `source` into `network`, and return the fraction of the parameters that changed."""
    initial_state = copy.deepcopy(network.state_dict())
    if isinstance(source, dict):
        try:
            mobilenet.load_timm_weights(network.model, source)
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"{name}: of timm's backbones, only mobilenetv4_conv_small fits") from error
    elif source.is_fused():
        raise UsageError(f"{name}: its layers were fused for inference; train from the checkpoint before that")
    else:
        network.load(_align_layers(source, network), verbose=False)  # copies tensors whose name and shape match
    loaded_count = sum(p.numel() for name, p in network.named_parameters() if not torch.equal(p, initial_state[name]))
    return loaded_count / sum(parameter.numel() for parameter in network.parameters())


def _align_layers(source: DetectionModel, network: DetectionModel) -> DetectionModel:
    """Reindex the layers of `source` to match `network`. YOLO11 variants differ only in the layers after `NECK_P3`."""
    added_count = len(network.model) - (NECK_P3 + 1) - _LAYERS_AFTER_P3
    if len(source.model) == len(network.model):
        return source
    layers = list(source.model)
    source.model = nn.Sequential(*layers[: NECK_P3 + 1], *[nn.Identity()] * added_count, *layers[-_LAYERS_AFTER_P3:])
    target_head, source_head = network.model[-1], source.model[-1]
    for name in ("cv2", "cv3"):  # match the pyramid levels from the coarsest
        target_levels, levels = list(copy.deepcopy(getattr(target_head, name))), list(getattr(source_head, name))
        setattr(source_head, name, nn.ModuleList((target_levels[: -len(levels)] + levels)[-len(target_levels) :]))
    return source
