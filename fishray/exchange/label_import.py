"""`fishray import viame`, `import cvat` and `import csv`: an annotation tool's boxes as labels."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from fishray.corrections.reviewed_labels import refresh_labels
from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.exchange import label_alignment
from fishray.exchange.label_alignment import DeclaredFrames, VideoLabels
from fishray.formats.annotations import Annotations, parse_fps, parse_frames
from fishray.formats.box_checks import reject_normalized_coordinates
from fishray.formats.box_csv import read_boxes
from fishray.formats.cvat import read_cvat
from fishray.formats.images import IMAGE_SUFFIXES
from fishray.formats.viame import read_viame
from fishray.pipeline.count import has_only_labels
from fishray.pipeline.refresh import refresh_counts
from fishray.results.manifest import Manifest
from fishray.results.readers import VideoTimeline
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.video_lookup import VideoResolver
from fishray.results.videos import Video, by_sequence, read_videos, reject_conflict, write_videos
from fishray.storage.archive import VIDEO_SUFFIXES
from fishray.storage.location import Location, PathLike

ParsedFiles = list[tuple[Location, Annotations]]  # one entry per video

_READERS: dict[str, tuple[Callable[[str], list[Annotations]], tuple[str, ...]]] = {
    "viame": (read_viame, (".csv",)),
    "cvat": (read_cvat, (".xml", ".zip")),
    "csv": (read_boxes, (".csv", ".xlsx")),
}


@dataclass(frozen=True)
class ImportedLabels:
    file: str
    video_id: str
    boxes: int
    tracks: int
    labelled_frames: int  # the number of fully labelled frames, from `first_frame` to `last_frame`
    first_frame: int | None
    last_frame: int | None
    warnings: tuple[str, ...] = ()  # about rows and files that were not used, or that need checking


def import_viame(
    path: PathLike,
    out: PathLike,
    *,
    video: str | None = None,
    fps: float | None = None,
    frames: str | None = None,
    replace: bool = False,
) -> list[ImportedLabels]:
    """Import VIAME CSV as labels. If any file is invalid, nothing is written.

    Args:
        path: A file, or a directory of files.
        out: The results directory.
        video: The video that the file labels; by default, the one that its metadata or file name identifies.
        fps: The rate at which the file numbers its frames, in frames per second.
        frames: The fully labelled video frames, such as "0-899" or "all"; by default, from the first box to the last.
        replace: Overwrite a video's existing, different labels.
    Returns:
        One summary per video.
    Raises:
        FishrayError: A file is invalid or does not match a video, or other labels exist and `replace` is false.
    """
    return import_labels("viame", Location.from_path(path), Results(out), video, fps, frames, replace)


def import_cvat(
    path: PathLike,
    out: PathLike,
    *,
    video: str | None = None,
    fps: float | None = None,
    frames: str | None = None,
    replace: bool = False,
) -> list[ImportedLabels]:
    """Import CVAT for video XML, or its zip, as labels. Arguments, return value and errors are as in `import_viame`.

    `frames` defaults to the task's frames. `fps` is the video's frame rate, needed only if `out` has no videos.
    """
    return import_labels("cvat", Location.from_path(path), Results(out), video, fps, frames, replace)


def import_labels(
    tool: str, path: Location, results: Results, video: str | None, fps: float | None, frames: str | None, replace: bool
) -> list[ImportedLabels]:
    declared = _parse_options(fps, frames)
    parsed = read_annotations(tool, path, video, fps)
    with lock_results(results):
        videos = {stored.video_id: stored for stored in read_videos(results)}
        added = _create_placeholder_videos(tool, parsed, declared) if all(map(has_only_labels, videos.values())) else {}
        videos |= added
        names = VideoResolver(videos.values())
        aligned = [(file, _align_annotations(results, names, file, content, declared)) for file, content in parsed]
        for file, labels in aligned:
            reject_conflict(labels.video, file)
        _reject_overwrites(aligned, replace)
        _store_import(results, [labels for _, labels in aligned], videos, tool, videos_changed=bool(added))
    return [_summarise_labels(file, labels) for file, labels in aligned]


def read_annotations(tool: str, path: Location, video: str | None, fps: float | None) -> ParsedFiles:
    parsed = [
        (file, _apply_options(annotations, video, fps)) for file, annotations in _iter_annotations(tool, path, fps)
    ]
    if len(parsed) > 1 and video:
        raise UsageError(f"--video names one video, but {path} holds the labels of {len(parsed)}")
    return parsed


def _parse_options(fps: float | None, frames: str | None) -> DeclaredFrames:
    try:
        if fps is not None:
            parse_fps(str(fps))
        return None if frames is None else "all" if frames == "all" else parse_frames(frames)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _iter_annotations(tool: str, path: Location, fps: float | None) -> Iterator[tuple[Location, Annotations]]:
    """Add each file's relative path as a video name: its directories distinguish cameras with equal file names."""
    read, suffixes = _READERS[tool]
    files, directory_warnings = _list_label_files(path, suffixes)
    for name, file in files.items():
        stem = PurePosixPath(name).with_suffix("").as_posix()
        contents = read_viame(file.url, fps) if tool == "viame" else read(file.url)
        for annotations in contents:
            try:
                reject_normalized_coordinates([box.corners for box in annotations.boxes])
            except ValueError as error:
                raise FishrayError(f"{file}: {error}") from None
            warnings, directory_warnings = annotations.warnings + directory_warnings, ()
            names = annotations.video_names + ((stem,) if len(contents) == 1 else ())
            yield file, dataclasses.replace(annotations, video_names=names or (stem,), warnings=warnings)


