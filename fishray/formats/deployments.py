"""Deployment sheets, survey segment sheets and manual group counts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from fishray.counting.observations import parse_line, parse_regions
from fishray.errors import FishrayError
from fishray.formats.tabular.cells import (
    parse_boolean,
    parse_date_time,
    parse_degrees,
    parse_metres,
    parse_number,
    parse_seconds,
    parse_time_of_day,
)
from fishray.formats.tabular.reader import RequiredColumns, Row, Sheet, read_sheet
from fishray.formats.window_headings import (
    UNIT_SECONDS,
    build_time_aliases,
    build_window_aliases,
    validate_window_headings,
)
from fishray.schemas import SCHEMAS

_CODE = re.compile(r"\+|-?0\d|.*[eE]|\d{16}")  # values such as 007 and 1E5 are identifiers, not quantities

VIDEO_ALIASES = {
    "deployment": "deployment_id deployment_name sample sample_id opcode",
    "path": "file files filename filepath video videos video_id video_file video_path video_name sequence sequence_id",
    "folder": "directory",
}
_WINDOW_ALIASES = build_window_aliases()
_METADATA_ALIASES = {
    **VIDEO_ALIASES,
    **build_time_aliases("offset", ""),
    "camera": "cam camera_id",
    "counted": "",
    "join": "",
    "site": "site_name",
    "latitude": "lat latitude_dd lat_dd decimal_latitude",
    "longitude": "lon long lng longitude_dd lon_dd long_dd decimal_longitude",
    "depth_m": "depth",
    "date": "date_time event_date",
    "time": "time_of_day",
    "ignore_regions": "ignore ignore_region",
    "line": "crossing_line counting_line",
}
_DEPLOYMENT_ALIASES = _METADATA_ALIASES | _WINDOW_ALIASES
_SEGMENT_ALIASES = {
    **VIDEO_ALIASES,
    **build_window_aliases("from", "to"),
    "group": "group_id segment segment_id encounter encounter_id",
    "class": "class_name species",
    "count": "group_size size true_count manual_count expert_count animals n",
}
_SOURCE_COLUMNS = {  # the sheet's columns that can supply a value, if their names differ from the value's
    "window_start_s": [f"start{unit}" for unit in UNIT_SECONDS],
    "window_end_s": [name + unit for name in ("end", "duration") for unit in UNIT_SECONDS],
    "offset_s": [f"offset{unit}" for unit in UNIT_SECONDS],
    "time": ["time", "date"],
}
_RIG_COLUMNS = ("latitude", "longitude", "depth_m", "date")  # equal for simultaneous cameras


@dataclass(frozen=True)
class SheetRow:
    """Stored as JSON. `values` maps columns of the `deployments` table to the row's non-empty cells."""

    place: str  # file and row number, for error messages; the field name is a stored JSON key
    deployment: str
    path: str
    values: dict[str, Any] = field(default_factory=dict)
    source: Row | None = field(default=None, compare=False, repr=False)  # not stored, so None for a stored sheet

    def describe_cell(self, key: str) -> str:
        """Return `place`, and the address of the cell that `values[key]` was read from, if that is known."""
        columns = _SOURCE_COLUMNS.get(key, [key, key.removeprefix("sheet_")])
        cells = [self.source.describe_cell(name) for name in columns if self.source and self.source.get_text(name)]
        return ", ".join([self.place, *cells[:1]])


@dataclass(frozen=True)
class SegmentRow:
    """Stored as JSON. Times are relative to the file at `path` if it is set, otherwise to the deployment's video."""

    place: str  # file and row number, for error messages; the field name is a stored JSON key
    deployment: str | None
    path: str | None
    start_s: float | None
    end_s: float | None
    group_id: str | None
    class_name: str | None
    count: int | None


def read_deployment_sheet(path: str, date_order: str | None, has_windows: bool = True) -> list[SheetRow]:
    """A missing path defaults to the deployment name, and a missing deployment column defaults to the path.

    Without `has_windows`, the windows come from another file, and columns such as 'Start time' are extra columns.
    """
    aliases = _DEPLOYMENT_ALIASES if has_windows else _METADATA_ALIASES
    sheet = _read_nonempty_sheet(path, aliases, [VIDEO_ALIASES], ranked=["deployment", "site", "camera"])
    extra_columns = [name for name in sheet.column_indices if name not in aliases]
    extra_values = _read_extra_columns(sheet, extra_columns)
    if has_windows:
        _reject_misspelt_columns(sheet, extra_columns)
        validate_window_headings(sheet, extra_columns)
    rows = []
    for row, extras in zip(sheet.iter_rows(), extra_values, strict=True):
        deployment, video_path = _read_deployment_and_path(row)
        cells = _read_counting_columns(row, has_windows) | _read_metadata_columns(row, date_order) | extras
        values = {name: value for name, value in cells.items() if value is not None}
        rows.append(SheetRow(row.source_location, deployment, video_path, values, row))
    if has_windows:  # Otherwise rows with one name may be different transects, which the caller distinguishes.
        _validate_deployment_rows(rows)
    return rows


