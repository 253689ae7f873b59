"""Writes segment files, and merges those of a video into its tables."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.detector.postprocess import Boxes
from fishray.errors import DamagedFileError
from fishray.pipeline.detection_config import DetectionConfig
from fishray.pipeline.partition import Segment, find_frame_range, find_gaps
from fishray.results.checkpoints import compute_cache_key, get_segment_file
from fishray.results.columns import encode_class_names, stack_columns
from fishray.results.frame_reader import read_index
from fishray.results.store import Results, get_stored_settings, read_parquet, write_parquet
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, MOTION_COLUMNS, SCHEMAS
from fishray.storage.location import Location
from fishray.video.index import VideoIndex
from fishray.video.sampling import compute_frame_weights_s, sample_frames, select_probe_frames

# Frames and their boxes are in one file, so that a single atomic write commits the segment.
_SEGMENT_SCHEMA = pa.schema(
    {
        "frame": pa.int64(),
        "motion": pa.list_(pa.float32()),
        "corners": pa.list_(pa.float32()),
        "scores": pa.list_(pa.float32()),
        "class_ids": pa.list_(pa.int64()),
        "embeddings": pa.list_(pa.list_(pa.float16())),
    }
)


@dataclass(frozen=True)
class SegmentResult:
    segment: Segment
    backend: str
    error: str | None = None
    small_box_counts: tuple[int, int] = (0, 0)  # small boxes, and all boxes


@dataclass(frozen=True)
class AnalysedFrame:
    frame: int
    boxes: Boxes
    motion: NDArray[np.float32]
    embeddings: NDArray[np.float16]  # of the first `len(embeddings)` boxes


@dataclass(frozen=True)
class VideoFiles:
    tables: dict[str, pa.Table]  # empty if no frame was analysed
    settings: dict[str, Any]

    def write_tables(self, results: Results, video: Video) -> None:
        for name, table in self.tables.items():
            results.write_table(name, video.video_id, table, self.settings)

    def publish_tables(self, results: Results, video: Video) -> None:
        """Write the tables of a `video` that has no results yet."""
        self.write_tables(results, video)
        if "embeddings" not in self.tables:
            results.get_file("embeddings", video.video_id).delete()  # A killed run may have left one.


def has_all_segments(results: Results, job: Video, config: DetectionConfig, ranges: list[tuple[int, int]]) -> bool:
    return not _has_gaps(job, read_index(results, compute_cache_key(job)), config, ranges)


def _has_gaps(job: Video, index: VideoIndex, config: DetectionConfig, ranges: list[tuple[int, int]]) -> bool:
    return any(find_gaps(ranges, *find_frame_range(job, index, sample_frames(index, config.detect.fps))))


def build_video(
    results: Results, job: Video, config: DetectionConfig, ranges: list[tuple[int, int]], errors: list[str]
) -> tuple[Video, VideoFiles]:
    """Return the final row of `job`, and its tables, from the segment files of `ranges` and the others' `errors`."""
    cache_key, errors, segments = compute_cache_key(job), sorted(errors), {}
    for start, stop in ranges:
        file = get_segment_file(results, cache_key, start, stop)
        try:
            segments[start, stop] = read_parquet(file)
        except DamagedFileError as error:  # The next run detects its frames again.
            errors.append(str(error))
            file.delete()
    index = read_index(results, cache_key)
    if not errors and _has_gaps(job, index, config, ranges):
        errors.append("the file of a segment is damaged or missing")
    return _merge_segments(job, index, config, segments, errors)


def write_segment_file(file: Location, frames: list[AnalysedFrame], frames_decoded: int, backend: str) -> None:
    columns = {
        "frame": [frame.frame for frame in frames],
        "motion": [frame.motion.ravel() for frame in frames],
        "corners": [frame.boxes.corners.ravel() for frame in frames],
        "scores": [frame.boxes.scores for frame in frames],
        "class_ids": [frame.boxes.class_ids for frame in frames],
        "embeddings": [list(frame.embeddings) for frame in frames],
    }
    write_parquet(file, pa.table(columns, _SEGMENT_SCHEMA), {"frames_decoded": frames_decoded, "backend": backend})


def restore_segment_file(results: Results, row: Video, job: Video, config: DetectionConfig) -> None:
    """Turn the results of `row` into a segment file of `job`, which then detects only in the frames that they lack."""
    cache_key = compute_cache_key(job)
    if row.status != "ok" or job.status != "pending" or cache_key != compute_cache_key(row):
        return
    frames, boxes = (results.read_table(name, row.video_id) for name in ("frames", "detections"))

    def group_by_frame(rows: pa.Table, values: NDArray | pa.Array, width: int = 1) -> pa.ListArray:
        return pa.ListArray.from_arrays(
            width * np.append(np.searchsorted(rows["frame"], frames["frame"]), len(rows)), values
        )

    embeddings = (
        results.read_table("embeddings", row.video_id) if config.reid_sha256 else SCHEMAS["embeddings"].empty_table()
    )
    columns = {
        "frame": frames["frame"],
        "motion": group_by_frame(frames, stack_columns(frames, MOTION_COLUMNS).ravel(), len(MOTION_COLUMNS)),
        "corners": group_by_frame(boxes, stack_columns(boxes, BOX_COLUMNS).ravel(), len(BOX_COLUMNS)),
        "scores": group_by_frame(boxes, boxes["score"].to_numpy()),
        "class_ids": group_by_frame(boxes, encode_class_names(boxes["class_name"], row.class_names)),
        "embeddings": group_by_frame(embeddings, embeddings["embedding"].combine_chunks()),
    }
    index = read_index(results, cache_key)
    start, stop = find_frame_range(row, index, sample_frames(index, config.detect.fps))
    metadata = {"frames_decoded": stop - start, "backend": get_stored_settings(frames)["backends"][0]}
    write_parquet(get_segment_file(results, cache_key, start, stop), pa.table(columns).cast(_SEGMENT_SCHEMA), metadata)


