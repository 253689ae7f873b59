"""The settings sections `archive`, `detect`, `classify`, `cluster`, `reid` and `train`."""

import json
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _parse_string_list(value: object) -> object:
    if isinstance(value, str) and value.startswith(('["', "[]")):  # a JSON list, as `fishray config` prints it
        return json.loads(value)
    return [value] if isinstance(value, str) else value


class ArchiveSettings(Section):
    exclude: list[str] = Field(
        default=[], description="Glob patterns of paths to skip, relative to the archive, such as `*/deck/*`."
    )
    folder_fps: float | None = Field(
        default=None, gt=0, description="Frame rate of directories of numbered frames that have no `seqinfo.ini`."
    )
    skip_uncounted: bool = Field(
        default=True, description="Do not detect in the cameras and times that the deployments sheet does not count."
    )

    @field_validator("exclude", mode="before")
    @classmethod
    def _accept_one_pattern(cls, value: object) -> object:
        return _parse_string_list(value)


class DetectSettings(Section):
    fps: float | None = Field(default=None, gt=0, description="Frames analysed per second; unset analyses every frame.")
    scan_fps: float | None = Field(
        default=None, gt=0, description="Probe this many frames per second; analyse others only near a detection."
    )
    scan_trigger: float = Field(default=0.3, gt=0, lt=1, description="Score at which `scan_fps` analyses all frames.")
    image_size: int | None = Field(
        default=None,
        ge=32,
        le=8192,
        description="Long side of the network's input; unset is the model's training size.",
    )
    tile_px: int | None = Field(
        default=None,
        ge=64,
        description="For small animals: also detect in overlapping tiles of this side, in pixels.",
    )
    min_score: float = Field(default=0.05, ge=0.001, lt=1, description="Minimum score of a stored detection.")
    nms_iou: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="IoU threshold of non-maximum suppression; unset is 0.5 for the starters and 0.7 otherwise.",
    )
    camera_motion: bool = Field(default=True, description="Estimate camera motion, for the tracker.")
    reid_model: str | None = Field(
        default=None, description="A model from `fishray reid train`; if set, each box's embedding is stored."
    )
    reid_min_score: float = Field(default=0.1, ge=0, lt=1, description="Minimum score of a box that gets an embedding.")
    backend: Literal["auto", "openvino", "torch", "cuda"] = Field(
        default="auto", description="`auto` is `cuda` if the cluster has a GPU, else `openvino`. `torch` runs on CPUs."
    )
    precision: Literal["auto", "half", "float32"] = Field(
        default="auto",
        description="`half` is float16 on a GPU and bfloat16 on a CPU that has it. "
        "`auto` is the same, except that a DINOv2 backbone stays in float32 on a CPU. "
        "Both also resize large frames before converting their colours, which `float32` does not for 8-bit video.",
    )


class ClassifySettings(Section):
    """[Species](species.md) explains them. `fishray classify` applies a new `backbone` or `image_size`."""

    backbone: str = Field(
        default="facebook/dinov2-small",
        min_length=1,
        description="A transformers or timm model: a Hugging Face repository or a directory; or `colour`.",
    )
    image_size: int = Field(default=224, ge=32, le=1024, description="Side to which a crop is resized, in pixels.")
    crops_per_track: int = Field(default=3, ge=1, le=32, description="Crops that are embedded for each track.")
    min_probability: float = Field(
        default=0.5, gt=0, le=1, description="Below this probability a track gets its genus or family, or no name."
    )
    min_familiarity: float = Field(
        default=1, ge=0, le=10, description="How closely a track must resemble a class's examples; 0 turns this off."
    )
    generic_classes: list[str] | None = Field(
        default=None, description="The detector's classes that count as unnamed; unset is `fish`, or its only class."
    )

    @field_validator("generic_classes", mode="before")
    @classmethod
    def _accept_one_class(cls, value: object) -> object:
        return _parse_string_list(value)


