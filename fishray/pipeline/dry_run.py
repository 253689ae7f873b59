"""`fishray run --dry-run`. Estimates come from scanning and detecting a sample, in a temporary directory."""

import functools
import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fishray.deployments.sequences import fill_start_times
from fishray.pipeline.commit import build_video
from fishray.pipeline.detect import SegmentDetector
from fishray.pipeline.diff import ArchiveDiff
from fishray.pipeline.moves import apply_moves, find_moves
from fishray.pipeline.partition import SegmentSizing, estimate_frame_count, get_interval_duration_s, plan_segments
from fishray.pipeline.plan import RunArguments, RunPlan
from fishray.pipeline.scan import scan_video
from fishray.progress import Progress, ignore_progress
from fishray.results.checkpoints import list_finished_segments
from fishray.results.inventory import DETECTION_TABLES, find_damage, select_keys
from fishray.results.run_records import read_last_run
from fishray.results.store import Results, encode_parquet
from fishray.results.videos import Video
from fishray.storage.files import map_in_threads
from fishray.storage.location import PathLike

_MAX_SCANNED_VIDEOS, _TIMED_FRAMES = 500, 32
_MIN_RECORDED_FRAMES = 5000  # the rate of a shorter run is mostly its start-up
_OVERHEAD_BYTES_PER_VIDEO = 20_000  # the Parquet headers of its files


@dataclass(frozen=True)
class RunEstimate:
    """The field names are the keys of the `--json` output."""

    changes: list[str]  # to the configuration
    videos: dict[str, list[str]]  # video IDs by what the run would do with them
    hours: float  # of video to detect
    frames: int  # to analyse; with `detect.scan_fps`, the maximum
    estimated_s: float
    rate_source: str
    estimated_bytes: int
    deployments: list[dict[str, Any]]  # the sheet as it was read: one row per deployment and sequence
    sheet_report: list[str]  # the meaning of each column, and warnings about rows


