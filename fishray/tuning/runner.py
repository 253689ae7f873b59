"""Runs a search on Ray Tune, or in this process if it is a grid shorter than `cluster.min_work_s`."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fishray.cluster.executor import Executor
from fishray.settings import Settings
from fishray.settings.tune import Search
from fishray.storage.location import Location
from fishray.tuning.algorithms import iter_rounds
from fishray.tuning.trial_history import Scorer, TrackerKey, TrialHistory

if TYPE_CHECKING:
    from fishray.tuning.ray_trials import WorkerPoolConfig


@dataclass(frozen=True)
class ScoringTask:
    scorer: Scorer
    candidate_s: float  # estimated time to score one candidate
    scratch_directory: Location


def run_search(search: Search, history: TrialHistory, task: ScoringTask, settings: Settings) -> None:
    """Run the search and record it in `history`. Tune takes seconds to import, so its imports are deferred."""
    with Executor(settings.cluster) as executor:
        if search == "pbt":
            from fishray.tuning.ray_pbt import run_pbt

            return run_pbt(settings.tune, history, _configure_pool(executor, task, settings))
        rounds = history.iter_unscored(iter_rounds(search, history.space, settings.tune))
        if (first_round := next(rounds, None)) is None:
            return None
        rounds = itertools.chain([first_round], rounds)
        if search == "grid" and len(first_round) * task.candidate_s < settings.cluster.min_work_s:
            return score_in_process(rounds, history, task.scorer)
        from fishray.tuning.ray_trials import run_rounds

        return run_rounds(rounds, history, _configure_pool(executor, task, settings), task.candidate_s)


def score_in_process(rounds: Iterable[list[TrackerKey]], history: TrialHistory, scorer: Scorer) -> None:
    for keys in rounds:
        history.add_scores(scorer(keys))


def _configure_pool(executor: Executor, task: ScoringTask, settings: Settings) -> "WorkerPoolConfig":
    from fishray.tuning.ray_trials import WorkerPoolConfig

    timeout_s = settings.cluster.patience_s
    return WorkerPoolConfig(task.scorer, executor.nodes, settings.tune.workers, task.scratch_directory, timeout_s)
