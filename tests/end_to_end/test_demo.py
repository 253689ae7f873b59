"""The demo as a new user runs it: with an empty cache and a default environment, and under strace if available."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from fishray.environment import OFFLINE_ENVIRONMENT
from tests.support.archives import build_command

# In a network namespace with only loopback, an outbound connection appears in the trace and cannot leave.
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c"]
TRACE = "strace -f -qq --seccomp-bpf -e signal=none -e trace=connect,bind,sendto,sendmsg,sendmmsg -o trace"


def can_trace():
    has_tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    return (
        has_tools
        and subprocess.run([*ISOLATED, "ip link set lo up && strace true"], capture_output=True).returncode == 0
    )


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    (directory / "home").mkdir()
    removed_variables = {
        *OFFLINE_ENVIRONMENT,
        "YOLO_CONFIG_DIR",
        "CI",
        "XDG_CACHE_HOME",
        "FISHRAY_CACHE",
    }  # CI silences some libraries
    environment = {
        k: v for k, v in os.environ.items() if k not in removed_variables and not k.startswith(("RAY_", "AWS_"))
    }
    command = build_command("demo")
    if can_trace():
        command = [*ISOLATED, f"ip link set lo up && {TRACE} {shlex.join(command)}"]
    process = subprocess.run(
        command,
        cwd=directory,
        env=environment | {"HOME": str(directory / "home")},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    return directory, process


def test_the_demo_finds_its_true_counts_and_shows_no_logs(demo):
    _, process = demo
    rows = re.findall(r"fish +(\d+) +(\d+) +(\d+) +(\d+)", process.stdout)

    assert "synthetic" in process.stdout
    assert Path(process.stdout.split()[-1]).read_text().startswith("<!doctype html>")
    assert len(rows) == 3
    assert ("0", "0", "0", "0") in rows
    assert all(abs(int(row[column]) - int(row[column + 2])) <= 1 for row in rows for column in (0, 1))
    activities = ("Scanning", "Detecting", "Tracking", "Counting", "Embedding", "Classifying", "changed classify.")
    assert all(line.startswith(activities) for line in process.stderr.splitlines())


def test_the_demo_finds_the_true_max_n_of_its_species(demo):
    rows = re.findall(r"(Anthias|Sergeant|Snapper) +(\d+|–) +(\d+)", demo[1].stdout)

    assert len(rows) == 6
    assert len({name for name, max_n, true_max_n in rows if max_n == true_max_n}) == 3
    assert all(abs(int(max_n.replace("–", "0")) - int(true_max_n)) <= 1 for _, max_n, true_max_n in rows)


def test_the_demo_writes_only_its_cache_to_the_home_directory(demo):
    directory, _ = demo

    assert {file.relative_to(directory / "home").parts[:2] for file in directory.glob("home/*/*")} == {
        (".cache", "fishray")
    }


@pytest.mark.skipif(not can_trace(), reason="needs strace, ip and a network namespace")
def test_every_traced_address_is_loopback(demo):
    trace = (demo[0] / "trace").read_text(errors="replace")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace))

    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace
