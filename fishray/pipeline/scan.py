"""Identifies and indexes one video."""

import contextlib
from collections.abc import Container
from dataclasses import replace

from fishray.errors import DamagedFileError, FishrayError
from fishray.results.checkpoints import compute_cache_key, count_attempt
from fishray.results.frame_reader import index_source, read_index, write_index
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.storage.files import compute_digest
from fishray.storage.identity import compute_content_hash, sample_content
from fishray.storage.location import Location
from fishray.video.container import InvalidVideoError, format_video_error
from fishray.video.index import VideoIndex


def scan_video(
    results: Results, video: Video, directory_fps: float | None = None, legacy_hashes: Container[str | None] = ()
) -> Video:
    """Index `video`. Return it with its frame size and duration, or with status `failed` and the error.

    Content in `legacy_hashes` is indexed as releases up to 0.2.0 did, whatever its name is now.
    """
    try:
        with count_attempt(results, compute_digest(video.video_id)):
            source = Location(video.path)
            video = replace(video, content_hash=compute_content_hash(source), content_samples=sample_content(source))
            video.index_version = None if video.content_hash in legacy_hashes else video.index_version
            index = _load_or_build_index(results, video, directory_fps)
    except FishrayError:
        raise  # The results directory is unwritable, so every other video would fail too.
    except Exception as error:
        should_retry = not isinstance(error, InvalidVideoError)
        return replace(video, status="failed", error=format_video_error(error), retry=should_retry)
    video = replace(video, width=index.width, height=index.height, error=index.fault)
    return replace(video, fps=index.fps, duration_s=index.duration_s, frames_expected=len(index.timestamps))


def _load_or_build_index(results: Results, video: Video, directory_fps: float | None) -> VideoIndex:
    cache_key = compute_cache_key(video)
    with contextlib.suppress(DamagedFileError):
        return read_index(results, cache_key)
    write_index(results, cache_key, index := index_source(Location(video.path), directory_fps, video.index_version))
    return index
