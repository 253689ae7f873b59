"""Stored results, labels and edits follow a new grouping of files into sequences."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

import fishray
from fishray.results.store import Results
from fishray.results.videos import read_videos, write_videos
from tests.reviewing.faulty_results import ReviewClient
from tests.support.archives import get_file_mtimes, use_serial_executor
from tests.support.clips import write_clip

NAMES = ["DJI_0001.MP4", "DJI_0002.MP4"]


def run_pipeline(directory, sheet=None):
    overrides = {"detect.image_size": 96, "detect.fps": 3, "count.deployments": ""}
    if sheet:
        (directory / "sheet.csv").write_text(sheet)
        overrides["count.deployments"] = str(directory / "sheet.csv")
    return fishray.run(directory / "videos", directory / "results", "starter", overrides=overrides)


def query_rows(results, sql):
    return [tuple(row.values()) for row in fishray.query(results, sql).to_pylist()]


@pytest.fixture
def separate_results(tmp_path, monkeypatch):
    """Two parts of one recording, stored as two sequences and without their times, as in format 1."""
    use_serial_executor(monkeypatch)
    for index, name in enumerate(NAMES):
        tags = {"creation_time": f"2026-03-01T10:00:0{2 * index}Z"}
        write_clip(tmp_path / "videos" / name, prepare=lambda container, _, tags=tags: container.metadata.update(tags))
    assert len(run_pipeline(tmp_path, f"path\n{NAMES[0]}\n{NAMES[1]}\n").counts) == 2
    store = Results(tmp_path / "results")
    videos = [replace(video, creation_time=None, timecode=None) for video in read_videos(store)]
    write_videos(store, videos, store.read_settings("videos"))
    return tmp_path / "results"


def test_labels_and_edits_follow_a_join_and_a_split(separate_results, tmp_path):
    (tmp_path / "labels.csv").write_text("frame,track_id,x1,y1,x2,y2,class_name\n1,1,5,5,30,20,Wrasse\n")
    for name in NAMES:
        fishray.import_csv(tmp_path / "labels.csv", separate_results, video=name)
        client = ReviewClient(separate_results, name.removesuffix(".MP4"))
        client.apply_edit("set_box", step=2, box=[90, 40, 120, 60], class_name="Bream")
    mtimes = get_file_mtimes(separate_results / "detections")
    labels_sql = "SELECT sequence_id, count(DISTINCT track_id) FROM labels WHERE class_name = 'Wrasse' GROUP BY ALL"
    counts_sql = "SELECT deployment, effort_s, max_n FROM counts WHERE class_name = 'Bream' ORDER BY ALL"
    edits_sql = "SELECT video_id, frame FROM counted_tracks WHERE class_name = 'Bream' ORDER BY ALL"

    summary = run_pipeline(tmp_path)

    assert [(video.sequence_id, video.offset_s) for video in summary.videos] == [("DJI_0001", 0), ("DJI_0001", 2)]
    assert query_rows(separate_results, labels_sql) == [("DJI_0001", 2)]
    assert query_rows(separate_results, counts_sql) == [("DJI_0001", pytest.approx(4), 1)]
    assert query_rows(separate_results, edits_sql) == [(name, 20) for name in NAMES]

    (tmp_path / "sheet.csv").write_text("deployment,path,join\nreef,videos,no\n")
    fishray.track(separate_results, overrides={"count.deployments": str(tmp_path / "sheet.csv")})

    assert sorted(query_rows(separate_results, labels_sql)) == [("DJI_0001", 1), ("DJI_0002", 1)]
    assert query_rows(separate_results, edits_sql) == [(name, 20) for name in NAMES]
    assert get_file_mtimes(separate_results / "detections") == mtimes


def test_a_sequence_with_imported_tracks_keeps_its_files(separate_results, tmp_path):
    (tmp_path / "tracks.csv").write_text("frame,track_id,x1,y1,x2,y2\n0,1,77.5,5,99,20\n")
    fishray.import_csv(tmp_path / "tracks.csv", separate_results, table="tracks", video=NAMES[1])

    run_pipeline(tmp_path)

    assert query_rows(separate_results, "SELECT sequence_id FROM tracks WHERE x1 = 77.5") == [("DJI_0002",)]


def test_a_full_last_chapter_is_incomplete_and_a_second_lens_is_skipped(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    for name in ("GX010001.MP4", "DJI_0001_W.MP4", "DJI_0001_T.MP4"):
        write_clip(tmp_path / "videos" / name, frames=30)
    os.truncate(tmp_path / "videos/GX010001.MP4", 4_002_000_000)  # sparse

    summary = run_pipeline(tmp_path)

    assert {row["deployment"]: row["complete"] for row in summary.counts} == {"DJI_0001_W": True, "GX0001": False}
    assert "which probably exists" in Path(fishray.report(tmp_path / "results")).read_text()
