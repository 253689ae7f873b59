"""`fishray export csv` and `import csv`: tables as CSV files, and a sheet of boxes as labels or tracks."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from fishray.analysis.query import stream_query, write_query_result
from fishray.corrections.box_table import (
    AnalysedFrameIndex,
    BoxOrigin,
    BoxTable,
    build_box_columns,
    encode_frame_keys,
    is_in_sorted,
)
from fishray.errors import FishrayError, UsageError
from fishray.exchange.label_import import ImportedLabels, import_labels, read_annotations
from fishray.formats.annotations import Box
from fishray.formats.box_checks import check_frame_bounds
from fishray.formats.tabular.cells import match_class_name
from fishray.pipeline.open_results import open_results
from fishray.pipeline.refresh import refresh_counts
from fishray.results.database import VIEW_NAMES, to_name_list
from fishray.results.imported_tracks import find_imported_tracks, write_imported_tracks
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.transaction import mark_stale
from fishray.results.video_lookup import VideoResolver
from fishray.results.videos import Video, by_sequence, read_videos, reject_conflict
from fishray.schemas import SCHEMAS
from fishray.storage.location import Location, PathLike
from fishray.tracking.columns import assign_track_classes

# Exported only on request, because they often exceed a spreadsheet's row limit.
_PER_FRAME_TABLES = ("frames", "detections", "tracks", "corrected_tracks", "frame_counts", "telemetry")
SOURCE = "csv"


@dataclass(frozen=True)
class ImportedTracks:
    sequence_id: str
    boxes: int
    tracks: int
    left_out: int  # boxes in frames that were not analysed
    warnings: tuple[str, ...] = ()  # about rows and files that were not used, or that need checking


@dataclass(frozen=True)
class Predictions:
    chapters: list[Video]
    box_table: BoxTable  # only boxes in analysed frames, because no others are counted or displayed

    @classmethod
    def from_boxes(cls, results: Results, chapters: list[Video], boxes: dict[str, list[Box]]) -> Self:
        """`boxes` is keyed by video id. Raise ValueError if they do not match `chapters`."""
        frame_index, parts = AnalysedFrameIndex.from_results(results, chapters), []
        for chapter_index, video in enumerate(chapters):
            if video_boxes := boxes.get(video.video_id):
                parts.append(_build_box_table(frame_index, chapter_index, video_boxes))
        box_table = sum(parts, frame_index.make_annotations(np.empty(0, np.int64)))
        order = np.lexsort([box_table.track_ids, box_table.frame_keys])
        return cls(chapters, _unify_track_classes(box_table[order]))

    def store_tracks(self, results: Results) -> Location:
        columns = build_box_columns(self.box_table, self.chapters) | {"detection_index": pa.nulls(len(self.box_table))}
        columns["interpolated"] = self.box_table.origins == BoxOrigin.GAP_FILLED
        return write_imported_tracks(results, self.chapters, pa.table(columns), SOURCE)


def export_csv(
    results: PathLike, out: PathLike, *, tables: Iterable[str] = (), deployments: Iterable[str] = ()
) -> list[str]:
    """Write `out/<table>.csv` for each selected table.

    Args:
        results: The results directory.
        out: The output directory.
        tables: The table names; by default, every stored table that is not per frame.
        deployments: The deployments to export; by default, all.
    Returns:
        The written paths.
    Raises:
        UsageError: A table or deployment name is unknown.
    """
    store, deployments, paths = open_results(results), to_name_list(deployments), []
    for table in _select_tables(store, to_name_list(tables)):
        file = Location.from_path(out) / f"{table}.csv"
        with stream_query(results, f'FROM "{table}"', deployments=deployments) as batches:
            write_query_result(results, batches, file, "csv")
        paths.append(file.url)
    return paths


def import_csv(
    path: PathLike,
    out: PathLike,
    *,
    table: str = "labels",
    video: str | None = None,
    fps: float | None = None,
    frames: str | None = None,
    replace: bool = False,
) -> list[ImportedLabels] | list[ImportedTracks]:
    """Import CSV or xlsx files with one row per box. If any file is invalid, nothing is written.

    Args:
        path, out, video, fps, frames, replace: As in `import_cvat`. `fps` and `frames` apply only to labels.
        table: `labels` for ground truth, or `tracks` to replace the sequences' tracks until they are tracked again.
    Returns:
        One summary per video (labels) or per sequence (tracks).
    Raises:
        FishrayError: As in `import_viame`, or a row of `tracks` has no positive track id.
    """
    if table == "labels":
        return import_labels(SOURCE, Location.from_path(path), Results(out), video, fps, frames, replace)
    if table != "tracks":
        raise UsageError(f"--table must be labels or tracks, not '{table}'")
    if fps or frames:
        raise UsageError("--fps and --frames are for labels")
    return _import_tracks(Location.from_path(path), Results.existing(out), video)


def _select_tables(results: Results, tables: list[str]) -> list[str]:
    for table in tables:
        if table not in VIEW_NAMES:
            raise UsageError(f"there is no table '{table}'; the tables are {', '.join(VIEW_NAMES)}")
    default_tables = (table for table in SCHEMAS if table not in _PER_FRAME_TABLES)
    return tables or [table for table in default_tables if any((results.root / table).iter_children())]


def _build_box_table(frame_index: AnalysedFrameIndex, chapter_index: int, boxes: list[Box]) -> BoxTable:
    video, last_frame = frame_index.chapters[chapter_index], max(box.frame for box in boxes)
    if any(not box.track_id for box in boxes):
        raise ValueError("predictions need a track_id from 1 in every row")
    if (frame_count := video.frames_expected) and last_frame >= frame_count:
        raise ValueError(f"it has a box in frame {last_frame}, but {video.video_id} ends at {frame_count - 1}")
    frame_keys = encode_frame_keys(chapter_index, [box.frame for box in boxes])
    is_analysed = is_in_sorted(frame_keys, frame_index.frame_keys)
    if not (boxes := [box for box, is_kept in zip(boxes, is_analysed, strict=True) if is_kept]):
        raise ValueError(f"none of its boxes is in a frame of {video.video_id} that was analysed")
    only_class = video.class_names[0] if len(video.class_names) == 1 else None
    return frame_index.make_annotations(
        frame_index.find_steps(frame_keys[is_analysed]),
        track_ids=[box.track_id for box in boxes],
        boxes=[box.corners for box in boxes],
        scores=[np.nan if box.interpolated else 1 if box.score is None else box.score for box in boxes],
        class_names=[
            match_class_name(video.class_names, box.class_name) if box.class_name else only_class for box in boxes
        ],
        origins=[BoxOrigin.GAP_FILLED if box.interpolated else BoxOrigin.DETECTED for box in boxes],
    )


def _unify_track_classes(box_table: BoxTable) -> BoxTable:
    names = list(dict.fromkeys(box_table.class_names.tolist()))
    if len(names) < 2:
        return box_table
    tracks = np.unique(box_table.track_ids, return_inverse=True)[1]
    class_ids = list(map(names.index, box_table.class_names))
    voted = assign_track_classes(tracks, np.array(class_ids), np.nan_to_num(box_table.scores))
    return box_table.replace_columns(class_names=np.array(names, np.object_)[voted])


def _import_tracks(path: Location, results: Results, video: str | None) -> list[ImportedTracks]:
    parsed = read_annotations(SOURCE, path, video, None)
    for file in (file for file, annotations in parsed if not annotations.boxes):
        raise FishrayError(f"{file}: holds no boxes")
    with lock_results(results):
        videos, boxes, box_counts = read_videos(results), dict[str, dict[str, list[Box]]](), Counter[str]()
        names, sequences = VideoResolver(videos), by_sequence(videos)
        warnings = defaultdict[str, list[str]](list)
        for file, annotations in parsed:
            target = names.resolve_video(annotations.video_names, file.url)
            reject_conflict(target, file)
            if target.video_id in boxes.setdefault(target.sequence_id, {}):
                raise UsageError(f"{path} gives {target.video_id} twice; import one of them")
            boxes[target.sequence_id][target.video_id] = annotations.boxes
            box_counts[target.sequence_id] += len(annotations.boxes)
            try:
                outside = check_frame_bounds([box.corners for box in annotations.boxes], target.width, target.height)
            except ValueError as error:
                raise FishrayError(f"{file}: {error}") from None
            warnings[target.sequence_id] += [*annotations.warnings, *outside]
        try:
            aligned = {name: Predictions.from_boxes(results, sequences[name], rows) for name, rows in boxes.items()}
        except ValueError as error:
            raise FishrayError(f"{path}: {error}") from None
        previous_files = find_imported_tracks(results, sequences)
        mark_stale(results)
        for name, predictions in aligned.items():
            file = predictions.store_tracks(results)
            if previous_files.get(name, file) != file:
                previous_files[name].delete()
        refresh_counts(results, videos)
    tables = {name: predictions.box_table for name, predictions in aligned.items()}
    return [
        ImportedTracks(
            name, len(table), len(set(table.track_ids)), box_counts[name] - len(table), tuple(warnings[name])
        )
        for name, table in tables.items()
    ]
