from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.detector.backends.graph_rewrites import rewrite_graph
from fishray.detector.backends.openvino_backend import build_compile_options, openvino
from fishray.detector.loading import fetch_model, prepare_model

ops = openvino.opset13


def run_graph(graph, values):
    return openvino.Core().compile_model(graph, "CPU", build_compile_options("f32", 1))(values).to_tuple()


def count_operations(graph):
    return Counter(node.get_type_name() for node in graph.get_ops())


@settings(max_examples=15, deadline=None, derandomize=True)
@given(rows=st.integers(1, 13), columns=st.integers(1, 9), stride=st.integers(1, 2), has_bias=st.booleans())
def test_winograd_equals_the_direct_convolution(rows, columns, stride, has_bias):
    rng = np.random.default_rng([rows, columns])
    values = rng.normal(size=(1, 128, rows * stride, columns * stride)).astype(np.float32)
    weights = rng.normal(0, 0.03, (64, 128, 3 * stride, 3 * stride)).astype(np.float32)
    parameter = ops.parameter(values.shape, np.float32)
    result = ops.convolution(parameter, weights, *[[stride, stride]] * 3, [1, 1])
    if has_bias:
        result = ops.swish(ops.add(result, rng.normal(size=(1, 64, 1, 1)).astype(np.float32)))
    graph = openvino.Model(result, [parameter])
    expected = run_graph(graph, values)

    rewrite_graph(graph, is_float32=True)

    assert count_operations(graph)["Convolution"] == 6
    np.testing.assert_allclose(run_graph(graph, values), expected, atol=1e-4)


@pytest.mark.parametrize("is_float32", [False, True])
def test_the_starter_loses_its_splits_and_keeps_its_outputs(is_float32):
    model = prepare_model(fetch_model("starter"))
    graph = openvino.Core().read_model(model.graph, model.graph_weights)
    values = np.random.default_rng(0).random((1, 3, 96, 160), np.float32)
    graph.reshape(list(values.shape))
    expected, before = run_graph(graph, values), count_operations(graph)

    rewrite_graph(graph, is_float32)

    after = count_operations(graph)
    assert after["Slice"] == 0 < before["Slice"]
    assert (after["MatMul"] > before["MatMul"]) == is_float32
    upsampled_channels = [node.output(0).shape[1] for node in graph.get_ops() if node.get_type_name() == "Interpolate"]
    assert sorted(upsampled_channels) == [32, 32, 64, 64]  # the convolutions' outputs, which are split in halves
    for actual_values, expected_values in zip(run_graph(graph, values), expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-4)
