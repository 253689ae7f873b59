"""Detects missing and damaged files. `_manifest/<table>.json` has the size and version of each file that was intact.

A file that matches its entry is trusted without being opened, so a check costs one listing per table.
"""

import contextlib
import json
from collections.abc import Collection, Iterable
from typing import Literal

from fishray.errors import DamagedFileError
from fishray.results.manifest import Manifest
from fishray.results.store import Results, read_parquet
from fishray.results.transaction import is_stale
from fishray.results.videos import read_videos
from fishray.schemas import SHARED_TABLES
from fishray.storage.files import map_io
from fishray.storage.location import Location, get_version

DETECTION_TABLES = ("frames", "detections", "embeddings")
TRACK_TABLES = ("tracks", "track_summaries")
DEPLOYMENT_TABLES = ("frame_counts", "time_bins")  # one file per deployment
_OVERLAY_TABLES = ("corrected_tracks", "track_classes")  # one file per sequence, if it has edits or species
SINGLE_FILE_TABLES = ("videos", "deployments", "disagreements", "total_counts", *SHARED_TABLES)
DERIVED_TABLES = (*SINGLE_FILE_TABLES, *TRACK_TABLES, *DEPLOYMENT_TABLES, *_OVERLAY_TABLES, "telemetry")
ALL_TABLES = (*DERIVED_TABLES, *DETECTION_TABLES)
_OPTIONAL_TABLES = ("embeddings", "telemetry", "disagreements", "total_counts", *_OVERLAY_TABLES)

Damage = dict[tuple[str, str | None], str]  # error messages by (table, key)
_Listing = dict[str, list]  # [size, version] by file name
_MAX_SIZED_FILES = 10_000
_DAMAGED_ENTRY = [-1, ""]  # matches no file, so that every later check reads the file again


def find_damage(
    results: Results, tables: Iterable[str] = ALL_TABLES, compare: Literal["size", "version", "content"] = "version"
) -> Damage:
    """Return the files of `tables` that the `videos` table and the manifest promise, but that cannot be read.

    With `compare="size"`, files of another size than recorded have their footer read. With "version", files of another
    modification time or ETag are read completely. With "content", all files are.
    """
    tables = list(tables)
    listings = dict(zip(tables, map_io(lambda table: _list_table(results, table), tables, results.root), strict=True))
    records = dict(zip(tables, map_io(lambda table: _read_record(results, table), tables, results.root), strict=True))
    field_count, is_settled = 1 if compare == "size" else 2, not is_stale(results)

    def is_trusted(table: str, name: str) -> bool:
        listed, record = listings[table].get(name), records[table]
        if not listed or compare == "content":
            return False
        # Format 1 has no records, nor have a running job's new files, and a reader must not open every file.
        if record is None or (not is_settled and name not in record):
            return compare == "size" and table not in SINGLE_FILE_TABLES and listed[0] > 0
        return listed[:field_count] == record.get(name, [])[:field_count]

    def check_file(entry: tuple[str, str | None]) -> str | None:
        table, file = entry[0], results.get_file(*entry)
        recorded = (records[table] or {}).get(file.name)
        is_optional = table in _OPTIONAL_TABLES or (table in SINGLE_FILE_TABLES and not is_settled)
        if file.name not in listings[table] and is_optional and not (recorded and (is_settled or recorded[0] < 0)):
            return None
        return find_read_error(file, footer_only=compare == "size" and recorded != _DAMAGED_ENTRY)

    names = ((table, name) for table in tables for name in listings[table] | (records[table] or {}))
    if is_settled and None not in records.values() and all(is_trusted(*entry) for entry in names):
        return {}
    suspects = [
        (table, key)
        for table, keys in _list_expected_keys(results, tables).items()
        for key in keys
        if not is_trusted(table, results.get_file(table, key).name)
    ]
    messages = map_io(check_file, suspects, results.root)
    return {entry: message for entry, message in zip(suspects, messages, strict=True) if message}


def has_recorded_files(results: Results) -> bool:
    """Return whether a settled local directory has exactly its recorded files: a quick check for `status`.

    Sizes are compared only in tables of up to `_MAX_SIZED_FILES`, because each costs a system call.
    """

    def matches_record(table: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            text = _get_record_file(results, table).read().decode()
            # Each entry has two strings, its name and its version. Splitting is three times as fast as parsing.
            if len(names := text.split('"')[1::4]) <= _MAX_SIZED_FILES:
                return _list_table(results, table) == json.loads(text)
            return json.dumps(_DAMAGED_ENTRY) not in text and sorted(names) == (results.root / table).list_names()
        return False

    return results.root.is_local and not is_stale(results) and all(map(matches_record, ALL_TABLES))


def find_read_error(file: Location, footer_only: bool = False) -> str | None:
    try:
        read_parquet(file, [] if footer_only else None)
    except DamagedFileError as error:
        return str(error)
    return None


def record_files(results: Results, damage: Collection[tuple[str, str | None]], tables: Iterable[str]) -> None:
    """Record every present file of `tables` as intact, except those in `damage`."""

    def record_table(table: str) -> None:
        damaged = {results.get_file(*entry).name: _DAMAGED_ENTRY for entry in damage if entry[0] == table}
        if (listing := _list_table(results, table) | damaged) != _read_record(results, table):
            _get_record_file(results, table).write(json.dumps(listing).encode())

    results.confirm_lease()
    list(map_io(record_table, tables, results.root))


def select_keys(damage: Damage, tables: Collection[str]) -> set[str]:
    return {key for table, key in damage if table in tables and key is not None}


def _list_expected_keys(results: Results, tables: list[str]) -> dict[str, Collection[str | None]]:
    videos, manifest = read_videos(results), Manifest.from_results(results)
    analysed_ids = [video.video_id for video in videos if video.has_detections and video.frames_analysed]
    keys: dict[str, Collection[str | None]] = dict.fromkeys(SINGLE_FILE_TABLES, (None,) if videos else ())
    keys |= dict.fromkeys(DETECTION_TABLES, analysed_ids) | {"telemetry": [video.video_id for video in videos]}
    keys |= dict.fromkeys([*TRACK_TABLES, *_OVERLAY_TABLES], manifest.tracks_keys)
    keys |= dict.fromkeys(DEPLOYMENT_TABLES, manifest.counts_keys)
    return {table: keys[table] for table in tables}


def _list_table(results: Results, table: str) -> _Listing:
    children = (results.root / table).iter_children()
    return {file.name: [info["size"], get_version(info)] for file, info in children if file.name.endswith(".parquet")}


def _read_record(results: Results, table: str) -> _Listing | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads(_get_record_file(results, table).read())
    return None


def _get_record_file(results: Results, table: str) -> Location:
    return results.manifest_directory / f"{table}.json"
