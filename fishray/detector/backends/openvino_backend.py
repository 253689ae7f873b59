"""CPU inference with OpenVINO."""

import functools
import os

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino.preprocess import PrePostProcessor
from threadpoolctl import threadpool_limits

from fishray.detector.backends.graph_rewrites import rewrite_graph
from fishray.detector.loading import PreparedModel
from fishray.detector.postprocess import Boxes, Letterbox, decode_boxes, find_scoring_anchors

# OpenVINO initializes its type tables on first use, and deadlocks if two threads do so concurrently.
openvino.Tensor(np.zeros(1, np.uint8)).element_type.to_dtype()


def build_compile_options(precision: str, threads: int) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,  # otherwise every actor on a node is pinned to the same core
    }


def _has_bfloat16(core: openvino.Core) -> bool:
    """`FISHRAY_BFLOAT16` overrides the CPU's answer. With 1, OpenVINO emulates bfloat16 on any CPU with AVX-512."""
    if value := os.environ.get("FISHRAY_BFLOAT16"):
        return value == "1"
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoNetwork:
    batch_size = 1  # larger batches only add cache misses on a CPU

    def __init__(self, model: PreparedModel, half: bool, threads: int, min_score: float) -> None:
        self._core, self._model, self._min_score = openvino.Core(), model, min_score
        precision = "bf16" if half and _has_bfloat16(self._core) else "f32"
        self.name = f"openvino {'int8' if model.file.int8 else precision}"
        self._options = build_compile_options(precision, threads)
        threadpool_limits(1, "blas")  # the box branch's matrices are small, and idle BLAS threads busy-wait
        self._get_request = functools.lru_cache(maxsize=4)(self._compile_request)

    def __call__(self, images: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        *levels, logits = self._get_request(images.shape).infer(images, share_inputs=True).to_tuple()
        if not self._model.box_branches:
            return levels[0], logits
        return self._compute_edges([level[0] for level in levels], logits[0])[None], logits

    def detect_boxes(self, images: NDArray[np.uint8], letterbox: Letterbox, nms_iou: float) -> list[Boxes]:
        outputs = [self(image[None]) for image in images]
        options = self._model.strides, letterbox, self._min_score, nms_iou
        return [decode_boxes(edges, logits, *options) for (edges,), (logits,) in outputs]

    def _compute_edges(self, levels: list[NDArray], logits: NDArray) -> NDArray:
        """Return the edge distributions, (4 × bins, anchors). Those of anchors below `min_score` are zero."""
        branches, mask = self._model.box_branches, find_scoring_anchors(logits, self._min_score)
        edges, start = np.zeros((len(mask), len(branches[0].last[1])), np.float32), 0
        for branch, features in zip(branches, levels, strict=True):
            rows, columns, _ = features.shape
            level = slice(start, start := start + rows * columns)
            if mask[level].any():
                edges[level][mask[level]] = branch.compute_edges(features, mask[level].reshape(rows, columns))
        return edges.T

    def _compile_request(self, shape: tuple[int, ...]) -> openvino.InferRequest:
        """Compile the graph for one input `shape`: static shapes run much faster than dynamic ones."""
        graph = self._core.read_model(self._model.graph, self._model.graph_weights)
        batch, height, width, channels = shape
        graph.reshape([batch, channels, height, width])
        processor = PrePostProcessor(graph)
        processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        processor.input().model().set_layout(openvino.Layout("NCHW"))
        processor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
        graph = processor.build()
        if not self._model.file.int8:
            rewrite_graph(graph, self._options["INFERENCE_PRECISION_HINT"] == "f32")
        return self._core.compile_model(graph, "CPU", self._options).create_infer_request()
