import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.settings.loading import load_settings, load_tracker
from fishray.tracking.settings import PRESETS
from fishray.tuning.space import choose_space
from tests.support.archives import get_file_mtimes
from tests.support.tuning_sequences import SMALL_SEARCH, import_tanks, patch_search_in_process, write_tank

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture(autouse=True)
def in_process_search(monkeypatch):
    patch_search_in_process(monkeypatch)


@pytest.fixture
def results(tmp_path):
    return import_tanks(tmp_path)


def run_tuning(results, tracker="botsort", **changes):
    overrides = SMALL_SEARCH | {f"tune.{name}": value for name, value in changes.items()}
    return fishray.tune(results, results.parent / "tuned", tracker=tracker, overrides=overrides)


def read_trials(tuning):
    return pq.read_table(Path(tuning.folder, "trials.parquet")).to_pylist()


def test_best_yaml_gives_track_and_evaluate_the_reported_scores(results):
    before = get_file_mtimes(results)

    tuning = run_tuning(results, holdout="c")

    assert get_file_mtimes(results) == before
    assert tuning.improved and not tuning.warnings
    assert (tuning.tuning.sequences, tuning.held_out.sequences) == (["a", "b"], ["c"])
    assert (tuning.held_out.defaults["identities"], tuning.held_out.tuned["identities"]) == (5, 3)
    fishray.track(results, tracker=Path(tuning.folder, "best.yaml"))
    stored = fishray.evaluate(results).trackers[0].sequences["c"]
    assert tuning.held_out.tuned == pytest.approx(stored | {"fitness": 0.6 * stored["HOTA"] + 0.4 * stored["IDF1"]})
    assert tuning.held_out.trackeval == pytest.approx({name: stored[name] for name in tuning.held_out.trackeval})


def test_trials_has_every_candidate_and_the_winner_is_its_best(results):
    tuning = run_tuning(results)

    rows, names = read_trials(tuning), [change.setting for change in tuning.changes]
    best = max(rows, key=lambda row: row["fitness"])
    assert len(rows) == tuning.proposed == 48 + 3 * 12
    assert sum(not row["repeat"] for row in rows) == tuning.scored < len(rows)
    assert [best[name] for name in names] == [change.tuned for change in tuning.changes]
    assert {name: best[name] for name in tuning.tuning.tuned} == tuning.tuning.tuned


def test_a_winner_that_is_worse_on_the_held_out_split_is_not_used(tmp_path):
    """The threshold that removes one sequence's false positives also removes the other's low-scoring fish."""
    results = import_tanks(tmp_path, {"rocky": {}, "murky": {"clutter_score": 0, "fish_score": 0.42}})

    tuning = run_tuning(results, holdout="murky")

    assert tuning.tuning.gain > 0 > tuning.held_out.gain
    assert not tuning.improved and "does not beat the defaults on the held-out part" in tuning.verdict
    assert load_tracker(f"{tuning.folder}/best.yaml").model_dump() == PRESETS["botsort"].model_dump()


def test_gain_over_the_current_tracker_has_an_interval_and_a_command(tmp_path):
    results = import_tanks(tmp_path, {name: {} for name in ("a", "b", "c-1", "c-2", "c-3", "c-4")})
    fishray.track(results, tracker="botsort")

    tuning = run_tuning(results, holdout="c")

    gain = tuning.gain_over_current
    assert tuning.held_out.current == tuning.held_out.defaults
    assert 0 < gain.low < gain.value == tuning.held_out.gain < gain.high and gain.unit_count == 4
    assert tuning.is_recommended
    assert tuning.command == f"fishray track {results} --tracker {tuning.folder}/best.yaml"
    grouped = run_tuning(results, holdout="c", groups="c")
    assert (grouped.gain_over_current.low, grouped.is_recommended) == (None, False)
    assert "may be chance" in grouped.verdict
    fishray.track(results, tracker=f"{tuning.folder}/best.yaml")
    repeated = run_tuning(results, holdout="c")
    assert (repeated.improved, repeated.is_recommended, repeated.command) == (True, False, None)
    assert "Keep the current tracker" in repeated.verdict


def test_held_out_labels_do_not_affect_the_search(results, tmp_path):
    first = run_tuning(results, holdout="c")
    rows = read_trials(first)
    fishray.import_mot(write_tank(tmp_path / "tanks" / "c", 9, fish=1), results)

    second = run_tuning(results, holdout="c")

    assert second.held_out.defaults != first.held_out.defaults
    assert (second.scored, read_trials(second)) == (0, rows)


def test_stored_scores_are_reused_for_another_objective_but_not_for_other_labels(results, tmp_path):
    def run_grid(**changes):
        return run_tuning(results, search="grid", holdout="c", **changes)

    assert run_grid().scored == 48
    counting = run_grid(objective="track_count_mae")
    assert (counting.scored, counting.tuning.defaults["fitness"], counting.tuning.tuned["fitness"]) == (0, -2, 0)
    labels = tmp_path / "tanks/a/gt/gt.txt"
    labels.write_text(labels.read_text().replace(",50,24,", ",52,24,"))
    fishray.import_mot(tmp_path / "tanks", results)
    assert run_grid().scored == 48


