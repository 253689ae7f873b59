"""Stores the deployment and segment sheets in a results directory, and matches their rows to sequences."""

import contextlib
import difflib
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

from fishray.counting.settings import CountSettings
from fishray.errors import FishrayError
from fishray.formats.deployments import (
    SegmentRow,
    SheetRow,
    read_deployment_sheet,
    read_segments,
    reject_conflicting_rows,
)
from fishray.results.store import Results
from fishray.results.video_lookup import VideoPathIndex
from fishray.results.videos import Video
from fishray.storage.location import Location

WINDOW_COLUMNS = frozenset(("window_start_s", "window_end_s"))
RECORDING_COLUMNS = frozenset(("camera", "counted", "join", "offset_s"))  # not shared within a deployment


@dataclass(frozen=True)
class Sheets:
    """Each field is stored as `_sheets/<field name>.json`, with a backup: without its sheet, counts change silently."""

    imported: list[SheetRow]  # deployment rows from another tool's files
    deployments: list[SheetRow]
    segments: list[SegmentRow]

    @classmethod
    def from_results(cls, results: Results) -> Self:
        return cls(
            [SheetRow(**row) for row in _read_stored_sheet(results, "imported")],
            [SheetRow(**row) for row in _read_stored_sheet(results, "deployments")],
            [SegmentRow(**row) for row in _read_stored_sheet(results, "segments")],
        )

    def apply_settings(self, settings: CountSettings) -> Self:
        """Replace each sheet whose path `settings` give. An empty path removes the sheet, and None keeps it."""
        sheets = self
        if (path := settings.deployments) is not None:
            sheets = replace(sheets, deployments=read_deployment_sheet(path, settings.date_order) if path else [])
        if (path := settings.segments) is not None:
            sheets = replace(sheets, segments=read_segments(path) if path else [])
        return sheets

    def write_changes(self, results: Results, stored: "Sheets") -> None:
        for name, rows in vars(self).items():
            if rows != getattr(stored, name):
                _write_stored_sheet(results, name, rows)

    def update_files(self, results: Results) -> None:
        """Write each sheet of which the file or the backup differs, or is damaged or missing."""
        for name, rows in vars(self).items():
            expected = json.loads(_encode_rows(rows))
            if any((_read_rows(file) or []) != expected for file in _list_sheet_files(results, name)):
                _write_stored_sheet(results, name, rows)


@dataclass(frozen=True)
class RowMatch:
    row: SheetRow
    sequence_id: str | None  # None if the row's path matches no video
    depth: int = 0  # see `PathMatch`
    chapter: int = 1  # the chapter that the row names; 1 if it names the whole recording


def match_rows_to_sequences(sheets: Sheets, videos: list[Video]) -> dict[str, list[RowMatch]]:
    """Return matches by deployment, in sheet order. File rows override directory rows, and user rows imported ones."""
    if not sheets.deployments and not sheets.imported:
        return {}
    imported_rows, user_rows = _merge_rows(sheets.imported, sheets.deployments)
    index = VideoPathIndex(videos)
    matches = [match for row in user_rows for match in _match_row(row, index)]
    matched_ids = {match.sequence_id for match in matches} - {None}
    if user_rows and not matched_ids and not imported_rows:
        row = user_rows[0]
        nearest = difflib.get_close_matches(row.path, [video.video_id for video in videos], n=1, cutoff=0)
        example = f"; the nearest is {nearest[0]}" if nearest else ""
        raise FishrayError(f"{row.place}: neither '{row.path}' nor any other row names a video{example}")
    _reject_conflicting_matches(matches)
    imported_matches = (match for row in imported_rows for match in _match_row(row, index))
    matches += [match for match in imported_matches if match.sequence_id not in matched_ids]
    by_deployment = defaultdict(list)
    for match in _select_closest_matches(matches):
        by_deployment[match.row.deployment].append(match)
    return by_deployment


def _dump_row(row: SheetRow | SegmentRow) -> dict[str, Any]:
    return {name: value for name, value in vars(row).items() if name != "source"}


def _reject_conflicting_matches(matches: list[RowMatch]) -> None:
    """Compare the rows that spell one path in two ways. A stored sheet is exempt, because it must always open."""
    by_target = defaultdict(list)
    for match in matches:
        if match.row.source and match.sequence_id:
            camera = match.row.values.get("camera")
            by_target[match.row.deployment, camera, match.sequence_id, match.depth, match.chapter].append(match.row)
    for rows in by_target.values():
        reject_conflicting_rows(rows)


