"""The fish paper's resampling of positives. `fishray dataset` uses it too, so it does not import torch."""

from collections.abc import Sized
from typing import Protocol

import numpy as np


class _HasBoxes(Protocol):
    @property
    def boxes(self) -> Sized: ...


def resample_positives[Image: _HasBoxes](images: list[Image], ratio: float, seed: int) -> list[Image]:
    """Append repeats of the images with boxes, as evenly as possible, until there are `ratio` per empty image."""
    positives = [image for image in images if len(image.boxes)]
    missing = max(0, round(ratio * (len(images) - len(positives))) - len(positives))
    repeats = np.resize(np.random.default_rng(seed).permutation(len(positives)), missing)
    return images + [positives[index] for index in repeats]
