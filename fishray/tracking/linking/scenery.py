"""Find scenery: uncertain boxes at one spot of the background, for as long as that spot is in view.

The detector sees the same pixels in every frame of a rock, so the length of its track is no evidence of an animal. The
detector's response stands in for the spot's appearance, including the boxes that are too weak for any track.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fishray.geometry import compute_ious
from fishray.jit import Floats, Indices
from fishray.tracking.columns import SequenceDetections, Tracks, assign_track_classes
from fishray.tracking.linking.boxes import Timeline, build_timeline, find_usable_rows

MIN_VISIBLE_S = 3.0  # fish often hover for less
MIN_COVERAGE = 0.75  # the time from a spot's first box to its last, as a fraction of the time that the spot is in view
MAX_DRIFT = 0.05  # of the box's centre against the background, in diagonals
# A detector that is less well calibrated is still confident if nearly all its scores reach this fraction of the limit.
STEADY_SCORE_FRACTION, MIN_STEADY_FRACTION = 2 / 3, 0.9

# Thresholds on the IoU with a spot's median box.
SPOT_IOU, EXACT_IOU, AWAY_IOU = 0.5, 0.7, 0.3
MIN_EXACT_FRACTION = 0.6  # of a spot's boxes; those of passing animals spread evenly
# A spot must have a box in this fraction of the frames, or else few of its boxes may belong to tracks that move.
MIN_OCCUPANCY, MAX_VISITOR_FRACTION = 0.25, 0.2

MOTION_ERROR_PER_S = 0.01  # in diagonals: the estimated motion of a fixed camera accumulates errors
MAX_PARALLAX = 0.1  # of the background's displacement
_SEED_INTERVAL_S, _SEED_IOU = 0.5, 0.75


@dataclass(frozen=True)
class _Sequence:
    detections: SequenceDetections
    timeline: Timeline
    track_ids: Indices  # per detection; 0 if it is in no track
    track_rows: list[Indices]  # the detections of each track, by ID

    def get_times_s(self, rows: Indices) -> Floats:
        return self.timeline.times_s[self.detections.steps[rows]]


def find_scenery(detections: SequenceDetections, tracks: Tracks, max_score: float) -> list[Indices]:
    """Return the detection rows of each piece of scenery in `tracks` whose mean score is below `max_score`."""
    is_detected = tracks.detection_rows >= 0
    if not is_detected.any() or not max_score or np.ptp(detections.times_s) < MIN_VISIBLE_S:
        return []
    order = np.argsort(tracks.track_ids[is_detected], kind="stable")
    rows, ids = tracks.detection_rows[is_detected][order], tracks.track_ids[is_detected][order]
    track_ids = np.zeros(len(detections.steps), np.int64)
    track_ids[rows] = ids
    track_rows = np.split(rows, np.searchsorted(ids, np.arange(1, ids[-1] + 1)))
    sequence, scenery = _Sequence(detections, build_timeline(detections), track_ids, track_rows), []
    is_free = np.ones(len(track_ids), np.bool_)

    def add_scenery(rows: Indices) -> None:
        if is_free[rows].mean() > 0.5:
            scenery.append(rows[is_free[rows]])
            is_free[rows] = False

    still_rows = _find_still_rows(sequence, rows)
    for spot in _iter_spots(sequence, still_rows[detections.scores[still_rows] < max_score]):
        if _is_uncertain(detections.scores[spot], max_score) and _is_fixed_scenery(sequence, spot):
            add_scenery(spot)
    if not np.isnan(detections.camera_motion).all():
        for track_id in np.flatnonzero(np.bincount(ids, detections.scores[rows] - max_score) < 0):
            track = track_rows[track_id]
            if _is_uncertain(detections.scores[track], max_score) and _is_passing_scenery(sequence, track):
                add_scenery(track)
    return sorted(scenery, key=lambda rows: rows[0])


def build_scenery_tracks(detections: SequenceDetections, scenery: list[Indices]) -> Tracks:
    if not scenery:
        return Tracks.make_empty()
    track_ids = np.repeat(np.arange(1, len(scenery) + 1), list(map(len, scenery)))
    order = np.argsort(rows := np.concatenate(scenery))
    rows, track_ids = rows[order], track_ids[order]
    class_ids = assign_track_classes(track_ids, detections.class_ids[rows], detections.scores[rows])
    return Tracks(detections.steps[rows], track_ids, rows, detections.boxes[rows], class_ids)


def remove_scenery(detections: SequenceDetections, scenery: Tracks) -> SequenceDetections:
    """Empty the boxes of `scenery`, and their duplicates. Rows keep their indices, and the linker skips empty boxes."""
    boxes = detections.boxes.copy()
    firsts, stops = (np.searchsorted(detections.steps, scenery.steps, side) for side in ("left", "right"))
    owners = np.repeat(np.arange(len(firsts)), stops - firsts)
    rows = np.arange(len(owners)) - np.searchsorted(owners, owners) + firsts[owners]
    is_weaker = detections.scores[rows] <= detections.scores[scenery.detection_rows[owners]]
    boxes[rows[is_weaker & (compute_ious(boxes[rows], scenery.boxes[owners]) > SPOT_IOU)]] = 0
    return replace(detections, boxes=boxes)


def drop_emptied_tracks(tracks: Tracks, detections: SequenceDetections) -> Tracks | None:
    """Drop the tracks whose boxes `remove_scenery` has emptied. Return None if a track has lost only a part."""
    is_detected = tracks.detection_rows >= 0
    ids, is_empty = tracks.track_ids[is_detected], ~detections.boxes[tracks.detection_rows[is_detected]].any(axis=1)
    empty_fractions = np.bincount(ids, is_empty) / np.bincount(ids).clip(1)
    if ((empty_fractions > 0) & (empty_fractions < 1)).any():
        return None
    is_kept = empty_fractions[tracks.track_ids] == 0
    kept = Tracks(**{name: column[is_kept] for name, column in vars(tracks).items()})
    return replace(kept, track_ids=kept.track_ids - np.cumsum(empty_fractions > 0)[kept.track_ids])


def _is_uncertain(scores: np.ndarray, max_score: float) -> bool:
    """Identical scores are a placeholder in imported detections, and say nothing about a detector's uncertainty."""
    is_steady = (scores >= STEADY_SCORE_FRACTION * max_score).mean() >= MIN_STEADY_FRACTION
    return bool(scores.mean() < max_score and not is_steady and np.ptp(scores))


