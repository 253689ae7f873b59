"""Columnar tables of a sequence's tracker boxes and review annotations, and their conversion from and to Arrow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from fishray.results.columns import stack_columns
from fishray.results.edit_log import ANNOTATION_SCHEMA, ORIGINAL_BOX_COLUMNS
from fishray.results.frame_reader import FrameReader
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS

IntArray = NDArray[np.int64]
TRACKER_BOX_ID, UNSAVED_ID = 0, -1  # reserved annotation IDs: a tracker box, and an annotation that no edit stores yet
_FRAME_KEYS_PER_CHAPTER = 2**32


class AnnotationKind(IntEnum):
    """Edit logs store the values of this and of `BoxOrigin`, so they must not change."""

    ANIMAL = 0
    NO_BOX = 1  # deletes one box of a correct track
    FALSE_TRACK = 2
    REVIEWED_FRAME = 3  # has no box; states that every animal in the frame is annotated


class BoxOrigin(IntEnum):
    DETECTED = 0
    GAP_FILLED = 1  # interpolated by the tracker
    DRAWN = 2
    BETWEEN = 3  # interpolated between annotations
    STATIC = 4  # detected, in a track that the tracker took for scenery


@dataclass(frozen=True)
class BoxTable:
    """Columnar box table. `frame_keys` is `chapter_index * 2**32 + frame` and sorts frames across a sequence."""

    frame_keys: IntArray
    spans: IntArray  # frames covered: the distance to the next analysed frame when the row was created
    times_s: NDArray[np.float64]  # sequence time
    track_ids: IntArray
    boxes: NDArray[np.float32]
    original_boxes: NDArray[np.float32]  # the tracker box that the annotation replaces, or NaN
    scores: NDArray[np.float32]
    class_names: NDArray[np.object_]
    kinds: NDArray[np.int8]
    origins: NDArray[np.int8]
    checked: NDArray[np.bool_]  # confirmed by a reviewer; otherwise the row only preserves the tracker's box
    exclusive: NDArray[np.bool_]  # the boxes that overlapped it were stored too, so any other is a duplicate of it
    annotation_ids: IntArray

    @classmethod
    def from_frame_keys(cls, frame_keys: IntArray, times_s: NDArray[np.float64], **columns: Any) -> Self:
        """Create rows that default to newly drawn annotations. A scalar in `columns` is broadcast."""
        no_box = np.full(4, np.nan, np.float32)
        defaults: dict[str, Any] = {"boxes": no_box, "original_boxes": no_box, "scores": np.float32(np.nan)}
        defaults |= {"spans": np.int64(1), "track_ids": np.int64(0), "annotation_ids": np.int64(UNSAVED_ID)}
        defaults |= {"kinds": np.int8(AnnotationKind.ANIMAL), "origins": np.int8(BoxOrigin.DRAWN)}
        defaults |= {"class_names": np.array(None), "checked": np.True_, "exclusive": np.False_}
        arrays = {name: np.broadcast_to(value, (len(frame_keys), *np.shape(value))) for name, value in defaults.items()}
        return cls(frame_keys, times_s=times_s, **arrays).replace_columns(**columns)

    def __len__(self) -> int:
        return len(self.frame_keys)

    def __getitem__(self, rows: NDArray | slice) -> Self:
        if isinstance(rows, slice):
            return type(self)(**{name: column[rows] for name, column in vars(self).items()})
        rows = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return type(self)(**{name: column.take(rows, 0) for name, column in vars(self).items()})

    def __add__(self, other: "BoxTable") -> Self:
        return type(self)(**{name: np.concatenate([column, vars(other)[name]]) for name, column in vars(self).items()})

    def replace_columns(self, **columns: Any) -> Self:
        """Cast and broadcast each of `columns` to the type and shape of the column that it replaces."""
        arrays = {name: np.asarray(values, vars(self)[name].dtype) for name, values in columns.items()}
        return replace(self, **{name: np.broadcast_to(array, vars(self)[name].shape) for name, array in arrays.items()})

    def sort_by_frame(self) -> Self:
        return self[np.argsort(self.frame_keys, kind="stable")]

    def find_frame_slice(self, first_key: int, last_key: int) -> slice:
        """Return the rows from `first_key` to `last_key` inclusive. The table must be sorted by frame."""
        return slice(*np.searchsorted(self.frame_keys, [first_key, last_key + 1]))

    @property
    def is_animal(self) -> NDArray[np.bool_]:
        return self.kinds == AnnotationKind.ANIMAL

    @property
    def is_scenery(self) -> NDArray[np.bool_]:
        """Such a box is offered in review, and is in no table until a reviewer accepts it."""
        return (self.origins == BoxOrigin.STATIC) & ~self.checked


@dataclass(frozen=True)
class AnalysedFrameIndex:
    """A sequence's analysed frames, sorted. A step is an index into these arrays."""

    chapters: list[Video]
    frame_keys: IntArray
    spans: IntArray
    times_s: NDArray[np.float64]  # time within the video file
    weights_s: NDArray[np.float64]

    @classmethod
    def from_results(cls, results: Results, chapters: list[Video]) -> Self:
        arrays = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))]
        for chapter_index, video in enumerate(chapters):
            if video.has_detections and video.frames_analysed:
                columns = results.read_table("frames", video.video_id, ["frame", "time_s", "weight_s"]).columns
                frames, times_s, weights_s = (column.to_numpy() for column in columns)
                spans = np.diff(frames, append=max(video.frames_expected or 0, frames[-1] + 1))
                spans = np.minimum(spans, 2 * int(np.median(spans)))  # A longer span is a gap in the analysis.
                arrays.append((encode_frame_keys(chapter_index, frames), spans, times_s, weights_s))
        return cls(chapters, *map(np.concatenate, zip(*arrays, strict=True)))

    @classmethod
    def from_video_files(cls, results: Results, chapters: list[Video], fps: float) -> Self:
        """Select frames at about `fps` from `chapters`, which no model has analysed."""
        arrays = []
        for chapter_index, video in enumerate(chapters):
            if video.fps and video.frames_expected:
                stride = max(1, round(video.fps / fps))
                frames = np.arange(0, video.frames_expected, stride)
                times_s, spans = FrameReader(results, video).index.get_times_s(frames), np.full_like(frames, stride)
                arrays.append((encode_frame_keys(chapter_index, frames), spans, times_s, spans / video.fps))
        return cls(chapters, *map(np.concatenate, zip(*arrays, strict=True)))

    def __len__(self) -> int:
        return len(self.frame_keys)

    @cached_property
    def sequence_times_s(self) -> NDArray[np.float64]:
        return self.times_s + _get_chapter_offsets_s(self.chapters, self.frame_keys)

    def slice_steps(self, start: int, stop: int) -> Self:
        arrays = {name: getattr(self, name)[start:stop] for name in ("frame_keys", "spans", "times_s", "weights_s")}
        return replace(self, **arrays)

    def find_steps(self, frame_keys: IntArray) -> IntArray:
        return np.searchsorted(self.frame_keys, frame_keys)

    def make_annotations(self, steps: IntArray, **columns: Any) -> BoxTable:
        frame_keys, times_s = self.frame_keys[steps], self.sequence_times_s[steps]
        return BoxTable.from_frame_keys(frame_keys, times_s, spans=self.spans[steps], **columns)


