"""The overlap of boxes in NumPy. The last axis is x1, y1, x2, y2, and the other axes broadcast."""

import numpy as np
from numpy.typing import ArrayLike


def compute_ious(left: ArrayLike, right: ArrayLike) -> np.ndarray:
    left, right = np.asarray(left), np.asarray(right)
    shared = _compute_areas(np.maximum(left[..., :2], right[..., :2]), np.minimum(left[..., 2:], right[..., 2:]))
    total = _compute_areas(left[..., :2], left[..., 2:]) + _compute_areas(right[..., :2], right[..., 2:])
    return shared / (total - shared).clip(1e-12)


def _compute_areas(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    sides = (bottom_right - top_left).clip(0)
    return sides[..., 0] * sides[..., 1]
