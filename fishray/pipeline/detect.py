"""Runs detection on one segment and writes its segment file. Decoded pixels never leave this process."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

import cv2
import numpy as np
from numpy.typing import NDArray

from fishray.detector.backends.base import Backend, DetectorBackend, Precision, load_network
from fishray.detector.loading import PreparedModel
from fishray.detector.postprocess import Boxes, Letterbox
from fishray.detector.tiling import TiledNetwork, count_small_boxes
from fishray.errors import FishrayError
from fishray.pipeline.commit import AnalysedFrame, SegmentResult, write_segment_file
from fishray.pipeline.detection_config import DetectionConfig
from fishray.pipeline.partition import Segment
from fishray.reid.embedder import Embedder, PreparedEmbedder, load_embedder
from fishray.results.checkpoints import count_attempt, get_segment_file
from fishray.results.frame_reader import decode_selected_source, read_index
from fishray.results.store import Results
from fishray.storage.location import Location
from fishray.video.camera_motion import downscale_to_grey, estimate_motion
from fishray.video.container import format_video_error
from fishray.video.decode import DecodedFrame, Pixels
from fishray.video.index import VideoIndex
from fishray.video.sampling import sample_adaptively, sample_frames, select_probe_frames
from fishray.video.scaling import FrameScaler

# Running each step on several consecutive frames keeps that step's code and data in the CPU caches.
_MAX_BATCH_FRAMES, _MAX_BATCH_PIXELS = 16, 8_000_000
_MIN_FOREGROUND_SCORE = 0.15  # Lower-scoring boxes are mostly background, which camera motion estimation needs.
_MIN_ANIMAL_SCORE = 0.25  # for the warning about small animals
_UNKNOWN_MOTION = np.full((2, 3), np.nan, np.float32)


@dataclass
class SegmentDetector:
    """Loads its networks on first use, so it can be created on the driver and pickled to an actor."""

    results: Results
    model: PreparedModel
    config: DetectionConfig
    backend: Backend = "openvino"
    precision: Precision = "auto"
    threads: int = 1
    reid_model: PreparedEmbedder | None = None

    def __call__(self, segment: Segment) -> SegmentResult:
        network, embedder = self._network, self._embedder
        file = get_segment_file(self.results, segment.cache_key, segment.start, segment.stop)
        try:
            with count_attempt(self.results, file.name):
                index = read_index(self.results, segment.cache_key)
                frames, damaged_count = self._process_segment(segment, index, network, embedder)
        except FishrayError:
            raise
        except Exception as error:  # Return it in `SegmentResult.error`, so that one segment does not abort the job.
            message = f"frames {segment.start} to {segment.stop - 1}: {format_video_error(error)}"
            return SegmentResult(segment, network.name, message)
        write_segment_file(file, frames, segment.stop - segment.start - damaged_count, network.name)
        corners = np.vstack([np.empty((0, 4)), *(f.boxes.corners[f.boxes.scores >= _MIN_ANIMAL_SCORE] for f in frames)])
        scaling = (index.width, index.height), self.config.image_size, self.config.detect.tile_px
        small_count, box_count = count_small_boxes(corners[:, 2:] - corners[:, :2], *scaling).tolist()
        return SegmentResult(segment, network.name, None, (small_count, box_count))

    @functools.cached_property
    def _network(self) -> DetectorBackend | TiledNetwork:
        network = load_network(self.model, self.backend, self.precision, self.threads, self.config.detect.min_score)
        cv2.setNumThreads(0)  # OpenCV's small operations already run concurrently with inference.
        tile_px = self.config.detect.tile_px
        return TiledNetwork(network, tile_px, self.config.image_size, self.model.stride) if tile_px else network

    @functools.cached_property
    def _embedder(self) -> Embedder | None:
        use_gpu = self.backend in ("auto", "cuda")
        return load_embedder(self.reid_model, use_gpu, self.threads) if self.reid_model else None

    def _process_segment(
        self, segment: Segment, index: VideoIndex, network: DetectorBackend | TiledNetwork, embedder: Embedder | None
    ) -> tuple[list[AnalysedFrame], int]:
        """Return the analysed frames and the number of damaged frames."""
        settings, frame_size = self.config.detect, (index.width, index.height)
        letterbox = Letterbox.from_frame_size(frame_size, self.config.image_size, self.model.stride)
        if settings.tile_px:  # `TiledNetwork` scales each tile
            letterbox = Letterbox(frame_size, frame_size, frame_size)
        sampling, source = sample_frames(index, settings.fps), Location(segment.path)
        scaler = FrameScaler(index, letterbox.scaled_size, is_exact=self.precision == "float32")
        processor = FrameProcessor(
            source, index, sampling.frames, self.config, letterbox, scaler, network, embedder, self.threads
        )
        probes = select_probe_frames(index, sampling, settings.scan_fps)
        segment_probes = range(*np.searchsorted(sampling.frames[probes], [segment.start, segment.stop]))
        if len(probes) < len(sampling.frames):
            sample_adaptively(probes, segment_probes, processor.find_trigger_indices)
        else:
            processor.process_frames(probes[segment_probes])
        # The previous segment counts the damaged frames up to its last probe.
        previous_probe = int(sampling.frames[probes[segment_probes.start - 1]]) if segment_probes.start else -1
        return list(processor.frames.values()), sum(frame > previous_probe for frame in processor.damaged_frames)


@dataclass(frozen=True)
class _ScaledFrame:
    frame: int
    pixels: Pixels
    grey_pair: tuple[NDArray, NDArray] | None  # the previous sampled frame and this one, for camera motion
    decoded: DecodedFrame | None  # kept only for the embedder's crops


@dataclass
class FrameProcessor:
    """Decodes frames of one video, and accumulates their boxes, camera motion and embeddings in `frames`."""

    source: Location
    index: VideoIndex
    sampled_frames: NDArray[np.int64]  # the frame numbers that `detect.fps` selects
    config: DetectionConfig
    letterbox: Letterbox
    scaler: FrameScaler  # to the scaled size of `letterbox`
    network: DetectorBackend | TiledNetwork
    embedder: Embedder | None
    threads: int
    frames: dict[int, AnalysedFrame] = field(default_factory=dict)
    damaged_frames: set[int] = field(default_factory=set)

    def process_frames(self, indices: NDArray[np.int64], with_motion: bool = True) -> None:
        """Process `sampled_frames[indices]`."""
        scaled_frames = self._decode_frames(indices, with_motion and self.config.detect.camera_motion)
        full_scaler = FrameScaler(self.index, self.letterbox.frame_size)
        can_overlap = self.threads > 1 or self.network.batch_size > 1 or not self.source.is_local
        depth = 2 if can_overlap else 0  # On one busy core, threads only evict each other's cache lines.
        with (
            contextlib.closing(prefetch_items(self._batch_frames(scaled_frames), depth)) as batches,
            contextlib.closing(prefetch_items(self._infer_batches(batches), depth)) as inferred_batches,
        ):
            for batch in inferred_batches:
                for scaled, boxes in batch:
                    motion = self._estimate_motion(scaled, boxes)
                    embeddings = self._compute_embeddings(scaled, boxes, full_scaler)
                    self.frames[scaled.frame] = AnalysedFrame(scaled.frame, boxes, motion, embeddings)

    def find_trigger_indices(self, indices: NDArray[np.int64], is_dense: bool) -> list[int]:
        """Process `indices`. Return those that reach `detect.scan_trigger`, or are damaged and so may hide animals."""
        self.process_frames(indices, with_motion=is_dense)
        frames = (self.frames.get(frame) for frame in self.sampled_frames[indices].tolist())
        return [
            index
            for index, frame in zip(indices.tolist(), frames, strict=True)
            if frame is None or (frame.boxes.scores >= self.config.detect.scan_trigger).any()
        ]

    def _decode_frames(self, indices: NDArray[np.int64], with_motion: bool) -> Iterator[_ScaledFrame]:
        sampled = self.sampled_frames
        previous_frames = dict(zip(sampled[indices].tolist(), sampled[indices - 1].tolist(), strict=True))
        reference_indices = indices[indices > 0] - 1 if with_motion else indices
        selected_frames = sampled[np.union1d(indices, reference_indices)]
        last_grey: dict[int, NDArray] = {}
        for frame, decoded in decode_selected_source(self.source, self.index, selected_frames, self.threads):
            if decoded is None:
                self.damaged_frames.add(frame)
                continue
            pixels, previous_grey = self.scaler(decoded), last_grey.get(previous_frames.get(frame, -1))
            last_grey = {frame: downscale_to_grey(pixels)} if with_motion else {}
            if frame in previous_frames:
                grey_pair = None if previous_grey is None else (previous_grey, last_grey[frame])
                yield _ScaledFrame(frame, pixels, grey_pair, decoded if self.embedder else None)

    def _batch_frames(self, frames: Iterator[_ScaledFrame]) -> Generator[tuple[list[_ScaledFrame], Pixels], None, None]:
        size = max(self.network.batch_size, choose_batch_size(self.letterbox, keeps_frames=bool(self.embedder)))
        while batch := list(islice(frames, size)):
            yield batch, self.letterbox.pad_images([scaled.pixels for scaled in batch])

    def _infer_batches(
        self, batches: Iterator[tuple[list[_ScaledFrame], Pixels]]
    ) -> Generator[list[tuple[_ScaledFrame, Boxes]], None, None]:
        for batch, padded in batches:
            boxes = self.network.detect_boxes(padded, self.letterbox, self.config.nms_iou)
            yield list(zip(batch, boxes, strict=True))

    def _estimate_motion(self, scaled: _ScaledFrame, boxes: Boxes) -> NDArray[np.float32]:
        if scaled.grey_pair is None:
            return _UNKNOWN_MOTION
        foreground_boxes = boxes.corners[boxes.scores > _MIN_FOREGROUND_SCORE]
        return estimate_motion(*scaled.grey_pair, foreground_boxes, self.letterbox.frame_size)

    def _compute_embeddings(self, scaled: _ScaledFrame, boxes: Boxes, scaler: FrameScaler) -> NDArray[np.float16]:
        """Embed the boxes that reach `detect.reid_min_score`. They are a prefix of `boxes`, which is sorted."""
        corners = boxes.corners[boxes.scores >= self.config.detect.reid_min_score]
        if self.embedder and scaled.decoded and len(corners):
            return self.embedder(scaler(scaled.decoded), corners)
        return np.empty((0, 0), np.float16)


def prefetch_items[Item](items: Generator[Item, None, None], depth: int) -> Generator[Item, None, None]:
    """Yield `items`, which a background thread produces up to `depth` ahead. No item may be None."""
    if not depth:
        yield from items
        return
    pool = ThreadPoolExecutor(1)
    try:
        futures = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()


def choose_batch_size(letterbox: Letterbox, keeps_frames: bool = False) -> int:
    pixel_count = math.prod(letterbox.input_size) + keeps_frames * math.prod(letterbox.frame_size)
    return min(max(_MAX_BATCH_PIXELS // pixel_count, 1), _MAX_BATCH_FRAMES)
