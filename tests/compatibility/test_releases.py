"""What earlier releases stored and offered. 0.1.0 is commit 31043b6, and 0.2.0 is d0daf13."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import fishray
from fishray.detector.loading import fetch_model
from tests.compatibility.interface import list_interface
from tests.compatibility.write_fixture import OVERRIDES
from tests.support.archives import get_file_mtimes, read_result_table, use_serial_executor

DIRECTORY = Path(__file__).parent
each_release = pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])


def extract_fixture(version, directory):
    with tarfile.open(DIRECTORY / f"{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / "expected.json").read_text())


def assert_expected_tables(results, expected):
    """Columns that were added since are not compared."""
    for table in ("counts", "labels", "tracks"):
        columns = ", ".join(f'"{name}"' for name in expected[table][0])
        rows = fishray.query(results, f"SELECT {columns} FROM {table} ORDER BY ALL").to_pylist()
        assert rows == expected[table], table


def test_every_released_command_flag_parameter_and_setting_exists():
    released = (DIRECTORY / "0.2.0-interface.txt").read_text().splitlines()

    assert set(released) - set(list_interface()) == set()


@each_release
def test_results_open_with_equal_tables_and_stay_unchanged(version, tmp_path):
    expected = extract_fixture(version, tmp_path)
    mtimes = get_file_mtimes(tmp_path / "results")

    assert_expected_tables(tmp_path / "results", expected)
    assert fishray.status(tmp_path / "results").exit_status == 0
    assert get_file_mtimes(tmp_path / "results") == mtimes


@each_release
def test_tracking_again_gives_equal_tables(version, tmp_path):
    expected = extract_fixture(version, tmp_path)
    fishray.track(tmp_path / "results", tracker="sort")

    fishray.track(tmp_path / "results", tracker="botsort", overrides=OVERRIDES)

    assert_expected_tables(tmp_path / "results", expected)


def test_a_run_resumes_without_detecting_again(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    expected = extract_fixture("0.2.0", tmp_path)
    mtimes = get_file_mtimes(tmp_path / "results/detections")

    summary = fishray.run(tmp_path / "videos", tmp_path / "results", "starter", tracker="botsort", overrides=OVERRIDES)

    assert (summary.exit_status, summary.last_run.videos) == (0, {})
    assert get_file_mtimes(tmp_path / "results/detections") == mtimes
    assert_expected_tables(tmp_path / "results", expected)
    assert "Bream" in {row["class_name"] for row in summary.counts}  # from an edit


@each_release
@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_a_detector_gives_equal_logits(version, name, tmp_path):
    from fishray.detector.serialization import load_model, torch

    expected = extract_fixture(version, tmp_path)["logits"]

    outputs = load_model(tmp_path / name, name).network(torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64))[1]

    assert np.std(expected) > 0.1
    assert outputs["scores"].flatten().tolist() == pytest.approx(expected, abs=1e-3)


def test_an_int8_model_and_a_reid_model_run(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    extract_fixture("0.2.0", tmp_path)
    overrides = {"detect.reid_model": str(tmp_path / "reid.safetensors"), "detect.fps": 2}

    summary = fishray.run(tmp_path / "videos/sand.mp4", tmp_path / "new", tmp_path / "model.int8", overrides=overrides)

    assert (summary.exit_status, list(summary.last_run.frames_by_backend)) == (0, ["openvino int8"])
    assert len(fishray.query(tmp_path / "new", "FROM embeddings"))


def test_a_reid_model_gives_an_equal_embedding(tmp_path):
    from fishray.reid.networks import load_reid_network

    expected = extract_fixture("0.2.0", tmp_path)["embedding"]
    crop = np.arange(32 * 32 * 3).astype(np.uint8).reshape(1, 32, 32, 3)

    embedding = load_reid_network(fetch_model(str(tmp_path / "reid.safetensors"))).embed_crops(crop)[0]

    assert embedding == pytest.approx(expected, abs=1e-4)


def test_a_directory_adopts_the_settings_that_made_it(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    expected = extract_fixture("0.2.0", tmp_path)
    mtimes = get_file_mtimes(tmp_path / "results/detections") | get_file_mtimes(tmp_path / "results/tracks")

    summary = fishray.run(tmp_path / "videos", tmp_path / "results")

    assert (summary.exit_status, summary.last_run.videos) == (0, {})
    assert fishray.config(tmp_path / "results").items() >= (OVERRIDES | {"model": "starter"}).items()
    assert mtimes.items() <= get_file_mtimes(tmp_path / "results").items()
    assert_expected_tables(tmp_path / "results", expected)
    assert {row["model"] for row in summary.counts} == {"starter"}
    assert set(read_result_table(tmp_path / "results", "track_summaries")["static"].to_pylist()) == {False}


def test_tracks_that_a_release_imported_survive_a_run(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    extract_fixture("0.2.0", tmp_path)
    results = fishray.Results(tmp_path / "results")
    tracks = results.read_table("tracks", "reef/GX0001").slice(0, 1)
    results.write_table("tracks", "reef/GX0001", tracks, {"imported_from": "csv"})  # as `import csv` stored them

    fishray.run(tmp_path / "videos", tmp_path / "results")

    assert results.read_table("tracks", "reef/GX0001") == tracks
    assert results.read_table("track_summaries", "reef/GX0001").num_rows == 1
