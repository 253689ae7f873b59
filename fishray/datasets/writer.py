"""Writes a data set in YOLO layout, and computes its statistics."""

import csv
import hashlib
import io
import json
import posixpath
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fishray.datasets.samples import DatasetSample, FrameReference, extract_frames, group_samples, read_sample_image
from fishray.errors import UsageError
from fishray.formats.images import SPLITS, list_visible_files, strip_suffix
from fishray.formats.yolo import YoloRow, format_rows
from fishray.metrics.detection import SIZE_NAMES, classify_sizes
from fishray.storage.files import map_io
from fishray.storage.location import Location

DATA_YAML, METADATA_FILE, FRAMES_FILE, TRAINING_LIST_FILE = "data.yaml", "dataset.json", "frames.csv", "train.txt"
UNFINISHED_MARKER = "UNFINISHED"
MADE_BY = "fishray dataset"
_OUTPUT_NAMES = (DATA_YAML, "images", "labels", TRAINING_LIST_FILE, FRAMES_FILE, METADATA_FILE)  # in deletion order
_MAX_NAME_BYTES = 180


@dataclass(frozen=True)
class SplitStatistics:
    """A row of the fish paper's Table 3."""

    videos: int
    frames: int
    frames_with_animals: int
    frames_without_animals: int
    boxes: int
    small_and_medium_share: float | None  # None without boxes
    boxes_by_size: dict[str, int]
    boxes_by_class: dict[str, int]


@dataclass(frozen=True)
class SamplingStatistics:
    """The composition of the training list, as in the fish paper's Table 2."""

    entries: int
    positive_entries: int
    negative_entries: int
    positives_by_times_written: dict[int, int]


class DatasetWriter:
    def __init__(self, root: Location, samples: list[DatasetSample], class_names: list[str]) -> None:
        self._root, self._class_ids = root, {name: class_id for class_id, name in enumerate(class_names)}
        self._images, self.data_yaml = _assign_image_paths(samples), root / DATA_YAML

    def prepare_directory(self) -> None:
        """Mark the directory as unfinished and delete a previous data set's files. Other files are kept."""
        self._write_text(UNFINISHED_MARKER, f"{MADE_BY} is running here, or was interrupted. Run it again.\n")
        for location in filter(Location.exists, (self._root / name for name in _OUTPUT_NAMES)):
            _remove_tree(location)
        for split in {sample.split for sample in self._images} if self._root.is_local else ():
            for kind in ("images", "labels"):
                Path(self._root.url, kind, str(split)).mkdir(parents=True)

    def write_frames(self) -> Iterator[tuple[DatasetSample, bytes]]:
        """Write each decodable sample, and yield it with the SHA-256 of its image."""
        files = [(sample.image, sample) for sample in self._images if isinstance(sample.image, Location)]
        locations = {self._root, *(file.parent for file, _ in files)}
        yield from map_io(lambda pair: self._write_sample(pair[1], read_sample_image(*pair)), files, *locations)
        frames = {sample: sample.image for sample in self._images if isinstance(sample.image, FrameReference)}
        for video in group_samples(frames, lambda sample: frames[sample].reader).values():
            for sample, image in extract_frames({frames[sample]: sample for sample in video}):
                yield self._write_sample(sample, image)

    def remove_sample(self, sample: DatasetSample) -> None:
        for path in (self._images[sample], _get_label_path(self._images[sample])):
            (self._root / path).delete()

    def write_metadata(
        self, samples: list[DatasetSample], training_list: list[DatasetSample] | None, record: Mapping[str, Any]
    ) -> None:
        present = {sample.split for sample in samples}
        paths = {split: f"images/{split}" for split in SPLITS if split in present}
        description = {"train": paths["train"], "val": paths.get("val") or paths["test"]} | paths
        if training_list:
            self._write_text(TRAINING_LIST_FILE, "".join(f"./{self._images[sample]}\n" for sample in training_list))
            description["train"] = TRAINING_LIST_FILE
        self._write_text(FRAMES_FILE, self._format_frames_csv(samples))
        self._write_text(METADATA_FILE, json.dumps({"made_by": MADE_BY, **record}, indent=2) + "\n")
        names = {"names": list(self._class_ids)}
        self._write_text(DATA_YAML, yaml.safe_dump(description | names, sort_keys=False, allow_unicode=True))
        (self._root / UNFINISHED_MARKER).delete()

    def _write_sample(self, sample: DatasetSample, image: bytes) -> tuple[DatasetSample, bytes]:
        path = self._images[sample]
        _write_without_sync(self._root / path, image)
        _write_without_sync(self._root / _get_label_path(path), format_rows(self._build_label_rows(sample)).encode())
        return sample, hashlib.sha256(image).digest()

    def _build_label_rows(self, sample: DatasetSample) -> list[YoloRow]:
        boxes = ((self._class_ids[str(box.class_name)], *box.corners) for box in sample.boxes)
        return [(class_id, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1) for class_id, x1, y1, x2, y2 in boxes]

    def _write_text(self, name: str, text: str) -> None:
        (self._root / name).write(text.encode(errors="backslashreplace"))

    def _format_frames_csv(self, samples: list[DatasetSample]) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(["image", "split", "source", "video", "group", "boxes", "path", "frame"])
        for sample in samples:
            origin = sample.image[1:] if isinstance(sample.image, FrameReference) else (sample.image.url, "")
            row = [self._images[sample], sample.split, sample.source, sample.video, sample.group, len(sample.boxes)]
            writer.writerow([*row, *origin])
        return text.getvalue()