@pytest.mark.parametrize(("tracker", "is_compatible"), [("slr", True), ("linked", False), ("botsort", False)])
def test_scores_of_release_0_2_0_are_reused_unless_the_tracker_has_changed(results, tmp_path, tracker, is_compatible):
    released_fingerprint = "66cf29a3b2df57c9"  # written by release 0.2.0 for sequences a and b

    run_tuning(results, tracker, search="random", holdout="c", generations=1)

    assert (tmp_path / "tuned/_work/scores" / released_fingerprint).exists() == is_compatible


def test_one_sequence_is_split_by_time(tmp_path):
    tuning = run_tuning(import_tanks(tmp_path, {"only": {}}), "linked", search="random")

    assert (tuning.tuning.sequences, tuning.held_out.sequences) == (["only before 4.2 s"], ["only from 4.2 s"])
    assert tuning.held_out.tuned["HOTA"] != tuning.tuning.tuned["HOTA"]
    assert tuning.held_out.tuned["HOTA"] == pytest.approx(tuning.held_out.trackeval["HOTA"])


def test_no_labels_is_an_error_before_anything_is_written(tmp_path):
    (write_tank(tmp_path / "tank", 0) / "gt/gt.txt").unlink()
    fishray.import_mot(tmp_path / "tank", tmp_path / "results")

    with pytest.raises(FishrayError, match="results: holds no labels"):
        run_tuning(tmp_path / "results")
    assert not (tmp_path / "tuned").exists()


def test_a_range_below_the_lowest_imported_score_is_rejected(results, tmp_path):
    with pytest.raises(UsageError, match=r"down to a score of 0\.05, but low_score starts at 0\.01"):
        run_tuning(results, space={"low_score": "0.01..0.2"})
    assert not (tmp_path / "tuned").exists()


def test_a_presets_range_below_the_recorded_min_score_is_rejected(results):
    store = Results(results)
    for name in "abc":
        store.write_table("detections", name, store.read_table("detections", name), {"min_score": 0.15})

    with pytest.raises(UsageError, match=r"0\.15, but low_score starts at 0\.1;.*detect\.min_score"):
        run_tuning(results)


@pytest.mark.parametrize(
    ("job", "setting", "values"),
    [
        ("tune-slr.yaml", "recovery_min_iou", [0.575, 0.6, 0.625, 0.65]),
        ("tune-tdr.yaml", "tdr_weight", [0, 0.025, 0.04, 0.05, 0.06, 0.075, 0.1]),
    ],
)
def test_job_files_repeat_the_fish_papers_sweeps(results, tmp_path, job, setting, values):
    rows = read_trials(fishray.tune(results, tmp_path / "tuned", config=JOBS / job))

    assert [row[setting] for row in rows] == values
    assert {"HOTA", "AssA", "MOTA", "IDF1", "IDSW", "Frag"} <= rows[0].keys()


def test_the_papers_job_file_equals_the_botsort_defaults():
    written, default = load_settings(JOBS / "tune.yaml"), load_settings(tracker="botsort")

    assert choose_space(written.tracker, written.tune) == choose_space(default.tracker, default.tune)
    assert written.tune.objective == default.tune.objective
    assert "track_count_mae" in load_settings(JOBS / "tune-counts.yaml").tune.objective


def test_the_command_prints_tables_or_json(results, tmp_path):
    arguments = ["tune", str(results), "--out", str(tmp_path / "tuned"), "--tracker", "botsort", "--search", "grid"]
    arguments += ["--holdout", "a", "--holdout", "b", "--objective", "MOTA", "--seed", "3"]

    tables, as_json = (CliRunner().invoke(app, arguments + more, catch_exceptions=False) for more in ([], ["--json"]))

    result = json.loads(as_json.stdout)
    assert (result["objective"], result["seed"], result["proposed"]) == ({"MOTA": 1}, 3, 48)
    assert "Held out: a, b (6 true identities)" in tables.stdout
    assert result["verdict"] in tables.stdout


def test_tuned_botsort_has_29_percent_fewer_identities_on_unseen_zebrafish(test_data, tmp_path):
    fishray.import_mot(test_data / "zebrafish-15fps", tmp_path / "results")

    tuning = fishray.tune(tmp_path / "results", tmp_path, tracker="botsort", overrides={"tune.holdout": "ZeF03"})

    assert len(tuning.held_out.sequences) == 4
    assert tuning.improved and not tuning.warnings
    assert tuning.held_out.tuned["identities"] <= 0.71 * tuning.held_out.defaults["identities"]
    assert tuning.held_out.current["identities"] < tuning.held_out.tuned["identities"]
    assert (tuning.current_preset, tuning.is_recommended, tuning.command) == ("linked", False, None)
