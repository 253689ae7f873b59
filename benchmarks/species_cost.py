"""The CPU time of `fishray classify` against that of detection: python -m benchmarks.species_cost [--minutes 60]

The video is one drawn second of 1080p, repeated. It is cheap to decode, which favours detection. The tracks are
synthetic.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.review_speed import generate_tracks, write_repeated_video
from fishray.corrections.box_table import AnalysedFrameIndex
from fishray.pipeline.refresh import refresh_counts
from fishray.results.imported_tracks import write_imported_tracks
from fishray.results.store import Results
from fishray.results.videos import read_videos

_TRACKS_PER_HOUR = 500


def measure_cpu_s(*arguments: object) -> float:
    """Run a fishray command. Ray's processes are sampled, because their times never reach their ancestors'."""
    command, times_s = psutil.Popen([sys.executable, "-m", "fishray", *map(str, arguments)]), {}
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (command, *command.children(recursive=True)):
                times_s[process] = sum(process.cpu_times()[:2])
        time.sleep(1)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    return sum(times_s.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as directory:
        path, results = Path(directory, "transect.mp4"), Results(Path(directory, "results"))
        write_repeated_video(path, 60 * minutes, 1)
        run_s = measure_cpu_s("run", path, "--out", results.root.url, "--model", "starter", "--set", "detect.fps=5")
        videos, track_count = read_videos(results), _TRACKS_PER_HOUR * minutes // 60
        tracks = generate_tracks(AnalysedFrameIndex.from_results(results, videos), track_count, 0)
        write_imported_tracks(results, videos, tracks, "synthetic")
        refresh_counts(results, videos)
        classify_s = measure_cpu_s("classify", results.root.url)
    print(f"{minutes} minutes, {track_count} tracks: run {run_s:.0f} CPU s, classify {classify_s:.0f} CPU s")


if __name__ == "__main__":
    main()
