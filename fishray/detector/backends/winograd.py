"""Winograd's F(4, 3) along the rows of a convolution (Lavin and Gray 2016), in OpenVINO's operations.

Six products give four output rows of a filter with three rows, in place of twelve. With a stride of s, each s rows
count as one. OpenVINO has no Winograd kernel for x86.
"""

import math

import numpy as np
from numpy.typing import NDArray
from openvino import Node
from openvino import opset13 as ops

_TILE_ROWS, _FILTER_ROWS = 4, 3
_POINTS = np.array([0, 1, -1, 2, -0.5])  # of the interpolation, with ∞ as the sixth; these keep rounding errors small
# The transforms are dense matrix products, so they pay only for many channels and few rows.
_MIN_CHANNEL_PRODUCT, _MAX_OUTPUT_ROWS = 64 * 128, 128


def is_applicable(convolution: Node) -> bool:
    attributes, (source, weights) = convolution.get_attributes(), convolution.input_values()
    stride, output_rows = attributes["strides"][0], convolution.output(0).shape[2]
    geometry = source.shape[0], source.shape[2], weights.shape[2], attributes["pads_begin"][0], attributes["dilations"]
    return (
        geometry == (1, stride * output_rows, stride * _FILTER_ROWS, stride, [1, 1])
        and weights.shape[0] * weights.shape[1] * stride**2 >= _MIN_CHANNEL_PRODUCT
        and output_rows <= _MAX_OUTPUT_ROWS
    )


def build_convolution(convolution: Node, weights: NDArray) -> Node:
    """Return the output of `convolution`, with the channels last."""
    attributes, source = convolution.get_attributes(), convolution.input_value(0)
    (_, channels, _, width), (_, output_channels, output_rows, output_width) = source.shape, convolution.output(0).shape
    input_matrix, filter_matrix, output_matrix = _build_matrices(output_rows)
    row_groups = weights.reshape(output_channels, channels, _FILTER_ROWS, -1, weights.shape[3])
    filters = np.einsum("pt,oitsw->poisw", filter_matrix, row_groups).astype(np.float32, order="C")
    rows = ops.reshape(ops.transpose(source, [0, 2, 3, 1]), [output_rows, -1], False)
    parts = ops.split(ops.matmul(input_matrix, rows, False, False), 0, len(filters)).outputs()
    pads, products = [[0, attributes[name][1]] for name in ("pads_begin", "pads_end")], []
    for part, part_filter in zip(parts, filters, strict=True):
        image = ops.transpose(ops.reshape(part, [1, -1, width, channels], False), [0, 3, 1, 2])
        product = ops.convolution(image, part_filter, attributes["strides"], *pads, [1, 1])
        products.append(ops.reshape(ops.transpose(product, [0, 2, 3, 1]), [-1, output_width * output_channels], False))
    result = ops.matmul(output_matrix, ops.concat(products, 0), False, False)
    return ops.reshape(result, [1, output_rows, output_width, output_channels], False)


def _build_matrices(row_count: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return the transforms of all input rows, of the filter, and to all output rows."""
    point_count, tile_count = len(_POINTS) + 1, math.ceil(row_count / _TILE_ROWS)
    inputs = np.zeros((point_count, tile_count, tile_count * _TILE_ROWS + _FILTER_ROWS - 1), np.float32)
    outputs = np.zeros((tile_count * _TILE_ROWS, point_count, tile_count), np.float32)
    for tile, first in enumerate(range(0, row_count, _TILE_ROWS)):
        inputs[:, tile, first : first + point_count] = np.linalg.inv(_build_vandermonde(point_count)).T
        outputs[first : first + _TILE_ROWS, :, tile] = _build_vandermonde(_TILE_ROWS).T
    inputs = np.ascontiguousarray(inputs[..., 1 : row_count + 1])  # The other rows are the zero padding.
    return inputs.reshape(-1, row_count), _build_vandermonde(_FILTER_ROWS), outputs[:row_count].reshape(row_count, -1)


def _build_vandermonde(coefficient_count: int) -> NDArray:
    return np.vstack([np.vander(_POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])
