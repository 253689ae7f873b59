"""The alternative to a link: a track death and a track birth. Their rates are estimated from the sequence."""

from typing import NamedTuple

import numpy as np

from fishray.jit import Floats, Indices, Mask, Records, entry_point
from fishray.tracking.linking.boxes import HEIGHT, WIDTH, LinkerInput, X, Y
from fishray.tracking.linking.tracklets import Tracklets

BORDER_MARGIN = 0.6  # in box sides: a centre that is nearer to the frame's border is not in the interior
RECORDING_MARGIN_S = 0.2

PRIOR_LIFETIME_S = 20.0  # how long an animal stays visible in the frame interior; weighted as one observation
MAX_INTERIOR_RATE = 0.5  # per second
PRIOR_BOXES_PER_MISS = 30.0
MIN_MISS_PROBABILITY = 0.01  # an ambiguous box splits a tracklet as a missed detection does
PRIOR_OTHER_ANIMALS = 0.25  # expected in the frame, even if every animal was detected alone
NEIGHBOUR_WEIGHT = 2.0  # a neighbour is close in size as well as in position
MIN_SIZE_DEVIATION = 0.2  # of log width and log height
MAX_SAMPLED_BOXES = 2000


class Population(NamedTuple):
    """The spatial and size density of track births, which follows that of the other animals."""

    animals_per_pixel: float  # averaged over animals, so higher for a school than the mean over the frame
    size_spread: float  # the area that boxes cover in (log width, log height) space


class BirthDeathRates(NamedTuple):
    interior_rate: float  # births or deaths per animal and second, in the frame interior
    miss_probability: float  # that an animal detected in one step is missed in the next


def estimate_population(inputs: LinkerInput, neighbours: Records, animal_boxes: Indices) -> Population:
    per_step = np.bincount(inputs.steps[animal_boxes])
    other_count = per_step @ per_step / len(animal_boxes) - 1 + PRIOR_OTHER_ANIMALS
    sample = animal_boxes[:: len(animal_boxes) // MAX_SAMPLED_BOXES + 1]
    local_density = np.mean(neighbours["neighbour_count"][sample] / (np.pi * inputs.diagonals[sample] ** 2))
    size_covariance = np.cov(np.log(inputs.boxes[sample, WIDTH:]).T, ddof=0) + np.eye(2) * MIN_SIZE_DEVIATION**2
    mean_density = other_count / np.prod(inputs.viewport[1] - inputs.viewport[0])
    size_spread = 2 * np.pi * np.e * np.sqrt(np.linalg.det(size_covariance))
    return Population(float(mean_density + NEIGHBOUR_WEIGHT * local_density), float(size_spread))


def estimate_rates(inputs: LinkerInput, tracklets: Tracklets, probabilities: Floats) -> BirthDeathRates:
    event_count = count_interior_endpoints(inputs, tracklets) @ probabilities / 2
    observed_s = (inputs.get_times_s(tracklets.last_boxes) - inputs.get_times_s(tracklets.first_boxes)) @ probabilities
    gaps = np.zeros(len(tracklets))
    _count_gaps(tracklets.members, tracklets.bounds, inputs.steps, gaps)
    miss_count = gaps @ probabilities + event_count
    box_count = tracklets.lengths @ probabilities
    miss_probability = (miss_count + 1) / (box_count + PRIOR_BOXES_PER_MISS) + MIN_MISS_PROBABILITY
    rate = (event_count + 1) / (observed_s + PRIOR_LIFETIME_S)
    return BirthDeathRates(min(float(rate), MAX_INTERIOR_RATE), min(float(miss_probability), 0.5))


def count_interior_endpoints(inputs: LinkerInput, tracklets: Tracklets) -> Floats:
    is_start_interior = is_in_interior(inputs, tracklets.first_boxes)
    return is_start_interior.astype(np.float64) + is_in_interior(inputs, tracklets.last_boxes)


def is_in_interior(inputs: LinkerInput, boxes: Indices) -> Mask:
    """Return which `boxes` are away from the frame's border and from the recording's start and end."""
    times_s, centred = inputs.get_times_s(boxes), inputs.boxes.take(boxes, axis=0)
    first_s, last_s = inputs.timeline.times_s[[0, -1]]
    inside = (times_s > first_s + RECORDING_MARGIN_S) & (times_s < last_s - RECORDING_MARGIN_S)
    for axis, side in ((X, WIDTH), (Y, HEIGHT)):
        low, high = inputs.viewport[:, axis]
        inside &= np.minimum(centred[:, axis] - low, high - centred[:, axis]) > BORDER_MARGIN * centred[:, side]
    return inside


@entry_point
def _count_gaps(members: Indices, bounds: Indices, steps: Indices, gaps: Floats) -> None:
    for tracklet in range(len(gaps)):
        for index in range(bounds[tracklet] + 1, bounds[tracklet + 1]):
            gaps[tracklet] += steps[members[index]] > steps[members[index - 1]] + 1
