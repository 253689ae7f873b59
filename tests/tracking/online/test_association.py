"""The matching rounds, including SLR's rules. A stationary fish is predicted at exactly its last position."""

import pytest

from tests.tracking.online.scenes import make_box, make_settings, track_last_frame

STATIONARY = [[make_box(100)]] * 5


def test_a_low_box_recovers_an_unmatched_track():
    frames = [*STATIONARY, [make_box(100, score=0.2)]]
    assert track_last_frame(frames, make_settings("slr")) == [1]
    assert track_last_frame(frames, make_settings("sort")) == [None]


def test_slr_discards_boxes_at_or_below_0_15():
    frames = [*STATIONARY, [make_box(100, score=0.15)]]
    assert track_last_frame(frames, make_settings("slr")) == [None]
    assert track_last_frame(frames, make_settings("botsort")) == [1]


def test_slr_needs_an_iou_of_0_6():
    at_0_60, at_0_57 = make_box(110, score=0.2), make_box(111, score=0.2)
    assert track_last_frame([*STATIONARY, [at_0_60]], make_settings("slr")) == [1]
    assert track_last_frame([*STATIONARY, [at_0_57]], make_settings("slr")) == [None]
    assert track_last_frame([*STATIONARY, [at_0_57]], make_settings("botsort")) == [1]


@pytest.mark.parametrize(("score", "expected"), [(0.24, [None]), (0.25, [1])])
def test_a_low_box_never_starts_a_track(score, expected):
    assert track_last_frame([[make_box(100, score)]], make_settings("slr", new_track_score=0)) == expected


def test_a_low_box_does_not_confirm_a_new_track():
    assert track_last_frame([[], [make_box(100)], [make_box(100, score=0.2)]], make_settings("slr")) == [None]


def test_a_high_box_wins_over_a_low_one_that_fits_better():
    assert track_last_frame([*STATIONARY, [make_box(100, score=0.2), make_box(115)]], make_settings("slr")) == [None, 1]


@pytest.mark.parametrize(("recover_lost_tracks", "expected"), [(False, [None]), (True, [1])])
def test_low_boxes_recover_lost_tracks_behind_a_setting(recover_lost_tracks, expected):
    frames = [*STATIONARY, [], [make_box(100, score=0.2)]]
    assert track_last_frame(frames, make_settings("slr", recover_lost_tracks=recover_lost_tracks)) == expected


def test_a_fused_score_raises_the_cost():
    frames = [*STATIONARY, [make_box(115, score=0.4)]]  # IoU 0.45: the cost is 0.82 fused and 0.55 plain
    assert track_last_frame(frames, make_settings("botsort")) == [None]
    assert track_last_frame(frames, make_settings("botsort", fuse_score=False)) == [1]
    assert track_last_frame(frames, make_settings("botsort", match_cost_limit=0.85)) == [1]


def test_confirmation_has_its_own_limit():
    frames = [[], [make_box(100, score=0.29)], [make_box(100, score=0.29)]]  # the cost is 0.71
    assert track_last_frame(frames, make_settings("botsort")) == [None]
    assert track_last_frame(frames, make_settings("botsort", confirm_cost_limit=0.72)) == [1]


def test_a_lost_track_is_matched_before_an_unconfirmed_one():
    frames = [*STATIONARY, [make_box(130)], [make_box(120)]]
    assert track_last_frame(frames, make_settings("botsort")) == [1]
