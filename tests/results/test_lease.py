import contextlib
import errno
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fishray.errors import FishrayError
from fishray.results import lease
from fishray.results.lease import EXPIRY_S, acquire_lease, get_lease_holder
from fishray.results.store import Results

REMOTE_RECORD = {"host": "elsewhere", "pid": 1, "since": 0}


@pytest.fixture(params=["tmp_path", "s3_bucket"])
def results(request):
    return Results(request.getfixturevalue(request.param))


def write_remote_lease(results, content=None):
    file = results.work_directory / "lease" / "remote.json"
    file.write(json.dumps(REMOTE_RECORD).encode() if content is None else content)
    return file


def list_lease_files(results):
    return [file for file, _ in (results.work_directory / "lease").iter_children()]


def shift_host_clock(monkeypatch, offset_s):
    """Shift this process's wall clock. The kernel and the S3 server keep the real time."""
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + offset_s)


def test_a_host_with_a_fast_clock_does_not_take_a_live_lease(results, monkeypatch):
    remote_lease = write_remote_lease(results)
    shift_host_clock(monkeypatch, 180)

    with pytest.raises(FishrayError, match="in use by process 1 on elsewhere"), acquire_lease(results):
        pass

    assert get_lease_holder(results) == "process 1 on elsewhere"
    assert list_lease_files(results) == [remote_lease]


def test_a_host_with_a_slow_clock_takes_an_expired_lease(results, monkeypatch):
    remote_lease = write_remote_lease(results)
    monkeypatch.setattr(lease, "EXPIRY_S", 1)  # An S3 object's modification time cannot be set.
    time.sleep(2.1)
    shift_host_clock(monkeypatch, -180)

    assert get_lease_holder(results) is None
    with acquire_lease(results):
        assert not remote_lease.exists()


@pytest.mark.parametrize(
    "content",
    [b"", b'{"host": "elsewh', b"\xff\x00" * 20, b"[]", b"{}", json.dumps(REMOTE_RECORD | {"pid": -1}).encode()],
)
def test_a_damaged_lease_file_has_no_effect(results, content, monkeypatch):
    write_remote_lease(results, content)

    assert get_lease_holder(results) is None
    with acquire_lease(results):
        assert len(list_lease_files(results)) == 1
        write_remote_lease(results, content)
        shift_host_clock(monkeypatch, EXPIRY_S)  # makes the next write check the ownership
        results.write_rows("videos", [], {})


def test_a_reader_makes_one_listing_if_there_is_no_lease_and_never_writes_to_s3(s3_bucket, s3_server):
    results, methods = Results(s3_bucket), []
    results.write_rows("videos", [], {})
    s3_server.drops = lambda request: methods.append(request.split()[0])
    list_lease_files(results)
    listing_methods = methods.copy()
    methods.clear()

    assert get_lease_holder(results) is None
    assert methods == listing_methods != []

    write_remote_lease(results)
    methods.clear()

    assert get_lease_holder(results) == "process 1 on elsewhere"
    assert set(methods) <= {b"GET", b"HEAD"}


def test_on_a_read_only_disk_a_reader_sees_the_holder_and_a_writer_fails(tmp_path, monkeypatch):
    def reject_write(**_):  # File permissions do not restrict root.
        raise OSError(errno.EROFS, "Read-only file system")

    write_remote_lease(results := Results(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", reject_write)

    assert get_lease_holder(results) == "process 1 on elsewhere"
    with pytest.raises(FishrayError, match=r"cannot be written.*Read-only"), acquire_lease(results):
        pass


def test_a_run_that_lost_its_lease_while_suspended_cannot_write(tmp_path, monkeypatch):
    suspended = Results(tmp_path)
    with acquire_lease(suspended):
        (file,) = list_lease_files(suspended)
        os.utime(file.url, (0, time.time() - 2 * EXPIRY_S))
        shift_host_clock(monkeypatch, 2 * EXPIRY_S)
        with acquire_lease(Results(tmp_path)):
            pass

        with pytest.raises(FishrayError, match=r"was lost to another run: no heartbeat for \d+ s \(limit 120 s\)"):
            suspended.write_rows("videos", [], {})


def test_the_heartbeat_detects_a_takeover_after_its_file_was_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.5)
    with acquire_lease(results := Results(tmp_path)):
        (file,) = list_lease_files(results)
        write_remote_lease(results)

        with pytest.raises(FishrayError, match="lost to another run: process 1 on elsewhere holds it"):
            for _ in range(200):
                file.delete()
                time.sleep(0.05)
                results.confirm_lease()


def test_another_hosts_lease_holds_until_it_expires(tmp_path):
    results = Results(tmp_path)
    remote_lease = results.work_directory / "lease" / "remote.json"
    remote_lease.write(json.dumps({"host": "elsewhere", "pid": 1, "since": 0}).encode())
    with pytest.raises(FishrayError, match="in use by process 1 on elsewhere"), acquire_lease(results):
        pass

    os.utime(remote_lease.url, (0, time.time() - EXPIRY_S - 1))

    with acquire_lease(results):
        assert not remote_lease.exists()
    assert not list((results.work_directory / "lease").iter_children())


@pytest.mark.parametrize("storage", ["tmp_path", "s3_bucket"])
def test_concurrent_writers_hold_the_lease_one_at_a_time(request, storage):
    path, active_writers, writer_counts = request.getfixturevalue(storage), [], []

    def try_to_run(_):
        with contextlib.suppress(FishrayError), acquire_lease(Results(path)):
            active_writers.append(1)
            time.sleep(0.3)
            writer_counts.append(len(active_writers))
            active_writers.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(try_to_run, range(4)))

    assert set(writer_counts) == {1}
