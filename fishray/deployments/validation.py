"""Checks a deployments sheet against scanned videos, and reports how it was read.

Only a sheet or setting that the current command names can fail the checks. Stored ones give warnings.
"""

import difflib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import PurePosixPath

from fishray.counting.observations import Shape, parse_line, parse_regions
from fishray.counting.settings import CountSettings
from fishray.deployments.resolve import Deployment, plan_deployments
from fishray.deployments.sheets import RowMatch, Sheets, match_rows_to_sequences
from fishray.errors import FishrayError, UsageError
from fishray.formats.deployments import SheetRow, describe_columns
from fishray.results.videos import Video

_MAX_WARNINGS = 10  # of each kind
_MAX_MISSING_VIDEO_S = 3600  # A start this long after the end of the longest recording is not due to a short video.
_SHAPE_COLUMNS = ("ignore_regions", "line")

_Matches = dict[str, list[RowMatch]]  # by deployment name


def validate_sheet(
    videos: list[Video], sheets: Sheets, settings: CountSettings, previous_settings: CountSettings
) -> list[str]:
    """Return the lines to print. Raise `FishrayError` for a window, region or line that the videos rule out."""
    if not (sheets.deployments or settings.ignore_regions or settings.line):
        return []
    deployments = [each for each in plan_deployments(videos, sheets, settings) if each.videos]
    matches = match_rows_to_sequences(sheets, videos)
    source = sheets.deployments[0].source if sheets.deployments else None
    lines = [f"sheet: {line}" for line in describe_columns(source.sheet)] if source else []
    lines += _describe_unmatched_rows(sheets, matches, videos)
    lines += _format_warnings(_validate_windows(deployments, matches))
    lines += _format_warnings(list(_describe_short_videos(deployments, matches)))
    for column in _SHAPE_COLUMNS:
        is_new_setting = getattr(settings, column) != getattr(previous_settings, column)
        lines += _format_warnings(_validate_shapes(deployments, matches, column, is_new_setting))
    return lines


def _format_warnings(messages: list[str], total_count: int | None = None) -> list[str]:
    omitted_count = (total_count or len(messages)) - _MAX_WARNINGS
    summary = [f"the same applies to {omitted_count:,} more"] if omitted_count > 0 else []
    return [f"warning: {message}" for message in messages[:_MAX_WARNINGS] + summary]


def _describe_unmatched_rows(sheets: Sheets, matches: _Matches, videos: list[Video]) -> list[str]:
    """These are warnings, because the videos may not be uploaded yet."""
    all_matches = [match for group in matches.values() for match in group]
    imported_names = {row.deployment for row in sheets.imported}
    rows = [m.row for m in all_matches if m.sequence_id is None and m.row.deployment not in imported_names]
    if not rows:
        return []
    matched_ids = {match.sequence_id for match in all_matches}
    paths = dict(_iter_path_suffixes([video for video in videos if video.sequence_id not in matched_ids]))
    messages = []
    for row in rows[:_MAX_WARNINGS]:
        nearest = difflib.get_close_matches(row.path.casefold().replace("\\", "/"), paths, n=1)
        hint = f"; the nearest path that no row names is '{paths[nearest[0]]}'" if nearest else ""
        messages.append(f"{row.place}: '{row.path}' matches no video{hint}")
    return _format_warnings(messages, len(rows))


def _iter_path_suffixes(videos: list[Video]) -> Iterator[tuple[str, str]]:
    """Yield (case-folded text that a row could contain, full path) for the files and directories of `videos`."""
    files = [PurePosixPath(video.video_id) for video in videos]
    for path in sorted({*files, *(parent for file in files for parent in file.parents[:-1])}, reverse=True):
        for text in (str(path), path.name, path.stem):
            yield text.casefold(), str(path)


def _find_row(deployment: Deployment, matches: _Matches, column: str) -> SheetRow | None:
    """Return the row that supplies the counted camera's value of `column`."""
    rows = (match.row for match in matches.get(deployment.name, ()))
    value = deployment.get_setting(column)
    return next((row for row in rows if column in row.values and row.values[column] == value), None)


