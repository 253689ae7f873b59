"""Per-sequence sums for CLEAR MOT, HOTA, IDF1 (Ristani et al. 2016) and count errors."""

from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Mask, Record, Records, entry_point, kernel, make_record_dtype
from fishray.metrics.trajectories import IOU_TOLERANCE, MATCH_IOU, BoxPairs, Trajectories, select_matchable_edges
from fishray.tracking.assignment import COLUMN, is_selected, select_edges, solve_assignment, solve_edges

# Keeping the previous step's match outweighs any gain in IoU.
CONTINUITY_BONUS = 1000.0
NEVER_MATCHED = -2

# `time_index` counts only the steps with both true and tracked boxes: no other step interrupts a match.
PAIRING = make_record_dtype(time_index=np.int64, track=np.int64, truth=np.int64)
LAST_MATCH = make_record_dtype(time_index=np.int64, track=np.int64)
EVENTS = make_record_dtype(matches=np.int64, switches=np.int64, fragmentations=np.int64)

IOU_THRESHOLDS = 0.05 + 0.05 * np.arange(19)


class ClearTotals(NamedTuple):
    true_box_count: int
    error_count: int  # false negatives and false positives
    switches: int
    fragmentations: int

    def compute_metrics(self) -> dict[str, float]:
        accuracy = 1 - (self.error_count + self.switches) / self.true_box_count if self.true_box_count else 0.0
        return {"MOTA": 100 * accuracy, "IDSW": self.switches, "Frag": self.fragmentations}


class CountTotals(NamedTuple):
    sequence_count: int
    identities: int
    true_identities: int
    identity_error: int  # absolute, so that errors of different sequences do not cancel
    max_n_difference: int
    max_n_error: int

    def compute_metrics(self) -> dict[str, float]:
        return {
            "identities": self.identities,
            "true_identities": self.true_identities,
            "track_count_mae": self.identity_error / self.sequence_count,
            "track_count_bias": (self.identities - self.true_identities) / self.sequence_count,
            "max_n_mae": self.max_n_error / self.sequence_count,
            "max_n_bias": self.max_n_difference / self.sequence_count,
        }


class HotaTotals(NamedTuple):
    """Sums over a sequence, one for each IoU threshold."""

    matches: Floats
    error_counts: Floats  # false negatives and false positives
    association: Floats  # each match adds the association accuracy of its identity pair
    iou: Floats

    def compute_metrics(self) -> dict[str, float]:
        detection = self.matches / np.maximum(self.matches + self.error_counts, 1)
        association = self.association / np.maximum(self.matches, 1)
        localisation = np.where(self.matches > 0, self.iou / np.maximum(self.matches, 1), 1)
        curves = {
            "HOTA": np.sqrt(detection * association),
            "DetA": detection,
            "AssA": association,
            "LocA": localisation,
        }
        return {name: 100 * float(curve.mean()) for name, curve in curves.items()}


class IdentityTotals(NamedTuple):
    matches: int
    box_count: int  # true and tracked

    def compute_metrics(self) -> dict[str, float]:
        return {"IDF1": 200 * self.matches / max(self.box_count, 1)}


def accumulate_clear(tracks: Trajectories, truth: Trajectories, pairs: BoxPairs) -> ClearTotals:
    edges = select_matchable_edges(pairs.edges)
    pairings = np.empty(len(edges), PAIRING)
    pairings["time_index"] = _compute_time_indices(tracks.steps, truth.steps)[tracks.steps[edges["row"]]]
    pairings["track"], pairings["truth"] = tracks.identities[edges["row"]], truth.identities[edges["column"]]
    last_matches, events = np.full(truth.identity_count, NEVER_MATCHED, LAST_MATCH), np.zeros(1, EVENTS)[0]
    _count_clear_events(edges, pairings, np.empty(len(truth), COLUMN), last_matches, events)
    matches, switches, fragmentations = events.item()
    return ClearTotals(len(truth), len(truth) + len(tracks) - 2 * matches, switches, fragmentations)


def accumulate_counts(tracks: Trajectories, truth: Trajectories) -> CountTotals:
    return CountTotals(
        sequence_count=1,
        identities=tracks.identity_count,
        true_identities=truth.identity_count,
        identity_error=abs(tracks.identity_count - truth.identity_count),
        max_n_difference=tracks.max_n - truth.max_n,
        max_n_error=abs(tracks.max_n - truth.max_n),
    )