def _find_still_rows(sequence: _Sequence, rows: Indices) -> Indices:
    """Return one row per interval in which a track stays where it is. `rows` are sorted by track, then by time."""
    ids, intervals = sequence.track_ids[rows], sequence.get_times_s(rows) // _SEED_INTERVAL_S
    is_first = (np.diff(ids, prepend=0) != 0) | (np.diff(intervals, prepend=-1) != 0)
    rows, ids = rows[is_first], ids[is_first]
    boxes = sequence.detections.boxes[rows]
    return rows[1:][(ids[1:] == ids[:-1]) & (compute_ious(boxes[1:], boxes[:-1]) > _SEED_IOU)]


def _iter_spots(sequence: _Sequence, seeds: Indices) -> Iterator[Indices]:
    """Yield, for each distinct position of `seeds`, the best box of each frame at that position."""
    boxes, steps = sequence.detections.boxes, sequence.detections.steps
    usable = find_usable_rows(sequence.detections, 0)
    usable = usable[np.argsort(boxes[usable, 0])] if len(seeds) else usable
    left_edges, is_visited = boxes[usable, 0], np.zeros(len(steps), np.bool_)
    min_span_s = MIN_COVERAGE * np.ptp(sequence.timeline.times_s)
    for seed in seeds.tolist():
        if is_visited[seed]:
            continue
        left, _, right, _ = boxes[seed]
        nearby = usable[slice(*left_edges.searchsorted([1.5 * left - 0.5 * right, (left + right) / 2]))]
        rows = nearby[compute_ious(boxes[nearby], boxes[seed]) > SPOT_IOU]
        if np.ptp(sequence.get_times_s(rows)) < min_span_s:
            is_visited[rows[compute_ious(boxes[rows], boxes[seed]) > EXACT_IOU]] = True
            continue
        ious = compute_ious(boxes[nearby], np.median(boxes[rows], axis=0))
        is_visited[nearby[ious > EXACT_IOU]] = True
        rows, ious = nearby[ious > SPOT_IOU], ious[ious > SPOT_IOU]
        rows = rows[np.lexsort([-ious, steps[rows]])]
        if len(rows):
            yield rows[np.diff(steps[rows], prepend=-1) > 0]