def _list_label_files(path: Location, suffixes: tuple[str, ...]) -> tuple[dict[str, Location], tuple[str, ...]]:
    """Return the label files by relative path, and a warning that lists any others except videos and images."""
    if not path.exists():
        raise FishrayError(f"{path}: no such file or directory")
    if path.get_info()["type"] != "directory":
        return {path.name: path}, ()
    # Office's lock files begin with ~$.
    names = [name for name in path.list_files_recursively() if "/." not in f"/{name}" and "~$" not in name]
    files, expected = {name: path / name for name in names if name.lower().endswith(suffixes)}, " or ".join(suffixes)
    if not files:
        raise FishrayError(f"{path}: holds no {expected} file")
    unread = [name for name in names if not name.lower().endswith((*suffixes, *VIDEO_SUFFIXES, *IMAGE_SUFFIXES))]
    warning = f"{len(unread):,} file(s) in {path} are not {expected} and were not read: {format_name_list(unread)}"
    return files, (warning,) if unread else ()


def _apply_options(annotations: Annotations, video: str | None, fps: float | None) -> Annotations:
    if video:
        annotations = dataclasses.replace(annotations, video_names=(video,))
    if fps and annotations.counts_video_frames:
        return dataclasses.replace(annotations, video_fps=fps)
    return dataclasses.replace(annotations, fps=fps or annotations.fps)


def _create_placeholder_videos(tool: str, parsed: ParsedFiles, declared: DeclaredFrames) -> dict[str, Video]:
    """Create one single-chapter video per file, so that labels can be counted and converted without video files."""
    videos = {}
    for file, annotations in parsed:
        name, fps = annotations.video_names[0], annotations.video_fps or annotations.fps
        if not fps:
            raise UsageError(f"{file}: does not give its frame rate, and --out holds no video that would; give --fps")
        last_covered = [] if annotations.covered_frames is None else annotations.covered_frames[-1:].tolist()
        last_frame = max([0, *last_covered, *(box.frame for box in annotations.boxes)])
        video = videos[name] = Video(
            name, file.url, name, model=tool, detect_key=tool, status="ok", fps=fps, frames_analysed=0
        )
        last_declared = int(declared.max(initial=0)) if isinstance(declared, np.ndarray) else 0
        video.frames_expected = max(math.ceil(last_frame * fps / (annotations.fps or fps) - 0.01), last_declared) + 1
        video.duration_s, (video.width, video.height) = video.frames_expected / fps, annotations.size or (None, None)
    return videos


def _align_annotations(
    results: Results, names: VideoResolver, file: Location, annotations: Annotations, declared: DeclaredFrames
) -> VideoLabels:
    video = names.resolve_video(annotations.video_names, file.url)
    try:
        return label_alignment.align_to_video(VideoTimeline(results, video), annotations, declared)
    except ValueError as error:
        raise FishrayError(f"{file}: {error}") from None


def _reject_overwrites(aligned: list[tuple[Location, VideoLabels]], replace: bool) -> None:
    sources: dict[str, Location] = {}
    for file, labels in aligned:
        video_id = labels.video.video_id
        if video_id in sources:
            raise UsageError(f"{sources[video_id]} and {file} both hold labels for {video_id}; import one of them")
        sources[video_id] = file
        if not replace and label_alignment.has_conflicting_labels(labels):
            raise UsageError(f"{file}: {video_id} has other labels already; add --replace to discard those")


def _store_import(
    results: Results, aligned: list[VideoLabels], videos: dict[str, Video], tool: str, videos_changed: bool
) -> None:
    sequences = by_sequence(videos.values())
    for labels in sorted(aligned, key=lambda labels: labels.video.chapter):
        label_alignment.store_labels(labels, sequences[labels.video.sequence_id], tool)
    if videos_changed or Manifest.from_results(results).count_settings.source == "labels":
        refresh_counts(results, list(videos.values()))
    else:
        refresh_labels(results, list(videos.values()))
    if videos_changed:
        write_videos(results, videos.values(), {"imported_from": tool})


def _summarise_labels(file: Location, labels: VideoLabels) -> ImportedLabels:
    track_ids = {box.track_id for box in labels.boxes} - {None}
    first, last = labels.covered_frames[[0, -1]].tolist() if len(labels.covered_frames) else (None, None)
    frame_count = len(labels.covered_frames)
    return ImportedLabels(
        file.url, labels.video.video_id, len(labels.boxes), len(track_ids), frame_count, first, last, labels.warnings
    )
