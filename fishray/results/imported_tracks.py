"""Imported tracks, in `_imported_tracks/`. They cannot be recomputed, so they are kept apart from the `tracks` table.

A file's name joins three digests: of the sequence's content and detections, of its ID, and of the imported boxes. The
first lets the tracks follow a rename, and keeps them off other footage.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fishray.results.store import Results, encode_parquet, get_stored_settings, read_parquet, write_parquet
from fishray.results.transaction import Transaction
from fishray.results.videos import Video
from fishray.schemas import SCHEMAS
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

_FILE_NAME = re.compile(r"(?P<content>[0-9a-f]{16})-(?P<sequence>[0-9a-f]{16})-[0-9a-f]{16}\.parquet")


def list_imported_tracks(results: Results) -> list[Location]:
    return [file for file, _ in _get_directory(results).iter_children() if _FILE_NAME.fullmatch(file.name)]


def find_imported_tracks(results: Results, sequences: Mapping[str, list[Video]]) -> dict[str, Location]:
    """Return the file of each sequence that has imported tracks. Of sequences with equal content, the ID decides."""
    files: dict[str, dict[str, Location]] = defaultdict(dict)
    for file in list_imported_tracks(results):
        content, sequence, _ = file.name.split("-")
        files[content][sequence] = file
    contents = {name: _compute_content_digest(chapters) for name, chapters in sequences.items()} if files else {}
    matches = {name: files[content].pop(compute_digest(name), None) for name, content in contents.items()}
    return {
        name: file or files[contents[name]].popitem()[1]
        for name, file in matches.items()
        if file or files[contents[name]]
    }


def write_imported_tracks(results: Results, chapters: list[Video], tracks: pa.Table, source: str) -> Location:
    tracks = tracks.select(SCHEMAS["tracks"].names).cast(SCHEMAS["tracks"])
    boxes_digest = hashlib.sha256(encode_parquet(tracks, {})).hexdigest()[:16]
    digests = _compute_content_digest(chapters), compute_digest(chapters[0].sequence_id), boxes_digest
    settings = {"imported_from": source, "video_ids": [video.video_id for video in chapters]}
    write_parquet(file := _get_directory(results) / f"{'-'.join(digests)}.parquet", tracks, settings)
    return file


def retire_imported_tracks(results: Results, transaction: Transaction) -> int:
    """Move all imported tracks to `replaced/`, where they are kept but not used. Return their number."""
    files = list_imported_tracks(results)
    for file in files:
        (_get_directory(transaction.staged) / "replaced" / file.name).write(file.read())
        transaction.delete_file(file)
    return len(files)


def read_imported_tracks(file: Location, chapters: list[Video]) -> tuple[pa.Table, dict[str, Any]]:
    """Return the tracks under the present names of `chapters`, and the settings to store with them."""
    tracks = read_parquet(file)
    settings = get_stored_settings(tracks)
    chapter_indices = pc.index_in(tracks["video_id"], pa.array(settings.pop("video_ids")))
    columns = dict(zip(tracks.column_names, tracks.columns, strict=True))
    columns["video_id"] = pa.array([video.video_id for video in chapters]).take(chapter_indices)
    columns["sequence_id"] = pa.repeat(chapters[0].sequence_id, len(tracks))
    return pa.table(columns), settings


def _compute_content_digest(chapters: list[Video]) -> str:
    return compute_digest(
        [(v.content_hash or v.video_id, v.detect_key, v.frames_analysed, v.offset_s) for v in chapters]
    )


def _get_directory(results: Results) -> Location:
    return results.root / "_imported_tracks"
