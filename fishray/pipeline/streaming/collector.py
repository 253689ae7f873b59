"""Gathers the pipeline's rows on the driver: updates the videos' rows, and reports progress and failures."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

from fishray.pipeline.commit import build_video
from fishray.pipeline.detection_config import DetectionConfig
from fishray.pipeline.diff import ArchiveDiff
from fishray.pipeline.streaming.rows import VideoWork
from fishray.results.checkpoints import compute_cache_key, list_finished_segments
from fishray.results.store import Results
from fishray.results.videos import Video

CountMetric = Callable[[str, float, dict[str, str]], None]  # name, increment, tags

_log = logging.getLogger("fishray")


def log_event(message: str) -> None:
    """Log with the time, for the logs of an unattended run. File names may contain terminal escapes."""
    _log.warning("%s %s", f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "".join(filter(str.isprintable, message)))


class ResultCollector:
    def __init__(
        self, results: Results, diff: ArchiveDiff, config: DetectionConfig, jobs: Sequence[Video], count: CountMetric
    ) -> None:
        self._results, self._diff, self._config, self._count_metric = results, diff, config, count
        self._start_s, self._total_bytes = time.monotonic(), sum(job.size_bytes or 0 for job in jobs)
        self._unscanned_ids = {job.video_id for job in jobs if not job.duration_s}
        self._done_bytes, self._done_frames = 0.0, Counter[str]()
        self._published: dict[str, Video] = {}
        self.errors: dict[str, list[str]] = defaultdict(list)  # of the segments, by video ID
        self.frames_by_backend, self.small_box_counts = Counter[str](), list[list[int]]()
        self.total_count, self.done_count = len(jobs), 0
        self.replacements: list[Video] = []  # They wait as checkpoints, so that readers see consistent tables.
        self.scanned_ids, self.finished_ids = set[str](), set[str]()  # The caller clears these when it commits.

    def add_work(self, work: VideoWork) -> None:
        job, video_id = work.video, work.video.video_id
        if video_id in self._unscanned_ids:
            self._unscanned_ids.remove(video_id)
            self._diff.record_scan(job)
            self.scanned_ids.add(video_id)
            self._count_metric("fishray_scanned_videos", 1, {})
        if frame_count := sum(segment.frames_to_analyse for segment in work.segments):
            self.frames_by_backend[work.backend] += frame_count
            self.small_box_counts.append(work.small_box_counts)
            self._count_metric("fishray_detected_frames", frame_count, {"backend": work.backend})
        if work.errors:
            self.errors[video_id] += work.errors
        if work.published:
            self._published[video_id] = work.published
        self._done_bytes += (job.size_bytes or 0) * (frame_count / work.total_frames if frame_count else 1)
        self._done_frames[video_id] += frame_count
        if self._done_frames[video_id] == work.total_frames:
            self._finish_video(job, work.is_replacement)

    def estimate_remaining_s(self) -> float | None:
        """Extrapolate from the bytes of video so far."""
        elapsed_s, remaining_bytes = time.monotonic() - self._start_s, max(self._total_bytes - self._done_bytes, 0)
        return round(elapsed_s * remaining_bytes / self._done_bytes) if self._done_bytes else None

    def describe_progress(self) -> str:
        remaining_s = self.estimate_remaining_s()
        remaining = "" if remaining_s is None else f", about {timedelta(seconds=remaining_s)} left"
        return f"{self.done_count:,} of {self.total_count:,} videos are done{remaining}"

    def _finish_video(self, job: Video, is_replacement: bool) -> None:
        diff, video_id, video = self._diff, job.video_id, job
        self.done_count += 1
        if is_replacement and job.status == "failed":
            diff.flag_row(video_id, "unreadable", job.error)
        elif is_replacement:
            self.replacements.append(job)
        else:
            if job.status == "pending":
                video = self._published.pop(video_id) if video_id in self._published else self._publish_incomplete(job)
            diff.rows[video_id] = diff.jobs[video_id] = video
            self.finished_ids.add(video_id)
        error = video.error or next(iter(self.errors.get(video_id, ())), None)
        status = "replaced" if video.status == "pending" and not error else video.status.replace("pending", "failed")
        self._count_metric("fishray_finished_videos", 1, {"status": status})
        if error:
            log_event(f"{status}: {video_id}: {error}")

    def _publish_incomplete(self, job: Video) -> Video:
        """Write what there is of a video that no actor published, because a segment failed or none was needed."""
        cache_key = compute_cache_key(job)
        ranges = list_finished_segments(self._results, cache_key).get(cache_key, [])
        video, files = build_video(self._results, job, self._config, ranges, self.errors.get(job.video_id, []))
        files.publish_tables(self._results, video)
        return video
