"""Lists a cluster's current and potential nodes."""

from collections import Counter
from collections.abc import Sequence

import ray
from ray._private.state import state

from fishray.cluster.resources import Node
from fishray.settings.models import NodeGroup

_UNLIMITED_GROUP_NODES = 64


def list_available_nodes(declared_groups: Sequence[NodeGroup]) -> list[Node]:
    """Return the live nodes and those that an autoscaler may add, because idle GPU groups usually have no nodes."""
    live = [node for node in ray.nodes() if node["Alive"]]
    nodes = [Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), node["NodeID"]) for node in live]
    groups = [(group.cpus, group.gpus, group.max_count) for group in declared_groups] or _read_reported_groups()
    max_counts: Counter[tuple[float, float]] = Counter()
    for cpus, gpus, max_count in groups:
        max_counts[cpus, gpus] += _UNLIMITED_GROUP_NODES if max_count < 0 else max_count
    live_counts = Counter((node.cpus, node.gpus) for node in nodes)
    return nodes + [Node(*resources) for resources in (max_counts - live_counts).elements()]


def _read_reported_groups() -> list[tuple[int, int, int]]:
    """Ray can store an autoscaler's node groups, but its own autoscaler, which KubeRay uses, does not report them."""
    groups = config.node_group_configs if (config := state.get_cluster_config()) else []
    return [(group.resources.get("CPU", 0), group.resources.get("GPU", 0), group.max_count) for group in groups]
