"""Abundance (MaxN, MeanCount), time bins, line crossings, encounters and per-track summaries."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fishray.counting.observations import NO_TRACK, ObservationArrays, Shape, round_to_microseconds


@dataclass(frozen=True)
class Abundance:
    """Abundance measures. All are None if no frame was analysed, which differs from a count of 0."""

    max_n: int | None = None
    max_n_time_s: float | None = None
    mean_count: float | None = None
    first_seen_s: float | None = None
    track_count: int | None = None


@dataclass(frozen=True)
class TimeBins:
    """Fixed-length time bins. A frame belongs to the bin in which it starts."""

    edges_s: NDArray[np.float64]
    bin_indices: NDArray[np.int64]
    effort_s: NDArray

    @classmethod
    def from_observations(cls, observations: ObservationArrays, length_s: float, bin_s: float) -> "TimeBins":
        times_s, end_s = observations.times_s, round_to_microseconds(length_s)
        starts_s = round_to_microseconds(np.arange(0, max(length_s, times_s.max(initial=0)) + bin_s, bin_s))
        starts_s = starts_s[(starts_s < end_s) | (starts_s <= times_s.max(initial=-1))]
        bin_indices = np.searchsorted(starts_s, times_s, "right") - 1
        effort_s = np.bincount(bin_indices, observations.weights_s, len(starts_s))
        return cls(np.append(starts_s, end_s), bin_indices, effort_s)

    def compute_measures(self, observations: ObservationArrays) -> dict[str, NDArray[np.float64]]:
        """Return each measure's value per bin; NaN where it is unknown."""
        (steps, counts), bin_count = count_per_frame(observations), len(self.effort_s)
        max_n = np.zeros(bin_count)
        np.maximum.at(max_n, self.bin_indices[steps], counts)
        animal_s = np.bincount(self.bin_indices[steps], counts * observations.weights_s[steps], bin_count)
        nan_if_unknown = np.where(self.effort_s > 0, 0, np.nan)
        return {
            "max_n": max_n + nan_if_unknown,
            "mean_count": _compute_mean_count(animal_s, self.effort_s + nan_if_unknown),
            "track_count": self._count_tracks(observations) + nan_if_unknown,
        }

    def _count_tracks(self, observations: ObservationArrays) -> NDArray[np.float64]:
        bin_count, bins = len(self.effort_s), self.bin_indices[observations.steps]
        track_bins = np.unique(observations.track_ids * bin_count + bins) % max(bin_count, 1)
        track_counts = np.bincount(track_bins, minlength=bin_count).astype(np.float64)
        track_counts[bins[observations.track_ids == NO_TRACK]] = np.nan
        return track_counts


class Crossings(NamedTuple):
    rows: NDArray[np.int64]  # per track that crossed: the observation row that ends its last crossing
    is_forward: NDArray[np.bool_]


