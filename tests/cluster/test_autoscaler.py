"""Ray's real autoscaler, whose fake provider starts each node as local processes. The GPUs are only declared."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from tests.support.s3 import find_free_ports

PROVIDER_MODULE = "ray.autoscaler._private.fake_multi_node.node_provider"
MEMORY = {"object_store_memory": 100 * 2**20}
SCRIPT = """
import json, sys, time, ray, fishray
from fishray.cluster.executor import Executor
from fishray.errors import FishrayError
from fishray.settings import ClusterSettings

def list_gpu_nodes():
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]

def get_node_id(_):
    time.sleep(1)
    return ray.get_runtime_context().get_node_id()

videos, results, error = *sys.argv[1:], None
groups = [{"max_count": 8, "cpus": 4, "gpus": 1}, {"max_count": 2, "cpus": 1}]
with Executor(ClusterSettings(node_groups=groups)) as executor:
    node_count = len(executor.nodes)
    try:
        fishray.run(videos, results, "starter", overrides={"cluster.node_groups": groups})
    except FishrayError as failure:
        error = str(failure)
    executor.count_metric("fishray_detected_frames", 7, {"backend": "test"})
    gpu_ids, tracking_ids, deadline = [node["NodeID"] for node in list_gpu_nodes()], [], time.monotonic() + 180
    while not tracking_ids or (list_gpu_nodes() and time.monotonic() < deadline):
        tracking_ids += executor.map(get_node_id, range(8), 30)
    print("result", json.dumps([node_count, error, gpu_ids, tracking_ids, len(list_gpu_nodes())]), flush=True)
    sys.stdin.read()
"""


def build_cluster_config(port, head_id, head_type):
    # The provider is named by its class, because Ray's wheel lacks the defaults of the type `fake_multinode`.
    provider = {"type": "external", "module": f"{PROVIDER_MODULE}.FakeMultiNodeProvider", "head_node_id": head_id}
    provider |= {"gcs_address": f"127.0.0.1:{port}", "use_node_id_as_ip": True, "launch_multiple": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    groups = {head_type: ({"CPU": 0}, 0), "gpu": ({"CPU": 4, "GPU": 1} | MEMORY, 8), "cpu": ({"CPU": 1} | MEMORY, 2)}
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    return {f"{name}_commands": [] for name in commands} | {
        "cluster_name": "test",
        "max_workers": 10,
        "idle_timeout_minutes": 0.25,
        "upscaling_speed": 10,
        "provider": provider,
        "head_node_type": head_type,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": count}
            for name, (resources, count) in groups.items()
        },
    }


@contextlib.contextmanager
def start_head(directory, port, metrics_port):
    """Ray's `AutoscalingCluster` is not used, because it stops every Ray process on the machine."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    config = build_cluster_config(port, FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE)
    (directory / "cluster.json").write_text(json.dumps(config))
    (directory / "ray_bootstrap_config.yaml").write_text("{}")  # prevents the cloud metadata probes
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(directory), "PYTHONUNBUFFERED": "1"}
    variables = {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
    variables |= {"HOME": str(directory), "RAY_USAGE_STATS_REPORT_URL": os.environ["AWS_ENDPOINT_URL"]}
    variables |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}", "--num-cpus=0"]
    command += [f"--autoscaling-config={directory}/cluster.json", f"--metrics-export-port={metrics_port}"]
    command += ["--include-dashboard=false", f"--object-store-memory={MEMORY['object_store_memory']}"]
    log = directory / "head.log"
    with log.open("w") as output:
        head = psutil.Popen(command, env=environment | variables, stdout=output, stderr=output)
    try:
        while "Ray runtime started" not in log.read_text():
            assert head.poll() is None, log.read_text()
            time.sleep(0.2)
        yield environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    finally:
        for process in [*head.children(recursive=True), head]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        head.wait()


def wait_for_metric(port, token, pattern, timeout_s=60):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers={"Authorization": f"Bearer {token}"})
    deadline = time.monotonic() + timeout_s
    while not re.search(pattern, urllib.request.urlopen(request).read().decode()):
        assert time.monotonic() < deadline, f"no metric matches {pattern}"
        time.sleep(1)


def test_a_short_clip_starts_one_gpu_node_and_tracking_does_not_hold_it(drawn_archive, tmp_path):
    port, metrics_port = find_free_ports(2)
    command = [sys.executable, "-c", SCRIPT, drawn_archive.directory, tmp_path]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,  # short enough for Ray's sockets
        start_head(Path(directory), port, metrics_port) as environment,
        subprocess.Popen(command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver,
    ):
        line = next(line for line in driver.stdout if line.startswith("result "))
        node_count, error, gpu_ids, tracking_ids, remaining_count = json.loads(line.removeprefix("result "))
        pattern = r'ray_fishray_detected_frames_total\{.*backend="test".*\} 7'
        wait_for_metric(metrics_port, environment["RAY_AUTH_TOKEN"], pattern)

    assert node_count == 11
    assert "torch can use no GPU" in error
    assert (len(gpu_ids), remaining_count) == (1, 0)
    assert not set(tracking_ids) & set(gpu_ids)
