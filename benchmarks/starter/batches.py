"""Draw training batches, with their DINOv2 tokens: python -m benchmarks.starter.batches DATA MASKS OUT COUNT

The frozen backbone costs more than the rest of a training step, so its output is stored: about 14 MB a batch.
Batches that exist are skipped, and several processes may share OUT.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import cv2
import numpy as np
import openvino
import torch
from numpy.typing import NDArray
from torch.export import Dim
from ultralytics.utils.ops import xyxy2xywh

from benchmarks.starter.sites import draw_synthetic_images, list_training_files, read_images
from benchmarks.starter.windows import WindowSampler
from fishray.detector.architectures.dinov2 import STRIDE, Dinov2Features
from fishray.detector.export import export_graph
from fishray.detector.loading import GRAPH_FILE
from fishray.detector.pretrained import read_dinov2_weights

IMAGE_SIZE = 512  # the long side of a frame at the windows' median scale
_BATCH_SHAPES = ((14, 256, 256), (10, 224, 384), (14, 256, 256), (6, 320, 512), (14, 256, 256))  # used in turn


class TokenExtractor:
    """DINOv2 on OpenVINO, with one thread."""

    def __init__(self) -> None:
        backbone, self._core = Dinov2Features().eval(), openvino.Core()
        backbone.load_pretrained(read_dinov2_weights())
        backbone.merge_updates()
        with tempfile.TemporaryDirectory() as directory:
            dimensions = {2: STRIDE * Dim("rows", min=2), 3: STRIDE * Dim("columns", min=2)}
            export_graph(backbone, torch.zeros(1, 3, 64, 96), Path(directory), dimensions)
            self._graph = self._core.read_model(Path(directory, GRAPH_FILE))
        self._get_network = functools.cache(self._compile_network)

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float16]:
        """Return shape (rows, columns, channels) for one RGB image."""
        image = pixels.transpose(2, 0, 1)[None] / np.float32(255)
        return self._get_network(image.shape)(image)[0][0].transpose(1, 2, 0).astype(np.float16)

    def _compile_network(self, shape: tuple[int, ...]) -> openvino.CompiledModel:
        self._graph.reshape(list(shape))
        return self._core.compile_model(self._graph, "CPU", {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False})


def draw_batch(sampler: WindowSampler, index: int) -> dict[str, NDArray]:
    """Return the pixels of batch `index`, and its labels as ultralytics' loss takes them."""
    rng, (count, height, width) = np.random.default_rng(index), _BATCH_SHAPES[index % len(_BATCH_SHAPES)]
    windows = [sampler.draw_window((width, height), IMAGE_SIZE, rng) for _ in range(count)]
    boxes = np.concatenate([window.boxes for window in windows])
    return {
        "pixels": np.stack([window.pixels for window in windows]),
        "bboxes": xyxy2xywh(boxes / ((width, height) * 2)).astype(np.float32),
        "cls": np.zeros(len(boxes), np.float32),
        "batch_idx": np.repeat(np.arange(count, dtype=np.float32), [len(window.boxes) for window in windows]),
        "weights": np.stack([window.background_weights for window in windows])[:, None],
    }


def create_sampler(data: Path, mask_directory: Path) -> WindowSampler:
    cv2.setNumThreads(0)
    return WindowSampler(read_images(data, list_training_files(data)) + draw_synthetic_images(), mask_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mask_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("--first-index", type=int, default=0, help="a batch's index is its seed")
    arguments = parser.parse_args()
    sampler, extract_tokens = create_sampler(arguments.data, arguments.mask_directory), TokenExtractor()
    arguments.output_directory.mkdir(exist_ok=True)
    for index in range(arguments.first_index, arguments.first_index + arguments.count):
        path = arguments.output_directory / f"{index:05}.npz"
        if not path.exists() and not (temporary_path := path.with_suffix(".partial")).exists():
            with temporary_path.open("xb") as file:
                batch = draw_batch(sampler, index)
                np.savez(file, **batch, tokens=np.stack([extract_tokens(pixels) for pixels in batch["pixels"]]))
            temporary_path.rename(path)


if __name__ == "__main__":
    main()
