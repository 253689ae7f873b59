"""Starts, signals and stops real private clusters, each with its driver in a subprocess."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from fishray.cluster.sessions import KEPT_SESSION_COUNT, delete_old_sessions, make_sessions_directory
from fishray.errors import FishrayError
from tests.cluster.driver import INTERRUPTED_POOLS, list_live_pids


@pytest.fixture
def ray_tmpdir(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as directory:  # `tmp_path` is too long for a socket
        monkeypatch.setenv("RAY_TMPDIR", directory)
        yield Path(directory)


@contextlib.contextmanager
def start_driver(*arguments):
    command = [sys.executable, "-m", "tests.cluster.driver", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as driver:
        try:
            yield driver
        finally:
            driver.kill()


def read_event(driver):
    line = driver.stdout.readline()
    assert line.startswith("{"), line or f"exit status {driver.wait()}: {driver.stderr.read()}"
    return json.loads(line)


def read_final_report(driver):
    stdout, stderr = driver.communicate(timeout=240)
    # Ray Data logs a harmless line about "constructor arguments" for its first actor.
    assert [line for line in stderr.splitlines() if "constructor arguments" not in line] == []
    assert driver.returncode == 0
    return json.loads(stdout)


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_blocked_actor(driver, pid_file):
    wait_until(lambda: pid_file.read_text() or driver.poll() is not None, 240)
    assert driver.poll() is None, driver.stderr.read()
    actor = psutil.Process(int(pid_file.read_text()))
    pid_file.write_text("")
    return actor


def signal_process_tree(pid, signal_number):
    """Signal every process of a job, as systemd and Slurm do."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def test_sigterm_interrupts_a_pool_and_the_executor_remains_usable(ray_tmpdir, tmp_path):
    (pid_file := tmp_path / "pid").touch()
    with start_driver("map_until_signalled", pid_file) as driver:
        for (items, _), send_signal in zip(INTERRUPTED_POOLS, [os.kill, os.killpg, signal_process_tree], strict=True):
            actor = wait_for_blocked_actor(driver, pid_file)
            for _ in range(items.count(0)):
                assert read_event(driver) == {"event": "result"}
            sent_at = time.monotonic()

            send_signal(driver.pid, signal.SIGTERM)

            assert read_event(driver) == {"event": "interrupted", "is_unchanged": True}
            assert time.monotonic() - sent_at < 2
            wait_until(lambda actor=actor: not list_live_pids([actor]), 2)

        assert read_final_report(driver) == {"results": [1], "surviving_pids": []}


def test_actors_and_daemons_exit_when_the_driver_is_killed(ray_tmpdir, tmp_path):
    (pid_file := tmp_path / "pid").touch()
    with start_driver("map_until_signalled", pid_file) as driver:
        wait_for_blocked_actor(driver, pid_file)
        processes = psutil.Process(driver.pid).children(recursive=True)
        # Ray's two agents exit a minute later, when their report of the raylet's death times out.
        non_agents = [process for process in processes if "Agent" not in "".join(process.cmdline()[:1])]

        driver.kill()

        try:
            wait_until(lambda: not list_live_pids(non_agents), 30)
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def test_sigterm_during_the_start_is_not_retried_and_leaves_no_process(ray_tmpdir):
    with start_driver("start_with_sigterm") as driver:
        assert read_final_report(driver) == {"surviving_pids": []}


def test_a_failed_start_is_retried_and_leaves_no_process(ray_tmpdir):
    with start_driver("start_with_raylet_crash") as driver:
        report = read_final_report(driver)

    assert report["first_attempt_size"] >= 3
    assert (report["surviving_pids"], report["results"]) == ([], [1])
    assert len(list(make_sessions_directory().glob("session_2*"))) == 2


def test_a_start_that_always_times_out_gives_one_line_and_old_logs_are_deleted(ray_tmpdir, monkeypatch):
    monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", "0")
    old_sessions = make_sessions(make_sessions_directory(), [get_unused_pid()] * (KEPT_SESSION_COUNT + 1))
    other_programs_sessions = make_sessions(ray_tmpdir / "ray", [get_unused_pid()] * (KEPT_SESSION_COUNT + 1))

    with start_driver("start_and_report_error") as driver:
        report = read_final_report(driver)

    cause, _, log_directory = report["error"].partition("; its logs are in ")
    assert cause.startswith("Ray did not start in 3 attempts: ")
    assert "Timed out" in cause
    assert "\n" not in report["error"]
    assert Path(log_directory, "gcs_server.out").exists()
    assert report["surviving_pids"] == []
    assert [session for session in old_sessions if session.exists()] == old_sessions[1:]
    assert all(session.exists() for session in other_programs_sessions)


def get_unused_pid():
    return next(pid for pid in range(4_000_000, 0, -1) if not psutil.pid_exists(pid))


def make_sessions(directory, pids):
    sessions = [directory / f"session_2020-01-01_00-00-{index:02}_000000_{pid}" for index, pid in enumerate(pids)]
    for session in sessions:
        (session / "logs").mkdir(parents=True)
    return sessions


def test_live_sessions_and_unrelated_directories_are_kept(tmp_path):
    pids = [os.getppid(), os.getpid(), *[get_unused_pid()] * (KEPT_SESSION_COUNT + 1)]
    live_session, _, _, *latest_sessions = make_sessions(tmp_path, pids)
    (unrelated := tmp_path / "session_0_notes").mkdir()

    delete_old_sessions(tmp_path)

    assert set(tmp_path.iterdir()) == {live_session, unrelated, *latest_sessions}


def test_a_temporary_directory_that_is_too_long_for_sockets_is_not_used(ray_tmpdir, monkeypatch):
    assert make_sessions_directory() == ray_tmpdir / f"fishray-{os.getuid()}" / "ray"
    assert make_sessions_directory().parent.stat().st_mode & 0o777 == 0o700

    monkeypatch.setenv("RAY_TMPDIR", str(ray_tmpdir / ("x" * 30)))

    assert make_sessions_directory() == Path(f"/tmp/fishray-{os.getuid()}/ray")


def test_a_symbolic_link_is_rejected_as_the_sessions_directory(ray_tmpdir, tmp_path):
    (ray_tmpdir / f"fishray-{os.getuid()}").symlink_to(tmp_path)

    with pytest.raises(FishrayError, match=r"symbolic link.*set RAY_TMPDIR"):
        make_sessions_directory()
