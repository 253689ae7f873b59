"""Tracklets, the links that form them, and the seed links: the online tracker's unambiguous links."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from fishray.jit import Floats, Indices, Mask, Records, entry_point
from fishray.tracking.assignment import NONE
from fishray.tracking.columns import SequenceDetections, Tracks
from fishray.tracking.linking.boxes import LinkerInput, compute_squared_distance, to_bounds

# Below one half, each of the two boxes is the other's nearest, by the triangle inequality.
MAX_MOVE_PER_SPACING = 0.3
MAX_SEED_STEP = 2.5  # in median steps


@dataclass(frozen=True)
class Tracklets:
    """Linked boxes in compressed-row layout: tracklet `i` is `members[bounds[i]:bounds[i + 1]]`."""

    members: Indices
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def lengths(self) -> Indices:
        return self.bounds[1:] - self.bounds[:-1]

    @cached_property
    def first_boxes(self) -> Indices:
        return self.members[self.bounds[:-1]]

    @cached_property
    def last_boxes(self) -> Indices:
        return self.members[self.bounds[1:] - 1]

    @cached_property
    def member_ids(self) -> Indices:
        """Each member's tracklet index."""
        return self.repeat_per_box(np.arange(len(self)))

    def repeat_per_box(self, values: np.ndarray) -> np.ndarray:
        """Expand one value per tracklet to one value per member."""
        return np.repeat(values, self.lengths)

    def compute_means(self, box_values: Floats) -> Floats:
        """Return each tracklet's mean of `box_values`, which has one value per input box."""
        return np.add.reduceat(box_values[self.members], self.bounds[:-1]) / self.lengths

    def select_subset(self, mask: Mask) -> Self:
        return type(self)(self.members[self.repeat_per_box(mask)], to_bounds(self.lengths[mask]))


@dataclass
class Links:
    """Each box's successor. Only active boxes form tracklets and receive new links."""

    successors: Indices
    is_active: Mask
    _removed_links: list[tuple[Indices, Indices]] = field(default_factory=list)

    def build_tracklets(self) -> Tracklets:
        """Return the tracklets in order of their first boxes."""
        return _build_tracklets(self.successors, self.is_active)

    def add_links(self, ends: Indices, starts: Indices) -> "Links":
        successors = self.successors.copy()
        successors[ends] = starts
        return Links(successors, self.is_active, self._removed_links)

    def deactivate_boxes(self, boxes: Indices) -> "Links":
        """Deactivate `boxes`. They keep their links to each other, and `restore_tracklets` can reattach them."""
        is_active = self.is_active.copy()
        is_active[boxes] = False
        ends = np.flatnonzero((self.successors != NONE) & (is_active != is_active[self.successors]))
        successors = self.add_links(ends, np.full_like(ends, NONE)).successors
        return Links(successors, is_active, [*self._removed_links, (ends, self.successors[ends])])

    def restore_tracklets(self) -> Tracklets:
        """Return the tracklets, with deactivated boxes reattached to each endpoint that is still unlinked."""
        successors = self.successors.copy()
        for ends, starts in reversed(self._removed_links):
            is_free = (successors[ends] == NONE) & ~_has_predecessor(successors)[starts]
            successors[ends[is_free]] = starts[is_free]
        tracklets = _build_tracklets(successors, self.is_active | (successors != NONE))
        return tracklets.select_subset(np.logical_or.reduceat(self.is_active[tracklets.members], tracklets.bounds[:-1]))


def build_seed_links(
    inputs: LinkerInput, detections: SequenceDetections, online: Tracks, neighbours: Records, is_distinct: Mask
) -> Links:
    box_of_row = np.full(len(detections.steps) + 1, NONE)  # an interpolated row (-1) indexes the extra element
    box_of_row[inputs.detection_rows] = np.where(is_distinct, np.arange(len(inputs)), NONE)
    is_regular = np.diff(inputs.timeline.times_s, prepend=-np.inf) < MAX_SEED_STEP * inputs.median_step_s
    latest, successors = np.full(online.track_ids.max(initial=0) + 1, NONE), np.full(len(inputs), NONE)
    online_boxes, track_ids = box_of_row[online.detection_rows], online.track_ids.copy()
    _select_seed_links(online_boxes, track_ids, inputs.steps, inputs.boxes, neighbours, is_regular, latest, successors)
    return Links(successors, is_distinct)


def _has_predecessor(successors: Indices) -> Mask:
    flags = np.zeros(len(successors) + 1, np.bool_)  # NONE (-1) indexes the extra last element
    flags[successors] = True
    return flags[:-1]


def _build_tracklets(successors: Indices, can_start: Mask) -> Tracklets:
    first_boxes = np.flatnonzero(can_start & ~_has_predecessor(successors))
    members, bounds = np.empty_like(successors), np.zeros(len(first_boxes) + 1, np.int64)
    _traverse_links(successors, first_boxes, members, bounds)
    return Tracklets(members[: bounds[-1]], bounds)


@entry_point
def _traverse_links(successors: Indices, first_boxes: Indices, members: Indices, bounds: Indices) -> None:
    count = 0
    for tracklet in range(len(first_boxes)):
        box = first_boxes[tracklet]
        while box != NONE:
            members[count] = box
            box, count = successors[box], count + 1
        bounds[tracklet + 1] = count


@entry_point
def _select_seed_links(
    online_boxes: Indices,
    track_ids: Indices,
    steps: Indices,
    boxes: Floats,
    neighbours: Records,
    is_regular_step: Mask,
    latest_of_track: Indices,
    successors: Indices,
) -> None:
    for row in range(len(online_boxes)):
        previous, box = latest_of_track[track_ids[row]], online_boxes[row]
        latest_of_track[track_ids[row]] = box
        if min(previous, box) != NONE and steps[box] == steps[previous] + 1 and is_regular_step[steps[box]]:
            squared_spacing = min(neighbours[previous].squared_spacing, neighbours[box].squared_spacing)
            if compute_squared_distance(boxes, previous, box) < MAX_MOVE_PER_SPACING**2 * squared_spacing:
                successors[previous] = box
