"""The checkpoints under `_work/`: timestamp indexes, finished segments and attempt counters."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from fishray.errors import FishrayError
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

MAX_ATTEMPTS = 3
_SEGMENT_FILE_NAME = re.compile(r"([0-9a-f]+)-(\d+)-(\d+)\.parquet")  # cache key, start, stop

FinishedRanges = dict[str, list[tuple[int, int]]]  # (start, stop) frames, by cache key


class MaxAttemptsExceededError(Exception):
    pass


def compute_cache_key(video: Video) -> str:
    """The key changes with the video's content and detection configuration, so stale checkpoints are never used."""
    version = [] if video.index_version is None else [video.index_version]  # The keys of releases remain valid.
    return compute_digest(video.video_id, video.content_hash, video.detect_key, *version)


def get_index_file(results: Results, cache_key: str) -> Location:
    return results.work_directory / "indexes" / f"{cache_key}.parquet"


def get_segment_file(results: Results, cache_key: str, start: int, stop: int) -> Location:
    return results.work_directory / "segments" / f"{cache_key}-{start}-{stop}.parquet"


def list_finished_segments(results: Results, cache_key: str = "") -> FinishedRanges:
    """Return the finished frame ranges of `cache_key`, or of all keys, sorted and without overlap."""
    names = (results.work_directory / "segments").list_names(cache_key)
    matches = filter(None, map(_SEGMENT_FILE_NAME.fullmatch, names))
    ranges: FinishedRanges = defaultdict(list)
    for key, start, stop in sorted((match[1], int(match[2]), int(match[3])) for match in matches):
        if not ranges[key] or ranges[key][-1][1] <= start:  # An actor of a killed run may have written an overlap.
            ranges[key].append((start, stop))
    return dict(ranges)


@contextlib.contextmanager
def count_attempt(results: Results, name: str) -> Iterator[None]:
    """Persist an attempt counter for `name` and delete it on exit, so that only a process crash leaves it.

    Raise `MaxAttemptsExceededError` after `MAX_ATTEMPTS` crashes, because Ray retries actor failures indefinitely.
    """
    file = results.work_directory / "attempts" / name
    try:
        crash_count = int(file.read()) if file.has_file() else 0
        file.write(b"%d" % (crash_count + 1))
    except OSError as error:
        raise FishrayError(f"{results.root}: cannot be written: {error}") from error
    if crash_count >= MAX_ATTEMPTS:
        raise MaxAttemptsExceededError(f"crashed its worker {MAX_ATTEMPTS} times")
    try:
        yield
    finally:
        file.delete()


def clear_attempts(results: Results) -> None:
    for file, _ in (results.work_directory / "attempts").iter_children():
        file.delete()


def prune_checkpoints(results: Results, videos: list[Video]) -> None:
    """Keep only the checkpoints of unfinished videos, and the indexes that `FrameReader` uses for finished ones."""
    unfinished = [video for video in videos if video.retry or video.status == "pending"]
    if any(video.status == "pending" and not video.content_hash for video in unfinished):
        prune_segments(results, videos)  # The cache key of an unscanned video is unknown, so any other may be its own.
        return
    finished = [video for video in videos if video.is_intact]
    for name, owners in {"segments": unfinished, "indexes": unfinished + finished, "attempts": []}.items():
        _delete_checkpoints(results.work_directory / name, set(map(compute_cache_key, owners)), keep=True)


def prune_segments(results: Results, videos: Collection[Video]) -> None:
    """Delete the segment files of the `videos` that are finished. Their rows must have been committed."""
    finished_keys = {compute_cache_key(video) for video in videos if video.has_detections and not video.retry}
    unfinished_ids = {video.video_id for video in videos if video.status == "pending" or video.retry}
    finished_keys -= {compute_cache_key(video) for video in videos if video.video_id in unfinished_ids}
    _delete_checkpoints(results.work_directory / "segments", finished_keys, keep=False)


def _delete_checkpoints(directory: Location, keys: set[str], keep: bool) -> None:
    """Delete the files of the cache `keys` or, if `keep`, all others."""
    directory.delete_children([name for name in directory.list_names() if (re.split("[-.]", name)[0] in keys) != keep])
