"""The samples, sources and options of a data set, and reading a sample's image."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from fishray.errors import FishrayError
from fishray.formats.annotations import Box
from fishray.formats.images import NORMALIZED_SIZE, Size, Split, read_image
from fishray.results.frame_reader import FrameReader, decode_selected_source
from fishray.settings.models import Section
from fishray.storage.location import Location
from fishray.video.container import InvalidVideoError
from fishray.video.encode import encode_image
from fishray.video.scaling import FrameScaler

CHANGES = {
    "boxes_clipped": "Boxes clipped to the image",
    "boxes_invalid": "Boxes dropped for having no area inside the image",
    "boxes_repeated": "Boxes dropped as exact repeats",
    "boxes_of_other_classes": "Boxes dropped for being of other classes",
    "boxes_ignored": "Boxes dropped for being marked as ignored",
    "frames_unlabelled": "Frames left out as unlabelled",
    "frames_taken_as_empty": "Frames without a label file, taken as empty (see --unlabelled)",
    "frames_not_analysed": "Frames left out because the detector skipped them, and so did the labels",
    "frames_with_ignored": "Frames left out for holding an ignored, difficult or crowd box (see --ignored)",
    "frames_with_points": "Frames left out for holding a point, or a label that stands for many animals",
    "frames_thinned": "Frames left out by --every",
    "frames_damaged": "Frames left out because they do not decode",
    "frames_leaked": "Training frames left out because another source holds out the same image",
}

DEFAULT_VAL_FRACTION = 0.3  # dolphin paper, 4.2

_JPEG_QUALITY = 95
_ASPECT_RATIO_TOLERANCE = 0.02


class FrameReference(NamedTuple):
    reader: FrameReader
    path: str
    number: int


@dataclass(frozen=True, eq=False)
class DatasetSample:
    source: str
    name: str  # path-like; identifies the frame within its source
    video: str
    position: int  # in frames, from the start of the video
    group: str  # a split by video or group never divides a group
    image: Location | FrameReference
    size: Size | None  # of the image on which the boxes were drawn
    boxes: list[Box]  # normalized after `clean_samples`
    split: Split | None = None

    @property
    def video_key(self) -> tuple[str, str]:
        return self.source, self.video


@dataclass(frozen=True)
class LabelSource:
    name: str
    location: Location
    kind: str
    samples: list[DatasetSample]
    class_names: list[str]  # as declared by the source, in its order


@dataclass
class BuildLog:
    changes: Counter[str] = field(default_factory=Counter)  # by the keys of CHANGES
    split_methods: list[str] = field(default_factory=list)  # a description of each split decision
    warnings: list[str] = field(default_factory=list)


class DatasetOptions(Section):
    """See `fishray.dataset` for the fields."""

    classes: dict[str, list[str]] = Field(default_factory=dict)
    split: Literal["auto", "video", "group", "time"] = "auto"
    group: str | None = None
    group_column: str | None = None
    val: list[str] = Field(default_factory=list)
    test: list[str] = Field(default_factory=list)
    val_share: float | None = Field(default=None, ge=0, lt=1)
    test_share: float = Field(default=0, ge=0, lt=1)
    every: int = Field(default=1, ge=1)
    positive_ratio: float = Field(default=0, ge=0, le=100)
    ignored: Literal["skip", "keep", "background"] = "skip"
    unlabelled: Literal["auto", "skip", "empty"] = "auto"
    seed: int = Field(default=0, ge=0)

    @property
    def has_groups(self) -> bool:
        return bool(self.group or self.group_column)

    @property
    def is_automatic(self) -> bool:
        return self.split == "auto" and not self.has_groups

    @field_validator("group")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.split == "group" and not self.has_groups:
            raise ValueError("--split group needs --group or --group-column to say what a group is")
        if self.group and self.group_column:
            raise ValueError("give --group or --group-column, not both")
        if (self.val and self.val_share) or (self.test and self.test_share):
            raise ValueError("a split is either named or given a fraction, not both")
        if (DEFAULT_VAL_FRACTION if self.val_share is None else self.val_share) + self.test_share >= 1:
            raise ValueError("--val-share and --test-share leave nothing to train on")
        if not all(name.strip() and members and all(members) for name, members in self.classes.items()):
            raise ValueError("a class is NAME or NAME=A,B, with no part empty")
        return self


def group_samples[Key: Hashable](
    samples: Iterable[DatasetSample], key: Callable[[DatasetSample], Key]
) -> dict[Key, list[DatasetSample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return dict(groups)


def read_sample_image(file: Location, sample: DatasetSample) -> bytes:
    """Read `file`, and check that its aspect ratio is that of `sample.size`: boxes remain valid only after resizing."""
    content, (width, height) = read_image(file)
    if sample.boxes and sample.size and sample.size != NORMALIZED_SIZE:
        drawn_width, drawn_height = sample.size
        if abs(width * drawn_height / (height * drawn_width) - 1) > _ASPECT_RATIO_TOLERANCE:
            raise FishrayError(
                f"{file}: is {width} × {height} as displayed, but its boxes were drawn on {drawn_width:g} × "
                f"{drawn_height:g}; it was rotated, stretched or cropped since, or has an EXIF rotation"
            )
    return content


def extract_frames(frames: dict[FrameReference, DatasetSample]) -> Iterator[tuple[DatasetSample, bytes]]:
    """Decode `frames`, which belong to one video, in one pass and yield them as JPEG. Undecodable ones are skipped."""
    (reader, path, _), by_number = next(iter(frames)), {frame.number: sample for frame, sample in frames.items()}
    index = reader.index
    scale, numbers = FrameScaler(index, (index.width, index.height)), np.array(sorted(by_number), np.int64)
    try:
        for number, frame in decode_selected_source(Location(path), index, numbers[numbers < len(index.timestamps)]):
            if frame is not None and number in by_number:
                yield by_number[number], encode_image(scale(frame), "jpeg", _JPEG_QUALITY)
    except (OSError, InvalidVideoError) as error:
        raise FishrayError(f"{path}: the video cannot be read: {error}") from error
