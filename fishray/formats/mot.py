"""MOTChallenge text files and sequence directories, read as sequences or as labelled images."""

import configparser
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from fishray.errors import FishrayError, UsageError, validate_model
from fishray.formats.annotations import MAX_FRAMES, MAX_PIXELS, Box
from fishray.formats.box_checks import check_frame_bounds, reject_normalized_coordinates
from fishray.formats.images import ImageRecord, LabelledImageSet, infer_directory_split, resolve_path
from fishray.formats.tabular.numeric import NumberTable, read_numbers
from fishray.storage.archive import find_numbered_frames
from fishray.storage.files import read_text
from fishray.storage.location import Location
from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion

SOURCE = "mot"  # the `model` and `detect_key` of an imported sequence

FRAME, ID, LEFT, TOP, WIDTH, HEIGHT, CONFIDENCE, CLASS = range(8)
MIN_COLUMNS, MAX_COLUMNS = 6, 10
NO_CLASS = NO_CONFIDENCE = -1

DETECTIONS, LABELS, INFO, CAMERA_MOTION = "det/det.txt", "gt/gt.txt", "seqinfo.ini", "gmc.txt"
CAMERA_MOTION_COLUMNS = 7  # the frame from 0, then a 2 × 3 matrix

_CLASS_NAMES = "gt/labels.txt"  # written by CVAT; line 1 names class 1


@dataclass(frozen=True)
class MotRows:
    """One file's boxes, ordered by frame."""

    frames: NDArray[np.int64]  # from 0, as everywhere in fishray
    ids: NDArray[np.int64]
    boxes: NDArray[np.floating]  # x1, y1, x2, y2
    confidences: NDArray[np.floating]  # in labels, 0 marks a box that is not scored
    classes: NDArray[np.int64]  # NO_CLASS where the file gives none


class _FrameRateInfo(BaseModel):
    framerate: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class SequenceInfo(_FrameRateInfo):
    """The keys of seqinfo.ini, lower-cased by configparser."""

    imdir: str = "img1"
    seqlength: int | None = Field(default=None, ge=1, le=MAX_FRAMES)
    imwidth: int | None = Field(default=None, ge=1, lt=2**31)
    imheight: int | None = Field(default=None, ge=1, lt=2**31)

    @property
    def frame_size(self) -> tuple[int, int] | None:
        return (self.imwidth, self.imheight) if self.imwidth and self.imheight else None


@dataclass(frozen=True)
class MotSequence:
    name: str
    path: str
    fps: float
    frame_count: int
    frame_size: tuple[int, int] | None
    detections: MotRows | None
    labels: MotRows | None
    tracks: MotRows | None  # an external tracker's output
    camera_motion: NDArray[np.float32]  # (frames, 2, 3); NaN if unknown
    class_names: dict[int, str] = field(default_factory=dict)  # by class number; other classes are named by number

    def to_sequence_detections(self) -> SequenceDetections:
        times_s, rows = np.arange(self.frame_count) / self.fps, self.detections
        if rows is None:
            raise FishrayError(f"{self.name} has no {DETECTIONS}")
        boxes, scores = rows.boxes.astype(np.float32), rows.confidences.astype(np.float32)
        class_ids = np.unique(rows.classes, return_inverse=True)[1]
        return SequenceDetections(times_s, self.camera_motion, rows.frames, boxes, scores, class_ids, self.frame_size)


def read_detections(path: str, frame_count: int | None = None) -> MotRows:
    table = _read_table(path)
    _require_sizes(table)
    confidences = _get_confidences(table)
    table.require_all((confidences >= 0) & (confidences <= 1), "the confidence must be from 0 to 1")
    return _build_rows(table, frame_count)


def read_labels(path: str, frame_count: int | None = None) -> MotRows:
    table = _read_table(path)
    _require_sizes(table)
    _require_identities(table)
    return _build_rows(table, frame_count)


def read_boxes(path: str, frame_count: int | None = None) -> MotRows:
    """Read detector labels, which need no ids. Boxes may have a negative size; the caller drops those."""
    return _build_rows(_read_table(path), frame_count)


def read_tracks(path: str, frame_count: int | None = None) -> MotRows:
    """Read a tracker's output. Kalman filters can produce boxes with a negative size; those match nothing."""
    table = _read_table(path)
    _require_identities(table)
    rows = _build_rows(table, frame_count)
    return replace(rows, confidences=rows.confidences.clip(0, 1))


def format_rows(rows: MotRows) -> str:
    """Format the ten columns that TrackEval reads. The class is written as -1, because TrackEval rejects classes."""
    corners = rows.boxes.astype(np.float64)
    sizes = corners[:, 2:] - corners[:, :2]
    columns = (rows.frames + 1, rows.ids, *corners[:, :2].T, *sizes.T, rows.confidences)
    lines = zip(*(column.tolist() for column in columns), strict=True)
    return "".join(map("%d,%d,%.3f,%.3f,%.3f,%.3f,%.5g,-1,-1,-1\n".__mod__, lines))


