"""Exports, `render` and the SQL recipes include the edits from review by default."""

import json
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fishray
from fishray.errors import UsageError
from tests.analysis.test_query import GUIDE_QUERIES, invoke_cli
from tests.analysis.test_render import decode_frames, find_coloured_columns
from tests.reviewing.faulty_results import ReviewClient
from tests.support.tracked_results import EMPTY, FIRST, REEF, SECOND, query_rows, write_survey

TRACKS_SQL = "SELECT DISTINCT sequence_id, track_id, class_name FROM {} ORDER BY ALL"


@pytest.fixture(scope="module")
def unedited_results(tmp_path_factory):
    return write_survey(tmp_path_factory.mktemp("survey"))


@pytest.fixture(scope="module")
def results(unedited_results, tmp_path_factory):
    """Review deletes track 1, renames track 2 to `bream`, and draws track 4 in frame 50 of the first chapter."""
    results = shutil.copytree(unedited_results, tmp_path_factory.mktemp("edited") / "results")
    client = ReviewClient(results)
    client.apply_edit("delete_tracks", tracks=[1])
    client.apply_edit("set_class", tracks=[2], class_name="bream")
    client.apply_edit("set_box", step=50, box=[100, 50, 120, 60], class_name="cod")
    return results


def read_exported_track_ids(export_format, directory):
    if export_format == "cvat":
        return {
            int(track.get("id")) for file in directory.rglob("*.xml") for track in ElementTree.parse(file).iter("track")
        }
    lines = [line for file in directory.glob("reef/*") for line in file.read_text().splitlines()]
    return {int(line.split(",")[export_format == "mot"]) for line in lines if not line.startswith("#")}


@pytest.mark.parametrize("export_format", ["viame", "cvat", "mot"])
def test_exports_default_to_corrected_tracks(results, tmp_path, export_format):
    invoke_cli("export", export_format, results, "--out", tmp_path / "default")
    invoke_cli("export", export_format, results, "--out", tmp_path / "model", "--table", "tracks")
    paths = getattr(fishray, f"export_{export_format}")(results, tmp_path / "python")

    assert read_exported_track_ids(export_format, tmp_path / "default") == {2, 3, 4}
    assert read_exported_track_ids(export_format, tmp_path / "python") == {2, 3, 4}
    assert read_exported_track_ids(export_format, tmp_path / "model") == {1, 2, 3}
    assert any(Path(path).name.startswith("sand") for path in paths)  # the sequence without edits


def test_coco_export_defaults_to_corrected_tracks(results, tmp_path):
    def count_boxes_by_class():
        content = json.loads((tmp_path / "annotations.json").read_text())
        names = {category["id"]: category["name"] for category in content["categories"]}
        return Counter(names[annotation["category_id"]] for annotation in content["annotations"])

    invoke_cli("export", "coco", results, "--out", tmp_path)
    assert count_boxes_by_class() == {"bream": 18, "ray": 1, "cod": 1}
    invoke_cli("export", "coco", results, "--out", tmp_path, "--table", "tracks")
    assert count_boxes_by_class() == {"cod": 138, "ray": 1}
    fishray.export_coco(results, tmp_path)
    assert count_boxes_by_class()["bream"] == 18


def test_mot_export_distinguishes_drawn_from_interpolated_boxes(results, tmp_path):
    fishray.export_mot(results, tmp_path)
    rows = [line.split(",") for line in (tmp_path / f"{REEF}.txt").read_text().splitlines()]
    confidences = {(int(row[0]), int(row[1])): float(row[6]) for row in rows}
    assert [confidences[key] for key in [(51, 4), (84, 2), (85, 2)]] == pytest.approx([1, 0.9, -1])
    with pytest.raises(UsageError, match="--table must be corrected_tracks or tracks, not 'labels'"):
        fishray.export_mot(results, tmp_path, table="labels")


def test_render_defaults_to_corrected_tracks(results, tmp_path):
    def has_box(path):
        return bool(len(find_coloured_columns(decode_frames(path)[0][1])))

    arguments = ["render", results, "--video", FIRST, "--end", "0.1", "--out"]
    invoke_cli(*arguments, tmp_path / "default.mp4")
    invoke_cli(*arguments, tmp_path / "model.mp4", "--table", "tracks")
    fishray.render(results, tmp_path / "python.mp4", video=FIRST, end_s=0.1)
    assert [has_box(tmp_path / f"{name}.mp4") for name in ("default", "python", "model")] == [False, False, True]


def test_recipes_include_edits(results):
    assert [row[:5] for row in query_rows(results, GUIDE_QUERIES[5])] == [
        (REEF, "bream", SECOND, 18, 2),
        (REEF, "cod", FIRST, 50, 4),
        (REEF, "ray", FIRST, 36, 3),
    ]
    assert query_rows(results, GUIDE_QUERIES[8]) == [(REEF, "bream", 1, 0.97), (REEF, "cod", 1, 0), (REEF, "ray", 1, 0)]
    assert query_rows(results, GUIDE_QUERIES[9]) == [(EMPTY, 2, 0.1)]


def test_counted_tracks_takes_each_sequence_from_one_table(results, tmp_path):
    results = shutil.copytree(results, tmp_path / "results")
    (tmp_path / "boxes.csv").write_text(f"video,frame,track,class,x1,y1,x2,y2\n{EMPTY},3,1,ray,10,40,30,50\n")
    fishray.import_csv(tmp_path / "boxes.csv", results, table="tracks")
    corrected = [(REEF, 2, "bream"), (REEF, 3, "ray"), (REEF, 4, "cod")]

    assert query_rows(results, TRACKS_SQL.format("counted_tracks")) == [*corrected, ("sand", 1, "ray")]
    assert query_rows(results, TRACKS_SQL.format("corrected_tracks")) == corrected
    assert query_rows(results, TRACKS_SQL.format("tracks"))[:2] == [(REEF, 1, "cod"), (REEF, 2, "cod")]
    assert (
        fishray.query(results, "FROM counted_tracks").schema == fishray.query(results, "FROM corrected_tracks").schema
    )
    database = fishray.open(results, deployments=["sand"])
    assert database.sql("SELECT sequence_id, reviewed FROM counted_tracks").fetchall() == [("sand", False)]


def test_counted_tracks_is_empty_after_every_track_is_deleted(unedited_results, tmp_path):
    results = shutil.copytree(unedited_results, tmp_path / "results")
    assert query_rows(results, "SELECT count(*) FROM counted_tracks") == [(139,)]
    ReviewClient(results).apply_edit("delete_tracks", tracks=[1, 2, 3])
    assert query_rows(results, "SELECT count(*) FROM counted_tracks") == [(0,)]
    assert Path(fishray.export_mot(results, tmp_path / "mot")[0]).read_text() == ""
