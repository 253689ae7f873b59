"""Adds videos to a results directory without running a model, so that they can be labelled."""

import logging

from fishray.deployments.sequences import assign_sequences, fill_start_times
from fishray.deployments.sheets import Sheets
from fishray.errors import FishrayError, UsageError
from fishray.pipeline.refresh import refresh_counts
from fishray.pipeline.scan import scan_video
from fishray.results.configuration import Configuration
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos, write_videos
from fishray.storage.archive import list_videos
from fishray.storage.files import map_in_threads
from fishray.storage.location import Location
from fishray.video.index import INDEX_VERSION

_log = logging.getLogger("fishray")


def add_unanalysed_videos(results: Results, archive: Location) -> None:
    """Index the videos of `archive` that `results` lacks, and store them as `pending`. `fishray run` can follow."""
    if results.root == archive:
        raise UsageError(f"{archive} holds the videos; name another directory for the results")
    settings = Configuration.from_results(results).settings.archive
    files = list_videos(archive, settings.exclude, results.root)
    with lock_results(results):
        stored = {video.video_id: video for video in read_videos(results)}
        for file in files:
            if (row := stored.get(file.video_id)) and row.size_bytes not in (None, file.size_bytes):
                raise UsageError(
                    f"{file.path} differs from the {row.video_id} in {results.root}; choose another directory"
                )
        new_videos = [
            Video(
                file.video_id,
                file.path,
                size_bytes=file.size_bytes,
                file_stamp=file.version,
                index_version=INDEX_VERSION,
            )
            for file in files
            if file.video_id not in stored
        ]
        scanned = list(map_in_threads(lambda video: scan_video(results, video, settings.folder_fps), new_videos))
        for video in filter(lambda video: video.error, scanned):
            _log.warning("warning: %s: %s", video.path, video.error)
        if videos := [video for video in scanned if not video.error]:
            fill_start_times(videos)
            assign_sequences(videos := [*stored.values(), *videos], results, Sheets.from_results(results))
            refresh_counts(results, videos)
            write_videos(results, videos, results.read_settings("videos"))
        elif not stored:
            raise FishrayError(f"{archive}: holds no readable video")
