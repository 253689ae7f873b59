"""Opens a results directory as an in-memory DuckDB database with one view per table, and `counted_tracks`."""

import difflib
import glob
import re
import tempfile
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path

import duckdb

from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from fishray.schemas import NOT_AN_ANIMAL, SCHEMAS

COUNTED_TRACKS = "counted_tracks"  # a view without files of its own
VIEW_NAMES = (*SCHEMAS, COUNTED_TRACKS)

KeyFilter = dict[str, set[str]]  # the allowed values of each key column

# Only fishray's file names: a sync tool's "conflicted copy" would count twice, and macOS's "._" files are not Parquet.
_KEYED_FILES = "[!.]*" + "[0-9a-f]" * 15 + ".parquet"


def connect_database(
    results: Results, deployments: Iterable[str] = (), tables: Collection[str] = VIEW_NAMES
) -> duckdb.DuckDBPyConnection:
    """A table without files is an empty view. If `deployments` is not empty, only their files are opened."""
    results.read_settings("videos")  # raises on a newer format version
    database = duckdb.connect(config=_build_duckdb_config())
    if not results.root.is_local:
        database.register_filesystem(results.root.filesystem)  # DuckDB would have to download its own S3 extension.
    keys = _build_key_filter(results, to_name_list(deployments))
    for table in list_stored_tables(tables):
        if message := results.damaged_tables.get(table):  # Reading it fails, instead of omitting a file's rows.
            source = f"({_format_null_select(table)}) WHERE error({_quote_literal(message)})"
            database.execute(f'CREATE VIEW "{table}" AS SELECT * FROM {source}')
        else:
            _create_view(database, table, _list_file_patterns(database, results, table, keys), keys)
    if COUNTED_TRACKS in tables:
        has_classes = any((results.root / "track_classes").iter_children())
        _create_counted_tracks_view(database, _find_edited_sequences(results), has_classes)
    return database


def list_stored_tables(views: Collection[str]) -> list[str]:
    """Return the tables whose files `views` read."""
    names = (
        {*views, "tracks", "track_summaries", "corrected_tracks", "track_classes"} if COUNTED_TRACKS in views else views
    )
    return [table for table in SCHEMAS if table in names]


def find_referenced_tables(sql: str) -> list[str]:
    """Return the tables that `sql` names, or all if it names none. Each view costs a listing, which is slow on S3."""
    words = set(re.findall(r"\w+", sql.lower()))
    return [table for table in VIEW_NAMES if table in words] or list(VIEW_NAMES)


