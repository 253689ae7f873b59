"""The format "CVAT for video 1.1". A written file is for a CVAT task that was created from the entire video."""

import bisect
import contextlib
import itertools
import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from fishray.errors import FishrayError
from fishray.formats import annotations as shared
from fishray.formats.annotations import Annotations, Box
from fishray.formats.box_checks import align_overlapping_tracks, merge_duplicate_boxes
from fishray.storage.location import Location

NO_CLASS_LABEL = "(no class)"  # CVAT needs a label for every track
CORNERS = ("xtl", "ytl", "xbr", "ybr")
_ZIPPED_NAME = "annotations.xml"

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class _Shape(NamedTuple):
    box: Box
    outside: bool  # marks the end of a visible interval; not an observation


@dataclass
class _Task:
    """A CVAT task, which annotates one video."""

    names: tuple[str, ...]
    size: tuple[int, int] | None
    frames: range | list[int] | None
    from_fishray: bool
    fps: float | None  # only fishray writes it
    overlaps: list[range]  # the frames that consecutive jobs share
    offset: int = 0  # a project numbers its frames consecutively across its tasks
    boxes: list[Box] = field(default_factory=list)

    def to_annotations(self) -> Annotations:
        shared.check_unique_track_frames(self.boxes)
        covered_frames = None if self.frames is None else np.array(self.frames, np.int64)
        # Overlapping jobs each contribute a track for an animal in the frames that they share.
        boxes = (
            self.boxes
            if self.from_fishray
            else merge_duplicate_boxes(align_overlapping_tracks(self.boxes, self.overlaps))
        )
        duplicate_count = len(self.boxes) - len(boxes)
        return Annotations(
            boxes,
            covered_frames,
            self.names,
            self.size,
            counts_video_frames=True,
            video_fps=self.fps,
            from_fishray=self.from_fishray,
            warnings=(f"{duplicate_count:,} duplicate box(es) were left out",) if duplicate_count else (),
        )


def read_cvat(path: str) -> list[Annotations]:
    """Return one `Annotations` per task."""
    try:
        with _open_xml(path) as file:
            return [task.to_annotations() for task in _read_tasks(file)]
    except DefusedXmlException:
        raise FishrayError(f"{path}: declares XML entities, which CVAT's files never do") from None
    except (ElementTree.ParseError, LookupError) as error:
        raise FishrayError(f"{path}: not valid XML: {error}") from None
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise FishrayError(f"{path}: {error}") from None


def format_cvat(annotations: Annotations, frame_count: int) -> bytes:
    covered_frames = [] if annotations.covered_frames is None else annotations.covered_frames.tolist()
    parts = [_build_text_element("version", "1.1"), _build_meta_element(annotations, frame_count)]
    texts = list(map(_serialize_element, parts))
    for (track_id, label), boxes in _group_by_track(annotations.boxes).items():
        texts.append(_serialize_element(_build_track(track_id, label, boxes, covered_frames, frame_count)))
    document = f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{"".join(texts)}</annotations>\n'
    return _NOT_IN_XML.sub("\ufffd", document).encode()


@contextlib.contextmanager
def _open_xml(path: str) -> Iterator[IO[bytes]]:
    shared.check_file_size(path)
    with Location.from_path(path).open() as file:
        if not path.lower().endswith(".zip"):
            yield file
            return
        with zipfile.ZipFile(file) as archive:
            if _ZIPPED_NAME not in archive.namelist():
                raise ValueError(f"holds no {_ZIPPED_NAME}; export the task as 'CVAT for video 1.1'")
            shared.check_file_size(path, archive.getinfo(_ZIPPED_NAME).file_size)
            yield archive.open(_ZIPPED_NAME)


def _read_tasks(file: IO[bytes]) -> list[_Task]:
    tasks: dict[str | None, _Task] = {}
    box_count = 0
    for _, element in ElementTree.iterparse(file):
        if element.tag == "image":
            raise ValueError("this is 'CVAT for images', which has no tracks; export 'CVAT for video 1.1'")
        if element.tag == "meta":
            tasks = _parse_tasks(element)
        elif element.tag == "track":
            tasks = tasks or _parse_tasks(Element("meta"))
            box_count += _add_track(element, tasks, box_count)
            element.clear()
    if element.tag != "annotations":
        raise ValueError(f"not a CVAT file: it holds <{element.tag[:40]}>, not <annotations>")
    for child in element:
        if child.tag not in ("version", "meta", "track", "tag"):  # a tag classifies a frame, and has no box
            raise ValueError(f"<{child.tag[:40]}> cannot be imported; 'CVAT for video 1.1' has its boxes in <track>")
    return list((tasks or _parse_tasks(Element("meta"))).values())


