"""Algebraic rewrites of an OpenVINO graph with static shapes. They change its outputs only by rounding.

OpenVINO runs convolutions on channels-last tensors, where every split or concatenation of channels is a copy.
"""

import itertools
from collections.abc import Callable

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import Node, Output
from openvino import opset13 as ops
from openvino.passes import ConstantFolding

from fishray.detector.backends import winograd

_ACTIVATIONS = {"Swish": ops.swish, "Relu": ops.relu}
_UPSAMPLING_ATTRIBUTES = ("mode", "shape_calculation_mode", "coordinate_transformation_mode", "nearest_mode")
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def rewrite_graph(graph: openvino.Model, is_float32: bool) -> None:
    """Winograd's algorithm amplifies rounding errors, so it is used only if `is_float32`."""
    ConstantFolding().run_on_model(graph)
    rewrites: list[Callable[[Node], None]] = [_remove_split, _defer_upsampling]
    for rewrite in [*rewrites, *([_apply_winograd] if is_float32 else []), _flatten_transposition]:
        for node in graph.get_ordered_ops():
            rewrite(node)
    graph.validate_nodes_and_infer_types()


def _remove_split(node: Node) -> None:
    """Compute each part of a split separately."""
    start = 0
    if node.get_type_name() == "Slice" and _has_constant(node, 3, [1]) and _has_constant(node, 4, [1]):
        if (starts := _get_constant(node, 1)) is None or (start := starts.item()) < 0:
            return
    elif node.get_type_name() != "VariadicSplit" or not _has_constant(node, 1, [1]):
        return
    for output in node.outputs():
        if part := _select_channels(node.input_value(0), start, start := start + output.shape[1]):
            output.replace(part)


def _select_channels(tensor: Output, start: int, stop: int) -> Output | None:
    """Return a tensor that equals these channels of `tensor` and needs no copy, if there is one."""
    node = tensor.get_node()
    kind, inputs = node.get_type_name(), node.input_values()
    if _is_channel_concatenation(node):
        edges = itertools.accumulate((each.shape[1] for each in inputs), initial=0)
        return dict(zip(itertools.pairwise(edges), inputs, strict=True)).get((start, stop))
    if (weights := _get_weights(node)) is not None:
        return _convolve(inputs[0], weights[start:stop], node)
    bias = _get_bias(node)
    if (bias is None and kind not in _ACTIVATIONS) or not (part := _select_channels(inputs[0], start, stop)):
        return None
    return (_ACTIVATIONS[kind](part) if bias is None else ops.add(part, bias[:, start:stop])).output(0)


def _defer_upsampling(node: Node) -> None:
    """A 1 × 1 convolution commutes with upsampling, so apply it to an upsampled part of its input at the small size."""
    weights = _get_weights(node)
    if weights is None or weights.shape[2:] != (1, 1) or node.output(0).shape[2:] != node.input_value(0).shape[2:]:
        return
    concatenation = node.input_value(0).get_node()
    if not _is_channel_concatenation(concatenation) or concatenation.get_input_size() != 2:
        return
    first, second = concatenation.input_values()
    upsampling = first.get_node()
    is_spatial = upsampling.get_type_name() == "Interpolate" and _has_constant(upsampling, 2, [2, 3])
    if not is_spatial or upsampling.get_attributes()["mode"] != "nearest":
        return
    (small, scales, axes), attributes = upsampling.input_values(), upsampling.get_attributes()
    first_weights, second_weights = np.split(weights, [first.shape[1]], 1)
    term, target = _convolve(small, first_weights, node), node
    if (consumer := _get_only_consumer(node)) and (bias := _get_bias(consumer)) is not None:
        term, target = ops.add(term, bias), consumer  # OpenVINO fuses a sum only if no bias follows it.
    term = ops.interpolate(term, scales, axes=axes, **{name: attributes[name] for name in _UPSAMPLING_ATTRIBUTES})
    target.output(0).replace(ops.add(_convolve(second, second_weights, node), term).output(0))


def _apply_winograd(node: Node) -> None:
    if (weights := _get_weights(node)) is None or not winograd.is_applicable(node):
        return
    result, target = winograd.build_convolution(node, weights), node
    # The bias and the activation precede the transposition, which OpenVINO can then drop.
    if (consumer := _get_only_consumer(target)) and (bias := _get_bias(consumer)) is not None:
        result, target = ops.add(result, bias.ravel()), consumer
    if (consumer := _get_only_consumer(target)) and consumer.get_type_name() in _ACTIVATIONS:
        result, target = _ACTIVATIONS[consumer.get_type_name()](result), consumer
    target.output(0).replace(ops.transpose(result, _TO_CHANNELS_FIRST).output(0))


def _flatten_transposition(node: Node) -> None:
    """OpenVINO drops a transposition to or from its own layout only if rows and columns are one axis."""
    if node.get_type_name() != "Transpose":
        return
    shape = list(node.input_value(0).shape)
    if _has_constant(node, 1, _TO_CHANNELS_LAST):
        flat_shape = [*shape[:2], -1]
    elif _has_constant(node, 1, _TO_CHANNELS_FIRST):
        flat_shape = [shape[0], -1, shape[3]]
    else:
        return
    transposed = ops.transpose(ops.reshape(node.input_value(0), flat_shape, False), [0, 2, 1])
    node.output(0).replace(ops.reshape(transposed, list(node.output(0).shape), False).output(0))


def _convolve(tensor: Output, weights: NDArray, template: Node) -> Output:
    return ops.convolution(tensor, np.ascontiguousarray(weights), **template.get_attributes()).output(0)


def _is_channel_concatenation(node: Node) -> bool:
    return node.get_type_name() == "Concat" and node.get_attributes()["axis"] == 1


def _get_only_consumer(node: Node) -> Node | None:
    consumers = [each.get_node() for each in node.output(0).get_target_inputs()]
    return consumers[0] if len(consumers) == 1 else None


def _get_weights(node: Node) -> NDArray | None:
    return _get_constant(node, 1) if node.get_type_name() == "Convolution" else None


def _get_bias(node: Node) -> NDArray | None:
    bias = _get_constant(node, 1) if node.get_type_name() == "Add" else None
    return bias if bias is not None and bias.shape == (1, *list(node.output(0).shape)[1:2], 1, 1) else None


def _has_constant(node: Node, input_index: int, values: list[int]) -> bool:
    constant = _get_constant(node, input_index)
    return constant is not None and constant.ravel().tolist() == values


def _get_constant(node: Node, input_index: int) -> NDArray | None:
    inputs = node.input_values()
    source = inputs[input_index].get_node() if input_index < len(inputs) else None
    return source.data if source and source.get_type_name() == "Constant" else None
