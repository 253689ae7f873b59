"""Videos, model and results on a real S3 server."""

import itertools

import numpy as np
import pytest

import fishray
from fishray.detector.loading import STARTER_PATH
from fishray.errors import FishrayError
from fishray.storage.location import Location
from tests.support import s3
from tests.support.archives import FAST_ARGUMENTS, FAST_OVERRIDES, assert_same_tables, run_command, use_serial_executor
from tests.support.clips import write_clip


@pytest.fixture
def videos(s3_bucket, drawn_archive):
    return s3.upload_directory(drawn_archive.directory, f"{s3_bucket}/videos [1]")


def test_a_run_on_ray_equals_one_on_disk_and_stores_no_secret(ray_cluster, s3_bucket, videos, looped_results, tmp_path):
    Location(f"{s3_bucket}/fish.safetensors").write(STARTER_PATH.read_bytes())
    overrides = FAST_OVERRIDES | {"cluster.workers": 1}

    fishray.run(videos, f"{s3_bucket}/results", f"{s3_bucket}/fish.safetensors", overrides=overrides)

    s3.download_directory(f"{s3_bucket}/results", tmp_path)
    assert_same_tables(tmp_path, looped_results, ignored_columns=("path", "file_stamp", "model"))
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert s3.SECRET_KEY.encode() not in stored
    assert s3.ACCESS_KEY.encode() not in stored


def test_an_archive_moved_from_disk_to_s3_is_not_detected_again(videos, looped_results, s3_bucket):
    results = s3.upload_directory(looped_results, f"{s3_bucket}/results")

    summary = fishray.run(videos, results, "starter", overrides=FAST_OVERRIDES)

    assert (summary.exit_status, summary.last_run.videos) == (0, {})


def test_an_mp4_is_fetched_little_more_than_once(s3_server, s3_bucket, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    noise = np.random.default_rng(0).integers(256, size=(256, 512, 3), dtype=np.uint8)
    monkeypatch.setattr("tests.support.clips.make_numbered_image", lambda _: noise)

    def enlarge_stream(_, stream):
        stream.cctx.width, stream.cctx.height = 512, 256

    options = {"qp": "0", "preset": "ultrafast", "g": "1"}
    path = write_clip(tmp_path / "videos" / "a.mp4", frames=240, options=options, prepare=enlarge_stream)
    videos, s3_server.bytes_served = s3.upload_directory(path.parent, s3_bucket), 0
    overrides = {"detect.image_size": 64, "detect.fps": 1, "cluster.segment_s": 4}

    assert fishray.run(videos, tmp_path / "results", "starter", overrides=overrides).exit_status == 0

    assert path.stat().st_size > 40e6
    assert 1 <= s3_server.bytes_served / path.stat().st_size < 1.6


def test_dropped_connections_are_retried(s3_server, s3_bucket, videos, looped_results, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    requests = itertools.count(1)
    s3_server.drops = lambda data: b" HTTP/1.1\r\n" in data and next(requests) % 15 == 0  # not every 15th block

    fishray.run(videos, f"{s3_bucket}/results", "starter", overrides=FAST_OVERRIDES)

    s3_server.drops = lambda request: False
    assert next(requests) > 100
    assert_same_tables(s3.download_directory(f"{s3_bucket}/results", tmp_path), looped_results)


@pytest.mark.parametrize("failing_activity", ["Detecting", "Tracking"])
def test_an_s3_outage_ends_the_run_and_the_next_one_finishes(
    s3_server, s3_bucket, videos, looped_results, tmp_path, monkeypatch, failing_activity
):
    """Both activities always report progress for new videos, and the run writes its counts after either."""
    triggers = []

    def start_outage(activity, unit, done, total):
        if activity == failing_activity and done:
            triggers.append(activity)
            s3_server.drops = lambda request: True

    use_serial_executor(monkeypatch)
    with pytest.raises((FishrayError, ConnectionError), match="onnect"):
        fishray.run(videos, f"{s3_bucket}/results", "starter", overrides=FAST_OVERRIDES, progress=start_outage)
    assert triggers
    s3_server.drops = lambda request: False

    fishray.run(videos, f"{s3_bucket}/results", "starter", overrides=FAST_OVERRIDES)

    assert_same_tables(s3.download_directory(f"{s3_bucket}/results", tmp_path), looped_results)


def test_a_wrong_key_is_named_as_the_cause_and_not_shown(videos, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")

    process = run_command("run", videos, "--out", tmp_path, *FAST_ARGUMENTS)

    assert process.returncode == 1
    assert f"{videos}: cannot be listed: The request signature we calculated does not match" in process.stderr
    assert "wrong-secret" not in process.stderr + process.stdout
