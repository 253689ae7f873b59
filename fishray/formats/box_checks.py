"""Checks of a file's boxes as a whole: their units, their position in the frame, and duplicates."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fishray.formats.annotations import Box

_MIN_OVERLAP_IOU = 0.7  # of two annotators' boxes of one animal
_MAX_NORMALIZED_EDGE = 1.5  # a normalized box can extend beyond the image


def reject_normalized_coordinates(corners: ArrayLike) -> None:
    """Raise ValueError if every (x1, y1, x2, y2) row of `corners` is in normalized coordinates."""
    edges = np.reshape(corners, (-1, 4))
    if len(edges) and np.abs(edges).max() <= _MAX_NORMALIZED_EDGE:
        raise ValueError("every box lies within the first pixel; give boxes in pixels, not in normalized coordinates")


def check_frame_bounds(corners: ArrayLike, width: int | None, height: int | None) -> list[str]:
    """Return a warning if boxes are entirely outside the frame, and raise ValueError if most are."""
    if not width or not height:
        return []
    x1, y1, x2, y2 = np.reshape(corners, (-1, 4)).T
    outside_count = int(((x1 > width) | (y1 > height) | (x2 < 0) | (y2 < 0)).sum())
    message = f"{outside_count:,} of {len(x1):,} box(es) lie outside the {width}×{height} frame"
    if 2 * outside_count > len(x1):
        raise ValueError(f"{message}; they are of another video, or of a copy with another resolution")
    return [message] if outside_count else []


def count_duplicate_boxes(boxes: Sequence[Box]) -> int:
    return len(boxes) - len(set(map(_get_duplicate_key, boxes)))


def merge_duplicate_boxes(boxes: Sequence[Box]) -> list[Box]:
    """Keep one of each set of identical boxes. Join two tracks if their boxes are identical in every shared frame."""
    originals: dict[tuple, Box] = {}
    duplicate_counts = Counter[tuple[int, int]]()
    track_frames: dict[int, set[int]] = defaultdict(set)
    for box in boxes:
        original = originals.setdefault(_get_duplicate_key(box), box)
        if box.track_id is not None:
            track_frames[box.track_id].add(box.frame)
            if original is not box and original.track_id is not None:
                duplicate_counts[original.track_id, box.track_id] += 1
    kept_frames: dict[int | None, set[int]] = defaultdict(set)
    for box in originals.values():
        kept_frames[box.track_id].add(box.frame)
    merged_ids: dict[int | None, int | None] = {}

    def resolve_id(track_id: int | None) -> int | None:
        while track_id in merged_ids:
            track_id = merged_ids[track_id]
        return track_id

    for (first, second), count in duplicate_counts.items():
        target, source = resolve_id(first), resolve_id(second)
        is_identical = count == len(track_frames[first] & track_frames[second])
        if is_identical and target != source and kept_frames[target].isdisjoint(kept_frames[source]):
            merged_ids[source] = target
            kept_frames[target] |= kept_frames.pop(source)
    return [box._replace(track_id=resolve_id(box.track_id)) for box in originals.values()]


def align_overlapping_tracks(boxes: Sequence[Box], overlaps: Sequence[range]) -> list[Box]:
    """Make two tracks identical in their shared frames if one continues the other across one of `overlaps`.

    An overlap is the frames that two annotation jobs share. One track must end in it and the other start in it.
    """
    tracks: dict[int | None, dict[int, Box]] = defaultdict(dict)
    for box in boxes if overlaps else ():
        tracks[box.track_id][box.frame] = box
    tracks.pop(None, None)
    spans = {track_id: (min(track), max(track)) for track_id, track in tracks.items()}
    replacements: dict[Box, Box] = {}
    for overlap in overlaps:
        ending = [key for key, (first, last) in spans.items() if first < overlap.start and last in overlap]
        starting = [key for key, (first, _) in spans.items() if first in overlap]
        pairs = [(_compute_min_iou(tracks[old], tracks[new]), old, new) for old in ending for new in starting]
        matched_ids: set[int | None] = set()
        for iou, old, new in sorted(pairs, reverse=True):
            if iou >= _MIN_OVERLAP_IOU and matched_ids.isdisjoint((old, new)):
                matched_ids |= {old, new}
                for frame in tracks[old].keys() & tracks[new].keys():
                    replacements[tracks[new][frame]] = tracks[old][frame]._replace(track_id=new)
    return [replacements.get(box, box) for box in boxes] if replacements else list(boxes)


def _compute_min_iou(first: dict[int, Box], second: dict[int, Box]) -> float:
    return min((_compute_iou(first[frame], second[frame]) for frame in first.keys() & second.keys()), default=0)


def _compute_iou(first: Box, second: Box) -> float:
    """Return 0 for boxes of different classes."""
    width = min(first.x2, second.x2) - max(first.x1, second.x1)
    height = min(first.y2, second.y2) - max(first.y1, second.y1)
    if min(width, height) <= 0 or first.class_name != second.class_name or width * height == 0:
        return 0
    total_area = sum((box.x2 - box.x1) * (box.y2 - box.y1) for box in (first, second))
    return width * height / (total_area - width * height)


def _get_duplicate_key(box: Box) -> tuple:
    return box.frame, box.corners, box.class_name, box.ignore, box.animals
