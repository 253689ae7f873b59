"""Runs the pipeline in a child process that is killed, or gets ENOSPC, at a given write or delete operation."""

import errno
import itertools
import os
import signal
from pathlib import Path

import pytest

import fishray
from fishray.errors import FishrayError
from fishray.storage.location import Location
from tests.support.archives import use_serial_executor


def run_with_injected_failure(failure, failure_index, videos, results, options):
    """`failure` is "kill", "full disk" or None. A complete run exits with its operation count as the status."""
    operation_indices = itertools.count()

    def inject_failure(method):
        def call_method(*arguments):
            index = next(operation_indices)
            if failure == "kill" and index == failure_index:
                os.kill(os.getpid(), signal.SIGKILL)
            if failure == "full disk" and index >= failure_index and method.__name__ != "delete":
                raise OSError(errno.ENOSPC, "No space left on device")
            return method(*arguments)

        return call_method

    monkeypatch = pytest.MonkeyPatch()
    use_serial_executor(monkeypatch)
    for owner, name in ((Location, "write"), (Location, "delete"), (Path, "replace")):  # `replace` is inside a write
        monkeypatch.setattr(owner, name, inject_failure(getattr(owner, name)))
    try:
        fishray.run(videos, results, "starter", **options)
    except (FishrayError, OSError) as error:
        assert "No space left" in str(error)
        os._exit(0)
    os._exit(next(operation_indices))
