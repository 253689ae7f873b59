"""The driver's CPU time per video, with simulated actors: python -m benchmarks.driver_cpu [--videos N]

Real actors on a small machine are so slow that the driver's time goes to Ray Data's idle polling. Here the driver, Ray
and the S3 server (`rclone` must be on PATH) are real, but the actors link one video's files under each video's names.
The tasks are those that the real partitioner makes for `--actors`. Each video is one sequence and one deployment.
"""

import argparse
import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pyarrow as pa

import fishray
from benchmarks.archive_scale import write_synthetic_video
from fishray.pipeline.partition import SegmentSizing
from fishray.pipeline.streaming.operators import Partitioner
from fishray.pipeline.streaming.rows import VideoWork, decode_task, encode_task
from fishray.results.checkpoints import compute_cache_key, get_index_file, get_segment_file
from fishray.results.inventory import DEPLOYMENT_TABLES, TRACK_TABLES
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from tests.support import s3

_VIDEOS_PER_SITE = 100
_OVERRIDES = {"detect.image_size": 32}
_SCANNED_FIELDS = ("content_hash", "content_samples", "width", "height", "fps", "duration_s", "frames_expected")


@dataclass(frozen=True)
class SimulatedActors:
    source: Results  # of one video, `clip.mp4`
    target: Results  # the server's local directory for the run's results
    video: Video
    counts: list[dict]
    actor_count: int  # for which the tasks are sized

    def create_sizing(self, _: int, *options) -> SegmentSizing:
        return SegmentSizing(self.actor_count, *options)

    def create_partitioner(self, _: Results, *options) -> Callable:
        partitioner = Partitioner(self.target, *options)
        return lambda table: partitioner(encode_task(map(self._scan_video, decode_task(table))))

    def detect_videos(self, table: pa.Table) -> pa.Table:
        return encode_task(map(self._detect_video, decode_task(table)))

    def track_chapters(self, results: Results, chapters: list[Video], tracker: object) -> None:
        self._link_tables(TRACK_TABLES, "clip", chapters[0].sequence_id)

    def count_deployment(self, results: Results, settings: object, task) -> dict[str, list[dict]]:
        self._link_tables(DEPLOYMENT_TABLES, "clip", name := task.deployment.name)
        return {"counts": [row | {"deployment": name} for row in self.counts], "crossings": [], "groups": []}

    def _scan_video(self, work: VideoWork) -> VideoWork:
        values = {name: getattr(self.video, name) for name in _SCANNED_FIELDS}
        job = replace(work.video, creation_time="", timecode="", **values)
        index_file = get_index_file(self.source, compute_cache_key(self.video))
        _link_file(index_file.url, get_index_file(self.target, compute_cache_key(job)).url)
        return replace(work, video=job)

    def _detect_video(self, work: VideoWork) -> VideoWork:
        job, cache_key = work.video, compute_cache_key(work.video)
        self._link_tables(("frames", "detections"), "clip.mp4", job.video_id)
        for segment in work.segments:
            file = get_segment_file(self.target, cache_key, segment.start, segment.stop)
            _link_file(self.source.get_file("frames", "clip.mp4").url, file.url)
        published = replace(job, status="ok", frames_analysed=self.video.frames_analysed)
        return replace(work, backend="simulated", published=published)

    def _link_tables(self, tables: Iterable[str], source_key: str, key: str) -> None:
        for table in tables:
            _link_file(self.source.get_file(table, source_key).url, self.target.get_file(table, key).url)


def _link_file(source: str, target: str) -> None:
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.link(source, target)


def measure_cpu_s(actors: SimulatedActors, bucket: Path, video_count: int) -> float:
    for index in range(video_count):
        _link_file(actors.video.path, f"{bucket}/{video_count}/videos/site{index // _VIDEOS_PER_SITE}/{index}.mp4")
    time.sleep(2)  # until the server lists them
    actors, url = replace(actors, target=Results(bucket / f"{video_count}/results")), f"s3://survey/{video_count}"
    operators = {"Partitioner": actors.create_partitioner, "DetectionOperator": lambda _: actors.detect_videos}
    functions = {"track_chapters": actors.track_chapters, "count_deployment": actors.count_deployment}
    run = functools.partial(fishray.run, f"{url}/videos", f"{url}/results", "starter", overrides=_OVERRIDES)
    with (
        mock.patch.multiple("fishray.pipeline.streaming.stream", SegmentSizing=actors.create_sizing, **operators),
        mock.patch.multiple("fishray.pipeline.refresh", **functions),
        s3.record_requests() as operations,
    ):
        start_s, start_cpu_s = time.monotonic(), time.process_time()
        summary = run()
        cpu_s = time.process_time() - start_cpu_s
    assert (summary.exit_status, len(summary.counts)) == (0, video_count), summary.errors[:3]
    print(f"{video_count:,} videos in {time.monotonic() - start_s:.0f} s, with {len(operations):,} requests")
    return cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=4000)
    parser.add_argument("--frames", type=int, default=60, help="analysed frames per video")
    parser.add_argument("--actors", type=int, default=800, help="the pool for which tasks are sized")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_synthetic_video(directory / "clip.mp4", arguments.frames)
        summary = fishray.run(directory / "clip.mp4", directory / "source", "starter", overrides=_OVERRIDES)
        source = Results(summary.folder)
        actors = SimulatedActors(source, source, *read_videos(source), summary.counts, arguments.actors)
        os.environ["RCLONE_DIR_CACHE_TIME"] = "1s"  # The actors write behind the server.
        with s3.run_rclone(shutil.which("rclone"), directory) as port:
            os.environ.update(s3.build_environment(port), AWS_EC2_METADATA_DISABLED="true")
            s3.make_bucket("survey")
            cpu_s = measure_cpu_s(actors, directory / "data/survey", arguments.videos)
    print(f"driver: {cpu_s:.1f} s of CPU, which allows {arguments.videos / cpu_s:.0f} videos a second")


if __name__ == "__main__":
    from benchmarks import driver_cpu  # so that Ray's workers can import the classes

    driver_cpu.main()
