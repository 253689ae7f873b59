"""Groups a GoPro's chapters by their original names, within one directory. `splits` covers all other split files."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

_NEW_GOPRO = re.compile(r"(.*?)(G[HX])(0[1-9]|[1-9]\d)(\d{4})(\D.*|)", re.IGNORECASE)  # GX020123: chapter 2 of 0123
_OLD_GOPRO = re.compile(r"(.*?)(?:GOPR|GP(0[1-9]|[1-9]\d))(\d{4})(\D.*|)", re.IGNORECASE)  # GOPR0123, then GP010123

NAME_CACHE_SIZE = 2**18  # A run parses the name of every video again at each commit.


class GoProName(NamedTuple):
    prefix: str  # what a user added before the camera's name
    recording: str
    chapter: int
    suffix: str


def parse_gopro_name(stem: str) -> GoProName | None:
    if match := _NEW_GOPRO.fullmatch(stem):
        return GoProName(match[1], f"{match[2].upper()}{match[4]}", int(match[3]), match[5])
    if match := _OLD_GOPRO.fullmatch(stem):
        return GoProName(match[1], f"GOPR{match[3]}", int(match[2] or 0) + 1, match[4])
    return None


def group_chapters(video_ids: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Return `(sequence_id, chapter)` for each of `video_ids`.

    If ids collide, as for `a.mp4` and `a.mov`, they keep their suffix. If they still collide, they are the full path.
    """
    chapters = {video_id: _parse_chapter(video_id) for video_id in video_ids}
    chapters |= {video_id: _parse_chapter_with_suffix(video_id) for video_id in _find_collisions(chapters)}
    while collisions := _find_collisions(chapters):
        chapters |= {video_id: (video_id, 1) for video_id in collisions}
    return chapters


def _parse_original_name(stem: str) -> GoProName | None:
    name = parse_gopro_name(stem)
    return name if name and not name.prefix and not name.suffix else None


@functools.lru_cache(NAME_CACHE_SIZE)
def _parse_chapter(video_id: str) -> tuple[str, int]:
    path = PurePosixPath(video_id)
    gopro = _parse_original_name(path.stem)
    name, chapter = (gopro.recording, gopro.chapter) if gopro else (path.stem, 1)
    return str(path.with_name(name)), chapter


def _parse_chapter_with_suffix(video_id: str) -> tuple[str, int]:
    name, chapter = _parse_chapter(video_id)
    return name + PurePosixPath(video_id).suffix, chapter


def _find_collisions(chapters: dict[str, tuple[str, int]]) -> list[str]:
    sequences = defaultdict(list)
    for video_id, (name, _) in chapters.items():
        sequences[name].append(video_id)
    groups = (members for members in sequences.values() if len(members) > 1)
    return [video_id for members in groups if not _is_chapter_set(members) for video_id in members]


def _is_chapter_set(video_ids: list[str]) -> bool:
    stems = (PurePosixPath(video_id).stem for video_id in video_ids)
    has_chapter_names = all(map(_parse_original_name, stems))
    return has_chapter_names and len(set(map(_parse_chapter, video_ids))) == len(video_ids)
