"""The lock that every writer of tables takes. It first recovers from a killed writer, and migrates format 1."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa

from fishray.errors import DamagedFileError
from fishray.results.imported_tracks import write_imported_tracks
from fishray.results.lease import acquire_lease
from fishray.results.manifest import Manifest
from fishray.results.store import Results, get_stored_settings, read_parquet
from fishray.results.transaction import apply_journal
from fishray.results.videos import by_sequence, read_videos
from fishray.storage.files import map_io


@contextlib.contextmanager
def lock_results(results: Results, *, brief: bool = False) -> Iterator[None]:
    """Hold the lease of `results`. See `acquire_lease` for `brief`."""
    with acquire_lease(results, brief=brief):
        apply_journal(results)
        videos_file = results.get_file("videos")
        if results.videos_backup.has_file():
            try:
                read_parquet(videos_file)
                source, target = videos_file, results.videos_backup
            except DamagedFileError:
                read_parquet(results.videos_backup)
                source, target = results.videos_backup, videos_file
            if source is not videos_file or source.read() != target.read():
                target.write(source.read())
        elif videos_file.has_file():
            _migrate_tracks(results)
            results.videos_backup.write(videos_file.read())  # Last, because its absence marks format 1.
        yield


def _migrate_tracks(results: Results) -> None:
    """Format 1 kept imported tracks only in the `tracks` table, and had no column `track_summaries.static`."""
    sequences = by_sequence(read_videos(results))

    def migrate_sequence(name: str) -> None:
        with contextlib.suppress(DamagedFileError):
            if source := results.read_settings("tracks", name).get("imported_from"):
                write_imported_tracks(results, sequences[name], results.read_table("tracks", name), source)
        with contextlib.suppress(DamagedFileError):
            if "static" not in (summaries := results.read_table("track_summaries", name)).column_names:
                migrated = summaries.append_column("static", pa.repeat(False, len(summaries)))
                results.write_table("track_summaries", name, migrated, get_stored_settings(summaries))

    list(map_io(migrate_sequence, sequences.keys() & Manifest.from_results(results).tracks_keys, results.root))
