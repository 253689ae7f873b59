import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.counting.measures import find_crossings, get_direction_names
from fishray.counting.observations import Shape, parse_line, parse_regions
from tests.counting.records import make_observations

POINTS = st.tuples(st.integers(0, 10), st.integers(-20, 30))


def list_crossings(path, line):
    rows, is_forward = find_crossings(make_observations([(1, {0})] * len(path), path), line)
    return [
        (row, get_direction_names(line)[direction]) for row, direction in zip(rows, is_forward.tolist(), strict=True)
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.integers(0, 3), POINTS)))
def test_a_mid_line_compares_first_and_last_centre(frames):
    centres = [point for frame in frames for _, point in sorted(frame.items())]
    observations = make_observations([(1, set(frame)) for frame in frames], centres)
    sides = {
        track: [frame[track][0] >= 5 for frame in frames if track in frame] for track in set(observations.track_ids)
    }

    rows, is_forward = find_crossings(observations, parse_line("vertical").to_pixels(10, 10))

    expected = [
        (track, track_sides[-1]) for track, track_sides in sorted(sides.items()) if track_sides[0] != track_sides[-1]
    ]
    assert sorted(zip(observations.track_ids[rows], is_forward, strict=True)) == expected


@pytest.mark.parametrize("endpoints", [(5, 0, 5, 10), (5, 10, 5, 0)])
def test_only_passing_between_the_ends_is_a_crossing(endpoints):
    assert list_crossings([(0, 5), (9, 5), (0, 5), (9, 5), (8, 5)], Shape(*endpoints)) == [(3, "right")]
    assert list_crossings([(9, 11), (0, 12)], Shape(*endpoints)) == []


def test_a_horizontal_line_is_crossed_up_or_down():
    assert list_crossings([(3, 9), (3, 0)], Shape(10, 4, 0, 6)) == [(1, "up")]


@pytest.mark.parametrize("text", ["0 90 50 100", "0,90,50,100", "[0, 90, 50, 100];", "0 .9 0,5 1", "0% 90% 50 % 100%"])
def test_a_region_is_parsed_in_every_notation(text):
    assert [region.to_pixels(100, 100) for region in parse_regions(text)] == [Shape(0, 90, 50, 100)]


@pytest.mark.parametrize("text", ["1 2 3", "50 50 20 20", "0 0 50% 200", "a b c d", "0 0 nan 5"])
def test_an_invalid_region_is_rejected(text):
    with pytest.raises(ValueError, match=r"four numbers|not a corner and a size"):
        parse_regions(text)
