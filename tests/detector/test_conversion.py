"""Error messages of a failed conversion for OpenVINO."""

import re
from pathlib import Path

import pytest
import torch

from fishray.detector.architectures.builder import build_architecture_config, build_network
from fishray.detector.loading import convert_cached, fetch_model, prepare_model
from fishray.errors import FishrayError


def read_log(error):
    return Path(re.fullmatch(r".* \(full log: (.+)\)", str(error))[1]).read_text()


def test_a_failed_export_gives_one_line_with_the_cause_and_the_path_of_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("FISHRAY_CACHE", str(tmp_path))
    network = build_network(build_architecture_config("yolo11n"), ["fish"])
    network.model[0].conv = torch.nn.Conv2d(4, 16, 3, 2, 1, bias=False)  # loads, but rejects RGB input
    torch.save({"model": network}, tmp_path / "four-channels.pt")

    with pytest.raises(FishrayError, match=r"four-channels\.pt: conversion for OpenVINO failed: .*channels") as raised:
        prepare_model(fetch_model(str(tmp_path / "four-channels.pt")))

    assert len(str(raised.value).splitlines()) == 1
    assert "Traceback" in read_log(raised.value)


def test_a_converter_that_cannot_start_gives_its_exit_status_and_last_line(tmp_path, monkeypatch):
    monkeypatch.setenv("FISHRAY_CACHE", str(tmp_path))

    with pytest.raises(FishrayError, match=r"starter: .* exited with status 1\. .*No module named absent") as raised:
        convert_cached(fetch_model("starter"), "absent", 1)

    assert "No module named absent" in read_log(raised.value)
