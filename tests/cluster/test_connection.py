import contextlib
import ctypes
import ipaddress
import os
from pathlib import Path

import psutil

from fishray.cluster.actor_pool import map_on_actors
from fishray.cluster.executor import Executor
from fishray.cluster.resources import ActorPoolConfig
from fishray.environment import OFFLINE_ENVIRONMENT
from fishray.results.checkpoints import MaxAttemptsExceededError, count_attempt
from fishray.results.store import Results
from fishray.settings import ClusterSettings


def list_ray_daemons():
    # Workers rename themselves, which overwrites the environment that /proc shows. An actor test covers them.
    # `as_dict` gives None for a zombie, which an earlier test may have left.
    commands = {child: child.as_dict(["cmdline"])["cmdline"] or [] for child in psutil.Process().children()}
    return [child for child, command in commands.items() if "/ray/" in " ".join(command)]


def test_every_daemon_has_the_offline_environment(ray_cluster):
    daemons = list_ray_daemons()

    assert {"gcs_server", "raylet"} <= {daemon.name() for daemon in daemons}
    assert "dashboard.py" in {Path(word).name for daemon in daemons for word in daemon.cmdline()}  # sends the probes
    for environment in (daemon.environ() for daemon in daemons):
        assert OFFLINE_ENVIRONMENT.items() <= environment.items()
        assert environment["RAY_AUTH_MODE"] == "token"
        assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()


def test_actors_have_the_offline_environment_and_the_real_home(ray_cluster):
    (environment,) = map_on_actors(lambda _: dict(os.environ), [0], ActorPoolConfig(1))

    assert OFFLINE_ENVIRONMENT.items() <= environment.items()
    assert environment["HOME"] == os.environ["HOME"]


def test_actors_run_at_the_drivers_priority(ray_cluster):
    (niceness,) = map_on_actors(lambda _: os.nice(0), [0], ActorPoolConfig(1))

    assert niceness == os.nice(0)


def test_ray_listens_on_loopback_only(ray_cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [s for s in psutil.net_connections() if s.pid in {process.pid for process in processes}]
    listening = {ipaddress.ip_address(s.laddr.ip.removeprefix("::ffff:")) for s in sockets if s.status == "LISTEN"}

    assert listening
    assert all(address.is_loopback for address in listening)


def test_an_actor_exits_even_if_a_native_destructor_would_hang(ray_cluster):
    def hang_at_exit(_):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc.pause, None)
        return os.getpid()

    (pid,) = map_on_actors(hang_at_exit, [0], ActorPoolConfig(1))

    with contextlib.suppress(psutil.NoSuchProcess):
        _, survivors = psutil.wait_procs([psutil.Process(pid)], timeout=20)
        for survivor in survivors:
            survivor.kill()
        assert not survivors


def test_short_items_are_batched_and_each_runs_once(ray_cluster):
    with Executor(ClusterSettings(min_work_s=0)) as executor:
        assert sorted(executor.map(abs, range(0, -1001, -1), estimated_s=1)) == list(range(1001))


def test_an_item_that_crashes_its_actor_fails_and_the_rest_finish(ray_cluster, tmp_path):
    def process_item(item):
        try:
            with count_attempt(Results(tmp_path), item):
                return os._exit(1) if item == "poison" else item
        except MaxAttemptsExceededError as error:
            return str(error)

    assert sorted(map_on_actors(process_item, ["poison", "a", "b"], ActorPoolConfig(1))) == [
        "a",
        "b",
        "crashed its worker 3 times",
    ]
