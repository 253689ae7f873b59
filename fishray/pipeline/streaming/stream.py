"""Sizes the detection pool for a run's work, and chains the operators."""

import contextlib
from collections.abc import Container, Generator, Iterator

from fishray.cluster.executor import Executor
from fishray.cluster.resources import plan_detection_pool
from fishray.detector.loading import PreparedModel
from fishray.pipeline.detect import SegmentDetector
from fishray.pipeline.detection_config import DetectionConfig
from fishray.pipeline.partition import SegmentSizing, estimate_frame_count
from fishray.pipeline.plan import RunPlan
from fishray.pipeline.streaming.operators import DetectionOperator, Partitioner
from fishray.pipeline.streaming.rows import VideoWork, decode_task, encode_task
from fishray.results.checkpoints import list_finished_segments

_SLOW_SEGMENT_FRAMES, _CPU_SEGMENT_FRAMES, _GPU_SEGMENT_FRAMES = 150, 600, 6000  # tens of seconds of detection each
_MIN_SLOW_NETWORK_COST = 1e13  # bytes of weights × the square of the image size: about five times the starter's
_MAX_DRIVER_PARTITIONED_VIDEOS = 100  # The driver reads each one's index.
_MAX_SINGLE_SCANS, _MIN_SCAN_BATCH, _MAX_SCAN_BATCH = 64, 16, 64
_SCAN_BATCH_FRACTION = 1 / 32  # of the videos that precede the batch
_MIN_BYTES_PER_FRAME, _TYPICAL_FPS = 5000, 30  # for an upper estimate of the frames in a file that is not scanned yet


class DetectionStream:
    """Few scanned videos are partitioned on the driver, which then starts no more actors than there are tasks."""

    def __init__(
        self, plan: RunPlan, executor: Executor, work: list[VideoWork], legacy_hashes: Container[str | None]
    ) -> None:
        settings, self._executor = plan.settings, executor
        frame_count = sum(_estimate_frames(each, settings.detect.fps) for each in work if each.is_counted)
        pool = plan_detection_pool(executor.nodes, settings, plan.backend, frame_count)
        # On a cluster, a paid GPU node must not run on its CPUs unnoticed.
        backend = "cuda" if pool.actor_pool.gpus and executor.joins_cluster else pool.backend
        detector = SegmentDetector(
            plan.results, plan.model, plan.detection, backend, settings.detect.precision, pool.threads, plan.reid_model
        )
        self._pool, self._operator, self.actor_count = (
            pool.actor_pool,
            DetectionOperator(detector),
            pool.actor_pool.actor_count,
        )
        self.frame_count: int | None = None  # known only if the driver partitions
        self._is_streamed = len(work) > _MAX_DRIVER_PARTITIONED_VIDEOS or not all(w.video.duration_s for w in work)
        is_slow = not self._pool.gpus and _is_network_slow(plan.model, plan.detection)
        cpu_frames = _SLOW_SEGMENT_FRAMES if is_slow else _CPU_SEGMENT_FRAMES
        max_frames = _GPU_SEGMENT_FRAMES if self._pool.gpus else cpu_frames
        sizing = SegmentSizing(self.actor_count, max_frames, settings.cluster.segment_s, is_slow)
        finished_ranges, directory_fps = list_finished_segments(plan.results), settings.archive.folder_fps
        self._partitioner = Partitioner(
            plan.results, settings.detect.fps, sizing, finished_ranges, directory_fps, legacy_hashes
        )
        if self._is_streamed:
            self._tasks = list(batch_scans(work, sizing.worker_count))
        else:
            self._tasks = list(self._partitioner.plan_tasks(work))
            segments = [segment for task in self._tasks for each in task for segment in each.segments]
            self.frame_count = sum(segment.frames_to_analyse for segment in segments)
            self.actor_count = min(self.actor_count, sum(bool(task[0].segments) for task in self._tasks))

    def iter_tasks(self) -> Generator[list[VideoWork]]:
        """Yield each task as it finishes, and an empty one at least every second."""
        tasks = self._tasks
        if not self._is_streamed and not tasks[0][0].segments:
            yield tasks[0]
            tasks = tasks[1:]
        source = self._partitioner if self._is_streamed else None
        tables = self._executor.stream_rows(self._pool, self._operator, list(map(encode_task, tasks)), source)
        with contextlib.closing(tables):
            for table in tables:
                yield [] if table is None else decode_task(table)


def batch_scans(work: list[VideoWork], actor_count: int) -> Iterator[list[VideoWork]]:
    """Set each `later_count`, and yield batches that grow: small ones start detection soon, large ones cost less."""
    later_count, start = sum(each.is_counted for each in work), 0
    for each in work:
        each.later_count = later_count = later_count - each.is_counted
    while start < len(work):
        size = min(max(round(start * _SCAN_BATCH_FRACTION), _MIN_SCAN_BATCH), _MAX_SCAN_BATCH)
        stop = start + (1 if start < min(2 * actor_count, _MAX_SINGLE_SCANS) else size)
        yield work[start:stop]
        start = stop


def _is_network_slow(model: PreparedModel, config: DetectionConfig) -> bool:
    weight_bytes = len(model.graph_weights or model.file.content)
    return bool(config.detect.tile_px) or weight_bytes * config.image_size**2 >= _MIN_SLOW_NETWORK_COST


def _estimate_frames(work: VideoWork, fps: float | None) -> float:
    if work.video.duration_s:
        return estimate_frame_count(work.video, fps)
    return (work.video.size_bytes or 0) / _MIN_BYTES_PER_FRAME * min((fps or _TYPICAL_FPS) / _TYPICAL_FPS, 1)
