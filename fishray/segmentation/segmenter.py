"""Turns a click into a box. The animal's size is unknown, so masks are proposed at three scales and ranked."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fishray.errors import UsageError
from fishray.geometry import compute_ious
from fishray.segmentation.network import Corners, Proposal, Region, SamNetwork
from fishray.video.decode import Pixels

_REGION_FRACTIONS = (1 / 9, 1 / 3, 1)  # of the frame's longer side
# The weights of the ranking were chosen on 72 labelled animals from DeepFish's training habitats and an aquarium.
_BEST_EXTENT, _EXTENT_WEIGHT = 0.35, 0.25  # masks are most reliable where they span this fraction of their region
_AGREEMENT_WEIGHT, _SIZE_WEIGHT = 0.5, 0.05  # Preferring the larger mask selects the animal instead of a part of it.
_BACKGROUND_EXTENT, _BACKGROUND_PENALTY = 0.8, 2


class Segmenter:
    """Thread-safe. `model` is a directory with the files of a SAM 2 model; by default SAM 2.1 Tiny is fetched."""

    def __init__(self, model: str | None = None) -> None:
        self.network = SamNetwork(model)

    def segment_point(self, pixels: Pixels, point: ArrayLike) -> Corners | None:
        """Return the box of the object at `point` (x, y) of the RGB image `pixels`, or None if there is none."""
        point, (height, width) = np.asarray(point, float), pixels.shape[:2]
        if point.shape != (2,) or not ((point >= 0) & (point <= (width, height))).all():
            raise UsageError(f"the point {point.tolist()} is not inside the frame of {width} × {height} pixels")
        by_region = []
        for fraction in _REGION_FRACTIONS:
            region = Region.from_centre(point, fraction * max(width, height), pixels)
            proposals = self.network.propose_masks(self.network.create_session(region, point), 0, region, pixels)
            by_region.append([item for item in proposals if _contains_point(item.padded_box, point)])
        scored = [
            (_score_proposal(proposal, [others for others in by_region if others is not proposals]), proposal)
            for proposals in by_region
            for proposal in proposals
        ]
        return max(scored, key=lambda pair: pair[0])[1].padded_box if scored else None


def _contains_point(box: Corners, point: np.ndarray) -> bool:
    return bool(((box[:2] <= point) & (point <= box[2:])).all())


def _score_proposal(proposal: Proposal, other_regions: list[list[Proposal]]) -> float:
    size, agreement = proposal.box[2:] - proposal.box[:2], 0.0
    for others in other_regions:
        if boxes := [other.box for other in others if not other.is_truncated]:
            agreement += compute_ious(proposal.box, boxes).max()
    extents = size / proposal.region.size
    return (
        proposal.quality
        + _AGREEMENT_WEIGHT * agreement
        + _SIZE_WEIGHT * math.log(size.max())
        - _EXTENT_WEIGHT * abs(math.log(extents.max() / _BEST_EXTENT))
        - _BACKGROUND_PENALTY * (proposal.is_truncated or extents.min() > _BACKGROUND_EXTENT)
    )
