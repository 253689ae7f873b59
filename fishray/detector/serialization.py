"""Read and write detector models: fishray's safetensors files and ultralytics' `.pt` checkpoints."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from ultralytics.nn.modules import Detect, RTDETRDecoder, v10Detect
from ultralytics.nn.tasks import DetectionModel, torch_safe_load
from ultralytics.utils.torch_utils import get_flops

from fishray.detector.architectures import dinov2, layers, mobilenet
from fishray.detector.architectures.builder import build_network
from fishray.detector.loading import DEFAULT_NMS_IOU, EXPORT_HINT
from fishray.detector.pretrained import BACKBONE_FILE, read_dinov2_weights
from fishray.errors import FishrayError, UsageError

FORMAT_VERSION = 1
_DEFAULT_IMAGE_SIZE = 640
_MAX_CAUSE_LENGTH = 160

# A `.pt` checkpoint names each layer class by its import path. Allow the current path, and that of earlier releases.
_LAYERS_BY_LEGACY_MODULE: dict[str, list[type]] = {
    "fishdet": [layers.SimAM, layers.StripPair, layers.OkmXr, layers.CspOkmXr],
    "omni_kernel": [layers.OmniKernel, layers.DualDomainChannelAttention, layers.FrequencySpatialAttention],
    "mobilenet": [mobilenet.InvertedBottleneck],
}
for _module, _classes in _LAYERS_BY_LEGACY_MODULE.items():
    for _class in _classes:
        torch.serialization.add_safe_globals([_class, (_class, f"fishray.detector.{_module}.{_class.__name__}")])
torch.serialization.add_safe_globals([dinov2.LowRankLinear, dinov2.TransformerBlock, dinov2.Dinov2Features])


@dataclass(frozen=True)
class DetectorModel:
    network: DetectionModel
    image_size: int = _DEFAULT_IMAGE_SIZE  # long side of the training images, in pixels
    nms_iou: float = DEFAULT_NMS_IOU

    @property
    def class_names(self) -> list[str]:
        return [str(name) for _, name in sorted(self.network.names.items())]

    def get_description(self) -> dict[str, object]:
        tensors = list[torch.Tensor](self.network.parameters())
        if backbone := dinov2.find_backbone(self.network):
            tensors += backbone.buffers()
        return {
            "architecture": Path(self.network.yaml.get("yaml_file", "unnamed")).stem,
            "classes": self.class_names,
            "image_size": self.image_size,
            "parameters": sum(tensor.numel() for tensor in tensors),
            "gflops": round(get_flops(self.network, _DEFAULT_IMAGE_SIZE), 2),  # at 640 × 640, as papers report it
        }


def serialise_model(model: DetectorModel) -> bytes:
    """Return `model` as a safetensors file, in half precision like ultralytics' checkpoints."""
    tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in model.network.state_dict().items()
    }
    description = {
        "format_version": FORMAT_VERSION,
        "config": model.network.yaml,
        "classes": model.class_names,
        "image_size": model.image_size,
        "nms_iou": model.nms_iou,
    }
    return safetensors.torch.save(tensors, {"fishray": json.dumps(description)})


def load_model(path: Path, display_name: str) -> DetectorModel:
    """Load `path` in float32 and eval mode, without executing code from it. Errors start with `display_name`."""
    if path.suffix not in (".pt", ".safetensors"):
        raise UsageError(f"{display_name}: fishray can run this kind of model, but cannot train it")
    try:
        model = _load_checkpoint(path) if path.suffix == ".pt" else _load_safetensors(path)
    except FishrayError as error:
        raise FishrayError(f"{display_name}: {error}") from error
    except Exception as error:  # a corrupt file can raise any exception type
        cause = textwrap.shorten(str(error), _MAX_CAUSE_LENGTH) + (f". {EXPORT_HINT}" if path.suffix == ".pt" else "")
        raise FishrayError(f"{display_name}: not a model that can be loaded safely: {cause}") from error
    model.network.float().eval()
    return model


def _load_safetensors(path: Path) -> DetectorModel:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if "fishray" not in metadata:
        raise FishrayError("this safetensors file was not written by `fishray train`")
    description = json.loads(metadata["fishray"])
    if description["format_version"] > FORMAT_VERSION:
        raise FishrayError("written by a later fishray; upgrade to use it")
    network = build_network(description["config"], description["classes"])
    tensors = safetensors.torch.load_file(path)
    _match_class_branch(network, tensors)
    network.load_state_dict(tensors)
    if backbone := dinov2.find_backbone(network):
        backbone_path = path.with_name(BACKBONE_FILE)  # written by `ModelFile`, so that workers download nothing
        backbone.load_pretrained(backbone_path.read_bytes() if backbone_path.exists() else read_dinov2_weights())
    return DetectorModel(network, description["image_size"], description.get("nms_iou", DEFAULT_NMS_IOU))


def _match_class_branch(network: DetectionModel, tensors: dict[str, torch.Tensor]) -> None:
    """Resize the class branch to fit `tensors`: a fine-tuned model keeps the branch width of its source model."""
    width = tensors[f"model.{len(network.model) - 1}.cv3.0.2.weight"].shape[1]
    if width != network.model[-1].cv3[0][-1].in_channels:
        network.load(build_network(network.yaml, list(map(str, range(width)))), verbose=False)


def _load_checkpoint(path: Path) -> DetectorModel:
    # ultralytics tries to download a missing file from GitHub, so `resolve(strict=True)` must raise first.
    checkpoint, _ = torch_safe_load(str(path.resolve(strict=True)), safe_only=True)
    network = checkpoint.get("ema") or checkpoint["model"]
    if isinstance(network.model[-1], RTDETRDecoder):
        raise FishrayError(f"an RT-DETR checkpoint. {EXPORT_HINT}")
    if type(network.model[-1]) not in (Detect, v10Detect):
        raise FishrayError(f"a {type(network.model[-1]).__name__} model, but a YOLO detection model is needed")
    image_size = checkpoint.get("train_args", {}).get("imgsz", _DEFAULT_IMAGE_SIZE)
    return DetectorModel(network, int(torch.as_tensor(image_size).max()))
