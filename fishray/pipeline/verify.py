"""The checks of `fishray status --verify` on what cannot be rebuilt: labels, edits, models and the videos."""

import contextlib
import os
from collections.abc import Iterator

from fishray.detector.loading import fetch_model
from fishray.errors import FishrayError
from fishray.progress import Progress
from fishray.results.frame_reader import decode_source, index_source
from fishray.results.labels import LABEL_TABLES
from fishray.results.store import Results, read_parquet
from fishray.results.videos import Video
from fishray.storage.files import map_in_threads
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location
from fishray.video.container import format_video_error


def verify_user_data(results: Results) -> Iterator[str]:
    """Yield an error for each unreadable file of labels, edits or imported tracks, and each changed model."""
    for directory in (results.root / name for name in ("edits", "_imported_tracks", *LABEL_TABLES)):
        for path in directory.list_files_recursively():
            try:
                if path.endswith(".parquet") and not path.rpartition("/")[2].startswith("."):
                    read_parquet(directory / path)
            except FishrayError as error:
                yield f"{error}; restore it from a backup"
    for file, _ in results.models_directory.iter_children():
        with contextlib.suppress(FishrayError):
            if file.name.startswith(".") or file.name.startswith(fetch_model(file.url).sha256):
                continue
        yield f"{file}: is damaged; name the model with --model in the next run"


def verify_sources(videos: list[Video], progress: Progress) -> Iterator[str]:
    """Yield an error for each video that no longer is what was analysed. One that has left the archive is no error."""
    analysed = [video for video in videos if video.has_detections and video.size_bytes]
    for done, error in enumerate(map_in_threads(_verify_source, analysed, os.cpu_count() or 1), 1):
        progress("Verifying", "videos", done, len(analysed))
        if error:
            yield error


def _verify_source(video: Video) -> str | None:
    """The content hash covers only both ends of a file, so decoding is what finds damage between them."""
    source = Location(video.path)
    try:
        if not source.exists():
            return None
        if compute_content_hash(source) != video.content_hash:
            return f"{source}: differs from the file that was analysed"
        index = index_source(source, video.fps, video.index_version)
        decoded_count = sum(1 for _ in decode_source(source, index, 0, len(index.timestamps)))
    except Exception as error:  # A damaged container can make FFmpeg raise nearly anything.
        return f"{source}: cannot be read: {format_video_error(error)}"
    lost_count = (video.frames_decoded or 0) - decoded_count
    return f"{source}: {lost_count} frames that count as intact are damaged" if lost_count > 0 else None
