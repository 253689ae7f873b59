"""Inference with PyTorch: on CUDA, and on CPUs as a reference."""

import functools
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import batched_nms

from fishray.detector.backends.raw_heads import RawHeads
from fishray.detector.loading import PreparedModel
from fishray.detector.postprocess import (
    NAN_SCORES_MESSAGE,
    Boxes,
    Letterbox,
    build_anchor_grid,
    map_boxes_to_frame,
    to_logit,
    to_scores,
)
from fishray.detector.serialization import load_model

Forward = Callable[[Tensor], tuple[Tensor, ...]]

_WARM_UP_PASSES = 3
_GPU_BATCH_SIZE = 16


class TorchNetwork:
    def __init__(self, model: PreparedModel, device: str, half: bool, threads: int, min_score: float) -> None:
        on_gpu = device == "cuda"
        self.batch_size = _GPU_BATCH_SIZE if on_gpu else 1
        self._device, self._dtype = device, torch.float16 if half and on_gpu else torch.float32
        self._strides, self._min_logit = model.strides, to_logit(min_score)
        self.name = f"torch {device} f{torch.finfo(self._dtype).bits}"
        with tempfile.TemporaryDirectory() as directory:
            network = load_model(model.file.write_to_directory(directory), model.file.name).network
        self._heads = RawHeads(network).to(device, self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # maxsize=1: a CUDA graph retains the memory of a full pass, and the head's anchors for its input shape.
        self._get_forward = functools.lru_cache(maxsize=1)(self._prepare_forward)
        torch.set_num_threads(threads)

    def __call__(self, images: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        batches = self._run_batches(images, lambda *outputs: [output.cpu().numpy() for output in outputs])
        edges, logits = map(np.concatenate, zip(*batches, strict=True))
        return edges, logits

    def detect_boxes(self, images: NDArray[np.uint8], letterbox: Letterbox, nms_iou: float) -> list[Boxes]:
        batches = self._run_batches(images, functools.partial(self._decode_batch, letterbox, nms_iou))
        return [boxes for batch in batches for boxes in batch]

    @torch.inference_mode()
    def _run_batches[Result](
        self, images: NDArray[np.uint8], postprocess: Callable[[Tensor, Tensor], Result]
    ) -> list[Result]:
        """Return `postprocess(edges, logits)` per batch. An out-of-memory error permanently halves `batch_size`."""
        results = []
        while len(batch := images[: self.batch_size]):
            # Pad a short batch: cuDNN selects kernels by shape, and results must not depend on batch boundaries.
            padded = batch if len(batch) == self.batch_size else np.resize(batch, (self.batch_size, *batch.shape[1:]))
            try:
                edges, logits = self._get_forward(padded.shape)(torch.from_numpy(padded).to(self._device))
                results.append(postprocess(edges[: len(batch)], logits[: len(batch)]))
                images = images[len(batch) :]
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2
                self._get_forward.cache_clear()
        return results

    def _prepare_forward(self, shape: tuple[int, ...]) -> Forward:
        if self._device != "cuda":
            return self._run_heads
        return _record_cuda_graph(self._run_heads, torch.zeros(shape, dtype=torch.uint8, device=self._device))

    def _run_heads(self, images: Tensor) -> tuple[Tensor, ...]:
        return self._heads(images.permute(0, 3, 1, 2).to(self._dtype) / 255)

    def _decode_batch(self, letterbox: Letterbox, nms_iou: float, edges: Tensor, logits: Tensor) -> list[Boxes]:
        """Decode and suppress on the device, so that only the kept boxes are copied to the host."""
        max_logits, class_ids = logits.float().max(1)
        if max_logits.isnan().any():
            raise FloatingPointError(NAN_SCORES_MESSAGE)
        candidates = image_indices, anchors = (max_logits > self._min_logit).nonzero(as_tuple=True)
        max_logits, class_ids = max_logits[candidates], class_ids[candidates]
        corners = self._decode_corners(edges[image_indices, :, anchors].float(), anchors, letterbox)
        # float64, because `batched_nms` separates the groups by adding large coordinate offsets.
        kept = batched_nms(corners.double(), max_logits.double(), image_indices * logits.shape[1] + class_ids, nms_iou)
        rows = torch.column_stack([corners, max_logits, class_ids, anchors, image_indices])[kept].cpu().numpy()
        return [_convert_rows_to_boxes(rows[rows[:, -1] == index], letterbox) for index in range(len(logits))]

    def _decode_corners(self, edges: Tensor, anchors: Tensor, letterbox: Letterbox) -> Tensor:
        grid = build_anchor_grid(letterbox.input_size, self._strides)
        centres, cell_sizes = (torch.from_numpy(values).to(self._device)[anchors] for values in grid)
        if (bins := edges.shape[1] // 4) > 1:
            edges = (edges.view(-1, 4, bins).softmax(2) * torch.arange(bins, device=self._device)).sum(2)
        return torch.hstack([centres - edges[:, :2] * cell_sizes, centres + edges[:, 2:] * cell_sizes])


def _record_cuda_graph(forward: Forward, static_input: Tensor) -> Forward:
    """Capture `forward` for inputs shaped like `static_input`. Each replay overwrites the previous outputs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_PASSES):
            forward(static_input)
    torch.cuda.current_stream().wait_stream(stream)
    try:
        # The outer context restores the current stream, which a failed capture leaves changed.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = forward(static_input)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # a layer that synchronizes with the CPU cannot be captured
        return forward

    def replay_graph(batch: Tensor) -> tuple[Tensor, ...]:
        static_input.copy_(batch)
        graph.replay()
        return outputs

    return replay_graph


def _convert_rows_to_boxes(rows: NDArray[np.float32], letterbox: Letterbox) -> Boxes:
    logits, class_ids, anchors = rows[:, 4:7].T
    order = np.lexsort([anchors, -logits])  # the anchor index breaks ties, which half precision produces
    return map_boxes_to_frame(rows[order, :4], to_scores(logits[order]), class_ids[order].astype(np.int64), letterbox)
