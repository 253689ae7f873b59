"""DINOv2-small (Oquab et al. 2024) as a detector's backbone: frozen weights with trainable low-rank updates.

The frozen weights are non-persistent buffers, so that a model file holds only what fishray trained.
"""

from collections.abc import Sequence
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD

WIDTH = 384
STRIDE = 16
_BLOCK_COUNT, _HEAD_COUNT, _PRETRAINED_GRID_SIZE = 12, 6, 37
_OUTPUT_BLOCKS = (2, 5, 8, 11)
_NORM_EPSILON = 1e-6
_RANK = 16
# These scales let the updates share the neck's learning rate. Earlier blocks are more generic, and change less.
_INITIAL_STD, _LAST_UPDATE_SCALE, _UPDATE_SCALE_DECAY = 0.3, 0.3, 0.9
_YOLO_SOURCE_LAYERS = {4: 6, 6: 7}  # YOLO11's backbone outputs P3 and P4, and the layers that replace them
LAYER_INDEX = 4


class LowRankLinear(nn.Module):
    """A frozen linear layer plus a low-rank update (LoRA, Hu et al. 2022), relative to each row's magnitude."""

    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, out_features: int, update_scale: float) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(out_features, in_features), persistent=False)
        self.register_buffer("bias", torch.zeros(out_features), persistent=False)
        self.down = nn.Parameter(_INITIAL_STD * torch.randn(_RANK, in_features))
        self.up = nn.Parameter(torch.zeros(out_features, _RANK))
        self.update_scale = update_scale

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, self._compute_weight(), self.bias)

    def merge_update(self) -> nn.Linear:
        merged = nn.Linear(self.weight.shape[1], self.weight.shape[0], device="meta")
        merged.weight, merged.bias = nn.Parameter(self._compute_weight().detach()), nn.Parameter(self.bias)
        return merged

    def _compute_weight(self) -> Tensor:
        row_scale = self.weight.norm(dim=1, keepdim=True) * (self.update_scale / self.weight.shape[1] ** 0.5)
        return self.weight + row_scale * (self.up @ self.down)


class TransformerBlock(nn.Module):
    """The affine part of each layer norm, and each layer scale, are folded into the adjacent linear layer."""

    def __init__(self, update_scale: float) -> None:
        super().__init__()
        self.qkv = LowRankLinear(WIDTH, 3 * WIDTH, update_scale)
        self.projection = LowRankLinear(WIDTH, WIDTH, update_scale)
        self.expansion = LowRankLinear(WIDTH, 4 * WIDTH, update_scale)
        self.reduction = LowRankLinear(4 * WIDTH, WIDTH, update_scale)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(_normalize_tokens(tokens)).unflatten(2, (3, _HEAD_COUNT, WIDTH // _HEAD_COUNT))
        attended = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in qkv.unbind(2)))
        tokens = tokens + self.projection(attended.transpose(1, 2).flatten(2))
        return tokens + self.reduction(functional.gelu(self.expansion(_normalize_tokens(tokens))))

    def load_pretrained(self, tensors: dict[str, Tensor], prefix: str) -> None:
        def get_layer(*names: str) -> list[Tensor]:
            return [torch.cat([tensors[f"{prefix}.{name}.{part}"] for name in names]) for part in ("weight", "bias")]

        qkv_names = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        for layer, names, norm in ((self.qkv, qkv_names, "norm1"), (self.expansion, ["mlp.fc1"], "norm2")):
            (weight, bias), (gain, shift) = get_layer(*names), get_layer(norm)
            layer.weight.copy_(weight * gain)
            layer.bias.copy_(bias + weight @ shift)
        for layer, name, number in ((self.projection, "attention.output.dense", 1), (self.reduction, "mlp.fc2", 2)):
            (weight, bias), gain = get_layer(name), tensors[f"{prefix}.layer_scale{number}.lambda1"]
            layer.weight.copy_(weight * gain[:, None])
            layer.bias.copy_(bias * gain)


