"""Reads the images that `diagnose` scores, from a labelled image set in any format."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fishray.errors import FishrayError, UsageError
from fishray.formats.coco import NO_CLASS_NAME
from fishray.formats.image_sets import SUPPORTED_FORMATS, read_image_set, select_labelled_images
from fishray.formats.images import NORMALIZED_SIZE, SPLITS, ImageRecord, Split, read_image
from fishray.formats.yolo import LabelledImage, find_dataset_yaml, list_split_images, parse_class_names, read_labels
from fishray.storage.files import read_yaml_mapping
from fishray.storage.location import Location, PathLike

_ASPECT_RATIO_TOLERANCE = 0.02


class LabelledSplit(NamedTuple):
    class_names: list[str]
    images: list[LabelledImage]
    warnings: list[str]


def read_labelled_split(data: PathLike, split: Split) -> LabelledSplit:
    """Read the images of `split`. The other splits of a YOLO YAML file need not exist."""
    if split not in SPLITS:
        raise UsageError(f"--split must be val, test or train, not '{split}'")
    if "://" in str(data):
        raise UsageError("a data set is read from a local disk")
    path, hint = Location.from_path(Path(data).parent) / Path(data).name, ""
    if Path(data).expanduser().is_dir():
        path = Location.from_path(data)
        yaml_file = find_dataset_yaml(path, [child for child, _ in path.iter_children()])
    else:
        yaml_file = None if path.name.lower().endswith(".json") and path.exists() else path
    if yaml_file:
        labelled, hint = _read_yaml_split(yaml_file, split), " Labels belong in 'labels', beside 'images'."
    else:
        labelled = _read_detected_split(path, split)
    if not labelled.images:
        raise FishrayError(f"{data}: has no '{split}' images; choose another --split")
    if not any(len(image.boxes) for image in labelled.images):
        raise FishrayError(f"{data}: no image of '{split}' has a box.{hint}")
    return labelled


def _read_yaml_split(file: Location, split: Split) -> LabelledSplit:
    description = read_yaml_mapping(file.url)
    class_names = parse_class_names(description, file)
    images = [read_labels(Path(image.url), len(class_names)) for image in list_split_images(description, split, file)]
    return LabelledSplit(class_names, images, [])


def _read_detected_split(path: Location, split: Split) -> LabelledSplit:
    """A set without splits is all `val`. As in `fishray dataset`, images with an ignored box are left out."""
    if (detected := read_image_set(path)) is None:
        raise FishrayError(
            f"{path}: holds no labels; expected {SUPPORTED_FORMATS}. `fishray dataset` converts a results directory"
        )
    all_records, warnings = detected.content.images, list(detected.content.warnings)
    has_splits = any(record.split for record in all_records)
    records = [record for record in all_records if (record.split if has_splits else "val") == split]
    labelled = select_labelled_images(records, detected.kind)
    scored = [record for record in labelled if not any(box.ignore for box in record.boxes or ())]
    if unlabelled_count := len(records) - len(labelled):
        warnings.append(f"{unlabelled_count:,} image(s) without labels were left out")
    if ignored_count := len(labelled) - len(scored):
        warnings.append(f"{ignored_count:,} image(s) with an ignored, difficult or crowd box were left out")
    used_names = (box.class_name or NO_CLASS_NAME for record in all_records for box in record.boxes or ())
    names_by_key: dict[str, str] = {}
    for name in (*detected.content.class_names, *used_names):
        names_by_key.setdefault(name.casefold(), name)
    class_ids = {name: index for index, name in enumerate(names_by_key)}
    images = [_to_labelled_image(record, class_ids) for record in scored]
    if invalid_count := sum(len(record.boxes or ()) for record in scored) - sum(len(image.boxes) for image in images):
        warnings.append(f"{invalid_count:,} box(es) without an area inside their image were left out")
    return LabelledSplit(list(names_by_key.values()), images, warnings)


def _to_labelled_image(record: ImageRecord, class_ids: dict[str, int]) -> LabelledImage:
    """`class_ids` is keyed by casefolded name."""
    boxes = record.boxes or []
    corners = (np.reshape([box.corners for box in boxes], (-1, 2, 2)) / _read_label_size(record)).clip(0, 1)
    centres, sizes = corners.mean(1), corners[:, 1] - corners[:, 0]
    ids = np.array([class_ids[(box.class_name or NO_CLASS_NAME).casefold()] for box in boxes], np.int64)
    has_area = (sizes > 0).all(1)
    return LabelledImage(Path(record.file.url), ids[has_area], np.hstack([centres, sizes])[has_area].astype(np.float32))


def _read_label_size(record: ImageRecord) -> tuple[float, float]:
    """Return the size of the image on which the boxes were drawn. It must have the file's aspect ratio."""
    if record.size == NORMALIZED_SIZE or not record.boxes:
        return NORMALIZED_SIZE
    width, height = read_image(record.file)[1]
    label_width, label_height = record.size or (width, height)
    if abs(width * label_height / (height * label_width) - 1) > _ASPECT_RATIO_TOLERANCE:
        raise FishrayError(
            f"{record.file}: is {width} × {height} as displayed, "
            f"but its boxes were drawn on {label_width:g} × {label_height:g}"
        )
    return label_width, label_height
