import json
import pickle
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.settings.loading import load_settings, load_tracker
from fishray.tuning.api import plan_group_search
from tests.support.archives import get_file_mtimes
from tests.support.detection_results import DetectionFixture, SyntheticFish
from tests.support.tuning_sequences import patch_search_in_process

SMALL_SEARCH = {"tune.search": "random", "tune.population": 6, "tune.generations": 1}
SHEET = "video,start_s,end_s,count\nDJI_0001,0,10,2\nDJI_0002,0,10,3\nDJI_0003,0,10,4\n"


def make_pod(size):
    """Every animal dives for 4 s, so the default tracker counts it twice."""
    return [SyntheticFish(lane, *interval_s) for lane in range(size) for interval_s in ((0, 3), (7, 10))]


@pytest.fixture
def survey(tmp_path, monkeypatch):
    patch_search_in_process(monkeypatch)
    pods = {f"DJI_000{index}.MP4": make_pod(index + 1) for index in (1, 2, 3)}
    survey = DetectionFixture(tmp_path).add_videos(pods | {"DJI_0004.MP4": None})
    survey.count_fish()
    return survey


def run_tuning(survey, sheet=SHEET, **changes):
    overrides = SMALL_SEARCH | {f"tune.{name}": value for name, value in changes.items()}
    groups = survey.write_file("observer.csv", sheet)
    return fishray.tune(survey.results_directory, survey.directory / "tuned", groups=groups, overrides=overrides)


def test_the_winner_gives_evaluate_the_reported_group_size_errors(survey):
    sheet, before = (
        survey.write_file("held_out.csv", "video,count\nDJI_0003,4"),
        get_file_mtimes(survey.results_directory),
    )

    tuning = run_tuning(survey, SHEET + "DJI_0004,0,10,5\n", holdout="DJI_0003")

    assert get_file_mtimes(survey.results_directory) == before
    assert tuning.improved and tuning.objective == {"track_count_mae": 1}
    assert "1 group(s) were not analysed and are left out: DJI_0004" in tuning.warnings
    assert (tuning.tuning.sequences, tuning.held_out.sequences) == (["DJI_0001", "DJI_0002"], ["DJI_0003"])
    assert (tuning.held_out.defaults["track_count_mae"], tuning.held_out.tuned["track_count_mae"]) == (4, 0)
    assert fishray.evaluate(survey.results_directory, groups=sheet).groups.errors["track_count"]["mae"] == 4
    fishray.track(survey.results_directory, tracker=Path(tuning.folder, "best.yaml"))
    assert fishray.evaluate(survey.results_directory, groups=sheet).groups.errors["track_count"]["mae"] == 0
    report = Path(tuning.folder, "report.html").read_text()
    assert "4 were counted by observers" in report and "HOTA" not in report and "TrackEval" not in report


def test_stored_scores_are_reused_until_a_count_or_a_count_setting_changes(survey):
    assert run_tuning(survey, holdout="DJI_0003").scored > 0
    assert run_tuning(survey, holdout="DJI_0003").scored == 0
    assert run_tuning(survey, SHEET.replace(",2\n", ",1\n"), holdout="DJI_0003").scored > 0
    survey.count_fish(group_min_track_s=2)
    assert run_tuning(survey, holdout="DJI_0003").scored > 0


def test_the_last_groups_of_a_single_deployment_are_held_out(survey):
    tuning = run_tuning(survey, "video,start_s,end_s,count\nDJI_0001,8,10,1\nDJI_0001,0,4,2\nDJI_0001,4,8,2\n")

    assert (tuning.tuning.sequences, tuning.held_out.sequences) == (
        ["DJI_0001 groups 1 to 2"],
        ["DJI_0001 groups 3 to 3"],
    )
    assert (tuning.tuning.defaults["true_identities"], tuning.held_out.defaults["true_identities"]) == (4, 1)


def test_a_worker_scores_without_reading_the_results(survey):
    settings = load_settings()
    split = plan_group_search(survey.results_directory, settings, survey.write_file("observer.csv", SHEET)).tuning
    expected = split.score_tracker(settings.tracker)
    survey.results_directory.rename(survey.directory / "moved")

    assert pickle.loads(pickle.dumps(split)).score_tracker(settings.tracker) == expected


@pytest.mark.parametrize(
    ("sheet", "changes", "error", "message"),
    [
        (SHEET, {"objective": "HOTA"}, UsageError, "HOTA needs labelled boxes"),
        (SHEET, {"class_name": "fish"}, UsageError, "omit tune.class_name"),
        ("video,count\nDJI_0001,2", {}, FishrayError, "row 2: more counted groups are needed"),
        ("video,count\nDJI_0001,0", {}, FishrayError, "row 2: neither this group nor any other has an animal"),
        ("video,start_s,end_s,count\nDJI_0004,0,9,2", {}, FishrayError, "row 2: .* video that was analysed"),
    ],
)
def test_unusable_input_is_rejected(survey, sheet, changes, error, message):
    with pytest.raises(error, match=message):
        run_tuning(survey, sheet, **changes)


def test_the_command_prints_the_count_errors(survey):
    sheet, output_directory = survey.write_file("observer.csv", SHEET), survey.directory / "tuned"
    arguments = ["tune", str(survey.results_directory), "--out", str(output_directory), "--groups", sheet]
    arguments += [f"--set={key}={value}" for key, value in SMALL_SEARCH.items()]

    printed, as_json = (CliRunner().invoke(app, arguments + extra) for extra in ([], ["--json"]))

    assert "Ids MAE" in printed.output and "HOTA" not in printed.output
    assert json.loads(as_json.stdout)["held_out"]["tuned"]["track_count_mae"] == 0
    assert load_tracker(str(output_directory / "best.yaml")) != load_settings().tracker
