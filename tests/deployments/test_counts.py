"""Counts by deployment, through `fishray.track`."""

import csv

import pytest

import fishray
from fishray.errors import FishrayError
from fishray.results.manifest import write_manifest
from tests.support.detection_results import DetectionFixture, SyntheticFish, make_shoal, select_columns


@pytest.fixture
def survey(tmp_path):
    return DetectionFixture(tmp_path)


def test_files_are_concatenated_and_max_n_is_not_summed(survey):
    survey.add_videos(
        {"reef/part10.mp4": make_shoal(3, start_s=2), "reef/part9.mp4": make_shoal(2, start_s=4), "alone.mp4": []}
    )

    counts = survey.count_fish("deployment,path,site,Bait Type\nD1,reef,North,squid", bin_s=8)

    row = counts["D1"]
    assert select_columns(row, "max_n", "max_n_time_s", "first_seen_s", "track_count", "effort_s") == (3, 12, 4, 5, 20)
    assert select_columns(row, "max_n_video_id", "max_n_frame", "max_n_track_ids") == ("reef/part10.mp4", 20, [1, 2, 3])
    assert select_columns(row, "mean_count", "complete", "reviewed", "source") == (
        pytest.approx(1.8),
        True,
        False,
        "tracks",
    )
    assert survey.read_rows("counts", "deployment", "max_n", class_name="ray") == [("D1", 0), ("alone", 0)]
    assert survey.read_rows("deployments", "sequence_id", "offset_s", "site", "bait_type") == [
        ("reef/part9", 0, "North", "squid"),
        ("reef/part10", 10, "North", "squid"),
        ("alone", 0, None, None),
    ]
    bins = survey.read_rows(
        "time_bins", "end_s", "max_n", "track_count", "effort_s", deployment="D1", class_name="fish"
    )
    assert bins == [(8, 2, 2, 8), (16, 3, 5, 8), (20, 3, 3, 4)]
    frames = survey.read_rows("frame_counts", "video_id", "frame", "time_s", "window_time_s", "count")
    assert (len(frames), frames[60]) == (140, ("reef/part10.mp4", 20, 2, 12, 3))


def test_only_the_window_counts_and_times_start_with_it(survey):
    survey.add_videos(
        {"GX010001.MP4": make_shoal(4, end_s=5), "GX020001.MP4": make_shoal(1, start_s=3), "GX030001.MP4": None}
    )

    row = survey.count_fish("deployment,file,start_s,duration_s\nA,gx010001.mp4,5,10")["A"]

    assert select_columns(row, "max_n", "first_seen_s", "max_n_video_time_s", "effort_s", "complete") == (
        1,
        8,
        3,
        10,
        True,
    )
    assert not survey.count_fish("deployment,file,start_s,duration_s\nA,GX0001,5,20")["A"]["complete"]


def test_what_was_not_analysed_is_null(survey):
    survey.add_videos(
        {"a/GX010001.MP4": make_shoal(1), "a/GX020001.MP4": None, "a/GX030001.MP4": [], "b.mp4": None, "c.mp4": []}
    )

    counts = survey.count_fish("sample,start_s\na,0\nb,0\nc,60\nlost,0", bin_s=10, line="vertical")

    assert select_columns(counts["a"], "max_n", "effort_s", "complete") == (1, 20, False)
    assert survey.read_rows("time_bins", "max_n", deployment="a", class_name="fish") == [(1,), (None,), (0,)]
    for name in ("b", "c", "lost"):
        assert select_columns(counts[name], "max_n", "track_count", "crossings_forward", "complete") == (
            None,
            None,
            None,
            False,
        )


@pytest.mark.parametrize(
    ("files", "sheet", "counted"),
    [
        (("a.mp4", "b.mp4"), "deployment,path,camera\nrig,a.mp4,1\nrig,b.mp4,2", 2),
        (("a.mp4", "b.mp4"), "deployment,path,camera,counted\nrig,a.mp4,1,\nrig,b.mp4,2,yes", 3),
        (("rig/Left/GX010001.MP4", "rig/Right/GX010001.MP4"), "deployment\nrig", 2),
        (("rig/L031_MAH01383.MP4", "rig/R032_MAH00367.MP4"), "deployment\nrig", 2),
        (("rig/cam1.mp4", "rig/cam2.mp4"), "deployment\nrig", 2),
    ],
)
def test_two_cameras_are_never_summed(survey, files, sheet, counted):
    row = survey.add_videos({files[0]: make_shoal(2), files[1]: make_shoal(3)}).count_fish(sheet)["rig"]
    assert select_columns(row, "max_n", "track_count", "effort_s") == (counted, counted, 10)
    assert sorted(survey.read_rows("deployments", "counted")) == [(False,), (True,)]


@pytest.mark.parametrize("files", [("rig/a/x.mp4", "rig/b/x.mp4"), ("rig/GX010001.MP4", "rig/GX010345.MP4")])
def test_ambiguous_cameras_need_a_camera_column(survey, files):
    with pytest.raises(FishrayError, match=r"row 2: .* may be two cameras"):
        survey.add_videos(dict.fromkeys(files, make_shoal(1))).count_fish("deployment\nrig")
    assert survey.count_fish("deployment,camera\nrig,only")["rig"]["effort_s"] == 20


