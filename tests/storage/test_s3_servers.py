"""What S3 servers differ in: checksums, conflicts, credentials, and a second implementation."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import fishray
from fishray.storage.location import Location
from tests.support import s3
from tests.support.archives import FAST_OVERRIDES, assert_same_tables, use_serial_executor

CONFLICT = b"<Error><Code>ConditionalRequestConflict</Code><Message>Try again.</Message></Error>"


@pytest.fixture
def request_heads(s3_server, s3_bucket):
    heads = []
    s3_server.drops = lambda data: b" HTTP/1.1\r\n" in data and heads.append(data.partition(b"\r\n\r\n")[0].lower())
    return heads


@pytest.mark.parametrize("size", [10, 101 * 2**20])
def test_an_upload_has_content_md5_and_no_other_checksum(s3_bucket, request_heads, size):
    (Location(s3_bucket) / "table").write(bytes(size))
    (head,) = request_heads
    assert b"content-md5:" in head
    assert b"checksum" not in head


def test_a_conflict_between_conditional_writes_is_retried(s3_server, s3_bucket, monkeypatch):
    response = b"HTTP/1.1 409 Conflict\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(CONFLICT), CONFLICT)
    responses = [response] * 2
    monkeypatch.setattr(s3_server, "answers", lambda data: data.startswith(b"PUT") and responses and responses.pop())

    assert (Location(s3_bucket) / "lease").create_exclusive(b"mine")
    assert ((Location(s3_bucket) / "lease").read(), responses) == (b"mine", [])


def test_only_the_named_buckets_are_anonymous_or_requester_pays(s3_bucket, request_heads, monkeypatch):
    file = Location(s3_bucket) / "video.mp4"
    file.write(b"video")
    monkeypatch.setenv("FISHRAY_S3_ANONYMOUS", "survey-open")
    monkeypatch.setenv("FISHRAY_S3_REQUESTER_PAYS", "other, survey")
    assert file.read() == b"video"
    assert b"x-amz-request-payer: requester" in request_heads[-1]

    monkeypatch.setenv("FISHRAY_S3_ANONYMOUS", "survey")
    with pytest.raises(PermissionError):
        file.read()
    assert b"authorization:" not in request_heads[-1]


@pytest.fixture(params=["seaweedfs", "rclone"])
def directory(request, s3_server, s3_bucket, tmp_path, monkeypatch):
    if request.param == "seaweedfs":
        yield Location(s3_bucket)
        return
    if not (rclone := shutil.which("rclone")):
        pytest.skip("rclone is not on PATH")
    with s3.run_rclone(rclone, tmp_path) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.delenv("AWS_MAX_ATTEMPTS")  # rclone answers 500 to a write that races with a deletion.
        type(Location(s3_bucket).filesystem).clear_instance_cache()
        yield s3.make_bucket("second") / "run"
        monkeypatch.undo()
        type(Location(s3_bucket).filesystem).clear_instance_cache()
    assert os.environ["AWS_ENDPOINT_URL"].endswith(str(s3_server.server_address[1]))


def test_files_are_listed_by_prefix_and_deleted_together(directory):
    names = ["a-1", "a-2 [x]", "ab-1", "b-1"]
    list(ThreadPoolExecutor().map(lambda name: (directory / "files" / name).write(b"x"), names))
    assert (directory / "files").list_names("a-") == names[:2]
    assert (directory / "absent").list_names("a") == []

    (directory / "files").delete_children([*names[1:], "absent"])

    assert (directory / "files").list_names() == names[:1]


@pytest.mark.parametrize("directory", ["rclone"], indirect=True)  # It lists by modification time.
def test_a_listing_of_several_pages_is_complete_and_sorted(directory):
    names = [f"{index:04}" for index in range(1100)]  # A page has 1,000 keys.
    list(ThreadPoolExecutor(8).map(lambda name: (directory / name).write(b"x"), reversed(names)))

    assert directory.list_names() == list(directory.list_files_recursively()) == names


def test_a_file_is_created_only_once(directory):
    assert [(directory / "lease").create_exclusive(content) for content in (b"first", b"second")] == [True, False]
    assert (directory / "lease").read() == b"first"


def test_a_run_equals_one_on_disk(directory, drawn_archive, looped_results, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    videos = s3.upload_directory(drawn_archive.directory, f"{directory}/videos")

    fishray.run(videos, f"{directory}/results", "starter", overrides=FAST_OVERRIDES)

    assert_same_tables(s3.download_directory(f"{directory}/results", tmp_path / "copy"), looped_results)
    assert fishray.run(None, f"{directory}/results").last_run.videos == {}