def _list_sheet_files(results: Results, name: str) -> list[Location]:
    return [results.root / "_sheets" / f"{name}.json", results.manifest_directory / f"{name}-sheet.backup"]


def _write_stored_sheet(results: Results, name: str, rows: list[SheetRow] | list[SegmentRow]) -> None:
    for file in _list_sheet_files(results, name):
        file.write(_encode_rows(rows))


def _encode_rows(rows: list[SheetRow] | list[SegmentRow]) -> bytes:
    return json.dumps(rows, default=_dump_row).encode()


def _read_stored_sheet(results: Results, name: str) -> list[dict[str, Any]]:
    file, backup = _list_sheet_files(results, name)
    for candidate in (file, backup):
        if (rows := _read_rows(candidate)) is not None:
            return rows
    if file.has_file():
        raise FishrayError(f"{file}: is damaged, and has no backup; delete it and give the sheet again")
    return []


def _read_rows(file: Location) -> list[dict[str, Any]] | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads(file.read())
    return None


def _merge_rows(imported_rows: list[SheetRow], user_rows: list[SheetRow]) -> tuple[list[SheetRow], list[SheetRow]]:
    """Merge user rows into the imported rows of the same deployment. Return those, and the remaining user rows."""
    additions: dict[str, dict] = {row.deployment: {} for row in imported_rows}
    for row in reversed(user_rows):
        if row.deployment in additions:
            values = {key: value for key, value in row.values.items() if key not in RECORDING_COLUMNS}
            additions[row.deployment] |= values
    merged = [replace(row, values=row.values | additions[row.deployment]) for row in imported_rows]
    return merged, [row for row in user_rows if row.deployment not in additions]


def _match_row(row: SheetRow, index: VideoPathIndex) -> list[RowMatch]:
    videos, depth = index.match_path(row.path, row.place)
    if len(videos) == 1 and videos[0].video_id.count("/") + 2 == depth and _is_file_name(row.path, videos[0]):
        return [RowMatch(row, videos[0].sequence_id, depth, videos[0].chapter)]
    sequence_ids = dict.fromkeys(video.sequence_id for video in videos)
    return [RowMatch(row, sequence_id, depth) for sequence_id in sequence_ids] or [RowMatch(row, None)]


def _is_file_name(path: str, video: Video) -> bool:
    return video.video_id.rpartition("/")[2].partition(".")[0].casefold() in path.casefold()


def _select_closest_matches(matches: list[RowMatch]) -> list[RowMatch]:
    """Assign each sequence to the deployment with the deepest match, or to several if each has a window."""
    by_sequence = defaultdict(list)
    for match in matches:
        by_sequence[match.sequence_id].append(match)
    selected = {name: _select_deployments(group) for name, group in by_sequence.items() if name is not None}
    return [m for m in matches if m.sequence_id is None or m.row.deployment in selected[m.sequence_id]]


def _select_deployments(matches: list[RowMatch]) -> set[str]:
    depth = max(match.depth for match in matches)
    closest = {match.row.deployment: match for match in matches if match.depth == depth}
    with_window = {match.row.deployment for match in matches if WINDOW_COLUMNS & match.row.values.keys()}
    if len(closest) > 1 and closest.keys() - with_window:
        first, second, *_ = closest.values()
        raise FishrayError(
            f"{second.row.place}: {second.sequence_id} is in both '{first.row.deployment}' and "
            f"'{second.row.deployment}'; deployments can share a recording only if each has a window"
        )
    _validate_window_chapters([match for match in matches if match.row.deployment in closest])
    return set(closest)


def _validate_window_chapters(matches: list[RowMatch]) -> None:
    with_chapter_1 = {match.row.deployment for match in matches if match.chapter == 1}
    for match in matches:
        row = match.row
        if row.deployment not in with_chapter_1 and WINDOW_COLUMNS & row.values.keys() and "offset_s" not in row.values:
            raise FishrayError(
                f"{row.place}: '{row.path}' is chapter {match.chapter} of a recording, and a window counts from the "
                f"start of the first; name {match.sequence_id} instead"
            )
