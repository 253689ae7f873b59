"""Converts an annotation tool's boxes to a video's `labels` and `label_ranges`."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from fishray.formats.annotations import Annotations, Box, compute_frames_checksum
from fishray.formats.box_checks import check_frame_bounds, count_duplicate_boxes
from fishray.results.columns import to_box_columns
from fishray.results.labels import FrameNumbers, build_range_rows, read_imported, read_imported_settings, write_imported
from fishray.results.readers import VideoTimeline, read_covered_frames
from fishray.results.videos import Video
from fishray.schemas import SCHEMAS
from fishray.storage.archive import VIDEO_SUFFIXES
from fishray.storage.files import compute_digest

DeclaredFrames = FrameNumbers | Literal["all"] | None
_MAX_CHAPTER_GAP_S = 1.0
_NEAREST_TOLERANCE_FRAMES = 0.45  # as in `sample_frames`


@dataclass(frozen=True)
class VideoLabels:
    """Labels in the video's frame numbers and pixel coordinates."""

    timeline: VideoTimeline
    boxes: list[Box]
    covered_frames: FrameNumbers
    has_sequence_wide_ids: bool
    warnings: tuple[str, ...] = ()

    @property
    def video(self) -> Video:
        return self.timeline.video

    @cached_property
    def key(self) -> str:
        return compute_digest(self.boxes, self.covered_frames.tolist())


def align_to_video(timeline: VideoTimeline, annotations: Annotations, declared: DeclaredFrames) -> VideoLabels:
    """`declared` is the value of `--frames`: the fully labelled video frames. Raise ValueError on a mismatch."""
    video = timeline.video
    if not video.fps or not timeline.frame_count:
        raise ValueError(f"{video.video_id} could not be read, so its frames are unknown")
    if annotations.video_fps and not math.isclose(annotations.video_fps, video.fps, rel_tol=0.01):
        raise ValueError(
            f"it is for a video at {annotations.video_fps:g} fps (from the file or --fps), "
            f"but {video.video_id} has {video.fps:g} fps"
        )
    frame_map = _map_frames(timeline, annotations)
    box_frames = np.array([box.frame for box in annotations.boxes], np.int64)
    last_frame, file_frames = len(frame_map) - 1, annotations.covered_frames
    if annotations.covered_frames_checksum:
        file_frames = _find_exported_frames(timeline, annotations.covered_frames_checksum, declared)
    if len(box_frames) and box_frames.max() > last_frame:
        raise ValueError(f"it has a box in frame {box_frames.max()}, but {video.video_id} ends at frame {last_frame}")
    if file_frames is not None and file_frames.max(initial=0) > 1.01 * len(frame_map) + 2:
        raise ValueError(f"it runs to frame {file_frames[-1]}, but {video.video_id} ends at {last_frame}")
    scale_x, scale_y = _compute_scale(annotations.size, video)
    boxes = [
        box._replace(frame=frame, x1=box.x1 * scale_x, y1=box.y1 * scale_y, x2=box.x2 * scale_x, y2=box.y2 * scale_y)
        for box, frame in zip(annotations.boxes, frame_map[box_frames].tolist(), strict=True)
    ]
    covered_frames = _compute_covered_frames(frame_map, file_frames, box_frames, declared)
    if annotations.may_skip_frames and file_frames is None and declared is None:
        covered_frames = np.unique(frame_map[box_frames])
    warnings = [*annotations.warnings, *check_frame_bounds([box.corners for box in boxes], video.width, video.height)]
    if uncovered_count := int(np.isin(frame_map[box_frames], covered_frames, invert=True).sum()):
        warnings.append(f"{uncovered_count:,} box(es) are outside the fully labelled frames, and are not counted")
    if not annotations.from_fishray:
        if duplicate_count := count_duplicate_boxes(boxes):
            warnings.append(f"{duplicate_count:,} box(es) repeat another box of their frame, and count as two animals")
        if not boxes and declared is None:
            warnings.append(f"it holds no boxes, so {len(covered_frames):,} frame(s) count as having no animals")
    return VideoLabels(timeline, boxes, covered_frames, annotations.from_fishray, tuple(warnings))


def sample_nearest_frames(timeline: VideoTimeline, fps: float) -> FrameNumbers:
    """Return the frames that detection selects at `fps`: every n-th, or the nearest to each multiple of 1 / fps."""
    video_fps = timeline.video.fps or fps
    ratio = video_fps / fps
    if ratio < 1.01 or math.isclose(ratio, round(ratio), rel_tol=1e-5):
        return timeline.sample_frames_at_rate(fps)
    times_s = timeline.get_times_s(np.arange(timeline.frame_count)) + _NEAREST_TOLERANCE_FRAMES / video_fps
    return np.searchsorted(times_s * fps, np.arange(int(times_s[-1] * fps) + 1))


def store_labels(labels: VideoLabels, chapters: list[Video], source: str) -> None:
    results, video_id = labels.timeline.results, labels.video.video_id
    settings = {"imported_from": source, "import_key": labels.key}
    if not labels.has_sequence_wide_ids:
        labels = _renumber_conflicting_ids(labels, [video for video in chapters if video.video_id != video_id])
    ranges = build_range_rows(labels.video, labels.covered_frames) if len(labels.covered_frames) else None
    write_imported(results, video_id, _build_label_table(labels, source), ranges, settings)


