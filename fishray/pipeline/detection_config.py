"""The inputs that determine a video's detections, and their digest, which is stored as `videos.detect_key`."""

from dataclasses import dataclass
from typing import Any, Self

from fishray.detector.loading import PreparedModel
from fishray.reid.embedder import PreparedEmbedder
from fishray.settings import DetectSettings
from fishray.storage.files import compute_digest

# All backends and precisions give equal results, and `reid_sha256` replaces the path in `reid_model`.
_UNKEYED_FIELDS = {"backend", "precision", "reid_model"}
_CHANGE_MESSAGES = {"model_sha256": "the model's weights differ", "reid_sha256": "detect.reid_model differs"}


@dataclass(frozen=True)
class DetectionConfig:
    """A results directory holds the detections of one configuration. Every field of `DetectSettings` is part of it."""

    detect: DetectSettings
    image_size: int  # `detect.image_size`, or the model's training size
    nms_iou: float  # `detect.nms_iou`, or the model's
    model_sha256: str
    reid_sha256: str | None

    @classmethod
    def from_settings(
        cls, model: PreparedModel, detect: DetectSettings, reid_model: PreparedEmbedder | None = None
    ) -> Self:
        reid_sha256 = reid_model.sha256 if reid_model else None
        image_size, nms_iou = detect.image_size or model.image_size, detect.nms_iou or model.nms_iou
        return cls(detect, image_size, nms_iou, model.file.sha256, reid_sha256)

    @property
    def settings(self) -> dict[str, Any]:
        """The stored form. It omits None values, so a new option that defaults to None changes no existing key."""
        return {name: value for name, value in self._values.items() if value is not None or name == "fps"}

    @property
    def key(self) -> str:
        return compute_digest(self.settings)

    def describe_changes(self, stored: dict[str, Any]) -> list[str]:
        changed = (name for name, value in self._values.items() if stored.get(name) != value)
        return [_CHANGE_MESSAGES.get(name, f"detect.{name} was {stored.get(name)}") for name in changed]

    @property
    def _values(self) -> dict[str, Any]:
        """The thresholds of a disabled feature are None."""
        values = {"model_sha256": self.model_sha256} | self.detect.model_dump(exclude=_UNKEYED_FIELDS)
        return values | {
            "image_size": self.image_size,
            "nms_iou": self.nms_iou,
            "scan_trigger": self.detect.scan_trigger if self.detect.scan_fps else None,
            "reid_sha256": self.reid_sha256,
            "reid_min_score": self.detect.reid_min_score if self.reid_sha256 else None,
        }
