"""The manifest: the key columns and metadata of `deployments`, which record the tracks and counts that are current."""

import contextlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from fishray.counting.settings import CountSettings
from fishray.errors import DamagedFileError, FishrayError
from fishray.results.store import Results, get_stored_settings, write_parquet
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.schemas import SCHEMAS, SHARED_TABLES
from fishray.storage.files import compute_digest

Row = dict[str, Any]
SPECIES_STATE = "species"  # metadata key: the digest of the class list and the classifier that the counts include
_FINISHED = "finished"  # metadata key: the digest of the rows and settings, set once the other tables agree with them


@dataclass(frozen=True)
class Manifest:
    tracks_keys: dict[str, str]  # by sequence ID; stale ones are absent
    counts_keys: dict[str, str]  # by deployment name; stale ones are absent
    settings: dict[str, Any]
    finished_digest: str | None

    @classmethod
    def from_results(cls, results: Results) -> Self:
        try:
            table = results.read_table("deployments", None, ["sequence_id", "tracks_key", "deployment", "counts_key"])
        except DamagedFileError:
            return cls({}, {}, {}, None)
        tracks_keys, settings = _read_keys(table, "sequence_id", "tracks_key"), get_stored_settings(table)
        finished_digest = settings.pop(_FINISHED, None)
        if not all(results.get_file(name).has_file() for name in SHARED_TABLES):
            return cls(tracks_keys, {}, settings, None)
        return cls(tracks_keys, _read_keys(table, "deployment", "counts_key"), settings, finished_digest)

    @property
    def count_settings(self) -> CountSettings:
        return CountSettings(**self.settings.get("count", {}))

    def is_current(self, rows: list[Row], settings: Mapping[str, Any]) -> bool:
        return self.finished_digest == compute_digest(rows, settings)


def write_manifest(results: Results, rows: list[Row], settings: Mapping[str, Any], is_finished: bool) -> None:
    table = pa.Table.from_pylist(rows, SCHEMAS["deployments"])
    schema_columns = set(table.column_names)
    for name in dict.fromkeys(name for row in rows for name in row if name not in schema_columns):
        table = table.append_column(name, _build_extra_column([row.get(name) for row in rows]))
    _write_deployments(results, table, {**settings, _FINISHED: compute_digest(rows, settings) if is_finished else None})


def invalidate_sequences(results: Results, sequence_ids: Collection[str]) -> None:
    """Mark the tracks of `sequence_ids`, and the counts of their deployments, as stale."""
    if not sequence_ids or not Manifest.from_results(results).tracks_keys:
        return
    table = results.read_table("deployments")
    settings = get_stored_settings(table) | {_FINISHED: None}
    stale_tracks = pc.is_in(table["sequence_id"], pa.array(list(sequence_ids), pa.string()))
    stale_counts = pc.is_in(table["deployment"], table["deployment"].filter(stale_tracks))
    for column, is_stale in (("tracks_key", stale_tracks), ("counts_key", stale_counts)):
        keys = pc.if_else(is_stale, pa.scalar(None, pa.string()), table[column])
        table = table.set_column(table.schema.get_field_index(column), table.schema.field(column), keys)
    _write_deployments(results, table, settings)


def read_kept_rows(results: Results, name: str, deployments: Collection[str]) -> pa.Table:
    """Return the rows of the shared table `name` for `deployments`, in the present schema; none if it is damaged."""
    tables = [SCHEMAS[name].empty_table()]
    with contextlib.suppress(DamagedFileError):
        tables += [results.read_table(name)] if deployments else []
    stored = pa.concat_tables(tables, promote_options="default").select(SCHEMAS[name].names).cast(SCHEMAS[name])
    return stored.filter(pc.is_in(stored["deployment"], pa.array(list(deployments), pa.string())))


def read_errors(results: Results) -> dict[str, str]:
    """Return the message for each sequence or deployment that the last refresh could not update."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads((results.manifest_directory / "errors.json").read())
    return {}


def write_errors(results: Results, errors: dict[str, str]) -> None:
    if errors != read_errors(results):
        (results.manifest_directory / "errors.json").write(json.dumps(errors, indent=1).encode())


def read_tracked_sequences(results: Results) -> dict[str, list[Video]]:
    """Return the chapters of each sequence that has analysed frames and current tracks."""
    current_ids = {row["sequence_id"] for row in results.read_rows("deployments") if row["tracks_key"]}
    sequences = {
        name: chapters
        for name, chapters in by_sequence(read_videos(results)).items()
        if name in current_ids and any(video.has_detections and video.frames_analysed for video in chapters)
    }
    if not sequences:
        raise FishrayError(f"{results.root}: holds no tracks; `fishray track` makes them from the detections")
    return sequences


def _read_keys(table: pa.Table, name_column: str, key_column: str) -> dict[str, str]:
    pairs = zip(table[name_column].to_pylist(), table[key_column].to_pylist(), strict=True)
    return {name: key for name, key in pairs if key}


def _build_extra_column(values: list[Any]) -> pa.Array:
    """Fall back to strings, because two sheets may give one column different types."""
    if any(isinstance(value, str) for value in values) or all(value is None for value in values):
        return pa.array([None if value is None else str(value) for value in values], pa.string())
    return pa.array(values)


def _write_deployments(results: Results, table: pa.Table, settings: Mapping[str, Any]) -> None:
    """Bypass `Results.write_table`, which would drop the sheet's extra columns."""
    results.confirm_lease()
    write_parquet(results.get_file("deployments"), table, settings)
