"""Convert a ReID model for OpenVINO. It runs as a subprocess, so that the caller need not import torch:

python -m fishray.reid.export MODEL_FILE OUTPUT_DIRECTORY DISPLAY_NAME
"""

from pathlib import Path

import torch

from fishray.detector.export import export_graph, run_converter
from fishray.detector.loading import ModelFile
from fishray.reid.embedder import CONFIG_FILE
from fishray.reid.networks import load_reid_network


def convert_model_file(path: Path, directory: Path, display_name: str) -> None:
    network = load_reid_network(ModelFile(display_name, path.suffix, path.read_bytes()))
    (directory / CONFIG_FILE).write_text(network.design.model_dump_json())
    export_graph(network, torch.zeros(1, *network.design.input_size[::-1], 3, dtype=torch.uint8), directory)


if __name__ == "__main__":
    run_converter(convert_model_file)
