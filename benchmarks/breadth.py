"""Every command and Python call, on a synthetic archive and on one ten times as large: python -m benchmarks.breadth

A drawn scene is repeated to fill each archive. `run` analyses a subset; for the other commands the scene's
detections are repeated too. Memory is the peak of the command's largest process.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import fishray
from benchmarks.videos import concatenate_videos
from fishray.cluster.executor import Executor
from fishray.cluster.resources import Node
from fishray.pipeline.detect import SegmentDetector
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from tests.support.archives import stream_rows_serially

FPS, PIECE_FRAMES = 10, 100
SQL = "SELECT video_id, count(*), avg(score) FROM detections GROUP BY 1"
TUNING = {"tune.population": 10, "tune.generations": 4}
# In a small process of its own, since a child's peak memory starts at its parent's.
MEASURE = """import resource, subprocess, sys, time
t = time.time(); subprocess.run(sys.argv[1:], check=True)
print("", time.time() - t, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@dataclass(frozen=True)
class Size:
    videos: int
    pieces: int  # in each video
    scale: int


SIZES = (Size(3, 12, 1), Size(6, 60, 10))


def list_steps(size: Size) -> dict[str, tuple[list, str]]:
    """Return each command's arguments and its Python call, which run in separate directories."""
    tuning, end_s = [f"--set={key}={value}" for key, value in TUNING.items()], 6 * size.scale
    return {
        "run": (["run", "../few", "--out", "new", "--model", "starter"], "run('../few', 'new', 'starter')"),
        "import": (["import", "csv", "../truth.csv", "--out", "r"], "import_csv('../truth.csv', 'r')"),
        "track": (
            ["track", "r", "--set", "tracker.high_score=0.3"],
            "track('r', overrides={'tracker.high_score': 0.3})",
        ),
        "evaluate": (["evaluate", "r"], "evaluate('r')"),
        "tune": (["tune", "r", "--out", "t", *tuning], f"tune('r', 't', overrides={TUNING})"),
        "export": (["export", "coco", "r", "--out", "coco"], "export_coco('r', 'coco')"),
        "query": (["query", "r", SQL], f"query('r', {SQL!r})"),
        "report": (["report", "r"], "report('r')"),
        "render": (["render", "r", "--video", "0.mp4", "--end", end_s], f"render('r', video='0.mp4', end_s={end_s})"),
        "dataset": (["dataset", "r", "--out", "d", "--every", 50], "dataset('r', 'd', every=50)"),
    }


def prepare_results(directory: Path, size: Size, clip: Path, truth: list) -> None:
    for number in range(size.videos):
        concatenate_videos(directory / "videos" / f"{number}.mp4", [clip] * size.pieces)
    concatenate_videos(directory / "few" / "0.mp4", [clip] * 2 * size.scale)
    rows = (
        f"{video}.mp4,{repeat * PIECE_FRAMES + box.frame},{100 * repeat + box.track_id},{str(box.corners)[1:-1]}\n"
        for video in range(size.videos)
        for repeat in range(size.pieces)
        for box in truth
    )
    (directory / "truth.csv").write_text("video_id,frame,track_id,x1,y1,x2,y2\n" + "".join(rows))
    analyse, cached_frames = SegmentDetector._process_segment, []

    def replay_detections(detector, segment, *networks):
        cached_frames[:] = (
            cached_frames or analyse(detector, replace(segment, start=0, stop=PIECE_FRAMES), *networks)[0]
        )
        return [replace(cached_frames[n % PIECE_FRAMES], frame=n) for n in range(segment.start, segment.stop)], 0

    serial_executor = {"nodes": [Node(1)], "map_on_pool": lambda _, shape, work, items: map(work, items)}
    serial_executor["stream_rows"] = stream_rows_serially
    with (
        mock.patch.multiple(Executor, **serial_executor),
        mock.patch.object(SegmentDetector, "_process_segment", replay_detections),
    ):
        fishray.run(directory / "videos", directory / "command" / "r", "starter")
    shutil.copytree(directory / "command", directory / "python")


def run_python(directory: Path, *arguments) -> list[str]:
    """Run a new Python process and return the words of its stdout."""
    options = {"cwd": directory, "capture_output": True, "text": True}
    process = subprocess.run([sys.executable, *map(str, arguments)], **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def time_command(directory: Path, arguments: list) -> tuple[float, float]:
    seconds, peak_kb = run_python(directory, "-c", MEASURE, sys.executable, "-m", "fishray", *arguments)[-2:]
    return float(seconds), int(peak_kb) / 1000


def time_call(directory: Path, call: str) -> float:
    """Time `call`, excluding the import of its function."""
    program = (
        f"import time; from fishray import {call.partition('(')[0]}; t = time.time(); {call}; print(time.time() - t)"
    )
    return float(run_python(directory, "-c", program)[-1])


def time_review(directory: Path) -> tuple[float, float, float]:
    """Until a sequence's overview and first frame have been served: from the start, and from when it is ready."""
    started_s, command = time.perf_counter(), [sys.executable, "-m", "fishray", "review", "r", "--port", "0"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            address, ready_s = re.search(r"http://\S+", server.stdout.readline())[0], time.perf_counter()
            for path in ("deployments?", "layout?", "overview?", "frame?step=0&"):
                urllib.request.urlopen(f"{address}api/{path}sequence=0").read()
            peak_kb = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
            return time.perf_counter() - started_s, int(peak_kb) / 1000, time.perf_counter() - ready_s
        finally:
            server.kill()


def time_demo(directory: Path) -> None:
    time_command(directory, ["demo", "--out", "demo"])
    fishray.export_csv(directory / "demo/results", directory / "demo", tables=["tracks"])
    (directory / "demo/tracks.csv").rename(directory / "demo/boxes.csv")
    time_command(directory, ["import", "csv", "demo/boxes.csv", "--out", "demo/results"])
    commands = [["track", "--set", "tracker.high_score=0.3"], ["evaluate"], ["status"], ["query", SQL]]
    for arguments in [["--help"], *([name, "demo/results", *rest] for name, *rest in commands)]:
        print(f"On the demo, {arguments[0]}: {time_command(directory, arguments)[0]:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="of the commands, `review` and `demo`")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as temporary:
        scratch, cells = Path(temporary), {}
        if not only or "demo" in only:
            time_demo(scratch)
        truth = record_scene(Scene(77, 9, PIECE_FRAMES / FPS), [scratch / "piece.mp4"], PIECE_FRAMES, FPS)
        for size in SIZES:
            prepare_results(directory := scratch / f"size {size.scale}", size, scratch / "piece.mp4", truth)
            for name, (arguments, call) in list_steps(size).items():
                if not only or name in (*only, "import"):
                    timing = *time_command(directory / "command", arguments), time_call(directory / "python", call)
                    cells.setdefault(name, []).append(timing)
            cells.setdefault("review", []).append(time_review(directory / "command"))
    print("| | Command, s | Python, s | Memory, MB |\n|---|--:|--:|--:|")
    for name, (small, large) in cells.items():
        pairs = (f"{small[index]:.{digits}f} → {large[index]:.{digits}f}" for index, digits in ((0, 1), (2, 2), (1, 0)))
        print(f"| `{name}` |", " | ".join(pairs), "|")


if __name__ == "__main__":
    main()
