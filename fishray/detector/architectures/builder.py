"""Build an ultralytics model config from an architecture name, and a network from a config."""

import re
from typing import Any

from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel, yaml_model_load
from ultralytics.utils.torch_utils import initialize_weights

from fishray.detector.architectures import dinov2, mobilenet
from fishray.detector.architectures.layers import CspOkmXr, OkmXr, OmniKernel

NetworkConfig = dict[str, Any]

ARCHITECTURE_PATTERN = re.compile(
    r"(?P<neck>fishdet-xr|sfp-afpn-init)-(?P<scale>[nsml]|mobile|dinov2)(-(?P<percent>25|50))?"
    r"|yolo11-?(?P<yolo_scale>[nsmlx])(?P<p2>-p2)?"
)
NECK_P3 = 16  # layer index in YOLO11; each variant inserts its layers after this one
_BACKBONE_P2 = 2
_P2_CHANNELS, _P3_CHANNELS = 128, 256  # before the scale's width multiplier is applied
_NECK_SCALES = {"mobile": "n", "dinov2": "n"}
_BLOCKS = {"fishdet-xr": {"share": 0.5, "strip_length": 11}, "sfp-afpn-init": {"share": 0.25, "omni_kernel": True}}


def build_architecture_config(name: str) -> NetworkConfig:
    """Return the config for `name`, which must match `ARCHITECTURE_PATTERN`."""
    match = ARCHITECTURE_PATTERN.fullmatch(name)
    assert match, name
    scale = match["scale"] or match["yolo_scale"]
    config = yaml_model_load(f"yolo11{_NECK_SCALES.get(scale, scale)}.yaml") | {"yaml_file": f"{name}.yaml"}
    if scale == "mobile":
        config = mobilenet.make_mobilenet_config(config)
    elif scale == "dinov2":
        config = dinov2.make_dinov2_config(config)
    if match["neck"]:
        block_overrides = {"share": int(match["percent"]) / 100} if match["percent"] else {}
        return _add_shallow_fusion(config, _BLOCKS[match["neck"]] | block_overrides)
    return _add_p2_head(config) if match["p2"] else config


def build_network(config: NetworkConfig, class_names: list[str]) -> DetectionModel:
    """Build an untrained network from an ultralytics `config`, which may use fishray's layers."""
    network = DetectionModel(config, nc=len(class_names), verbose=False)
    network.names = dict(enumerate(class_names))
    for index, layer in enumerate(mobilenet.build_backbone() if config.get("mobilenet") else []):
        _replace_layer(network, index, layer)
    if config.get("dinov2"):
        layers = dinov2.arrange_stem(mobilenet.build_backbone()) | {dinov2.LAYER_INDEX: dinov2.Dinov2Features()}
        for index, layer in layers.items():
            _replace_layer(network, index, layer)
    if block := config.get("csp_okm_xr"):
        placeholder = network.model[block["layer"]].conv
        channels = round(placeholder.in_channels * block["share"])
        enhance = OmniKernel(channels) if block.get("omni_kernel") else OkmXr(channels, block["strip_length"])
        fusion = CspOkmXr(placeholder.in_channels, placeholder.out_channels, channels, enhance)
        _replace_layer(network, block["layer"], fusion)
    return network


def _add_shallow_fusion(yolo: NetworkConfig, block: NetworkConfig) -> NetworkConfig:
    fusion = [
        [_BACKBONE_P2, 1, "Focus", [_P3_CHANNELS, 3]],
        [[NECK_P3, -1], 1, "Concat", [1]],  # equation 1
        [-1, 1, "Conv", [_P3_CHANNELS, 1]],  # placeholder for CspOkmXr: ultralytics parses only its own modules
    ]
    return _insert_after_p3(yolo, fusion) | {"csp_okm_xr": {"layer": NECK_P3 + len(fusion), **block}}


def _add_p2_head(yolo: NetworkConfig) -> NetworkConfig:
    top_down = [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, _BACKBONE_P2], 1, "Concat", [1]],
        [-1, 2, "C3k2", [_P2_CHANNELS, False]],
    ]
    bottom_up = [
        [-1, 1, "Conv", [_P2_CHANNELS, 3, 2]],
        [[-1, NECK_P3], 1, "Concat", [1]],
        [-1, 2, "C3k2", [_P3_CHANNELS, False]],
    ]
    config = _insert_after_p3(yolo, top_down + bottom_up)
    config["head"][-1][0].insert(0, NECK_P3 + len(top_down))
    return config


def _insert_after_p3(yolo: NetworkConfig, new_layers: list[list]) -> NetworkConfig:
    """Insert `new_layers` after `NECK_P3`. Later layers read the last of them in place of P3."""

    def shift_inputs(inputs: int | list[int]) -> int | list[int]:
        if isinstance(inputs, list):
            return [layer + len(new_layers) if layer >= NECK_P3 else layer for layer in inputs]
        return inputs

    split_index = NECK_P3 + 1 - len(yolo["backbone"])
    shifted = [[shift_inputs(inputs), *layer] for inputs, *layer in yolo["head"][split_index:]]
    return {**yolo, "head": yolo["head"][:split_index] + new_layers + shifted}


def _replace_layer(network: DetectionModel, index: int, layer: nn.Module) -> None:
    parameter_count = sum(map(Tensor.numel, layer.parameters()))
    initialize_weights(layer)
    vars(layer).update(i=index, f=network.model[index].f, type=type(layer).__name__, np=parameter_count)
    network.model[index] = layer
