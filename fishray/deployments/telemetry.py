"""Copies DJI subtitle files from beside their videos into `telemetry`, so that counting needs no archive."""

import contextlib
import posixpath
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from fishray.formats.dji import TelemetryRecord, parse_subtitles
from fishray.results.store import Results, make_file_stem
from fishray.results.videos import Video
from fishray.schemas import SCHEMAS
from fishray.storage.files import map_in_threads
from fishray.storage.location import Location, escape_path
from fishray.storage.s3_requests import split_url

MAX_SUBTITLE_BYTES = 200 * 2**20  # about three hours at 60 subtitles a second
_MAX_LISTED_DIRECTORIES = 10
_TIME_TOLERANCE_S = 2.0  # Older drones write one subtitle a second, starting at 1 s.


def find_videos_with_telemetry(results: Results, videos: list[Video]) -> set[str]:
    names = {file.name for file, _ in (results.root / "telemetry").iter_children()}
    return {video.video_id for video in videos if names and f"{make_file_stem(video.video_id)}.parquet" in names}


def has_dji_name(video: Video) -> bool:
    return "DJI" in video.video_id.rpartition("/")[2].upper()


def find_subtitles(videos: list[Video]) -> list[tuple[str, Location]]:
    """Return (video ID, subtitle file) pairs."""
    directories = {video.path.rpartition("/")[0] for video in videos}
    listings = map_in_threads(lambda listing: _list_subtitles(*listing), _plan_listings(directories))
    files = {escape_path(file.url)[:-4]: file for listing in listings for file in listing}
    return [(video.video_id, files[stem]) for video in videos if (stem := video.path.rpartition(".")[0]) in files]


def store_telemetry(results: Results, gps_order: str, subtitles: tuple[str, Location]) -> None:
    video_id, file = subtitles
    records = []
    with contextlib.suppress(OSError):
        records = parse_subtitles(file.read().decode(errors="replace"), gps_order)
    if rows := [{"video_id": video_id} | record._asdict() for record in records]:
        table = pa.Table.from_pylist(rows, SCHEMAS["telemetry"])
        results.write_table("telemetry", video_id, table, {"gps_order": gps_order})


class TelemetryReader:
    """Reads each video's table at most once."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._tables: dict[str, pa.Table | None] = {}

    def get_fix(self, video_id: str, time_s: float) -> dict[str, Any]:
        """Return the columns of the subtitle at `time_s`, or {} if none is within `_TIME_TOLERANCE_S`."""
        if video_id not in self._tables:
            exists = self._results.get_file("telemetry", video_id).has_file()
            self._tables[video_id] = self._results.read_table("telemetry", video_id) if exists else None
        if (table := self._tables[video_id]) is None:
            return {}
        index = max(0, int(np.searchsorted(table["time_s"], time_s + 1e-3, "right")) - 1)  # Subtitle times are in ms.
        (row,) = table.slice(index, 1).to_pylist()
        is_near = abs(row["time_s"] - time_s) <= _TIME_TOLERANCE_S
        return {name: row[name] for name in TelemetryRecord._fields[1:]} if is_near else {}


def _plan_listings(directories: set[str]) -> list[tuple[Location, bool]]:
    """Return (directory, is_recursive). On S3, one listing of a common ancestor replaces a request per directory."""
    listings, paths_by_bucket = list[tuple[Location, bool]](), defaultdict[str, list[str]](list)
    for directory in map(Location, filter(None, directories)):
        if directory.is_s3:
            paths_by_bucket[split_url(directory.url)[0]].append(directory.url.removeprefix("s3://"))
        else:
            listings.append((directory, False))
    for paths in paths_by_bucket.values():
        is_recursive = len(paths) > _MAX_LISTED_DIRECTORIES
        listed_paths = [posixpath.commonpath(paths)] if is_recursive else paths
        listings += [(Location(f"s3://{path}"), is_recursive) for path in listed_paths]
    return listings


def _list_subtitles(directory: Location, is_recursive: bool) -> list[Location]:
    try:
        if is_recursive:
            files = [(directory / path, info) for path, info in directory.list_files_recursively().items()]
        else:
            files = list(directory.iter_children())
    except OSError:  # Counting continues without positions if the archive is inaccessible.
        return []
    return [file for file, info in files if file.name.lower().endswith(".srt") and info["size"] <= MAX_SUBTITLE_BYTES]
