from importlib.metadata import distribution

import pytest

from fishray.errors import FishrayError
from fishray.settings.loading import load_tracker
from fishray.tracking.settings import PRESETS
from tests.tracking.online.scenes import make_settings


@pytest.fixture
def load_yaml(tmp_path):
    def load_text(text):
        (tmp_path / "mine.yaml").write_text(text)
        return load_tracker(str(tmp_path / "mine.yaml"))

    return load_text


def test_a_preset_by_name():
    assert load_tracker("SLR-TDR") == PRESETS["slr-tdr"]
    with pytest.raises(FishrayError, match="the presets are sort, bytetrack"):
        load_tracker("bot-sort")


def test_overrides_apply_to_a_preset(load_yaml):
    assert load_yaml("preset: slr\nfuse_score: no") == make_settings("slr", fuse_score=False)
    assert load_yaml("high_score: 0.4") == make_settings("linked", high_score=0.4)
    assert load_yaml("linker: {max_gap_s: 5}").linker == PRESETS["linked"].linker.model_copy(update={"max_gap_s": 5})


@pytest.mark.parametrize("name", PRESETS)
def test_serialized_settings_round_trip(load_yaml, name):
    assert load_yaml(PRESETS[name].model_dump_json()) == PRESETS[name]


@pytest.mark.parametrize("name", ["botsort", "bytetrack"])
def test_ultralytics_default_files_are_the_presets_with_a_buffer_in_frames(name):
    path = distribution("ultralytics").locate_file(f"ultralytics/cfg/trackers/{name}.yaml")
    assert load_tracker(str(path)) == make_settings(name, lost_lifetime_steps=30)


def test_ultralytics_without_camera_motion_or_low_boxes(load_yaml):
    settings = load_yaml("tracker_type: BoTSORT\ngmc_method: None\ntrack_low_thresh: 0.4")
    assert not settings.camera_motion
    assert settings.low_score == settings.high_score


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hihg_score: 0.3", "the nearest is 'high_score'"),
        ("high_score: 30", "high_score.*less than or equal to 1"),
        ("low_score: 0.5", "must not exceed high_score"),
        ("preset: deepsort", "no preset is called 'deepsort'"),
        ("tracker_type: botsort\ntrack_bufer: 9", "the nearest is 'track_buffer'"),
        ("tracker_type: ocsort\ndelta_t: 3", "botsort or bytetrack, not 'ocsort'"),
        ("tracker_type: botsort\nappearance_thresh: 80", "appearance_thresh"),
        ("track_buffer: 9", "in an ultralytics file, tracker_type must be"),
        ("a: [", "not valid YAML"),
        ("", "expected lines of"),
    ],
)
def test_error_names_the_file_and_the_cause(load_yaml, text, cause):
    with pytest.raises(FishrayError, match=rf"mine\.yaml: .*{cause}"):
        load_yaml(text)


def test_error_names_a_missing_file(tmp_path):
    with pytest.raises(FishrayError, match=r"gone\.yaml: cannot be read"):
        load_tracker(str(tmp_path / "gone.yaml"))