def _validate_windows(deployments: list[Deployment], matches: _Matches) -> list[str]:
    """Check for windows that start after the video ends. One short recording must not stop a campaign."""
    measured = [each for each in deployments if _has_known_duration(each)]
    rows = {each.name: row for each in measured if (row := _find_row(each, matches, "window_start_s"))}
    windowed = [each for each in measured if each.name in rows]
    outside = [each for each in windowed if each.video_end_s <= 0]
    # A recording that contains another deployment's window may only lack its last chapters.
    covered_ids = {video.video_id for each in windowed if each.video_end_s > 0 for video in each.videos}
    is_systematic = not covered_ids and len(outside) >= min(2, len(matches))
    longest_s = max(map(_get_video_duration_s, measured), default=0)
    messages = []
    for deployment in outside:
        row, start_s = rows[deployment.name], deployment.get_setting("window_start_s")
        duration_s = _get_video_duration_s(deployment)
        message = (
            f"{row.describe_cell('window_start_s')}: the window of '{deployment.name}' lies outside its video: it "
            f"starts at {_format_time(start_s)}, and the video ends at {_format_time(duration_s)}"
        )
        is_intact = all(video.status != "partial" and video.video_id not in covered_ids for video in deployment.videos)
        if row.source and is_intact and (is_systematic or start_s > longest_s + _MAX_MISSING_VIDEO_S):
            raise FishrayError(
                f"{message}. Give the time from the start of the video. If the column holds times of day, begin its "
                "heading with 'note'"
            )
        messages.append(f"{message}, so its counts are NULL")
    return messages


def _describe_short_videos(deployments: list[Deployment], matches: _Matches) -> Iterator[str]:
    for deployment in filter(_has_known_duration, deployments):
        window_s, row = deployment.window_s, _find_row(deployment, matches, "window_end_s")
        if row and row.source and window_s and 0 < deployment.video_end_s < window_s - 1:
            yield (
                f"{row.describe_cell('window_end_s')}: the video of '{deployment.name}' covers only "
                f"{_format_time(deployment.video_end_s)} of a window of {_format_time(window_s)}, so it is incomplete"
            )


def _has_known_duration(deployment: Deployment) -> bool:
    sequences = deployment.counted_sequences
    has_all_files = all(sequence.chapters and not sequence.missing_chapters for sequence in sequences)
    return has_all_files and all(video.duration_s for video in deployment.videos)


def _get_video_duration_s(deployment: Deployment) -> float:
    return deployment.video_end_s + deployment.get_setting("window_start_s")


def _format_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _validate_shapes(deployments: list[Deployment], matches: _Matches, column: str, is_new_setting: bool) -> list[str]:
    """Check regions or lines in pixels. The setting is an error only if it fits no video, because sizes may vary."""
    messages, setting_errors, setting_count = [], [], 0
    for deployment in deployments:
        size = next(((video.width, video.height) for video in deployment.videos if video.width and video.height), None)
        if not size or not (text := deployment.get_setting(column)):
            continue
        row = _find_row(deployment, matches, column)
        setting_count += row is None
        source = row.describe_cell(column) if row else f"count.{column}"
        frame = f"the frame of '{deployment.name}', which is {size[0]} x {size[1]} pixels"
        shapes = _parse_pixel_shapes(column, text)
        if any(min(shape.x1, shape.x2) >= size[0] or min(shape.y1, shape.y2) >= size[1] for shape in shapes):
            messages.append(f"{source}: '{text}' has a {'line' if column == 'line' else 'region'} outside {frame}")
            if row is None:
                setting_errors.append(messages[-1])
            elif row.source:
                raise FishrayError(messages[-1])
        elif any(max(shape.x1, shape.x2) > size[0] or max(shape.y1, shape.y2) > size[1] for shape in shapes):
            messages.append(f"{source}: '{text}' extends beyond {frame}")
    if is_new_setting and setting_errors and len(setting_errors) == setting_count:
        raise UsageError(setting_errors[0])
    return messages


def _parse_pixel_shapes(column: str, text: str) -> list[Shape]:
    shapes = [parse_line(text)] if column == "line" else parse_regions(text)
    return [shape for shape in shapes if shape and not shape.is_normalized]
