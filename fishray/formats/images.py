"""Labelled image sets: their records, splits and image lookup, and decoding image files."""

import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, cast

import cv2
import numpy as np
from PIL import ExifTags, Image

from fishray.errors import FishrayError
from fishray.formats.annotations import Box
from fishray.storage.archive import walk_directories
from fishray.storage.location import Location
from fishray.video.decode import Pixels

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
Size = tuple[float, float]
NORMALIZED_SIZE: Size = (1, 1)  # the image size for boxes in normalized coordinates

_SPLIT_NAME = re.compile(r"(train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(?:20\d\d)?", re.IGNORECASE)
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_JPEG_END = b"\xff\xd9"
_JPEG_START = b"\xff\xd8"


@dataclass(frozen=True)
class ImageRecord:
    """A field that the format does not specify is None."""

    file: Location
    boxes: list[Box] | None  # None if the image is unlabelled; empty if it has no animals
    size: Size | None = None  # of the image on which the boxes were drawn
    split: Split | None = None
    video: str | None = None
    frame: int | None = None


@dataclass(frozen=True)
class LabelledImageSet:
    images: list[ImageRecord]
    class_names: list[str] = field(default_factory=list)  # as declared by the label files, in order
    warnings: list[str] = field(default_factory=list)  # about files that were not read


def list_visible_files(directory: Location) -> list[Location]:
    files = (subdirectory / name for subdirectory, names in walk_directories(directory) for name in names)
    return sorted(files, key=lambda file: file.url.split("/"))


def filter_by_suffix(suffixes: str | tuple[str, ...], files: Iterable[Location]) -> list[Location]:
    return [file for file in files if file.name.lower().endswith(suffixes)]


def strip_suffix(path: str) -> str:
    return posixpath.splitext(path)[0]


def resolve_path(directory: Location, path: str) -> Location:
    """Resolve `path` against `directory`. It may be a URL, absolute, or relative with `..` or backslashes."""
    if "://" in path:
        return Location.from_path(path)
    protocol, separator, base = directory.url.rpartition("://")
    return Location(protocol + separator + posixpath.normpath(posixpath.join(base, path.replace("\\", "/"))))


def infer_split_from_names(names: Iterable[str]) -> Split | None:
    """Return the split of the last name that denotes one, such as `valid` or `train2017`."""
    words = [match[1].lower() for match in map(_SPLIT_NAME.fullmatch, names) if match]
    return next(split for split in SPLITS if words[-1].startswith(split)) if words else None


def split_stem(file: Location) -> list[str]:
    return re.split(r"[_.-]", strip_suffix(file.name))


def infer_directory_split(directory: Location, root: Location) -> Split | None:
    """Only `root` and the directories below it determine the split."""
    return infer_split_from_names(directory.url.removeprefix(root.parent.url).split("/"))


def read_image(file: Location) -> tuple[bytes, tuple[int, int]]:
    """Return the image's bytes and displayed size. It is decoded only if it may be truncated."""
    try:
        content = file.read()
        with Image.open(io.BytesIO(content)) as image:
            is_jpeg, size = image.format in ("JPEG", "MPO"), image.size
            is_transposed = is_jpeg and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
            if image.format == "PNG":
                image.verify()
            elif not (is_jpeg and content.endswith(_JPEG_END)):
                image.load()
    except (Image.UnidentifiedImageError, ImportError):  # once imported, ultralytics makes PIL try a HEIF plug-in
        raise FishrayError(f"{file}: not an image, or an empty file") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise FishrayError(f"{file}: not a readable image: {error}") from None
    return content, size[::-1] if is_transposed else size


def decode_image_file(file: Location) -> Pixels:
    """Decode to RGB with OpenCV, as training does. As in `read_image`, EXIF orientation applies only to JPEG."""
    return decode_image(read_image(file)[0], file)


def decode_image(content: bytes, file: Location) -> Pixels:
    flags = cv2.IMREAD_COLOR | (0 if content.startswith(_JPEG_START) else cv2.IMREAD_IGNORE_ORIENTATION)
    if not content or (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
        raise FishrayError(f"{file}: not a readable image: its pixels cannot be decoded")
    return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def resize_image(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Resize with the bilinear interpolation that training uses."""
    return cast(Pixels, cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))


class ImageFinder:
    """Finds images by their trailing path components, because the paths in label files break when a set is moved."""

    def __init__(self, files: Iterable[Location]) -> None:
        images = filter_by_suffix(IMAGE_SUFFIXES, files)
        self._directory_names = {image.parent.name.casefold() for image in images}
        self._by_subpath: dict[str, list[Location]] = defaultdict(list)
        self._by_subpath_and_ancestor: dict[str, dict[str, list[Location]]] = {}
        for image in images:
            for subpath in _list_trailing_subpaths(strip_suffix(image.url).casefold()):
                self._by_subpath[subpath].append(image)

    def find_image(self, name: str, label_file: Location) -> Location | None:
        """If several images match `name`, prefer the nearest to `label_file`, then one in its split's directory."""
        path = name.replace("\\", "/").casefold()
        subpaths = _list_trailing_subpaths(strip_suffix(path) if path.endswith(IMAGE_SUFFIXES) else path)
        if posixpath.basename(posixpath.dirname(path)) in self._directory_names:
            subpaths.pop()  # the directory exists, so the same file name elsewhere is another video's frame
        if (subpath := next(filter(self._by_subpath.get, subpaths), None)) is None:
            return None
        matches = self._find_nearest(subpath, label_file)
        if len(matches) > 1:
            split = infer_split_from_names(split_stem(label_file))
            in_split = [image for image in matches if split and infer_split_from_names([image.parent.name]) == split]
            matches = in_split or matches
            matches = [image for image in matches if path.endswith(image.name.casefold())] or matches
            matches = [image for image in matches if image.parent.name.lower() == "jpegimages"] or matches
        if len(matches) > 1:
            raise FishrayError(f"{label_file}: '{name}' could be {matches[0]} or {matches[1]}")
        return matches[0]

    def _find_nearest(self, subpath: str, label_file: Location) -> list[Location]:
        if len(matches := self._by_subpath[subpath]) == 1:
            return matches
        if subpath not in self._by_subpath_and_ancestor:
            by_ancestor = self._by_subpath_and_ancestor.setdefault(subpath, defaultdict(list))
            for image in matches:
                for directory in _list_ancestors(image):
                    by_ancestor[directory].append(image)
        return next(filter(None, map(self._by_subpath_and_ancestor[subpath].get, _list_ancestors(label_file))), matches)


def _list_trailing_subpaths(path: str) -> list[str]:
    """Longest first."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _list_ancestors(file: Location) -> list[str]:
    """Nearest first."""
    parts = file.url.split("/")
    return ["/".join(parts[:stop]) for stop in range(len(parts) - 1, 0, -1)]
