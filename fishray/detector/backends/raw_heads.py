"""Inference wrappers for an ultralytics network. Inputs are (batch, RGB, height, width), with values in [0, 1]."""

from torch import Tensor, nn
from ultralytics.nn.modules import Focus
from ultralytics.nn.tasks import DetectionModel

from fishray.detector.architectures.dinov2 import find_backbone
from fishray.detector.backends.box_head import BoxBranch, ConvolutionWeights


class RawHeads(nn.Module):
    """Outputs the edge distributions and the class logits of every anchor."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.network = network.fuse(verbose=False)
        for focus in (layer for layer in self.network.modules() if isinstance(layer, Focus)):
            _merge_slicing(focus)
        if backbone := find_backbone(network):
            backbone.merge_updates()
        self.eval()
        self.network.model[-1].training = True  # on the head alone, this flag skips box decoding

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self._run_head(images)
        return outputs["boxes"], outputs["scores"]

    def _run_head(self, images: Tensor) -> dict:
        outputs = self.network(images)
        # If the model has two heads, `fuse` has emptied the one that ultralytics does not use for inference.
        return outputs["one2many"] or outputs["one2one"] if "one2one" in outputs else outputs


class HeadsWithoutBoxes(RawHeads):
    """Outputs each level's channels-last features, the input of its `BoxBranch`, instead of the edge distributions."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = self._run_head(images)
        return *(level.permute(0, 2, 3, 1) for level in outputs["feats"]), outputs["scores"]

    def extract_box_branches(self) -> list[BoxBranch]:
        """Return one branch per level, or an empty list if the activation is not SiLU."""
        head = self.network.model[-1]
        levels = head.cv2 or head.one2one_cv2
        if not all(isinstance(layer.act, nn.SiLU) for level in levels for layer in level[:2]):
            return []
        return [BoxBranch(*map(_extract_weights, (first.conv, second.conv, last))) for first, second, last in levels]


def _merge_slicing(focus: Focus) -> None:
    """Replace Focus (space-to-depth, then convolution) by one convolution with twice the kernel size and stride."""
    old = focus.conv.conv
    out, channels, height, width = old.weight.shape
    new = nn.Conv2d(channels // 4, out, (2 * height, 2 * width), 2 * old.stride[0], 2 * old.padding[0])
    blocks = old.weight.data.view(out, 2, 2, channels // 4, height, width)  # each 2 × 2 block: column, then row
    new.weight.data, new.bias = blocks.permute(0, 3, 4, 2, 5, 1).reshape(new.weight.shape), old.bias
    focus.conv.conv, focus.forward = new, focus.conv.forward


def _extract_weights(convolution: nn.Conv2d) -> ConvolutionWeights:
    assert convolution.bias is not None
    return convolution.weight.detach().permute(2, 3, 1, 0).flatten(0, 2).numpy(), convolution.bias.detach().numpy()
