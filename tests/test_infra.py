import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from fishray.cli.main import app
from fishray.settings.loading import load_settings

ROOT = Path(__file__).parents[1]
RAY_JOBS = sorted(ROOT.glob("infra/*-rayjob.yaml"))
each_ray_job = pytest.mark.parametrize("path", RAY_JOBS, ids=lambda path: path.name)


def reject_unknown_fields(schema):
    """Kubernetes drops a misspelt field without a word."""
    if not isinstance(schema, dict):
        return schema
    closed = {key: reject_unknown_fields(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False, **closed}
        if schema.get("type") == "object" and "properties" in schema
        else closed
    )


@pytest.fixture(scope="module")
def kuberay(test_data):
    definition = yaml.load((test_data / "formats/kuberay/ray.io_rayjobs.yaml").read_text(), yaml.CSafeLoader)
    (version,) = (version for version in definition["spec"]["versions"] if version["name"] == "v1")
    return jsonschema.Draft4Validator(reject_unknown_fields(version["schema"]["openAPIV3Schema"]))


@each_ray_job
def test_a_ray_job_fits_kuberays_schema(kuberay, path):
    assert [error.message for error in kuberay.iter_errors(yaml.safe_load(path.read_text()))] == []
    assert not kuberay.is_valid(yaml.safe_load(path.read_text().replace("maxReplicas", "maxReplica")))


@each_ray_job
def test_the_command_line_accepts_a_ray_jobs_entry_point(path):
    program, name, *arguments = shlex.split(yaml.safe_load(path.read_text())["spec"]["entrypoint"])

    options = typer.main.get_command(app).commands[name].make_context(name, arguments).params

    assert program == "fishray"
    job_file = ROOT / Path(options["config"]).relative_to("/opt/fishray")
    assert load_settings(job_file, {"cluster.deadline": options.get("deadline")}) != load_settings()


@each_ray_job
def test_a_ray_job_tells_fishray_its_worker_groups(path):
    job = yaml.safe_load(path.read_text())["spec"]
    key, value = next(word for word in shlex.split(job["entrypoint"]) if word.startswith("cluster.")).split("=")

    expected = [
        (group["maxReplicas"], int(limits["cpu"]), limits.get("nvidia.com/gpu", 0))
        for group in job["rayClusterSpec"]["workerGroupSpecs"]
        for limits in [group["template"]["spec"]["containers"][0]["resources"]["limits"]]
    ]
    groups = load_settings(None, {key: value}).cluster.node_groups
    assert [(group.max_count, group.cpus, group.gpus) for group in groups] == expected


@each_ray_job
def test_a_ray_job_authenticates_ends_its_cluster_and_holds_no_keys(path):
    job = yaml.safe_load(path.read_text())["spec"]
    cluster = job["rayClusterSpec"]

    assert (cluster["authOptions"], job["shutdownAfterJobFinishes"]) == ({"mode": "token"}, True)
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert (container["envFrom"], container.get("env")) == ([{"secretRef": {"name": "fishray-s3"}}], None)


FAKE_KUBECTL = r"""
import json, re, sys
from pathlib import Path

import yaml

state, final_status, (verb, target, *options) = Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
if verb == "delete":
    (state / target).unlink(missing_ok="--ignore-not-found" in options)
elif verb == "create":
    job = yaml.safe_load(Path("infra", Path(target).name).read_text())
    with (state / job["kind"].lower() / job["metadata"]["name"]).open("x") as file:
        json.dump(final_status, file)
else:
    field, expected = re.fullmatch(r"--for=jsonpath={\.status\.(\w+)}(?:=(.*))?", options[0]).groups()
    value = json.loads((state / target).read_text()).get(field)
    sys.exit(not value or expected not in (None, value))
"""


@pytest.mark.parametrize(("job_status", "succeeds"), [("SUCCEEDED", True), ("FAILED", False), ("RUNNING", False)])
def test_the_schedule_succeeds_only_if_the_ray_job_does(job_status, succeeds, tmp_path):
    """KubeRay leaves `jobStatus` as RUNNING when `activeDeadlineSeconds` ends the job."""
    schedule = next(yaml.safe_load_all((ROOT / "infra/nightly-cronjob.yaml").read_text()))["spec"]
    pod, status = schedule["jobTemplate"]["spec"]["template"]["spec"], {"endTime": "06:00", "jobStatus": job_status}
    (tmp_path / "rayjob").mkdir()
    (tmp_path / "rayjob/fishray-nightly").write_text("{}")  # of the night before
    kubectl = [sys.executable, "-c", FAKE_KUBECTL, tmp_path, json.dumps(status)]

    for container in pod["initContainers"]:
        subprocess.run([*kubectl, *container["args"]], cwd=ROOT, check=True)
    (container,) = pod["containers"]

    assert (subprocess.run([*kubectl, *container["args"]], cwd=ROOT).returncode == 0) == succeeds
    assert schedule["concurrencyPolicy"] == "Forbid"


def test_the_dockerfile_copies_only_what_exists():
    lines = re.findall(r"^COPY (.+) \S+$", (ROOT / "infra/Dockerfile").read_text(), re.MULTILINE)

    assert [source for line in lines for source in line.split() if not (ROOT / source).exists()] == []
    assert lines
