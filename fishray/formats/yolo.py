"""YOLO data sets: read strictly for training, or as source images whose YAML file and box bounds are optional."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fishray.errors import FishrayError
from fishray.formats.annotations import Box
from fishray.formats.images import (
    IMAGE_SUFFIXES,
    NORMALIZED_SIZE,
    SPLITS,
    ImageRecord,
    LabelledImageSet,
    Split,
    filter_by_suffix,
    infer_directory_split,
    list_visible_files,
    resolve_path,
    strip_suffix,
)
from fishray.storage.files import map_io, read_text, read_yaml_mapping
from fishray.storage.location import Location

MAX_CLASSES = 100_000
CLASS_LIST = "classes.txt"  # written by labelImg
_MAX_ROUNDED_COORDINATE = 1.01  # exporters' rounding errors can put a box slightly outside the image
_SEPARATOR = re.compile(r"[\s,;]+")
_LABEL_TEXT = re.compile(r"\s*(\Z|\d[^\n]*?([ \t,;]+[-.\d]+){4})")

YoloRow = tuple[int, float, float, float, float]  # class, centre x, centre y, width, height

_OVERHANG_LIMITS = (-1, 2)  # coordinates outside these limits must be in pixels
_NAME_LISTS = (CLASS_LIST, ".names")  # the second is darknet's


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    class_ids: NDArray[np.int64]
    boxes: NDArray[np.float32]  # centre x, centre y, width, height, normalized by the image size


@dataclass(frozen=True)
class YoloDataset:
    class_names: list[str]
    train: list[LabelledImage]
    val: list[LabelledImage]
    test: list[LabelledImage] = field(default_factory=list)


def read_dataset(path: Path) -> YoloDataset:
    """Read a data set without writing to it. Its `download` key, which ultralytics would run, is ignored."""
    (class_names, train), (_, val), (_, test) = (_read_split(path, split) for split in SPLITS)
    if not any(len(image.boxes) for image in train):
        raise FishrayError(f"{path}: no training image has a box. Labels belong in 'labels', beside 'images'.")
    return YoloDataset(class_names, train, val, test)


def read_split(path: Path, split: str) -> tuple[list[str], list[LabelledImage]]:
    """Return the class names and the images of `split`. Raise FishrayError if it has no images."""
    class_names, images = _read_split(path, split)
    if not images:
        raise FishrayError(f"{path}: '{split}' is missing or names no images")
    return class_names, images


def find_dataset_yaml(directory: Location, files: list[Location]) -> Location | None:
    candidates = [file for file in filter_by_suffix((".yaml", ".yml"), files) if file.parent == directory]
    matches = [file for file in candidates if "names" in read_yaml_mapping(file.url)]
    if len(matches) > 1:
        raise FishrayError(f"{directory}: both {matches[0].name} and {matches[1].name} describe a data set; name one")
    return matches[0] if matches else None


def read_yolo_yaml(file: Location) -> LabelledImageSet:
    description = read_yaml_mapping(file.url)
    if "kpt_shape" in description:
        raise FishrayError(f"{file}: describes key points, not boxes")
    class_names, splits = parse_class_names(description, file), _assign_splits(description, file)
    directories = {Location(to_labels_path(image.url)).parent for image in splits} | {image.parent for image in splits}
    label_files = filter_by_suffix(".txt", (child for parent in directories for child, _ in parent.iter_children()))
    return LabelledImageSet(_read_image_records(file, splits, label_files, class_names), class_names)


def read_yolo_directory(directory: Location, files: list[Location]) -> LabelledImageSet | None:
    """Return None if no image has a label file. Without a class list, each class is named by its number."""
    images, label_files = filter_by_suffix(IMAGE_SUFFIXES, files), list_label_files(directory, files)
    reject_orphan_labels(label_files, images)
    name_lists = filter_by_suffix(_NAME_LISTS, [*files, *label_files])
    class_names = _read_class_lists(name_lists) if name_lists else []
    splits = {image: infer_directory_split(image.parent, directory) for image in images}
    records = _read_image_records(directory, splits, label_files, class_names)
    return LabelledImageSet(records, class_names) if any(record.boxes is not None for record in records) else None


@contextlib.contextmanager
def fetch_dataset_yaml(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a local path to a data set's YAML file. For a remote file, download its directory temporarily."""
    if (file := Location.from_path(path)).is_local:
        yield Path(path).expanduser()
        return
    read_yaml_mapping(file.url)  # fail on a wrong URL before downloading the directory
    with tempfile.TemporaryDirectory() as directory:

        def download_file(remote: Location) -> None:
            local = resolve_path(Location.from_path(directory), remote.url.removeprefix(f"{file.parent}/"))
            if Location.from_path(directory).contains(local.url):  # an object key may contain `..`
                local.write(remote.read())

        list(map_io(download_file, list_visible_files(file.parent), file))
        yield Path(directory, file.name)


