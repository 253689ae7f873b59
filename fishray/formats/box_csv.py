"""CSV with one row per box, as written by `fishray export csv` or by user scripts."""

import re

import numpy as np
from numpy.typing import NDArray

from fishray.errors import FishrayError, format_name_list
from fishray.formats import annotations as shared
from fishray.formats.annotations import MAX_FRAMES, Annotations, Box
from fishray.formats.box_checks import reject_normalized_coordinates
from fishray.formats.tabular.cells import parse_boolean
from fishray.formats.tabular.reader import Row, Sheet, read_sheet
from fishray.formats.tabular.writers import unescape_formula
from fishray.storage.location import Location

_RANGES_FILE = "label_ranges.csv"
_VIDEO_ALIASES = {"video_id": "video file filename path"}
_ALIASES = _VIDEO_ALIASES | {
    "frame": "frame_number frame_index frame_id",
    "track_id": "track id identity",
    "class_name": "class label species",
    "score": "confidence conf",
    "x1": "left xmin xtl bb_left",
    "y1": "top ymin ytl bb_top",
    "x2": "right xmax xbr",
    "y2": "bottom ymax ybr",
    "width": "w bb_width",
    "height": "h bb_height",
    "x": "",
    "y": "",
}
_REQUIRED_COLUMNS = [["frame"], ["x1", "x"], ["y1", "y"], ["x2", "width"], ["y2", "height"]]
_TOTAL = re.compile(r"(grand |sub[- ]?)?totals?:?|sum:?", re.IGNORECASE)
_SUMMARY = re.compile(r"(.+ |sub-?)?totals?:?|(sum|mean|average):?", re.IGNORECASE)  # Excel's subtotals are `cod Total`


def read_boxes(path: str) -> list[Annotations]:
    """Return one `Annotations` per video in the file. Frame numbers are the video's, from 0."""
    sheet = read_sheet(path, _ALIASES, _REQUIRED_COLUMNS)
    _reject_ambiguous_corners(sheet)
    covered_frames = _read_sibling_ranges(sheet)
    boxes: dict[str, list[Box]] = {name: [] for name in covered_frames or ()}
    class_names: dict[str, str] = {}
    summary_rows = []
    for row in sheet.iter_rows():
        if _is_summary_row(row):
            summary_rows.append(str(row.number))
        else:
            boxes.setdefault(_read_video_id(row), []).append(_read_box(row, class_names))
    if summary_rows and not any(boxes.values()):
        raise FishrayError(f"{path}: has totals but no boxes")
    warnings = (f"totals are not boxes, so row(s) {format_name_list(summary_rows)} were left out",) * bool(summary_rows)
    try:
        shared.check_box_count(len(sheet.lines))
        for video_boxes in boxes.values():
            shared.check_unique_track_frames(video_boxes)
        reject_normalized_coordinates([box.corners for video_boxes in boxes.values() for box in video_boxes])
    except ValueError as error:
        raise FishrayError(f"{path}: {error}") from None
    return [
        Annotations(
            video_boxes,
            None if covered_frames is None else covered_frames.get(name, np.empty(0, np.int64)),
            video_names=(name,) if name else (),
            counts_video_frames=True,
            may_skip_frames=True,
            from_fishray="sequence_id" in sheet.headings,
            warnings=() if index else warnings,
        )
        for index, (name, video_boxes) in enumerate((boxes or {"": []}).items())
    ]


def _reject_ambiguous_corners(sheet: Sheet) -> None:
    if not {"x1", "y1"} <= sheet.headings.keys():
        raise FishrayError(f"{sheet.path}: 'x' and 'y' may be a box's corner or its centre; use 'left' and 'top'")


def _read_sibling_ranges(sheet: Sheet) -> dict[str, NDArray[np.int64]] | None:
    """Exported labels may cover sparse frames. Without their ranges, unlabelled frames would be treated as empty."""
    file = Location.from_path(sheet.path)
    is_exported = {"sequence_id", "source"} <= sheet.headings.keys()
    if (is_exported or file.name == "labels.csv") and (file.parent / _RANGES_FILE).exists():
        return _read_ranges((file.parent / _RANGES_FILE).url)
    if is_exported:
        raise FishrayError(f"{file}: needs the {_RANGES_FILE} that was exported with it, in the same directory")
    return None


def _is_summary_row(row: Row) -> bool:
    if "sequence_id" in row.sheet.headings and row.get_text("sequence_id") and row.get_text("time_s"):
        return False  # exported by fishray, so its names are a video's or a class's
    names = filter(None, map(row.get_text, ("video_id", "frame", "track_id", "class_name")))
    return bool(_TOTAL.fullmatch(next(filter(None, row.cells)))) or any(map(_SUMMARY.fullmatch, names))


def _read_video_id(row: Row) -> str:
    return unescape_formula(row.require_text("video_id")) if "video_id" in row.sheet.headings else ""


def _read_box(row: Row, class_names: dict[str, str]) -> Box:
    """`class_names` maps each casefolded class name to its first spelling in the file, and is updated."""
    score, animals = row.get_number("score"), row.get_integer("count")
    class_name = row.parse_cell("class_name", unescape_formula)
    if score is not None and not 0 <= score <= 1:
        row.raise_cell_error("score", "expected a number from 0 to 1")
    return Box(
        _read_frame(row, "frame"),
        None if row.get_text("track_id") == "-1" else row.get_integer("track_id"),
        *_read_corners(row),
        class_name=class_name and class_names.setdefault(class_name.casefold(), class_name),
        score=score,
        interpolated=bool(row.parse_cell("interpolated", parse_boolean)),
        ignore=bool(row.parse_cell("ignore", parse_boolean)),
        animals=1 if animals is None else animals,
    )


def _read_frame(row: Row, column: str) -> int:
    frame = row.get_integer(column)
    if frame is None or frame > MAX_FRAMES:
        row.raise_cell_error(column, f"expected a frame from 0 to {MAX_FRAMES:,}")
    return frame


def _read_corners(row: Row) -> tuple[float, float, float, float]:
    def read_number(column: str) -> float:
        value = row.get_number(column)
        return row.raise_cell_error(column, "a value is required") if value is None else value

    x1, y1, headings = read_number("x1"), read_number("y1"), row.sheet.headings
    x2 = read_number("x2") if "x2" in headings else x1 + read_number("width")
    y2 = read_number("y2") if "y2" in headings else y1 + read_number("height")
    try:
        return shared.validate_corners((x1, y1, x2, y2))
    except ValueError as error:
        raise FishrayError(f"{row.source_location}: {error}") from None


def _read_ranges(path: str) -> dict[str, NDArray[np.int64]]:
    sheet = read_sheet(path, _VIDEO_ALIASES | {"start_frame": "", "stop_frame": ""}, [["start_frame"], ["stop_frame"]])
    ranges: dict[str, list[range]] = {}
    for row in sheet.iter_rows():
        if not (frames := range(_read_frame(row, "start_frame"), _read_frame(row, "stop_frame"))):
            row.raise_cell_error("stop_frame", "it is exclusive, so it must be greater than start_frame")
        ranges.setdefault(_read_video_id(row), []).append(frames)
    return {name: _merge_ranges(video_ranges) for name, video_ranges in ranges.items()}


def _merge_ranges(ranges: list[range]) -> NDArray[np.int64]:
    parts, stop_frame = [], 0
    for frame_range in sorted(ranges, key=lambda frame_range: frame_range.start):
        parts.append(np.arange(max(frame_range.start, stop_frame), frame_range.stop))
        stop_frame = max(stop_frame, frame_range.stop)
    return np.concatenate(parts)
