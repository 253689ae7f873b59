"""Times queries on a synthetic results directory of 100 million detections.

    python benchmarks/query_speed.py DIRECTORY [--deployments 1000] [--rows 100000000]

The directory (about 3 GB) is written on the first run and reused. Every video holds the same random boxes.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

import fishray
from fishray.results.store import Results
from fishray.results.videos import Video, write_videos
from fishray.schemas import BOX_COLUMNS

CHAPTERS, BOXES_PER_FRAME, REPEATS = 2, 5, 5
DEPLOYMENT = "site-0007"
SUMMARY = "SELECT class_name, count(*), avg(score), max(x2 - x1) FROM detections {} GROUP BY ALL"
JOIN = f"JOIN videos USING (video_id) JOIN deployments USING (sequence_id) WHERE deployment = '{DEPLOYMENT}'"
QUERIES = {
    "counts": ("SELECT * FROM counts", []),
    "one deployment, by a join": (SUMMARY.format(JOIN), []),
    "one deployment, by --deployment": (SUMMARY.format(""), [DEPLOYMENT]),
    "every detection": (SUMMARY.format(""), []),
}


def generate_detections(rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    frames, indexes = np.divmod(np.arange(rows), BOXES_PER_FRAME)
    corners = random.uniform(0, 1000, (2, rows))
    boxes = np.vstack([corners, corners + random.uniform(20, 200, (2, rows))]).astype(np.float32)
    columns = {"frame": frames, "time_s": frames / 15, "detection_index": indexes}
    columns |= {"score": random.random(rows, np.float32), "class_name": pa.repeat("fish", rows)}
    return pa.table(columns | dict(zip(BOX_COLUMNS, boxes, strict=True)))


def write_results(results: Results, deployments: int, rows: int) -> None:
    names = [f"site-{number:04}" for number in range(deployments)]
    videos = [
        Video(f"{name}/GX{chapter:02}0001.MP4", "", name, chapter, status="ok")
        for name in names
        for chapter in range(1, CHAPTERS + 1)
    ]
    boxes = generate_detections(rows // len(videos))
    for video in videos:
        named = boxes.append_column("video_id", pa.repeat(video.video_id, len(boxes)))
        results.write_table("detections", video.video_id, named, {})
    results.write_rows("deployments", ({"deployment": name, "sequence_id": name} for name in names), {})
    results.write_rows("counts", ({"deployment": name, "class_name": "fish", "max_n": 5} for name in names), {})
    write_videos(results, videos, {})


def measure_median_s(function: Callable[..., object], *arguments: object) -> float:
    times_s = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        function(*arguments)
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)


def query_from_python(directory: Path, sql: str, deployments: list[str]) -> None:
    assert len(fishray.query(directory, sql, deployments=deployments))


def query_from_shell(directory: Path, sql: str, deployments: list[str]) -> None:
    options = ["--format=csv", *(f"--deployment={name}" for name in deployments)]
    subprocess.run(
        [sys.executable, "-m", "fishray", "query", directory, sql, *options], check=True, capture_output=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--deployments", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000_000)
    options = parser.parse_args()
    if not Results(options.directory).get_file("videos").exists():
        write_results(Results(options.directory), options.deployments, options.rows)
    rows = fishray.query(options.directory, "SELECT count(*) FROM detections")[0][0].as_py()
    print(f"{rows:,} synthetic detections; median of {REPEATS} runs, opening the directory each time\n")
    print("| Query | `fishray.query` | The whole command |\n|---|---|---|")
    for name, query in QUERIES.items():
        times_s = (
            measure_median_s(interface, options.directory, *query)
            for interface in (query_from_python, query_from_shell)
        )
        print(f"| {name} | " + " | ".join(f"{time_s:.2f} s" for time_s in times_s) + " |", flush=True)


if __name__ == "__main__":
    main()
