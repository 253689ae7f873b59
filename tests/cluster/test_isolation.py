"""`tests/end_to_end/test_demo.py` traces the system calls of an isolated cluster."""

import os
from pathlib import Path

import pytest
from ray._private import ray_constants

from fishray.cluster import REAL_HOME_VARIABLE
from fishray.cluster.isolation import isolate_network, override_environment


def test_isolation_sets_the_loopback_switches_and_the_bootstrap_file(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)  # the default on Linux
    real_home, environment = str(Path.home()), dict(os.environ)

    with isolate_network(tmp_path):
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert Path("~/ray_bootstrap_config.yaml").expanduser().read_text() == "{}"
        assert (os.environ["HOME"], os.environ[REAL_HOME_VARIABLE]) == (str(tmp_path), real_home)

    assert ray_constants.ENABLE_RAY_CLUSTER is True
    assert dict(os.environ) == environment


def test_overridden_variables_are_restored_after_an_exception(monkeypatch):
    monkeypatch.setenv("FISHRAY_TEST_SET", "before")

    with pytest.raises(ZeroDivisionError), override_environment({"FISHRAY_TEST_SET": "1", "FISHRAY_TEST_UNSET": "0"}):
        int(os.environ["FISHRAY_TEST_SET"]) / int(os.environ["FISHRAY_TEST_UNSET"])

    assert os.environ["FISHRAY_TEST_SET"] == "before"
    assert "FISHRAY_TEST_UNSET" not in os.environ
