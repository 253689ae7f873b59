"""`run` on real Ray."""

import os
import signal
import subprocess
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import fishray
from fishray.schemas import SCHEMAS
from tests.support.archives import (
    FAST_ARGUMENTS,
    FAST_OVERRIDES,
    FPS,
    TABLES,
    assert_same_tables,
    build_command,
    get_file_mtimes,
    read_result_table,
    run_command,
)


def test_counts_equal_the_ground_truth(drawn_archive, looped_results):
    counts = {row["deployment"]: row for row in read_result_table(looped_results, "counts").to_pylist()}
    true_max_n = max(Counter(box.frame for box in drawn_archive.reef_truth).values())

    assert (counts["reef/GX0001"]["max_n"], counts["reef/GX0001"]["track_count"]) == (true_max_n, 3)
    assert counts["reef/GX0001"]["effort_s"] == pytest.approx(4)
    empty = counts["leer Wasser é"]
    assert (empty["max_n"], empty["track_count"], empty["first_seen_s"], empty["complete"]) == (0, 0, None, True)


def test_tracks_match_the_fish_across_chapters(drawn_archive, looped_results):
    rows = read_result_table(looped_results, "tracks").to_pylist()
    matches = set()
    for row in rows:
        truth = [box for box in drawn_archive.reef_truth if box.frame == round(row["sequence_time_s"] * FPS)]
        errors = [np.abs(np.subtract(box.corners, [row[c] for c in ("x1", "y1", "x2", "y2")])).max() for box in truth]
        if min(errors) < 6:
            matches.add((truth[np.argmin(errors)].track_id, row["track_id"], row["video_id"], row["frame"]))

    assert len(matches) > 0.85 * max(len(rows), len(drawn_archive.reef_truth))
    assert len({entry[:2] for entry in matches}) == 3
    assert len({entry[:3] for entry in matches}) == 6


def test_files_have_the_published_schemas(looped_results):
    assert all(read_result_table(looped_results, name).schema.equals(SCHEMAS[name]) for name in TABLES)


@pytest.mark.parametrize(
    "cluster_overrides",
    [
        {"cluster.workers": 1},
        {"cluster.workers": 2, "cluster.segment_s": 0.3, "cluster.min_work_s": 0},
    ],
)
def test_ray_equals_the_serial_executor(ray_cluster, drawn_archive, looped_results, tmp_path, cluster_overrides):
    summary = fishray.run(drawn_archive.directory, tmp_path, "starter", overrides=FAST_OVERRIDES | cluster_overrides)

    assert summary.exit_status == 0
    assert_same_tables(tmp_path, looped_results, ignored_columns=())


def test_a_killed_run_resumes(drawn_archive, looped_results, tmp_path):
    arguments = ["run", drawn_archive.directory, "--out", tmp_path, *FAST_ARGUMENTS]
    segment_directory = tmp_path / "_work" / "segments"
    with subprocess.Popen(
        build_command(*arguments, "--set", "cluster.segment_s=0.2"), stderr=subprocess.DEVNULL
    ) as first_run:
        while len(list(segment_directory.glob("*.parquet"))) < 3:
            assert first_run.poll() is None
            time.sleep(0.01)
        processes = [psutil.Process(first_run.pid), *psutil.Process(first_run.pid).children(recursive=True)]
        for process in processes:
            if process.is_running():
                os.kill(process.pid, signal.SIGKILL)
    frames_done = sum(
        int(p.stem.split("-")[2]) - int(p.stem.split("-")[1]) for p in segment_directory.glob("*.parquet")
    )
    assert {video.status for video in fishray.status(tmp_path).videos} == {"pending"}
    assert fishray.status(tmp_path).last_run.outcome == "killed"

    second_run = run_command(*arguments)

    assert second_run.returncode == 0, second_run.stderr
    assert f"Detecting: {52 - frames_done}/{52 - frames_done} frames" in second_run.stderr
    assert_same_tables(tmp_path, looped_results)
    assert {file.parent.name for file in (tmp_path / "_work").rglob("*") if file.is_file()} == {"indexes"}


def test_a_second_run_does_nothing(drawn_archive, looped_results):
    before = get_file_mtimes(looped_results)

    second_run = run_command("run", drawn_archive.directory, "--out", looped_results, *FAST_ARGUMENTS)

    assert (second_run.returncode, second_run.stderr) == (0, "")
    assert "reef/GX0001" in second_run.stdout
    assert get_file_mtimes(looped_results) == before
