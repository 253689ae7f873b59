"""Changes several files of a results directory as one unit, through a redo log under `_work/`.

New files are staged in a copy of the directory layout. Writing the journal commits them; whoever holds the lease next
finishes moving them, if this process is killed first. The caller must hold the lease.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence

from fishray.results.store import Results
from fishray.storage.files import map_io
from fishray.storage.location import Location

MapPaths = Callable[[Callable[[str], None], Sequence[str]], Iterable[None]]


class Transaction:
    def __init__(self, results: Results, map_paths: MapPaths | None = None) -> None:
        """`map_paths` distributes the copying of the staged files. By default this process does it."""
        self._results, self._map_paths, self._deleted_paths = results, map_paths, set[str]()
        self.staged = Results(_get_staging_directory(results).url)  # write the new files here
        apply_journal(results)
        # These files are from a transaction that was never committed.
        self.staged.root.delete_children(list(self.staged.root.list_files_recursively()))

    def delete_file(self, file: Location) -> None:
        """Delete `file` on commit, unless a staged file replaces it."""
        self._deleted_paths.add(file.url.removeprefix(f"{self._results.root}/"))

    def commit(self) -> None:
        self._results.confirm_lease()
        deleted_paths = self._deleted_paths - self.staged.root.list_files_recursively().keys()
        _get_journal(self._results).write(json.dumps(sorted(deleted_paths)).encode())
        apply_journal(self._results, self._map_paths)


def apply_journal(results: Results, map_paths: MapPaths | None = None) -> None:
    """Finish the committed transaction, if there is one. Every step is idempotent."""
    journal, staging_directory = _get_journal(results), _get_staging_directory(results)
    if not journal.has_file():
        return
    mark_stale(results)
    paths = list(staging_directory.list_files_recursively())
    copy_file = functools.partial(_copy_file, staging_directory, results.root)
    list(map_paths(copy_file, paths) if map_paths else map_io(copy_file, paths, results.root))
    staging_directory.delete_children(paths)
    results.root.delete_children(json.loads(journal.read() or "[]"))
    journal.delete()


def list_committed_layers(results: Results) -> list[Results]:
    """Return where a reader without the lease finds the committed version of a file, in order of precedence."""
    return [Results(_get_staging_directory(results).url), results] if has_journal(results) else [results]


def mark_stale(results: Results) -> None:
    """Record that the derived tables may not follow the videos and the configuration, until `clear_stale`."""
    _get_stale_marker(results).write(b"stale")


def clear_stale(results: Results) -> None:
    _get_stale_marker(results).delete()


def is_stale(results: Results) -> bool:
    return _get_stale_marker(results).has_file() or has_journal(results)


def has_journal(results: Results) -> bool:
    return _get_journal(results).has_file()


def _copy_file(source_directory: Location, target_directory: Location, path: str) -> None:
    (target_directory / path).write((source_directory / path).read())


def _get_stale_marker(results: Results) -> Location:
    return results.work_directory / "stale"


def _get_journal(results: Results) -> Location:
    return results.work_directory / "transaction.json"


def _get_staging_directory(results: Results) -> Location:
    return results.work_directory / "transaction"
