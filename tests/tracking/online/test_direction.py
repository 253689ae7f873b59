"""TDR's rules, on two fish that meet head on at 2 px a frame and then both accelerate.

In the last frame they are predicted at 99.7 and 100.3 and detected at 104 and 96. Swapping them costs 0.169
each and keeping them 0.194, so overlap alone swaps them; a full reversal adds 0.05 to each swapped pair.
"""

import pytest

from tests.tracking.online.scenes import make_box, make_settings, track_last_frame

AGE = 60
RIGHTWARD = [make_box(99.7 - 2 * steps_left) for steps_left in range(AGE, 0, -1)]
LEFTWARD = [make_box(100.3 + 2 * steps_left) for steps_left in range(AGE, 0, -1)]
APPROACH = list(zip(RIGHTWARD, LEFTWARD, strict=True))
CROSSING = [*APPROACH, [make_box(104), make_box(96)]]
KEPT, SWAPPED = [1, 2], [2, 1]


def test_direction_keeps_crossing_fish_apart():
    assert track_last_frame(CROSSING, make_settings("slr")) == SWAPPED
    assert track_last_frame(CROSSING, make_settings("slr-tdr")) == KEPT


@pytest.mark.parametrize(
    ("setting", "active_value", "inactive_value"),
    [
        ("tdr_weight", 0.03, 0.02),  # equations 12 and 13: a reversal costs the weight itself
        ("tdr_min_age_steps", AGE, AGE + 1),  # equation 14
        ("tdr_min_sizes_per_step", 0.07, 0.072),  # equation 15: 2 / √800 = 0.0707
        ("tdr_cost_margin", 0.03, 0.02),  # equation 16
    ],
)
def test_each_condition_has_its_threshold(setting, active_value, inactive_value):
    assert track_last_frame(CROSSING, make_settings("slr-tdr", **{setting: active_value})) == KEPT
    assert track_last_frame(CROSSING, make_settings("slr-tdr", **{setting: inactive_value})) == SWAPPED


def test_one_track_choosing_between_two_boxes_is_not_reranked():
    frames = [*([box] for box in RIGHTWARD), [make_box(104), make_box(96)]]
    assert track_last_frame(frames, make_settings("slr-tdr")) == [None, 1]


def test_two_tracks_after_one_box_are_not_reranked():
    assert track_last_frame([*APPROACH, [make_box(104)]], make_settings("slr-tdr")) == [2]


def test_no_edge_is_added():
    assert track_last_frame(CROSSING, make_settings("slr-tdr", match_cost_limit=0.18)) == SWAPPED


def test_no_edge_is_removed():
    side_by_side = [[make_box(2 * step, y=100), make_box(2 * step, y=100.5)] for step in range(AGE)]
    both_turn_back = [make_box(2 * AGE - 6, y=100), make_box(2 * AGE - 6, y=100.5)]
    assert set(track_last_frame([*side_by_side, both_turn_back], make_settings("slr-tdr", tdr_weight=1))) == {1, 2}
