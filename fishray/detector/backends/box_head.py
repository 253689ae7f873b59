"""Sparse evaluation of the head's box branch at selected anchors. Dense evaluation costs a sixth of a small model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Weights of shape (rows × columns × input channels, output channels), and biases.
ConvolutionWeights = tuple[NDArray[np.float32], NDArray[np.float32]]

_NEIGHBOUR_OFFSETS = np.mgrid[-1:2, -1:2].reshape(2, 1, 9)


@dataclass(frozen=True)
class BoxBranch:
    """The two 3 × 3 convolutions with SiLU and the final 1 × 1 convolution of one pyramid level."""

    first: ConvolutionWeights
    second: ConvolutionWeights
    last: ConvolutionWeights

    def compute_edges(self, features: NDArray[np.float32], mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        """Return shape (mask.sum(), 4 × bins) for `features` (rows, columns, channels) and `mask` (rows, columns)."""
        indices, inside = _find_neighbours(np.flatnonzero(mask), mask.shape)
        hidden_indices, inverse = np.unique(indices, return_inverse=True)
        input_indices, input_inside = _find_neighbours(hidden_indices, mask.shape)
        hidden = _apply_convolution(features.reshape(mask.size, -1)[input_indices], input_inside, self.first)
        weights, biases = self.last
        return _apply_convolution(hidden[inverse], inside, self.second) @ weights + biases


def _find_neighbours(indices: NDArray, shape: tuple[int, ...]) -> tuple[NDArray, NDArray[np.bool_]]:
    """Return the flat indices of each index's 3 × 3 neighbourhood, clipped to `shape`, and an in-bounds mask."""
    rows, columns = np.array(np.unravel_index(indices, shape))[..., None] + _NEIGHBOUR_OFFSETS
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    return np.ravel_multi_index((rows, columns), shape, mode="clip"), inside


def _apply_convolution(patches: NDArray[np.float32], inside: NDArray[np.bool_], layer: ConvolutionWeights) -> NDArray:
    weights, biases = layer
    patches[~inside] = 0  # zero padding
    sums = patches.reshape(len(patches), -1) @ weights + biases
    return sums * (0.5 + 0.5 * np.tanh(0.5 * sums))  # SiLU, in a form that cannot overflow
