from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.video.chapters import group_chapters


def test_gopro_chapters_group_by_directory_and_recording():
    expected = {
        "a/GX010042.MP4": ("a/GX0042", 1),
        "a/gx020042.mp4": ("a/GX0042", 2),
        "a/GX010043.MP4": ("a/GX0043", 1),
        "b/GX020042.MP4": ("b/GX0042", 2),
        "GOPR0007.MP4": ("GOPR0007", 1),
        "GP010007.MP4": ("GOPR0007", 2),
        "DJI_0001.MOV": ("DJI_0001", 1),
    }

    assert group_chapters(expected) == expected


def test_names_that_differ_only_in_suffix_stay_apart():
    assert group_chapters(["a.mp4", "a.mov"]) == {"a.mp4": ("a.mp4", 1), "a.mov": ("a.mov", 1)}


def test_a_joined_copy_is_not_taken_for_a_chapter():
    assert group_chapters(["GX0042.MP4", "GX020042.MP4"])["GX0042.MP4"][0] != "GX0042"


STEMS = st.sampled_from(["a", "a.mp4", "a.mp4.mp4", "GX010001", "gx010001", "GX020001", "GX0001", "GOPR0001"])


@settings(derandomize=True, deadline=None)
@given(st.sets(st.builds("{}{}".format, STEMS, st.sampled_from([".mp4", ".MP4", ".mov"]))))
def test_no_two_files_have_the_same_sequence_and_chapter(names):
    assert len(set(group_chapters(names).values())) == len(names)
