"""Post-training quantization of a model's OpenVINO graph with NNCF."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import nncf
import numpy as np
import openvino
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix
from numpy.typing import NDArray

from fishray.detector.loading import GRAPH_FILE, GRAPH_WEIGHTS_FILE, Int8Graph, PreparedModel


def quantise_graph(model: PreparedModel, calibration_batches: Sequence[NDArray[np.uint8]]) -> Int8Graph:
    """Quantize `model`'s graph. Each of `calibration_batches` has shape (1, height, width, RGB)."""
    nncf.disable_logging()
    quantised = nncf.quantize(
        openvino.Core().read_model(model.graph, model.graph_weights),
        nncf.Dataset(calibration_batches, lambda batch: batch.transpose(0, 3, 1, 2) / np.float32(255)),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(calibration_batches),
        # 8-bit accumulation can overflow on CPUs without VNNI, and every node must produce the same boxes.
        advanced_parameters=AdvancedQuantizationParameters(overflow_fix=OverflowFix.ENABLE),
    )
    with tempfile.TemporaryDirectory() as directory:
        openvino.save_model(quantised, Path(directory, GRAPH_FILE), compress_to_fp16=False)
        return Int8Graph(*(Path(directory, name).read_bytes() for name in (GRAPH_FILE, GRAPH_WEIGHTS_FILE)))
