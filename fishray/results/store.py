"""Reads and writes the Parquet files of a results directory: `<table>/*.parquet`, with one fixed file name per key."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from fishray.errors import DamagedFileError, FishrayError
from fishray.schemas import FORMAT_VERSION, SCHEMAS
from fishray.storage.files import compute_digest
from fishray.storage.location import Location, PathLike

_METADATA_KEY = "fishray"
_MANAGED_FILE = re.compile(r"(\w+-)?[0-9a-f]{16}\.parquet|\.[0-9a-f]{32}\.draft")


class Results:
    """A results directory. `key` is a video ID, sequence ID or deployment name, or None for a single-file table."""

    def __init__(self, path: PathLike) -> None:
        self.root = Location.from_path(path)
        self.work_directory = self.root / "_work"
        self.edits_directory = self.root / "edits"
        self.species_directory = self.root / "species"
        self.manifest_directory, self.models_directory = self.root / "_manifest", self.root / "_models"
        self.videos_backup = self.manifest_directory / "videos.backup"
        self.damaged_tables: dict[str, str] = {}  # error messages, set by `open_results`
        self.before_write: Callable[[], None] | None = None  # set by `acquire_lease`; raises if the lease was lost

    def __reduce__(self) -> tuple:
        return Results, (self.root.url,)

    @classmethod
    def existing(cls, path: PathLike) -> Self:
        """Open `path`. Raise `FishrayError` if it is not a results directory."""
        results = cls(path)
        if not results.is_initialised:
            raise FishrayError(f"{path}: not a results directory, because it has no videos/videos.parquet")
        return results

    @property
    def is_initialised(self) -> bool:
        return self.get_file("videos").has_file() or self.videos_backup.has_file()

    def get_file(self, table: str, key: str | None = None) -> Location:
        return self.root / table / f"{table if key is None else make_file_stem(key)}.parquet"

    def read_table(self, table: str, key: str | None = None, columns: list[str] | None = None) -> pa.Table:
        return read_parquet(self.get_file(table, key), columns)

    def read_rows(self, table: str) -> list[dict[str, Any]]:
        """Return the rows of a single-file table, or [] if it does not exist."""
        return self.read_table(table).to_pylist() if self.get_file(table).has_file() else []

    def read_settings(self, table: str, key: str | None = None) -> dict[str, Any]:
        """Return the settings in a file's metadata, or {} if it does not exist."""
        file = self.get_file(table, key)
        return get_stored_settings(read_parquet(file, columns=[])) if file.has_file() else {}

    def write_table(self, table: str, key: str | None, content: pa.Table, settings: Mapping[str, Any]) -> None:
        self.confirm_lease()
        write_parquet(self.get_file(table, key), content.select(SCHEMAS[table].names).cast(SCHEMAS[table]), settings)

    def write_rows(self, table: str, rows: Iterable[Mapping[str, Any]], settings: Mapping[str, Any]) -> None:
        self.write_table(table, None, pa.Table.from_pylist(list(rows), SCHEMAS[table]), settings)

    def prune_files(self, tables: Iterable[str], kept_keys: Iterable[str]) -> None:
        """Delete the files of all other keys, and leftover temporary files. Files that fishray did not name remain."""
        self.confirm_lease()
        kept_names = {f"{make_file_stem(key)}.parquet" for key in kept_keys}
        for table in tables:
            names = set((self.root / table).list_names()) - kept_names
            (self.root / table).delete_children(sorted(filter(_MANAGED_FILE.fullmatch, names)))

    def confirm_lease(self) -> None:
        if self.before_write:
            self.before_write()


def make_file_stem(key: str) -> str:
    """Join a readable form of `key` and its digest, which keeps stems distinct on case-insensitive file systems."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', key)[-60:].strip('_')}-{compute_digest(key)}".lstrip("-")


def encode_parquet(content: pa.Table, settings: Mapping[str, Any], **overrides: Any) -> bytes:
    """`overrides` are options of `pyarrow.parquet.write_table`."""
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, "settings": settings})}
    buffer = pa.BufferOutputStream()
    options = {"compression": "zstd", "row_group_size": 2**17, "write_page_checksum": True} | overrides
    pq.write_table(content.replace_schema_metadata(metadata), buffer, **options)
    return buffer.getvalue().to_pybytes()


def write_parquet(file: Location, content: pa.Table, settings: Mapping[str, Any], **overrides: Any) -> None:
    write_encoded_table(file, encode_parquet(content, settings, **overrides))


def write_encoded_table(file: Location, content: bytes) -> None:
    try:
        file.write(content)
    except OSError as error:
        raise FishrayError(f"{file}: cannot be written: {error}") from error


def read_parquet(file: Location, columns: list[str] | None = None) -> pa.Table:
    try:
        with _open_parquet(file, has_all_columns=columns is None) as stream:
            content = pq.ParquetFile(stream, page_checksum_verification=True).read(columns, use_threads=False)
        version = _parse_metadata(content)["format_version"]
    except FileNotFoundError as error:
        raise DamagedFileError(f"{file}: is missing") from error
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        # Arrow reports corrupt bytes as a bare OSError; a failure of the storage has an errno or a subclass.
        is_storage_error = isinstance(error, OSError) and (type(error) is not OSError or error.errno is not None)
        error_type = FishrayError if is_storage_error or isinstance(error, MemoryError) else DamagedFileError
        raise error_type(f"{file}: cannot be read as a fishray table: {str(error).strip()}") from error
    if version > FORMAT_VERSION:
        raise FishrayError(f"{file}: has format {version}, from a later fishray; upgrade to read it")
    return content


def _open_parquet(file: Location, has_all_columns: bool) -> AbstractContextManager:
    if file.is_local:
        return pa.OSFile(file.url)  # a third faster than fsspec on small files
    return pa.BufferReader(file.read()) if has_all_columns else file.open()


def get_stored_settings(content: pa.Table) -> dict[str, Any]:
    return _parse_metadata(content)["settings"]


def _parse_metadata(content: pa.Table) -> dict[str, Any]:
    return json.loads((content.schema.metadata or {})[_METADATA_KEY.encode()])
