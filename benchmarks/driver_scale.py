"""What a large archive costs the driver: python -m benchmarks.driver_scale run|status [--videos N]

`run` detects tiny synthetic videos on a real S3 server (`weed` must be on PATH), with 25 ms added to each request.
`status` times `fishray status` on a local directory of synthetic results, whose per-video files are hard links.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

import fishray
from benchmarks.archive_scale import write_synthetic_video
from benchmarks.breadth import time_command
from fishray.results.inventory import ALL_TABLES, DEPLOYMENT_TABLES, TRACK_TABLES, record_files
from fishray.results.store import Results, get_stored_settings, write_parquet
from fishray.results.videos import read_videos, write_videos
from tests.support import s3

_ADDED_LATENCY_S, _VIDEOS_PER_SITE = 0.025, 100
_OVERRIDES = {"detect.image_size": 32}


def measure_run(directory: Path, video_count: int, stops_at_first: bool) -> None:
    proxy, clip = s3.S3Proxy(), directory / "clip.mp4"
    os.environ.update(s3.build_environment(proxy.server_address[1]), AWS_EC2_METADATA_DISABLED="true")
    write_synthetic_video(clip, 2)
    with s3.run_seaweedfs(shutil.which("weed"), directory) as proxy.server_port:
        archive, content = s3.make_bucket("survey") / "videos", clip.read_bytes()
        files = (archive / f"site{index // _VIDEOS_PER_SITE}/{index}.mp4" for index in range(video_count))
        for file in files:  # Concurrent uploads can make a newly started SeaweedFS fail.
            file.write(content)
        proxy.delay_s, times_s = _ADDED_LATENCY_S, {}

        def record_time(activity: str, unit: str, done: int, total: int) -> None:
            if done:
                times_s.setdefault(activity, time.monotonic() - start_s)
            if done and activity == "Detecting" and stops_at_first:
                sys.exit(f"first of {video_count:,} videos detected after {times_s[activity]:.1f} s")

        # The proxy's threads run in this process, so only the other threads are the driver's.
        start_s, start_cpu_s = time.monotonic(), time.process_time() - proxy.cpu_s
        with s3.record_requests() as operations:
            summary = fishray.run(
                archive.url, "s3://survey/results", "starter", overrides=_OVERRIDES, progress=record_time
            )
        cpu_s = time.process_time() - proxy.cpu_s - start_cpu_s
    done_count = summary.last_run.videos["ok"]
    print(f"{done_count:,} of {video_count:,} videos in {time.monotonic() - start_s:.0f} s: {summary.last_run.seconds}")
    print(f"first video detected after {times_s['Detecting']:.1f} s")
    print(f"driver: {len(operations):,} requests, {len(operations) / video_count:.3f} per video; {cpu_s:.1f} s of CPU")
    print(Counter(name for name, _ in operations))


def write_large_results(directory: Path, video_count: int) -> Results:
    write_synthetic_video(directory / "clip.mp4", 2)
    results = Results(
        fishray.run(directory / "clip.mp4", directory / "results", "starter", overrides=_OVERRIDES).folder
    )
    (video,), names = read_videos(results), [f"site{index // _VIDEOS_PER_SITE}/{index}" for index in range(video_count)]
    videos = [replace(video, video_id=f"{name}.mp4", sequence_id=name) for name in names]
    for table in ("frames", "detections", *TRACK_TABLES, *DEPLOYMENT_TABLES):
        suffix = ".mp4" if table in ("frames", "detections") else ""
        source = Path(results.get_file(table, f"clip{suffix}").url)
        for name in names:
            os.link(source, results.get_file(table, name + suffix).url)
        source.unlink()
    for table in ("deployments", "counts"):
        stored = results.read_table(table)
        rows = [row | {"deployment": name, "sequence_id": name} for name in names for row in stored.to_pylist()]
        write_parquet(results.get_file(table), pa.Table.from_pylist(rows, stored.schema), get_stored_settings(stored))
    write_videos(results, videos, results.read_settings("videos"))
    record_files(results, (), ALL_TABLES)
    return results


def measure_status(results: Results) -> None:
    for _ in range(3):
        elapsed_s, peak_mb = time_command(Path.cwd(), ["status", results.root.url])
        print(f"status: {elapsed_s:.2f} s, {peak_mb:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["run", "status"])
    parser.add_argument("--videos", type=int, default=10_000)
    parser.add_argument("--first", action="store_true", help="end when the first video is detected")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "run":
            measure_run(Path(scratch), arguments.videos, arguments.first)
        else:
            measure_status(write_large_results(Path(scratch), arguments.videos))
