"""An upload that is interrupted after its headers, as by SIGKILL or a stalled server, leaves the object unchanged."""

import threading

import pytest

from fishray.storage import s3_requests
from fishray.storage.files import write_chunks
from fishray.storage.location import Location

CONTENT = b"a body that never arrives"
WRITERS = {"write": Location.write, "staged": lambda file, content: write_chunks(file, [content])}


@pytest.fixture
def file(s3_server, s3_bucket, monkeypatch):
    s3_server.drops = lambda request: CONTENT in request
    monkeypatch.setattr(Location(s3_bucket).filesystem, "retries", 3)  # so the server has handled the first try
    return Location(s3_bucket) / "table.parquet"


@pytest.mark.parametrize("writer", WRITERS)
def test_existing_object_is_unchanged(file, writer):
    WRITERS[writer](file, b"old")
    with pytest.raises(ConnectionError):
        WRITERS[writer](file, CONTENT)
    assert file.read() == b"old"


def test_no_empty_file_is_created(file):
    with pytest.raises(ConnectionError):
        file.create_exclusive(CONTENT)
    assert not file.exists()


@pytest.fixture
def stall_next_upload(s3_server, s3_bucket):
    """The proxy stops reading the next PUT, and keeps its connection open until the test ends."""
    test_ended, is_pending = threading.Event(), []
    s3_server.drops = lambda data: data.startswith(b"PUT") and is_pending and is_pending.pop() and test_ended.wait()
    yield lambda: is_pending.append(True)
    test_ended.set()


def test_an_unanswered_upload_is_retried(s3_bucket, stall_next_upload):
    file = Location(s3_bucket) / "table.parquet"
    stall_next_upload()
    file.write(CONTENT)
    assert file.read() == CONTENT


@pytest.mark.parametrize("writer", WRITERS)
def test_an_upload_that_stalls_in_its_body_times_out(s3_bucket, stall_next_upload, writer, monkeypatch):
    file = Location(s3_bucket) / "table.parquet"
    file.write(b"old")
    monkeypatch.setattr(s3_requests, "_UPLOAD_TIMEOUT_S", 1)
    monkeypatch.setattr(s3_requests, "_MIN_UPLOAD_BYTES_PER_S", 2**30)
    stall_next_upload()
    with pytest.raises(TimeoutError, match=r"table\.parquet did not finish within 1 s"):
        WRITERS[writer](file, bytes(2**26))  # more than the sockets' buffers hold
    assert file.read() == b"old"


@pytest.mark.parametrize("writer", WRITERS)
def test_multipart_upload_succeeds(file, writer):
    content = bytes(range(256)) * (101 * 2**12)
    WRITERS[writer](file, content)
    assert file.read() == content
