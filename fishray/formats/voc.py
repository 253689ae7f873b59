"""Pascal VOC: one XML file per image, next to it or in `Annotations`, and split lists in `ImageSets/Main`."""

import posixpath
from dataclasses import replace
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from fishray.errors import FishrayError, format_name_list
from fishray.formats import images
from fishray.formats.annotations import Box, parse_float
from fishray.formats.images import ImageFinder, ImageRecord, LabelledImageSet, Size, Split
from fishray.storage.files import map_io, read_text
from fishray.storage.location import Location

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MAX_FILE_BYTES = 2**24


def read_voc(directory: Location, files: list[Location]) -> LabelledImageSet | None:
    """Return None if no XML file is an `<annotation>`. An image without an XML file is unlabelled."""
    finder, xml_files = ImageFinder(files), images.filter_by_suffix(".xml", files)
    labelled: dict[Location, ImageRecord] = {}
    unread_names = []
    parsed = map_io(lambda file: _read_annotation(file, finder), xml_files, directory)
    for file, record in zip(xml_files, parsed, strict=True):
        if record is None:
            unread_names.append(file.name)
        elif labelled.setdefault(record.file, record) is not record:
            raise FishrayError(f"{file}: another XML file also describes {record.file}")
    if not labelled:
        return None
    directories, splits = {image.parent for image in labelled}, _read_split_lists(files, finder)
    records = []
    for image in images.filter_by_suffix(images.IMAGE_SUFFIXES, files):
        if image.parent in directories:
            split = splits.get(image) or images.infer_directory_split(image.parent, directory)
            records.append(replace(labelled.get(image, ImageRecord(image, None)), split=split))
    warning = f"{directory}: XML files without <annotation> were not read: {format_name_list(unread_names)}"
    return LabelledImageSet(records, warnings=[warning] if unread_names else [])


def _read_annotation(file: Location, finder: ImageFinder) -> ImageRecord | None:
    try:
        root = _parse_xml(file)
        if root.tag != "annotation":
            return None
        boxes = [_parse_box(element, number) for number, element in enumerate(root.iter("object"), 1)]
        if not boxes and root.find(".//bndbox") is not None:
            raise ValueError("has a <bndbox> that is not in an <object>")
        size = _parse_size(root)
    except ValueError as error:
        raise FishrayError(f"{file}: {error}") from None
    # Prefer the XML file's name: renaming the image and XML file usually leaves `<filename>` stale.
    filename = _get_text(root, "filename")
    suffix = posixpath.splitext(filename)[1] if filename.lower().endswith(images.IMAGE_SUFFIXES) else ""
    image = finder.find_image(images.strip_suffix(file.url) + suffix, file) or finder.find_image(filename, file)
    if image is None:
        raise FishrayError(f"{file}: its image, {filename or images.strip_suffix(file.name)}, is missing")
    return ImageRecord(image, boxes, size)


def _parse_xml(file: Location) -> Element:
    content = file.read(0, _MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError("larger than the limit of 16 MiB for one image's labels")
    try:
        return ElementTree.fromstring(content.lstrip())
    except DefusedXmlException:
        raise ValueError("declares XML entities, which Pascal VOC's files never do") from None
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"not valid XML: {error}") from None


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _parse_size(root: Element) -> Size | None:
    """Return None for a zero size, which labelImg writes when the size is unknown."""
    width, height = (parse_float(_get_text(root, f"size/{name}") or "0", name) for name in ("width", "height"))
    return (width, height) if width > 0 and height > 0 else None


def _parse_box(element: Element, number: int) -> Box:
    x1, y1, x2, y2 = (parse_float(_get_text(element, f"bndbox/{key}"), f"{key} of object {number}") for key in _CORNERS)
    is_difficult = _get_text(element, "difficult").lower() in ("1", "true")
    return Box(0, None, x1, y1, x2, y2, _get_text(element, "name") or None, ignore=is_difficult)


def _read_split_lists(files: list[Location], finder: ImageFinder) -> dict[Location, Split]:
    list_files = [file for file in files if file.parent.url.lower().endswith("/imagesets/main")]
    splits: dict[Location, Split] = {}
    for split in images.SPLITS:
        for file in (file for file in list_files if file.name.lower() == f"{split}.txt"):
            for name in filter(None, map(str.strip, read_text(file.url).splitlines())):
                if (image := finder.find_image(name, file)) is None:
                    raise FishrayError(f"{file}: lists {name}, but its image is missing")
                splits[image] = split
    return splits