def has_conflicting_labels(labels: VideoLabels) -> bool:
    settings = read_imported_settings(labels.timeline.results, "labels", labels.video.video_id)
    return settings is not None and settings.get("import_key") != labels.key


def _map_frames(timeline: VideoTimeline, annotations: Annotations) -> FrameNumbers:
    """Return the video frame for each frame number of the annotation file."""
    video = timeline.video
    if annotations.fps and annotations.uses_nearest_frames:
        return sample_nearest_frames(timeline, annotations.fps)
    if annotations.fps:
        return timeline.sample_frames_at_rate(annotations.fps)
    if annotations.counts_video_frames or not video.path.lower().endswith(VIDEO_SUFFIXES):
        return np.arange(timeline.frame_count)
    raise ValueError(f"it declares no frame rate; give --fps (if it numbers every frame, --fps {video.fps:.6g})")


def _find_exported_frames(timeline: VideoTimeline, checksum: str, declared: DeclaredFrames) -> FrameNumbers | None:
    """Return the analysed or labelled frames that have `checksum`. If neither do, `declared` is required."""
    for table in ("detections", "labels") if timeline.video.has_detections else ("labels",):
        if compute_frames_checksum(frames := read_covered_frames(timeline.results, table, timeline.video)) == checksum:
            return frames
    if declared is None:
        raise ValueError(
            "it was exported from other frames than those that are analysed or labelled here, and the comments that "
            "listed them were removed; give --frames"
        )
    return None


def _compute_scale(size: tuple[int, int] | None, video: Video) -> tuple[float, float]:
    """Return the x and y scale from `size` to the video's size: labels are often drawn on a downscaled copy."""
    if not size or not video.width or not video.height:
        return 1, 1
    scale_x, scale_y = video.width / size[0], video.height / size[1]
    if abs(scale_x / scale_y - 1) > 0.02:
        raise ValueError(f"its frames are {size[0]}×{size[1]}, but {video.video_id} is {video.width}×{video.height}")
    return scale_x, scale_y


def _compute_covered_frames(
    frame_map: FrameNumbers, file_frames: FrameNumbers | None, box_frames: FrameNumbers, declared: DeclaredFrames
) -> FrameNumbers:
    """Default to the frames from the first box to the last, because the others may be unlabelled."""
    if file_frames is not None:
        frame_map = frame_map[file_frames[file_frames < len(frame_map)]]
    elif declared is None and not len(box_frames):
        raise ValueError("it holds no boxes; if the video was watched and has no animals, add --frames all")
    elif declared is None:
        frame_map = frame_map[box_frames.min() : box_frames.max() + 1]
    return np.intersect1d(frame_map, declared) if isinstance(declared, np.ndarray) else np.unique(frame_map)


def _build_label_table(labels: VideoLabels, source: str) -> pa.Table:
    video = labels.video
    columns = to_box_columns(sorted(labels.boxes, key=lambda box: (box.frame, box.track_id or 0)))
    times_s = labels.timeline.get_times_s(np.array(columns["frame"], np.int64))
    constants = {
        "video_id": video.video_id,
        "sequence_id": video.sequence_id,
        "source": source,
        "detection_index": None,
    }
    times = {"time_s": times_s, "sequence_time_s": times_s + video.offset_s}
    columns |= {name: [value] * len(labels.boxes) for name, value in constants.items()}
    return pa.table(columns | times, SCHEMAS["labels"])


def _renumber_conflicting_ids(labels: VideoLabels, other_chapters: list[Video]) -> VideoLabels:
    """Tools restart ids in each file. Keep an id that another chapter uses only if the track continues there."""
    results = labels.timeline.results
    existing = _summarize_tracks(read_imported(results, "labels", video.video_id) for video in other_chapters)
    incoming = _summarize_tracks([_build_label_table(labels, "")]) if existing else {}
    conflicting = [
        key for key in sorted(incoming.keys() & existing) if not _is_same_track(incoming[key], existing[key])
    ]
    unused_ids = itertools.count(max([0, *incoming, *existing]) + 1)
    new_ids: dict[int | None, int] = dict(zip(conflicting, unused_ids, strict=False))
    boxes = [box._replace(track_id=new_ids.get(box.track_id, box.track_id)) for box in labels.boxes]
    return dataclasses.replace(labels, boxes=boxes)


def _summarize_tracks(tables: Iterable[pa.Table]) -> dict[int, dict]:
    rows = pa.concat_tables([SCHEMAS["labels"].empty_table(), *tables])
    spans = rows.group_by("track_id").aggregate([("sequence_time_s", "min_max"), ("class_name", "min")])
    return {row["track_id"]: row for row in spans.to_pylist() if row["track_id"] is not None}


def _is_same_track(left: dict, right: dict) -> bool:
    times = left["sequence_time_s_min_max"], right["sequence_time_s_min_max"]
    gap_s = max(span["min"] for span in times) - min(span["max"] for span in times)
    return gap_s <= _MAX_CHAPTER_GAP_S and left["class_name_min"] == right["class_name_min"]
