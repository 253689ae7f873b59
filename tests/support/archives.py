"""A small synthetic archive, and helpers that run the pipeline and compare results."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fishray.cluster.executor import Executor
from fishray.cluster.resources import Node
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene

FAST_OVERRIDES = {"detect.image_size": 288}
FAST_ARGUMENTS = ["--model", "starter", "--set", "detect.image_size=288"]
TABLES = ("videos", "frames", "detections", "tracks", "track_summaries", "deployments", "counts")
TABLES += ("frame_counts", "time_bins", "crossings", "groups")
FPS, SIZE = 10, (384, 216)


@dataclass
class SyntheticArchive:
    directory: Path
    reef_truth: list


def draw_archive(directory):
    """One recording of three fish in two chapters, and one of empty water."""
    chapters = [directory / "reef" / f"GX0{chapter}0001.MP4" for chapter in (1, 2)]
    truth = record_scene(Scene(seed=4, fish_count=3, duration_s=4, size=SIZE), chapters, 20, FPS)
    record_scene(Scene(seed=5, fish_count=0, duration_s=1, size=SIZE), [directory / "leer Wasser é.mp4"], 12, FPS)
    return SyntheticArchive(directory, truth)


def read_result_table(results, name):
    """Concatenate every Parquet file of the table, as a user would."""
    return pa.concat_tables(pq.read_table(file) for file in sorted(Path(results, name).glob("*.parquet")))


def assert_same_tables(results, expected, ignored_columns=("path", "file_stamp")):
    for name in TABLES:
        actual_table, expected_table = (read_result_table(directory, name) for directory in (results, expected))
        columns = [column for column in actual_table.column_names if column not in ignored_columns]
        assert actual_table.select(columns).to_pylist() == expected_table.select(columns).to_pylist(), name


def get_file_mtimes(results):
    return {file: file.stat().st_mtime_ns for file in Path(results).rglob("*.parquet")}


def use_serial_executor(monkeypatch):
    """Run the real stages in this process, without the start-up time of Ray actors."""
    monkeypatch.setattr(Executor, "nodes", [Node(cpus=1)])
    monkeypatch.setattr(Executor, "map_on_pool", lambda self, pool, function, items: map(function, items))
    monkeypatch.setattr(Executor, "stream_rows", stream_rows_serially)


def stream_rows_serially(executor, pool, function, rows, source=None):
    for row in rows:
        yield from map(function, source(row) if source else [row])


def build_command(*arguments):
    return [sys.executable, "-m", "fishray", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=300, **options)
