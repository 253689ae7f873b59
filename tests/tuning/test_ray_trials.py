import itertools
import json
import os
import subprocess
import sys
import time
import uuid

import pytest
import ray
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.tune.schedulers import PopulationBasedTraining

import fishray
from fishray.environment import OFFLINE_ENVIRONMENT
from fishray.errors import FishrayError
from fishray.results.store import read_parquet
from fishray.settings.loading import load_settings, load_tracker
from fishray.storage.files import compute_digest
from fishray.storage.location import Location
from fishray.tuning.algorithms import iter_rounds
from fishray.tuning.ray_trials import _SearchStopper, split_into_batches
from fishray.tuning.runner import ScoringTask, run_search, score_in_process
from fishray.tuning.space import choose_space
from fishray.tuning.trial_history import TrialHistory
from tests.support.tuning_sequences import import_tanks

SMALL = {"population": 16, "generations": 4, "pbt_members": 4}


def create_logging_scorer(log, min_actors=1):
    """Return a scorer that logs one id per unpickled copy, and blocks until `min_actors` ids are logged."""
    ids = []

    def score_keys(keys):
        ids.append(uuid.uuid4().hex)
        with log.open("a") as file:
            file.write(ids[0] + "\n")
        deadline = time.monotonic() + 60
        while keys and len(set(log.read_text().split())) < min_actors and time.monotonic() < deadline:
            time.sleep(0.05)
        return {key: {"HOTA": -abs(json.loads(key)["high_score"] - 0.6)} for key in keys}

    return score_keys


def create_history(settings, stored_scores=()):
    return TrialHistory(choose_space(settings.tracker, settings.tune), {"HOTA": 1}, dict(stored_scores))


def run_on_ray(kind, scorer, directory, overrides=None, stored_scores=(), **tune):
    settings = load_settings(None, {"tune": SMALL | tune, **(overrides or {})}, "botsort")
    history = create_history(settings, stored_scores)
    run_search(kind, history, ScoringTask(scorer, 0.1, Location.from_path(directory / "scratch")), settings)
    return history


def test_actors_persist_across_rounds_and_match_a_serial_search(ray_cluster, tmp_path):
    settings, actors = load_settings(None, {"tune": SMALL}, "botsort"), min(2, int(ray.cluster_resources()["CPU"]))
    serial = create_history(settings)
    rounds = serial.iter_unscored(iter_rounds("ga", serial.space, settings.tune))
    score_in_process(rounds, serial, create_logging_scorer(tmp_path / "alone"))

    parallel = run_on_ray("ga", create_logging_scorer(tmp_path / "log", actors), tmp_path, workers=2)

    assert parallel.trials == serial.trials
    assert len(set((tmp_path / "log").read_text().split())) == actors
    assert not (tmp_path / "scratch").exists()


def test_a_worker_that_steps_after_the_last_round_is_not_killed(ray_cluster, tmp_path, monkeypatch):
    """Tune would first wait ten seconds for the step."""
    stop_all, remove_actor, kill_flags = _SearchStopper.stop_all, RayActorManager.remove_actor, []
    late_checks = itertools.count()

    def record_removal(manager, tracked_actor, kill=False, **options):
        kill_flags.append(kill)
        return remove_actor(manager, tracked_actor, kill, **options)

    monkeypatch.setattr(_SearchStopper, "stop_all", lambda stopper: stop_all(stopper) and next(late_checks) > 10)
    monkeypatch.setattr(RayActorManager, "remove_actor", record_removal)

    run_on_ray("random", create_logging_scorer(tmp_path / "log"), tmp_path, generations=1, workers=1)

    assert kill_flags == [False]


def test_pbt_exploits_members_and_resumes_identically_on_more_workers(ray_cluster, tmp_path, monkeypatch):
    exploits, exploit = [], PopulationBasedTraining._exploit
    monkeypatch.setattr(PopulationBasedTraining, "_exploit", lambda *args: exploits.append(exploit(*args)))

    one = run_on_ray("pbt", create_logging_scorer(tmp_path / "log1"), tmp_path, workers=1)
    early = list(one.scores.items())[:24]
    two = run_on_ray("pbt", create_logging_scorer(tmp_path / "log2"), tmp_path, stored_scores=early, workers=2)

    assert len(one.trials) == 16 * 4
    assert one.trials == two.trials
    assert two.scored_count == one.scored_count - 24
    assert len(exploits) == 2 * 3, "one exploit after each generation but the last, in each of two searches"
    assert len(set((tmp_path / "log2").read_text().split())) <= 2


