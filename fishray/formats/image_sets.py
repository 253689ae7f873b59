"""Detects the format of a labelled image set, and reads it."""

import posixpath
import re
from dataclasses import replace
from typing import Literal, NamedTuple

from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.formats.box_checks import reject_normalized_coordinates
from fishray.formats.coco import find_coco_files, read_coco
from fishray.formats.images import IMAGE_SUFFIXES, NORMALIZED_SIZE, ImageRecord, LabelledImageSet, list_visible_files
from fishray.formats.mot import read_mot
from fishray.formats.voc import read_voc
from fishray.formats.yolo import find_dataset_yaml, read_yolo_directory, read_yolo_yaml
from fishray.storage.location import Location

SUPPORTED_FORMATS = "MOTChallenge sequences with gt/gt.txt, or YOLO, COCO or Pascal VOC labels"

_DERIVED_IMAGE_DIRECTORY = re.compile(
    r"segmentation(class|object)\w*|masks?|panoptic_\w+|\w+_pixelmaps|thumb(nail)?s", re.IGNORECASE
)


class DetectedImageSet(NamedTuple):
    kind: str
    root: Location
    content: LabelledImageSet


def read_image_set(path: Location) -> DetectedImageSet | None:
    """Read a directory, a YOLO YAML file or a COCO JSON file. Return None for a directory without labels."""
    detected = _read_file(path) if path.get_info()["type"] == "file" else _read_directory(path)
    if detected:
        in_pixels = (image for image in detected.content.images if image.size != NORMALIZED_SIZE)
        try:
            reject_normalized_coordinates([box.corners for image in in_pixels for box in image.boxes or ()])
        except ValueError as error:
            raise FishrayError(f"{path}: {error}") from None
    return detected


def select_labelled_images(
    images: list[ImageRecord], kind: str, unlabelled: Literal["auto", "skip", "empty"] = "auto"
) -> list[ImageRecord]:
    """Drop unlabelled images. In YOLO a missing file means empty, unless empty files exist or the split has none."""
    if unlabelled == "empty":
        return images
    is_implicit = unlabelled == "auto" and kind == "YOLO" and all(image.boxes != [] for image in images)
    implicit_splits = {image.split for image in images if is_implicit and image.boxes is not None}
    return [image for image in images if image.boxes is not None or image.split in implicit_splits]


def _read_file(file: Location) -> DetectedImageSet:
    suffix = posixpath.splitext(file.name)[1].lower()
    if suffix in (".yaml", ".yml"):
        return DetectedImageSet("YOLO", file.parent, read_yolo_yaml(file))
    if suffix == ".json":
        root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
        return DetectedImageSet("COCO", root, read_coco(root, [file], _list_source_files(root)[0]))
    raise UsageError(f"{file}: a source is a directory, a YOLO .yaml or a COCO .json; unpack an archive first")


def _read_directory(directory: Location) -> DetectedImageSet | None:
    files, warnings = _list_source_files(directory)
    if description := find_dataset_yaml(directory, files):
        return _read_file(description)
    kind, content = "MOTChallenge", read_mot(directory, files)
    if not content:
        coco_files, side_files = find_coco_files(files)
        warnings += [f"{file} was not read: {reason}" for file, reason in side_files.items()]
        kind, content = "COCO", read_coco(directory, coco_files, files) if coco_files else None
    if not content:
        kind, content = "Pascal VOC", read_voc(directory, files)
    if not content:
        kind, content = "YOLO", read_yolo_directory(directory, files)
    if not content:
        return None
    return DetectedImageSet(kind, directory, replace(content, warnings=[*warnings, *content.warnings]))


def _list_source_files(directory: Location) -> tuple[list[Location], list[str]]:
    """Return the files without masks and thumbnails, which have the names of their images, and a warning if any."""
    files, skipped_directories = [], dict[str, None]()
    for file in list_visible_files(directory):
        parents = file.url.removeprefix(f"{directory}/").split("/")[:-1]
        name = next(filter(_DERIVED_IMAGE_DIRECTORY.fullmatch, parents), None)
        if name and file.name.lower().endswith(IMAGE_SUFFIXES):
            skipped_directories[name] = None
        else:
            files.append(file)
    if not skipped_directories:
        return files, []
    names = format_name_list(list(skipped_directories))
    return files, [f"{directory}: the images in {names} were not read: they are masks or thumbnails"]
