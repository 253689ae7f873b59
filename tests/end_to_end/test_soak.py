"""kill -9 of real drivers, actors and nodes at seeded random times. Slow, so it runs only with `-m soak`."""

import contextlib
import random
import subprocess
import time

import psutil
import pytest

from tests.support import multi_node, s3
from tests.support.archives import FAST_ARGUMENTS, assert_same_tables, build_command, run_command

pytestmark = pytest.mark.soak


def list_detection_actors():
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child for child in psutil.Process().children(True) if "MapWorker" in "".join(child.cmdline())]
    return []


def wait_for_random_delay(driver, rng):
    """The delay starts with the first actor, and may end during detection or tracking."""
    while driver.poll() is None and not list_detection_actors():
        time.sleep(0.05)
    time.sleep(rng.uniform(0, 4))


@pytest.mark.parametrize("storage", ["tmp_path", "s3_bucket"])
def test_kills_on_a_real_cluster_neither_lose_nor_duplicate_rows(
    request, storage, drawn_archive, looped_results, tmp_path_factory
):
    root, rng, kills, run_index = request.getfixturevalue(storage), random.Random(storage), [], 0
    with multi_node.start_cluster(tmp_path_factory.mktemp("home")) as nodes:
        workers = [nodes.add_node(num_cpus=1), nodes.add_node(num_cpus=1)]
        while min(map(kills.count, ["actor", "node", "driver"])) < 5:
            results, run_index = f"{root}/{run_index}", run_index + 1
            arguments = ["run", drawn_archive.directory, "--out", results, *FAST_ARGUMENTS, "--address", nodes.address]
            arguments += ["--set", "cluster.segment_s=0.1", "--set", "cluster.patience_s=60"]
            with subprocess.Popen(
                build_command(*arguments), env=nodes.environment, stdout=subprocess.DEVNULL
            ) as driver:
                # Vary the number of earlier kills: on a fast machine, the driver finishes before a fourth kill.
                for target_kind in [*rng.sample(["actor", "actor", "node"], rng.randint(0, 3)), "driver"]:
                    wait_for_random_delay(driver, rng)
                    if driver.poll() is not None:
                        break
                    if target_kind == "node":
                        nodes.kill_node(workers.pop(0))
                        workers.append(nodes.add_node(num_cpus=1))
                    elif targets := [driver] if target_kind == "driver" else list_detection_actors():
                        with contextlib.suppress(psutil.NoSuchProcess):
                            rng.choice(targets).kill()
                    else:
                        continue
                    kills.append(target_kind)

            assert run_command(*arguments, env=nodes.environment).returncode == 0
            assert_same_tables(s3.download_directory(results, tmp_path_factory.mktemp("copy")), looped_results)