def to_name_list(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def select_deployment_videos(results: Results, deployments: list[str]) -> list[Video]:
    """Return all videos if `deployments` is empty. An unknown name raises, or it would look like a zero count."""
    rows = results.read_rows("deployments") if deployments else []
    stored_names = {row["deployment"] for row in rows}
    for name in sorted(set(deployments) - stored_names):
        hint = "".join(f" (the nearest is '{match}')" for match in difflib.get_close_matches(name, stored_names, 1, 0))
        raise UsageError(f"{results.root} has no deployment '{name}'{hint}")
    sequence_ids = {row["sequence_id"] for row in rows if row["deployment"] in deployments}
    return [video for video in read_videos(results) if not deployments or video.sequence_id in sequence_ids]


def _build_duckdb_config() -> dict:
    temp_directory = str(Path(tempfile.gettempdir(), f"fishray-query-{uuid.uuid4().hex}"))
    return {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": temp_directory}


def _build_key_filter(results: Results, deployments: list[str]) -> KeyFilter:
    if not deployments:
        return {}
    videos = select_deployment_videos(results, deployments)
    return {
        "deployment": set(deployments),
        "video_id": {video.video_id for video in videos},
        "sequence_id": {video.sequence_id for video in videos},
    }


def _list_file_patterns(
    database: duckdb.DuckDBPyConnection, results: Results, table: str, keys: KeyFilter
) -> list[str]:
    """DuckDB treats every path as a glob pattern, so literal paths are escaped."""
    if results.get_file(table).has_file():
        return [glob.escape(results.get_file(table).url)]
    if keys:
        files = (results.get_file(table, key) for key in sorted(set().union(*keys.values())))
        return [glob.escape(file.url) for file in files if file.has_file()]
    pattern = f"{glob.escape((results.root / table).url)}/{_KEYED_FILES}"
    return [pattern] if database.execute(f"FROM glob({_quote_literal(pattern)}) LIMIT 1").fetchone() else []


def _create_view(database: duckdb.DuckDBPyConnection, table: str, patterns: list[str], keys: KeyFilter) -> None:
    files = f"read_parquet({_format_sql_list(patterns)}, hive_partitioning = false)"
    source = files if patterns else f"({_format_null_select(table)} LIMIT 0)"
    column = next((name for name in keys if name in SCHEMAS[table].names), None)
    condition = f"WHERE {column} IN {_format_sql_list(keys[column])}" if column else ""
    try:
        database.execute(f'CREATE VIEW "{table}" AS SELECT * FROM {source} {condition}')
    except duckdb.Error as error:
        raise FishrayError(f"the table {table} cannot be read: {error}") from None


def _find_edited_sequences(results: Results) -> set[str]:
    """Test for the file, not for rows: `corrected_tracks` is empty if review deleted every track of the sequence."""
    file_names = {file.name for file, _ in (results.root / "corrected_tracks").iter_children()}
    sequence_ids = {video.sequence_id for video in read_videos(results)} if file_names else set()
    return {name for name in sequence_ids if results.get_file("corrected_tracks", name).name in file_names}


def _create_counted_tracks_view(
    database: duckdb.DuckDBPyConnection, edited_sequence_ids: set[str], has_classes: bool
) -> None:
    """The view has the columns of `corrected_tracks`, and takes each sequence's rows from exactly one table."""
    columns = ", ".join(f'"{name}"' for name in SCHEMAS["corrected_tracks"].names)
    is_edited = f"sequence_id IN (SELECT unnest({_format_sql_list(edited_sequence_ids)}))"
    # Summaries that an earlier release wrote have no column `static`.
    summaries = f"FROM track_summaries UNION ALL BY NAME {_format_null_select('track_summaries')}"
    animals = f"tracks ANTI JOIN (FROM ({summaries}) WHERE static) USING (sequence_id, track_id)"
    boxes = (
        f"SELECT {columns} FROM corrected_tracks WHERE {is_edited} "
        f"UNION ALL SELECT {columns} FROM (SELECT *, false AS reviewed FROM {animals}) WHERE NOT {is_edited}"
    )
    if has_classes:
        boxes = (
            "SELECT boxes.* REPLACE (coalesce(classes.class_name, boxes.class_name) AS class_name) "
            f"FROM ({boxes}) AS boxes LEFT JOIN track_classes AS classes USING (sequence_id, track_id) "
            f"WHERE classes.class_name IS DISTINCT FROM {_quote_literal(NOT_AN_ANIMAL)}"
        )
    database.execute(f"CREATE VIEW {COUNTED_TRACKS} AS {boxes}")


def _format_null_select(table: str) -> str:
    """The types are declared in SQL, because creating even an empty Arrow table imports pandas."""
    columns = (f'NULL::{_to_sql_type(str(field.type))} AS "{field.name}"' for field in SCHEMAS[table])
    return f"SELECT {', '.join(columns)}"


def _to_sql_type(arrow_type: str) -> str:
    """DuckDB accepts Arrow's names for primitive types, and reads half floats as floats."""
    if arrow_type.startswith("list<item: "):
        return _to_sql_type(arrow_type.removeprefix("list<item: ").removesuffix(">")) + "[]"
    return "float" if arrow_type == "halffloat" else arrow_type


def _format_sql_list(values: Iterable[str]) -> str:
    return f"[{', '.join(map(_quote_literal, values))}]::VARCHAR[]"


def _quote_literal(value: str) -> str:
    """A view definition cannot take bound parameters."""
    return "'" + value.replace("'", "''") + "'"