def _parse_tasks(meta: Element) -> dict[str | None, _Task]:
    project_tasks = meta.findall("project/tasks/task")
    if not project_tasks:
        return {None: _parse_task(next(itertools.chain(meta.iterfind("task"), meta.iterfind("job")), meta), meta)}
    tasks: dict[str | None, _Task] = {}
    for _, subset in itertools.groupby(project_tasks, lambda element: element.findtext("subset")):
        offset = 0
        for element in subset:
            task = tasks[element.findtext("id")] = _parse_task(element, meta)
            if not isinstance(task.frames, range):
                raise ValueError("a project's tasks must each have a start_frame and a stop_frame")
            task.offset, offset = offset, offset + task.frames.start + len(task.frames) * task.frames.step
            shared.parse_frame(str(offset))
    return tasks


def _parse_task(task: Element, meta: Element) -> _Task:
    def get_text(path: str) -> str:
        return (task.findtext(path) or meta.findtext(path) or "").strip()

    width, height = (shared.parse_integer(get_text(f"original_size/{key}") or "0", key) for key in ("width", "height"))
    frame_ranges = meta.findtext("fishray/frames")
    task_frames = _parse_task_frames(get_text("start_frame") or "0", get_text("stop_frame"), get_text("frame_filter"))
    frames = task_frames if frame_ranges is None else shared.parse_frames(frame_ranges).tolist()
    names = tuple(filter(None, (get_text("source"), get_text("name"))))
    fps = shared.parse_fps(get_text("fishray/fps")) if get_text("fishray/fps") else None
    size = (width, height) if width > 0 and height > 0 else None
    return _Task(names, size, frames, frame_ranges is not None, fps, _parse_job_overlaps(task, task_frames))


def _parse_job_overlaps(task: Element, task_frames: range | None) -> list[range]:
    """A segment's start and stop are inclusive indices into `task_frames`."""
    segments = sorted(
        [shared.parse_frame(segment.findtext(key) or "0") for key in ("start", "stop")]
        for segment in task.iterfind("segments/segment")
    )
    frames = task_frames or range(shared.MAX_FRAMES)
    return list(filter(None, (frames[start : stop + 1] for (_, stop), (start, _) in itertools.pairwise(segments))))


def _parse_task_frames(start: str, stop: str, frame_filter: str) -> range | None:
    step = re.fullmatch(r"(?:step\s*=\s*([1-9]\d{0,7}))?", frame_filter)
    if not step:
        raise ValueError(f"expected a frame_filter such as step=5, not '{frame_filter[:40]}'")
    return range(shared.parse_frame(start), shared.parse_frame(stop) + 1, int(step[1] or 1)) if stop else None


def _add_track(track: Element, tasks: dict[str | None, _Task], box_count: int) -> int:
    try:
        task = tasks.get(None) or tasks.get(track.get("task_id"))
        if not task:
            raise ValueError("its task_id matches no task of the project")
        shapes = [_parse_shape(shape, track, task) for shape in track if shape.tag != "attribute"]
        shapes.sort(key=lambda shape: (shape.box.frame, not shape.outside))
        boxes = _interpolate_shapes(shapes, task, box_count)
    except ValueError as error:
        raise ValueError(f"track {track.get('id', '')[:40]}: {error}") from None
    task.boxes += boxes
    return len(boxes)


def _parse_shape(shape: Element, track: Element, task: _Task) -> _Shape:
    frame = shared.parse_frame(str(shared.parse_integer(shape.get("frame", ""), "frame") - task.offset))
    try:
        corners = shared.validate_corners(_parse_enclosing_box(shape))
    except ValueError as error:
        raise ValueError(f"frame {frame}: {error}") from None
    label, track_id = track.get("label"), shared.parse_integer(track.get("id", ""), "id")
    class_name = label if label and label != NO_CLASS_LABEL else None
    box = Box(frame, track_id, *corners, class_name, interpolated=not _parse_flag(shape, "keyframe", default=True))
    attributes = {element.get("name", ""): element.text or "" for element in shape.iterfind("attribute")}
    return _Shape(shared.apply_box_attributes(box, attributes), _parse_flag(shape, "outside", default=False))


def _parse_flag(shape: Element, name: str, default: bool) -> bool:
    text = shape.get(name, str(default)).strip().lower()
    if text not in ("0", "1", "false", "true"):
        raise ValueError(f"{name} must be 0 or 1, not '{text[:40]}'")
    return text in ("1", "true")


def _parse_enclosing_box(shape: Element) -> list[float]:
    if shape.tag == "polygon":
        values = [shared.parse_float(text, "point") for text in re.split("[,;]", shape.get("points", ""))]
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    if shape.tag != "box":
        raise ValueError(f"<{shape.tag[:40]}> cannot be imported; only boxes and polygons can")
    corners = [shared.parse_float(shape.get(name, ""), name) for name in CORNERS]
    degrees = shared.parse_float(shape.get("rotation", "0"), "rotation")
    return _compute_rotated_bounds(corners, math.radians(degrees)) if degrees else corners