def find_sequences(directory: Location) -> list[Location]:
    """Return the sequences in `directory` sorted by name, or `directory` itself if it is a sequence."""
    if _is_sequence(directory):
        return [directory]
    sequences = list(filter(_is_sequence, _list_visible_children(directory, "directory")))
    if not sequences:
        raise FishrayError(f"{directory}: no sequence found; expected <name>/{DETECTIONS} or <name>/{LABELS}")
    return sequences


def find_track_files(directory: Location) -> dict[str, Location]:
    """Return a tracker's `<sequence name>.txt` files by name. TrackEval's layout has them in `data/`."""
    files = _list_visible_children(directory / "data" if (directory / "data").exists() else directory, "file")
    return {file.name[: -len(".txt")]: file for file in files if file.name.lower().endswith(".txt")}


def read_sequence(directory: Location, fps: float | None = None, track_file: Location | None = None) -> MotSequence:
    """`fps` is the fallback if seqinfo.ini has no frameRate."""
    info = read_info(directory)
    fps = info.framerate or fps
    if fps is None:
        raise UsageError(f"{directory}: no {INFO} gives a frameRate; pass --fps")
    files = ((read_detections, directory / DETECTIONS), (read_labels, directory / LABELS), (read_tracks, track_file))
    detections, labels, tracks = (
        read(file.url, info.seqlength) if file and file.exists() else None for read, file in files
    )
    for (_, file), rows in zip(files, (detections, labels, tracks), strict=True):
        if rows is not None:
            _validate_coordinates(rows, info, file)
    frame_count = info.seqlength or max(1, *map(_count_frames, (detections, labels, tracks)))
    motion = _read_camera_motion(directory / CAMERA_MOTION, frame_count)
    names = _read_class_names(directory)
    return MotSequence(
        directory.name, directory.url, fps, frame_count, info.frame_size, detections, labels, tracks, motion, names
    )


def list_unread_paths(directory: Location, sequences: list[Location]) -> list[Location]:
    """Return the subdirectories of `directory` that are not `sequences`, and other files in `det` and `gt`."""
    children = [] if sequences == [directory] else _list_visible_children(directory, "directory")
    paths = [child for child in children if child not in sequences]
    for sequence in sequences:
        read_files = {sequence / name for name in (DETECTIONS, LABELS, _CLASS_NAMES)}
        for parent in filter(Location.exists, (sequence / "det", sequence / "gt")):
            paths += [file for file in _list_visible_children(parent, "file") if file not in read_files]
    return paths


def read_info(directory: Location) -> SequenceInfo:
    return validate_model(SequenceInfo, _read_keys(directory / INFO), (directory / INFO).url)


def read_frame_rate(directory: Location) -> float | None:
    """Validate only frameRate: the other keys of seqinfo.ini are not needed when the images are available."""
    return validate_model(_FrameRateInfo, _read_keys(directory / INFO), (directory / INFO).url).framerate


def read_mot(directory: Location, files: list[Location]) -> LabelledImageSet | None:
    """Read the sequences at any depth, or return None if none has gt.txt. Sequences without it are unlabelled."""
    labelled = {file.parent.parent for file in files if file.url.endswith(f"/{LABELS}")}
    if not labelled:
        return None
    sequences = sorted(labelled | {file.parent for file in files if file.name == INFO}, key=str)
    by_sequence = (_iter_sequence_images(sequence, directory, sequence in labelled) for sequence in sequences)
    return LabelledImageSet([record for records in by_sequence for record in records])


def list_frame_files(sequence: Location, info: SequenceInfo) -> dict[int, Location]:
    """Return the image files by zero-based frame. File numbers start at 1, unless a file has number 0."""
    directory = resolve_path(sequence, info.imdir)
    names = find_numbered_frames(file.name for file, _ in directory.iter_children())
    return {number - (0 not in names): directory / name for number, name in names.items()}


def _read_table(path: str) -> NumberTable:
    table = read_numbers(path, MIN_COLUMNS, MAX_COLUMNS)
    in_range = np.abs(table.values[:, LEFT : HEIGHT + 1]) <= MAX_PIXELS
    table.require_all(in_range, f"a box must lie within {MAX_PIXELS:,} pixels")
    return table


def _validate_coordinates(rows: MotRows, info: SequenceInfo, file: Location | None) -> None:
    try:
        reject_normalized_coordinates(rows.boxes)
        check_frame_bounds(rows.boxes, info.imwidth, info.imheight)
    except ValueError as error:
        raise FishrayError(f"{file}: {error}") from None


def _read_class_names(sequence: Location) -> dict[int, str]:
    file = sequence / _CLASS_NAMES
    lines = map(str.strip, read_text(file.url).splitlines()) if file.exists() else ()
    return {number: name for number, name in enumerate(lines, 1) if name}