def describe_columns(sheet: Sheet) -> list[str]:
    """Return one line per column of a deployments sheet, with the meaning that it was read with."""
    return [f"{sheet.describe_column(name)} → {_describe_meaning(name)}" for name in sheet.column_indices]


def reject_conflicting_rows(rows: Iterable[SheetRow], keys: Collection[str] | None = None) -> None:
    """Raise `FishrayError` if two of `rows` differ in one of `keys`, which default to all. Empty cells never differ."""
    first_rows: dict[str, SheetRow] = {}
    for row in rows:
        for key in row.values:
            first = first_rows.setdefault(key, row)
            if (keys is None or key in keys) and not _is_same_value(first.values[key], row.values[key]):
                raise FishrayError(
                    f"{row.describe_cell(key)}: {key} of '{row.deployment}' is {row.values[key]!r}, but "
                    f"{first.values[key]!r} in {first.describe_cell(key)}; correct or delete one of the rows"
                )


def read_segments(path: str) -> list[SegmentRow]:
    return _read_segment_rows(path, tuple(_SOURCE_COLUMNS["window_start_s"]))


def read_group_counts(path: str) -> list[SegmentRow]:
    return _read_segment_rows(path, ("count",))


def read_path(row: Row) -> str | None:
    return "/".join(filter(None, (row.get_text("folder"), row.get_text("path")))) or None


def read_seconds(row: Row, name: str) -> float | None:
    """Return the value, in seconds, of whichever of `name`, `name_s`, `name_min` and `name_h` is non-empty."""
    candidates = {name + unit: _read_time_cell(row, name + unit, unit_s) for unit, unit_s in UNIT_SECONDS.items()}
    if len(seconds := set(candidates.values()) - {None}) > 1:
        raise FishrayError(f"{row.source_location}: its columns for {name} disagree: {_list_cells(row, candidates)}")
    return seconds.pop() if seconds else None


def read_time_window(row: Row) -> tuple[float | None, float | None]:
    start_s, end_s, duration_s = (read_seconds(row, name) for name in ("start", "end", "duration"))
    if duration_s is not None:
        if end_s is not None and abs(end_s - (start_s or 0) - duration_s) > 1:
            raise FishrayError(
                f"{row.source_location}: start, end and duration disagree: {_list_cells(row, _WINDOW_ALIASES)}"
            )
        end_s = (start_s or 0) + duration_s if end_s is None else end_s
    if end_s is not None and end_s <= (start_s or 0):
        raise FishrayError(
            f"{row.source_location}: the end ({end_s:g} s) is not after the start ({start_s or 0:g} s): "
            + _list_cells(row, _WINDOW_ALIASES)
        )
    return start_s, end_s


def _read_time_cell(row: Row, column: str, unit_s: int | None) -> float | None:
    seconds = row.parse_cell(column, lambda text: parse_seconds(text, unit_s, row.sheet.decimal_mark))
    if seconds and re.search(r"[hm]:[ms]", row.sheet.headings[column].lower()) and ":" not in str(row.get_text(column)):
        row.raise_cell_error(column, "the heading specifies a time with a colon")  # 4.30 may mean 4:30 or 4:18
    return seconds


def _list_cells(row: Row, columns: Iterable[str]) -> str:
    return ", ".join(row.describe_cell(name) for name in columns if row.get_text(name))


def _describe_meaning(column: str) -> str:
    if column not in _DEPLOYMENT_ALIASES:
        return f"{_get_stored_name(column)} (copied; not used for counting)"
    name, _, unit = column.partition("_")
    return f"window {name}" + (f", in {unit}" if unit else "") if column in _WINDOW_ALIASES else column


def _is_same_value(first: object, second: object) -> bool:
    return first == second or str(first).casefold() == str(second).casefold()


