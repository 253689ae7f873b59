import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.counting.measures import (
    Abundance,
    TimeBins,
    filter_tracks,
    find_encounters,
    measure_abundance,
    summarise_tracks,
)
from fishray.counting.observations import NO_TRACK
from tests.counting.records import make_observations

FRAMES = st.lists(st.tuples(st.integers(1, 500).map(lambda n: n / 100), st.sets(st.integers(0, 8))), min_size=1)


def test_no_analysed_frames_differs_from_a_count_of_zero():
    assert measure_abundance(make_observations([])) == Abundance(None, None, None, None, None)
    assert measure_abundance(make_observations([(1, set())])) == Abundance(0, None, 0, None, 0)


@settings(derandomize=True, deadline=None)
@given(FRAMES.filter(lambda frames: frames[-1][1]))
def test_measures_follow_their_definitions(frames):
    observations, counts = make_observations(frames), [len(ids) for _, ids in frames]

    abundance = measure_abundance(observations)

    assert (abundance.max_n, abundance.max_n_time_s) == (max(counts), observations.times_s[counts.index(max(counts))])
    assert abundance.mean_count == pytest.approx(sum(w * len(ids) for w, ids in frames) / sum(w for w, _ in frames))
    assert abundance.first_seen_s == next(
        time for time, count in zip(observations.times_s, counts, strict=True) if count
    )
    assert abundance.track_count == len(set().union(*(ids for _, ids in frames)))


def test_a_point_may_represent_many_animals_without_identity():
    observations = replace(
        make_observations([(1, {0, 1}), (1, {0})]), counts=np.array([1, 2, 40]), track_ids=np.full(3, NO_TRACK)
    )
    assert measure_abundance(observations) == Abundance(40, 1, 21.5, 0, None)


@settings(derandomize=True, deadline=None)
@given(FRAMES, st.sampled_from([0.1, 0.7, 3, 60]))
def test_each_bin_holds_the_measures_of_its_frames(frames, bin_s):
    observations = make_observations(frames)
    bins = TimeBins.from_observations(observations, observations.effort_s, bin_s)

    values = bins.compute_measures(observations)

    assert bins.effort_s.sum() == pytest.approx(observations.effort_s)
    assert (np.diff(bins.edges_s) > 0).all()
    for index, (start_s, end_s) in enumerate(itertools.pairwise(bins.edges_s)):
        inside = [
            frame for frame, time_s in zip(frames, observations.times_s, strict=True) if start_s <= time_s < end_s
        ]
        expected = vars(measure_abundance(make_observations(inside)))
        for name, column in values.items():
            assert np.isnan(column[index]) if not inside else column[index] == pytest.approx(expected[name])


def test_an_interval_includes_its_start_and_excludes_its_end():
    observations = make_observations([(0.1, {step}) for step in range(10)])
    assert observations.slice_interval(0.1 + 0.2, 0.7).track_ids.tolist() == [3, 4, 5, 6]
    assert observations.slice_interval(0.3, 0.65).effort_s == 0.35


def test_an_encounter_ends_only_after_a_longer_gap():
    observations = make_observations([(1, {0}), (5, set()), (1, {1}), (5.5, set()), (1, {2}), (1, set())])
    assert find_encounters(observations, 5) == [(0, 7), (12.5, 13.5)]
    assert find_encounters(make_observations([(1, set())]), 5) == []


@settings(derandomize=True, deadline=None)
@given(FRAMES, st.floats(0.01, 9))
def test_every_observation_is_in_one_encounter(frames, max_gap_s):
    observations = make_observations(frames)
    encounters = [observations.slice_interval(*span) for span in find_encounters(observations, max_gap_s)]
    assert [track for encounter in encounters for track in encounter.track_ids] == observations.track_ids.tolist()


def test_short_and_low_score_tracks_are_filtered_out():
    observations = make_observations([(0.5, {0, 1, 2}), (0.5, {0, 2})])
    observations = replace(observations, scores=np.array([0.3, 0.9, 0.2, 0.3, 0.3], np.float32).astype(float))
    assert filter_tracks(observations, 1, 0.3).track_ids.tolist() == [0, 0]


def test_a_summary_has_speed_and_heading_only_where_there_is_motion():
    boxes = np.array([[10, 50, 20, 60], [0, 0, 5, 5], [40, 20, 50, 30]])

    first_rows, measures = summarise_tracks(
        np.array([7, 2, 7]), np.array([1.0, 1, 4]), boxes, np.array([0.5, 0.9, 0.7])
    )

    assert first_rows.tolist() == [1, 0]
    expected = {"start_s": [1, 1], "end_s": [1, 4], "boxes": [1, 2], "mean_score": [0.9, 0.6]}
    np.testing.assert_equal(measures, expected | {"speed": [np.nan, np.hypot(30, 30) / 3], "heading": [np.nan, 45]})
