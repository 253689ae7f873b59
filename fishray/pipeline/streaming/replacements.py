"""Stages the new tables of videos that already have results. Actors do this, and the driver commits them together."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fishray.cluster.executor import Executor
from fishray.pipeline.commit import build_video
from fishray.pipeline.detection_config import DetectionConfig
from fishray.results.checkpoints import compute_cache_key, list_finished_segments
from fishray.results.store import Results
from fishray.results.transaction import Transaction
from fishray.results.videos import Video

# Rough rates, used only to decide whether to start actors.
_LOCAL_FILE_S, _REMOTE_FILE_S, _FILES_PER_VIDEO = 0.003, 0.05, 4


@dataclass(frozen=True)
class Replacement:
    previous: Video
    job: Video
    errors: list[str]  # of its segments
    is_previous_damaged: bool
    is_forced: bool  # by `--redo`, after damage or a conflict was reported

    def is_improvement(self, video: Video) -> bool:
        """Return whether `video`, which has analysed frames, may replace the results of `previous`."""
        previous = self.previous
        if self.is_previous_damaged:
            return True
        if video.retry:  # unfinished, so it replaces only a less finished attempt at the same work
            is_same_work = (previous.content_hash, previous.detect_key) == (video.content_hash, video.detect_key)
            return is_same_work and previous.retry and (video.frames_analysed or 0) >= (previous.frames_analysed or 0)
        is_damaged_copy = video.status == "partial" and (video.frames_decoded or 0) < (previous.frames_decoded or 0)
        return self.is_forced or not is_damaged_copy


def stage_replacements(
    results: Results, executor: Executor, config: DetectionConfig, replacements: Sequence[Replacement]
) -> tuple[Transaction, list[tuple[Video, bool]]]:
    """Return the open transaction, and each video's new row with whether its tables are staged."""
    file_s = _LOCAL_FILE_S if results.root.is_local else _REMOTE_FILE_S

    def map_paths(function: Callable[[str], None], paths: Sequence[str]) -> Iterator[None]:
        return executor.map(function, paths, len(paths) * file_s, threaded=not results.root.is_local)

    transaction, finished_ranges = Transaction(results, map_paths), list_finished_segments(results)
    tasks = [(each, finished_ranges.get(compute_cache_key(each.job), [])) for each in replacements]
    stage = functools.partial(_stage_tables, results, transaction.staged, config)
    videos = list(executor.map(stage, tasks, len(tasks) * _FILES_PER_VIDEO * file_s))
    for video, is_staged in videos:
        if is_staged:
            transaction.delete_file(results.get_file("embeddings", video.video_id))
    return transaction, videos


def _stage_tables(
    results: Results, staged: Results, config: DetectionConfig, task: tuple[Replacement, list[tuple[int, int]]]
) -> tuple[Video, bool]:
    replacement, ranges = task
    video, files = build_video(results, replacement.job, config, ranges, replacement.errors)
    if is_accepted := bool(files.tables) and replacement.is_improvement(video):
        files.write_tables(staged, video)
    return video, is_accepted
