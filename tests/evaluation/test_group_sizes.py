import json

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError
from tests.support.detection_results import DetectionFixture, SyntheticFish, make_shoal

SIZES = ("group_id", "start_s", "end_s", "max_n", "track_count")
SUBTITLES = "".join(
    f"{n + 1}\n00:00:0{n},000 --> 00:00:0{n},999\n2026-05-01 10:00:0{n}\n[latitude: 37.{n}] [longitude: -8.5] "
    f"[rel_alt: 4{n} abs_alt: 60]\n\n"
    for n in range(10)
)


@pytest.fixture
def survey(tmp_path):
    """Two animals appear, then three. One of the three has a short track."""
    pod = [
        *make_shoal(2, start_s=1, end_s=3),
        SyntheticFish(3, 7, 10),
        SyntheticFish(4, 7, 10),
        SyntheticFish(5, 8.5, 10),
    ]
    return DetectionFixture(tmp_path).add_videos({"DJI_0001.MP4": pod, "DJI_0002.MP4": None})


def test_a_gap_ends_an_encounter_and_short_tracks_are_excluded(survey):
    survey.count_fish()
    assert survey.read_rows("groups", *SIZES) == [("1", 1, 10, 3, 5)]
    survey.count_fish(group_silence_s=3, group_min_track_s=2)
    assert survey.read_rows("groups", *SIZES) == [("1", 1, 3, 2, 2), ("2", 7, 10, 2, 2)]
    survey.count_fish(group_min_score=0.95)
    assert survey.read_rows("groups") == []


def test_segments_replace_encounters(survey):
    rows = "DJI_0001.MP4,0:00:03,0:00:07,calm,Fish\nDJI_0001,7 s,,pod,fish\nDJI_0002,0,5 s,lost,fish"
    survey.count_fish(
        "deployment,path,start_s\nflight,.,1",
        segments=survey.write_file("s.csv", f"file,start,end,segment,class\n{rows}"),
    )
    assert survey.read_rows("groups", *SIZES) == [
        ("calm", 2, 6, 0, 0),
        ("pod", 6, 9, 3, 3),
        ("lost", 9, 14, None, None),
    ]
    with pytest.raises(FishrayError, match=r"s\.csv, row 2: 'DJI_9' is no video"):
        survey.count_fish(segments=survey.write_file("s.csv", "file,start_s\nDJI_9,0"))


def test_subtitles_give_the_position_even_if_added_later_or_deleted(survey):
    columns = ("max_n", "recorded_at", "latitude", "longitude", "height_m")
    survey.write_file("archive/DJI_0001.SRT", "\0 not subtitles")
    survey.count_fish()
    assert survey.read_rows("groups", *columns) == [(3, None, None, None, None)]

    survey.write_file("archive/DJI_0001.SRT", SUBTITLES)
    survey.count_fish()
    (survey.archive / "DJI_0001.SRT").unlink()
    assert survey.read_rows("groups", *columns) == [(3, "2026-05-01T10:00:08", 37.8, -8.5, 48)]
    survey.count_fish(group_silence_s=3)
    assert survey.read_rows("groups", "latitude") == [(37.1,), (37.8,)]


@pytest.mark.parametrize(
    "sheet",
    [
        "video;start_s;end_s;Group size\nDJI_0001.MP4;0;5;2\nDJI_0001.MP4;5;10;6\nDJI_0002.MP4;0;9;4",
        "deployment,group,count\nDJI_0001,1,2\nDJI_0001,2,6\nDJI_0002,1,4",
    ],
)
def test_group_sizes_are_compared_with_observer_counts(survey, sheet):
    survey.count_fish(group_silence_s=3)

    evaluation = fishray.evaluate(survey.results_directory, groups=survey.write_file("people.csv", sheet))

    expected = {"groups": 2, "mae": 1.5, "bias": -1.5, "rmse": 4.5**0.5, "exact": 0.5, "within_one": 0.5}
    assert evaluation.groups.errors["max_n"] == pytest.approx(expected)
    assert evaluation.warnings == ["1 group(s) were not analysed and are left out: DJI_0002"]


def test_the_command_shows_both_estimates(survey):
    survey.count_fish()
    arguments = [
        "evaluate",
        str(survey.results_directory),
        "--groups",
        survey.write_file("people.csv", "video,count\nDJI_0001,5"),
    ]
    errors = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["groups"]["errors"]
    assert (errors["max_n"]["mae"], errors["track_count"]["mae"]) == (2, 0)
    assert "Most seen at once 1 2.00 -2.00" in " ".join(CliRunner().invoke(app, arguments).stdout.split())


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("DJI_0001,2,\nDJI_0001,3,", "give each a start and an end"),
        ("DJI_0001,2-3,", "cell B2"),
        ("DJI_0001,2,orca", "'orca' is not one of the classes"),
        ("DJI_0002,2,", "video that was analysed"),
    ],
)
def test_counts_that_cannot_be_compared_are_rejected(survey, rows, cause):
    survey.count_fish()
    with pytest.raises(FishrayError, match=cause):
        fishray.evaluate(
            survey.results_directory, groups=survey.write_file("people.csv", f"video,count,species\n{rows}")
        )
