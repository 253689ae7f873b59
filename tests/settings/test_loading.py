from pathlib import Path

import pytest

from fishray.errors import UsageError
from fishray.settings.loading import load_settings
from fishray.tracking.settings import PRESETS


def write_job_file(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    return tmp_path / "job.yaml"


def test_precedence_is_overrides_then_job_file_then_defaults(tmp_path):
    config = write_job_file(
        tmp_path, "detect: {fps: 2, min_score: 0.1}\ntracker: {preset: botsort, high_score: 0.4}\ncluster:\n"
    )

    settings = load_settings(config, {"detect.fps": "5", "tracker.new_track_score": "0.5"})

    assert (settings.detect.fps, settings.detect.min_score, settings.detect.nms_iou) == (5, 0.1, None)
    assert settings.tracker == PRESETS["botsort"].model_copy(update={"high_score": 0.4, "new_track_score": 0.5})


def test_a_named_tracker_replaces_the_job_files(tmp_path):
    config = write_job_file(tmp_path, "tracker: sort")

    assert load_settings(config).tracker == PRESETS["sort"]
    assert load_settings(config, tracker="slr").tracker == PRESETS["slr"]
    assert load_settings(config, {"tracker.preset": "slr"}).tracker == PRESETS["slr"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"detcet.fps": 5}, "nearest is 'detect.fps'"),
        ({"fps": 5}, "nearest is 'detect.fps'"),
        ({"detect.fps": "-1"}, "detect.fps: Input should be greater than 0"),
        ({"detect.fps": "nan"}, "detect.fps"),
        ({"detect.min_score.x": 1}, "single setting"),
    ],
)
def test_error_names_the_invalid_override(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_settings(overrides=overrides)


def test_error_names_the_file_of_an_unknown_key(tmp_path):
    with pytest.raises(UsageError, match=r"job\.yaml: unknown setting 'detect\.fsp'"):
        load_settings(write_job_file(tmp_path, "detect: {fsp: 5}"))


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_shipped_job_files_differ_from_the_defaults(path):
    assert load_settings(path) != load_settings()
