"""`fishray tune`: search for tracker settings that fit labels or group counts, and test them on a held-out split."""

import functools
import itertools
import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fishray.evaluation.api import choose_sequences
from fishray.evaluation.ground_truth import LabelledSequence
from fishray.formats.deployments import read_group_counts
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.results.configuration import Configuration
from fishray.results.detections import require_embeddings
from fishray.results.lease import acquire_lease
from fishray.settings import Settings
from fishray.settings.loading import load_settings
from fishray.settings.tune import Metrics, Search, compute_fitness
from fishray.storage.location import Location, PathLike
from fishray.tracking.settings import TrackerSettings, get_algorithm_version
from fishray.tuning.algorithms import count_candidates
from fishray.tuning.data import DataSplit, LabelledSplit, check_score_floor, split_sequences
from fishray.tuning.gain import describe_gain, estimate_gain
from fishray.tuning.group_counts import choose_group_objective, read_group_slices, split_group_slices
from fishray.tuning.html_report import render_tuning_report
from fishray.tuning.output import SettingChange, SplitComparison, TuningDirectory, TuningResult, check_improvement
from fishray.tuning.runner import ScoringTask, run_search
from fishray.tuning.space import Candidate, SearchSpace, choose_search, choose_space, find_nearest_preset, get_setting
from fishray.tuning.trial_history import TrialHistory, select_best_trials

_TRACKEVAL_TOLERANCE = 0.05  # percentage points; the two scorers may break ties between matchings differently


@dataclass(frozen=True)
class SearchPlan:
    """The validated settings and data of a search."""

    settings: Settings
    search: Search
    space: SearchSpace
    candidate_count: int
    tuning: DataSplit
    held_out: DataSplit
    warnings: list[str]
    current_tracker: TrackerSettings  # of the results directory


