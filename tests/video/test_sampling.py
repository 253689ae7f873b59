import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.video.index import VideoIndex
from fishray.video.sampling import compute_frame_weights_s, find_split_points, sample_frames, select_probe_frames


def make_index(timestamps, tick_s, keyframes=(0,)):
    duration_s = (timestamps[-1] - timestamps[0] + 1) * tick_s
    return VideoIndex(np.array(timestamps), np.array(keyframes), tick_s, duration_s, 64, 64, 0, None)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=200), st.none() | st.floats(0.1, 2000))
def test_samples_start_at_zero_and_their_weights_cover_the_file(steps, fps):
    index = make_index(np.cumsum(steps), 0.001)

    sampling = sample_frames(index, fps)

    assert sampling.frames[0] == 0
    weights_s = compute_frame_weights_s(index, sampling.frames, sampling.frames)
    assert (weights_s > 0).all()
    assert weights_s.sum() == pytest.approx(index.duration_s)
    assert len(sampling.frames) <= (index.duration_s * fps + 2 if fps else len(steps))


def test_rounded_timestamps_still_give_an_even_stride():
    index = make_index(np.round(np.arange(300) * 1000 / 30).astype(int), 0.001)

    assert sample_frames(index, 10).frames.tolist() == list(range(0, 300, 3))
    assert sample_frames(index, 30).frames.tolist() == sample_frames(index, 50).frames.tolist() == list(range(300))


def test_a_split_point_is_one_sampled_frame_after_a_keyframe():
    index = make_index(np.arange(60), 1 / 30, keyframes=[0, 20, 40, 58])

    assert find_split_points(index, sample_frames(index, None)).tolist() == [21, 41, 59]
    assert find_split_points(index, sample_frames(index, 5)).tolist() == [30, 48]


@pytest.mark.parametrize(
    ("keyframe_step", "expected"), [(30, [0, 30, 60, 90]), (20, [0, 20, 40, 60, 80]), (70, [0, 30, 60, 70])]
)
def test_probes_prefer_keyframes_and_keep_the_requested_rate(keyframe_step, expected):
    index = make_index(np.arange(100), 1001 / 30000, keyframes=range(0, 100, keyframe_step))

    assert select_probe_frames(index, sample_frames(index, None), 1).tolist() == [*expected, 99]


def test_a_probes_weight_covers_its_interval_but_not_that_of_a_missing_probe():
    index, probe_frames = make_index(np.arange(13), 1), np.array([0, 3, 6, 9, 12])

    assert compute_frame_weights_s(index, np.array([0, 3, 4, 5, 6, 12]), probe_frames).tolist() == [3, 1, 1, 1, 3, 1]