@pytest.mark.parametrize(
    ("rows", "cause"), [("rig,left", "has the cameras left and right"), ("rig,left\nrig,right", "has two cameras")]
)
def test_a_cameras_row_cannot_match_the_other_camera(survey, rows, cause):
    with pytest.raises(FishrayError, match=cause):
        survey.add_videos({"rig/left.mp4": [], "rig/right.mp4": []}).count_fish(f"deployment,camera\n{rows}")


@pytest.mark.parametrize(
    "path", ["day 1/reef/a.mp4", "A.MP4", "reef/a", "./Day 1/reef/", r"E:\archive\day 1\reef\a.mp4", "archive/day 1"]
)
def test_equivalent_paths_match(survey, path):
    survey.add_videos({"day 1/reef/a.mp4": make_shoal(1), "day 2/b.mp4": []})
    assert survey.count_fish(f"deployment,path\nD,{path}")["D"]["max_n"] == 1


def test_a_file_row_overrides_a_directory_row(survey):
    survey.add_videos({"reef/a.mp4": make_shoal(1), "reef/b.mp4": make_shoal(2)})
    counts = survey.count_fish("deployment,path\nown,reef/b.mp4\nrest,reef")
    assert {name: row["max_n"] for name, row in counts.items()} == {"own": 2, "rest": 1}


def test_windows_cut_one_recording_into_transects(survey):
    survey.add_videos(
        {"rov.mp4": [SyntheticFish(0, end_s=4), SyntheticFish(2, start_s=6), SyntheticFish(3, start_s=6)]}
    )
    counts = survey.count_fish("deployment,path,start_s,end_s\nT1,rov,0,5\nT2,rov,5,10")
    assert [row["track_count"] for row in counts.values()] == [1, 2]


@pytest.mark.parametrize(
    ("sheet", "cause"),
    [
        ("path\nGX010001.MP4", "may be a/GX010001.MP4 or b/GX010001.MP4"),
        ("path\nelsewhere", "nor any other row names a video"),
        ("deployment,path\n1,a/GX010001.MP4\n2,a/GX020001.MP4", "is in both '1' and '2'"),
        ("deployment,path,start_s\n1,a/GX020001.MP4,3", "is chapter 2 of a recording"),
        ("deployment,path,start_s\n1,a/GX010001.MP4,3\n1,a/GX020001.MP4,0", "window_start_s differs"),
        ("deployment,path,camera\n1,a,left\n1,b,", "b/GX0001 has no camera"),
        ("deployment,path\nb/GX0001,a", "also a video that is in no deployment"),
    ],
)
def test_a_mismatched_sheet_is_rejected_and_not_stored(survey, sheet, cause):
    survey.add_videos({"a/GX010001.MP4": [], "a/GX020001.MP4": [], "b/GX010001.MP4": []})
    with pytest.raises(FishrayError, match=rf"sheet\.csv, row \d: .*{cause}"):
        survey.count_fish(sheet)
    assert list(survey.count_fish()) == ["a/GX0001", "b/GX0001"]


def test_ignore_regions_are_per_deployment(survey):
    survey.add_videos({"a.mp4": make_shoal(3), "b.mp4": make_shoal(3)})
    counts = survey.count_fish("path,ignore\na,0 0 800 100; 0 200 800 300\nb,", ignore_regions="0 0 100% 10%")
    assert [select_columns(row, "max_n", "max_n_track_ids") for row in counts.values()] == [(1, [2]), (2, [2, 3])]


def test_crossings_have_their_frame(survey):
    survey.add_videos({"weir.mp4": [SyntheticFish(0, x=300), SyntheticFish(2)]})
    assert survey.count_fish()["weir"]["crossings_forward"] is None

    row = survey.count_fish(line="vertical")["weir"]

    assert select_columns(row, "crossings_forward", "crossings_backward") == (1, 0)
    ((track_id,),) = survey.read_rows("tracks", "track_id", frame=0, y1=35)
    assert survey.read_rows("crossings", "track_id", "direction", "frame") == [(track_id, "right", 50)]


def test_crossings_of_the_salmon_labels_are_the_known_ones(test_data, survey):

    write_manifest(survey.results, [], {"count": {"source": "labels", "line": "vertical"}}, is_finished=False)
    fishray.import_mot(test_data / "salmon-simulated", survey.results_directory)

    totals = {}
    for name, *crossings in survey.read_rows("counts", "deployment", "crossings_forward", "crossings_backward"):
        totals[name] = [total + count for total, count in zip(totals.get(name, (0, 0)), crossings, strict=True)]
    with (test_data / "salmon-simulated" / "sequences.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert totals == {row["seq"]: [int(row["tracks_left_to_right"]), int(row["tracks_right_to_left"])] for row in rows}
    assert len(totals) == 150
