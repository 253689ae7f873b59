"""Reads a sequence's stored detections, camera motion and embeddings as the tracker's input columns."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.errors import FishrayError, format_name_list
from fishray.results.columns import collect_class_names, encode_class_names, stack_columns
from fishray.results.store import Results, get_stored_settings
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, MOTION_COLUMNS
from fishray.tracking.columns import SequenceDetections


@dataclass(frozen=True)
class ContiguousChapters:
    """Consecutive chapters without a gap, as input for the tracker. No track extends beyond them."""

    columns: SequenceDetections
    frames: pa.Table  # one row per step
    detection_indices: NDArray[np.int64]  # one value per box


def read_contiguous_chapters(
    results: Results, chapters: list[Video], with_embeddings: bool = False
) -> list[ContiguousChapters]:
    groups: list[list[Video]] = []
    for video in filter(lambda video: video.has_detections, chapters):
        if not groups or not _is_contiguous(groups[-1][-1], video):
            groups.append([])
        groups[-1].append(video)
    return [_read_chapters(results, videos, collect_class_names(chapters), with_embeddings) for videos in groups]


def find_videos_without_embeddings(results: Results, videos: Iterable[Video]) -> list[str]:
    stored_files = {file for file, _ in (results.root / "embeddings").iter_children()}
    video_ids = (video.video_id for video in videos if video.has_detections)
    return [video_id for video_id in video_ids if results.get_file("embeddings", video_id) not in stored_files]


def require_embeddings(results: Results, videos: Iterable[Video]) -> None:
    if missing := find_videos_without_embeddings(results, videos):
        raise FishrayError(
            f"{results.root}: the tracker has with_reid set, but no appearance is stored for "
            f"{format_name_list(missing)}; detect with `--set detect.reid_model=MODEL`, or leave with_reid off"
        )


def read_embeddings(results: Results, detections: dict[str, pa.Table]) -> NDArray[np.float32]:
    """Return one row per row of `detections` (by video ID), in order. A box without an embedding gets zeros."""
    columns = ["frame", "detection_index", "embedding"]
    tables = {video_id: results.read_table("embeddings", video_id, columns) for video_id in detections}
    dimensions = max(len(table["embedding"][0]) if len(table) else 0 for table in tables.values())
    embeddings, first_row = np.zeros((sum(map(len, detections.values())), dimensions), np.float32), 0
    for video_id, boxes in detections.items():
        vectors, rows = tables[video_id]["embedding"], _find_detection_rows(tables[video_id], boxes)
        if rows is None or np.any(pc.list_value_length(vectors).to_numpy() != dimensions):
            raise FishrayError(f"{results.get_file('embeddings', video_id)}: does not fit the detections of {video_id}")
        embeddings[first_row + rows] = pc.list_flatten(vectors).to_numpy().reshape(len(rows), dimensions)
        first_row += len(boxes)
    return embeddings


def _find_detection_rows(embeddings: pa.Table, detections: pa.Table) -> NDArray[np.int64] | None:
    """Return None if any embedding has no detection. `detection_index` counts within a frame."""
    frames, embedded_frames = detections["frame"].to_numpy(), embeddings["frame"].to_numpy()
    rows = np.searchsorted(frames, embedded_frames) + embeddings["detection_index"].to_numpy()
    return rows if np.all(rows < np.searchsorted(frames, embedded_frames, side="right")) else None


def _is_contiguous(previous: Video, video: Video) -> bool:
    has_same_size = (previous.width, previous.height) == (video.width, video.height)
    return previous.status == "ok" and video.chapter == previous.chapter + 1 and has_same_size


def _read_chapters(
    results: Results, videos: list[Video], class_names: list[str | None], with_embeddings: bool
) -> ContiguousChapters:
    box_columns = ["frame", "detection_index", *BOX_COLUMNS, "score", "class_name"]
    frame_tables = [results.read_table("frames", video.video_id) for video in videos]
    box_tables = {video.video_id: results.read_table("detections", video.video_id, box_columns) for video in videos}
    lengths = [len(frames) for frames in frame_tables]
    steps = [
        first_step + np.searchsorted(frames["frame"], boxes["frame"])
        for first_step, frames, boxes in zip(np.cumsum([0, *lengths]), frame_tables, box_tables.values(), strict=False)
    ]
    frames, boxes = pa.concat_tables(frame_tables), pa.concat_tables(box_tables.values())
    width, height = videos[0].width, videos[0].height
    columns = SequenceDetections(
        times_s=frames["time_s"].to_numpy() + np.repeat([video.offset_s for video in videos], lengths),
        camera_motion=stack_columns(frames, MOTION_COLUMNS).reshape(-1, 2, 3),
        steps=np.concatenate(steps),
        boxes=stack_columns(boxes, BOX_COLUMNS),
        scores=boxes["score"].to_numpy(),
        class_ids=encode_class_names(boxes["class_name"], class_names),
        frame_size=(width, height) if width and height else None,
        embeddings=read_embeddings(results, box_tables) if with_embeddings else None,
        step_s=get_stored_settings(frame_tables[0]).get("step_s"),
    )
    return ContiguousChapters(columns, frames, boxes["detection_index"].to_numpy())
