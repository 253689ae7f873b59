"""Reads and writes the `videos` table as `Video` objects."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from itertools import repeat
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from fishray.errors import DamagedFileError, UsageError
from fishray.results.store import Results, encode_parquet, read_parquet, write_encoded_table
from fishray.schemas import SCHEMAS

VideoStatus = Literal["ok", "partial", "failed", "pending", "skipped"]
UpdateStatus = Literal["pending", "failed", "unreadable", "conflict"]


class Interval(NamedTuple):
    """Times within one video. The default is the whole video."""

    start_s: float = 0.0
    end_s: float = math.inf

    def join(self, other: "Interval | None") -> "Interval":
        """Return the shortest interval that holds both."""
        return Interval(min(self.start_s, other.start_s), max(self.end_s, other.end_s)) if other else self


@dataclass
class Video:
    """One row of `videos`. `SCHEMAS["videos"]` describes the fields."""

    video_id: str
    path: str
    sequence_id: str = ""
    chapter: int = 1
    offset_s: float = 0.0
    status: VideoStatus = "pending"
    error: str | None = None
    retry: bool = False
    width: int | None = None
    height: int | None = None
    fps: float | None = None
    duration_s: float | None = None
    frames_expected: int | None = None
    frames_decoded: int | None = None
    frames_analysed: int | None = None
    model: str | None = None
    class_names: list[str | None] = field(default_factory=list)  # None is the class of unclassified boxes
    size_bytes: int | None = None
    file_stamp: str | None = None
    content_hash: str | None = None
    detect_key: str | None = None
    content_samples: list[str] | None = None
    update_status: UpdateStatus | None = None
    update_error: str | None = None
    creation_time: str | None = None
    timecode: str | None = None
    index_version: int | None = None
    analysed_start_s: float | None = None
    analysed_end_s: float | None = None

    @property
    def interval(self) -> Interval:
        """The time that was analysed or, for a `pending` video, is to be."""
        return Interval(self.analysed_start_s or 0.0, self.analysed_end_s or math.inf)

    @interval.setter
    def interval(self, interval: Interval) -> None:
        self.analysed_start_s = interval.start_s or None
        self.analysed_end_s = interval.end_s if interval.end_s < math.inf else None

    @property
    def has_skipped_frames(self) -> bool:
        return self.status == "skipped" or (self.has_detections and self.interval != Interval())

    def lacks_frames(self, needed: Interval | None) -> bool:
        """Return whether detection skipped some of the time `needed`."""
        if not needed or not self.has_skipped_frames:
            return False
        return self.status == "skipped" or needed.join(self.interval) != self.interval

    @property
    def has_detections(self) -> bool:
        return self.status in ("ok", "partial")

    @property
    def has_error(self) -> bool:
        return self.status in ("partial", "failed") or bool(self.update_error)

    @property
    def is_intact(self) -> bool:
        """Whether a run has finished it without finding damage."""
        return self.status in ("ok", "skipped")

    @property
    def is_pending(self) -> bool:
        """Whether it awaits detection, for the first time or again."""
        return "pending" in (self.status, self.update_status)

    @property
    def config_key(self) -> str:
        """`detect_key` without the frame rate that it has for a directory of frames."""
        return (self.detect_key or "").partition("@")[0]


def read_videos(results: Results) -> list[Video]:
    """Return the rows of the `videos` table of `results`, from its backup if need be, or [] if there is neither."""
    try:
        table = results.read_table("videos")
    except DamagedFileError:
        if not results.is_initialised:
            return []
        table = read_parquet(results.videos_backup if results.videos_backup.has_file() else results.get_file("videos"))
    # Positional arguments are three times as fast. The columns that earlier formats lack all default to None.
    names = (each.name for each in fields(Video))
    return list(
        map(Video, *(table[name].to_pylist() if name in table.column_names else repeat(None) for name in names))
    )


def write_videos(results: Results, videos: Iterable[Video], settings: Mapping[str, Any]) -> None:
    table = pa.Table.from_pylist(list(map(vars, sorted(videos, key=lambda video: video.video_id))), SCHEMAS["videos"])
    content = encode_parquet(table, settings)
    results.confirm_lease()
    for file in (results.get_file("videos"), results.videos_backup):  # No other file tells what each detection is of.
        write_encoded_table(file, content)


def reject_conflict(video: Video, source: object) -> None:
    """Refuse to import boxes from `source` for a name that stands for two recordings."""
    if video.update_status == "conflict":
        raise UsageError(f"{source}: two recordings have been named {video.video_id}; settle that conflict first")


def by_sequence(videos: Iterable[Video]) -> dict[str, list[Video]]:
    """Group `videos` by sequence ID. Each list is sorted by chapter."""
    sequences: dict[str, list[Video]] = {}
    for video in sorted(videos, key=lambda video: (video.sequence_id, video.chapter)):
        sequences.setdefault(video.sequence_id, []).append(video)
    return sequences


def describe_missing_chapters(missing: list[int], sequence_id: str, videos: Iterable[Video]) -> str:
    last = max((video.chapter for video in videos if video.sequence_id == sequence_id), default=missing[-1] + 1)
    gaps = ", ".join(str(chapter) for chapter in missing if chapter < last)
    descriptions = [f"chapter {gaps}"] if gaps else []
    if missing[-1] > last:
        descriptions.append(f"chapter {missing[-1]}, which probably exists: chapter {last} has the camera's split size")
    return " and ".join(descriptions)
