"""A search on a `ray start` cluster: joined by address, killed, and resumed with `ray job submit`."""

import contextlib
import http.server
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest

import fishray
from tests.support.archives import build_command
from tests.support.s3 import find_free_ports
from tests.support.tuning_sequences import import_tanks, patch_search_in_process

JOBS = Path(__file__).parents[2] / "jobs"
BIN = Path(sys.executable).parent


@contextlib.contextmanager
def start_process(arguments, environment):
    process = psutil.Popen(arguments, env=environment, stdout=subprocess.DEVNULL)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.wait()


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def report_sink():
    """A head node posts one report even with usage statistics disabled. This loopback server rejects it."""
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def head(report_sink):
    port, dashboard, agent = find_free_ports(3)
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as home:  # a short path: Unix socket paths are limited in length
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # disables Ray's cloud metadata probes
        environment = os.environ | {
            "HOME": home,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_REPORT_URL": report_sink,
        }
        arguments = [BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}"]
        arguments += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}", f"--temp-dir={home}"]
        arguments += ["--num-cpus=1", "--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        with start_process(arguments, environment) as process:
            wait_until(lambda: is_port_open(dashboard) and is_port_open(agent), process)
            yield SimpleNamespace(address=f"127.0.0.1:{port}", url=f"http://127.0.0.1:{dashboard}", env=environment)


def test_a_killed_search_is_finished_by_a_submitted_job(head, tmp_path, monkeypatch):
    results, out = import_tanks(tmp_path), tmp_path / "tuned"
    first = build_command("tune", results, "--out", out, "--config", JOBS / "tune.yaml", "--address", head.address)
    with start_process(first, head.env) as process:
        wait_until(lambda: len(list(out.glob("_work/scores/*/*.parquet"))) >= 3, process)
    stored_count = sum(pq.read_metadata(file).num_rows for file in out.glob("_work/scores/*/*.parquet"))
    assert not (out / "best.yaml").exists()

    submit = [BIN / "ray", "job", "submit", "--address", head.url, "--working-dir", JOBS, "--"]
    submit += ["python", "submit_tune.py", results, "--out", out, "--config", "tune.yaml"]
    job = subprocess.run(submit, env=head.env, capture_output=True, text=True, timeout=300)

    assert job.returncode == 0, job.stdout + job.stderr
    patch_search_in_process(monkeypatch)
    uninterrupted = fishray.tune(results, tmp_path / "uninterrupted", config=JOBS / "tune.yaml")
    assert f"1,048 candidates, {uninterrupted.scored - stored_count:,} new" in job.stdout
    assert pq.read_table(out / "trials.parquet") == pq.read_table(tmp_path / "uninterrupted/trials.parquet")
    assert (out / "best.yaml").read_text() == (tmp_path / "uninterrupted/best.yaml").read_text()