class NodeGroup(Section):
    max_count: int = Field(ge=0, le=10_000, description="The most nodes of this size that the autoscaler may start.")
    cpus: int = Field(ge=1, description="CPUs of each node.")
    gpus: int = Field(default=0, ge=0, description="GPUs of each node.")


class ClusterSettings(Section):
    """These settings control how work is distributed. They do not change the results."""

    address: str | None = Field(
        default=None, description="Address of a Ray cluster; unset uses RAY_ADDRESS, or else starts a local Ray."
    )
    node_groups: list[NodeGroup] = Field(
        default=[], description="The nodes that an autoscaler may start, each size with `max_count`, `cpus` and `gpus`."
    )
    workers: int | None = Field(
        default=None, ge=1, description="Detection actors; unset is one per core, or up to four per GPU."
    )
    threads: int | None = Field(
        default=None, ge=1, description="Cores per detection actor; unset is 1, or divides the cores among the GPUs."
    )
    segment_s: float | None = Field(
        default=None,
        gt=0,
        description="Maximum segment duration; unset is 150 to 6,000 analysed frames, by model and device.",
    )
    deadline: str | None = Field(
        default=None,
        pattern=r"^(\d{1,4}(\.\d+)?[hms]|([01]?\d|2[0-3]):[0-5]\d)$",
        description="Stop detection after a duration such as `8h` or `90m`, or at a local time such as `06:00`.",
    )
    patience_s: float = Field(default=3600, gt=0, description="Abort if no actor completes a task in this time.")
    min_work_s: float = Field(
        default=20, ge=0, description="Scanning or tracking with a shorter estimate runs in the calling process."
    )

    @field_validator("node_groups", mode="before")
    @classmethod
    def _parse_node_groups(cls, value: object) -> object:
        return json.loads(value) if isinstance(value, str) else value


class CropSettings(Section):
    """`min_side_px` and `min_images` default to the dolphin paper's values (6.2.3); it specifies no others."""

    source: Literal["labels", "tracks"] = Field(
        default="labels", description="The table that provides identities. Those of `tracks` are model-labelled."
    )
    class_name: str | None = Field(default=None, description="Crop only boxes of this class.")
    padding: float = Field(default=0.05, ge=0, le=0.5, description="Fraction of the box size added on each side.")
    most_per_identity: int = Field(
        default=500, ge=2, le=10_000, description="Maximum crops per identity and video, evenly spaced."
    )
    min_side_px: int = Field(default=64, ge=1, description="Minimum length of a box's shorter side.")
    min_sharpness: float = Field(default=10, ge=0, description="Minimum variance of a crop's Laplacian.")
    duplicate_bits: int | None = Field(
        default=4,
        ge=0,
        le=32,
        description="Maximum hash distance between an identity's duplicates; the sharpest is kept. Unset keeps all.",
    )
    min_images: int = Field(default=10, ge=2, description="Minimum crops per identity, after filtering.")
    holdout_share: float = Field(default=0.3, gt=0, lt=1, description="Fraction of the identities that is held out.")
    seed: int = Field(default=0, ge=0, description="Random seed of the holdout split.")


