"""The checks of a deployments sheet against its videos, and the report on how it was read."""

import json
import re

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.videos import read_videos, write_videos
from tests.support.archives import use_serial_executor
from tests.support.clips import write_clip
from tests.support.detection_results import DetectionFixture, make_shoal, select_columns


@pytest.fixture
def survey(tmp_path):
    """Three deployments, each with 10 s of 800 x 600 video."""
    return DetectionFixture(tmp_path).add_videos({f"BRUV0{n}/a.mp4": make_shoal(n) for n in (1, 2, 3)})


def test_columns_are_reported_and_a_short_soak_is_incomplete(survey, caplog):
    row = survey.count_fish("OpCode,Time on bottom,Soak (min),Bait type\nBRUV01,0:00:02,60,squid")["BRUV01"]

    assert select_columns(row, "effort_s", "complete") == (8, False)
    assert caplog.messages[:4] == [
        "sheet: column A 'OpCode' → deployment",
        "sheet: column B 'Time on bottom' → window start",
        "sheet: column C 'Soak (min)' → window duration, in min",
        "sheet: column D 'Bait type' → bait_type (copied; not used for counting)",
    ]
    assert re.search(r"cell C2 .* covers only 0:00:08 of a window of 1:00:00", caplog.text)


def test_an_unmatched_row_is_reported_with_the_nearest_path_until_its_video_arrives(survey, caplog):
    survey.count_fish("OpCode\nBRUV1\nBRUV02\nlater")
    assert "row 2: 'BRUV1' matches no video; the nearest path that no row names is 'BRUV01'" in caplog.text
    assert "row 4: 'later' matches no video\n" in caplog.text
    caplog.clear()

    assert survey.add_videos({"later.mp4": make_shoal(2)}).count_fish()["later"]["max_n"] == 2
    assert ("'BRUV1'" in caplog.text, "'later'" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    ("sheet", "cause"),
    [
        ("OpCode,Start,End\nBRUV01,09:15:00,10:15:00", r"cell B2 \(Start\): .* starts at 9:15:00, .* ends at 0:00:10"),
        ("OpCode,Start\nBRUV01,0:00:02\nBRUV02,09:15:00", "cell B3 .* lies outside its video"),
        ("OpCode,Start (min)\nBRUV01,2\nBRUV02,3\nlater,1", "cell B2 .* lies outside its video"),
        ("OpCode,ignore\nBRUV01,0 0 9 9; 1500 900 1700 1000", "cell B2 .* region outside the frame .* 800 x 600"),
        ("OpCode,line\nBRUV01,960 0 960 1080", "cell B2 .* line outside the frame"),
        ("OpCode,path,bait\nD,BRUV01/a.mp4,squid\nD,bruv01/A,crab", "row 3, cell C3 .*row 2, cell C2"),
    ],
)
def test_a_sheet_that_the_videos_contradict_is_rejected_and_not_stored(survey, sheet, cause):
    with pytest.raises(FishrayError, match=rf"sheet\.csv.*{cause}"):
        survey.count_fish(sheet)
    assert list(survey.count_fish()) == ["BRUV01/a", "BRUV02/a", "BRUV03/a"]


@pytest.mark.parametrize(
    "rows",
    [
        "A,BRUV01,0:04:00\nB,BRUV02,0:00:02",  # one short recording
        "A,BRUV01,0:04:00\nB,later,0:04:00",  # the only one that is uploaded
        "A,BRUV01,3:00:00\nB,BRUV01,0:00:02",  # a transect in a chapter that is not uploaded
        "A,BRUV03,3:00:00",  # a partial file
    ],
)
def test_a_short_video_does_not_stop_the_campaign(survey, caplog, rows):
    videos = read_videos(survey.results)
    videos[2].status = "partial"
    write_videos(survey.results, videos, {})

    counts = survey.count_fish(f"deployment,path,start\n{rows}")

    assert (counts["A"]["max_n"], counts.get("BRUV02/a", counts.get("B"))["max_n"]) == (None, 2)
    assert re.search("cell C2 .* lies outside its video.* its counts are NULL", caplog.text)


def test_a_stored_sheet_is_used_despite_the_checks(survey, caplog):
    values = [{"latitude": 1, "window_start_s": 33300, "ignore_regions": "900 0 950 9"}, {"latitude": 2}]
    rows = [{"place": "old.csv, row 2", "deployment": "A", "path": "BRUV01", "values": each} for each in values]
    survey.write_file("results/_sheets/deployments.json", json.dumps(rows))

    assert survey.count_fish()["BRUV02/a"]["max_n"] == 2
    assert re.search("row 2: the window of 'A' lies outside.*region outside the frame", caplog.text, re.DOTALL)


@pytest.mark.parametrize("content", [None, "", '[{"place": '])
def test_a_lost_or_damaged_stored_sheet_is_restored(survey, tmp_path, content):
    expected = survey.count_fish("deployment,path,window_start_s\nA,BRUV01,2")
    file = tmp_path / "results/_sheets/deployments.json"
    intact = file.read_bytes()
    file.unlink() if content is None else file.write_text(content)

    assert survey.count_fish() == expected
    assert file.read_bytes() == intact


def test_a_region_setting_must_overlap_the_frame(survey, caplog):
    with pytest.raises(UsageError, match=r"count\.ignore_regions: .* outside the frame"):
        survey.count_fish(ignore_regions="0 600 800 700")
    assert survey.count_fish(ignore_regions="0 0 9999 100")["BRUV02/a"]["max_n"] == 1
    assert "extends beyond the frame" in caplog.text


def test_non_breaking_spaces_match_in_names_and_paths(tmp_path):
    survey = DetectionFixture(tmp_path).add_videos({"rig 1.mp4": make_shoal(1), "rig\u202f2.mp4": make_shoal(2)})
    counts = survey.count_fish("deployment,path,camera\nD\xa01,rig\xa01,A\nD 1,rig\u202f2,A")
    assert {name: row["effort_s"] for name, row in counts.items()} == {"D 1": 20}


def test_a_run_checks_the_sheet_before_it_detects(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    write_clip(tmp_path / "videos" / "a.mp4", frames=2)
    videos, results, sheet = (str(tmp_path / name) for name in ("videos", "results", "sheet.csv"))
    overrides = {"count.deployments": sheet}
    (tmp_path / "sheet.csv").write_text("path,Start time\na,09:15:00")

    for start_run in (fishray.dry_run, fishray.run):
        with pytest.raises(FishrayError, match=r"cell B2 .* lies outside its video"):
            start_run(videos, results, "starter", overrides=overrides)
    assert [video.status for video in fishray.status(results).videos] == ["pending"]

    (tmp_path / "sheet.csv").write_text("path,Start time\na,0:00:00")
    assert fishray.run(videos, results, overrides=overrides).counts[0]["complete"]
    output = CliRunner().invoke(app, ["run", "--out", results, "--deployments", sheet, "--dry-run"]).stdout
    assert "sheet: column B 'Start time' → window start" in output