def _is_fixed_scenery(sequence: _Sequence, spot: Indices) -> bool:
    """Return whether the boxes `spot` are scenery in front of a fixed camera."""
    boxes, steps, times_s = sequence.detections.boxes, sequence.detections.steps, sequence.timeline.times_s
    box = np.median(boxes[spot], axis=0)
    exact = spot[compute_ious(boxes[spot], box) > EXACT_IOU]
    if len(exact) < MIN_EXACT_FRACTION * len(spot):
        return False
    span_s, diagonal = np.ptp(sequence.get_times_s(exact)), np.hypot(*(box[2:] - box[:2]))
    if span_s < MIN_COVERAGE * np.ptp(times_s) or _measure_drift(_to_centres(boxes[spot])) > MAX_DRIFT * diagonal:
        return False
    motion, centre = sequence.timeline.camera_motion[steps[exact[0]] + 1 : steps[exact[-1]] + 1], _to_centres(box)
    background = np.cumsum(motion @ np.append(centre, 1) - centre, axis=0)
    if np.hypot(*np.ptp(background, axis=0)) > (2 * MAX_DRIFT + MOTION_ERROR_PER_S * span_s) * diagonal:
        return False  # the camera follows an animal

    def find_rows_away(track_id: int) -> Indices:
        rows = sequence.track_rows[track_id]
        return rows[compute_ious(boxes[rows], box) < AWAY_IOU]

    ids = sequence.track_ids[spot]
    if (find_rows_away(ids[0]) < spot[0]).any() or (find_rows_away(ids[-1]) > spot[-1]).any():
        return False  # an animal arrives at the empty spot, or leaves it empty
    if len(exact) >= MIN_OCCUPANCY * len(times_s):
        return True
    visitor_ids = [track_id for track_id in np.unique(ids) if len(find_rows_away(track_id))]
    return bool(np.isin(ids, visitor_ids).mean() <= MAX_VISITOR_FRACTION)


def _is_passing_scenery(sequence: _Sequence, track: Indices) -> bool:
    """Return whether the boxes `track` move with the background of a moving camera, while that spot is in view."""
    steps, boxes, times_s = (
        sequence.detections.steps[track],
        sequence.detections.boxes[track],
        sequence.timeline.times_s,
    )
    if (span_s := np.ptp(times_s[steps])) < MIN_COVERAGE * MIN_VISIBLE_S:
        return False
    centres, diagonal = _to_centres(boxes), np.median(np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T))
    previous_steps = np.arange(steps[0], steps[-1])
    points = np.column_stack([np.interp(previous_steps, steps, axis) for axis in (*centres.T, np.ones(len(steps)))])
    shifts = np.einsum("sij,sj->si", sequence.timeline.camera_motion[previous_steps + 1], points) - points[:, :2]
    background = np.cumsum(np.vstack([(0, 0), shifts]), axis=0)[steps - steps[0]]
    distance = np.hypot(*np.ptp(background, axis=0))
    if distance <= (2 * MAX_DRIFT + MOTION_ERROR_PER_S * span_s) * diagonal:
        return False  # the camera is fixed
    if _measure_drift(centres - background) > MAX_DRIFT * diagonal + MAX_PARALLAX * distance / 2:
        return False
    limit_s = span_s / MIN_COVERAGE - span_s
    unseen_s = _measure_time_in_view(sequence, centres[0], steps[0], -1, limit_s)
    unseen_s += _measure_time_in_view(sequence, centres[-1], steps[-1], 1, limit_s)
    return bool(unseen_s <= limit_s)


def _measure_time_in_view(sequence: _Sequence, point: Floats, start: int, direction: int, limit_s: float) -> float:
    """Follow a background `point` from step `start` until it leaves the frame, or for just over `limit_s`."""
    times_s, motion, step = sequence.timeline.times_s, sequence.timeline.camera_motion, start
    size = sequence.detections.frame_size or np.inf
    while 0 <= step + direction < len(times_s) and abs(times_s[step] - times_s[start]) <= limit_s:
        linear, shift = np.hsplit(motion[max(step, step + direction)], [2])
        point = linear @ point + shift[:, 0] if direction > 0 else np.linalg.solve(linear, point - shift[:, 0])
        if (point < 0).any() or (point > size).any():
            break
        step += direction
    return abs(times_s[step] - times_s[start])


def _measure_drift(centres: Floats) -> float:
    """Return the extent of a path, without the jitter of its single boxes."""
    medians = [np.median(part, axis=0) for part in np.array_split(centres, min(4, len(centres)))]
    return float(np.hypot(*np.ptp(medians, axis=0)))


def _to_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2