def test_a_batch_whose_actor_dies_is_scored_again(ray_cluster, tmp_path):
    score_keys = create_logging_scorer(tmp_path / "log")

    def fail_once(keys):
        if keys and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return score_keys(keys)

    assert len(run_on_ray("random", fail_once, tmp_path, generations=1, workers=1).trials) == 16
    assert (tmp_path / "died").exists()


def test_only_consecutive_crashes_count_against_the_attempt_limit(ray_cluster, tmp_path):
    score_keys = create_logging_scorer(tmp_path / "log")

    def fail_once_per_batch(keys):
        if keys and not (marker := tmp_path / f"crashed-{compute_digest(*keys)}").exists():
            marker.touch()
            os._exit(1)
        return score_keys(keys)

    assert len(run_on_ray("random", fail_once_per_batch, tmp_path, generations=3, workers=1).trials) == 3 * 16
    assert len(list(tmp_path.glob("crashed-*"))) == 3


def test_a_batch_that_always_fails_aborts_the_search(ray_cluster, tmp_path):
    with pytest.raises(FishrayError, match="failed 3 times: ZeroDivisionError"):
        run_on_ray("random", lambda keys: 1 / 0, tmp_path, workers=1)


@pytest.mark.parametrize("module", ["ray_trials", "ray_pbt"])
def test_telemetry_is_disabled_before_ray_is_imported(module):
    script = f"""
import json, os, sys

class ExitOnRayImport:
    def find_spec(self, name, path, target):
        if name == "ray":
            print(json.dumps({{key: os.environ.get(key) for key in {list(OFFLINE_ENVIRONMENT)}}}))
            sys.exit()

sys.meta_path.insert(0, ExitOnRayImport())
import fishray.tuning.{module}
"""
    environment = {key: value for key, value in os.environ.items() if key not in OFFLINE_ENVIRONMENT}

    output = subprocess.check_output([sys.executable, "-c", script], env=environment)

    assert json.loads(output) == OFFLINE_ENVIRONMENT


def test_an_actors_error_aborts_the_search_with_the_original_message(ray_cluster, tmp_path):
    def raise_error(keys):
        raise FishrayError("too many boxes")

    with pytest.raises(FishrayError, match=r"^too many boxes$"):
        run_on_ray("random", raise_error, tmp_path, workers=1)


def test_a_search_without_results_times_out(ray_cluster, tmp_path):
    with pytest.raises(FishrayError, match=r"cluster\.patience_s"):
        run_on_ray("random", lambda keys: time.sleep(1), tmp_path, {"cluster.patience_s": 0.01}, workers=1)


def test_the_output_directory_and_checkpoints_may_be_on_s3(s3_bucket, ray_cluster, tmp_path):
    results, overrides = import_tanks(tmp_path), {"tune": SMALL | {"generations": 2, "workers": 1}}

    tuning = fishray.tune(results, s3_bucket, tracker="botsort", search="pbt", overrides=overrides)

    assert tuning.improved
    assert load_tracker(f"{s3_bucket}/best.yaml").high_score == tuning.changes[0].tuned
    assert len(read_parquet(Location.from_path(s3_bucket) / "trials.parquet")) == 32
    outputs = {
        name for name in Location.from_path(s3_bucket).list_files_recursively() if not name.startswith("_work/scores/")
    }
    assert outputs == {"best.yaml", "trials.parquet", "report.html"}


@pytest.mark.parametrize(
    ("candidates", "actors", "candidate_s", "batches"),
    [(100, 2, 0.01, 2), (100, 64, 0.01, 10), (3, 2, 0.001, 1), (100, 2, 0.5, 6), (5, 2, 60, 5)],
)
def test_batch_durations_stay_within_their_limits(candidates, actors, candidate_s, batches):
    keys = [str(number) for number in range(candidates)]

    split = split_into_batches(keys, actors, candidate_s)

    assert len(split) == batches
    assert sorted(key for batch in split for key in batch) == sorted(keys)