class ReidTrainSettings(Section):
    """From `epochs` to `weight_decay`, the defaults are the dolphin paper's (6.2.3)."""

    model: str = Field(default="osnet", description="`osnet`, `resnet50-mid`, or a ReID model's file to fine-tune.")
    osnet_width: float = Field(default=1.0, ge=0.1, le=2, description="Multiplier of OSNet's channel counts.")
    pretrained: bool = Field(default=True, description="Start `resnet50-mid` from timm's ImageNet weights.")
    embedding_size: int | None = Field(
        default=128, ge=2, le=4096, description="Embedding dimensions; unset is 512 for OSNet and 3,072 for ResNet."
    )
    width_px: int = Field(default=128, ge=32, le=512, description="Width to which crops are resized.")
    height_px: int = Field(default=128, ge=32, le=512, description="Height to which crops are resized.")
    frozen_stages: int = Field(default=0, ge=0, le=4, description="Leading stages to freeze, including the stem.")
    tile_px: int | None = Field(default=None, ge=64, description="Train on the tiles of this `detect.tile_px`.")
    epochs: int = Field(default=100, ge=1, description="Each epoch samples as many crops as the training set has.")
    batch_size: int = Field(default=32, ge=4, description="Crops per step.")
    learning_rate: float = Field(default=3e-4, gt=0, le=1, description="AdamW's initial learning rate.")
    step_epochs: int = Field(default=20, ge=1, description="Epochs between tenfold reductions of the learning rate.")
    weight_decay: float = Field(default=4e-4, ge=0, le=1, description="AdamW's weight decay.")
    crops_per_identity: int = Field(default=4, ge=2, description="Crops of each identity in a batch.")
    triplet_margin: float = Field(default=0.3, ge=0, le=2, description="Triplet loss margin between unit vectors.")
    seed: int = Field(default=42, ge=0, description="Seeds the weights, the batches and the augmentation.")
    threads: int | None = Field(default=None, ge=1, description="CPU threads; unset uses every core.")

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if self.batch_size % self.crops_per_identity or self.batch_size == self.crops_per_identity:
            raise ValueError(f"batch_size must be two or more times crops_per_identity ({self.crops_per_identity})")
        return self


class ReidSettings(Section):
    crops: CropSettings = CropSettings()
    train: ReidTrainSettings = ReidTrainSettings()


class TrainSettings(Section):
    """The defaults are the fish paper's (4.1.3)."""

    architecture: str | None = Field(
        default=None, description="Architecture to train, with initial weights from `--model`; unset is the model's."
    )
    image_size: int = Field(default=768, ge=64, le=4096, multiple_of=32, description="Long side of a frame, in pixels.")
    tile_px: int | None = Field(default=None, ge=64, description="Train on the tiles of this `detect.tile_px`.")
    epochs: int = Field(default=100, ge=1, description="Passes over the training images.")
    min_epoch_steps: int = Field(default=1, ge=1, description="With `window_px`, the minimum steps per epoch.")
    batch_size: int = Field(default=8, ge=2, description="Images or windows per step.")
    seed: int = Field(default=28, ge=0, description="Seeds the weights, the order and the augmentation.")
    positive_ratio: float = Field(
        default=2.0,
        ge=0,
        le=100,
        description="Oversample images with animals up to this ratio to empty ones; 0 is off.",
    )
    window_px: int | None = Field(
        default=None, ge=64, multiple_of=32, description="Train on crops of this size, mostly of animals: much faster."
    )
    optimizer: Literal["auto", "adamw", "muon"] = Field(
        default="auto", description="`auto` lets ultralytics choose; `muon` is intended for short runs."
    )
    learning_rate: float = Field(default=0.01, gt=0, description="Peak learning rate; `auto` overrides it.")
    cosine_decay: bool = Field(default=False, description="Use cosine instead of linear learning rate decay.")
    mosaic: float = Field(default=1, ge=0, le=1, description="Probability of a four-image mosaic; not for windows.")
    flip_across: float = Field(default=0.5, ge=0, le=1, description="Probability of a horizontal flip.")
    flip_down: float = Field(default=0, ge=0, le=1, description="Probability of a vertical flip.")
    hue: float = Field(default=0.015, ge=0, le=1, description="Maximum hue shift, as a fraction of the hue circle.")
    brightness: float = Field(default=0.4, ge=0, le=1, description="Maximum relative change in brightness.")
    frozen_layers: int = Field(default=0, ge=0, le=11, description="Number of leading layers to freeze.")
    keep: Literal["last", "best"] = Field(
        default="last", description="`best` keeps the epoch of highest validation mAP50–95, which biases that score."
    )
    threads: int | None = Field(default=None, ge=1, description="CPU threads; unset uses every core.")
