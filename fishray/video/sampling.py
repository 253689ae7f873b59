"""Frame sampling: the regular grid, adaptive sampling, frame weights, and the split points of segments."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fishray.video.index import VideoIndex

FrameIndices = NDArray[np.int64]
# Runs detection on (frames, is_dense), and returns the frames that trigger dense sampling.
ProcessFrames = Callable[[FrameIndices, bool], Iterable[int]]

_PROBE_INTERVAL_TOLERANCE = 1.01  # so that 30 frames at 29.97 fps count as one second


@dataclass(frozen=True)
class SampledFrames:
    frames: NDArray[np.int64]
    times_s: NDArray[np.float64]


def sample_frames(index: VideoIndex, fps: float | None) -> SampledFrames:
    """Select the frame nearest to each multiple of `1 / fps` from the first frame, or every frame if `fps` is None."""
    frames = np.arange(len(index.timestamps))
    if fps is not None and len(frames) > 1:
        times_s = index.get_times_s(frames)
        # Slightly less than half a frame, so that a time midway between two frames does not depend on rounding.
        tolerance_s = 0.45 * min(float(np.median(np.diff(times_s))), 1 / fps)
        frames = np.unique(np.floor((times_s + tolerance_s) * fps), return_index=True)[1]
    return SampledFrames(frames, index.get_times_s(frames))


def select_probe_frames(index: VideoIndex, sampling: SampledFrames, scan_fps: float | None) -> NDArray[np.int64]:
    """Return the indices into `sampling` that are always processed: a rate of `scan_fps`, or all if that is None.

    The first and last index are included. Keyframes are preferred, because they decode independently.
    """
    indices = np.arange(len(sampling.frames))
    if scan_fps is None:
        return indices
    is_keyframe = np.isin(index.timestamps[sampling.frames], index.keyframes)
    latest_keyframe = np.maximum.accumulate(np.where(is_keyframe, indices, 0))
    furthest = np.searchsorted(sampling.times_s, sampling.times_s + _PROBE_INTERVAL_TOLERANCE / scan_fps, "right") - 1
    furthest = np.maximum(furthest, indices + 1).clip(max=indices[-1])
    keyframe = latest_keyframe[furthest]
    next_probe = np.where(keyframe > indices, keyframe, furthest).tolist()
    probe_frames = [0]
    while probe_frames[-1] < indices[-1]:
        probe_frames.append(next_probe[probe_frames[-1]])
    return np.array(probe_frames)


def compute_frame_weights_s(
    index: VideoIndex, frames: NDArray[np.int64], probe_frames: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the seconds from each of `frames` to the next one, or to an earlier probe frame that is missing."""
    planned = np.union1d(frames, probe_frames)
    return np.diff(index.get_times_s(planned), append=index.duration_s)[np.searchsorted(planned, frames)]


def find_split_points(index: VideoIndex, sampling: SampledFrames) -> NDArray[np.int64]:
    """Return the frames at which a segment can start with the least decoding.

    For camera motion, a segment also decodes the sampled frame before its first. The best start is therefore the
    second sampled frame from each keyframe.
    """
    keyframes = np.searchsorted(index.timestamps, index.keyframes[1:])
    second_indices = np.searchsorted(sampling.frames, keyframes) + 1
    return np.unique(sampling.frames[second_indices[second_indices < len(sampling.frames)]])


def sample_adaptively(probe_frames: FrameIndices, segment_probes: range, process: ProcessFrames) -> None:
    """Call `process` on `probe_frames[segment_probes]`, then on every frame of each triggered interval between probes.

    An interval is triggered by the probe at either end, or by a frame in the nearer half of a processed neighbour.
    Intervals may extend into adjacent segments, so the union of all segments does not depend on their boundaries.
    """
    intervals = range(len(probe_frames) - 1)
    probed, dense, triggered = set[int](), set[int](), set[int]()

    def process_endpoints(indices: Iterable[int]) -> None:
        if new := sorted({frame for i in indices for frame in probe_frames[i : i + 2].tolist()} - probed):
            triggered.update(process(np.array(new), False))
            probed.update(new)

    process_endpoints(segment_probes)
    pending = {i for i in segment_probes if i in intervals and triggered.intersection(probe_frames[i : i + 2])}
    while pending:
        process_endpoints(pending)
        frames = [np.arange(probe_frames[i], probe_frames[i + 1]) + 1 for i in sorted(pending)]
        triggered.update(process(np.concatenate(frames), True))
        dense |= pending
        neighbours = {j for i in pending for j in _iter_triggered_neighbours(probe_frames, i, triggered)}
        pending = {i for i in neighbours if i in intervals} - dense


def _iter_triggered_neighbours(probe_frames: FrameIndices, interval: int, triggered: set[int]) -> Iterable[int]:
    first, last = probe_frames[interval : interval + 2].tolist()
    radius = (last - first) // 2
    # If the endpoint itself triggers, the segment that owns the neighbouring interval processes it.
    if first not in triggered and triggered.intersection(range(first, first + radius + 1)):
        yield interval - 1
    if last not in triggered and triggered.intersection(range(last - radius, last)):
        yield interval + 1
