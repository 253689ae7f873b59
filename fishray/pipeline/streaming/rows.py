"""The rows that flow through the detection pipeline. One row is one task, and lists its work on one or more videos."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from fishray.pipeline.partition import Segment
from fishray.results.videos import Video
from fishray.schemas import SCHEMAS

_VIDEO = pa.struct([column.remove_metadata() for column in SCHEMAS["videos"]])
_SEGMENT = pa.struct(
    dict.fromkeys(("video_id", "path", "cache_key"), pa.string())
    | dict.fromkeys(("start", "stop", "frames_to_analyse"), pa.int64())
)
_WORK = pa.struct(
    {
        "video": _VIDEO,
        "is_replacement": pa.bool_(),
        "is_counted": pa.bool_(),
        "later_count": pa.int64(),
        "segments": pa.list_(_SEGMENT),
        "total_frames": pa.int64(),
        "backend": pa.string(),
        "errors": pa.list_(pa.string()),
        "small_box_counts": pa.list_(pa.int64()),
        "published": _VIDEO,
    }
)
_SCHEMA = pa.schema({"work": pa.list_(_WORK)})


@dataclass
class VideoWork:
    video: Video  # a job; it has no `duration_s` until it is scanned
    is_replacement: bool  # of stored results, which only the driver may replace, in a transaction
    is_counted: bool = True
    later_count: int = 0  # the counted videos that follow it in the run

    # Set by partitioning.
    segments: list[Segment] = field(default_factory=list)  # those of this task
    total_frames: int = 0  # to analyse, in all of the video's tasks

    # Set by detection.
    backend: str = ""
    errors: list[str] = field(default_factory=list)
    small_box_counts: list[int] = field(default_factory=lambda: [0, 0])  # small boxes, and all boxes
    published: Video | None = None  # the final row, if this task completed the video and wrote its tables


def encode_task(task: Iterable[VideoWork]) -> pa.Table:
    values = [
        vars(work)
        | {"video": vars(work.video), "published": work.published and vars(work.published)}
        | {"segments": list(map(vars, work.segments))}
        for work in task
    ]
    return pa.table([[values]], schema=_SCHEMA)


def decode_task(table: pa.Table) -> list[VideoWork]:
    return [
        VideoWork(
            **values
            | {"video": Video(**values["video"]), "published": values["published"] and Video(**values["published"])}
            | {"segments": [Segment(**segment) for segment in values["segments"]]}
        )
        for task in table["work"].to_pylist()
        for values in task
    ]
