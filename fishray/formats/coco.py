"""COCO detection JSON, with the video and frame fields that video annotation tools add."""

import contextlib
import itertools
import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fishray.errors import FishrayError
from fishray.formats.annotations import MAX_FILE_BYTES, Box, format_pixels
from fishray.formats.images import (
    ImageFinder,
    ImageRecord,
    LabelledImageSet,
    filter_by_suffix,
    infer_directory_split,
    infer_split_from_names,
    split_stem,
    strip_suffix,
)
from fishray.formats.tabular.writers import format_json
from fishray.storage.files import read_text
from fishray.storage.location import Location

NO_CLASS_NAME = "unclassified"

_Id = Annotated[str, BeforeValidator(lambda value: str(value).removesuffix(".0"))]  # tools write 7, 7.0 and "7"


class CocoVideo(NamedTuple):
    name: str
    sequence_id: str  # the scope within which track ids are unique
    width: int | None
    height: int | None
    fps: float | None
    images: Mapping[int, str]  # file names by frame
    boxes: Iterable[Box]


class _CocoEntry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, str_strip_whitespace=True)


class _CocoImage(_CocoEntry):
    id: _Id
    file_name: str
    width: float | None = Field(default=None, ge=0)
    height: float | None = Field(default=None, ge=0)
    video_id: _Id | None = None
    frame: int | None = Field(default=None, validation_alias=AliasChoices("frame_index", "frame_id"))


class _CocoAnnotation(_CocoEntry):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None
    ignore: bool | None = None


class _Category(_CocoEntry):
    id: _Id
    name: str = Field(min_length=1)


class _CocoVideoEntry(_CocoEntry):
    id: _Id
    name: str | None = Field(default=None, validation_alias=AliasChoices("name", "file_name"))


class _CocoFile(_CocoEntry):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation] | None = None  # absent from a benchmark's test split
    categories: list[_Category]
    videos: list[_CocoVideoEntry] = []


def find_coco_files(files: list[Location]) -> tuple[list[Location], dict[Location, str]]:
    """Return the files with boxes, and the reason for skipping each other file that lists images.

    Keys are searched for without parsing, so that a corrupt or empty file is reported and not skipped.
    """
    json_files = filter_by_suffix(".json", files)
    has_text, side_files, urls = dict[Location, bool](), {}, {file.url for file in json_files}
    for file in json_files:
        if '"images"' in (text := _read_json_text(file)) or not text:
            if reason := _get_skip_reason(file, text, urls):
                side_files[file] = reason
            else:
                has_text[file] = bool(text)
    return list(has_text) if any(has_text.values()) else [], side_files


def read_coco(directory: Location, coco_files: list[Location], files: list[Location]) -> LabelledImageSet:
    """`files` lists every file under `directory`, including the images."""
    finder, class_names = ImageFinder(files), []
    records: dict[Location, ImageRecord] = {}
    for file in coco_files:
        coco = _parse_document(file)
        used_ids = {annotation.category_id for annotation in coco.annotations or []}
        class_names += [category.name for category in coco.categories if category.id in used_ids]
        for record in _iter_images(coco, file, directory, finder):
            if records.setdefault(record.file, record) is not record:
                raise FishrayError(f"{file}: {record.file} is described twice; pass the JSON files to use individually")
    return LabelledImageSet(list(records.values()), class_names)


