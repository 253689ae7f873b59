"""Cache invalidation: recomputes the tables that derive from detections, sheets and edits, where they are stale.

Each sequence's tracks and each deployment's counts have a key, which is a digest of their inputs. The manifest stores
the keys of the files that are current. `_Refresh.update_tables` lists the steps.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fishray.classification.track_tables import SequenceInputs, TrackTables, delete_track_tables, read_sequence_inputs
from fishray.cluster.executor import Executor
from fishray.cluster.named_tasks import run_named_tasks
from fishray.corrections.corrected_tracks import store_disagreements, write_corrected_tracks
from fishray.corrections.reviewed_labels import refresh_labels
from fishray.deployments.sheets import Sheets
from fishray.deployments.telemetry import find_subtitles, find_videos_with_telemetry, has_dji_name, store_telemetry
from fishray.errors import FishrayError
from fishray.formats.deployments import SheetRow
from fishray.pipeline.count import CountPlan, count_deployment, dump_count_settings
from fishray.pipeline.track import compute_imported_key, compute_tracks_keys, restore_imported_tracks, track_chapters
from fishray.progress import Progress, ignore_progress
from fishray.results.configuration import Configuration
from fishray.results.detections import require_embeddings
from fishray.results.edit_log import EDIT_REVISIONS, get_revisions
from fishray.results.imported_tracks import find_imported_tracks
from fishray.results.inventory import (
    ALL_TABLES,
    DEPLOYMENT_TABLES,
    DERIVED_TABLES,
    DETECTION_TABLES,
    TRACK_TABLES,
    Damage,
    find_damage,
    find_read_error,
    record_files,
    select_keys,
)
from fishray.results.manifest import (
    SPECIES_STATE,
    Manifest,
    Row,
    read_errors,
    read_kept_rows,
    write_errors,
    write_manifest,
)
from fishray.results.store import Results
from fishray.results.transaction import clear_stale, is_stale, mark_stale
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.schemas import SCHEMAS, SHARED_TABLES
from fishray.settings import ClusterSettings, Settings
from fishray.storage.files import compute_digest

_TRACKED_FRAMES_PER_S = 30_000  # rough rates, used only to decide whether to start actors
_CORRECTED_FRAMES_PER_S = 200_000
_COUNTED_FRAMES_PER_S = 500_000
_CLASSIFIED_FRAMES_PER_S = 100_000
_SEQUENCES_PER_S = 80
_REMOTE_TASK_S = 0.25  # about ten requests to S3
_SUBTITLE_FILES_PER_S = 5
_MERGED_TABLES = (*SHARED_TABLES, "total_counts")
_TRACK_TABLES_KEY = "track_classes"  # in the provenance: the digest of the inputs of all `track_classes`

_log = logging.getLogger("fishray")


def refresh_tracks(
    results: Results,
    videos: list[Video],
    settings: Settings,
    executor: Executor,
    progress: Progress,
    damage: Damage | None = None,
) -> list[str]:
    """Update the stale and damaged tracks and counts under `settings`. Files that are current are not rewritten.

    `damage` is the result of a check of all tables, if the caller made one. Return the errors of the sequences and
    deployments that could not be updated; their previous files and rows remain.
    """
    if settings.tracker.with_reid:
        require_embeddings(results, videos)
    sheets = Sheets.from_results(results).apply_settings(settings.count)
    return _Refresh(results, videos, sheets, settings, executor, progress, damage).update_tables(should_track=True)


def refresh_counts(
    results: Results,
    videos: list[Video],
    imported_rows: list[SheetRow] | None = None,
    damage: Damage | None = None,
    max_tracked_frames: float = math.inf,
    executor: Executor | None = None,
    progress: Progress = ignore_progress,
) -> None:
    """Update the tables after an import, an edit or a failure, with the stored configuration; by default without Ray.

    It tracks only to recover from damage or an unfinished command. `imported_rows` replace `Sheets.imported`.
    """
    sheets, settings = Sheets.from_results(results), Configuration.from_results(results).settings
    sheets = sheets if imported_rows is None else replace(sheets, imported=imported_rows)
    refresh = _Refresh(results, videos, sheets, settings, executor or create_local_executor(), progress, damage)
    lacks_tracks = any(table in (*TRACK_TABLES, "deployments") for table, _ in refresh.damage)
    refresh.update_tables(lacks_tracks or is_stale(results) or bool(read_errors(results)), max_tracked_frames)


def classify_new_tracks(
    results: Results,
    cluster: ClusterSettings,
    executor: Executor,
    progress: Progress,
    should_stop: Callable[[], bool] = bool,
) -> None:
    """If `fishray classify` has set `results` up, embed the tracks that lack crops, and update the tables.

    Call it after `refresh_tracks`. It is a second pass, so that the counts are published even if the backbone cannot be
    loaded or the deadline has passed. The new tracks are then unnamed.
    """
    if not (inputs := read_sequence_inputs(results)) or not inputs.species.state.backbone or should_stop():
        return
    from fishray.classification.embedding import EmbeddingPool, embed_missing_crops  # slow to import

    try:
        pool = EmbeddingPool.from_reference(inputs.species.state.backbone, cluster, executor, progress)
        embed_missing_crops(inputs, pool, should_stop=should_stop)
    except FishrayError as error:
        _log.warning("warning: new tracks stay unnamed: %s", error)
    refresh_counts(results, read_videos(results), executor=executor, progress=progress)


def create_local_executor() -> Executor:
    return Executor(ClusterSettings(min_work_s=1e9))


class _CacheKeys(NamedTuple):
    tracks: dict[str, str]  # by sequence ID
    counts: dict[str, str]  # by deployment name


class _Refresh:
    def __init__(
        self,
        results: Results,
        videos: list[Video],
        sheets: Sheets,
        settings: Settings,
        executor: Executor,
        progress: Progress,
        damage: Damage | None,
    ) -> None:
        self.results, self.tracker, self.executor, self.progress = results, settings.tracker, executor, progress
        self.checked_tables = DERIVED_TABLES if damage is None else ALL_TABLES
        self.damage = find_damage(results, DERIVED_TABLES) if damage is None else damage
        self.manifest, self.previous_errors = Manifest.from_results(results), read_errors(results)
        self.edit_logs = refresh_labels(results, videos)
        self.plan = CountPlan.from_sheets(results, videos, sheets, settings.count)
        sheets.update_files(results)
        self.sequences = by_sequence(videos)
        self.imported_files = find_imported_tracks(results, self.sequences)
        self.sequence_errors: dict[str, str] = {}
        self.deployment_errors: dict[str, str] = {}

    def update_tables(self, should_track: bool, max_tracked_frames: float = math.inf) -> list[str]:
        """Update every derived table. Without `should_track`, the stored tracks count as current."""
        # 1. Compute the expected keys, and compare them with the manifest and the damage.
        tracks_keys, provenance = self._compute_tracks_keys(should_track), self._build_provenance(should_track)
        valid_tracks = _intersect_keys(tracks_keys, self.manifest.tracks_keys, select_keys(self.damage, TRACK_TABLES))
        stale_sequences = [self.sequences[name] for name in tracks_keys if name not in valid_tracks]
        if sum(video.frames_analysed or 0 for videos in stale_sequences for video in videos) > max_tracked_frames:
            raise FishrayError(
                f"{len(stale_sequences):,} sequences need tracking; run `fishray run` or `fishray track`"
            )
        telemetry_ids = self._refresh_telemetry(stale_sequences)
        inputs = track_tables = None
        if species := self.plan.species:
            inputs = SequenceInputs(self.results, species, self.sequences, tracks_keys, self.edit_logs)
            track_tables = TrackTables(inputs)
            provenance |= {SPECIES_STATE: species.state.key, _TRACK_TABLES_KEY: compute_digest(track_tables.keys)}
        expected = _CacheKeys(tracks_keys, self._compute_counts_keys(tracks_keys, telemetry_ids, inputs))
        stored_counts = {} if any(table in _MERGED_TABLES for table, _ in self.damage) else self.manifest.counts_keys
        valid_counts = _intersect_keys(expected.counts, stored_counts, select_keys(self.damage, DEPLOYMENT_TABLES))
        valid, is_damaged = _CacheKeys(valid_tracks, valid_counts), any(t in DERIVED_TABLES for t, _ in self.damage)
        if is_damaged or not self.manifest.is_current(self._build_manifest_rows(expected), provenance):
            # 2. Invalidate the stale keys before their files change, so that a killed run leaves none that is wrong.
            if should_track:
                mark_stale(self.results)
            write_manifest(self.results, self._build_manifest_rows(valid), provenance, is_finished=False)
            # 3. Recompute the stale files in dependency order, and delete those that no longer have a source.
            self._track_sequences(stale_sequences)
            self._apply_edits(expected, valid)
            self._classify_sequences(track_tables)
            self._count_deployments(expected, valid, provenance)
            self.results.prune_files(TRACK_TABLES, self.sequences)
            self.results.prune_files(["telemetry"], telemetry_ids)
            self.results.prune_files(DEPLOYMENT_TABLES, expected.counts)
            # 4. Commit the keys of the files that are now stored.
            rows = self._build_manifest_rows(self._omit_failures(expected))
            write_manifest(self.results, rows, provenance, is_finished=True)
        errors = self.sequence_errors | self.deployment_errors
        write_errors(self.results, errors)
        record_files(self.results, self._find_remaining_damage(), self.checked_tables)
        if should_track:
            clear_stale(self.results)
        return list(errors.values())

    def _compute_tracks_keys(self, should_track: bool) -> dict[str, str]:
        stored = {name: key for name, key in self.manifest.tracks_keys.items() if name in self.sequences}
        imported = {
            name: compute_imported_key(file, self.sequences[name]) for name, file in self.imported_files.items()
        }
        return (compute_tracks_keys(self.sequences, self.tracker) if should_track else stored) | imported

    def _build_provenance(self, should_track: bool) -> dict[str, Any]:
        """Return the settings and edit revisions that the refreshed tables record in their metadata."""
        provenance = self.manifest.settings | {"count": dump_count_settings(self.plan.settings)}
        provenance = {key: value for key, value in provenance.items() if key not in (SPECIES_STATE, _TRACK_TABLES_KEY)}
        if should_track:
            provenance["tracker"] = self.tracker.model_dump()
        if self.edit_logs or EDIT_REVISIONS in provenance:
            provenance[EDIT_REVISIONS] = get_revisions(self.edit_logs)
        return provenance

    def _refresh_telemetry(self, stale_sequences: list[list[Video]]) -> set[str]:
        """Search for subtitles of stale videos and of DJI videos without telemetry. Return the IDs that have some."""
        videos, gps_order = self.plan.videos, self.plan.settings.gps_order
        for video_id in (stale_ids := select_keys(self.damage, ["telemetry"])):
            self.results.get_file("telemetry", video_id).delete()
        stored_ids = find_videos_with_telemetry(self.results, videos)
        stale_ids |= {video.video_id for chapters in stale_sequences for video in chapters}
        stale_ids |= {video.video_id for video in videos if has_dji_name(video)} - stored_ids
        stale_ids |= stored_ids if gps_order != self.manifest.count_settings.gps_order else set()
        subtitles = find_subtitles([video for video in videos if video.video_id in stale_ids])
        tasks = {entry[0]: functools.partial(store_telemetry, self.results, gps_order, entry) for entry in subtitles}
        self._run_tasks(
            "Reading subtitles", "files", tasks, len(subtitles) / _SUBTITLE_FILES_PER_S, self.sequence_errors
        )
        return find_videos_with_telemetry(self.results, videos) if subtitles else stored_ids

    def _compute_counts_keys(
        self, tracks_keys: dict[str, str], telemetry_ids: set[str], inputs: SequenceInputs | None
    ) -> dict[str, str]:
        revisions = get_revisions(self.edit_logs)
        edited_keys = {name: key + revisions.get(name, "") for name, key in tracks_keys.items()}
        if inputs and inputs.species.state.classifier_digest:
            edited_keys |= {name: inputs.compute_boxes_key(name) for name in inputs.names}
        return {
            deployment.name: key
            for deployment in self.plan.deployments
            if (key := self.plan.compute_counts_key(deployment, edited_keys, telemetry_ids))
        }

    def _build_manifest_rows(self, keys: _CacheKeys) -> list[Row]:
        return [
            sequence.values
            | {
                "deployment": deployment.name,
                "sequence_id": sequence.sequence_id,
                "missing_chapters": sequence.missing_chapters,
                "tracks_key": keys.tracks.get(sequence.sequence_id or ""),
                "counts_key": keys.counts.get(deployment.name),
            }
            for deployment in self.plan.deployments
            for sequence in deployment.sequences
        ]

    def _track_sequences(self, sequences: list[list[Video]]) -> None:
        tasks = {}
        for chapters in sequences:
            if file := self.imported_files.get(name := chapters[0].sequence_id):
                tasks[name] = functools.partial(restore_imported_tracks, self.results, chapters, file)
            else:
                tasks[name] = functools.partial(track_chapters, self.results, chapters, self.tracker)
        estimated_s = _estimate_parallel_s(sequences, _TRACKED_FRAMES_PER_S)
        self._run_tasks("Tracking", "sequences", tasks, estimated_s, self.sequence_errors)

    def _apply_edits(self, expected: _CacheKeys, valid: _CacheKeys) -> None:
        """Rewrite `corrected_tracks` for each edited sequence whose tracks or edits have changed."""
        applied = self.manifest.settings.get(EDIT_REVISIONS, {}) if self.manifest.finished_digest else {}
        if ("disagreements", None) in self.damage:
            applied = {}
            self.results.get_file("disagreements").delete()
        forced_names = select_keys(self.damage, ["corrected_tracks"]) | self.previous_errors.keys()
        edited = {name: log for name, log in self.edit_logs.items() if name in expected.tracks}
        tasks = {
            name: functools.partial(write_corrected_tracks, self.results, (self.sequences[name], log))
            for name, log in edited.items()
            if name not in self.sequence_errors
            and (applied.get(name) != log.revision or name not in valid.tracks or name in forced_names)
        }
        estimated_s = _estimate_parallel_s([self.sequences[name] for name in tasks], _CORRECTED_FRAMES_PER_S)
        rows = self._run_tasks("Applying edits", "sequences", tasks, estimated_s, self.sequence_errors)
        store_disagreements(self.results, rows, edited)
        self.results.prune_files(["corrected_tracks"], edited)

    def _classify_sequences(self, track_tables: TrackTables | None) -> None:
        """Rewrite `track_classes` for each sequence whose tracks, edits, crops or classifier have changed."""
        if not track_tables:
            if SPECIES_STATE in self.manifest.settings:
                delete_track_tables(self.results)
            return
        tasks = track_tables.prepare_tasks(select_keys(self.damage, ["track_classes"]))
        tasks = {name: task for name, task in tasks.items() if name not in self.sequence_errors}
        estimated_s = _estimate_parallel_s([self.sequences[name] for name in tasks], _CLASSIFIED_FRAMES_PER_S)
        self._run_tasks("Classifying", "sequences", tasks, estimated_s, self.sequence_errors)
        track_tables.commit_keys(self.sequence_errors)

    def _count_deployments(self, expected: _CacheKeys, valid: _CacheKeys, provenance: dict[str, Any]) -> None:
        """Count the stale deployments, and merge their rows with the others' stored rows of the shared tables."""
        stale_names = expected.counts.keys() - valid.counts.keys() - self._list_failed_deployments()
        stale = [deployment for deployment in self.plan.deployments if deployment.name in stale_names]
        count = functools.partial(count_deployment, self.results, self.plan.settings)
        tasks = {deployment.name: functools.partial(count, self.plan.create_task(deployment)) for deployment in stale}
        estimated_s = _estimate_parallel_s([deployment.videos for deployment in stale], _COUNTED_FRAMES_PER_S)
        counted = self._run_tasks("Counting", "deployments", tasks, estimated_s, self.deployment_errors)
        failed_names = self._list_failed_deployments() & expected.counts.keys()
        has_class_list = bool(self.plan.species and self.plan.species.class_list)
        if not has_class_list:
            self.results.get_file("total_counts").delete()
        for name in _MERGED_TABLES if has_class_list else SHARED_TABLES:
            kept = read_kept_rows(self.results, name, valid.counts.keys() | failed_names)
            rows = [row for rows_by_table in counted for row in rows_by_table[name]]
            if name in ("counts", "total_counts"):  # A deployment that was never counted is NULL, and not absent.
                uncounted_names = failed_names - set(kept["deployment"].to_pylist())
                rows += [{"deployment": deployment, "effort_s": 0, "complete": False} for deployment in uncounted_names]
            merged = pa.concat_tables([kept, pa.Table.from_pylist(rows, SCHEMAS[name])])
            self.results.write_table(name, None, merged.combine_chunks().sort_by("deployment"), provenance)

    def _list_failed_deployments(self) -> set[str]:
        return self.deployment_errors.keys() | {
            deployment.name
            for deployment in self.plan.deployments
            if any(sequence.sequence_id in self.sequence_errors for sequence in deployment.counted_sequences)
        }

    def _omit_failures(self, expected: _CacheKeys) -> _CacheKeys:
        """A sequence that failed keeps its previous tracks, and so its previous key."""
        previous, failed_names = self.manifest.tracks_keys, self._list_failed_deployments()
        tracks = {
            name: previous.get(name) if name in self.sequence_errors else key for name, key in expected.tracks.items()
        }
        counts = {name: key for name, key in expected.counts.items() if name not in failed_names}
        return _CacheKeys({name: key for name, key in tracks.items() if key}, counts)

    def _find_remaining_damage(self) -> list[tuple[str, str | None]]:
        """Return the known damage that was not repaired, and any that was the cause of a failure."""
        failed_names = self._list_failed_deployments()
        videos = [video for each in self.plan.deployments if each.name in failed_names for video in each.videos]
        suspects = {(table, video.video_id) for video in videos for table in DETECTION_TABLES}
        suspects |= {(table, video.sequence_id) for video in videos for table in (*TRACK_TABLES, "corrected_tracks")}
        failed_keys = failed_names | {video.sequence_id for video in videos}
        entries = [(table, key) for table, key in self.damage if table in DETECTION_TABLES or key in failed_keys]
        entries += [entry for entry in suspects if self.results.get_file(*entry).has_file()]
        return [entry for entry in entries if find_read_error(self.results.get_file(*entry))]

    def _run_tasks[Result](
        self,
        activity: str,
        unit: str,
        tasks: Mapping[str, Callable[[], Result]],
        estimated_s: float,
        errors: dict[str, str],
    ) -> list[Result]:
        """Return the results of the tasks that succeed, and add the others to `errors` by name."""
        task_results = []
        estimated_s += 0 if self.results.root.is_local else len(tasks) * _REMOTE_TASK_S
        if tasks:
            self.progress(activity, unit, 0, len(tasks))
        for done, (name, result, error) in enumerate(run_named_tasks(self.executor, tasks, estimated_s), 1):
            self.progress(activity, unit, done, len(tasks))
            if error:
                errors[name] = f"{name}: {activity.lower()} failed, so any earlier counts stand: {error}"
            else:
                task_results.append(result)
        return task_results


def _intersect_keys(expected: dict[str, str], stored: dict[str, str], damaged_names: set[str]) -> dict[str, str]:
    return {name: key for name, key in expected.items() if stored.get(name) == key and name not in damaged_names}


def _estimate_parallel_s(items: list[list[Video]], frames_per_s: float) -> float:
    """Estimate the seconds that actors could save. The longest item is excluded, because it cannot be divided."""
    frame_counts = [sum(video.frames_analysed or 0 for video in videos) for videos in items]
    return (sum(frame_counts) - max(frame_counts, default=0)) / frames_per_s + len(items) / _SEQUENCES_PER_S
