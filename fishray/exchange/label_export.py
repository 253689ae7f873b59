"""`fishray export viame`, `export cvat` and `export coco`: boxes in the formats of annotation tools."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

import numpy as np

from fishray.errors import FishrayError, UsageError
from fishray.exchange.label_alignment import sample_nearest_frames
from fishray.formats.annotations import Annotations
from fishray.formats.coco import CocoVideo, write_coco
from fishray.formats.cvat import format_cvat
from fishray.formats.viame import format_viame
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.results.columns import collect_class_names, to_boxes
from fishray.results.database import select_deployment_videos, to_name_list
from fishray.results.frame_reader import FrameReader
from fishray.results.labels import FrameNumbers
from fishray.results.readers import VideoTimeline, read_box_rows, read_covered_frames, require_boxes
from fishray.results.run_records import validate_outside_archive
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.storage.files import stage_file
from fishray.storage.location import Location, PathLike
from fishray.video.encode import encode_image

_JPEG_QUALITY = 95


def export_viame(
    results: PathLike,
    out: PathLike,
    *,
    table: str = "corrected_tracks",
    deployments: Iterable[str] = (),
    replace: bool = False,
) -> list[str]:
    """Write `out/<video>.csv` in VIAME CSV for each video that has `table`.

    Args:
        results: The results directory.
        out: The output directory.
        table: `corrected_tracks` (the tracks with any edits from review), the model's `tracks`, `labels` or
            `detections`.
        deployments: The deployments to export; by default, all.
        replace: Overwrite an existing file with different content, which may contain corrections.
    Returns:
        The written paths.
    Raises:
        FishrayError: No selected video has `table`, or a different file exists and `replace` is false.
    """
    return _export_files(open_results(results), out, table, deployments, replace, ".csv")


def export_cvat(
    results: PathLike,
    out: PathLike,
    *,
    table: str = "corrected_tracks",
    deployments: Iterable[str] = (),
    replace: bool = False,
) -> list[str]:
    """Write `out/<video>.xml` in CVAT for video 1.1. Arguments, return value and errors are as in `export_viame`."""
    return _export_files(open_results(results), out, table, deployments, replace, ".xml")


def export_coco(
    results: PathLike,
    out: PathLike,
    *,
    table: str = "corrected_tracks",
    deployments: Iterable[str] = (),
    images: bool = False,
    progress: Progress = ignore_progress,
) -> str:
    """Write `out/annotations.json` in COCO format, with one image entry per analysed or fully labelled frame.

    Args:
        results, out, table, deployments: As in `export_viame`.
        images: Also write the frames to `out/images` as JPEG.
        progress: A callback that is called once per video.
    Returns:
        The path of `annotations.json`.
    Raises:
        FishrayError: No selected video has `table`, no frame is fully labelled, or images would be in the archive.
    """
    store, directory = open_results(results), Location.from_path(out)
    if images:
        validate_outside_archive(store, directory)
    videos = require_boxes(store, table, select_deployment_videos(store, to_name_list(deployments)))
    if not any(len(read_covered_frames(store, table, video)) for video in videos):
        raise FishrayError(f"{store.root}: no frame is fully labelled; COCO treats unlabelled animals as absent")

    def iter_videos() -> Iterator[CocoVideo]:
        for done_count, video in enumerate(videos):
            progress("Exporting", "videos", done_count, len(videos))
            yield _build_coco_video(store, table, video, directory / "images", write_images=images)

    with stage_file(directory / "annotations.json") as temporary_file, temporary_file.open("wb") as file:
        write_coco(file, iter_videos(), () if table == "labels" else collect_class_names(videos))
    return (directory / "annotations.json").url


def build_output_path(directory: Location, video: Video, suffix: str) -> Location:
    """Sanitize `video_id`, which may come from an imported file, so that the path stays inside `directory`."""
    parts = PurePosixPath(video.video_id.replace("\\", "/").lstrip("/")).parts
    return directory / ("/".join("__" if part == ".." else part for part in parts) + suffix)


def _export_files(
    results: Results, out: PathLike, table: str, deployments: Iterable[str], replace: bool, suffix: str
) -> list[str]:
    directory, paths = Location.from_path(out), []
    for video in require_boxes(results, table, select_deployment_videos(results, to_name_list(deployments))):
        file, annotations = build_output_path(directory, video, suffix), _read_annotations(results, table, video)
        if suffix == ".xml":
            content = format_cvat(annotations, video.frames_expected or 0)
        else:
            content = format_viame(_renumber_sampled_frames(annotations, VideoTimeline(results, video)))
        if not replace and file.exists() and file.read() != content:
            raise UsageError(f"{file} already exists with different content; add --replace to overwrite it")
        file.write(content)
        paths.append(file.url)
    return paths


def _read_annotations(results: Results, table: str, video: Video) -> Annotations:
    return Annotations(
        to_boxes(read_box_rows(results, table, video)),
        read_covered_frames(results, table, video),
        video_names=(video.video_id,),
        size=(video.width, video.height) if video.width and video.height else None,
        fps=video.fps,
        video_fps=video.fps,
    )


def _renumber_sampled_frames(annotations: Annotations, timeline: VideoTimeline) -> Annotations:
    """If the frames were sampled at a constant rate, number them at that rate, so that boxes do not flicker in DIVE."""
    covered = np.empty(0, np.int64) if annotations.covered_frames is None else annotations.covered_frames
    box_frames = np.array([box.frame for box in annotations.boxes], np.int64)
    frames = np.union1d(covered, box_frames)
    if not (fps := _find_sampling_rate(frames, timeline)):
        return annotations
    indices = np.searchsorted(frames, box_frames).tolist()
    boxes = [box._replace(frame=index) for box, index in zip(annotations.boxes, indices, strict=True)]
    return dataclasses.replace(annotations, boxes=boxes, covered_frames=np.searchsorted(frames, covered), fps=fps)


def _find_sampling_rate(frames: FrameNumbers, timeline: VideoTimeline) -> float | None:
    """Return a rate below the video's from which the import computes exactly `frames`."""
    video_fps = timeline.video.fps
    if not video_fps or not 2 < len(frames) < timeline.frame_count or frames[0]:
        return None
    mean_fps = (len(frames) - 1) / float(timeline.get_times_s(frames[-1:])[0])
    rates = [video_fps / int(frames[1]), *(round(mean_fps, decimals) for decimals in range(4))]
    lower_rates = (fps for fps in rates if 0 < fps < video_fps)
    return next((fps for fps in lower_rates if np.array_equal(sample_nearest_frames(timeline, fps), frames)), None)


def _build_coco_video(results: Results, table: str, video: Video, directory: Location, write_images: bool) -> CocoVideo:
    frames = read_covered_frames(results, table, video).tolist()
    files = {frame: build_output_path(directory, video, f"/{frame:06}.jpg") for frame in frames}
    if write_images and files:
        files = dict(_write_images(FrameReader(results, video), files))
    names = {frame: file.url.removeprefix(f"{directory}/") for frame, file in files.items()}
    boxes = to_boxes(read_box_rows(results, table, video))
    return CocoVideo(video.video_id, video.sequence_id, video.width, video.height, video.fps, names, boxes)


def _write_images(reader: FrameReader, files: dict[int, Location]) -> Iterator[tuple[int, Location]]:
    """Write and yield the frames of `files` that can be decoded."""
    for frame, pixels in reader.iter_frames(min(files), max(files) + 1):
        if frame in files:
            files[frame].write(encode_image(pixels, "jpeg", _JPEG_QUALITY))
            yield frame, files[frame]