def encode_frame_keys(chapter_indices: ArrayLike, frames: ArrayLike) -> IntArray:
    return np.asarray(chapter_indices, np.int64) * _FRAME_KEYS_PER_CHAPTER + np.asarray(frames, np.int64)


def decode_frame_keys(frame_keys: IntArray) -> tuple[IntArray, IntArray]:
    """Return (chapter indices, frame numbers)."""
    return np.divmod(frame_keys, _FRAME_KEYS_PER_CHAPTER)


def is_in_sorted(values: IntArray, sorted_values: IntArray) -> NDArray[np.bool_]:
    """Equivalent to `np.isin`, without its sort."""
    if not len(sorted_values):
        return np.zeros(len(values), np.bool_)
    return sorted_values.take(np.searchsorted(sorted_values, values), mode="clip") == values


def concatenate_ranges(starts: IntArray, stops: IntArray) -> IntArray:
    """Concatenate `np.arange(start, stop)` for each pair."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def find_consecutive_runs(numbers: IntArray) -> IntArray:
    """Return a (start, stop) row for each run of consecutive values in the sorted, unique `numbers`."""
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    return np.column_stack([np.r_[numbers[:1], numbers[breaks + 1]], np.r_[numbers[breaks], numbers[-1:]] + 1])


def convert_to_box_table(table: pa.Table, chapters: list[Video]) -> BoxTable:
    """Convert rows of `tracks` or `labels` to tracker boxes, sorted by frame. A NULL `track_id` becomes -1."""
    chapter_indices = pc.index_in(table["video_id"], pa.array([video.video_id for video in chapters]))
    if chapter_indices.null_count:  # A concurrent run is replacing these rows.
        return convert_to_box_table(table.filter(chapter_indices.is_valid()), chapters)
    frame_keys = encode_frame_keys(chapter_indices.to_numpy(), table["frame"].to_numpy())
    boxes = stack_columns(table, BOX_COLUMNS)
    converted = BoxTable.from_frame_keys(
        frame_keys,
        table["sequence_time_s"].to_numpy(),
        track_ids=table["track_id"].fill_null(-1).to_numpy(),
        boxes=boxes,
        original_boxes=boxes,
        scores=table["score"].to_numpy(),
        class_names=_to_object_array(table["class_name"]),
        origins=np.where(table["interpolated"].to_numpy(), BoxOrigin.GAP_FILLED, BoxOrigin.DETECTED),
        checked=False,
        annotation_ids=TRACKER_BOX_ID,
    )
    return converted if (frame_keys[1:] >= frame_keys[:-1]).all() else converted.sort_by_frame()


def build_box_columns(table: BoxTable, chapters: list[Video]) -> dict[str, Any]:
    """Return the Arrow columns that all stored tables of boxes have in common."""
    chapter_indices, frames = decode_frame_keys(table.frame_keys)
    return {
        "sequence_id": pa.repeat(chapters[0].sequence_id, len(table)),
        "track_id": table.track_ids,
        "sequence_time_s": table.times_s,
        "video_id": pa.array([video.video_id for video in chapters]).take(chapter_indices),
        "frame": frames,
        "time_s": (table.times_s - _get_chapter_offsets_s(chapters, table.frame_keys)).round(9),
        **dict(zip(BOX_COLUMNS, np.ascontiguousarray(table.boxes.T), strict=True)),
        "score": pa.array(table.scores, mask=np.isnan(table.scores)),
        "class_name": pa.array(np.ascontiguousarray(table.class_names), pa.string()),
    }


def decode_annotations(rows: pa.Table, chapters: list[Video], video_keys: Mapping[str, str]) -> BoxTable:
    """Convert `rows` of an edit log to a table that is sorted by frame."""
    chapter_indices = pc.index_in(rows["video"], pa.array([video_keys[video.video_id] for video in chapters]))
    frame_keys = encode_frame_keys(chapter_indices.to_numpy(), rows["frame"].to_numpy())
    return BoxTable.from_frame_keys(
        frame_keys,
        rows["time_s"].to_numpy() + _get_chapter_offsets_s(chapters, frame_keys),
        boxes=stack_columns(rows, BOX_COLUMNS),
        original_boxes=stack_columns(rows, ORIGINAL_BOX_COLUMNS),
        class_names=_to_object_array(rows["class_name"]),
        checked=rows["checked"].to_numpy(),
        exclusive=rows["exclusive"].fill_null(False).to_numpy(),
        kinds=rows["verdict"].to_numpy(),
        annotation_ids=rows["mark_id"].to_numpy(),
        **{f"{name}s": rows[name].to_numpy() for name in ("span", "track_id", "score", "origin")},
    ).sort_by_frame()


def encode_annotations(
    added: BoxTable, dropped_ids: IntArray, chapters: list[Video], video_keys: Mapping[str, str]
) -> pa.Table:
    """Return the edit log rows of one edit. The `added` annotations get new IDs."""
    columns = build_box_columns(added, chapters) | dict(zip(ORIGINAL_BOX_COLUMNS, added.original_boxes.T, strict=True))
    chapter_indices, _ = decode_frame_keys(added.frame_keys)
    columns["video"] = pa.array([video_keys[video.video_id] for video in chapters]).take(chapter_indices)
    columns["mark_id"] = np.random.default_rng().integers(1, 2**62) + np.arange(len(added))
    columns |= {"span": added.spans, "verdict": added.kinds, "origin": added.origins, "checked": added.checked}
    columns["exclusive"] = added.exclusive
    tables = [pa.table(columns).select(ANNOTATION_SCHEMA.names), pa.table({"mark_id": dropped_ids})]
    return pa.concat_tables(tables, promote_options="default").cast(ANNOTATION_SCHEMA)


def _get_chapter_offsets_s(chapters: list[Video], frame_keys: IntArray) -> NDArray[np.float64]:
    return np.array([video.offset_s for video in chapters])[decode_frame_keys(frame_keys)[0]]


def _to_object_array(names: pa.ChunkedArray) -> NDArray[np.object_]:
    """Create one Python string per distinct name, not one per row."""
    distinct = names.unique()
    return np.array(distinct.to_pylist(), np.object_)[pc.index_in(names, distinct).to_numpy()]