def _compute_rotated_bounds(corners: list[float], angle: float) -> list[float]:
    x1, y1, x2, y2 = corners
    cos, sin, x, y = abs(math.cos(angle)), abs(math.sin(angle)), (x1 + x2) / 2, (y1 + y2) / 2
    half_width, half_height = (x2 - x) * cos + (y2 - y) * sin, (x2 - x) * sin + (y2 - y) * cos
    return [x - half_width, y - half_height, x + half_width, y + half_height]


def _interpolate_shapes(shapes: list[_Shape], task: _Task, box_count: int) -> list[Box]:
    """Interpolate linearly between shapes, as CVAT displays them. CVAT's exports already contain every frame."""
    boxes: list[Box] = []
    for shape, next_shape in zip(shapes, [*shapes[1:], *shapes[-1:]], strict=True):
        if not shape.outside:
            gap_frames = _get_frames_between(task, shape.box.frame, next_shape.box.frame)
            shared.check_box_count(box_count + len(boxes) + 1 + len(gap_frames))
            start_box = shape.box._replace(interpolated=True)
            boxes += [shape.box, *(shared.interpolate_box(start_box, next_shape.box, frame) for frame in gap_frames)]
    return boxes


def _get_frames_between(task: _Task, earlier: int, later: int) -> range | list[int]:
    if task.frames is None:
        return range(earlier + 1, later)
    return task.frames[bisect.bisect_right(task.frames, earlier) : bisect.bisect_left(task.frames, later)]


def _group_by_track(boxes: list[Box]) -> dict[tuple[int, str], list[Box]]:
    """Group by (track id, label). A CVAT track has one label, so a class change gives two tracks with one id."""
    tracks = defaultdict(list)
    for track_id, box in sorted(
        zip(shared.assign_export_ids(boxes), boxes, strict=True), key=lambda pair: pair[1].frame
    ):
        tracks[track_id, _get_label(box)].append(box)
    return dict(sorted(tracks.items()))


def _get_label(box: Box) -> str:
    return box.class_name or NO_CLASS_LABEL


def _build_meta_element(annotations: Annotations, frame_count: int) -> Element:
    name = annotations.video_names[0]
    task = _build_record(
        "task", name=name, size=frame_count, mode="interpolation", start_frame=0, stop_frame=frame_count - 1
    )
    labels = sorted(set(map(_get_label, annotations.boxes)))
    SubElement(task, "labels").extend(_build_record("label", name=label) for label in labels)
    if annotations.size:
        task.append(_build_record("original_size", width=annotations.size[0], height=annotations.size[1]))
    frame_ranges = () if annotations.covered_frames is None else shared.format_frames(annotations.covered_frames)
    meta = Element("meta")
    meta.extend([task, _build_text_element("source", name)])
    meta.append(_build_record("fishray", fps=annotations.video_fps, frames=" ".join(frame_ranges)))
    return meta


def _build_track(track_id: int, label: str, boxes: list[Box], covered_frames: list[int], frame_count: int) -> Element:
    is_predicted = any(box.score is not None for box in boxes)
    track = Element("track", id=str(track_id), label=label, source="auto" if is_predicted else "manual")
    for run in _split_visible_runs(boxes, covered_frames):
        # CVAT stores only keyframes, so both ends of a run must be keyframes, even if they are interpolated.
        track.extend(_build_box_element(box, keyframe=not box.interpolated or box in (run[0], run[-1])) for box in run)
        if run[-1].frame + 1 < frame_count:
            track.append(_build_box_element(run[-1]._replace(frame=run[-1].frame + 1), keyframe=True, outside=True))
    return track


def _split_visible_runs(boxes: list[Box], covered_frames: list[int]) -> Iterator[list[Box]]:
    """Split `boxes` wherever one of `covered_frames` has no box. Other frames do not end a run."""
    run = boxes[:1]
    for box in boxes[1:]:
        if bisect.bisect_left(covered_frames, box.frame) > bisect.bisect_right(covered_frames, run[-1].frame):
            yield run
            run = []
        run.append(box)
    yield run


def _build_box_element(box: Box, keyframe: bool, outside: bool = False) -> Element:
    corners = dict(zip(CORNERS, map(shared.format_pixels, box.corners), strict=True))
    flags = {"outside": f"{outside:d}", "occluded": "0", "keyframe": f"{keyframe:d}"}
    element = Element("box", {"frame": str(box.frame), **flags, **corners, "z_order": "0"})
    extra_attributes = {"interpolated": "true"} if box.interpolated and keyframe else {}
    for name, value in (shared.get_box_attributes(box) | extra_attributes).items():
        SubElement(element, "attribute", name=name).text = value
    return element


def _build_record(tag: str, **children: object) -> Element:
    element = Element(tag)
    element.extend(_build_text_element(name, value) for name, value in children.items())
    return element


def _build_text_element(tag: str, value: object) -> Element:
    element = Element(tag)
    element.text = str(value)
    return element


def _serialize_element(element: Element) -> str:
    """Called per track, because a complete element tree needs many times the memory of its text."""
    indent(element, level=1)
    return f"  {tostring(element, encoding='unicode')}\n"