def count_per_frame(observations: ObservationArrays) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the steps that contain animals, and the animal count of each."""
    steps, first_rows = np.unique(observations.steps, return_index=True)
    return steps, np.add.reduceat(observations.counts, first_rows)


def measure_abundance(observations: ObservationArrays) -> Abundance:
    if not len(observations.times_s):
        return Abundance()
    if not len(observations.steps):
        return Abundance(max_n=0, mean_count=0.0, track_count=0)
    steps, counts = count_per_frame(observations)
    animal_s = np.sum(counts * observations.weights_s[steps])
    return Abundance(
        max_n=int(counts.max()),
        max_n_time_s=float(observations.times_s[steps[counts.argmax()]]),
        mean_count=float(_compute_mean_count(animal_s, observations.weights_s.sum())),
        first_seen_s=float(observations.times_s[steps[0]]),
        track_count=None if NO_TRACK in observations.track_ids else len(np.unique(observations.track_ids)),
    )


def get_direction_names(line: Shape) -> tuple[str, str]:
    """Return the names of the backward and the forward direction across `line`."""
    return ("left", "right") if _is_vertical(line) else ("up", "down")


def find_crossings(observations: ObservationArrays, line: Shape) -> Crossings:
    """Find net crossings between the endpoints of `line`. A centre on the line is on its forward side."""
    order = np.argsort(observations.track_ids, kind="stable")
    order = order[observations.track_ids[order] != NO_TRACK]
    tracks = observations.track_ids[order]
    directions = _classify_moves(observations.centres[order], line) * (np.diff(tracks) == 0)
    net_directions = np.bincount(tracks[1:], directions)
    net_crossings = np.flatnonzero(directions * net_directions[tracks[1:]] > 0)
    last = net_crossings[np.diff(tracks[net_crossings], append=-1) != 0]
    last = last[np.argsort(order[last + 1])]
    return Crossings(order[last + 1], directions[last] > 0)


def filter_tracks(observations: ObservationArrays, min_duration_s: float, min_score: float) -> ObservationArrays:
    """Keep tracks by mean score and by duration, from the start of the first frame to the end of the last."""
    _, first, tracks = np.unique(observations.track_ids, return_index=True, return_inverse=True)
    last_steps = np.zeros(len(first), np.int64)
    np.maximum.at(last_steps, tracks, observations.steps)
    ends_s = observations.times_s[last_steps] + observations.weights_s[last_steps]
    durations_s = ends_s - observations.times_s[observations.steps[first]]
    mean_scores = np.bincount(tracks, observations.scores) / np.bincount(tracks)
    # The tolerance covers rounded times and float32 scores.
    is_kept = (durations_s + 1e-6 >= min_duration_s) & (mean_scores + 1e-6 >= min_score)
    return observations.select_rows(is_kept[tracks])


def find_encounters(observations: ObservationArrays, max_gap_s: float) -> list[tuple[float, float]]:
    """Return the start and end time of each run of observations with no gap longer than `max_gap_s`."""
    steps = np.unique(observations.steps)
    starts_s = observations.times_s[steps]
    next_frames_s = np.append(observations.times_s[1:], np.inf)[steps]
    ends_s = np.minimum(round_to_microseconds(starts_s + observations.weights_s[steps]), next_frames_s)
    breaks = np.flatnonzero(starts_s[1:] - ends_s[:-1] > max_gap_s + 2e-6)
    return list(zip([*starts_s[:1], *starts_s[breaks + 1]], [*ends_s[breaks], *ends_s[-1:]], strict=True))


def summarise_tracks(
    track_ids: NDArray, times_s: NDArray, boxes: NDArray, scores: NDArray
) -> tuple[NDArray[np.int64], dict[str, NDArray]]:
    """Return each track's first row and its measures (NaN where undefined). Rows must be sorted by time."""
    _, first, tracks, box_counts = np.unique(track_ids, return_index=True, return_inverse=True, return_counts=True)
    last = len(track_ids) - 1 - np.unique(track_ids[::-1], return_index=True)[1]
    dx, dy = (boxes[last] - boxes[first]).astype(float).reshape(-1, 2, 2).mean(1).T
    distance, duration_s = np.hypot(dx, dy), times_s[last] - times_s[first]
    return first, {
        "start_s": times_s[first],
        "end_s": times_s[last],
        "boxes": box_counts,
        "mean_score": np.bincount(tracks, scores) / box_counts,
        "speed": distance / np.where(duration_s > 0, duration_s, np.nan),
        "heading": np.where(distance > 0, np.degrees(np.arctan2(dx, -dy)) % 360, np.nan),
    }


def _compute_mean_count(animal_s: ArrayLike, effort_s: ArrayLike) -> NDArray:
    """Round to 9 decimals, so that a constant count of 3 cannot average slightly more than 3."""
    return np.round(np.divide(animal_s, effort_s), 9)


def _is_vertical(line: Shape) -> bool:
    return abs(line.y2 - line.y1) >= abs(line.x2 - line.x1)


def _classify_moves(centres: NDArray[np.float64], line: Shape) -> NDArray[np.int64]:
    """Return, per pair of consecutive centres, 1 for a forward crossing, -1 for a backward crossing, else 0."""
    start, tangent = np.array(line[:2]), np.subtract(line[2:4], line[:2])
    normal = np.array([tangent[1], -tangent[0]])
    normal *= np.sign(normal[0 if _is_vertical(line) else 1])
    distances = ((centres - start) * normal).sum(1)
    positions = ((centres - start) * tangent).sum(1) / (tangent @ tangent)
    changes = np.diff((distances >= 0).astype(np.int64))
    fractions = distances[:-1] / np.where(changes != 0, -np.diff(distances), 1)
    intersections = positions[:-1] + fractions * np.diff(positions)
    return changes * ((intersections >= 0) & (intersections <= 1))