def check_destination(directory: Location, sources: list[Location], replace: bool) -> None:
    for source in sources:
        if source.contains(directory.url) or directory.contains(source.url):
            raise UsageError(f"{directory} overlaps the source {source}, which is read-only; choose another --out")
    if not directory.exists():
        return
    if directory.get_info()["type"] == "file":
        raise UsageError(f"{directory} is a file; --out must name a directory")
    names = {child.name for child, _ in directory.iter_children() if not child.name.startswith(".")}
    if not names or _has_signature(directory / UNFINISHED_MARKER):
        return
    if not _has_signature(directory / METADATA_FILE):
        raise UsageError(f"{directory} holds files that `fishray dataset` did not write; choose another --out")
    if not replace:
        raise UsageError(f"{directory} already holds a data set; add --replace, or choose another --out")


def compute_split_statistics(samples: list[DatasetSample], class_names: list[str]) -> dict[str, SplitStatistics]:
    by_split = group_samples(samples, lambda sample: sample.split)
    rows: dict[str, list[DatasetSample]] = {split: by_split[split] for split in SPLITS if split in by_split}
    return {name: _describe_split(members, class_names) for name, members in {**rows, "total": samples}.items()}


def compute_sampling_statistics(training_list: list[DatasetSample]) -> SamplingStatistics:
    times = Counter(sample for sample in training_list if sample.boxes)
    by_times = dict(sorted(Counter(times.values()).items()))
    return SamplingStatistics(len(training_list), times.total(), len(training_list) - times.total(), by_times)


def _write_without_sync(file: Location, content: bytes) -> None:
    """Write without the fsync of `Location.write`, which would dominate the run time."""
    if file.is_local:
        Path(file.url).write_bytes(content)
    else:
        file.write(content)


def _remove_tree(location: Location) -> None:
    if location.get_info()["type"] == "file":
        location.delete()
    elif location.is_local:
        shutil.rmtree(location.url)
    else:
        list(map_io(Location.delete, list_visible_files(location), location))


def _has_signature(file: Location) -> bool:
    return file.exists() and MADE_BY.encode() in file.read(0, 100)


def _get_label_path(image: str) -> str:
    return f"labels/{strip_suffix(image).removeprefix('images/')}.txt"


def _assign_image_paths(samples: list[DatasetSample]) -> dict[DatasetSample, str]:
    """Return relative paths whose stems are unique, also on a case-insensitive file system."""
    has_several_sources = len({sample.source for sample in samples}) > 1
    paths, uses = {}, dict[str, int]()
    for sample in samples:
        stem = _flatten_name(f"{sample.source}/{sample.name}" if has_several_sources else sample.name)
        suffix = ".jpg" if isinstance(sample.image, FrameReference) else posixpath.splitext(sample.image.name)[1]
        earlier = uses[stem.casefold()] = uses.get(stem.casefold(), -1) + 1
        paths[sample] = f"images/{sample.split}/{f'{earlier}+' if earlier else ''}{stem}{suffix.lower()}"
    return paths


def _flatten_name(name: str) -> str:
    """Join the path `name` into a safe file stem, omitting directories that the stem already starts with."""
    *parents, stem = name.split("/")
    parts = [parent for parent in parents if not stem.startswith(f"{parent}_")]
    safe = re.sub(r"[^\w.-]+", "_", "_".join([*parts, stem]))
    return safe.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".") or "_"


def _describe_split(samples: list[DatasetSample], class_names: list[str]) -> SplitStatistics:
    boxes = [box for sample in samples for box in sample.boxes]
    areas = [(box.x2 - box.x1) * (box.y2 - box.y1) for box in boxes]
    sizes = dict(zip(SIZE_NAMES, np.bincount(classify_sizes(areas), minlength=len(SIZE_NAMES)).tolist(), strict=True))
    with_animals, classes = sum(bool(sample.boxes) for sample in samples), Counter(box.class_name for box in boxes)
    return SplitStatistics(
        videos=len({sample.video_key for sample in samples}),
        frames=len(samples),
        frames_with_animals=with_animals,
        frames_without_animals=len(samples) - with_animals,
        boxes=len(boxes),
        small_and_medium_share=(sizes["small"] + sizes["medium"]) / len(boxes) if boxes else None,
        boxes_by_size=sizes,
        boxes_by_class={name: classes[name] for name in class_names},
    )
