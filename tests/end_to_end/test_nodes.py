"""A head, a CPU node and a node with a GPU resource. That GPU is only declared."""

import json
import subprocess
import sys
import time

import pytest

from tests.support import multi_node
from tests.support.archives import FAST_ARGUMENTS, assert_same_tables, build_command, run_command

PLACEMENT_SCRIPT = """
import functools, json, ray
from fishray.cluster.executor import Executor
from fishray.cluster.resources import plan_detection_pool
from fishray.settings import Settings
from fishray.storage.location import Location

def get_node_id(_):
    return ray.get_runtime_context().get_node_id()

def get_error(results):
    try:
        list(results)
    except Exception as error:
        return str(error)

with Executor(Settings().cluster) as executor:
    pool = plan_detection_pool(executor.nodes, Settings()).actor_pool
    large_model = functools.partial(lambda weights, item: get_node_id(item), bytes(40 * 2**20))  # stores hold 100 MB
    placements = {"detect": list(executor.map_on_pool(pool, large_model, range(4)))}
    placements["track"] = list(executor.map(get_node_id, range(4), 1e9))
    unmounted = Executor(Settings().cluster, [Location("/not/mounted")])
    placements["inaccessible"] = get_error(unmounted.map(get_node_id, [0], 1e9))
print(json.dumps(placements))
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with multi_node.start_cluster(tmp_path_factory.mktemp("home")) as nodes:
        nodes.cpu_node = nodes.add_node(num_cpus=1)
        yield nodes


@pytest.fixture
def arguments(nodes, drawn_archive, tmp_path):
    return ["run", drawn_archive.directory, "--out", tmp_path, *FAST_ARGUMENTS, "--address", nodes.address, "--json"]


def test_an_unobtainable_gpu_fails_immediately(nodes, arguments):
    process = run_command(*arguments, "--set", "detect.backend=cuda", env=nodes.environment)

    assert process.returncode == 2
    assert "has no GPU and cannot start a node with one" in process.stderr


def test_waiting_for_an_autoscaled_gpu_times_out(nodes, arguments):
    nodes.set_autoscaler_groups([{"name": "gpu", "resources": {"CPU": 4, "GPU": 1}, "max_count": 2}])

    process = run_command(*arguments, "--set", "cluster.patience_s=2", env=nodes.environment)

    nodes.set_autoscaler_groups([])
    assert process.returncode == 1
    assert "no actor finished a task within 2 s" in process.stderr
    assert "4 CPUs and 1 GPUs" in process.stderr


def test_each_stage_runs_on_its_node_type_and_an_inaccessible_path_fails(nodes):
    gpu_node, environment = nodes.add_node(num_cpus=1, num_gpus=1), nodes.environment | {"RAY_ADDRESS": nodes.address}

    output = subprocess.check_output([sys.executable, "-c", PLACEMENT_SCRIPT], env=environment, text=True, timeout=200)

    nodes.drain_node(gpu_node)
    placements = json.loads(output.splitlines()[-1])
    assert (placements["detect"], placements["track"]) == ([gpu_node] * 4, [nodes.cpu_node] * 4)
    assert "/not/mounted: the node" in placements["inaccessible"]


def test_a_gpu_node_that_cannot_use_its_gpu_is_an_error(nodes, arguments):
    gpu_node = nodes.add_node(num_cpus=1, num_gpus=1)

    process = run_command(*arguments, env=nodes.environment | {"CUDA_VISIBLE_DEVICES": ""})

    nodes.drain_node(gpu_node)
    assert process.returncode == 1
    assert "torch can use no GPU" in process.stderr


def test_the_loss_of_a_node_is_survived(nodes, arguments, looped_results, tmp_path):
    killed_node = nodes.add_node(num_cpus=1)
    command = build_command(*arguments, "--set", "cluster.segment_s=0.1", "--set", "cluster.workers=2")
    with subprocess.Popen(command, env=nodes.environment, stdout=subprocess.PIPE) as driver:
        while len(list(tmp_path.glob("_work/segments/*.parquet"))) < 4:
            assert driver.poll() is None
            time.sleep(0.01)
        nodes.kill_node(killed_node)
        last_run = json.loads(driver.communicate(timeout=200)[0])["last_run"]

    assert (driver.returncode, last_run["actors"], sum(last_run["frames_by_backend"].values())) == (0, 2, 52)
    assert_same_tables(tmp_path, looped_results)
