"""Edit storage, concurrent clients, frame images and access control."""

import io
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

import fishray
from fishray.errors import FishrayError
from fishray.reviewing.auth import is_loopback
from fishray.storage.location import Location
from tests.reviewing.faulty_results import CHAPTER_FRAME_COUNT, ReviewClient, read_class_counts, write_faulty_survey
from tests.support.archives import read_result_table
from tests.support.clips import read_frame_number
from tests.support.tracked_results import FIRST, REEF, query_rows


@pytest.mark.parametrize("on_one_server", [True, False])
def test_edit_on_a_stale_revision_is_rejected(results, client, on_one_server):
    other = ReviewClient(results, share_server_with=client if on_one_server else None)
    client.apply_edit("delete_tracks", tracks=[3])
    assert other.post_edit("accept", tracks=[3]).status_code == 409
    other.revision = other.get_json("revision")["revision"]
    other.apply_edit("delete_tracks", tracks=[2])
    assert {track for track, _ in other.get_boxes()} == {1}


def test_edit_applies_after_concurrent_retracking(results, client):
    fishray.track(results)
    client.apply_edit("delete_tracks", tracks=[3])
    assert query_rows(results, "SELECT DISTINCT y1 FROM corrected_tracks ORDER BY 1") == [(33,), (44,)]


@pytest.mark.parametrize("has_links", [True, False])
def test_exactly_one_concurrent_writer_creates_the_file(has_links, tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", raise_permission_error)
    file = Location.from_path(tmp_path) / "new/edit"
    with ThreadPoolExecutor(6) as pool:
        was_created = list(pool.map(lambda writer: file.create_exclusive(b"%d" % writer), range(6)))
    assert (was_created.count(True), file.read()) == (1, b"%d" % was_created.index(True))


def test_review_on_s3(s3_bucket, tmp_path):
    results = write_faulty_survey(tmp_path, results=s3_bucket)
    client, other = ReviewClient(results), ReviewClient(results)
    client.apply_edit("delete_tracks", tracks=[3])
    assert other.post_edit("accept", tracks=[3]).status_code == 409
    client.apply_edit("review", start=0, stop=7)
    assert (read_class_counts(results)["max_n"], query_rows(results, "FROM label_ranges")) == (2, [(FIRST, 0, 7)])


def test_an_edit_that_cannot_be_stored_is_not_acknowledged(results, client):
    before = client.get_boxes()
    (results / "edits").write_text("not a directory")
    response = client.post_edit("delete_tracks", tracks=[3])
    assert (response.status_code, client.get_boxes()) == (503, before)
    assert "cannot be written" in response.json()["error"]


def test_long_log_is_read_from_the_compacted_file_and_a_missing_edit_is_reported(results, client):
    for step in range(66):
        client.apply_edit("set_box", track=1, step=step % 60, box=[step, 0, step + 5, 5])
    assert ReviewClient(results).get_boxes() == client.get_boxes()
    client.apply_edit("undo")
    client.apply_edit("delete_tracks", tracks=[3])
    files = sorted(results.glob("edits/*/*.parquet"))
    files[0].unlink()
    assert ReviewClient(results).get_boxes() == client.get_boxes()
    next(results.glob("_work/edits/*")).unlink()
    summary = fishray.track(results)
    assert (summary.exit_status, "00000001.parquet" in summary.errors[0]) == (3, True)


def test_random_access_returns_the_frame_of_each_step(tmp_path):
    client = ReviewClient(write_faulty_survey(tmp_path, step=3))
    for step in [7, 8, 6, 19, 0, 1, 13, 12, 9, 10]:
        content = client.http.get("/api/frame", params={"sequence": REEF, "step": step}).content
        assert read_frame_number(np.asarray(Image.open(io.BytesIO(content)))) == 3 * step % CHAPTER_FRAME_COUNT


def test_changed_video_fails_images_but_not_edits(tmp_path):
    results = write_faulty_survey(tmp_path)
    (tmp_path / "videos" / FIRST).write_bytes(b"something else")
    client = ReviewClient(results)
    response = client.http.get("/api/frame", params={"sequence": REEF, "step": 0})
    assert "not the video that these results were made from" in response.json()["error"]
    client.apply_edit("accept", tracks=[1])


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:8750"},
        {"Host": "localhost.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:9999"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_site_requests_are_rejected(results, client, headers):
    client.http.headers.update(headers)
    edit = {"sequence": REEF, "revision": client.revision, "edit": {"action": "accept", "tracks": [1]}}
    assert (
        client.http.get("/api/deployments").status_code == client.http.post("/api/edits", json=edit).status_code == 403
    )
    assert not (results / "edits").exists()


def test_server_exposes_only_the_page_and_accepts_only_small_json(client):
    page = client.http.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert page.status_code == 200
    assert [client.http.get(path).status_code for path in ("/%2e%2e/app.py", "/docs", "/openapi.json")] == [404] * 3
    assert client.http.get("/api/frame", params={"sequence": "../results", "step": 0}).status_code == 400
    assert client.http.post("/api/edits", data={"sequence": REEF}).status_code == 415
    assert client.http.post("/api/edits", json={"sequence": "x" * 2**20}).status_code == 413


def test_is_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "localhost", "::1"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "192.0.2.1", "survey-server"]))


def test_token_is_exchanged_for_a_cookie_and_shutdown_refreshes_the_tables(results):
    urls, stop = queue.Queue(), threading.Event()
    with ThreadPoolExecutor() as pool, httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as http:
        server_future = pool.submit(fishray.review, results, port=0, token=True, on_ready=urls.put, stop=stop)
        try:
            root = (url := urls.get(timeout=120)).partition("?")[0]
            assert [http.get(root + path).status_code for path in ("", "api/deployments", "?token=é")] == [401] * 3
            assert str(http.get(url).url) == root
            request = http.get(f"{root}api/revision", params={"sequence": REEF}).json() | {"sequence": REEF}
            http.post(f"{root}api/edits", json=request | {"edit": {"action": "delete_tracks", "tracks": [3]}})
            with pytest.raises(FishrayError, match="cannot listen"):
                fishray.review(results, port=httpx.URL(root).port)
        finally:
            stop.set()
    server_future.result()
    assert read_result_table(results, "counts")["max_n"].to_pylist() == [2, 0]
