"""Boxes with identities, the overlaps between two such sets, and MOTChallenge's distractor rule."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Floats, Indices, Mask, Record, Records, entry_point, kernel, to_read_only
from fishray.tracking.assignment import EDGE, select_edges
from fishray.tracking.columns import coerce_column, validate_rows, validate_step_order
from fishray.tracking.overlaps import BOX, SWEPT_BOX, add_overlaps, prepare_sweep, read_box

EMPTY = -1
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, for Fibonacci hashing

MATCH_IOU = 0.5
# TrackEval lets an IoU fall short of a threshold by this much, in every metric but IDF1.
IOU_TOLERANCE = float(np.finfo(np.float64).eps)
INITIAL_EDGES_PER_BOX = 8


@dataclass(frozen=True)
class Trajectories:
    """One sequence's boxes, ordered by step. Ids are any integers, each at most once in a step."""

    steps: Indices
    track_ids: Indices
    boxes: NDArray[np.floating]  # x1, y1, x2, y2

    def __post_init__(self) -> None:
        row_count = len(self.steps)
        coerce_column(self, "steps", np.int64, (row_count,))
        coerce_column(self, "track_ids", np.int64, (row_count,))
        coerce_column(self, "boxes", np.float64, (row_count, 4))
        validate_step_order(self.steps)
        validate_rows(np.isfinite(self.boxes), "boxes must be finite")
        self._validate_unique_ids()

    def _validate_unique_ids(self) -> None:
        keys = np.sort(self.steps * self.identity_count + self.identities)
        repeated = keys[1:][keys[1:] == keys[:-1]]
        if len(repeated):
            step, identity = divmod(int(repeated[0]), self.identity_count)
            raise ValueError(f"id {self._factorized_ids[1][identity]} occurs twice in step {step}")

    def __len__(self) -> int:
        return len(self.steps)

    def select_rows(self, rows: Mask) -> Self:
        return type(self)(self.steps[rows], self.track_ids[rows], self.boxes[rows])

    @cached_property
    def _factorized_ids(self) -> tuple[Indices, Indices]:
        return factorize_keys(self.track_ids)

    @property
    def identities(self) -> Indices:
        """Each row's id, renumbered consecutively from 0."""
        return self._factorized_ids[0]

    @property
    def identity_count(self) -> int:
        return len(self._factorized_ids[1])

    @cached_property
    def lengths(self) -> Indices:
        """The number of boxes of each identity."""
        return np.bincount(self.identities)

    @cached_property
    def max_n(self) -> int:
        """The maximum number of boxes in one step."""
        return int(np.bincount(self.steps).max(initial=0))


@dataclass(frozen=True)
class BoxPairs:
    """Overlapping boxes, and the (tracked identity, true identity) pairs to which they belong."""

    edges: Records  # EDGE, ordered by row: row in the tracks, column in the truth, IoU as weight
    id_pairs: Indices  # each edge's index into `pair_track` and `pair_truth`
    pair_track: Indices  # each pair's tracked identity
    pair_truth: Indices

    @classmethod
    def from_trajectories(cls, tracks: Trajectories, truth: Trajectories) -> Self:
        edges = find_overlapping_boxes(tracks, truth)
        base = max(truth.identity_count, 1)
        id_pairs, keys = factorize_keys(tracks.identities[edges["row"]] * base + truth.identities[edges["column"]])
        return cls(edges, id_pairs, *np.divmod(keys, base))


class Distractors(NamedTuple):
    """All labels take part in matching. A tracked box that matches a distractor is excluded from scoring."""

    labels: Trajectories
    is_distractor: Mask


def factorize_keys(keys: Indices) -> tuple[Indices, Indices]:
    """Return each key's code, from 0 in order of first appearance, and the distinct keys in that order."""
    bits = len(keys).bit_length() + 1
    codes, distinct = np.empty_like(keys), np.empty_like(keys)
    count = _factorize_keys(to_read_only(keys), np.full(1 << bits, EMPTY, np.int32), bits, codes, distinct)
    return codes, distinct[:count]


def find_overlapping_boxes(tracks: Trajectories, truth: Trajectories) -> Records:
    """Return an EDGE from each tracked box to each true box of its step that it overlaps."""
    columns = tuple(map(to_read_only, (tracks.steps, tracks.boxes, truth.steps, truth.boxes)))
    sweep, box = np.empty(truth.max_n + 1, SWEPT_BOX), np.empty(1, BOX)[0]
    edges = np.empty(INITIAL_EDGES_PER_BOX * len(tracks), EDGE)
    while (count := _find_edges(*columns, sweep, box, edges)) > len(edges):  # type: ignore[call-arg]
        edges = np.empty(count, EDGE)
    return edges[:count]


def select_matchable_edges(edges: Records) -> Records:
    """Return the edges whose IoU reaches MATCH_IOU."""
    return np.compress(edges["weight"] >= MATCH_IOU - IOU_TOLERANCE, edges)


def drop_distractor_matches(tracks: Trajectories, distractors: Distractors) -> Trajectories:
    edges = select_matchable_edges(find_overlapping_boxes(tracks, distractors.labels))
    is_distractor_match = select_edges(edges) & distractors.is_distractor[edges["column"]]
    kept = np.ones(len(tracks), np.bool_)
    kept[edges["row"][is_distractor_match]] = False
    return tracks.select_rows(kept)


@entry_point
def _factorize_keys(keys: Indices, table: NDArray[np.int32], bits: int, codes: Indices, distinct: Indices) -> int:
    count = 0
    for row in range(len(keys)):
        slot = np.int64((np.uint64(keys[row]) * HASH_MULTIPLIER) >> np.uint64(64 - bits))
        while table[slot] != EMPTY and distinct[table[slot]] != keys[row]:
            slot = (slot + 1) % len(table)
        if table[slot] == EMPTY:
            table[slot], distinct[count] = count, keys[row]
            count += 1
        codes[row] = table[slot]
    return count


@kernel
def _load_step(steps: Indices, boxes: Floats, first: int, sweep: Records) -> int:
    """Load the boxes of the step that begins at row `first` into `sweep`; return their count."""
    count = 0
    while first + count < len(steps) and steps[first + count] == steps[first]:
        read_box(sweep[count].box, boxes, first + count)
        sweep[count].source_index = first + count
        count += 1
    prepare_sweep(sweep[:count], sweep[count])
    return count


@entry_point
def _find_edges(
    track_steps: Indices,
    track_boxes: Floats,
    true_steps: Indices,
    true_boxes: Floats,
    sweep: Records,
    box: Record,
    edges: Records,
) -> int:
    count = row = first = 0
    while first < len(true_steps):
        swept = sweep[: _load_step(true_steps, true_boxes, first, sweep)]
        while row < len(track_steps) and track_steps[row] <= true_steps[first]:
            if track_steps[row] == true_steps[first]:
                read_box(box, track_boxes, row)
                count = add_overlaps(box, row, swept, edges, count)
            row += 1
        first += len(swept)
    return count
