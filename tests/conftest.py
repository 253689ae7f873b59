import os
import shutil
import uuid
from pathlib import Path

import pytest

import fishray
from fishray.environment import disable_telemetry
from tests.skip_policy import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from tests.support import s3
from tests.support.browser import browser  # noqa: F401

disable_telemetry()
os.environ["FISHRAY_BFLOAT16"] = "0"  # Expected boxes must not depend on the CPU.
# Set before any Ray starts, so that its workers inherit the endpoint. The server starts with the `s3_server` fixture.
S3_PROXY = s3.S3Proxy()
os.environ.update(s3.build_environment(S3_PROXY.server_address[1]), AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture(scope="session")
def test_data():
    directory = os.environ.get("FISHRAY_TEST_DATA")
    if not directory:
        pytest.skip("FISHRAY_TEST_DATA is unset")
    return Path(directory)


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray cluster for all tests that call commands in this process."""
    from fishray.cluster.connection import connect_ray

    with connect_ray(None):
        yield


@pytest.fixture(scope="session")
def starter():
    from fishray.detector.loading import fetch_model, prepare_model

    return prepare_model(fetch_model("starter"))


@pytest.fixture(scope="session")
def dinov2_path():
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache("facebook/dinov2-small", "model.safetensors"), str):
        pytest.skip("facebook/dinov2-small is not in Hugging Face's cache; `make models` downloads it")
    return Path(path)


@pytest.fixture(scope="session")
def drawn_archive(tmp_path_factory):
    from tests.support.archives import draw_archive

    return draw_archive(tmp_path_factory.mktemp("archive"))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not (weed := shutil.which("weed")):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    with s3.run_seaweedfs(weed, tmp_path_factory.mktemp("seaweedfs")) as S3_PROXY.server_port:
        s3.make_bucket("survey")
        yield S3_PROXY


@pytest.fixture
def s3_bucket(s3_server):
    """An empty s3:// prefix on a real server."""
    yield f"s3://survey/{uuid.uuid4().hex}"
    s3_server.drops = lambda request: False


@pytest.fixture(scope="session")
def looped_results(drawn_archive, tmp_path_factory):
    """The results of `drawn_archive` from the serial executor. Copy them before changing them."""
    from tests.support.archives import FAST_OVERRIDES, use_serial_executor

    results = tmp_path_factory.mktemp("looped")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        fishray.run(drawn_archive.directory, results, "starter", overrides=FAST_OVERRIDES)
    return results


@pytest.fixture(scope="session")
def species_campaign(tmp_path_factory):
    from tests.support.species_results import write_species_campaign

    return write_species_campaign(tmp_path_factory.mktemp("species"))


@pytest.fixture(scope="session")
def _embedded_campaign(species_campaign):
    from tests.support.species_results import COLOUR

    results = shutil.copytree(species_campaign.directory / "results", species_campaign.directory / "embedded")
    fishray.classify(results, overrides=COLOUR)
    return results


@pytest.fixture
def embedded_results(_embedded_campaign, tmp_path):
    """The results of `species_campaign`, with the colour backbone's embeddings and no names."""
    return shutil.copytree(_embedded_campaign, tmp_path / "results")
