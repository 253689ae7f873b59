"""Telemetry in the SRT subtitles of DJI drones. Unparsable values are omitted, never estimated."""

import contextlib
import datetime
import io
import math
import re
from typing import NamedTuple

_NUMBER = r"([+-]?\d{1,6}(?:\.\d+)?)"
_TERMINATOR = r"(?=[^\d.])"  # a truncated file may end in the middle of a number
_START = re.compile(r"(?<!\d)(\d\d?):(\d\d):(\d\d)[,.](\d{3}) *-->")
_TIMESTAMP = re.compile(r"(?<!\d)(\d{4})[-./](\d\d?)[-./](\d\d?)[ T](\d\d?):(\d\d):(\d\d)")
_GPS = re.compile(rf"(?:GPS|RTK) ?\( ?{_NUMBER}, ?{_NUMBER}(?:, ?[-\d.]{{1,12}}(M?))?\)", re.IGNORECASE)
_LATITUDE, _LONGITUDE, _HEIGHT, _ALTITUDE = (
    re.compile(rf"(?<![\w.])(?:{names})(?: ?[:=] ?| |\(){_NUMBER}{_TERMINATOR}", re.IGNORECASE)
    for names in ("latitude", "longt?itude", "rel_alt|barometer|hb|h", "abs_alt|altitude")
)


class TelemetryRecord(NamedTuple):
    time_s: float
    recorded_at: str | None
    latitude: float | None
    longitude: float | None
    height_m: float | None
    altitude_m: float | None


def parse_subtitles(text: str, gps_order: str = "auto") -> list[TelemetryRecord]:
    """Return records sorted by time. If no subtitle has a start time, use the drone's timestamps instead."""
    subtitles = re.split(r"(?<=\n)[ \t]*\n", io.StringIO(text, newline=None).read())
    blocks = [(block, _parse_start_s(block), _parse_timestamp(block)) for block in subtitles]
    if all(start_s is None for _, start_s, _ in blocks):
        dated = [(block, timestamp) for block, _, timestamp in blocks if timestamp]
        blocks = [(block, (timestamp - dated[0][1]).total_seconds(), timestamp) for block, timestamp in dated]
    records = []
    for block, start_s, timestamp in blocks:
        heights = _parse_field(_HEIGHT, block), _parse_field(_ALTITUDE, block)
        values = (timestamp.isoformat() if timestamp else None, *_parse_position(block, gps_order), *heights)
        if start_s is not None and set(values) != {None}:
            records.append(TelemetryRecord(start_s, *values))
    return sorted(_convert_radians(records), key=lambda record: record.time_s)


def _convert_radians(records: list[TelemetryRecord]) -> list[TelemetryRecord]:
    """Some firmware writes radians without a unit. As degrees, that range is open ocean in the Gulf of Guinea."""
    if any(abs(record.latitude or 0) > math.pi / 2 or abs(record.longitude or 0) > math.pi for record in records):
        return records
    return [
        record._replace(latitude=math.degrees(record.latitude), longitude=math.degrees(record.longitude))
        if record.latitude is not None and record.longitude is not None
        else record
        for record in records
    ]


def _parse_start_s(block: str) -> float | None:
    start = _START.search(block)
    return int(start[1]) * 3600 + int(start[2]) * 60 + float(f"{start[3]}.{start[4]}") if start else None


def _parse_timestamp(block: str) -> datetime.datetime | None:
    if timestamp := _TIMESTAMP.search(block):
        with contextlib.suppress(ValueError):
            return datetime.datetime(*map(int, timestamp.groups()))  # type: ignore[arg-type]
    return None


def _parse_field(pattern: re.Pattern[str], block: str) -> float | None:
    return float(match[1]) if (match := pattern.search(block)) else None


def _parse_position(block: str, gps_order: str) -> tuple[float | None, float | None]:
    latitude, longitude = _parse_field(_LATITUDE, block), _parse_field(_LONGITUDE, block)
    if latitude is None and (gps := _GPS.search(block)):
        longitude, latitude = float(gps[1]), float(gps[2])
        # Only the Matrice dialect, whose third value ends in `M`, writes the latitude first.
        is_latitude_first = abs(latitude) > 90 or (bool(gps[3]) and abs(longitude) <= 90)
        if gps_order == "latitude-first" or (gps_order == "auto" and is_latitude_first):
            latitude, longitude = longitude, latitude
    if latitude is None or longitude is None or abs(latitude) > 90 or abs(longitude) > 180:
        return None, None
    return (latitude, longitude) if latitude or longitude else (None, None)  # 0, 0 means no GPS fix
