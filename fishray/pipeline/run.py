"""The stages of `fishray run`. A video's results are replaced only in a transaction, by finished ones."""

import contextlib
import functools
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from fishray.classification.stored_state import copy_species_files
from fishray.cluster.executor import Executor
from fishray.cluster.resources import plan_detection_pool
from fishray.deployments.sequences import assign_sequences, fill_start_times
from fishray.deployments.sheets import Sheets
from fishray.detector.tiling import iter_small_box_warnings
from fishray.pipeline.commit import restore_segment_file
from fishray.pipeline.models import store_model
from fishray.pipeline.moves import apply_moves, commit_videos, find_moves, stage_moved_tables
from fishray.pipeline.plan import RunPlan
from fishray.pipeline.refresh import classify_new_tracks, create_local_executor, refresh_tracks
from fishray.pipeline.scan import scan_video
from fishray.pipeline.stop import StopCondition
from fishray.pipeline.streaming.collector import ResultCollector, log_event
from fishray.pipeline.streaming.committer import ProgressCommitter
from fishray.pipeline.streaming.replacements import Replacement, stage_replacements
from fishray.pipeline.streaming.rows import VideoWork
from fishray.pipeline.streaming.stream import DetectionStream
from fishray.progress import Progress, ignore_progress
from fishray.results.checkpoints import (
    clear_attempts,
    prune_checkpoints,
    prune_segments,
)
from fishray.results.edit_log import copy_edit_logs, record_growth
from fishray.results.inventory import DETECTION_TABLES, TRACK_TABLES, Damage, find_damage, select_keys
from fishray.results.label_transfer import copy_labels_detached, find_legacy_hashes
from fishray.results.manifest import invalidate_sequences
from fishray.results.run_records import RunRecord, write_run
from fishray.results.transaction import Transaction, has_journal, mark_stale
from fishray.results.videos import Interval, Video, by_sequence, read_videos

# Rough rates, used only to decide whether to start actors.
_SCANNED_BYTES_PER_S, _SCANNED_FILES_PER_S, _SCANNED_OBJECTS_PER_S = 1e9, 100, 5
_MAX_PRESCANNED_VIDEOS = 100  # Scanning so few first costs little, and checks the sheet before any detection.
_COMMIT_INTERVAL_S = 55

_log = logging.getLogger("fishray")


