"""No damaged file, failed start or signal spoils a finished results directory."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import fishray
from fishray.errors import FishrayError
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from fishray.tracking.tracker import track_animals_and_scenery
from tests.end_to_end.surveys import CHAPTER_1, EMPTY, REEF, get_max_n
from tests.support.archives import (
    assert_same_tables,
    build_command,
    read_result_table,
)
from tests.support.clips import write_clip


def test_damaged_detections_block_no_other_sequence_and_are_detected_again(survey, looped_results):
    Path(Results(survey.results).get_file("detections", EMPTY).url).write_bytes(b"")

    summary = fishray.track(survey.results, tracker="sort")

    assert (summary.exit_status, get_max_n(summary)["leer Wasser é"]) == (3, 0)
    assert Results(survey.results).read_settings("tracks", REEF)["tracker"]["linker"] is None
    with pytest.raises(FishrayError, match=r"leer_Wasser.*detects the video again"):
        fishray.query(survey.results, "SELECT count(*) FROM detections")
    assert (survey.run_pipeline(tracker="linked").exit_status, survey.frames_detected) == (0, 12)
    assert_same_tables(survey.results, looped_results)


def test_a_sequence_that_the_tracker_fails_on_is_null_and_blocks_no_other(survey, monkeypatch):
    def fail_on_three_frames(detections, settings):
        if len(detections.times_s) == 3:
            raise IndexError("a defect")
        return track_animals_and_scenery(detections, settings)

    for name, frames in (("bad.mp4", 3), ("good.mp4", 4)):
        write_clip(survey.videos / name, frames=frames)
    with monkeypatch.context() as patch:
        patch.setattr("fishray.tracking.tracker.track_animals_and_scenery", fail_on_three_frames)
        summary = survey.run_pipeline()

    assert (summary.exit_status, get_max_n(summary)["bad"], survey.counts["good"]["complete"]) == (3, None, True)
    assert "IndexError: a defect" in summary.errors[0]
    assert survey.run_pipeline().exit_status == 0


@pytest.mark.parametrize("table", ["tracks", "track_summaries", "counts", "time_bins", "deployments", "videos"])
@pytest.mark.parametrize("kept_fraction", [None, 0, 0.5])
def test_a_reader_rebuilds_a_missing_or_damaged_derived_file(looped_results, tmp_path, table, kept_fraction):
    results = shutil.copytree(looped_results, tmp_path / "results")
    file = max((results / table).iterdir())
    file.unlink() if kept_fraction is None else os.truncate(file, int(file.stat().st_size * kept_fraction))

    assert len(fishray.query(results, f"FROM {table}")) == len(read_result_table(looped_results, table))
    assert_same_tables(results, looped_results)


def test_a_reader_that_cannot_rebuild_a_file_fails(survey):
    max((survey.results / "tracks").iterdir()).unlink()

    with acquire_lease(Results(survey.results)):
        assert fishray.status(survey.results).exit_status == 3
        assert len(fishray.query(survey.results, "FROM counts")) == 2
        with pytest.raises(FishrayError, match=r"reef_GX0001.*is missing"):
            fishray.query(survey.results, "SELECT count(*) FROM counted_tracks")


def test_empty_run_records_leases_and_checkpoints_have_no_effect(survey, looped_results):
    (survey.results / "_work/lease/old.json").touch()
    for file in [*survey.results.glob("runs/*.json"), *survey.results.glob("_work/indexes/*")]:
        file.write_bytes(b"")

    assert fishray.status(survey.results).exit_status == survey.run_pipeline().exit_status == 0
    assert Path(fishray.report(survey.results)).exists()
    assert_same_tables(survey.results, looped_results)


def test_verify_finds_damage_that_keeps_a_files_size_and_time(survey, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)
    monkeypatch.setattr("tests.support.clips.make_numbered_image", lambda number: np.roll(noise, number**2, 1))
    path = write_clip(survey.videos / "large.mp4", frames=40, options={"qp": "0", "g": "1"})
    survey.run_pipeline()
    assert fishray.status(survey.results, verify=True).errors == []
    detections = Path(Results(survey.results).get_file("detections", CHAPTER_1).url)
    page_offset = pq.read_metadata(detections).row_group(0).column(4).dictionary_page_offset + 60
    for file, offset, size in ((path, path.stat().st_size // 2, 2**16), (detections, page_offset, 4)):
        times_ns = file.stat().st_atime_ns, file.stat().st_mtime_ns
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(bytes(size))
        os.utime(file, ns=times_ns)
    assert survey.run_pipeline().exit_status == 0

    errors = fishray.status(survey.results, verify=True).errors

    assert [(detections.name in error, "large.mp4" in error) for error in errors] == [(True, False), (False, True)]
    survey.run_pipeline()
    assert survey.frames_detected == 20


def test_a_failed_start_leaves_tables_that_agree(survey, monkeypatch):
    def fail_to_start(_):
        raise FishrayError("Ray did not start")

    shutil.copy(write_clip(survey.videos / "new.mp4", frames=3), survey.videos / "reef/GX030001.MP4")
    monkeypatch.setattr("fishray.cluster.executor.Executor.nodes", property(fail_to_start))

    with pytest.raises(FishrayError, match="did not start"):
        survey.run_pipeline()

    counts = read_result_table(survey.results, "counts").to_pylist()
    assert [(row["max_n"], row["complete"]) for row in counts] == [(0, True), (None, False), (3, False)]


def test_sigterm_stops_a_run_on_ray_with_tables_that_agree(survey, tmp_path):
    write_clip(survey.videos / "reef/GX030001.MP4", frames=6000)
    (survey.videos / EMPTY).write_bytes((survey.videos / EMPTY).read_bytes() + b"\0\0\0\x08free")
    command = build_command("run", "--out", survey.results, "--set", "cluster.segment_s=1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while not list(survey.results.glob("_work/segments/*.parquet")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
        process.terminate()
        _, stderr = process.communicate(timeout=120)

    assert (process.returncode, "stopped by SIGTERM" in stderr) == (128 + signal.SIGTERM, True)
    counts = read_result_table(survey.results, "counts").to_pylist()
    assert [(row["max_n"], row["complete"]) for row in counts] == [(0, True), (3, False)]
    summary = fishray.status(survey.results)
    assert (summary.last_run.outcome, summary.last_run.error) == ("stopped", "received SIGTERM")
    assert summary.videos[-1].status == "pending"