def estimate_run(
    videos: PathLike | None,
    out: PathLike,
    model: PathLike | None = None,
    *,
    tracker: PathLike | None = None,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    redo: bool = False,
    from_results: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> RunEstimate:
    """Tell what `run` would do with the same arguments, and raise what it would refuse. Nothing is written to `out`."""
    arguments = RunArguments(videos, out, model, tracker, config, overrides, redo, from_results)
    plan = RunPlan.from_arguments(arguments, progress)
    count_plan, damage = plan.plan_counts(), find_damage(plan.results, DETECTION_TABLES, "size")
    diff, damaged_ids = plan.diff_archive(damage), select_keys(damage, DETECTION_TABLES)
    with tempfile.TemporaryDirectory() as directory:
        scratch = Results(directory)
        scanned_ids = _scan_sample(plan, diff, scratch, progress)
        moves = find_moves(diff, scanned_ids, damaged_ids, redo)
        apply_moves(diff, moves, damaged_ids)
        diff.flag_scanned_rows(redo)
        fill_start_times(diff.jobs.values())
        sheet_report = plan.update.validate_sheet(plan.results, (diff.rows | diff.jobs).values())
        needed = plan.update.find_needed_intervals(plan.results, (diff.rows | diff.jobs).values())
        for job in diff.add_skipped_jobs(needed):
            diff.record_scan(scan_video(scratch, job, plan.settings.archive.folder_fps))
        diff.limit_jobs(needed)
        groups = _group_videos(diff, moves)
        jobs = [diff.jobs[video_id] for name in ("new", "detected again") for video_id in groups.get(name, ())]
        jobs = [job for job in jobs if job.duration_s or needed.get(job.video_id, True)]
        sample = [job for job in jobs if job.duration_s]
        progress("Timing the model", "", 0, 0)
        rate, rate_source, bytes_per_frame = _measure_sample(plan, sample, scratch) if sample else (1, "", 0)
    scale = sum(job.size_bytes or 0 for job in jobs) / (sum(job.size_bytes or 0 for job in sample) or 1)
    frames = round(scale * sum(estimate_frame_count(job, plan.settings.detect.fps) for job in sample))
    rows = [
        {"deployment": deployment.name, "sequence_id": sequence.sequence_id} | sequence.values
        for deployment in (count_plan.deployments if count_plan else ())
        for sequence in deployment.sequences
    ]
    return RunEstimate(
        changes=plan.update.describe_changes() if plan.origin.is_initialised else [],
        videos=groups,
        hours=scale * sum(map(get_interval_duration_s, sample)) / 3600,
        frames=frames,
        estimated_s=frames / rate,
        rate_source=rate_source,
        estimated_bytes=round(frames * bytes_per_frame) + len(jobs) * _OVERHEAD_BYTES_PER_VIDEO,
        deployments=rows,
        sheet_report=sheet_report,
    )


def _scan_sample(plan: RunPlan, diff: ArchiveDiff, scratch: Results, progress: Progress) -> set[str]:
    """Scan evenly spaced jobs, and all that may be renamed videos."""
    vacated_sizes = {diff.rows[video_id].size_bytes for video_id in diff.absent_ids | diff.displaced_ids}
    stride = 1 + len(diff.jobs) // _MAX_SCANNED_VIDEOS
    jobs = [
        job for index, job in enumerate(diff.jobs.values()) if not index % stride or job.size_bytes in vacated_sizes
    ]
    scan = functools.partial(scan_video, scratch, directory_fps=plan.settings.archive.folder_fps)
    for done, job in enumerate(map_in_threads(scan, jobs), 1):
        diff.record_scan(job)
        progress("Scanning", "videos", done, len(jobs))
    return {job.video_id for job in jobs}


def _group_videos(diff: ArchiveDiff, moves: Mapping[str, Video]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for video_id, row in sorted(diff.rows.items()):
        if row.is_pending:
            name = "detected again" if row.has_detections else "new"
        elif row.update_status or row.status == "failed":
            name = row.update_status or "unreadable"
        elif row.status == "skipped":
            name = row.status
        else:
            name = "renamed" if video_id in moves else "absent" if video_id in diff.absent_ids else "unchanged"
        groups.setdefault(name, []).append(video_id)
    return groups


def _measure_sample(plan: RunPlan, jobs: list[Video], scratch: Results) -> tuple[float, str, float]:
    """Return the frames per second, the source of that rate, and the stored bytes per frame."""
    job = max(jobs, key=lambda job: job.size_bytes or 0)
    detection = replace(plan.detection, detect=plan.settings.detect.model_copy(update={"scan_fps": None}))
    segments = plan_segments(scratch, [job], {}, detection.detect.fps, SegmentSizing(1, _TIMED_FRAMES))
    detector = SegmentDetector(
        scratch, plan.model, detection, "openvino", detection.detect.precision, 1, plan.reid_model
    )
    segment = segments[len(segments) // 3]
    detector(segment)  # loads and compiles the networks
    start_s = time.perf_counter()
    detector(segment)
    core_count = plan.settings.cluster.workers or os.cpu_count() or 1
    rate = core_count * segment.frames_to_analyse / (time.perf_counter() - start_s)
    rate_source = f"{segment.frames_to_analyse} frames on one of this machine's cores, scaled to {core_count}"
    run = read_last_run(plan.origin)
    is_comparable = run and (run.model, run.settings["detect"]) == (plan.model_label, plan.settings.detect.model_dump())
    if run and is_comparable and run.frames_per_s and sum(run.frames_by_backend.values()) >= _MIN_RECORDED_FRAMES:
        rate, rate_source = run.frames_per_s, "the last run"
    tables = build_video(scratch, job, detection, list_finished_segments(scratch).get(segment.cache_key, []), [])[
        1
    ].tables
    sizes = {name: len(encode_parquet(rows, {})) - len(encode_parquet(rows[:1], {})) for name, rows in tables.items()}
    return rate, rate_source, (sum(sizes.values()) + sizes.get("detections", 0)) / segment.frames_to_analyse  # + tracks