def read_labels(image: Path, class_count: int) -> LabelledImage:
    """An image without a label file has no boxes."""
    path = get_label_path(image)
    rows = read_rows(str(path), class_count, (0, _MAX_ROUNDED_COORDINATE)) if path.exists() else []
    table = np.array(rows, np.float32).reshape(-1, 5)
    return LabelledImage(image, table[:, 0].astype(np.int64), table[:, 1:])


def get_label_path(image: Path) -> Path:
    path = Path(to_labels_path(image.as_posix()))
    return path.with_suffix(".TXT" if path.with_suffix(".TXT").exists() else ".txt")


def to_labels_path(path: str) -> str:
    before, separator, after = path.rpartition("/images/")
    return f"{before}/labels/{after}" if separator else path


def read_rows(path: str, class_count: int, limits: tuple[float, float]) -> list[YoloRow]:
    lines = enumerate(read_text(path).splitlines(), 1)
    return [_parse_row(line.strip(), class_count, limits, f"{path}, line {n}") for n, line in lines if line.strip()]


def format_rows(rows: list[YoloRow]) -> str:
    return "".join(map("%d %.6f %.6f %.6f %.6f\n".__mod__, rows))


def parse_class_names(description: dict[str, Any], file: Location) -> list[str]:
    names = _get_required_value(description, "names", (list, dict), file)
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        if by_number.keys() != set(map(str, range(len(names)))):
            raise FishrayError(f"{file}: the numbers in 'names' must run from 0 without a gap")
        names = [by_number[str(number)] for number in range(len(names))]
    if None in names:
        raise FishrayError(f"{file}: class {names.index(None)} has no name in 'names'")
    return list(map(str, names))


def list_split_images(description: dict[str, Any], split: str, file: Location) -> list[Location]:
    """The `test` split may have no images: Roboflow's exports declare it even when it does not exist."""
    if split == "test" and not description.get(split):
        return []
    entries = _get_required_value(description, split, (str, list), file)
    root = resolve_path(file.parent, str(description.get("path") or ""))
    images = []
    for entry in [entries] if isinstance(entries, str) else map(str, entries):
        entry_images = _list_entry_images(root, entry)
        if not entry_images and split != "test":
            raise FishrayError(f"{file}: no images in {entry}, looking from {root}")
        images += entry_images
    return images


def list_label_files(directory: Location, files: list[Location]) -> list[Location]:
    """Return the text files among `files` and in the `labels` directory that corresponds to `directory`."""
    labels_directory = Location(to_labels_path(f"{directory}/").rstrip("/"))
    label_files = list_visible_files(labels_directory) if labels_directory != directory else []
    return filter_by_suffix(".txt", files + label_files)


def reject_orphan_labels(label_files: list[Location], images: list[Location]) -> None:
    """Raise if a label file has no image. Notes and class lists are distinguished from label files by content."""
    stems = {strip_suffix(path) for image in images for path in (image.url, to_labels_path(image.url))}
    for file in (file for file in label_files if file.name.lower() != CLASS_LIST):
        if strip_suffix(file.url) not in stems and _LABEL_TEXT.match(file.read().decode("utf-8-sig", "replace")):
            raise FishrayError(f"{file}: its image is missing; looked for {', '.join(IMAGE_SUFFIXES)}")


def _read_split(path: Path, split: str) -> tuple[list[str], list[LabelledImage]]:
    file, description = Location.from_path(path.parent) / path.name, read_yaml_mapping(str(path))
    names = parse_class_names(description, file)
    return names, [read_labels(Path(image.url), len(names)) for image in list_split_images(description, split, file)]


