import json
import subprocess
import sys

import pytest

from tests.support.archives import run_command


def test_help_imports_no_heavy_library():
    probe = "import sys, fishray.cli.main; print({'numpy', 'pyarrow', 'pydantic', 'ray', 'torch'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


def test_commands_without_a_network_import_neither_torch_nor_ray():
    names = "compare, dataset, evaluate, export_coco, import_csv, query, render, report, status, track"
    probe = f"import sys; from fishray import {names}; print({{'ray', 'torch'}} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "exit_status", "message"),
    [
        (["run", ".", "--out", "r"], 2, "--model"),
        (["run", ".", "--out", "r", "--model", "starter"], 1, "holds no videos"),
        (["run", "nowhere", "--out", "r", "--model", "starter"], 1, "nowhere: no such file or directory"),
        (["run", ".", "--out", "r", "--model", "yolo11n.pt"], 1, "yolo11n.pt: no such model file"),
        (["run", ".", "--out", "r", "--model", "starter", "--set", "detect.fsp=5"], 2, "nearest is 'detect.fps'"),
        (["status", "."], 1, "not a results directory"),
    ],
)
def test_invalid_input_prints_an_error_and_writes_nothing(tmp_path, arguments, exit_status, message):
    process = run_command(*arguments, cwd=tmp_path)

    assert process.returncode == exit_status
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


def test_model_prints_the_papers_size():
    model_info = json.loads(run_command("model", "fishdet-xr-s", "--json").stdout)

    assert round(model_info["parameters"] / 1e6, 2) == 10.13
    assert model_info["gflops"] == pytest.approx(30.5, abs=0.2)


def test_status_as_json(looped_results):
    summary = json.loads(run_command("status", looped_results, "--json").stdout)

    assert list(summary) == ["folder", "videos", "deployments", "counts", "last_run", "errors", "models"]
    assert [video["frames_analysed"] for video in summary["videos"]] == [12, 20, 20]
