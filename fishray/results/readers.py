"""Reads a video's stored boxes (tracks, labels or detections), counting shapes and frame times."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.counting.observations import Shape, parse_line, parse_regions
from fishray.errors import FishrayError, UsageError
from fishray.results.columns import expand_frame_ranges
from fishray.results.labels import FrameNumbers, is_labelled
from fishray.results.manifest import read_tracked_sequences
from fishray.results.store import Results, get_stored_settings
from fishray.results.video_lookup import VideoResolver, format_video_ids
from fishray.results.videos import Video
from fishray.schemas import NOT_AN_ANIMAL, STATIC_TRACK_IDS

TRACK_TABLES = ("corrected_tracks", "tracks")
BOX_TABLES = (*TRACK_TABLES, "labels", "detections")


def select_videos_with_boxes(results: Results, table: str, videos: Iterable[Video]) -> list[Video]:
    """Return the `videos` that `table` covers, including those without animals and excluding failed ones."""
    if table not in BOX_TABLES:
        raise UsageError(f"--table must be {', '.join(BOX_TABLES[:-1])} or {BOX_TABLES[-1]}, not '{table}'")
    if table == "labels":
        return [video for video in videos if results.get_file("labels", video.video_id).has_file()]
    tracked = read_tracked_sequences(results) if table != "detections" else None
    analysed = (video for video in videos if video.has_detections and video.frames_analysed)
    return [video for video in analysed if not tracked or video.sequence_id in tracked]


def require_boxes(results: Results, table: str, videos: Iterable[Video]) -> list[Video]:
    if not (selected := select_videos_with_boxes(results, table, videos)):
        name = "tracks" if table in TRACK_TABLES else table
        raise FishrayError(f"{results.root}: none of these videos has {name}; `fishray status` shows what was done")
    return selected


def choose_video(results: Results, table: str, videos: list[Video], name: str | None) -> Video:
    """Return the video called `name` or, without a name, the only video that `table` covers."""
    named = [VideoResolver(videos).resolve_video([name], str(results.root))] if name else videos
    video, *others = candidates = require_boxes(results, table, named)
    if others:
        raise UsageError(f"{results.root} holds several videos; name one with --video: {format_video_ids(candidates)}")
    if video.size_bytes is None:
        raise FishrayError(f"{video.video_id} was imported without its video file, so there is nothing to draw on")
    return video


def get_counted_table_name(results: Results, sequence_id: str) -> str:
    return "corrected_tracks" if results.get_file("corrected_tracks", sequence_id).has_file() else "tracks"


def get_static_track_ids(tracks: pa.Table) -> list[int]:
    """Return the IDs of the scenery in `tracks`, which is a stored file with any selection of its columns."""
    return get_stored_settings(tracks).get(STATIC_TRACK_IDS, [])


def read_animal_tracks(results: Results, table: str, sequence_id: str, columns: list[str] | None = None) -> pa.Table:
    """Read `tracks` or `corrected_tracks` without the scenery."""
    tracks = results.read_table(table, sequence_id, columns)
    static_ids = get_static_track_ids(tracks)
    return tracks.filter(~pc.field("track_id").isin(static_ids)) if static_ids else tracks


def read_box_rows(results: Results, table: str, video: Video, with_scenery: bool = False) -> pa.Table:
    """Return the rows sorted by frame. "corrected_tracks" is the counted tracks, with any edits and species."""
    stored_table = get_counted_table_name(results, video.sequence_id) if table == "corrected_tracks" else table
    key = video.sequence_id if table in TRACK_TABLES else video.video_id
    rows = results.read_table(stored_table, key) if with_scenery else read_animal_tracks(results, stored_table, key)
    rows = rows.filter((pc.field("video_id") == video.video_id) & pc.field("x1").is_valid()).sort_by("frame")
    return apply_stored_classes(results, video.sequence_id, rows) if table == "corrected_tracks" else rows


def apply_stored_classes(results: Results, sequence_id: str, boxes: pa.Table) -> pa.Table:
    if not results.get_file("track_classes", sequence_id).has_file():
        return boxes
    return apply_track_classes(boxes, results.read_table("track_classes", sequence_id, ["track_id", "class_name"]))


def apply_track_classes(boxes: pa.Table, track_classes: pa.Table) -> pa.Table:
    """Give each box its track's class, and drop those of no animal. An unnamed track keeps the detector's class."""
    rows = pc.index_in(boxes["track_id"], track_classes["track_id"].combine_chunks())
    names = pc.coalesce(track_classes["class_name"].take(rows), boxes["class_name"])
    boxes = boxes.set_column(boxes.column_names.index("class_name"), boxes.schema.field("class_name"), names)
    return boxes.filter(pc.not_equal(names, NOT_AN_ANIMAL).fill_null(True))


def read_covered_frames(results: Results, table: str, video: Video) -> FrameNumbers:
    """Return the frames in which no box means no animal: the analysed ones or, for labels, the fully labelled ones."""
    if table != "labels":
        return results.read_table("frames", video.video_id, ["frame"])["frame"].to_numpy()
    if not is_labelled(results, video):
        return np.empty(0, np.int64)
    return expand_frame_ranges(results.read_table("label_ranges", video.video_id))


def get_counting_shapes(deployments: list[dict], video: Video) -> tuple[list[Shape], Shape | None]:
    """Return the ignore regions and the counting line of the video's deployment, in pixels."""
    row = next((row for row in deployments if row["sequence_id"] == video.sequence_id), {})
    regions, line = parse_regions(row.get("ignore_regions")), parse_line(row.get("line"))
    size = video.width, video.height
    return [region.to_pixels(*size) for region in regions], line and line.to_pixels(*size)


@dataclass(frozen=True)
class VideoTimeline:
    """Maps frame numbers to times. The times of analysed frames are exact, even at a variable frame rate."""

    results: Results
    video: Video

    @property
    def frame_count(self) -> int:
        return self.video.frames_expected or 0

    def get_times_s(self, frames: FrameNumbers) -> NDArray[np.float64]:
        return np.interp(frames, *self._reference_points)

    def sample_frames_at_rate(self, fps: float) -> FrameNumbers:
        """Return the first frame at or after each multiple of `1 / fps` seconds, as annotation tools do."""
        ratio = (self.video.fps or fps) / fps
        if ratio < 0.99:
            raise ValueError(f"its {fps:g} frames a second are more than the video's {self.video.fps:g}")
        step = max(1, round(ratio))
        if ratio < 1 or abs(ratio / step - 1) < max(1e-4, 0.25 / self.frame_count):
            return np.arange(0, self.frame_count, step)
        frames, times_s = self._reference_points
        sampled = np.ceil(np.interp(np.arange(0, times_s[-1], 1 / fps), times_s, frames) - 1e-3).astype(np.int64)
        return sampled[sampled < self.frame_count]

    @cached_property
    def _reference_points(self) -> tuple[FrameNumbers, NDArray[np.float64]]:
        frames, times_s = np.zeros(1, np.int64), np.zeros(1)
        if self.video.has_detections and self.video.frames_analysed:
            analysed = self.results.read_table("frames", self.video.video_id, ["frame", "time_s"])
            frames, times_s = analysed["frame"].to_numpy(), analysed["time_s"].to_numpy()
        return np.r_[0, frames, self.frame_count], np.r_[0, times_s, self.video.duration_s or 0]
