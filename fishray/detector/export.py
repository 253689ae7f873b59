"""Convert a model for OpenVINO. It runs as a subprocess, so that the caller need not import torch or ultralytics:

python -m fishray.detector.export MODEL_FILE OUTPUT_DIRECTORY DISPLAY_NAME
"""

import json
import sys
import textwrap
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import torch
from torch.export import Dim

from fishray.detector.backends.external import load_external_detector
from fishray.detector.backends.raw_heads import HeadsWithoutBoxes, RawHeads
from fishray.detector.loading import BOX_BRANCHES_FILE, DESCRIPTION_FILE, ERROR_FILE, GRAPH_FILE, ModelFile
from fishray.detector.serialization import DetectorModel, load_model
from fishray.errors import FishrayError

_MAX_ERROR_LENGTH = 600


def convert_model(model: DetectorModel, directory: Path) -> None:
    strides = [int(stride) for stride in model.network.stride]
    description = {"class_names": model.class_names, "image_size": model.image_size, "strides": strides}
    (directory / DESCRIPTION_FILE).write_text(json.dumps(description | {"nms_iou": model.nms_iou}))
    heads = HeadsWithoutBoxes(model.network)
    branches = heads.extract_box_branches()
    arrays = [array for branch in branches for layer in astuple(branch) for array in layer]
    np.savez(directory / BOX_BRANCHES_FILE, *arrays)
    # torch.export treats a dimension of size 1 as a constant, so every dynamic one is larger at every stride.
    example = torch.zeros(2, 3, 2 * max(strides), 3 * max(strides))
    # Declared as multiples of the stride: without that, the export cannot solve YOLOv9's shape constraints.
    dynamic_dimensions = {0: Dim.DYNAMIC, 2: max(strides) * Dim("rows", min=2), 3: max(strides) * Dim("columns", min=2)}
    export_graph(heads if branches else RawHeads(model.network), example, directory, dynamic_dimensions)


def convert_file(path: Path, directory: Path, display_name: str) -> None:
    """An external model is only described and tried."""
    file = ModelFile(display_name, path.suffix, path.read_bytes())
    if not file.is_external:
        convert_model(load_model(path, display_name), directory)
        return
    try:
        detector = load_external_detector(file)
        detector(np.zeros((detector.image_size // 4, detector.image_size // 2, 3), np.uint8))
    except FishrayError as error:
        raise FishrayError(f"{display_name}: {error}") from error
    except Exception as error:  # a corrupt file can raise any exception type
        raise FishrayError(f"{display_name}: not a detector that can be loaded: {error}") from error
    description = {name: getattr(detector, name) for name in ("architecture", "class_names", "image_size")}
    (directory / DESCRIPTION_FILE).write_text(json.dumps(description | {"strides": []}))


def export_graph(
    network: torch.nn.Module, example: torch.Tensor, directory: Path, dynamic_dimensions: dict[int, Any] | None = None
) -> None:
    """Write `network` as an OpenVINO graph, for inputs shaped like `example` except in `dynamic_dimensions`."""
    with torch.no_grad():
        program = torch.export.export(network, (example,), dynamic_shapes=[dynamic_dimensions])
        graph = openvino.convert_model(program)
    openvino.save_model(graph, directory / GRAPH_FILE, compress_to_fp16=False)


def run_converter(convert: Callable[[Path, Path, str], None]) -> None:
    """Call `convert` with the program's arguments, and write the cause of a failure as one line."""
    model_path, directory, display_name = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    try:
        convert(model_path, directory, display_name)
    except Exception as error:
        is_expected = isinstance(error, FishrayError)
        prefix = "" if is_expected else f"{display_name}: conversion for OpenVINO failed: {type(error).__name__}: "
        (directory / ERROR_FILE).write_text(textwrap.shorten(f"{prefix}{error}", _MAX_ERROR_LENGTH), "utf-8")
        raise  # the traceback goes to the log


if __name__ == "__main__":
    run_converter(convert_file)
