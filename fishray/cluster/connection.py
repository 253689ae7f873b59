"""Joins a Ray cluster, or starts a private one on loopback."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants, services, utils, worker

from fishray.cluster.isolation import AUTH_ENVIRONMENT, isolate_network, override_attribute, override_environment
from fishray.cluster.sessions import delete_old_sessions, find_log_directory, make_sessions_directory
from fishray.errors import FishrayError

_LOG_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_MAX_START_ATTEMPTS = 3
_START_TIMEOUT_S = 180  # for each of Ray's processes
_KILL_TIMEOUT_S = 30
# Only the dashboard reads metrics and task events, and a private cluster has none.
_DISABLED_REPORTS = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
# Defaults for a machine under load. A variable that the user has set takes precedence.
_LOAD_TOLERANCE = {
    "RAY_worker_niceness": "0",  # At Ray's default of 15, an actor gets 3% of a core that another process uses.
    "RAY_gcs_server_port_wait_time_s": str(_START_TIMEOUT_S),
    "RAY_agent_register_timeout_ms": str(_START_TIMEOUT_S * 1000),
    "RAY_worker_register_timeout_seconds": str(_START_TIMEOUT_S),
    "RAY_health_check_failure_threshold": "60",
}


@contextlib.contextmanager
def connect_ray(address: str | None) -> Iterator[None]:
    """Connect to `address` or `RAY_ADDRESS`. If both are unset, start a private cluster.

    The process keeps its signal handlers. An exception that a handler raises during a private cluster's start must
    not derive from `Exception`, because that counts as a failed attempt.
    """
    if ray.is_initialized():  # The calling program owns this connection.
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(_filter_cluster_errors())
        if address := address or os.environ.get("RAY_ADDRESS"):
            stack.callback(ray.shutdown)
            _join_cluster(address)
        else:
            stack.enter_context(override_environment(AUTH_ENVIRONMENT))
            temporary_home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.callback(_stop_private_cluster, temporary_home)
            _start_private_cluster(temporary_home)
        yield


def _filter_cluster_errors() -> contextlib.AbstractContextManager:
    """Move the errors that Ray prints from stdout to stderr, and drop those about the actors of a cancelled pool."""
    print_message = worker.print_to_stdstream

    def print_filtered(message: dict[str, Any], ignore_prefix: bool) -> None:
        if not any("killed by `ray.kill`" in line for line in message["lines"]):
            print_message(message | {"is_err": True}, ignore_prefix)

    return override_attribute(worker, "print_to_stdstream", print_filtered)


def _join_cluster(address: str) -> None:
    try:
        _init_ray(address=address)
    except (ConnectionError, ValueError) as error:
        raise FishrayError(f"cannot join the Ray cluster at {address}: {error}") from error


def _init_ray(**options: Any) -> None:
    """Call `ray.init` without its SIGTERM handlers: the Python one exits, and the native one aborts 3 s later."""
    with (
        override_attribute(utils, "set_sigterm_handler", lambda handler: None),
        override_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        ray.init(**options, **_LOG_OPTIONS)


def _start_private_cluster(temporary_home: Path) -> None:
    sessions_directory = make_sessions_directory()
    delete_old_sessions(sessions_directory)
    variables = {name: os.environ.get(name, value) for name, value in _LOAD_TOLERANCE.items()} | _DISABLED_REPORTS
    for attempt in range(1, _MAX_START_ATTEMPTS + 1):
        try:
            with (
                isolate_network(temporary_home),
                override_environment(variables),
                _block_sigterm(),
                _extend_raylet_timeout(temporary_home),
            ):
                _init_ray(address="local", include_dashboard=False, _temp_dir=str(sessions_directory))
            return
        except Exception as error:  # Ray raises plain `Exception` for some timeouts.
            _stop_private_cluster(temporary_home)
            if attempt == _MAX_START_ATTEMPTS:
                cause = str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
                log_directory = find_log_directory(sessions_directory)
                raise FishrayError(
                    f"Ray did not start in {attempt} attempts: {cause}; its logs are in {log_directory}"
                ) from error


@contextlib.contextmanager
def _block_sigterm() -> Iterator[None]:
    """Block SIGTERM in this thread, so that the processes that it starts inherit the mask.

    `timeout`, systemd and Slurm signal every process of a job, and the driver needs the cluster to finish its work.
    Linux kills the cluster if the driver dies. On other systems Ray needs SIGTERM for that.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


def _extend_raylet_timeout(temporary_home: Path) -> contextlib.AbstractContextManager:
    """Wait `_START_TIMEOUT_S` for a live raylet to register. Ray waits a fixed 30 s, even for one that has exited."""
    get_node = services.get_node

    def wait_for_node(*arguments: Any) -> Any:
        deadline = time.monotonic() + _START_TIMEOUT_S
        raylets = [process for process in _list_daemons(temporary_home) if process.info["name"].startswith("raylet")]
        while time.monotonic() < deadline:
            if not any(map(_is_alive, raylets)):
                raise ChildProcessError("the raylet process exited")
            with contextlib.suppress(RuntimeError):  # The raylet has not registered yet.
                return get_node(*arguments)
            time.sleep(0.1)
        raise TimeoutError(f"the raylet process did not register within {_START_TIMEOUT_S} s")

    return override_attribute(services, "get_node", wait_for_node)


def _stop_private_cluster(temporary_home: Path) -> None:
    """Disconnect, and kill the cluster's processes. After a failed start Ray has no record of them."""
    # Detach the node, or `ray.shutdown` sends the blocked SIGTERM to each daemon and waits 1 s for it.
    node, worker._global_node = worker._global_node, None
    try:
        ray.shutdown()
    finally:
        deadline = time.monotonic() + _KILL_TIMEOUT_S
        while (daemons := _list_daemons(temporary_home)) and time.monotonic() < deadline:
            _kill_process_trees(daemons, deadline)
    if node:
        node.destroy_external_storage()
        node.kill_all_processes(check_alive=False)


def _list_daemons(temporary_home: Path) -> list[psutil.Process]:
    """Identify this cluster's daemons by their HOME, which also finds those whose parent has exited."""
    daemons = []
    for process in psutil.process_iter(["name", "cmdline"]):
        with contextlib.suppress(psutil.Error):
            is_ray = any(ray.__path__[0] in argument for argument in process.info["cmdline"] or ())
            if is_ray and process.pid != os.getpid() and process.environ().get("HOME") == str(temporary_home):
                daemons.append(process)
    return daemons


def _kill_process_trees(roots: list[psutil.Process], deadline: float) -> None:
    processes = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            root.suspend()  # prevents a new child between the listing and the kill
            processes += root.children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    psutil.wait_procs(roots, timeout=0)  # reaps the children of this process


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