def accumulate_hota(tracks: Trajectories, truth: Trajectories, pairs: BoxPairs) -> HotaTotals:
    pair_lengths = tracks.lengths[pairs.pair_track] + truth.lengths[pairs.pair_truth]
    matched = np.flatnonzero(_match_boxes(pairs, pair_lengths))
    iou = pairs.edges["weight"][matched]
    levels = np.searchsorted(IOU_THRESHOLDS - IOU_TOLERANCE, iou, side="right")
    match_counts = _sum_by_threshold(levels, pairs.id_pairs[matched], len(pair_lengths))
    matches = match_counts.sum(axis=1)
    return HotaTotals(
        matches=matches,
        error_counts=len(tracks) + len(truth) - 2 * matches,
        association=(match_counts * match_counts / (pair_lengths - match_counts)).sum(axis=1),
        iou=_sum_by_threshold(levels, 0, 1, iou)[:, 0],
    )


def accumulate_identity(tracks: Trajectories, truth: Trajectories, pairs: BoxPairs) -> IdentityTotals:
    match_counts = np.bincount(pairs.id_pairs, pairs.edges["weight"] >= MATCH_IOU)
    overlapping = np.flatnonzero(match_counts)
    selected = solve_assignment(pairs.pair_truth[overlapping], pairs.pair_track[overlapping], match_counts[overlapping])
    return IdentityTotals(int(match_counts[overlapping[selected]].sum()), len(tracks) + len(truth))


def _compute_time_indices(track_steps: Indices, true_steps: Indices) -> Indices:
    track_counts, true_counts = np.bincount(track_steps), np.bincount(true_steps)
    return np.cumsum(track_counts[: len(true_counts)] * true_counts[: len(track_counts)] > 0)


def _match_boxes(pairs: BoxPairs, pair_lengths: Indices) -> Mask:
    """Match boxes within each step, weighting IoU by the global alignment score of their identity pair."""
    rows, columns, iou = (np.ascontiguousarray(pairs.edges[name]) for name in ("row", "column", "weight"))
    iou_sums = np.bincount(rows, iou)[rows] + np.bincount(columns, iou)[columns] - iou
    soft_match_counts = np.bincount(pairs.id_pairs, iou / iou_sums)
    edges = pairs.edges.view(np.uint8).copy().view(pairs.edges.dtype)  # NumPy copies records field by field
    edges["weight"] = iou * (soft_match_counts / (pair_lengths - soft_match_counts))[pairs.id_pairs]
    return select_edges(edges)


def _sum_by_threshold(levels: Indices, groups: Indices | int, group_count: int, values: Floats | None = None) -> Floats:
    """Return (thresholds, groups) sums of `values`, or counts. `levels` is how many thresholds each match passes."""
    level_count = len(IOU_THRESHOLDS) + 1
    sums = np.bincount(levels * group_count + groups, values, minlength=level_count * group_count)
    descending = sums.reshape(level_count, group_count)[:0:-1]
    return descending.cumsum(axis=0, dtype=np.float64)[::-1]


@kernel
def _add_continuity_bonus(edges: Records, pairings: Records, last_matches: Records) -> None:
    for index in range(len(edges)):
        pairing = pairings[index]
        last = last_matches[pairing.truth]
        if last.time_index == pairing.time_index - 1 and last.track == pairing.track:
            edges[index].weight += CONTINUITY_BONUS


@kernel
def _record_match(pairing: Record, last: Record, events: Record) -> None:
    events.matches += 1
    if last.time_index != NEVER_MATCHED:
        events.switches += last.track != pairing.track
        events.fragmentations += last.time_index != pairing.time_index - 1
    last.time_index, last.track = pairing.time_index, pairing.track


@entry_point
def _count_clear_events(
    edges: Records, pairings: Records, columns: Records, last_matches: Records, events: Record
) -> None:
    first = 0
    for stop in range(1, len(edges) + 1):
        if stop == len(edges) or pairings[stop].time_index != pairings[first].time_index:
            _add_continuity_bonus(edges[first:stop], pairings[first:stop], last_matches)
            solve_edges(edges[first:stop], columns)
            for index in range(first, stop):
                if is_selected(edges[first:stop], columns, index - first):
                    _record_match(pairings[index], last_matches[pairings[index].truth], events)
            first = stop
