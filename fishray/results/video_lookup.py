"""Resolves a path or name, from a user or from another tool's file, to videos."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.results.videos import Video
from fishray.storage.archive import VIDEO_SUFFIXES

PathParts = tuple[str, ...]


class PathMatch(NamedTuple):
    videos: list[Video]
    depth: int  # the number of path components; a deeper match is more specific


class VideoPathIndex:
    """Matches paths that omit leading directories or the suffix, and absolute paths from another computer.

    Both kinds of slash are accepted. Letter case matters only if it distinguishes two candidates.
    """

    def __init__(self, videos: Iterable[Video]) -> None:
        self._videos: dict[PathParts, list[Video]] = defaultdict(list)
        for video in videos:
            for key in _list_path_keys(video):
                self._videos[key].append(video)
        self._keys_by_suffix: dict[PathParts, list[PathParts]] = defaultdict(list)
        for key in self._videos:
            folded = _fold_case(key)
            for start in range(len(key)):
                self._keys_by_suffix[folded[start:]].append(key)

    def match_path(self, path: str, source_location: str) -> PathMatch:
        """Raise `FishrayError`, prefixed with `source_location`, if `path` is ambiguous."""
        parts = _split_path(path)
        if not parts:
            return PathMatch([video for key, videos in self._videos.items() if len(key) == 1 for video in videos], 1)
        keys = self._keys_by_suffix.get(_fold_case(parts)) or self._match_longer_path(_fold_case(parts))
        keys = [key for key in keys if _fold_case(key[1:]) == _fold_case(parts)] or keys
        keys = [key for key in keys if key[-len(parts) :] == parts] or keys
        if len({key[1:] for key in keys}) > 1:
            first, second = sorted({"/".join(key[1:]) or "." for key in keys})[:2]
            raise FishrayError(f"{source_location}: '{path}' may be {first} or {second}; add its directory")
        return PathMatch([video for key in keys for video in self._videos[key]], max(map(len, keys), default=0))

    def _match_longer_path(self, parts: PathParts) -> list[PathParts]:
        for start in range(1, len(parts)):
            if keys := [key for key in self._keys_by_suffix.get(parts[start:], ()) if len(key) == len(parts) - start]:
                return keys
        return []


class VideoResolver:
    def __init__(self, videos: Iterable[Video]) -> None:
        self._by_id = {video.video_id: video for video in videos}
        self._index = VideoPathIndex(self._by_id.values())

    def resolve_video(self, names: Iterable[str], source: str) -> Video:
        """Use the first of `names` that matches exactly one video. Cameras reuse file names, so never guess."""
        aliases, errors = list(_iter_aliases(names)), list[str]()
        for name in aliases:
            try:
                matches = [self._by_id[name]] if name in self._by_id else self._index.match_path(name, source).videos
            except FishrayError as error:
                matches, errors = [], [*errors, str(error)]
            if len(matches) == 1:
                return matches[0]
            errors += [f"{source}: '{name}' may be any of {format_video_ids(matches)}"] if matches else []
        nearest = difflib.get_close_matches(aliases[0], self._by_id, 1, 0)
        errors.append(f"{source}: no video is called '{aliases[0]}' (the nearest is '{''.join(nearest)}')")
        raise UsageError(f"{errors[0]}; --video names one")


def format_video_ids(videos: list[Video]) -> str:
    return format_name_list([video.video_id for video in videos])


def _list_path_keys(video: Video) -> set[PathParts]:
    """Return the video's directories, file, file stem and sequence. Each starts with the archive directory's name."""
    root = video.path.removesuffix(video.video_id).rstrip("/").rpartition("/")[2]
    parts = (root, *_split_path(video.video_id))
    stem = parts[-1].rpartition(".")[0] or parts[-1]
    directories = (parts[:length] for length in range(1, len(parts)))
    return {*directories, parts, (*parts[:-1], stem), (root, *_split_path(video.sequence_id))}


def _split_path(path: str) -> PathParts:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))


def _fold_case(parts: PathParts) -> PathParts:
    """Also fold whitespace, because sheets are read with non-breaking spaces replaced."""
    return tuple(" ".join(part.casefold().split()) for part in parts)


def _iter_aliases(names: Iterable[str]) -> Iterator[str]:
    """Also yield each name without its suffix, because labels are often made on a transcoded copy."""
    for name in names:
        yield name
        if name.lower().endswith(VIDEO_SUFFIXES):
            yield name.rpartition(".")[0]
