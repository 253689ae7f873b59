"""The ReID networks, OSNet and ResNet50-mid, and their file format: safetensors with the config in the header."""

import json
import tempfile

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fishray.detector.loading import ModelFile
from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD
from fishray.errors import FishrayError
from fishray.reid.embedder import Pixels, ReidNetworkConfig

_CHANNELS = (64, 256, 384, 512)  # after the stem and after each stage, at width 1
_STREAMS = 4
_BOTTLENECK_RATIO = 4
_GATE_RATIO = 16

PRETRAINED_NAME = "resnet50.a1_in1k"
_BLOCK_CHANNELS, _FUSED_CHANNELS = 2048, 1024

FORMAT_VERSION = 1
_METADATA_KEY = "fishray-reid"


class OsNet(nn.Module):
    dimensions = 512  # default embedding size

    def __init__(self, width: float) -> None:
        super().__init__()
        stem, first, second, self.channels = (round(width * channels) for channels in _CHANNELS)
        self.stages = nn.Sequential(
            nn.Sequential(_make_convolution(3, stem, 7, stride=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
            _make_stage(stem, first).append(nn.AvgPool2d(2)),
            _make_stage(first, second).append(nn.AvgPool2d(2)),
            _make_stage(second, self.channels),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images).mean((2, 3))


class ResNet50Mid(nn.Module):
    channels = dimensions = _FUSED_CHANNELS + _BLOCK_CHANNELS

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        resnet = dict(_create_resnet50(pretrained).named_children())
        stem = nn.Sequential(*(resnet[name] for name in ("conv1", "bn1", "act1", "maxpool")))
        self.stages = nn.Sequential(stem, *(resnet[name] for name in ("layer1", "layer2", "layer3")))
        self.last_blocks = nn.ModuleList(resnet["layer4"].children())
        self.fusion = nn.Sequential(
            nn.Linear(2 * _BLOCK_CHANNELS, _FUSED_CHANNELS), nn.BatchNorm1d(_FUSED_CHANNELS), nn.ReLU()
        )

    def forward(self, images: Tensor) -> Tensor:
        features, pooled = self.stages(images), []
        for block in self.last_blocks:
            features = block(features)
            pooled.append(features.mean((2, 3)))
        return torch.cat([self.fusion(torch.cat(pooled[:-1], 1)), pooled[-1]], 1)


class ReidNetwork(nn.Module):
    """Ends in a batch norm that centres the embeddings, so that unrelated animals have a cosine similarity near 0."""

    def __init__(self, config: ReidNetworkConfig, pretrained: bool = False) -> None:
        super().__init__()
        self.design = config
        self.backbone = OsNet(config.osnet_width) if config.architecture == "osnet" else ResNet50Mid(pretrained)
        self.dimensions = config.embedding_size or self.backbone.dimensions
        is_projected = config.architecture == "osnet" or config.embedding_size
        self.projection = nn.Linear(self.backbone.channels, self.dimensions, False) if is_projected else nn.Identity()
        self.centring = nn.BatchNorm1d(self.dimensions)
        self.mean = nn.Buffer(255 * torch.tensor(IMAGENET_MEAN), persistent=False)
        self.deviation = nn.Buffer(255 * torch.tensor(IMAGENET_STD), persistent=False)

    def extract_features(self, crops: Tensor) -> Tensor:
        """Return unnormalized embeddings for uint8 `crops` of shape (batch, height, width, RGB)."""
        images = ((crops.float() - self.mean) / self.deviation).permute(0, 3, 1, 2)
        return self.centring(self.projection(self.backbone(images)))

    def forward(self, crops: Tensor) -> Tensor:
        return nn.functional.normalize(self.extract_features(crops))

    @torch.inference_mode()
    def embed_crops(self, crops: Pixels) -> NDArray[np.float32]:
        return self(torch.from_numpy(crops).to(self.mean.device)).cpu().numpy()


def serialise_network(network: ReidNetwork) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    description = {"format_version": FORMAT_VERSION, "design": network.design.model_dump()}
    return safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(description)})


def load_reid_network(file: ModelFile) -> ReidNetwork:
    """Load `file` in eval mode, without executing code from it."""
    try:
        network = ReidNetwork(_read_config(file))
        network.load_state_dict(safetensors.torch.load(file.content))
    except FishrayError:
        raise
    except Exception as error:  # a corrupt file can raise any exception type
        raise FishrayError(f"{file.name}: not a ReID model that can be loaded: {error}") from error
    return network.eval()


def _read_config(file: ModelFile) -> ReidNetworkConfig:
    with tempfile.TemporaryDirectory() as temp, safetensors.safe_open(file.write_to_directory(temp), "pt") as opened:
        metadata = opened.metadata() or {}
    if _METADATA_KEY not in metadata:
        raise FishrayError(f"{file.name}: this safetensors file was not written by `fishray reid train`")
    description = json.loads(metadata[_METADATA_KEY])
    if description["format_version"] > FORMAT_VERSION:
        raise FishrayError(f"{file.name}: written by a later fishray; upgrade to use it")
    return ReidNetworkConfig(**description["design"])


class _OmniScaleBlock(nn.Module):
    """Four streams with receptive fields of 3, 5, 7 and 9 cells, weighted by one shared channel gate."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        narrow = outputs // _BOTTLENECK_RATIO
        self.narrowing = nn.Sequential(_make_convolution(inputs, narrow), nn.ReLU())
        self.streams = nn.ModuleList(
            nn.Sequential(*(_make_separable_convolution(narrow) for _ in range(depth)))
            for depth in range(1, _STREAMS + 1)
        )
        self.gate = _make_channel_gate(narrow)
        self.widening = _make_convolution(narrow, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else _make_convolution(inputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        narrow = self.narrowing(features)
        scales = (stream(narrow) for stream in self.streams)
        return (self.widening(sum(scale * self.gate(scale) for scale in scales)) + self.shortcut(features)).relu()


def _make_stage(inputs: int, outputs: int) -> nn.Sequential:
    blocks = _OmniScaleBlock(inputs, outputs), _OmniScaleBlock(outputs, outputs)
    return nn.Sequential(*blocks, _make_convolution(outputs, outputs), nn.ReLU())


def _make_convolution(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def _make_separable_convolution(channels: int) -> nn.Sequential:
    """Return a 3 × 3 convolution factorized into a pointwise and a depthwise one."""
    pointwise = nn.Conv2d(channels, channels, 1, bias=False)
    return nn.Sequential(pointwise, _make_convolution(channels, channels, 3, groups=channels), nn.ReLU())


def _make_channel_gate(channels: int) -> nn.Sequential:
    hidden = max(channels // _GATE_RATIO, 1)
    squeeze, excite = nn.Conv2d(channels, hidden, 1), nn.Conv2d(hidden, channels, 1)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Sigmoid())


def _create_resnet50(pretrained: bool) -> nn.Module:
    import timm  # slow to import, and not needed for OSNet

    try:
        return timm.create_model(PRETRAINED_NAME, pretrained=pretrained)
    except Exception as error:  # the Hugging Face client raises many exception types
        raise FishrayError(
            f"timm/{PRETRAINED_NAME} is neither in Hugging Face's cache (HF_HOME) nor can it be downloaded; "
            f"reid.train.pretrained=false starts from random weights. The cause: {error}"
        ) from error