def tune_tracker(
    results: PathLike,
    out: PathLike,
    *,
    tracker: PathLike | None = None,
    search: Search | None = None,
    groups: PathLike | None = None,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> TuningResult:
    """Search for tracker settings. A second call with the same `out` resumes from the stored scores.

    Args:
        results: Results directory with detections, and with labels unless `groups` is given. It is not modified.
        out: Directory for `best.yaml`, `trials.parquet` and `report.html`.
        tracker: Preset name or YAML file with the default settings.
        search: Algorithm; overrides `tune.search`.
        groups: Sheet of observers' group counts, to fit instead of the labels.
        config: YAML settings file.
        overrides: Settings by dotted key; they take precedence over `config`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The best candidate's settings, and its metrics and those of the defaults and of the directory's current
        tracker on both splits.

    Raises:
        UsageError: The settings, search space or held-out selection are invalid.
        FishrayError: There are too few labels, another search is using `out`, or scoring failed.
    """
    settings = load_settings(config, {**(overrides or {}), **({"tune.search": search} if search else {})}, tracker)
    plan = plan_group_search(results, settings, groups) if groups else plan_search(results, settings)
    directory, settings = TuningDirectory(out), plan.settings
    with acquire_lease(directory):
        history = _execute_plan(plan, directory, progress)
        progress("Checking the winner", "", 0, 0)
        winner = select_best_trials(history.trials, 1)[0].candidate
        result = _summarize_search(plan, history, winner, os.fspath(results), directory.root)
        directory.write_trials(history, settings)
        directory.write_report(render_tuning_report(result, history))
        directory.write_best(plan.space.build_tracker(winner) if result.improved else settings.tracker, result)
    return result


def plan_search(results: PathLike, settings: Settings) -> SearchPlan:
    search, space = choose_search(settings.tracker, settings.tune), choose_space(settings.tracker, settings.tune)
    candidate_count, store = count_candidates(search, space, settings.tune), open_results(results)
    selected, warnings = choose_sequences(store, needs_tracks=False)
    current = Configuration.from_results(store).settings.tracker
    if with_reid := settings.tracker.with_reid or current.with_reid or "with_reid" in space.names:
        require_embeddings(store, itertools.chain(*selected))
    rules, class_name = settings.tune.rules, settings.tune.class_name
    sequences = [LabelledSequence(store, chapters, rules, class_name, with_reid) for chapters in selected]
    tuning, held_out = split_sequences(sequences, settings.tune)
    warnings += check_score_floor(space, settings.tune, sequences)
    return SearchPlan(settings, search, space, candidate_count, tuning, held_out, warnings, current)


def plan_group_search(results: PathLike, settings: Settings, sheet: PathLike) -> SearchPlan:
    tune = settings.tune.model_copy(update={"objective": choose_group_objective(settings.tune)})
    search, space = choose_search(settings.tracker, tune), choose_space(settings.tracker, tune, fits_group_counts=True)
    candidate_count, store = count_candidates(search, space, tune), open_results(results)
    current = Configuration.from_results(store).settings.tracker
    with_reid = settings.tracker.with_reid or current.with_reid or "with_reid" in space.names
    slices, warnings = read_group_slices(store, read_group_counts(os.fspath(sheet)), with_reid)
    tuning, held_out = split_group_slices(slices, tune)
    sequences = [LabelledSequence(store, chapters) for item in slices for chapters in item.sequences.values()]
    warnings += check_score_floor(space, tune, sequences)
    settings = settings.model_copy(update={"tune": tune})
    return SearchPlan(settings, search, space, candidate_count, tuning, held_out, warnings, current)


def _execute_plan(plan: SearchPlan, directory: TuningDirectory, progress: Progress) -> TrialHistory:
    tracker = plan.space.build_tracker(plan.space.get_default_candidate())  # all candidates have the same version
    fingerprint = plan.tuning.compute_fingerprint(get_algorithm_version(tracker))
    history = TrialHistory(
        plan.space,
        plan.settings.tune.objective,
        directory.read_scores(fingerprint),
        on_scores=functools.partial(directory.add_scores, fingerprint),
        on_progress=lambda done: progress("Tuning", "candidates", done, plan.candidate_count),
    )
    task = ScoringTask(plan.tuning.score_trackers, _measure_candidate_time(plan), directory.work_directory / "tune")
    history.on_progress(0)
    run_search(plan.search, history, task, plan.settings)
    return history


def _measure_candidate_time(plan: SearchPlan) -> float:
    plan.tuning.score_tracker(
        plan.settings.tracker
    )  # warm-up: loads the data and compiles the tracker once for all actors
    start = time.perf_counter()
    plan.tuning.score_tracker(plan.settings.tracker)
    return time.perf_counter() - start


def _summarize_search(
    plan: SearchPlan, history: TrialHistory, winner: Candidate, results: str, directory: Location
) -> TuningResult:
    defaults, tune = plan.settings.tracker, plan.settings.tune
    tracker, values = plan.space.build_tracker(winner), zip(plan.space.names, winner, strict=True)
    tuning, held_out = (_compare_trackers(split, tracker, plan) for split in (plan.tuning, plan.held_out))
    warnings = _list_trackeval_warnings("tuning", tuning) + _list_trackeval_warnings("held-out", held_out)
    improved, verdict = check_improvement(tuning, held_out)
    current_preset = find_nearest_preset(plan.current_tracker)
    gain = estimate_gain(plan.held_out, tracker, plan.current_tracker, tune)
    command = shlex.join(["fishray", "track", results, "--tracker", str(directory / "best.yaml")])
    if improved or (gain.value <= 0 and plan.current_tracker != defaults):
        verdict += f" {describe_gain(gain, current_preset)}"
    return TuningResult(
        folder=str(directory),
        preset=find_nearest_preset(defaults),
        search=plan.search,
        seed=tune.seed,
        objective=tune.objective,
        proposed=len(history.trials),
        scored=history.scored_count,
        changes=[SettingChange(name, get_setting(defaults, name), value) for name, value in values],
        tuning=tuning,
        held_out=held_out,
        improved=improved,
        verdict=verdict,
        warnings=plan.warnings + warnings,
        current_preset=current_preset,
        gain_over_current=gain,
        is_recommended=improved and (gain.low or 0) > 0,
        command=command if improved and gain.value > 0 else None,
    )


def _compare_trackers(split: DataSplit, winner: TrackerSettings, plan: SearchPlan) -> SplitComparison:
    from fishray.evaluation.trackeval_adapter import score_with_trackeval  # deferred: slow to import

    def compute_metrics(tracker: TrackerSettings) -> Metrics:
        metrics = split.score_tracker(tracker)
        return {"fitness": compute_fitness(plan.settings.tune.objective, metrics), **metrics}

    reference = None
    if isinstance(split, LabelledSplit):
        reference = score_with_trackeval([(item.truth, item.run_tracker(winner)) for item in split.slices])
    defaults, tuned, current = map(compute_metrics, (plan.settings.tracker, winner, plan.current_tracker))
    return SplitComparison(split.names, defaults, tuned, reference, current)


def _list_trackeval_warnings(name: str, split: SplitComparison) -> list[str]:
    if not split.has_labels:
        return []
    if split.trackeval is None:
        return [f"a sequence of the {name} part has too many identities for TrackEval, which did not score it"]
    return [
        f"on the {name} part TrackEval finds {metric} {split.trackeval[metric]:.3f}, not {split.tuned[metric]:.3f}"
        for metric in ("HOTA", "MOTA", "IDF1")
        if abs(split.trackeval[metric] - split.tuned[metric]) > _TRACKEVAL_TOLERANCE
    ]
