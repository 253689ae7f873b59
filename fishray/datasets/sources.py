"""Detects each source's format, reads its samples, and infers videos and frame order from file names."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.datasets.samples import BuildLog, DatasetOptions, DatasetSample, FrameReference, LabelSource
from fishray.datasets.writer import UNFINISHED_MARKER
from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.formats.annotations import Box
from fishray.formats.image_sets import SUPPORTED_FORMATS, read_image_set, select_labelled_images
from fishray.formats.images import ImageRecord, infer_split_from_names, strip_suffix
from fishray.formats.mot import SOURCE, list_frame_files, read_info
from fishray.pipeline.count import has_only_labels
from fishray.results.columns import to_boxes
from fishray.results.frame_reader import FrameReader
from fishray.results.readers import read_box_rows, read_covered_frames
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from fishray.storage.files import natural_sort_key
from fishray.storage.location import Location

FrameNumbers = NDArray[np.int64]

_LAYOUT_DIRECTORIES = ("images", "jpegimages")
_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp))*\.rf\.[0-9a-z]+$", re.IGNORECASE)  # differs between copies
_LAST_NUMBER = re.compile(r"(?<!\d)(\d\d[-_:.]\d\d[-_:.]\d\d(\.\d+)?|\d+)(?=\D*$)")  # a time of day is one number
_MIN_SERIES_LENGTH = 5

_SUPPORTED_SOURCES = f"a results directory, {SUPPORTED_FORMATS}"


class FramePosition(NamedTuple):
    name: str
    video: str
    position: int


def read_sources(paths: list[Location], options: DatasetOptions, log: BuildLog) -> list[LabelSource]:
    _validate_locations(paths)
    seen_videos: dict[str, str] = {}
    sources = []
    for name, path in zip(_make_unique_names(paths), paths, strict=True):
        if is_results_directory(path):
            samples = read_results(name, Results(path.url), options, seen_videos, log)
            sources.append(LabelSource(name, path, "results", samples, []))
        else:
            if (detected := read_image_set(path)) is None:
                raise FishrayError(f"{path}: holds no labels; expected {_SUPPORTED_SOURCES}")
            kind, root, images = detected
            log.warnings += images.warnings
            samples = _to_samples(name, root, _select_labelled(images.images, kind, options, log))
            sources.append(LabelSource(name, path, kind, samples, images.class_names))
        if not sources[-1].samples:
            raise FishrayError(f"{path}: none of its frames is fully labelled")
    if options.group_column and all(source.kind != "results" for source in sources):
        raise UsageError("--group-column names a column of a results directory's deployments; use --group for others")
    return sources


def read_results(
    source: str, results: Results, options: DatasetOptions, seen_videos: dict[str, str], log: BuildLog
) -> list[DatasetSample]:
    """Read the fully labelled frames. `seen_videos` maps content hashes to videos, across all sources."""
    labelled = [(video, read_covered_frames(results, "labels", video)) for video in read_videos(results)]
    labelled = [(video, frames) for video, frames in labelled if len(frames)]
    if not labelled:
        raise FishrayError(f"{results.root}: no frame is fully labelled; use `fishray review` or `fishray import`")
    groups = _read_groups(results, options.group_column, [video for video, _ in labelled])
    samples: list[DatasetSample] = []
    for video, frames in labelled:
        _reject_duplicate_video(results, video, seen_videos)
        samples += _iter_video_samples(source, results, video, frames, groups[video.sequence_id], log)
    return samples


def infer_frame_positions(images: list[Location], root: Location) -> dict[Location, FramePosition]:
    """Treat each directory as a video or, if its file names form several numbered series, each series."""
    names = {image: _get_sample_name(image, root) for image in images}
    originals = {image: _ROBOFLOW_SUFFIX.sub("", name) for image, name in names.items()}
    directories = defaultdict(list)
    for name in sorted(set(originals.values()), key=natural_sort_key):
        directories[posixpath.dirname(name)].append(name)
    positions: dict[str, tuple[str, int]] = {}
    for directory, members in directories.items():
        for video, frames in _group_into_videos(directory, members).items():
            positions |= {name: (video or root.name, position) for position, name in enumerate(frames)}
    return {image: FramePosition(names[image], *positions[originals[image]]) for image in images}


def is_results_directory(path: Location) -> bool:
    return Results(path.url).get_file("videos").exists()


def _iter_video_samples(
    source: str, results: Results, video: Video, covered: FrameNumbers, group: str, log: BuildLog
) -> Iterator[DatasetSample]:
    boxes: dict[int, list[Box]] = defaultdict(list)
    for box in to_boxes(read_box_rows(results, "labels", video)):
        is_point = (box.x1, box.y1) == (box.x2, box.y2)
        boxes[box.frame].append(box._replace(animals=0) if is_point else box)
    frames = _select_reviewed_frames(results, video, covered, np.array(list(boxes), np.int64))
    log.changes["frames_unlabelled"] += len(boxes.keys() - set(covered.tolist()))
    log.changes["frames_not_analysed"] += len(covered) - len(frames)
    get_image, start = _create_image_lookup(results, video), round(video.offset_s * (video.fps or 0))
    size = (video.width, video.height) if video.width and video.height else None
    for frame in frames.tolist():
        name = f"{strip_suffix(video.video_id)}/{frame:06}"
        image, position = get_image(frame), start + frame
        yield DatasetSample(source, name, video.sequence_id, position, group, image, size, boxes.get(frame, []))


def _select_reviewed_frames(
    results: Results, video: Video, covered: FrameNumbers, with_boxes: FrameNumbers
) -> FrameNumbers:
    """Drop the `covered` frames that were not analysed: corrected tracks have no boxes there, but animals may occur.

    A range keeps those frames if one of them has a label, or if it has no analysed frame.
    """
    if not video.has_detections or not video.frames_analysed:
        return covered
    ranges = np.cumsum(np.diff(covered, prepend=-2) > 1)
    analysed = np.isin(covered, read_covered_frames(results, "detections", video))
    is_dense = np.isin(ranges, ranges[~analysed & np.isin(covered, with_boxes)]) | ~np.isin(ranges, ranges[analysed])
    return covered[analysed | is_dense]


def _create_image_lookup(results: Results, video: Video) -> Callable[[int], Location | FrameReference]:
    path = Location(video.path)
    if video.detect_key == SOURCE:
        files = list_frame_files(path, read_info(path))
    elif has_only_labels(video):
        raise FishrayError(
            f"{results.root}: {video.video_id} has no video file; `fishray run` on it, then import again"
        )
    elif names := (reader := FrameReader(results, video)).index.file_names:
        files = {frame: path / name for frame, name in enumerate(names)}
    else:
        return lambda frame: FrameReference(reader, video.path, frame)

    def get_file(frame: int) -> Location:
        if frame not in files:
            raise FishrayError(f"{path}: the image of frame {frame + 1} is missing")
        return files[frame]

    return get_file


def _read_groups(results: Results, column: str | None, videos: list[Video]) -> dict[str, str]:
    """Return each sequence's group. The default is its deployment, whose cameras record the same animals."""
    rows = {row["sequence_id"]: row for row in results.read_rows("deployments")}
    groups = {}
    for sequence in (video.sequence_id for video in videos):
        row = rows.get(sequence, {"deployment": sequence})
        if column and row.get(column) in (None, ""):
            filled = format_name_list([name for name, value in reversed(row.items()) if value is not None])
            raise UsageError(f"--group-column: {sequence} has no '{column}' in {results.root}; it has {filled}")
        groups[sequence] = str(row[column or "deployment"])
    return groups