class PipelineRun:
    """The caller holds the lock. The constructor makes the remaining checks, and writes nothing."""

    def __init__(self, plan: RunPlan, executor: Executor, stop: StopCondition, progress: Progress) -> None:
        self._plan, self._results, self._stop = plan, plan.results, stop
        self._executor, self._progress = executor, progress
        plan.plan_counts()
        self._damage = find_damage(plan.results)
        self._diff = plan.diff_archive(self._damage)
        if not self._diff.jobs:  # otherwise after the scan, which gives the durations and frame sizes
            plan.update.log_sheet_report(plan.results, self._diff.rows.values())
        stored = read_videos(plan.results)
        self._failed_ids = {video.video_id for video in stored if video.update_status == "failed"}
        self._known_error_ids = {video.video_id for video in stored if video.has_error}
        self._stored_ids, self._arrived_ids = {video.video_id for video in stored if video.has_detections}, set[str]()
        self._processed_ids = [
            name for name, row in sorted(self._diff.rows.items()) if row.update_status or row.is_pending
        ]
        if plan.settings.detect.backend == "cuda" and self._diff.jobs:
            plan_detection_pool(executor.nodes, plan.settings)  # raises if the cluster can have no GPU
        settings = plan.update.current.dump_settings() | {"cluster": plan.settings.cluster.model_dump()}
        self._record = RunRecord(plan.archive.url, plan.model_label, settings, model_sha256=plan.detection.model_sha256)

    @property
    def remaining_damage(self) -> Damage | None:
        """Empty if the run found no damaged file and updated every table. Otherwise it is unknown."""
        return None if self._damage or self._record.errors else {}

    def run_stages(self) -> None:
        with self._record_run():
            self._commit_start()
            try:
                self._process_jobs()
            except Exception:
                with contextlib.suppress(Exception), create_local_executor() as executor:  # Raise the first error.
                    self._commit_end(executor, ignore_progress)
                raise
            self._commit_end(self._executor, self._progress)
            cluster = self._plan.settings.cluster
            classify_new_tracks(self._results, cluster, self._executor, self._progress, self._stop.is_met)

    def _commit_start(self) -> None:
        """Store the configuration, and publish the rows of new videos as `pending`."""
        plan, results = self._plan, self._results
        store_model(results, plan.model.file)
        if plan.reid_model:
            store_model(results, plan.reid_model.file)
        if plan.origin.is_initialised:
            self._record.changes = plan.update.describe_changes()
            plan.update.log_changes()
        self._assign_sequences(self._diff.rows, self._diff.absent_ids | self._diff.displaced_ids)
        if not (plan.update.is_needed(results) or self._has_new_rows()):
            return
        transaction = Transaction(results)
        plan.update.stage_files(results, transaction, drop_imported_tracks=plan.update.changes_tracker)
        if plan.origin is not results:
            plan.update.sheets.write_changes(transaction.staged, Sheets([], [], []))
            copy_edit_logs(plan.origin, transaction.staged)
            copy_species_files(plan.origin, transaction.staged)
            copy_labels_detached(plan.origin, transaction.staged, read_videos(plan.origin))
        self._commit_rows(transaction, self._diff.dropped)

    def _process_jobs(self) -> None:
        if not self._diff.jobs and not any(row.has_skipped_frames for row in self._diff.rows.values()):
            return
        streamed_ids = self._select_streamed_ids()
        scanned_ids = self._scan_jobs(streamed_ids) if self._diff.jobs else set()
        diff = self._diff
        needed = self._plan.update.find_needed_intervals(self._results, (diff.rows | diff.jobs).values())
        scanned_ids |= self._add_skipped_jobs(needed)
        diff.limit_jobs(needed)
        work = [
            VideoWork(diff.jobs[name], diff.rows[name].has_detections, needed.get(name, True) is not None)
            for name in sorted((scanned_ids | streamed_ids) & diff.jobs.keys())
            if diff.rows[name].is_pending
        ]
        if work and not self._stop.is_met():
            self._detect_videos(work)
        if streamed_ids:
            self._plan.update.log_sheet_report(self._results, (diff.rows | diff.jobs).values())

    def _select_streamed_ids(self) -> set[str]:
        """Return the jobs to scan while detection runs: in a large run, those whose scan decides nothing for others."""
        diff = self._diff
        if len(diff.jobs) <= _MAX_PRESCANNED_VIDEOS:
            return set()
        vacated_sizes = {diff.rows[video_id].size_bytes for video_id in diff.absent_ids | diff.displaced_ids}
        prescanned_ids = diff.displaced_ids | {
            name for name, job in diff.jobs.items() if job.size_bytes in vacated_sizes
        }
        return diff.jobs.keys() - prescanned_ids - self._plan.update.find_windowed_videos(diff.rows.values())

    def _scan_jobs(self, streamed_ids: set[str]) -> set[str]:
        clear_attempts(self._results)
        if not (jobs := [job for video_id, job in self._diff.jobs.items() if video_id not in streamed_ids]):
            return set()
        with self._time_stage("scan"):
            scanned_ids = self._scan_videos(jobs)
        self._follow_moves(scanned_ids, is_complete=len(scanned_ids) == len(jobs))
        self._diff.flag_scanned_rows(self._plan.redo)
        fill_start_times(self._diff.jobs.values())  # A window may start in a later file of a split recording.
        if not streamed_ids:
            self._plan.update.log_sheet_report(self._results, (self._diff.rows | self._diff.jobs).values())
        return scanned_ids

    def _add_skipped_jobs(self, needed: Mapping[str, Interval | None]) -> set[str]:
        """Add jobs for the skipped frames that the sheet now counts, and return the IDs of those that were scanned."""
        diff = self._diff
        if not (jobs := diff.add_skipped_jobs(needed)):
            return set()
        self._processed_ids += [job.video_id for job in jobs]
        scanned_ids = self._scan_videos(jobs)
        diff.flag_scanned_rows(self._plan.redo)
        for video_id in scanned_ids:
            restore_segment_file(self._results, diff.rows[video_id], diff.jobs[video_id], self._plan.detection)
        return scanned_ids

    def _scan_videos(self, videos: list[Video]) -> set[str]:
        size_bytes, scanned_ids = sum(video.size_bytes or 0 for video in videos), set[str]()
        files_per_s = _SCANNED_FILES_PER_S if self._plan.archive.is_local else _SCANNED_OBJECTS_PER_S
        estimated_s = size_bytes / _SCANNED_BYTES_PER_S + len(videos) / files_per_s
        directory_fps, hashes = self._plan.settings.archive.folder_fps, self._find_legacy_hashes(videos)
        scan = functools.partial(scan_video, self._results, directory_fps=directory_fps, legacy_hashes=hashes)
        for video in self._stop.iter_until_met(self._executor.map(scan, videos, estimated_s, threaded=True)):
            self._diff.record_scan(video)
            scanned_ids.add(video.video_id)
            self._progress("Scanning", "videos", len(scanned_ids), len(videos))
        return scanned_ids

    def _find_legacy_hashes(self, jobs: list[Video]) -> set[str]:
        sizes = {job.size_bytes for job in jobs if job.index_version}  # keeps the pickled set small
        return find_legacy_hashes(self._results, (row for row in self._diff.rows.values() if row.size_bytes in sizes))

    def _follow_moves(self, scanned_ids: set[str], is_complete: bool) -> None:
        """Give each renamed video its results, and each scanned one the labels that wait for its content."""
        diff, damaged_ids = self._diff.copy(), select_keys(self._damage, DETECTION_TABLES)  # in case the commit fails
        # After a scan that stopped early, a displaced recording may be in an unscanned file, and must keep its row.
        moves = find_moves(diff, scanned_ids, damaged_ids, self._plan.redo and is_complete)
        departed = apply_moves(diff, moves, damaged_ids)
        self._assign_sequences(diff.rows, diff.absent_ids | diff.displaced_ids)
        transaction = Transaction(self._results)
        for video_id, source in moves.items():
            stage_moved_tables(self._results, transaction, source, diff.rows[video_id])
        arrived_ids = moves.keys() | {video_id for video_id in scanned_ids if not diff.rows[video_id].has_detections}
        commit_videos(self._results, transaction, diff.rows, self._plan.detection.settings, departed, arrived_ids)
        self._diff = diff
        self._clear_damage([video.video_id for video in departed])

    def _detect_videos(self, work: list[VideoWork]) -> None:
        jobs, record = [each.video for each in work], self._record
        self._progress("Starting Ray", "", 0, 0)
        stream = DetectionStream(self._plan, self._executor, work, self._find_legacy_hashes(jobs))
        collector = ResultCollector(self._results, self._diff, self._plan.detection, jobs, self._executor.count_metric)
        record.actors, record.frames_by_backend = stream.actor_count, collector.frames_by_backend
        committer = ProgressCommitter(self._results, self._plan.detection.settings)
        commit_s = time.monotonic() + _COMMIT_INTERVAL_S
        with self._time_stage("detect"), contextlib.closing(stream.iter_tasks()) as tasks:  # Closing ends the actors.
            try:
                for task in self._stop.iter_until_met(tasks):
                    for each in task:
                        collector.add_work(each)
                    if stream.frame_count is None:
                        self._progress("Detecting", "videos", collector.done_count, len(jobs))
                    else:
                        self._progress("Detecting", "frames", collector.frames_by_backend.total(), stream.frame_count)
                    if time.monotonic() >= commit_s:
                        commit_s = time.monotonic() + _COMMIT_INTERVAL_S
                        self._commit_progress(collector, committer)
            finally:
                self._arrived_ids |= collector.scanned_ids
        record.frames_per_s = round(collector.frames_by_backend.total() / max(record.seconds["detect"], 0.01), 1)
        for warning in iter_small_box_warnings(collector.small_box_counts, "detections", "detect"):
            _log.warning("warning: %s", warning)
        if collector.replacements:
            self._commit_replacements(collector.replacements, collector.errors)

    def _commit_progress(self, collector: ResultCollector, committer: ProgressCommitter) -> None:
        diff, results = self._diff, self._results
        if collector.scanned_ids or collector.finished_ids:
            self._assign_sequences(diff.rows, diff.absent_ids | diff.displaced_ids)
            finished = [diff.rows[video_id] for video_id in collector.finished_ids]
            self._arrived_ids |= collector.scanned_ids
            committer.commit_rows(diff.rows, finished, self._take_arrived_ids())
            prune_segments(results, finished)
            collector.scanned_ids, collector.finished_ids = set(), set()
        counts = {"done": collector.done_count, "total": collector.total_count}
        updated = datetime.now(UTC).isoformat(timespec="seconds")
        self._record.progress = counts | {"remaining_s": collector.estimate_remaining_s(), "updated": updated}
        write_run(results, self._record)
        log_event(collector.describe_progress())

    def _commit_replacements(self, jobs: list[Video], errors: Mapping[str, list[str]]) -> None:
        diff, damaged_ids = self._diff, select_keys(self._damage, DETECTION_TABLES)
        forced_ids = self._failed_ids | diff.displaced_ids if self._plan.redo else set()
        replacements = [
            Replacement(
                previous=diff.rows[job.video_id],
                job=job,
                errors=errors.get(job.video_id, []),
                is_previous_damaged=job.video_id in damaged_ids,
                is_forced=job.video_id in forced_ids,
            )
            for job in jobs
        ]
        transaction, videos = stage_replacements(self._results, self._executor, self._plan.detection, replacements)
        accepted = {video.video_id: video for video, is_staged in videos if is_staged}
        for video, is_staged in videos:
            diff.jobs[video.video_id] = video
            if not is_staged:
                diff.flag_row(video.video_id, "failed", video.error)
        departed = [diff.rows[video_id] for video_id in accepted.keys() & diff.displaced_ids]
        for video_id in accepted.keys() - diff.displaced_ids:
            record_growth(transaction.staged, diff.rows[video_id], accepted[video_id])
        rows = diff.rows | accepted
        self._assign_sequences(rows, (diff.absent_ids | diff.displaced_ids) - accepted.keys())
        mark_stale(self._results)
        invalidate_sequences(self._results, {video.sequence_id for video in accepted.values()})
        arrived_ids = [*(video.video_id for video in departed), *self._take_arrived_ids()]
        commit_videos(self._results, transaction, rows, self._plan.detection.settings, departed, arrived_ids)
        diff.rows = rows
        self._clear_damage(accepted)

    def _commit_end(self, executor: Executor, progress: Progress) -> None:
        if has_journal(self._results):  # A commit failed halfway, so the rows in memory are not the published ones.
            return
        self._assign_sequences(self._diff.rows, self._diff.absent_ids | self._diff.displaced_ids)
        if self._has_new_rows():
            self._commit_rows(Transaction(self._results))
        videos = sorted(self._diff.rows.values(), key=lambda video: video.video_id)
        self._results.prune_files(TRACK_TABLES, by_sequence(videos))  # Format 1 could leave some that no key lists.
        self._results.prune_files(DETECTION_TABLES, [video.video_id for video in videos if video.has_detections])
        with self._time_stage("track"):
            errors = refresh_tracks(self._results, videos, self._plan.update.settings, executor, progress, self._damage)
        self._record.errors = errors
        prune_checkpoints(self._results, [*videos, *self._diff.jobs.values()])

    def _has_new_rows(self) -> bool:
        is_same = self._diff.rows == {video.video_id: video for video in read_videos(self._results)}
        return not is_same or self._results.read_settings("videos") != self._plan.detection.settings

    def _commit_rows(self, transaction: Transaction, departed: Sequence[Video] = ()) -> None:
        commit_videos(
            self._results,
            transaction,
            self._diff.rows,
            self._plan.detection.settings,
            departed,
            self._take_arrived_ids(),
        )

    def _take_arrived_ids(self) -> list[str]:
        """Return the videos without stored results whose content has become known, so that labels may wait for them."""
        arrived_ids, self._arrived_ids = self._arrived_ids - self._stored_ids, set()
        return list(arrived_ids)

    def _assign_sequences(self, rows: Mapping[str, Video], detached_ids: Collection[str]) -> None:
        """The paths of `detached_ids` are empty or hold other content."""
        fill_start_times(row for name, row in rows.items() if name not in detached_ids)
        assign_sequences(rows.values(), self._results, self._plan.update.sheets)

    def _clear_damage(self, video_ids: Collection[str]) -> None:
        cleared = {(table, video_id) for table in DETECTION_TABLES for video_id in video_ids}
        self._damage = {entry: message for entry, message in self._damage.items() if entry not in cleared}

    @contextlib.contextmanager
    def _time_stage(self, stage: str) -> Iterator[None]:
        start_s = time.monotonic()
        yield
        self._record.seconds[stage] = round(time.monotonic() - start_s, 2)

    @contextlib.contextmanager
    def _record_run(self) -> Iterator[None]:
        write_run(self._results, self._record)
        try:
            with self._time_stage("total"):
                yield
        except BaseException as error:
            self._record.outcome, self._record.error = "error", str(error) or type(error).__name__
            with contextlib.suppress(OSError):  # The storage may be the cause of `error`.
                write_run(self._results, self._record)
            raise
        self._record.record_completion(
            [self._diff.rows[video_id] for video_id in self._processed_ids if video_id in self._diff.rows],
            {video_id for video_id, row in self._diff.rows.items() if row.has_error},
            self._known_error_ids,
        )
        if self._stop.is_terminated:
            self._record.outcome, self._record.error = "stopped", "received SIGTERM"
            _log.warning("stopped by SIGTERM; the finished videos are counted, and the next run resumes")
        write_run(self._results, self._record)
