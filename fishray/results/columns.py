"""Converts between stored Arrow columns and arrays or `Box` tuples."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.formats.annotations import Box
from fishray.results.labels import FrameNumbers
from fishray.results.videos import Video

_FIELD_COLUMNS = {field: "count" if field == "animals" else field for field in Box._fields}


def to_boxes(rows: pa.Table) -> list[Box]:
    columns = (
        rows[name].to_pylist() if name in rows.column_names else [Box._field_defaults.get(field)] * len(rows)
        for field, name in _FIELD_COLUMNS.items()
    )
    return list(map(Box._make, zip(*columns, strict=True)))


def to_box_columns(boxes: list[Box]) -> dict[str, list]:
    return {name: [box[index] for box in boxes] for index, name in enumerate(_FIELD_COLUMNS.values())}


def collect_class_names(videos: Iterable[Video]) -> list[str | None]:
    """A class ID is an index into the returned list."""
    return list(dict.fromkeys(name for video in videos for name in video.class_names))


def encode_class_names(names: pa.ChunkedArray, class_names: list[str | None]) -> NDArray[np.int64]:
    return pc.index_in(names, pa.array(class_names, pa.string())).to_numpy().astype(np.int64)


def stack_columns(table: pa.Table, columns: Iterable[str]) -> NDArray:
    """Return an array of shape (rows, columns), with NaN for NULL."""
    return np.column_stack([table[name].to_numpy() for name in columns])


def expand_frame_ranges(ranges: pa.Table) -> FrameNumbers:
    """Return the sorted frame numbers within rows of `label_ranges`."""
    edges = stack_columns(ranges, ("start_frame", "stop_frame"))
    is_inside = np.zeros(edges.max(initial=0), np.bool_)
    for start, stop in edges.tolist():
        is_inside[start:stop] = True
    return np.flatnonzero(is_inside)
