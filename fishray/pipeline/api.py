"""`fishray run`, `fishray track` and `fishray remove`."""

import contextlib
import signal
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from typing import Any

from fishray.cluster.executor import Executor
from fishray.deployments.sequences import assign_sequences
from fishray.deployments.sheets import Sheets
from fishray.errors import UsageError
from fishray.pipeline.configure import retrack_results
from fishray.pipeline.count import CountPlan
from fishray.pipeline.moves import commit_videos
from fishray.pipeline.plan import RunArguments, RunPlan
from fishray.pipeline.refresh import refresh_counts
from fishray.pipeline.run import PipelineRun
from fishray.pipeline.status import ResultsSummary, build_summary, get_status
from fishray.pipeline.stop import StopCondition
from fishray.progress import Progress, ignore_progress
from fishray.results.configuration import Configuration
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.transaction import Transaction
from fishray.results.videos import Video, read_videos
from fishray.storage.location import PathLike


def run_pipeline(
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
) -> ResultsSummary:
    """Detect, track and count the animals in an archive. A repeated call resumes, and skips finished videos.

    `out` remembers its archive, model and settings, so a later call names only what is to change.

    Args:
        videos: A video file, or a directory or `s3://` prefix that is searched recursively. None is the stored one.
        out: The results directory.
        model: A model file, or "starter". None is the stored one.
        tracker: A preset name or a YAML file of tracker settings.
        config: A YAML file of settings.
        overrides: Settings by dotted key, such as `{"detect.fps": 5}`. They take precedence over `config`.
        redo: Replace the results of another model, of other detection settings, or of another recording.
        from_results: A results directory whose configuration, labels and edits a new `out` starts with.
        progress: Called with (activity, unit, done, total).

    Returns:
        The summary of `out`. An unreadable video raises nothing: its status is `failed`, and `exit_status` is not 0.

    Raises:
        UsageError: A setting is invalid, or the run would replace existing detections and `redo` is false.
        FishrayError: An input is unreadable, `out` is unwritable or in use, or the cluster fails.
        SystemExit: The process received SIGTERM. The finished videos have been counted.
    """
    arguments = RunArguments(videos, out, model, tracker, config, overrides, redo, from_results)
    plan = RunPlan.from_arguments(arguments, progress)  # before the lock, so that bad arguments create no directory
    stop = StopCondition(plan.settings.cluster.deadline)
    with stop.handle_sigterm(), lock_results(plan.results):
        if plan.is_outdated():
            plan = RunPlan.from_arguments(arguments, progress)
        with Executor(plan.settings.cluster, required_paths=[plan.archive, plan.results.root]) as executor:
            run = PipelineRun(plan, executor, stop, progress)
            run.run_stages()
    if stop.is_terminated:
        raise SystemExit(128 + signal.SIGTERM)
    return build_summary(Results.existing(out), run.remaining_damage)


def track_results(
    results: PathLike,
    *,
    tracker: PathLike | None = None,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> ResultsSummary:
    """Change the stored tracker and count settings, and recompute what is stale from the stored detections.

    Imported tracks are replaced, if the call names the tracker or nothing at all.

    Args:
        results: An existing results directory.
        tracker: A preset name or a YAML file of tracker settings.
        config: A YAML file of settings.
        overrides: Settings by dotted key, such as `{"count.bin_s": 60}`. They take precedence over `config`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The summary of `results`.

    Raises:
        UsageError: A setting is invalid.
        FishrayError: `results` is not a results directory or is in use, or a sheet does not match its videos.
    """
    store = Results.existing(results)
    with lock_results(store):
        retrack_results(store, tracker, config, overrides or {}, progress)
    return get_status(results)


def remove_videos(results: PathLike, patterns: Iterable[str], *, dry_run: bool = False) -> list[str]:
    """Take videos and their detections, tracks and counts out of a results directory. No video file is touched.

    Labels and edits are kept aside, and return if a video with the same content is analysed again.

    Args:
        results: An existing results directory.
        patterns: Video IDs, sequence IDs, directories, or patterns as in `archive.exclude`.
        dry_run: Only return the matches.

    Returns:
        The IDs of the removed videos.

    Raises:
        UsageError: A pattern matches no video.
        FishrayError: `results` is in use, or its sheet would no longer name any video.
    """
    store, patterns = Results.existing(results), [patterns] if isinstance(patterns, str) else list(patterns)
    with contextlib.nullcontext() if dry_run else lock_results(store):
        rows = {video.video_id: video for video in read_videos(store)}
        matches = {pattern: _match_videos(list(rows.values()), pattern) for pattern in patterns}
        if unmatched := [pattern for pattern, video_ids in matches.items() if not video_ids]:
            raise UsageError(f"{store.root}: no video matches '{unmatched[0]}'")
        removed = [rows.pop(video_id) for video_id in sorted(set().union(*matches.values()))]
        if removed and not dry_run:
            sheets = Sheets.from_results(store)
            assign_sequences([video for video in rows.values() if video.size_bytes is not None], store, sheets)
            videos, count_settings = list(rows.values()), Configuration.from_results(store).settings.count
            CountPlan.from_sheets(store, videos, sheets, count_settings)
            commit_videos(store, Transaction(store), rows, store.read_settings("videos"), removed)
            refresh_counts(store, videos)
    return [video.video_id for video in removed]


def _match_videos(videos: list[Video], pattern: str) -> set[str]:
    """An exact name goes first, because a file name may contain `[` or `*`."""
    name = pattern.rstrip("/")
    exact_ids = {v.video_id for v in videos if name in (v.video_id, v.sequence_id) or v.video_id.startswith(f"{name}/")}
    return exact_ids or {video.video_id for video in videos if fnmatch(video.video_id.lower(), pattern.lower())}
