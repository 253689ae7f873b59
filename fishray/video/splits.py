"""Decides whether a file continues another, from its name, its size and the times in its header."""

import contextlib
import functools
import re
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol

from fishray.video.chapters import NAME_CACHE_SIZE, parse_gopro_name

_CARD_DIRECTORY = re.compile(r"(\d{3})(\w{5})")  # 100GOPRO, 101MEDIA: a camera starts the next after 999 files
_NUMBERED_NAME = re.compile(r"(.*\D|)(\d{3,5})(_[A-Z])?")  # DJI_0001, Left_MAH00354, C0001, 00000, DJI_0001_W
_DJI_TIMESTAMP = re.compile(r"(?<=DJI_)\d{14}_")
_LOOP_PREFIX = re.compile(r"(.*[^A-Za-z])?G[HX][A-Z]{2}")  # GHAA0001: the two letters identify the loop
_TIMECODE = re.compile(r"(\d\d):(\d\d):(\d\d)[:;.](\d\d)")

_FILE_SIZE_LIMITS = (2**31, 2**32)  # of AVCHD, and of FAT32
_SIZE_LIMIT_MARGIN = 0.02
_EARLY_SPLIT_SIZES = range(3_700_000_000, 2**32)  # DJI and GoPro split well below the limit
_GOPRO_SPLIT_SIZES = range(3_990_000_000, 4_030_000_000)
_MIN_SPLIT_SIZE = 10**9
_MAX_CLOCK_ERROR_S = 2  # Creation times are whole seconds.


class CameraFile(Protocol):
    video_id: str
    size_bytes: int | None
    width: int | None
    height: int | None
    fps: float | None
    duration_s: float | None
    creation_time: str | None
    timecode: str | None


class SeriesPosition(NamedTuple):
    """Files with equal `series` may be parts of one recording, in the order of (`card`, `number`)."""

    series: tuple[str, ...]
    card: int  # the number of the card directory, or 0
    number: int
    is_chapter: bool  # `number` is a GoPro's chapter, and not a file counter
    is_loop: bool = False


@functools.lru_cache(NAME_CACHE_SIZE)
def parse_series_position(video_id: str) -> SeriesPosition | None:
    path = PurePosixPath(video_id)
    card = _CARD_DIRECTORY.fullmatch(path.parent.name)
    series = (str(path.parent.with_name(card[2]) if card else path.parent), path.suffix.lower())
    card_number = int(card[1]) if card else 0
    if gopro := parse_gopro_name(path.stem):
        return SeriesPosition((*series, gopro.prefix, gopro.recording, gopro.suffix), card_number, gopro.chapter, True)
    if match := _NUMBERED_NAME.fullmatch(_DJI_TIMESTAMP.sub("", path.stem)):
        is_loop = bool(_LOOP_PREFIX.fullmatch(match[1]))
        return SeriesPosition((*series, match[1], match[3] or ""), card_number, int(match[2]), False, is_loop)
    return None


def needs_start_times(video_id: str) -> bool:
    position = parse_series_position(video_id)
    return position is not None and not position.is_chapter and not position.is_loop


def is_continuation(earlier: CameraFile, later: CameraFile) -> bool:
    """Return whether the camera wrote `later` directly after `earlier`. Consecutive numbers alone are no evidence."""
    first, second = parse_series_position(earlier.video_id), parse_series_position(later.video_id)
    if not first or not second or first.series != second.series or second.card - first.card not in (0, 1):
        return False
    if first.is_chapter and first.card == second.card:
        return second.number > first.number  # A gap is a missing chapter.
    if second.number != first.number + 1:
        return False
    return first.is_chapter or first.is_loop or (_have_same_format(earlier, later) and _is_split(earlier, later))


def is_full_chapter(file: CameraFile, previous: CameraFile | None) -> bool:
    """Return whether `file` is a GoPro chapter of the camera's split size, so that another probably followed it."""
    size, position = file.size_bytes or 0, parse_series_position(file.video_id)
    if size < _MIN_SPLIT_SIZE or not (position and position.is_chapter):
        return False
    if previous and (previous.size_bytes or 0) >= _MIN_SPLIT_SIZE:
        return abs(size / (previous.size_bytes or 1) - 1) < 0.005
    return size in _GOPRO_SPLIT_SIZES or _is_at_size_limit(size)


def _is_split(earlier: CameraFile, later: CameraFile) -> bool:
    size = earlier.size_bytes or 0
    is_full, is_large = _is_at_size_limit(size), size in _EARLY_SPLIT_SIZES
    starts_s = [_parse_creation_time(file.creation_time) for file in (earlier, later)]
    if starts_s[0] is not None and starts_s[1] is not None and (interval_s := starts_s[1] - starts_s[0]):
        # Some cameras record the time at which they close a file, and that rule is weaker, so it needs the size too.
        return _is_close(interval_s, earlier.duration_s) or (
            (is_full or is_large) and _is_close(interval_s, later.duration_s)
        )
    starts_s = [_parse_timecode(file.timecode, file.fps) for file in (earlier, later)]
    if starts_s[0] is not None and starts_s[1] is not None and (interval_s := (starts_s[1] - starts_s[0]) % 86_400):
        # A timecode that runs only while recording also continues across separate recordings, so it needs the size.
        # At an NTSC rate without dropped frames, it runs slow by a factor of 1.001.
        return (is_full or is_large) and any(_is_close(interval_s * k, earlier.duration_s) for k in (1, 1.001))
    return is_full


def _have_same_format(earlier: CameraFile, later: CameraFile) -> bool:
    """An unscanned or unreadable file contradicts nothing."""
    if not earlier.fps or not later.fps:
        return True
    return (earlier.width, earlier.height) == (later.width, later.height) and abs(earlier.fps / later.fps - 1) < 0.01


def _is_at_size_limit(size: int) -> bool:
    return any(limit * (1 - _SIZE_LIMIT_MARGIN) <= size <= limit for limit in _FILE_SIZE_LIMITS)


def _is_close(interval_s: float, duration_s: float | None) -> bool:
    return duration_s is not None and abs(interval_s - duration_s) <= min(_MAX_CLOCK_ERROR_S, duration_s / 4)


def _parse_creation_time(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text or "").replace(tzinfo=UTC).timestamp()
    return None


def _parse_timecode(text: str | None, fps: float | None) -> float | None:
    if not fps or not (match := _TIMECODE.fullmatch(text or "")):
        return None
    hours, minutes, seconds, frames = map(int, match.groups())
    return hours * 3600 + minutes * 60 + seconds + frames / fps
