"""Follows one animal forwards with SAM 2's memory, in a region that moves with it."""

import threading
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from fishray.errors import UsageError
from fishray.segmentation.network import Corners, Region
from fishray.segmentation.segmenter import Segmenter
from fishray.video.decode import Pixels

_REGION_FACTOR, _MIN_REGION_PX = 3.5, 48  # the region's side, in lengths of the animal
_SMOOTHING = 0.5  # the weight of the newest frame in the velocity and the length
_MAX_LENGTH_RATIO = 2  # A mask that grows or shrinks faster has moved to something else.
_MAX_MISSED_FRAMES = 4


def follow_box[Key](
    segmenter: Segmenter,
    pixels: Pixels,
    box: ArrayLike,
    frames: Iterable[tuple[Key, Pixels]],
    cancel: threading.Event | None = None,
) -> Iterator[tuple[Key, Corners]]:
    """Yield (key, box) for each of the later `frames` in which the animal at `box` of `pixels` is seen.

    `frames` is consumed lazily. The iterator ends when the animal has been missing for several frames, or when
    `cancel` is set. Raise `UsageError` on the first iteration if `box` has no area inside the frame.
    """
    corners = np.asarray(box, float).reshape(2, 2).clip(0, pixels.shape[1::-1])
    if not (corners[1] > corners[0]).all():
        raise UsageError(f"the box {np.ravel(box).tolist()} has no area inside the frame")
    cancel, network = cancel or threading.Event(), segmenter.network
    centre, length, velocity, missed_count = corners.mean(0), np.ptp(corners, axis=0).max(), np.zeros(2), 0
    region = _choose_region(centre, length, pixels)
    session = network.create_session(region, corners)
    if cancel.is_set():
        return
    network.propose_masks(session, 0, region, pixels)
    for step, (key, frame) in enumerate(frames, 1):
        if cancel.is_set():
            return
        region = _choose_region(centre + velocity * (missed_count + 1), length, frame)
        proposal = next(iter(network.propose_masks(session, step, region, frame)), None)
        corners = proposal.padded_box.reshape(2, 2) if proposal else np.zeros((2, 2))
        new_length = np.ptp(corners, axis=0).max()
        if not 1 / _MAX_LENGTH_RATIO <= new_length / length <= _MAX_LENGTH_RATIO:
            if (missed_count := missed_count + 1) > _MAX_MISSED_FRAMES:
                return
            continue
        velocity += _SMOOTHING * ((corners.mean(0) - centre) / (missed_count + 1) - velocity)
        centre, length, missed_count = corners.mean(0), length + _SMOOTHING * (new_length - length), 0
        yield key, corners.ravel()


def _choose_region(centre: ArrayLike, length: float, pixels: Pixels) -> Region:
    return Region.from_centre(centre, max(_MIN_REGION_PX, _REGION_FACTOR * length), pixels)