def _get_required_value(description: dict[str, Any], key: str, expected_types: tuple[type, ...], file: Location) -> Any:
    if not description.get(key) or not isinstance(description[key], expected_types):
        raise FishrayError(f"{file}: '{key}' is missing. A data set needs 'names', 'train' and 'val'.")
    return description[key]


def _list_entry_images(root: Location, entry: str) -> list[Location]:
    # Roboflow writes ../train/images for a directory next to the YAML file.
    candidates = (resolve_path(root, path) for path in (entry, entry.removeprefix("../")))
    if (location := next(filter(Location.exists, candidates), None)) is None:
        return []
    if location.get_info()["type"] == "file":
        return _read_image_list(location)
    files = list_visible_files(location)
    images = filter_by_suffix(IMAGE_SUFFIXES, files)
    reject_orphan_labels(list_label_files(location, files), images)
    return images


def _read_image_list(list_file: Location) -> list[Location]:
    lines = enumerate(read_text(list_file.url).splitlines(), 1)
    images = {number: resolve_path(list_file.parent, line.strip()) for number, line in lines if line.strip()}
    existing = {file for parent in {image.parent for image in images.values()} for file, _ in parent.iter_children()}
    for number, image in images.items():
        if image not in existing and not image.exists():
            raise FishrayError(f"{list_file}, line {number}: the image {image} is missing")
    return list(images.values())


def _parse_row(line: str, class_count: int, limits: tuple[float, float], source_location: str) -> YoloRow:
    try:
        class_id, *values = map(float, _SEPARATOR.split(line))
        # Decimal commas also give more than four values.
        x, y, width, height = _compute_polygon_bounds(values) if len(values) > 5 and "," not in line else values
    except ValueError:
        raise FishrayError(f"{source_location}: expected 'class x y width height', found {line[:80]!r}") from None
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        raise FishrayError(f"{source_location}: class {class_id:g} is not an integer from 0 to {class_count - 1:,}")
    if not all(limits[0] <= value <= limits[1] for value in values):
        raise FishrayError(f"{source_location}: coordinates must be normalized, from 0 to 1; found {line[:80]!r}")
    return int(class_id), x, y, width, height


def _compute_polygon_bounds(values: list[float]) -> list[float]:
    points = np.reshape(values, (-1, 2))
    low, high = points.min(0), points.max(0)
    return [*((low + high) / 2).tolist(), *(high - low).tolist()]


def _read_class_lists(files: list[Location]) -> list[str]:
    first, *other_lists = ([line.strip() for line in read_text(file.url).rstrip().splitlines()] for file in files)
    for file, names in zip(files[1:], other_lists, strict=True):
        if names != first:
            raise FishrayError(f"{file} and {files[0]} list different classes; give their directories as two sources")
    return first


def _assign_splits(description: dict[str, Any], file: Location) -> dict[Location, Split | None]:
    """An image that is listed both in `train` and in a held-out split gets the split None."""
    description = {"test": ["test/images", "images/test"]} | description  # YOLOv5's YAML files omit `test`
    training = dict.fromkeys(list_split_images(description, "train", file))
    splits: dict[Location, Split | None] = dict.fromkeys(training, "train")
    for split in filter(description.get, SPLITS[1:]):
        splits |= {image: None if image in training else split for image in list_split_images(description, split, file)}
    return splits


def _read_image_records(
    source: Location, splits: dict[Location, Split | None], label_files: list[Location], class_names: list[str]
) -> list[ImageRecord]:
    by_stem = {strip_suffix(file.url): file for file in label_files}

    def read_record(image: Location) -> ImageRecord:
        stem = strip_suffix(image.url)
        file = by_stem.get(to_labels_path(stem)) or by_stem.get(stem)
        return ImageRecord(image, _read_boxes(file, class_names) if file else None, NORMALIZED_SIZE, splits[image])

    return list(map_io(read_record, splits, source))


def _read_boxes(file: Location, class_names: list[str]) -> list[Box]:
    rows = read_rows(file.url, len(class_names) or MAX_CLASSES, _OVERHANG_LIMITS)
    return [
        Box(0, None, x - w / 2, y - h / 2, x + w / 2, y + h / 2, class_names[number] if class_names else str(number))
        for number, x, y, w, h in rows
    ]
