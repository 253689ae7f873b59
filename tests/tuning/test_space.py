import numpy as np
import pytest

from fishray.errors import UsageError
from fishray.settings.loading import UltralyticsTracker, convert_ultralytics_settings, load_settings
from fishray.tracking.settings import PRESETS
from fishray.tuning.algorithms import count_candidates
from fishray.tuning.space import choose_search, choose_space, find_nearest_preset, get_setting


def build_space(tracker="botsort", **tune):
    settings = load_settings(None, {"tune": tune}, tracker)
    return choose_space(settings.tracker, settings.tune)


@pytest.mark.parametrize("preset", PRESETS)
def test_any_position_decodes_to_a_valid_tracker_with_the_candidates_values(preset):
    space = build_space(preset)
    positions = np.random.default_rng(0).uniform(-0.5, 1.5, (200, len(space.names)))

    for candidate in space.decode_positions(positions) + space.list_grid():
        tracker = space.build_tracker(candidate)
        assert tuple(get_setting(tracker, name) for name in space.names) == candidate
        assert all(dimension.has_value(value) for dimension, value in zip(space.dimensions, candidate, strict=True))


@pytest.mark.parametrize("preset", PRESETS)
def test_candidates_round_trip_through_positions(preset):
    space = build_space(preset)
    candidates = space.sample_candidates(200, np.random.default_rng(1))

    assert space.decode_positions(space.encode_candidates(candidates)) == candidates


@pytest.mark.parametrize("preset", PRESETS.keys() - {"botsort"})
def test_the_grid_of_a_preset_contains_its_defaults(preset):
    space = build_space(preset)

    assert find_nearest_preset(PRESETS[preset]) == preset
    assert PRESETS[preset].model_dump() in [
        space.build_tracker(candidate).model_dump() for candidate in space.list_grid()
    ]


def test_botsort_gets_the_papers_search():
    settings, space = load_settings(tracker="botsort"), build_space("botsort")

    assert choose_search(settings.tracker, settings.tune) == "ga"
    assert len(set(space.list_grid())) == 48
    assert (0.75, 0.2, 0.5, 60, 0.9) in space.list_grid()
    assert count_candidates("ga", space, settings.tune) == 48 + 10 * 100


def test_an_ultralytics_file_gets_the_space_of_its_tracker():
    for kind in ("botsort", "bytetrack"):
        tracker = convert_ultralytics_settings(UltralyticsTracker(tracker_type=kind, match_thresh=0.7))
        assert find_nearest_preset(tracker) == kind


def test_low_score_is_clamped_to_high_score_even_when_it_is_not_searched():
    assert build_space(space={"low_score": [0.4], "high_score": [0.3]}).list_grid() == [(0.3, 0.3)]
    assert build_space("slr", space={"high_score": [0.12]}).build_tracker((0.12,)).low_score == 0.12
    assert build_space("sort", space={"high_score": [0.6]}).build_tracker((0.6,)).low_score == 0.6


def test_searching_lost_lifetime_s_clears_lost_lifetime_steps():
    overrides = {"tracker.lost_lifetime_steps": 30, "tune.space.lost_lifetime_s": "1..3"}
    settings = load_settings(None, overrides, "slr")

    assert choose_space(settings.tracker, settings.tune).build_tracker((2.0,)).lost_lifetime_steps is None


def test_a_space_replaces_the_presets_or_extends_it():
    changes = {"fuse_score": [True, False], "low_score": None}

    assert build_space(space=changes).names == ["fuse_score"]
    extended = build_space(space=changes, extend_space=True).names
    assert extended == ["high_score", "new_track_score", "lost_lifetime_steps", "match_cost_limit", "fuse_score"]


def test_text_from_the_command_line_takes_each_settings_type():
    overrides = {"tune.space.linker.link_bias": "-1..1", "tune.space.fuse_score": "true,false"}
    settings = load_settings(None, overrides | {"tune.space.confirm_steps": "2..3"})

    grids = [dimension.grid for dimension in choose_space(settings.tracker, settings.tune).dimensions]

    assert repr(grids) == "[(-1.0, 0.0, 1.0), (True, False), (2, 3)]"


def test_a_logarithmic_range_has_the_geometric_mean_in_its_middle():
    space = build_space("linked", space={"linker.max_gap_s": {"low": 0.5, "high": 8, "log": True}})

    assert space.list_grid() == [(0.5,), (2.0,), (8.0,)]


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"space": {"high_scor": [0.3]}}, "unknown setting 'high_scor' .the nearest is 'high_score'"),
        ({"space": {"high_score": "0.2..1.5"}}, "high_score: Input should be less than or equal to 1"),
        ({"space": {"high_score": "0.5..0.2"}}, "low must be below high"),
        ({"space": {"high_score": {"low": 0.2}}}, "either low and high, or a list"),
        ({"space": {"high_score": []}}, "at least 1 item"),
        ({"space": {"high_score": {"low": 0, "high": 1, "log": True}}}, "must start above 0"),
        ({"space": {"high_score": {"low": 0.2, "high": 0.4, "grid": [0.5]}}}, "0.5 of high_score lies outside"),
        ({"space": {"fuse_score": "0..1"}}, "fuse_score is not a number"),
        ({"space": {"confirm_steps": "1.5..3"}}, "confirm_steps: Input should be a valid integer"),
        ({"space": {"linker.link_bias": [1]}}, "needs a tracker with a linker"),
        ({"space": {"lost_lifetime_s": [1], "lost_lifetime_steps": [2]}}, "only one of them"),
        ({"space": {}}, "no setting to search"),
        ({"objective": {"mAP": 1}}, "'mAP' is not one of the metrics HOTA"),
        ({"objective": "IDSW=-1"}, "must not be negative"),
        ({"objective": {"HOTA": 0}}, "a weight above 0"),
        ({"population": 10**6}, "at most 100,000"),
    ],
)
def test_errors_name_the_invalid_setting(tune, message):
    with pytest.raises(UsageError, match=message):
        build_space(**tune)


def test_an_oversized_grid_is_rejected_without_enumeration():
    values = np.linspace(0.3, 0.9, 200).tolist()
    space = build_space(
        space=dict.fromkeys(["high_score", "new_track_score", "match_cost_limit", "tdr_weight"], values)
    )

    with pytest.raises(UsageError, match="1,600,000,000 points"):
        count_candidates("grid", space, load_settings().tune)
