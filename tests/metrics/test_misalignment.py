from dataclasses import replace

import numpy as np
import pytest

from fishray.metrics.scoring import describe_misalignment
from fishray.metrics.trajectories import Trajectories

STEPS = np.arange(10, 70)
TRUTH = Trajectories(STEPS, np.ones(60), STEPS[:, None] * [3, 1, 3, 1] + [100, 200, 140, 220])
TRACKS = replace(TRUTH, boxes=TRUTH.boxes + np.random.default_rng(0).normal(0, 1, (60, 4)))


def test_tracks_that_fit_give_no_warning():
    assert describe_misalignment(TRUTH, TRACKS) is None


def test_low_recall_is_not_reported_as_misalignment():
    assert describe_misalignment(TRUTH, TRACKS.select_rows(STEPS < 32)) is None


@pytest.mark.parametrize(("shift", "expected"), [(1, "1 frame(s) earlier"), (-3, "3 frame(s) later")])
def test_a_frame_shift_is_reported(shift, expected):
    assert expected in describe_misalignment(TRUTH, replace(TRACKS, steps=STEPS + shift))


@pytest.mark.parametrize(
    ("scale", "expected"), [([0.5, 0.5], "0.5 times as wide"), ([1, 2], "2 times as high"), ([1e-3] * 2, "0.001 times")]
)
def test_a_different_scale_is_reported(scale, expected):
    assert expected in describe_misalignment(TRUTH, replace(TRUTH, boxes=TRUTH.boxes * (scale * 2)))


def test_tracks_of_another_video_are_reported():
    assert "barely overlap" in describe_misalignment(TRUTH, replace(TRACKS, boxes=TRACKS.boxes + 500))


def test_too_few_boxes_give_no_warning():
    assert describe_misalignment(TRUTH, replace(TRACKS, steps=STEPS + 1).select_rows(STEPS < 15)) is None
