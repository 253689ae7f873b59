import pytest

from fishray.cluster.resources import ActorPoolConfig, DetectionPool, Node, plan_cpu_pool, plan_detection_pool
from fishray.errors import UsageError
from fishray.settings.loading import load_settings

LAPTOP = [Node(8)]
GPU_CLUSTER = [Node(0), Node(16, 4), Node(12, 1)]


@pytest.mark.parametrize(
    ("nodes", "overrides", "expected"),
    [
        (LAPTOP, {}, DetectionPool("openvino", 1, ActorPoolConfig(8, 1))),
        (LAPTOP, {"cluster.threads": 3}, DetectionPool("openvino", 3, ActorPoolConfig(2, 3))),
        (LAPTOP, {"cluster.workers": 99}, DetectionPool("openvino", 1, ActorPoolConfig(8, 1))),
        (GPU_CLUSTER, {}, DetectionPool("auto", 4, ActorPoolConfig(5, 4, 1))),
        ([Node(16, 1)], {}, DetectionPool("auto", 4, ActorPoolConfig(4, 4, 0.25))),
        ([Node(96, 1)], {}, DetectionPool("auto", 8, ActorPoolConfig(4, 8, 0.25))),
        ([Node(2, 1)], {}, DetectionPool("auto", 2, ActorPoolConfig(1, 2, 1))),
        (GPU_CLUSTER, {"cluster.workers": 15}, DetectionPool("auto", 1, ActorPoolConfig(15, 1, 0.3333))),
        (GPU_CLUSTER, {"detect.backend": "openvino"}, DetectionPool("openvino", 1, ActorPoolConfig(28, 1))),
    ],
)
def test_the_pool_fits_the_cluster(nodes, overrides, expected):
    assert plan_detection_pool(nodes, load_settings(overrides=overrides)) == expected


def test_cuda_without_a_gpu_fails_immediately():
    with pytest.raises(UsageError, match="no GPU"):
        plan_detection_pool(LAPTOP, load_settings(overrides={"detect.backend": "cuda"}))


@pytest.mark.parametrize(
    ("are_live", "frame_count", "expected_gpus"),
    [(False, 1800, 1), (True, 1800, 1), (True, 5000, 3), (False, 1e5, 5), (False, 1e7, 8)],
)
def test_the_work_limits_the_number_of_gpu_nodes(are_live, frame_count, expected_gpus):
    nodes = [Node(0, 0, "head"), *(Node(8, 1, str(index) if are_live else None) for index in range(8))]
    pool = plan_detection_pool(nodes, load_settings(), frame_count=frame_count).actor_pool
    assert pool.actor_count * pool.gpus == expected_gpus


def test_tracking_starts_a_cpu_node_instead_of_holding_a_gpu_node():
    nodes = [Node(0, 0, "head"), Node(8, 1, "gpu"), *[Node(8)] * 4]
    assert plan_cpu_pool(nodes, estimated_s=30) == ActorPoolConfig(8, excluded_node_ids=("gpu",))