def _reject_duplicate_video(results: Results, video: Video, seen_videos: dict[str, str]) -> None:
    name = f"{video.video_id} in {results.root}"
    if video.size_bytes and video.content_hash and seen_videos.setdefault(video.content_hash, name) != name:
        raise FishrayError(f"{name} is the same video as {seen_videos[video.content_hash]}; label only one of them")


def _get_sample_name(image: Location, root: Location) -> str:
    """Return the relative path without layout and split directories, so that a video's frames have one parent."""
    *directories, stem = strip_suffix(image.url.removeprefix(f"{root}/")).split("/")
    names = (name for name in directories if name and name.lower() not in _LAYOUT_DIRECTORIES)
    return "/".join([*(name for name in names if not infer_split_from_names([name])), stem])


def _group_into_videos(directory: str, names: list[str]) -> dict[str, list[str]]:
    """Group `names` by series, unless most are in short ones: splitting by those would be a random split by frame."""
    series = {name: _LAST_NUMBER.sub("", posixpath.basename(name)).strip("_-. ") for name in names}
    lengths = Counter(series.values())
    in_long_series = sum(length for length in lengths.values() if length >= _MIN_SERIES_LENGTH)
    if len(lengths) == 1 or 2 * in_long_series < len(names):
        return {directory: names}
    videos = defaultdict(list)
    for name in names:
        is_long = lengths[series[name]] >= _MIN_SERIES_LENGTH
        videos[posixpath.join(directory, series[name] if is_long else "").rstrip("/")].append(name)
    return videos


def _validate_locations(paths: list[Location]) -> None:
    if not paths:
        raise UsageError(f"name at least one source: {_SUPPORTED_SOURCES}")
    for index, path in enumerate(paths):
        if not path.exists():
            raise FishrayError(f"{path}: no such file or directory")
        if (path / UNFINISHED_MARKER).exists():
            raise FishrayError(f"{path}: the build was interrupted; run that `fishray dataset` again")
        for other in paths[:index]:
            if path.contains(other.url) or other.contains(path.url):
                raise UsageError(f"{path} and {other} overlap, so their frames would be used twice")


def _make_unique_names(locations: list[Location]) -> list[str]:
    """Return the shortest path suffixes, of equal depth, that are all distinct."""
    paths = [strip_suffix(item.url) if item.name.endswith((".json", ".yaml")) else item.url for item in locations]
    for depth in range(1, max(path.count("/") for path in paths) + 2):
        names = ["/".join(path.split("/")[-depth:]) for path in paths]
        if max(Counter(names).values()) == 1:
            return names
    return [location.url for location in locations]


def _select_labelled(images: list[ImageRecord], kind: str, options: DatasetOptions, log: BuildLog) -> list[ImageRecord]:
    kept = select_labelled_images(images, kind, options.unlabelled)
    log.changes["frames_taken_as_empty"] += sum(image.boxes is None for image in kept)
    log.changes["frames_unlabelled"] += len(images) - len(kept)
    return kept


def _to_samples(source: str, root: Location, images: list[ImageRecord]) -> list[DatasetSample]:
    unnumbered = [image.file for image in images if image.video is None or image.frame is None]
    inferred = infer_frame_positions(unnumbered, root)
    samples = []
    for image in images:
        if image.video is not None and image.frame is not None:
            name, video, position = f"{image.video}/{strip_suffix(image.file.name)}", image.video, image.frame
        else:
            name, video, position = inferred[image.file]
        video, boxes = image.video or video, image.boxes or []
        samples.append(DatasetSample(source, name, video, position, video, image.file, image.size, boxes, image.split))
    return samples
