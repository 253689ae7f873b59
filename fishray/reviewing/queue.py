"""The player's list of unchecked tracks that are probably wrong. They affect the track counts more than MaxN."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fishray.corrections.box_table import IntArray
from fishray.reviewing.sequence import TrackStatistics

_SUSPECT_GAP_S, _SUSPECT_JUMP = 1.0, 1.5  # the jump is in box lengths
_MIN_MEAN_SCORE, _MIN_BOX_COUNT = 0.45, 4
_STATIC_MIN_DURATION_S, _STATIC_MAX_DISPLACEMENT = 3.0, 0.3  # the displacement is in box lengths


class QueueItem(NamedTuple):
    kind: str
    track: int | None  # None if the item is a frame
    step: int
    reason: str


def list_suspect_tracks(stats: TrackStatistics) -> list[QueueItem]:
    """A track appears once, with its highest-priority reason."""
    builder = _QueueBuilder(stats)
    items = (
        builder.iter_scenery_items(),
        builder.iter_join_items(),
        builder.iter_weak_items(),
        builder.iter_static_items(),
    )
    return list(itertools.chain(*items))


class _QueueBuilder:
    """`track` and `tracks` are indices into the per-track arrays of `stats`, not track ids."""

    def __init__(self, stats: TrackStatistics) -> None:
        self._stats, self._ids, self._scores = stats, stats.ids, stats.mean_scores
        self._states = stats.states
        self._is_candidate = self._states == "open"
        self._track_indices = np.repeat(np.arange(len(stats.starts)), stats.lengths)
        self._is_unchecked = stats.is_counted & ~stats.rows.checked[stats.order]
        x1, y1, x2, y2 = stats.rows.boxes.take(stats.order, 0).T
        self._x, self._y, self._sizes = (x1 + x2) / 2, (y1 + y2) / 2, np.maximum(np.maximum(x2 - x1, y2 - y1), 1)
        self._times_s = stats.rows.times_s[stats.order]

    def iter_scenery_items(self) -> Iterator[QueueItem]:
        """Yield the tracks that are not counted, strongest first. One may be an animal that lies still."""
        tracks = np.flatnonzero(self._states == "scenery")
        for track in tracks[np.argsort(-self._scores[tracks], kind="stable")].tolist():
            yield self._make_midpoint_item("scenery", track, "Not counted; accept it if it is an animal")

    def iter_join_items(self) -> Iterator[QueueItem]:
        """Yield tracks with a long gap or a large jump, where an identity switch is likely."""
        counted = np.flatnonzero(self._stats.is_counted)
        gaps_s = np.diff(self._times_s[counted])
        jumps = np.hypot(np.diff(self._x[counted]), np.diff(self._y[counted])) / self._sizes[counted[1:]]
        is_gap = np.diff(self._stats.steps[counted]) > 1
        suspicion = np.maximum(gaps_s * is_gap / _SUSPECT_GAP_S, jumps / _SUSPECT_JUMP)
        is_same_track = np.diff(self._track_indices[counted]) == 0
        joins = np.flatnonzero((suspicion >= 1) & is_same_track & self._is_unchecked[counted[1:]])
        joins = joins[np.argsort(-suspicion[joins], kind="stable")]
        for join in joins[np.sort(np.unique(self._track_indices[counted[joins]], return_index=True)[1])].tolist():
            for track in self._pop_candidates(self._track_indices[counted[join : join + 1]]):
                reason = f"Resumes after {gaps_s[join]:.1f} s, {jumps[join]:.1f} lengths away"
                yield QueueItem("join", int(self._ids[track]), int(self._stats.steps[counted[join + 1]]), reason)

    def iter_weak_items(self) -> Iterator[QueueItem]:
        box_counts = self._stats.reduce_per_track(np.add, 1 * self._stats.is_counted)
        tracks = np.flatnonzero((self._scores < _MIN_MEAN_SCORE) | (box_counts < _MIN_BOX_COUNT))
        for track in self._pop_candidates(tracks[np.argsort(self._scores[tracks], kind="stable")]):
            reason = f"Score {self._scores[track]:.2f} in {box_counts[track]:,} box(es)"
            yield self._make_midpoint_item("weak", track, reason)

    def iter_static_items(self) -> Iterator[QueueItem]:
        """Yield stationary tracks. A rock or a bait bag adds 1 to the count of every frame."""
        stats, reduce = self._stats, self._stats.reduce_per_track
        extents = [reduce(np.maximum, values) - reduce(np.minimum, values) for values in (self._x, self._y)]
        durations_s = self._times_s[stats.ends] - self._times_s[stats.starts]
        is_static = np.hypot(*extents) < _STATIC_MAX_DISPLACEMENT * reduce(np.add, self._sizes) / stats.lengths
        tracks = np.flatnonzero(is_static & (durations_s >= _STATIC_MIN_DURATION_S))
        for track in self._pop_candidates(tracks[np.argsort(-durations_s[tracks], kind="stable")]):
            yield self._make_midpoint_item("still", track, f"Does not move for {durations_s[track]:,.0f} s")

    def _pop_candidates(self, tracks: IntArray) -> list[int]:
        tracks = tracks[self._is_candidate[tracks]]
        self._is_candidate[tracks] = False
        return tracks.tolist()

    def _get_box_slice(self, track: int) -> slice:
        return slice(*np.searchsorted(self._track_indices, [track, track + 1]))

    def _make_midpoint_item(self, kind: str, track: int, reason: str) -> QueueItem:
        steps = self._stats.steps[self._get_box_slice(track)]
        return QueueItem(kind, int(self._ids[track]), int(steps[len(steps) // 2]), reason)
