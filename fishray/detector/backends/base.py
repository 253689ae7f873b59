"""The interface of an inference backend, backend selection, and a thread-safe pool for single-machine commands."""

import ctypes
import os
import queue
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fishray.detector.backends.external import ExternalNetwork, load_external_detector
from fishray.detector.loading import ONNX_SUFFIX, PreparedModel
from fishray.detector.postprocess import Boxes, Letterbox
from fishray.errors import FishrayError, UsageError
from fishray.settings import Settings
from fishray.storage.files import map_in_threads

Precision = Literal["auto", "half", "float32"]
Backend = Literal["auto", "openvino", "torch", "cuda"]

_MAX_WORKERS = 8  # more threads would only contend for the GIL
_IMAGES_PER_REPLICA = 64  # minimum that amortizes the compilation of another replica


class DetectorBackend(Protocol):
    batch_size: int
    name: str  # backend and precision

    def __call__(self, images: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        """Return the edge distributions and class logits for `images` of shape (batch, height, width, RGB)."""

    def detect_boxes(self, images: NDArray[np.uint8], letterbox: Letterbox, nms_iou: float) -> list[Boxes]:
        """Return the detections in each of `images`, which were padded with `letterbox`."""


def select_backend(model: PreparedModel, backend: Backend) -> Backend:
    """Return `backend`, or for an ONNX model `openvino`, which alone can run it."""
    if model.file.suffix != ONNX_SUFFIX:
        return backend
    if backend not in ("auto", "openvino"):
        raise UsageError(f"{model.file.name}: an ONNX model runs only on OpenVINO, but detect.backend is {backend}")
    return "openvino"


def load_network(
    model: PreparedModel, backend: Backend, precision: Precision, threads: int, min_score: float
) -> DetectorBackend:
    """Load `model` on `backend`. `auto` selects CUDA if torch can use a GPU, and OpenVINO otherwise."""
    if (backend := select_backend(model, backend)) in ("auto", "cuda"):
        problem = _find_gpu_problem()
        if backend == "cuda" and problem:
            raise FishrayError(
                f"torch can use no GPU on {socket.gethostname()}: {problem}. Check the NVIDIA driver and "
                "LD_LIBRARY_PATH, or set detect.backend=openvino to detect on CPUs"
            )
        backend = "openvino" if problem else "cuda"
    if model.file.is_external:
        detector = load_external_detector(model.file, "cuda" if backend == "cuda" else "cpu", threads)
        return ExternalNetwork(detector, min_score)
    if backend == "openvino":
        from fishray.detector.backends.openvino_backend import OpenVinoNetwork

        # The accuracy of bfloat16 has been checked only for convolutional networks.
        is_half = precision == "half" or (precision == "auto" and not model.file.backbone)
        return OpenVinoNetwork(model, is_half, threads, min_score)
    from fishray.detector.backends.torch_backend import TorchNetwork

    return TorchNetwork(model, "cuda" if backend == "cuda" else "cpu", precision != "float32", threads, min_score)


class NetworkPool:
    """A thread-safe network. On a CPU it holds several replicas, which is faster than parallelizing each layer."""

    def __init__(self, model: PreparedModel, settings: Settings, min_score: float, image_count: int) -> None:
        cores = settings.cluster.threads or _count_usable_cores()
        backend = _resolve_auto_backend(select_backend(model, settings.detect.backend))
        precision: Precision = "half" if settings.detect.precision == "half" else "float32"
        self._workers = min(cores, _MAX_WORKERS)
        replicas = max(1, min(self._workers, image_count // _IMAGES_PER_REPLICA)) if backend == "openvino" else 1
        networks = [load_network(model, backend, precision, cores // replicas, min_score) for _ in range(replicas)]
        self.batch_size, self.name, self._model_name = networks[0].batch_size, networks[0].name, model.file.name
        self._idle = queue.SimpleQueue[DetectorBackend]()
        for network in networks:
            self._idle.put(network)

    def __call__(self, images: NDArray[np.uint8]) -> list[tuple[NDArray, NDArray]]:
        """Return the edge distributions and class logits of each of `images`."""
        network = self._idle.get()
        try:
            # Copy, because a backend may reuse its output buffers.
            return [(edges.copy("K"), logits.copy()) for edges, logits in zip(*network(images), strict=True)]
        finally:
            self._idle.put(network)

    def split_batches[Item](self, items: Sequence[Item]) -> list[Sequence[Item]]:
        return [items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size)]

    def map_batches[In, Out](self, function: Callable[[In], list[Out]], batches: Sequence[In]) -> Iterator[Out]:
        """Yield the items of `function(batch)` in order. At most one batch per worker thread is in progress."""
        try:
            for items in map_in_threads(function, batches, self._workers):
                yield from items
        except FloatingPointError as error:
            raise FishrayError(f"{self._model_name}: {error}") from error


def _find_gpu_problem() -> str | None:
    """Run a kernel, because `is_available` is also true for a GPU that is too old for this build of torch."""
    import torch

    try:
        return None if torch.cuda.is_available() and torch.ones(1, device="cuda").item() else "it finds none"
    except RuntimeError as error:
        return str(error).partition("\n")[0]


def _count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _resolve_auto_backend(backend: Backend) -> Backend:
    """Resolve `auto` to `openvino` if no NVIDIA driver is installed, which avoids the slow import of torch."""
    if backend == "auto":
        try:
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        except OSError:
            return "openvino"
    return backend
