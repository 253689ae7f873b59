"""Which files form one sequence. The sizes and times are synthetic."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.counting.settings import CountSettings
from fishray.deployments.resolve import plan_deployments
from fishray.deployments.sequences import assign_sequences
from fishray.deployments.sheets import Sheets
from fishray.formats.deployments import SheetRow
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence
from fishray.storage.views import find_redundant_views

FAT32_SIZE, DJI_SIZE, GOPRO_SIZE, SMALL_SIZE = 2**32 - 5_000_000, 3_770_000_000, 4_002_000_000, 500_000_000


def make_video(name, size_bytes=SMALL_SIZE, created=None, **fields):
    fields = {"status": "ok", "width": 1920, "height": 1080, "fps": 25.0, "duration_s": 600.0} | fields
    creation_time = f"2026-03-01T{created}.000000Z" if created else ""
    return Video(name, f"/archive/{name}", size_bytes=size_bytes, creation_time=creation_time, **fields)


def make_sheets(*rows):
    return Sheets([], [SheetRow(f"sheet.csv: row {index}", *row) for index, row in enumerate(rows, 2)], [])


def group_videos(videos, sheets=None):
    assign_sequences(videos, Results("/nonexistent"), sheets or make_sheets())
    return {name: [video.chapter for video in chapters] for name, chapters in by_sequence(videos).items()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("D01_L_GX010118 D01_L_GX020118 D01_R_GX020118", {"D01_L_GX010118": [1, 2], "D01_R_GX020118": [1]}),
        ("CAM2GX010117 CAM2GX030117", {"CAM2GX010117": [1, 3]}),
        ("GX010117_reef GX020117_reef GX020117_sand", {"GX010117_reef": [1, 2], "GX020117_sand": [1]}),
        ("L_GOPR0007 L_GP010007", {"L_GOPR0007": [1, 2]}),
        ("100GOPRO/GX010999 101GOPRO/GX020999 101GOPRO/GX030999", {"100GOPRO/GX0999": [1, 2, 3]}),
        ("100GOPRO/GX010001 101GOPRO/GX010001", {"100GOPRO/GX0001": [1], "101GOPRO/GX0001": [1]}),
        ("a/100GOPRO/GX010999 b/101GOPRO/GX020999", {"a/100GOPRO/GX0999": [1], "b/101GOPRO/GX0999": [2]}),
        ("GHAA0001 GHAA0002 GHAB0003", {"GHAA0001": [1, 2], "GHAB0003": [1]}),
        ("DJI_0001 DJI_0002", {"DJI_0001": [1], "DJI_0002": [1]}),
    ],
)
def test_names_join_only_gopro_files(names, expected):
    assert group_videos([make_video(f"{name}.MP4") for name in names.split()]) == expected


@pytest.mark.parametrize(
    "names",
    [
        "DJI_0001.MP4 DJI_0002.MP4",
        "DJI_20260301100000_0001_D.MP4 DJI_20260301101000_0002_D.MP4",
        "100MEDIA/DJI_0998.MP4 101MEDIA/DJI_0999.MP4",
        "Left_MAH00354.MP4 Left_MAH00355.MP4",
        "C0009.MP4 C0010.MP4",
        "MVI_0412.MOV MVI_0413.MOV",
    ],
)
@pytest.mark.parametrize(("created", "sequence_count"), [("10:10:01", 1), ("10:10:20", 2)])
def test_creation_times_join_numbered_files(names, created, sequence_count):
    first, second = names.split()
    videos = [make_video(first, FAT32_SIZE, "10:00:00"), make_video(second, created=created)]

    assert len(group_videos(videos)) == sequence_count
    assert videos[1].offset_s == (600 if sequence_count == 1 else 0)


@pytest.mark.parametrize(
    ("first", "second", "is_joined"),
    [
        ({"size_bytes": FAT32_SIZE}, {}, True),
        ({"size_bytes": 2_124_000_000}, {}, True),
        ({"size_bytes": DJI_SIZE}, {}, False),
        ({"size_bytes": FAT32_SIZE}, {"width": 1280}, False),
        ({"size_bytes": FAT32_SIZE}, {"status": "failed", "fps": None, "duration_s": None}, True),
        ({"size_bytes": DJI_SIZE, "timecode": "23:55:00:00"}, {"timecode": "00:05:00:00"}, True),
        ({"timecode": "01:00:00:00"}, {"timecode": "01:10:00:00"}, False),
        ({"size_bytes": DJI_SIZE, "created": "10:10:00"}, {"created": "10:11:40", "duration_s": 100.0}, True),
        ({"created": "10:00:00", "duration_s": 1.0}, {"created": "10:00:00", "duration_s": 1.0}, False),
    ],
)
def test_size_and_timecode_as_evidence(first, second, is_joined):
    assert (len(group_videos([make_video("00000.MTS", **first), make_video("00001.MTS", **second)])) == 1) == is_joined


@pytest.mark.parametrize(
    ("rows", "sequence_count"),
    [
        ([("A", "C0001.MP4", {"window_end_s": 900})], 1),
        ([("A", "C0001.MP4", {}), ("A", "C0002.MP4", {})], 1),
        ([("A", "C0001.MP4", {}), ("B", "C0002.MP4", {})], 2),
        ([("B", "C0002.MP4", {"window_end_s": 60})], 2),
        ([("A", "C0001.MP4", {"camera": "left"}), ("A", "C0002.MP4", {"camera": "right"})], 2),
        ([("A", "C0001.MP4", {}), ("A", "C0002.MP4", {"offset_s": 700})], 2),
        ([("A", "C0001.MP4", {}), ("A", "C0002.MP4", {"join": False})], 2),
    ],
)
def test_a_sheet_can_forbid_a_join(rows, sequence_count):
    videos, sheets = [make_video("C0001.MP4", FAT32_SIZE), make_video("C0002.MP4")], make_sheets(*rows)

    assert len(group_videos(videos, sheets)) == sequence_count
    assert plan_deployments(videos, sheets, CountSettings())


def test_a_sheet_declares_a_join_within_each_camera():
    names = [f"drop/{camera} part {part}.mp4" for camera in ("left", "right") for part in (9, 10)]

    groups = group_videos(list(map(make_video, names)), make_sheets(("A", "drop", {"join": True})))

    assert groups == {"drop/left part 9": [1, 2], "drop/right part 9": [1, 2]}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([GOPRO_SIZE], [2]), ([SMALL_SIZE], []), ([11 * 10**9] * 2, [3]), ([11 * 10**9, GOPRO_SIZE], [])],
)
def test_a_last_chapter_of_the_split_size_has_a_missing_successor(sizes, expected):
    videos = [make_video(f"GX0{chapter}0001.MP4", size) for chapter, size in enumerate(sizes, 1)]
    group_videos(videos)

    assert plan_deployments(videos, make_sheets(), CountSettings())[0].sequences[0].missing_chapters == expected


def test_one_view_of_each_shot_remains():
    kept = ["DJI_20260301100000_0001_W.MP4", "DJI_0002_Z.MP4", "b/DJI_0002_T.MP4", "CLIP/C0001.MP4", "SUB/C0002S03.MP4"]
    redundant = ["DJI_20260301100001_0001_Z.MP4", "DJI_20260301100000_0001_T.MP4", "DJI_0002_T.MP4", "SUB/C0001S03.MP4"]

    assert find_redundant_views(kept + redundant) == set(redundant)


NAMES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "100GOPRO/", "101GOPRO/"]),
    st.sampled_from(["GX010001", "gx020001", "GX020001", "L_GX010001", "L_GX020001", "GX0001", "C0001", "C0002"]),
    st.sampled_from([".MP4", ".mp4", ".mov"]),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(NAMES, unique=True, max_size=12))
def test_positions_are_unique_and_independent_of_the_order(names):
    forwards, backwards = ([make_video(name, FAT32_SIZE) for name in order] for order in (names, names[::-1]))

    assert group_videos(forwards) == group_videos(backwards)
    assert forwards == backwards[::-1]
    assert len({(video.sequence_id, video.chapter) for video in forwards}) == len(names)
