"""The operators of the detection pipeline. They run on the cluster, and make all of a video's storage requests."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from fishray.deployments.sequences import fill_start_times
from fishray.pipeline.commit import build_video, has_all_segments
from fishray.pipeline.detect import SegmentDetector
from fishray.pipeline.diff import is_skippable
from fishray.pipeline.partition import SegmentSizing, batch_segments, estimate_frame_count, plan_segments
from fishray.pipeline.scan import scan_video
from fishray.pipeline.streaming.rows import VideoWork, decode_task, encode_task
from fishray.results.checkpoints import FinishedRanges, compute_cache_key, list_finished_segments
from fishray.results.store import Results
from fishray.results.videos import Video


@dataclass(frozen=True)
class Partitioner:
    results: Results
    fps: float | None
    sizing: SegmentSizing
    finished_ranges: FinishedRanges  # of earlier runs
    directory_fps: float | None = None
    legacy_hashes: Container[str | None] = ()

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        """Scan the videos of one row, and yield their detection tasks."""
        return map(encode_task, self.plan_tasks(list(map(self._scan_work, decode_task(table)))))

    def plan_tasks(self, scanned: list[VideoWork]) -> Iterator[list[VideoWork]]:
        """Yield each segment once. The videos that need none come first, in one task."""
        by_id = {work.video.video_id: work for work in scanned}
        pending = [work.video for work in scanned if work.video.status == "pending"]
        # The later videos are not scanned yet, so assume that they are as long as these.
        mean_frames = sum(estimate_frame_count(video, self.fps) for video in pending) // max(len(pending), 1)
        sizing = replace(self.sizing, later_frames=mean_frames * scanned[-1].later_count)
        segments = plan_segments(self.results, pending, self.finished_ranges, self.fps, sizing)
        totals = Counter[str]()
        for segment in segments:
            totals[segment.video_id] += segment.frames_to_analyse
        if finished := [work for video_id, work in by_id.items() if not totals[video_id]]:
            yield finished
        for batch in batch_segments(segments, sizing):
            groups = itertools.groupby(batch, lambda segment: segment.video_id)
            yield [replace(by_id[name], segments=list(group), total_frames=totals[name]) for name, group in groups]

    def _scan_work(self, work: VideoWork) -> VideoWork:
        if work.video.duration_s:
            return work
        video = scan_video(self.results, work.video, self.directory_fps, self.legacy_hashes)
        fill_start_times([video])
        is_skipped = not work.is_counted and is_skippable(video)
        return replace(work, video=replace(video, status="skipped") if is_skipped else video)


@dataclass(frozen=True)
class DetectionOperator:
    detector: SegmentDetector

    def __call__(self, table: pa.Table) -> pa.Table:
        return encode_task(map(self.process_work, decode_task(table)))

    def process_work(self, work: VideoWork) -> VideoWork:
        """Detect in the segments of `work`, and write the video's tables if no other segment is missing."""
        results = list(map(self.detector, work.segments))
        work = replace(work, errors=[result.error for result in results if result.error])
        if results:
            work.backend = results[0].backend
            work.small_box_counts = list(map(sum, zip(*(result.small_box_counts for result in results), strict=True)))
        if work.video.status == "pending" and not work.is_replacement and not work.errors:
            work.published = self._publish_video(work.video)
        return work

    def _publish_video(self, job: Video) -> Video | None:
        """Each task writes its segments before it lists the others', so the last one to finish sees them all."""
        results, config, cache_key = self.detector.results, self.detector.config, compute_cache_key(job)
        ranges = list_finished_segments(results, cache_key).get(cache_key, [])
        if not has_all_segments(results, job, config, ranges):
            return None
        video, files = build_video(results, job, config, ranges, [])
        if video.retry:  # A segment file is damaged, or the driver has committed the video and deleted it.
            return None
        files.publish_tables(results, video)
        return video