def _build_rows(table: NumberTable, frame_count: int | None) -> MotRows:
    frames = table.get_integers(FRAME, "frame")
    table.require_all(frames >= 1, "frames count from 1")
    table.require_all(frames <= MAX_FRAMES, f"a sequence may have {MAX_FRAMES:,} frames at most")
    table.require_all(frames <= (frame_count or MAX_FRAMES), f"the sequence has only {frame_count} frames")
    corner, size = table.values[:, [LEFT, TOP]], table.values[:, [WIDTH, HEIGHT]]
    boxes = np.hstack([corner, corner + size])
    ids = table.get_integers(ID, "id")
    columns: tuple[NDArray, ...] = (frames - 1, ids, boxes, _get_confidences(table), _get_classes(table))
    order = np.argsort(frames, kind="stable")
    return MotRows(*(column[order] for column in columns))


def _get_confidences(table: NumberTable) -> NDArray[np.float64]:
    is_given = table.values.shape[1] > CONFIDENCE and (table.values[:, CONFIDENCE] != NO_CONFIDENCE).any()
    return table.values[:, CONFIDENCE] if is_given else np.ones(len(table.values))


def _get_classes(table: NumberTable) -> NDArray[np.int64]:
    """In MOT15 the class column is a world coordinate instead, which is recognized by its non-integer values."""
    if table.values.shape[1] <= CLASS or (table.values[:, CLASS] % 1).any():
        return np.full(len(table.values), NO_CLASS)
    return np.maximum(table.get_integers(CLASS, "class"), NO_CLASS)


def _require_sizes(table: NumberTable) -> None:
    table.require_all(table.values[:, [WIDTH, HEIGHT]] >= 0, "width and height must not be negative")


def _require_identities(table: NumberTable) -> None:
    frames, ids = table.values[:, FRAME], table.get_integers(ID, "id")
    table.require_all(ids >= 0, "the id must not be negative: every box needs an identity")
    order = np.lexsort((ids, frames))
    is_first = np.ones(len(ids), np.bool_)
    is_first[order[1:]] = (np.diff(frames[order]) != 0) | (np.diff(ids[order]) != 0)
    table.require_all(is_first, "this id occurs twice in its frame")


def _list_visible_children(directory: Location, entry_type: str) -> list[Location]:
    if not directory.exists():
        raise FishrayError(f"{directory}: no such directory")
    children = (child for child, info in directory.iter_children() if info["type"] == entry_type)
    return [child for child in children if not child.name.startswith(".")]


def _is_sequence(directory: Location) -> bool:
    return (directory / DETECTIONS).exists() or (directory / LABELS).exists()


def _count_frames(rows: MotRows | None) -> int:
    return 0 if rows is None else int(rows.frames.max(initial=-1)) + 1


def _read_keys(file: Location) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(read_text(file.url) if file.exists() else "", file.name)
    except configparser.Error as error:
        raise FishrayError(f"{file}: {' '.join(str(error).split())}") from None
    sections = sorted(parser.values(), key=lambda section: section.name == "Sequence")  # [Sequence] takes precedence
    return {key: value for section in sections for key, value in section.items() if value}


def _read_camera_motion(file: Location, frame_count: int) -> NDArray[np.float32]:
    motion = make_unknown_camera_motion(frame_count)
    if not file.exists():
        return motion
    table = read_numbers(file.url, CAMERA_MOTION_COLUMNS, CAMERA_MOTION_COLUMNS)
    frames, matrices = table.get_integers(0, "frame"), table.values[:, 1:]
    table.require_all(frames >= 0, "frames count from 0 in this file")
    table.require_all(np.abs(matrices) < np.finfo(np.float32).max, "the matrix is out of range")
    # Without a seqLength the sequence ends at its last box, so the motion of later frames is unused.
    in_range = frames < frame_count
    motion[frames[in_range]] = matrices[in_range].reshape(-1, 2, 3)
    return motion


def _iter_sequence_images(sequence: Location, root: Location, is_labelled: bool) -> Iterator[ImageRecord]:
    info = read_info(sequence)
    images, split = list_frame_files(sequence, info), infer_directory_split(sequence.parent, root)
    name = sequence.name if sequence == root else sequence.url.removeprefix(f"{root}/")
    boxes = _group_boxes_by_frame(read_boxes((sequence / LABELS).url, info.seqlength), sequence) if is_labelled else {}
    frames = (range(info.seqlength) if info.seqlength else images.keys() | boxes.keys()) if is_labelled else ()
    if (missing := min((frame for frame in frames if frame not in images), default=None)) is not None:
        raise FishrayError(f"{resolve_path(sequence, info.imdir)}: the image of frame {missing + 1} is missing")
    for frame, image in sorted(images.items()):
        yield ImageRecord(image, boxes.get(frame, []) if frame in frames else None, info.frame_size, split, name, frame)


def _group_boxes_by_frame(rows: MotRows, sequence: Location) -> dict[int, list[Box]]:
    names, boxes = _read_class_names(sequence), defaultdict(list)
    columns = (rows.frames, rows.boxes, rows.classes, rows.confidences)
    for frame, (x1, y1, x2, y2), class_id, confidence in zip(*(column.tolist() for column in columns), strict=True):
        name = None if class_id == NO_CLASS else names.get(class_id) or str(class_id)
        boxes[frame].append(Box(frame, None, x1, y1, x2, y2, name, ignore=confidence == 0))
    return dict(boxes)
