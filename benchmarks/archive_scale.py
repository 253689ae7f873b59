"""How `fishray run` scales: python -m benchmarks.archive_scale videos|length|stereo

The footage is synthetic and tiny, so that what is measured is everything but the network.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import fishray
from fishray.synthetic.scene import Scene
from fishray.video.encode import write_video

SIZE, FPS = (192, 108), 5


def measure_run(videos: Path, results: Path) -> tuple[float, float, float]:
    """Seconds, and the peak resident MB of the driver and of the largest detection actor."""
    command = [sys.executable, "-m", "fishray", "run", videos, "--out", results, "--model", "starter"]
    started_s, driver_bytes, actor_bytes = time.perf_counter(), 0, 0
    with psutil.Popen([*command, "--set", f"detect.image_size={SIZE[0]}"], stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            try:
                actors = [child for child in driver.children(True) if "MapWorker" in "".join(child.cmdline())]
                driver_bytes = max(driver_bytes, driver.memory_info().rss)
                actor_bytes = max([actor_bytes, *(actor.memory_info().rss for actor in actors)])
            except psutil.NoSuchProcess:
                pass
            time.sleep(0.2)
    assert driver.returncode == 0
    return time.perf_counter() - started_s, driver_bytes / 1e6, actor_bytes / 1e6


def write_synthetic_video(path: Path, frames: int) -> None:
    scene = Scene(seed=1, fish_count=6, duration_s=10, size=SIZE)
    images = [scene.render_frame(frame / FPS).pixels for frame in range(10 * FPS)]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, itertools.islice(itertools.cycle(images), frames), SIZE, FPS)


def measure_many_videos(directory: Path, count: int) -> None:
    videos, results = directory / "videos", directory / "results"
    write_synthetic_video(directory / "clip.mp4", 2)
    for index in range(count):
        (videos / f"site{index // 20}").mkdir(parents=True, exist_ok=True)
        shutil.copy(directory / "clip.mp4", videos / f"site{index // 20}" / f"{index}.mp4")
    print(f"{count:,} videos of two frames, first run: {measure_run(videos, results)[0]:.1f} s")
    print(f"nothing new: {measure_run(videos, results)[0]:.1f} s")
    before = {file: file.stat().st_mtime_ns for file in results.glob("[!_]*/*.parquet")}
    write_synthetic_video(videos / "new.mp4", 3)
    seconds = measure_run(videos, results)[0]
    rewritten = sorted(file.name for file, written in before.items() if file.stat().st_mtime_ns != written)
    print(f"one new video: {seconds:.1f} s; rewritten: {', '.join(rewritten)}")


def measure_long_video(directory: Path) -> None:
    for minutes in (1, 60):
        write_synthetic_video(directory / f"{minutes}.mp4", minutes * 60 * FPS)
        seconds, driver_mb, actor_mb = measure_run(directory / f"{minutes}.mp4", directory / f"results{minutes}")
        print(f"{minutes} min: {seconds:.0f} s, peak of driver {driver_mb:.0f} MB, of an actor {actor_mb:.0f} MB")


def measure_stereo_campaign(directory: Path) -> None:
    """Two cameras of eight minutes, and a window of seven, at the model's own input size."""
    write_synthetic_video(directory / "videos/left.mp4", 8 * 60 * FPS)
    write_synthetic_video(directory / "videos/right.mp4", 8 * 60 * FPS - 1)
    sheet = directory / "sheet.csv"
    sheet.write_text("deployment,path,camera,start_s,end_s\nreef,left.mp4,left,30,450\nreef,right.mp4,right,30,450\n")
    for skips in (False, True):
        overrides = {"count.deployments": str(sheet), "archive.skip_uncounted": skips}
        summary = fishray.run(directory / "videos", directory / f"results-{skips}", "starter", overrides=overrides)
        counts = {name: summary.counts[0][name] for name in ("max_n", "mean_count", "track_count", "complete")}
        print(f"skip_uncounted={skips}: detection took {summary.last_run.seconds['detect']} s; {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["videos", "length", "stereo"])
    parser.add_argument("--videos", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "videos":
            measure_many_videos(Path(scratch), arguments.videos)
        else:
            {"length": measure_long_video, "stereo": measure_stereo_campaign}[arguments.part](Path(scratch))