def write_coco(file: IO[bytes], videos: Iterable[CocoVideo], class_names: Iterable[str | None]) -> None:
    """Stream one video at a time to `file`. Every kind of id starts at 1 and is unique within the file."""
    with tempfile.TemporaryFile() as annotations:
        file.write(b'{"info": {"description": "Exported by fishray"}, "licenses": [],\n"images": [')
        writer = _CocoWriter(file, annotations, class_names)
        video_entries = [writer.add_video(video, video_id) for video_id, video in enumerate(videos, 1)]
        file.write(b'\n],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
    categories = [{"id": number, "name": name} for name, number in writer.categories.items()]
    file.write(f'\n],\n"categories": {format_json(categories)},\n"videos": {format_json(video_entries)}}}\n'.encode())


class _CocoWriter:
    def __init__(self, images: IO[bytes], annotations: IO[bytes], class_names: Iterable[str | None]) -> None:
        self._images, self._annotations = images, annotations
        self._image_ids, self._annotation_ids = itertools.count(1), itertools.count(1)
        self._tracks: dict[tuple[str, int], int] = {}
        self.categories: dict[str, int] = {}
        for name in class_names:
            self._get_category_id(name)

    def add_video(self, video: CocoVideo, video_id: int) -> dict[str, Any]:
        size, image_ids = {"width": video.width, "height": video.height}, {}
        for frame, name in video.images.items():
            image_ids[frame] = next(self._image_ids)
            keys = {"file_name": name, "video_id": video_id, "frame_index": frame}
            _append_entry(self._images, {"id": image_ids[frame]} | keys | size)
        for box in filter(lambda box: box.frame in image_ids, video.boxes):
            keys = {"id": next(self._annotation_ids), "image_id": image_ids[box.frame]}
            _append_entry(self._annotations, keys | self._build_annotation(box, video.sequence_id))
        return {"id": video_id, "name": video.name, "fps": video.fps} | size

    def _build_annotation(self, box: Box, sequence_id: str) -> dict[str, Any]:
        left, top, right, bottom = (float(format_pixels(edge)) for edge in box.corners)
        width, height = round(right - left, 5), round(bottom - top, 5)
        entry = {"category_id": self._get_category_id(box.class_name), "bbox": [left, top, width, height]}
        entry |= {"area": round(width * height, 3), "iscrowd": int(box.ignore or box.animals > 1)}
        if box.track_id is not None:
            entry["track_id"] = self._tracks.setdefault((sequence_id, box.track_id), len(self._tracks) + 1)
            entry["interpolated"] = box.interpolated
        return entry if box.score is None else entry | {"score": round(box.score, 5)}

    def _get_category_id(self, name: str | None) -> int:
        return self.categories.setdefault(name or NO_CLASS_NAME, len(self.categories) + 1)


def _append_entry(array: IO[bytes], entry: dict[str, Any]) -> None:
    array.write((("\n" if entry["id"] == 1 else ",\n") + format_json(entry)).encode())


def _read_json_text(file: Location) -> str:
    if file.get_info()["size"] > MAX_FILE_BYTES:
        raise FishrayError(f"{file}: larger than the limit of 1 GiB")
    return read_text(file.url)


def _get_skip_reason(file: Location, text: str, json_urls: set[str]) -> str | None:
    instances_file = file.parent / re.sub(r"^(person_keypoints|stuff|panoptic|image_info)_", "instances_", file.name)
    if instances_file != file and instances_file.url in json_urls:
        return f"{instances_file.name} has the boxes of its images"
    if '"segments_info"' in text:
        return "it has panoptic segments"
    if '"bbox"' in text:
        return None
    if '"caption"' in text:
        return "it has captions and no boxes"
    if '"annotations"' not in text and '"categories"' not in text:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text)
            return "it has neither annotations nor categories"
    return None


def _parse_document(file: Location) -> _CocoFile:
    try:
        return _CocoFile.model_validate_json(_read_json_text(file))
    except ValidationError as error:
        detail = error.errors(include_input=False)[0]
        key_path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in detail["loc"]).lstrip(".")
        raise FishrayError(f"{file}: not COCO boxes: {key_path or 'the file'}: {detail['msg']}") from None


def _iter_images(coco: _CocoFile, file: Location, directory: Location, finder: ImageFinder) -> Iterator[ImageRecord]:
    boxes, videos = _group_boxes_by_image(coco, file), {video.id: video.name for video in coco.videos}
    split = infer_split_from_names(split_stem(file)) or infer_directory_split(file.parent, directory)
    for image in coco.images:
        if (image_file := finder.find_image(image.file_name, file)) is None:
            raise FishrayError(f"{file}: the image {image.file_name} is missing from {directory}")
        size = (image.width, image.height) if image.width and image.height else None
        # Video ids are unique only within one JSON file.
        video = image.video_id and (videos.get(image.video_id) or f"{strip_suffix(file.name)}-{image.video_id}")
        image_split = split or infer_directory_split(image_file.parent, directory)
        image_boxes = None if coco.annotations is None else boxes[image.id]
        yield ImageRecord(image_file, image_boxes, size, image_split, video, image.frame)


def _group_boxes_by_image(coco: _CocoFile, file: Location) -> dict[str, list[Box]]:
    names, image_ids = {category.id: category.name for category in coco.categories}, {image.id for image in coco.images}
    if len(image_ids) < len(coco.images) or len(names) < len(coco.categories):
        raise FishrayError(f"{file}: two images or two categories have the same id")
    boxes = defaultdict(list)
    for index, entry in enumerate(coco.annotations or []):
        if entry.image_id not in image_ids:
            raise FishrayError(f"{file}: annotations[{index}] is of image {entry.image_id}, which is not listed")
        if entry.category_id not in names:
            raise FishrayError(f"{file}: annotations[{index}] is of category {entry.category_id}, which is not listed")
        (left, top, width, height), ignore = entry.bbox, bool(entry.iscrowd or entry.ignore)
        box = Box(0, None, left, top, left + width, top + height, names[entry.category_id], ignore=ignore)
        boxes[entry.image_id].append(box)
    return boxes