def _validate_deployment_rows(rows: list[SheetRow]) -> None:
    """Rows for different recordings may differ in position, time and extra columns, as a drone's flights do."""
    by_deployment: dict[str, dict[tuple[str, str], list[SheetRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        by_deployment[row.deployment][row.values.get("camera", "").casefold(), row.path].append(row)
    for by_recording in by_deployment.values():
        for recording_rows in by_recording.values():
            reject_conflicting_rows(recording_rows)
        is_one_rig = len({camera for camera, _ in by_recording}) == len(by_recording)
        keys = ("site", *_RIG_COLUMNS) if is_one_rig else ("site",)
        reject_conflicting_rows(itertools.chain(*by_recording.values()), keys)


def _read_nonempty_sheet(path: str, aliases: dict[str, str], required: RequiredColumns, ranked: list[str]) -> Sheet:
    if not (sheet := read_sheet(path, aliases, required, ranked)).lines:
        raise FishrayError(f"{path}: has a header but no rows")
    return sheet


def _read_deployment_and_path(row: Row) -> tuple[str, str]:
    path = read_path(row)
    if "deployment" in row.sheet.column_indices:
        return row.require_text("deployment"), path or row.require_text("deployment")
    if not path:
        raise FishrayError(f"{row.source_location}: names no file or directory")
    return path, path


def _read_counting_columns(row: Row, has_windows: bool) -> dict[str, Any]:
    start_s, end_s = read_time_window(row) if has_windows else (None, None)
    return {
        "camera": row.get_text("camera"),
        "counted": row.parse_cell("counted", parse_boolean),
        "join": row.parse_cell("join", parse_boolean),
        "offset_s": read_seconds(row, "offset"),
        "window_start_s": start_s,
        "window_end_s": end_s,
        "ignore_regions": row.parse_cell("ignore_regions", _make_validator(parse_regions)),
        "line": row.parse_cell("line", _make_validator(parse_line)),
    }


def _make_validator(parse: Callable[[str], object]) -> Callable[[str], str | None]:
    return lambda text: text if parse(text) else None


def _read_metadata_columns(row: Row, date_order: str | None) -> dict[str, Any]:
    date, time = row.parse_cell("date", lambda text: parse_date_time(text, date_order)) or (None, None)
    return {
        "site": row.get_text("site"),
        "latitude": row.parse_cell("latitude", lambda text: parse_degrees(text, "NS", 90)),
        "longitude": row.parse_cell("longitude", lambda text: parse_degrees(text, "EW", 180)),
        "depth_m": row.parse_cell("depth_m", lambda text: parse_metres(text, row.sheet.decimal_mark)),
        "date": date,
        "time": row.parse_cell("time", parse_time_of_day) or time,
    }


def _reject_misspelt_columns(sheet: Sheet, extra_columns: list[str]) -> None:
    for name in extra_columns:
        if name.startswith(("window", "ignore")):  # ignoring a misspelt counting column would give wrong counts
            heading = sheet.headings[name]
            raise FishrayError(f"{sheet.path}: column '{heading}' is not window_start, window_end or ignore_regions")


def _read_extra_columns(sheet: Sheet, extra_columns: list[str]) -> list[dict[str, Any]]:
    extra_values: list[dict[str, Any]] = [{} for _ in sheet.lines]
    for name in extra_columns:
        stored_name = _get_stored_name(name)
        for values, cell in zip(extra_values, _read_typed_column(sheet, name), strict=True):
            values[stored_name] = cell
    return extra_values


def _get_stored_name(extra_column: str) -> str:
    return f"sheet_{extra_column}" if extra_column in SCHEMAS["deployments"].names else extra_column


def _read_typed_column(sheet: Sheet, name: str) -> list[Any]:
    """Return numbers if every cell parses and distinct cells stay distinct; otherwise return the text."""
    texts = [row.get_text(name) for row in sheet.iter_rows()]
    try:
        numbers = {text: parse_number(text, sheet.decimal_mark) for text in set(texts) if text and text != "NA"}
    except ValueError:
        return texts
    if not numbers or any(map(_CODE.match, numbers)) or len(set(numbers.values())) < len(numbers):
        return texts
    if all(number.is_integer() and abs(number) < 2**53 for number in numbers.values()):
        numbers = {text: int(number) for text, number in numbers.items()}
    return [numbers.get(text or "") for text in texts]


def _read_segment_rows(path: str, required_columns: tuple[str, ...]) -> list[SegmentRow]:
    sheet = _read_nonempty_sheet(path, _SEGMENT_ALIASES, [VIDEO_ALIASES, required_columns], ranked=["deployment"])
    validate_window_headings(sheet, [name for name in sheet.column_indices if name not in _SEGMENT_ALIASES])
    return list(map(_read_segment_row, sheet.iter_rows()))


def _read_segment_row(row: Row) -> SegmentRow:
    deployment, path = row.get_text("deployment"), read_path(row)
    if not deployment and not path:
        raise FishrayError(f"{row.source_location}: names no deployment or file")
    start_s, end_s = read_time_window(row)
    group_id, class_name, count = row.get_text("group"), row.get_text("class"), row.get_integer("count")
    return SegmentRow(row.source_location, deployment, path, start_s, end_s, group_id, class_name, count)
