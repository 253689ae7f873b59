"""A real Ray cluster of several nodes on loopback, run in a subprocess: python -m tests.support.multi_node"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path


class ClusterController:
    def __init__(self, process, environment):
        self._process, self.environment = process, environment
        self.address = self._read_response()

    def add_node(self, **resources):
        return self._send_request(add=resources)

    def kill_node(self, node_id):
        self._send_request(end=node_id, graceful=False)

    def drain_node(self, node_id):
        """Return once Ray lists the node as dead. A killed node is listed as alive for some more seconds."""
        self._send_request(end=node_id, graceful=True)

    def set_autoscaler_groups(self, groups):
        """Report to Ray the node groups that an autoscaler could start."""
        self._send_request(groups=groups)

    def _send_request(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._read_response()

    def _read_response(self):
        return json.loads(next(line for line in self._process.stdout if line.startswith("response "))[9:])


@contextlib.contextmanager
def start_cluster(home):
    """Start a head node without CPUs. Clients need the `environment` of the yielded controller."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    client_environment = os.environ | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    server_environment = client_environment | {
        "HOME": str(home),
        "FISHRAY_REAL_HOME": os.environ["HOME"],
        "RAY_USAGE_STATS_REPORT_URL": os.environ["AWS_ENDPOINT_URL"],  # the head posts one report; keep it local
    }
    command = [sys.executable, "-m", "tests.support.multi_node"]
    options = {"cwd": Path(__file__).parents[2], "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=server_environment, text=True, **options) as process:
        yield ClusterController(process, client_environment)


def serve_requests():
    from ray._raylet import GcsClient
    from ray.cluster_utils import Cluster
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    def send_response(value):
        print("response", json.dumps(value), file=sys.__stdout__, flush=True)

    def is_listed_as_alive(node_id):
        return any(node["Alive"] for node in cluster.global_state.node_table() if node["NodeID"] == node_id)

    node_options = {"object_store_memory": 100 * 2**20, "include_dashboard": False}
    fast_health_checks = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 1000}
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "_system_config": fast_health_checks, **node_options}
    )
    send_response(cluster.address)
    for request in map(json.loads, sys.stdin):
        if "add" in request:
            send_response(cluster.add_node(**request["add"], **node_options).node_id)
        elif "end" in request:
            (node,) = (node for node in cluster.worker_nodes if node.node_id == request["end"])
            cluster.remove_node(node, allow_graceful=request["graceful"])
            while request["graceful"] and is_listed_as_alive(request["end"]):
                time.sleep(0.1)
            send_response(None)
        else:
            config = ClusterConfig(node_group_configs=request["groups"]).SerializeToString()
            send_response(GcsClient(cluster.address).report_cluster_config(config))
    cluster.shutdown()


if __name__ == "__main__":
    serve_requests()
