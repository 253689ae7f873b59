"""MobileNetV4-Conv-S (Qin et al. 2024) as YOLO11's backbone, so that training can start from ImageNet weights.

Its stages have the same layer indices as YOLO11's, so the neck and head configs apply unchanged.
"""

from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv

from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD

_STEM = [(3, 32, 3, 2), (32, 32, 3, 2), (32, 32, 1, 1), (32, 96, 3, 2), (96, 64, 1, 1)]  # in, out, kernel, stride
TIMM_FIRST_WEIGHT = "conv_stem.weight"
_TIMM_STEM = ["blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1"]
_TIMM_EPSILON = 1e-5
_FILTER_NORM = 3.0  # five times the norm at initialization, which divides the effective learning rate by five


# Per block: first kernel size, middle kernel size, expansion ratio. A kernel size of 0 omits that convolution.
_P4 = [(5, 5, 3), *[(0, 3, 2)] * 4, (3, 0, 4)]
_P5 = [(3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), *[(0, 3, 4)] * 2]
_STAGES = [(64, 96, _P4), (96, 128, _P5)]


class InvertedBottleneck(nn.Module):
    """Universal inverted bottleneck. The attribute names match timm's state-dict keys."""

    def __init__(self, channels_in: int, channels_out: int, stride: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        first, middle, expansion = shape
        hidden = channels_in * expansion
        self.dw_start = Conv(channels_in, channels_in, first, g=channels_in, act=False) if first else nn.Identity()
        self.pw_exp = Conv(channels_in, hidden, act=nn.ReLU())
        self.dw_mid = Conv(hidden, hidden, middle, stride, g=hidden, act=nn.ReLU()) if middle else nn.Identity()
        self.pw_proj = Conv(hidden, channels_out, act=False)
        self.residual = stride == 1

    def forward(self, features: Tensor) -> Tensor:
        output = self.pw_proj(self.dw_mid(self.pw_exp(self.dw_start(features))))
        return features + output if self.residual else output


def make_mobilenet_config(yolo: dict[str, Any]) -> dict[str, Any]:
    """Replace the first layers of the YOLO11n config `yolo` by placeholders with MobileNet's channels and strides."""
    shapes = [(out, stride) for _, out, _, stride in _STEM] + [(out, s) for _, out, _ in _STAGES for s in (2, 1)]
    depth, width, _ = yolo["scales"]["n"]
    placeholders = [[-1, 1, "Conv", [round(out / width), 1, stride]] for out, stride in shapes]
    scales = {"n": [depth, width, round(shapes[-1][0] / width)]}  # the neck is no wider than the backbone
    backbone = placeholders + yolo["backbone"][len(placeholders) :]
    return {**yolo, "backbone": backbone, "scales": scales, "mobilenet": True}


def build_backbone() -> list[nn.Module]:
    layers: list[nn.Module] = [Conv(*shape, act=nn.ReLU()) for shape in _STEM]
    for channels_in, channels, (first, *rest) in _STAGES:
        layers.append(InvertedBottleneck(channels_in, channels, 2, first))
        layers.append(nn.Sequential(*(InvertedBottleneck(channels, channels, 1, shape) for shape in rest)))
    return layers


def load_timm_weights(layers: nn.Sequential, weights: dict[str, Tensor]) -> None:
    """Load the state dict of timm's `mobilenetv4_conv_small` into `layers`, adapted to inputs in [0, 1]."""
    names = [("conv_stem", "bn1"), *((f"{name}.conv", f"{name}.bn1") for name in _TIMM_STEM)]
    units: list[Conv] = list(layers[: len(_STEM)])
    for stage, first in enumerate(range(len(_STEM), len(_STEM) + 2 * len(_STAGES), 2), 2):
        for index, block in enumerate([layers[first], *layers[first + 1].children()]):
            parts = {f"blocks.{stage}.{index}.{name}": p for name, p in block.named_children() if isinstance(p, Conv)}
            names += [(f"{name}.conv", f"{name}.bn") for name in parts]
            units += parts.values()
    for unit, (convolution, norm) in zip(units, names, strict=True):
        unit.bn.load_state_dict({name: weights[f"{norm}.{name}"] for name in unit.bn.state_dict()})
        unit.conv.weight.data.copy_(weights[f"{convolution}.weight"])
        if unit is layers[0]:
            _fuse_input_normalisation(unit)
        _scale_filters(unit)


def _fuse_input_normalisation(unit: Conv) -> None:
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    unit.conv.weight.data /= std
    unit.bn.running_mean += (unit.conv.weight.data * mean).sum((1, 2, 3))


def _scale_filters(unit: Conv) -> None:
    """Scale the mean filter norm to `_FILTER_NORM`. The batch norm compensates, so the output does not change."""
    scale = _FILTER_NORM / unit.conv.weight.data.flatten(1).norm(dim=1).mean()
    unit.conv.weight.data *= scale
    unit.bn.running_mean *= scale
    unit.bn.running_var = ((unit.bn.running_var + _TIMM_EPSILON) * scale**2 - unit.bn.eps).clamp(min=0)
