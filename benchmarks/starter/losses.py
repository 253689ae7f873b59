"""The recipe's losses: YOLO's own with weighted background, and distillation from the large model."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.loss import v8DetectionLoss

from benchmarks.starter.windows import WEIGHT_STRIDE
from fishray.detector.architectures import dinov2

_DISTILLED_LAYER = 13  # the neck's first P4


class DetectionLoss:
    def __init__(self, network: DetectionModel) -> None:
        network.args = SimpleNamespace(box=7.5, cls=1.0, dfl=1.5)  # twice ultralytics' `cls`: counts depend on scores
        self._criterion, self._strides = v8DetectionLoss(network), network.stride.int().tolist()

    def __call__(self, outputs: dict, batch: dict[str, Tensor]) -> Tensor:
        """The box, class and distribution losses."""
        levels = [functional.avg_pool2d(batch["weights"], stride // WEIGHT_STRIDE) for stride in self._strides]
        weights = torch.cat([level.flatten(2) for level in levels], 2).mT

        def compute_weighted_bce(logits: Tensor, targets: Tensor) -> Tensor:
            losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            return losses * torch.where(targets > 0, 1, weights)

        self._criterion.bce = compute_weighted_bce
        return self._criterion(outputs, batch)[0] / len(weights)


class DistillationLoss(nn.Module):
    """The student imitates the teacher's scores and edges, which have the same anchors, and DINOv2's last tokens."""

    def __init__(self, student: DetectionModel) -> None:
        super().__init__()
        layer, self._features = student.model[_DISTILLED_LAYER], Tensor()
        layer.register_forward_hook(lambda _, __, output: setattr(self, "_features", output))
        width = layer.cv2.conv.out_channels
        self.projection = nn.Sequential(nn.Conv2d(width, 256, 1), nn.GELU(), nn.Conv2d(256, dinov2.WIDTH, 1))

    def forward(self, outputs: dict, teacher_outputs: dict, tokens: Tensor) -> Tensor:
        """The score, edge and feature losses."""
        scores = teacher_outputs["scores"].sigmoid()
        total_score = scores.sum().clamp(min=1)
        score_loss = functional.binary_cross_entropy_with_logits(outputs["scores"], scores, reduction="sum")
        predicted, expected = (o["boxes"].unflatten(1, (4, -1)).log_softmax(2) for o in (outputs, teacher_outputs))
        divergence = functional.kl_div(predicted, expected, reduction="none", log_target=True).sum(2).mean(1, True)
        similarity = functional.cosine_similarity(self.projection(self._features), tokens[:, -dinov2.WIDTH :])
        return torch.stack(
            [2 * score_loss / total_score, 3 * (divergence * scores).sum() / total_score, 6 * (1 - similarity.mean())]
        )
