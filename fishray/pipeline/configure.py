"""Applies a command's arguments to a directory's stored configuration, and `fishray config`."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from fishray.cluster.executor import Executor
from fishray.deployments.sequences import assign_sequences
from fishray.deployments.sheets import Sheets
from fishray.deployments.validation import validate_sheet
from fishray.deployments.windows import find_counted_intervals, find_windowed_videos
from fishray.errors import UsageError, format_unknown_key
from fishray.pipeline.count import CountPlan
from fishray.pipeline.moves import commit_videos
from fishray.pipeline.refresh import classify_new_tracks, refresh_tracks
from fishray.progress import Progress, ignore_progress
from fishray.results.configuration import SHEET_SETTINGS, STORED_SECTIONS, Configuration
from fishray.results.detections import require_embeddings
from fishray.results.imported_tracks import list_imported_tracks, retire_imported_tracks
from fishray.results.inventory import find_damage
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.transaction import Transaction
from fishray.results.videos import Interval, Video, read_videos
from fishray.settings import Settings
from fishray.settings.loading import load_settings
from fishray.storage.location import PathLike

_log = logging.getLogger("fishray")


@dataclass(frozen=True)
class ConfigurationUpdate:
    previous: Configuration
    current: Configuration
    previous_sheets: Sheets
    sheets: Sheets

    @classmethod
    def from_settings(cls, results: Results, previous: Configuration, settings: Settings) -> Self:
        """Read the sheets that `settings` name. Write nothing."""
        sheets = Sheets.from_results(results)
        return cls(previous, previous.with_settings(settings), sheets, sheets.apply_settings(settings.count))

    @property
    def settings(self) -> Settings:
        """The settings for a refresh after `stage_files`, which then reads the stored sheets."""
        return Settings.model_validate(self.current.dump_base_settings())

    @property
    def changes_tracker(self) -> bool:
        return self.current.settings.tracker != self.previous.settings.tracker

    def describe_changes(self) -> list[str]:
        changes = self.current.describe_changes(self.previous)
        for name in SHEET_SETTINGS:
            is_described = any(change.startswith(f"count.{name}:") for change in changes)
            if getattr(self.sheets, name) != getattr(self.previous_sheets, name) and not is_described:
                changes.append(f"count.{name}: the sheet's rows differ")
        return changes

    def log_changes(self) -> None:
        for change in self.describe_changes():
            _log.warning("changed %s", change)

    def validate_sheet(self, results: Results, scanned_videos: Iterable[Video]) -> list[str]:
        """Return the report on the deployments sheet. Raise `FishrayError` if the videos contradict it."""
        videos = [replace(video) for video in scanned_videos]
        assign_sequences([video for video in videos if video.size_bytes is not None], results, self.sheets)
        return validate_sheet(videos, self.sheets, self.current.settings.count, self.previous.settings.count)

    def log_sheet_report(self, results: Results, scanned_videos: Iterable[Video]) -> None:
        for line in self.validate_sheet(results, scanned_videos):
            _log.warning("%s", "".join(filter(str.isprintable, line)))  # Cells may contain terminal escapes.

    def find_needed_intervals(self, results: Results, videos: Collection[Video]) -> dict[str, Interval | None]:
        """Return the time to detect in, or None, by video ID. A video that is needed whole may be missing."""
        return find_counted_intervals(results, videos, self.sheets, self.current.settings.count) if self._skips else {}

    def find_windowed_videos(self, videos: Iterable[Video]) -> set[str]:
        return find_windowed_videos(videos, self.sheets, self.current.settings.count) if self._skips else set()

    @property
    def _skips(self) -> bool:
        return self.current.settings.archive.skip_uncounted and bool(self.sheets.deployments or self.sheets.imported)

    def is_needed(self, results: Results) -> bool:
        return self.sheets != self.previous_sheets or not self.current.is_stored(results)

    def stage_files(self, results: Results, transaction: Transaction, drop_imported_tracks: bool) -> None:
        self.current.write_file(transaction.staged)
        self.sheets.write_changes(transaction.staged, self.previous_sheets)
        if drop_imported_tracks and (count := retire_imported_tracks(results, transaction)):
            _log.warning("note: the tracker replaces the imported tracks of %s sequence(s)", count)

    def revert_counting(self, results: Results) -> None:
        """Restore the count settings and the sheets. Only counting can check a region or a line against a video."""
        settings = self.current.settings.model_copy(update={"count": self.previous.settings.count})
        undo = type(self)(
            self.current, self.current.model_copy(update={"settings": settings}), self.sheets, self.previous_sheets
        )
        undo.stage_files(results, transaction := Transaction(results), drop_imported_tracks=False)
        transaction.commit()


def configure_results(
    results: PathLike, *, reset: Iterable[str] = (), progress: Progress = ignore_progress
) -> dict[str, Any]:
    """Return the configuration that a results directory remembers, after resetting some of it.

    Args:
        results: An existing results directory.
        reset: Dotted keys, or whole sections such as "tracker", to return to their defaults. Tracks and counts follow
            at once; detections follow with the next `run --redo`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The archive, the model and every setting, by dotted key.

    Raises:
        UsageError: A key in `reset` is not a stored setting.
    """
    store = Results.existing(results)
    if keys := [reset] if isinstance(reset, str) else list(reset):
        defaults = _get_default_values(keys)
        with lock_results(store):
            stored = Configuration.from_results(store)
            settings = load_settings(None, defaults, None, stored.dump_base_settings())
            update = ConfigurationUpdate.from_settings(store, stored, settings)
            apply_update(store, update, settings, progress, drop_imported_tracks=update.changes_tracker)
    return Configuration.from_results(store).flatten_values()


def retrack_results(
    store: Results, tracker: PathLike | None, config: PathLike | None, overrides: Mapping[str, Any], progress: Progress
) -> None:
    """Apply the tracker and count settings among the arguments. The caller holds the lock."""
    stored = Configuration.from_results(store)
    settings = load_settings(config, overrides, tracker, stored.dump_base_settings())
    ignored = {"archive": stored.settings.archive, "detect": stored.settings.detect}
    if any(getattr(settings, section) != values for section, values in ignored.items()):
        _log.warning("note: `track` ignores the archive and detect settings; `run` applies them")
    update = ConfigurationUpdate.from_settings(store, stored, settings.model_copy(update=ignored))
    sections = {key.partition(".")[0] for key in overrides} - {"cluster"}
    requests_tracking = bool(tracker) or "tracker" in sections or update.changes_tracker or not (sections or config)
    apply_update(store, update, settings, progress, drop_imported_tracks=requests_tracking)


def apply_update(
    results: Results, update: ConfigurationUpdate, settings: Settings, progress: Progress, drop_imported_tracks: bool
) -> None:
    """Check `update`, store it, and bring the tracks and counts in line with it."""
    videos, damage = read_videos(results), find_damage(results)
    if update.settings.tracker.with_reid:
        require_embeddings(results, videos)
    rows = {video.video_id: replace(video) for video in videos}
    assign_sequences([video for video in rows.values() if video.size_bytes is not None], results, update.sheets)
    _flag_skipped_videos(results, update, rows.values())
    has_new_rows, videos = videos != list(rows.values()), list(rows.values())
    CountPlan.from_sheets(results, videos, update.sheets, update.settings.count)
    update.log_sheet_report(results, videos)
    if has_new_rows or update.is_needed(results) or (drop_imported_tracks and list_imported_tracks(results)):
        update.log_changes()
        update.stage_files(results, transaction := Transaction(results), drop_imported_tracks)
        if has_new_rows:
            commit_videos(results, transaction, rows, results.read_settings("videos"))
        else:
            transaction.commit()
    with Executor(settings.cluster, required_paths=[results.root]) as executor:
        try:
            refresh_tracks(results, videos, update.settings, executor, progress, damage)
        except UsageError:
            update.revert_counting(results)
            raise
        classify_new_tracks(results, settings.cluster, executor, progress)


def _flag_skipped_videos(results: Results, update: ConfigurationUpdate, videos: Collection[Video]) -> None:
    """Mark the videos of which `update` counts skipped frames as pending, for the next run."""
    needed = update.find_needed_intervals(results, videos) if any(v.has_skipped_frames for v in videos) else {}
    for video in videos:
        if video.lacks_frames(needed.get(video.video_id, Interval())) and not video.update_status:
            if video.has_detections:
                video.update_status = "pending"
            else:
                video.status = "pending"


def _get_default_values(keys: list[str]) -> dict[str, Any]:
    defaults = Configuration().flatten_values() | {f"count.{name}": "" for name in SHEET_SETTINGS}
    defaults = {key: value for key, value in defaults.items() if "." in key}
    for key in keys:
        if key not in defaults and key not in STORED_SECTIONS:
            raise UsageError(f"--reset: {format_unknown_key(key, [*defaults, *sorted(STORED_SECTIONS)])}")
    return {key: value for key, value in defaults.items() if key in keys or key.partition(".")[0] in keys}
