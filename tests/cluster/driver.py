"""Driver programs that `test_lifecycle.py` runs as subprocesses. Each prints its observations as lines of JSON."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

from fishray.cluster.executor import Executor
from fishray.cluster.resources import ActorPoolConfig
from fishray.errors import FishrayError
from fishray.settings import ClusterSettings


class StopRequested(BaseException):
    pass


# The items of each pool, and the exception of its handler. Item 0 returns at once and item 1 blocks.
INTERRUPTED_POOLS = [([1], RuntimeError), ([0, 0, 1], StopRequested), ([1], StopRequested)]


def print_json(**values):
    os.write(sys.stdout.fileno(), f"{json.dumps(values)}\n".encode())


def raise_on_sigterm(exception_type):
    def raise_exception(*_):
        raise exception_type

    signal.signal(signal.SIGTERM, raise_exception)


def list_live_pids(processes):
    pids = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                pids.append(process.pid)
    return pids


def list_descendants():
    return psutil.Process().children(recursive=True)


def wait_for_raylet_agents():
    """Return the raylet as soon as it has a child, which is before it registers."""
    while True:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() == "raylet" and child.children():
                    return child
        time.sleep(0.01)


def map_until_signalled(pid_file):
    """Run each pool of `INTERRUPTED_POOLS` until SIGTERM, then use the executor again."""

    def block_on_positive(item):
        if item:
            Path(pid_file).write_text(str(os.getpid()))
            time.sleep(600)

    with Executor(ClusterSettings()) as executor:
        for items, exception_type in INTERRUPTED_POOLS:
            raise_on_sigterm(exception_type)
            try:
                for _ in executor.map_on_pool(ActorPoolConfig(1), block_on_positive, items):
                    print_json(event="result")
            except exception_type as error:
                print_json(event="interrupted", is_unchanged=type(error) is exception_type and not error.__cause__)
        all_cpus = ActorPoolConfig(1, cpus=executor.nodes[0].cpus)
        results = list(executor.map_on_pool(all_cpus, abs, [-1]))
        processes = list_descendants()
    with contextlib.suppress(StopRequested):  # The handler outlives the connection.
        signal.raise_signal(signal.SIGTERM)
        sys.exit("the SIGTERM handler did not run")
    print_json(results=results, surviving_pids=list_live_pids(processes))


def start_with_raylet_crash():
    first_attempt = []

    def kill_first_raylet():
        raylet = wait_for_raylet_agents()
        raylet.suspend()
        first_attempt.extend(list_descendants())
        raylet.kill()

    threading.Thread(target=kill_first_raylet, daemon=True).start()
    with Executor(ClusterSettings()) as executor:
        assert executor.nodes
        surviving_pids = list_live_pids(first_attempt)
        results = list(executor.map_on_pool(ActorPoolConfig(1), abs, [-1]))
    print_json(first_attempt_size=len(first_attempt), surviving_pids=surviving_pids, results=results)


def start_with_sigterm():
    processes = []

    def send_sigterm():
        wait_for_raylet_agents()
        processes.extend(list_descendants())
        os.kill(os.getpid(), signal.SIGTERM)

    raise_on_sigterm(StopRequested)
    threading.Thread(target=send_sigterm, daemon=True).start()
    try:
        with Executor(ClusterSettings()) as executor:
            print_json(node_count=len(executor.nodes))
    except StopRequested:
        print_json(surviving_pids=list_live_pids(processes + list_descendants()))


def start_and_report_error():
    from ray._private import node

    wait_for_port = node.wait_for_persisted_port

    def wait_for_absent_port(session_directory, node_id, _, **options):
        """A timeout of 0 alone would race with the server, which writes its log and its port."""
        while not Path(session_directory, "logs/gcs_server.out").exists():
            time.sleep(0.01)
        return wait_for_port(session_directory, node_id, "absent_port", **options)

    node.wait_for_persisted_port = wait_for_absent_port
    try:
        with Executor(ClusterSettings()) as executor:
            print_json(node_count=len(executor.nodes))
    except FishrayError as error:
        print_json(error=str(error), surviving_pids=list_live_pids(list_descendants()))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
