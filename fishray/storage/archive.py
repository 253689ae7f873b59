"""Listing the videos of an archive, and hashing them to detect changes."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from fishray.errors import FishrayError
from fishray.storage.files import compute_digest
from fishray.storage.location import Location, escape_path, get_version
from fishray.storage.views import find_redundant_views

VIDEO_SUFFIXES = (".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")
_FRAME_NAME = re.compile(r"(?!\.)(.*?)(\d{1,15})\.(?:bmp|jpe?g|png|tiff?|webp)", re.IGNORECASE)
_SYSTEM_DIRECTORIES = {"$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}

_log = logging.getLogger("fishray")

Listing = dict[str, dict[str, Any]]  # fsspec info by file name


@dataclass(frozen=True)
class ArchiveFile:
    """A video file, or a directory of numbered frames."""

    video_id: str
    path: str
    size_bytes: int
    version: str  # ETag or mtime; for a directory, the digest of its frames' versions
    is_directory: bool = False


def list_videos(root: Location, exclude: Sequence[str] = (), results: Location | None = None) -> list[ArchiveFile]:
    """List the videos under `root`, or `root` itself, without opening them. Skips the `results` directory."""
    try:
        info = root.get_info()
        entries = [(root, [info])] if info["type"] == "file" else list(_iter_videos(root))
    except FileNotFoundError:
        raise FishrayError(f"{root}: no such file or directory") from None
    except OSError as error:
        raise FishrayError(f"{root}: cannot be listed: {error}") from error
    files = [_build_archive_file(source, root.parent if source == root else root, infos) for source, infos in entries]
    files = [file for file in files if not any(fnmatch(file.video_id.lower(), pattern.lower()) for pattern in exclude)]
    if results and not results.contains(root.url):  # rendered videos and exported frames are not inputs
        files = [file for file in files if not results.contains(file.path)]
    if redundant_ids := find_redundant_views(file.video_id for file in files):
        example = min(redundant_ids)
        _log.warning("note: skipped %s proxies and other lenses' views, such as %s", len(redundant_ids), example)
        files = [file for file in files if file.video_id not in redundant_ids]
    if not files:
        raise FishrayError(f"{root}: holds no videos; looked for {', '.join(VIDEO_SUFFIXES)} and numbered frames")
    return sorted(files, key=lambda file: file.video_id)


def find_numbered_frames(names: Iterable[str]) -> dict[int, str]:
    """Return the longest series of image names that differ only in a number (frame_0001.jpg), keyed by number."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_FRAME_NAME.fullmatch, sorted(names))):
        series[match[1]][int(match[2])] = match[0]
    return max((frames for frames in series.values() if len(frames) > 1), key=len, default={})


def walk_directories(root: Location) -> Iterator[tuple[Location, Listing]]:
    """Yield each directory with its files. Follows symlinks, and skips hidden and system directories."""
    return _walk_disk(root, frozenset()) if root.is_local else _walk_bucket(root)


def _iter_videos(root: Location) -> Iterator[tuple[Location, list[dict[str, Any]]]]:
    for directory, files in walk_directories(root):
        videos = [name for name in files if name.lower().endswith(VIDEO_SUFFIXES)]
        yield from ((directory / name, [files[name]]) for name in videos)
        if not videos and (frames := find_numbered_frames(files)):  # images next to videos are photos, not frames
            yield directory, [files[name] for name in frames.values()]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def _walk_disk(directory: Location, ancestors: frozenset[str]) -> Iterator[tuple[Location, Listing]]:
    real_path = os.path.realpath(directory.url)
    if real_path in ancestors:  # symlink cycle
        return
    files = {}
    for child, info in directory.iter_children():
        if _is_hidden(child.name):
            continue
        if info.get("islink") and child.exists():
            info = child.get_info()  # of the symlink's target
        if info["type"] == "directory":
            yield from _walk_disk(child, ancestors | {real_path})
        else:
            files[child.name] = info
    yield directory, files


def _walk_bucket(root: Location) -> Iterator[tuple[Location, Listing]]:
    """Use one recursive listing, because one request per directory would take minutes."""
    listings: dict[Location, Listing] = defaultdict(dict)
    for path, info in root.list_files_recursively().items():
        if not any(map(_is_hidden, path.split("/"))):
            file = root / path
            listings[file.parent][file.name] = info
    yield from listings.items()


def _build_archive_file(location: Location, base: Location, infos: list[dict[str, Any]]) -> ArchiveFile:
    video_id, path = escape_path(location.url.removeprefix(base.prefix)), escape_path(location.url)
    versions = list(map(get_version, infos))
    version = versions[0] if len(versions) == 1 else compute_digest(versions)
    size_bytes = sum(info["size"] for info in infos)
    return ArchiveFile(video_id, path, size_bytes, version, len(infos) > 1)
