"""Sizes actor pools: the number of actors, and the CPUs and GPUs that each reserves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fishray.detector.backends.base import Backend
from fishray.errors import UsageError
from fishray.settings import Settings

# Decoding, scaling and camera motion take far longer than GPU inference, and one Python process uses only a few cores.
_CORES_PER_GPU_ACTOR, _MAX_ACTORS_PER_GPU, _MAX_THREADS_PER_GPU_ACTOR = 4, 4, 8
_ACTOR_START_S, _NODE_START_S = 10, 120  # Work that ends sooner gains nothing from another node.
_FRAMES_PER_CORE_S, _FRAMES_PER_GPU_S = 10, 200  # rough rates, used only to decide how many nodes to use
_AUTOSCALER_HINT = "if it has an autoscaler, describe its nodes in cluster.node_groups"


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    node_id: str | None = None  # None until the autoscaler starts the node


@dataclass(frozen=True)
class ActorPoolConfig:
    actor_count: int
    cpus: float = 1
    gpus: float = 0
    excluded_node_ids: tuple[str, ...] = ()
    items_per_task: int = 1


@dataclass(frozen=True)
class DetectionPool:
    backend: Backend
    threads: int
    actor_pool: ActorPoolConfig


def plan_cpu_pool(nodes: Sequence[Node], estimated_s: float = math.inf) -> ActorPoolConfig:
    """Plan one actor per core. Exclude GPU nodes if there are others, so that the autoscaler can release them."""
    cpu_nodes = [node for node in nodes if not node.gpus and node.cpus >= 1]
    gpu_node_ids = tuple(node.node_id for node in nodes if node.gpus and node.node_id) if cpu_nodes else ()
    needed = _select_nodes(cpu_nodes or nodes, lambda node: node.cpus, estimated_s)
    return ActorPoolConfig(sum(_count_cores(needed)), excluded_node_ids=gpu_node_ids)


def plan_detection_pool(
    nodes: Sequence[Node], settings: Settings, backend: Backend | None = None, frame_count: float = math.inf
) -> DetectionPool:
    """Plan no more actors than `frame_count` frames keep busy. `backend` replaces `detect.backend`."""
    gpu_nodes, backend = [node for node in nodes if node.gpus], backend or settings.detect.backend
    frame_count = math.inf if settings.cluster.workers else frame_count
    if backend == "cuda" or (backend == "auto" and gpu_nodes):
        needed = _select_nodes(gpu_nodes, lambda node: node.gpus * _FRAMES_PER_GPU_S, frame_count)
        return _plan_gpu_detection(needed, backend, settings)
    needed = _select_nodes(nodes, lambda node: node.cpus * _FRAMES_PER_CORE_S, frame_count)
    return _plan_cpu_detection(_count_cores(needed), "openvino" if backend == "auto" else backend, settings)


def _select_nodes(nodes: Sequence[Node], get_rate: Callable[[Node], float], work: float) -> list[Node]:
    """Return the nodes that `work` keeps busy, live ones first, and at least one. `get_rate` gives work per second."""
    selected, rate = [], 0.0
    for node in sorted(nodes, key=lambda node: (not node.node_id, get_rate(node))):
        if not rate or work / rate > (_ACTOR_START_S if node.node_id else _NODE_START_S):
            selected.append(node)
            rate += get_rate(node)
    return selected


def _count_cores(nodes: Sequence[Node]) -> list[int]:
    if not any(node.cpus >= 1 for node in nodes):
        raise UsageError(f"the cluster has no node with a CPU for work, and cannot start one; {_AUTOSCALER_HINT}")
    return [int(node.cpus) for node in nodes]


def _plan_cpu_detection(core_counts: list[int], backend: Backend, settings: Settings) -> DetectionPool:
    """The default is one single-threaded actor per core, which is fastest because it needs no synchronization."""
    threads = settings.cluster.threads or 1
    cpus = min(threads, max(core_counts))
    capacity = sum(count // cpus for count in core_counts)
    return DetectionPool(backend, threads, ActorPoolConfig(min(settings.cluster.workers or capacity, capacity), cpus))


def _plan_gpu_detection(nodes: Sequence[Node], backend: Backend, settings: Settings) -> DetectionPool:
    gpu_count = int(sum(node.gpus for node in nodes))
    if not gpu_count:
        raise UsageError(
            f"detect.backend is cuda, but the cluster has no GPU and cannot start a node with one; {_AUTOSCALER_HINT}"
        )
    cores_per_gpu = min(node.cpus / node.gpus for node in nodes)
    capacity_per_gpu = int(cores_per_gpu // (settings.cluster.threads or _CORES_PER_GPU_ACTOR))
    actor_count = settings.cluster.workers or gpu_count * max(1, min(capacity_per_gpu, _MAX_ACTORS_PER_GPU))
    actors_per_gpu = -(-actor_count // gpu_count)
    cores_per_actor = int(cores_per_gpu / actors_per_gpu)
    threads = settings.cluster.threads or max(1, min(cores_per_actor, _MAX_THREADS_PER_GPU_ACTOR))
    # Ray counts resources in units of 1/10,000. Round down, or the last actor of each GPU cannot be scheduled.
    gpu_fraction = 10_000 // actors_per_gpu / 10_000
    return DetectionPool(backend, threads, ActorPoolConfig(actor_count, min(threads, cores_per_actor), gpu_fraction))