class Dinov2Features(nn.Module):
    """Maps RGB images in [0, 1] to the patch tokens of four blocks, as (batch, 4 × WIDTH, height / 16, width / 16)."""

    patch_weight: Tensor
    patch_bias: Tensor
    class_token: Tensor
    positions: Tensor
    output_gain: Tensor
    output_shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        shapes = {
            "patch_weight": (WIDTH, 3, STRIDE, STRIDE),
            "class_token": (1, 1, WIDTH),
            "positions": (1, WIDTH, _PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE),
            **dict.fromkeys(("patch_bias", "output_gain", "output_shift"), (WIDTH,)),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape), persistent=False)
        scales = [_LAST_UPDATE_SCALE * _UPDATE_SCALE_DECAY**depth for depth in reversed(range(_BLOCK_COUNT))]
        self.blocks = nn.ModuleList(map(TransformerBlock, scales))

    def forward(self, images: Tensor) -> Tensor:
        patches = functional.conv2d(images, self.patch_weight, self.patch_bias, STRIDE)
        batch_size, _, rows, columns = patches.shape
        patches = patches + functional.interpolate(self.positions, (rows, columns), mode="bicubic")
        tokens = torch.cat([self.class_token.expand(batch_size, -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        outputs = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in _OUTPUT_BLOCKS:
                outputs.append(_normalize_tokens(tokens[:, 1:], self.output_gain, self.output_shift))
        return torch.cat(outputs, 2).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def load_pretrained(self, content: bytes) -> None:
        """Load `content`, the safetensors file of `facebook/dinov2-small`."""
        tensors = {name: tensor.float() for name, tensor in safetensors.torch.load(content).items()}
        weight, bias = (tensors[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
        mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        # Bilinear scaling by 14/16 never crosses a patch's border, so it folds exactly into a 16-pixel kernel.
        resampling = functional.interpolate(torch.eye(STRIDE)[None], weight.shape[-1], mode="linear")[0]
        self.patch_weight.copy_(resampling @ (weight / std) @ resampling.T)
        self.patch_bias.copy_(bias - (weight * mean / std).sum((1, 2, 3)))
        positions = tensors["embeddings.position_embeddings"]
        self.class_token.copy_(tensors["embeddings.cls_token"] + positions[:, :1])
        self.positions.copy_(positions[:, 1:].transpose(1, 2).reshape(self.positions.shape))
        self.output_gain.copy_(tensors["layernorm.weight"])
        self.output_shift.copy_(tensors["layernorm.bias"])
        for index, block in enumerate(self.blocks):
            cast(TransformerBlock, block).load_pretrained(tensors, f"encoder.layer.{index}")

    def merge_updates(self) -> None:
        """For inference: replace each low-rank layer by the plain linear layer that equals it."""
        for block in self.blocks:
            for name, layer in block.named_children():
                if isinstance(layer, LowRankLinear):
                    setattr(block, name, layer.merge_update())


def find_backbone(network: nn.Module) -> Dinov2Features | None:
    return next((module for module in network.modules() if isinstance(module, Dinov2Features)), None)


def _normalize_tokens(tokens: Tensor, gain: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    return functional.layer_norm(tokens, (WIDTH,), gain, shift, _NORM_EPSILON)


def make_dinov2_config(yolo: dict[str, Any]) -> dict[str, Any]:
    """Return YOLO11n's config with DINOv2 as P4, and MobileNet's stem for the detail of P2 and P3."""
    depth, width, _ = yolo["scales"]["n"]
    token_channels = round(len(_OUTPUT_BLOCKS) * WIDTH / width)
    backbone = [
        [-1, 1, "nn.Identity", []],
        [-1, 1, "Conv", [128, 1, 4]],  # this and the next two are placeholders for the stem
        [-1, 1, "Conv", [128, 1]],  # P2
        [-1, 1, "Conv", [256, 1, 2]],
        [0, 1, "Conv", [token_channels, 1, STRIDE]],  # placeholder for Dinov2Features
        [-1, 1, "nn.ConvTranspose2d", [192, 2, 2]],
        [[3, -1], 1, "Concat", [1]],  # P3
        [LAYER_INDEX, 1, "Conv", [768, 1]],  # P4
        [-1, 1, "Conv", [512, 3, 2]],
        [-1, 1, "SPPF", [512, 5]],
        [-1, 2, "C2PSA", [512]],  # P5
    ]
    head = [
        [
            [_YOLO_SOURCE_LAYERS.get(index, index) for index in source] if isinstance(source, list) else source,
            repeats,
            module,
            [512 if argument == 1024 else argument for argument in arguments],  # as in `fishdet-xr-mobile`
        ]
        for source, repeats, module, arguments in yolo["head"]
    ]
    return {**yolo, "backbone": backbone, "head": head, "scales": {"n": [depth, width, token_channels]}, "dinov2": True}


def arrange_stem(mobilenet: Sequence[nn.Module]) -> dict[int, nn.Module]:
    """Return MobileNet's first five layers by their index in the network. Layer 0 keeps the image for DINOv2."""
    return {1: nn.Sequential(*mobilenet[:2]), 2: mobilenet[2], 3: nn.Sequential(*mobilenet[3:5])}
