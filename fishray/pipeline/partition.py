"""Partitions videos into segments, and batches segments into detection tasks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fishray.results.checkpoints import compute_cache_key
from fishray.results.frame_reader import read_index
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.video.index import VideoIndex
from fishray.video.sampling import SampledFrames, find_split_points, sample_frames

_MIN_SEGMENT_FRAMES, _MIN_SLOW_SEGMENT_FRAMES = 16, 4
_MAX_TARGET_FACTOR = 1.5  # for the length of a segment that ends at a keyframe, if the network is slow
# A task costs the driver about 20 ms, so its length grows with the pool. Each segment is still a checkpoint.
_WORKERS_PER_TASK_FACTOR, _MAX_TASK_FACTOR = 100, 8
_DISPATCHES_PER_SEGMENT = 500  # These take the driver a third of the time that `max_frames` take a worker.


@dataclass(frozen=True)
class Segment:
    """The frames `start <= frame < stop` of one video."""

    video_id: str
    path: str
    cache_key: str
    start: int
    stop: int
    frames_to_analyse: int


@dataclass(frozen=True)
class SegmentSizing:
    worker_count: int
    max_frames: int  # analysed frames per segment
    max_duration_s: float | None = None  # overrides `max_frames`
    has_slow_network: bool = False  # so slow that decoding frames twice costs less than an idle worker
    later_frames: int = 0  # of the job's videos that are planned after these

    @property
    def min_frames(self) -> int:
        """With shorter tasks the driver would limit the rate."""
        limit = _MIN_SLOW_SEGMENT_FRAMES if self.has_slow_network else _MIN_SEGMENT_FRAMES
        return max(self.max_frames * self.worker_count // _DISPATCHES_PER_SEGMENT, limit)

    def get_target_frames(self, remaining_frames: int) -> int:
        """Segments shrink towards the end of the job, so that all workers finish at about the same time."""
        return max((remaining_frames + self.later_frames) // (2 * self.worker_count), self.min_frames)

    def get_task_capacity(self, remaining_frames: int) -> int:
        factor = min(max(self.worker_count // _WORKERS_PER_TASK_FACTOR, 1), _MAX_TASK_FACTOR)
        return min(max(self.get_target_frames(remaining_frames) // 2, self.min_frames), factor * self.max_frames // 2)


def plan_segments(
    results: Results,
    videos: list[Video],
    finished_ranges: dict[str, list[tuple[int, int]]],
    fps: float | None,
    sizing: SegmentSizing,
) -> list[Segment]:
    """Cover the videos' intervals, except `finished_ranges` (by cache key), exactly once, longest video first."""
    segments = []
    remaining_frames = sum(estimate_frame_count(video, fps) for video in videos)
    for video in sorted(videos, key=lambda video: -estimate_frame_count(video, fps)):
        cache_key = compute_cache_key(video)
        index = read_index(results, cache_key)
        sampling = sample_frames(index, fps)
        edges = np.append(sampling.frames, len(index.timestamps))
        split_indices = np.searchsorted(edges, find_split_points(index, sampling))
        max_frames = sizing.max_frames
        if sizing.max_duration_s:
            max_frames = max(1, round(sizing.max_duration_s * len(sampling.frames) / index.duration_s))
        for gap in find_gaps(finished_ranges.get(cache_key, []), *find_frame_range(video, index, sampling)):
            first, end = np.searchsorted(edges, gap).tolist()
            while first < end:
                target_frames = sizing.get_target_frames(remaining_frames)
                split = _choose_split(split_indices, first, end, target_frames, max_frames)
                if sizing.has_slow_network and split - first > _MAX_TARGET_FACTOR * target_frames:
                    split = first + target_frames
                start, stop = int(edges[first]), int(edges[split])
                segments.append(Segment(video.video_id, video.path, cache_key, start, stop, split - first))
                first, remaining_frames = split, remaining_frames - (split - first)
    return segments


def batch_segments(segments: list[Segment], sizing: SegmentSizing) -> list[list[Segment]]:
    """Group segments into one task, because a task's overhead equals detection on one or two frames."""
    batches: list[list[Segment]] = []
    remaining_frames, capacity = sum(segment.frames_to_analyse for segment in segments), 0
    for segment in segments:
        if segment.frames_to_analyse > capacity or sizing.max_duration_s:
            batches.append([])
            capacity = sizing.get_task_capacity(remaining_frames)
        batches[-1].append(segment)
        remaining_frames, capacity = remaining_frames - segment.frames_to_analyse, capacity - segment.frames_to_analyse
    return batches


def estimate_frame_count(video: Video, fps: float | None) -> int:
    return round(min(video.fps or 0, fps or np.inf) * get_interval_duration_s(video))


def get_interval_duration_s(video: Video) -> float:
    return max(0.0, min(video.duration_s or 0, video.interval.end_s) - video.interval.start_s)


def find_frame_range(video: Video, index: VideoIndex, sampling: SampledFrames) -> tuple[int, int]:
    """Return the start and stop frame of the interval of `video`."""
    edges = np.append(sampling.frames, len(index.timestamps))
    start, stop = edges[np.searchsorted(sampling.times_s, video.interval)].tolist()
    return start if video.interval.start_s else 0, stop


def find_gaps(finished_ranges: list[tuple[int, int]], first: int, end: int) -> Iterator[tuple[int, int]]:
    for start, stop in [*finished_ranges, (end, end)]:
        if first < min(start, end):
            yield first, min(start, end)
        first = max(first, stop)


def _choose_split(split_indices: np.ndarray, first: int, end: int, target_frames: int, max_frames: int) -> int:
    """Return the index closest to `first + target_frames`, preferring `split_indices`, which are cheap to seek to."""
    limit = min(end, first + max_frames)
    candidates = split_indices[slice(*np.searchsorted(split_indices, [first, limit], "right"))]
    if limit == end or not len(candidates):
        candidates = np.append(candidates, limit)
    return int(candidates[np.abs(candidates - first - target_frames).argmin()])
