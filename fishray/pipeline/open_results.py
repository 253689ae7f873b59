"""Opens a results directory for reading, after rebuilding what is damaged or stale, such as a killed run's counts."""

import logging
from collections.abc import Iterable

from fishray.errors import FishrayError
from fishray.results.edit_log import EDIT_REVISIONS, find_edit_logs, get_revisions
from fishray.results.inventory import ALL_TABLES, DERIVED_TABLES, SINGLE_FILE_TABLES, Damage, find_damage
from fishray.results.labels import get_expected_revisions, read_applied_revisions
from fishray.results.lease import get_lease_holder
from fishray.results.manifest import SPECIES_STATE, Manifest, read_errors
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.transaction import is_stale
from fishray.results.videos import read_videos
from fishray.storage.location import PathLike

_MAX_TRACKED_FRAMES = 2_000_000  # about a minute; more is a job for `fishray track`, which can use a cluster
_SILENT_TABLES = (
    *SINGLE_FILE_TABLES,
    "corrected_tracks",
    "track_classes",
)  # a reader takes a missing file of these for no rows

_log = logging.getLogger("fishray")


def open_results(path: PathLike, tables: Iterable[str] = DERIVED_TABLES) -> Results:
    """Open `path` for a command that reads `tables`. Log a warning for each problem that cannot be repaired."""
    results = Results.existing(path)
    warnings, damage = repair_tables(results, tables)
    for warning in warnings:
        _log.warning("warning: %s", warning)
    results.damaged_tables = {table: describe_damage(table, message) for (table, _), message in damage.items()}
    for table in results.damaged_tables.keys() & _SILENT_TABLES:
        raise FishrayError("; ".join([results.damaged_tables[table], *warnings]))
    return results


def repair_tables(results: Results, tables: Iterable[str], damage: Damage | None = None) -> tuple[list[str], Damage]:
    """Return the warnings and the damage that remain. `damage` is that of a check of all tables, if one was made."""
    tables, warnings = sorted({"videos", "deployments", *tables} & set(ALL_TABLES)), []
    found = find_damage(results, tables, "size") if damage is None else damage
    is_damaged = any(table in DERIVED_TABLES for table, _ in found) or bool(damage)
    if is_damaged or (is_stale(results) and not get_lease_holder(results)):
        try:
            _refresh_tables(results, damage)
        except (FishrayError, OSError) as error:
            warnings.append(f"the tables are out of date, and cannot be updated now: {error}")
        else:
            found = find_damage(results, tables, "size")
    if not found and (warning := apply_pending_edits(results)):
        warnings.append(warning)
    return [*warnings, *read_errors(results).values()], found


def apply_pending_edits(results: Results) -> str | None:
    """Return None, or a message that names the tables that remain stale.

    Changes of the class list and of the classifier count as edits. Without any, this costs two listings.
    """
    edit_logs, species_key = find_edit_logs(results), _read_species_key(results)
    if not edit_logs and not species_key:
        return None
    manifest, stale_tables = Manifest.from_results(results), "labels and counts"
    applied = manifest.settings.get(EDIT_REVISIONS, {}), manifest.settings.get(SPECIES_STATE)
    are_counts_current = manifest.finished_digest and applied == (get_revisions(edit_logs), species_key)
    if are_counts_current and read_applied_revisions(results) == get_expected_revisions(edit_logs):
        return None
    from fishray.corrections.reviewed_labels import refresh_labels

    try:
        refresh_labels(Results(results.root.url), read_videos(results))
        stale_tables = "counts"
        _refresh_tables(results, None)
    except (FishrayError, OSError) as error:
        return f"the {stale_tables} do not include the latest edits from review: {error}"
    return None


def describe_damage(table: str, message: str) -> str:
    remedy = "rebuilds it" if table in DERIVED_TABLES else "detects the video again if it is in the archive"
    return f"{message}; `fishray run` {remedy}"


def _read_species_key(results: Results) -> str | None:
    if not any(results.species_directory.iter_children()):
        return None
    from fishray.classification.stored_state import SpeciesState  # slow to import

    state = SpeciesState.from_results(results)
    return state.key if state else None


def _refresh_tables(results: Results, damage: Damage | None) -> None:
    from fishray.pipeline.refresh import refresh_counts  # slow to import, and rarely needed

    writer = Results(results.root.url)  # A lease attaches to one `Results`, and other threads may use the caller's.
    with lock_results(writer, brief=True):
        refresh_counts(writer, read_videos(writer), damage=damage, max_tracked_frames=_MAX_TRACKED_FRAMES)