def _merge_segments(
    video: Video,
    index: VideoIndex,
    config: DetectionConfig,
    segments: dict[tuple[int, int], pa.Table],
    errors: list[str],
) -> tuple[Video, VideoFiles]:
    """`segments` are the segment files by frame range, and `errors` come from the segments that have none."""
    tables = list(segments.values())
    metadata = [get_stored_settings(table) for table in tables]
    merged = _deduplicate_frames(pa.concat_tables([_SEGMENT_SCHEMA.empty_table(), *tables], promote_options="default"))
    decoded_count = max(sum(entry["frames_decoded"] for entry in metadata), 0)
    damaged_count = sum(stop - start for start, stop in segments) - decoded_count
    damage = f"{damaged_count} of {len(index.timestamps)} frames are damaged" if damaged_count else None
    error = "; ".join(filter(None, [index.fault, damage, *errors[:1]])) or None
    video = replace(video, error=error, retry=bool(errors), frames_decoded=decoded_count, frames_analysed=len(merged))
    if not len(merged):
        return replace(video, status="failed"), VideoFiles({}, {})
    sampling, frame_numbers = sample_frames(index, config.detect.fps), merged["frame"].to_numpy()
    probe_frames = sampling.frames[select_probe_frames(index, sampling, config.detect.scan_fps)]
    weights_s = compute_frame_weights_s(index, frame_numbers, probe_frames)
    frames = _build_frames_table(video, merged, index.get_times_s(frame_numbers), weights_s)
    settings = config.settings | {"model": video.model, "backends": sorted({entry["backend"] for entry in metadata})}
    if len(probe_frames) < len(sampling.frames):
        settings["step_s"] = float(np.median(np.diff(sampling.times_s)))
    outputs = {"frames": frames, "detections": _build_detections_table(video, merged, frames)}
    outputs |= {"embeddings": _build_embeddings_table(merged, frames)} if config.reid_sha256 else {}
    return replace(video, status="partial" if error else "ok"), VideoFiles(outputs, settings)


def _deduplicate_frames(merged: pa.Table) -> pa.Table:
    """Sort by frame. Adaptively sampled segments overlap, so of duplicate rows keep one that has camera motion."""
    frames, lacks_motion = merged["frame"].to_numpy(), np.isnan(_flatten_column(merged, "motion")[::6])
    order = np.lexsort([lacks_motion, frames])
    return merged.take(order[np.diff(frames[order], prepend=-1) > 0])


def _flatten_column(table: pa.Table, column: str) -> NDArray:
    return pc.list_flatten(table[column]).to_numpy()


def _build_frames_table(video: Video, merged: pa.Table, times_s: NDArray, weights_s: NDArray) -> pa.Table:
    motion = (pa.array(values, mask=np.isnan(values)) for values in _flatten_column(merged, "motion").reshape(-1, 6).T)
    return pa.table(
        {
            "video_id": pa.repeat(video.video_id, len(merged)),
            "frame": merged["frame"],
            "time_s": times_s,
            "weight_s": weights_s,
            **dict(zip(MOTION_COLUMNS, motion, strict=True)),
        }
    )


def _build_box_keys(per_frame_lists: pa.ChunkedArray, frames: pa.Table) -> dict[str, Any]:
    rows = np.repeat(np.arange(len(frames)), pc.list_value_length(per_frame_lists))
    keys = {name: frames[name].take(rows) for name in ("video_id", "frame", "time_s")}
    return keys | {"detection_index": np.arange(len(rows)) - np.searchsorted(rows, rows)}


def _build_embeddings_table(merged: pa.Table, frames: pa.Table) -> pa.Table:
    embeddings = merged["embeddings"]
    return pa.table(_build_box_keys(embeddings, frames) | {"embedding": pc.list_flatten(embeddings)})


def _build_detections_table(video: Video, merged: pa.Table, frames: pa.Table) -> pa.Table:
    return pa.table(
        {
            **_build_box_keys(merged["scores"], frames),
            **dict(zip(BOX_COLUMNS, _flatten_column(merged, "corners").reshape(-1, 4).T, strict=True)),
            "score": _flatten_column(merged, "scores"),
            "class_name": pa.array(video.class_names, pa.string()).take(_flatten_column(merged, "class_ids")),
        }
    )
