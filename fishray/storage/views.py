"""Finds files that show the same shot as another file, and would count its animals twice."""

import re
from collections import defaultdict
from collections.abc import Iterable

_DJI_LENSES = "WVZTS"  # by preference: wide, visible, zoom, thermal, split screen
# The lenses can start a second apart, so only the date of the timestamp identifies the shot.
_DJI_VIEW = re.compile(rf"(.*DJI_)(?:(\d{{8}})\d{{6}}_)?(\d{{4}})_([{_DJI_LENSES}])(_[^/]*)?\.\w+", re.IGNORECASE)
_SONY_PROXY = re.compile(r"((?:.*/)?)SUB/([^/]+)S\d\d\.MP4", re.IGNORECASE)  # SUB/C0001S03.MP4 of CLIP/C0001.MP4


def find_redundant_views(video_ids: Iterable[str]) -> set[str]:
    """A proxy without its original, or a single lens of a shot, is not redundant."""
    video_ids = list(video_ids)
    shots = defaultdict(list)
    for match in filter(None, map(_DJI_VIEW.fullmatch, video_ids)):
        shots[match.group(1, 2, 3, 5)].append((_DJI_LENSES.index(match[4].upper()), match[0]))
    redundant_ids = {video_id for views in shots.values() for rank, video_id in views if rank > min(views)[0]}
    if proxies := list(filter(None, map(_SONY_PROXY.fullmatch, video_ids))):
        stems = {video_id.rpartition(".")[0].casefold() for video_id in video_ids}
        redundant_ids |= {match[0] for match in proxies if f"{match[1]}CLIP/{match[2]}".casefold() in stems}
    return redundant_ids
