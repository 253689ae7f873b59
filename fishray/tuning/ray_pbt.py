"""Population-based training with Tune's scheduler. Each member is a trial, and each step scores one batch."""

import fishray.cluster  # noqa: F401  # disables Ray's telemetry, so it must precede `import ray`

# isort: split

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining

from fishray.settings.tune import TuneSettings
from fishray.tuning.algorithms import (
    MUTATION_LIMITS,
    PopulationMember,
    SearchRound,
    clamp_member,
    create_initial_members,
    generate_member_candidates,
    update_member,
)
from fishray.tuning.ray_trials import Batch, ScoringTrainable, TrialResult, WorkerPoolConfig, run_trials, unpack_scores
from fishray.tuning.trial_history import TrialHistory


def run_pbt(settings: TuneSettings, history: TrialHistory, pool: WorkerPoolConfig) -> None:
    scheduler = _HillClimbingPBT(settings, history)
    config = tune.TuneConfig(scheduler=scheduler, num_samples=len(scheduler.first_configs), reuse_actors=True)
    run_trials(_MemberTrainable, pool, config, _compute_cpus_per_trial(pool))


def _compute_cpus_per_trial(pool: WorkerPoolConfig) -> int:
    """Limit concurrency to `pool.size` through CPUs: `max_concurrent_trials` counts paused trials and deadlocks."""
    cores = [int(node.cpus) for node in pool.nodes]
    feasible = (cpus for cpus in range(1, max(cores) + 1) if sum(count // cpus for count in cores) >= pool.size)
    return max(feasible, default=1)


@dataclass(frozen=True)
class _GenerationBatch:
    """Opaque to Tune, which would look for a search space inside a dict or list."""

    keys: Batch
    generation: int


class _MemberTrainable(ScoringTrainable):
    def step(self) -> TrialResult:
        return self.score_batch(self.config["batch"].keys) | {"generation": self.config["batch"].generation}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        """All state is in the configuration, but PBT exploits only trials that have a checkpoint."""
        return {}

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        pass


class _HillClimbingPBT(PopulationBasedTraining):
    """Tune selects, copies and perturbs members. This subclass assigns their candidates for each generation."""

    def __init__(self, settings: TuneSettings, history: TrialHistory) -> None:
        mutations = {name: functools.partial(_sample_uniform, *limits) for name, limits in MUTATION_LIMITS.items()}
        super().__init__(
            time_attr="generation",
            metric="fitness",
            mode="max",
            perturbation_interval=1,
            hyperparam_mutations={"member": mutations},
            custom_explore_fn=lambda config: config | {"member": clamp_member(config["member"])},
            log_config=False,
            synch=True,  # otherwise selection would depend on completion order
        )
        self._settings, self._history = settings, history
        self._trials: list[Trial] = []
        self._reported: set[Trial] = set()
        self.first_configs = self._assign_candidates(create_initial_members(history.space, settings), generation=1)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        trial.set_config(self.first_configs[len(self._trials)])
        self._trials.append(trial)
        super().on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: TrialResult) -> str:
        generation, member = result["generation"], self._update_member(trial, result)
        decision = self.STOP
        if generation < self._settings.generations:
            with _set_global_seed(f"{self._settings.seed} {generation}"):
                decision = super().on_trial_result(tune_controller, trial, result | {"fitness": member["fitness"]})
        self._reported.add(trial)
        if len(self._reported) == len(self.first_configs):
            self._finish_generation(generation)
        return decision

    def _update_member(self, trial: Trial, result: TrialResult) -> PopulationMember:
        self._history.add_scores(unpack_scores(result))
        candidates = self._candidates[self._trials.index(trial)]
        member = update_member(trial.config["member"], candidates, self._history.compute_fitness(candidates))
        trial.set_config(trial.config | {"member": member})
        return member

    def _finish_generation(self, generation: int) -> None:
        self._reported.clear()
        self._history.record_round(SearchRound(generation, list(itertools.chain(*self._candidates))))
        configs = self._assign_candidates([trial.config["member"] for trial in self._trials], generation + 1)
        for trial, config in zip(self._trials, configs, strict=True):
            trial.set_config(config)

    def _assign_candidates(self, members: list[PopulationMember], generation: int) -> list[dict[str, Any]]:
        self._candidates = generate_member_candidates(self._history.space, self._settings, members, generation)
        batches = (
            _GenerationBatch(self._history.list_unscored(candidates), generation) for candidates in self._candidates
        )
        return [{"member": member, "batch": batch} for member, batch in zip(members, batches, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its scheduler for `Tuner.restore`, which is not used."""
        return {}


def _sample_uniform(low: float, high: float) -> float:
    return random.uniform(low, high)


@contextlib.contextmanager
def _set_global_seed(seed: str) -> Iterator[None]:
    """Seed Python's global generator, which the scheduler uses, and restore its state on exit."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
