"""The candidates that a search has proposed, and a cache of their scores."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fishray.settings.tune import Metrics, compute_fitness
from fishray.tuning.algorithms import SearchRound, SearchRounds
from fishray.tuning.space import Candidate, SearchSpace

TrackerKey = str  # all tracker settings as JSON, so that a score is valid for any search, space and objective
TrackerMetrics = dict[TrackerKey, Metrics]
Scorer = Callable[[list[TrackerKey]], TrackerMetrics]


class TrialRecord(NamedTuple):
    generation: int
    candidate: Candidate
    fitness: float
    metrics: Metrics


@dataclass
class TrialHistory:
    space: SearchSpace
    objective: Mapping[str, float]
    scores: TrackerMetrics = field(default_factory=dict)
    on_scores: Callable[[TrackerMetrics], None] = lambda scores: None
    on_progress: Callable[[int], None] = lambda done: None
    trials: list[TrialRecord] = field(default_factory=list)
    scored_count: int = 0  # in this run
    _unrecorded_count: int = 0

    def list_unscored(self, candidates: Iterable[Candidate]) -> list[TrackerKey]:
        return [key for key in dict.fromkeys(map(self._get_key, candidates)) if key not in self.scores]

    def add_scores(self, scores: TrackerMetrics) -> None:
        if new := {key: metrics for key, metrics in scores.items() if key not in self.scores}:
            self.on_scores(new)
            self.scores.update(new)
            self.scored_count += len(new)
            self._unrecorded_count += len(new)
            self.on_progress(len(self.trials) + self._unrecorded_count)

    def compute_fitness(self, candidates: Iterable[Candidate]) -> list[float]:
        return [compute_fitness(self.objective, self.scores[self._get_key(candidate)]) for candidate in candidates]

    def record_round(self, scored: SearchRound) -> list[float]:
        """Append a scored round to `trials`, in order of proposal, and return its fitness values."""
        values = self.compute_fitness(scored.candidates)
        for candidate, value in zip(scored.candidates, values, strict=True):
            self.trials.append(TrialRecord(scored.generation, candidate, value, self.scores[self._get_key(candidate)]))
        self._unrecorded_count = 0
        self.on_progress(len(self.trials))
        return values

    def iter_unscored(self, rounds: SearchRounds) -> Iterator[list[TrackerKey]]:
        """Drive `rounds`, yielding each one's unscored keys. Pass all their scores to `add_scores` before resuming."""
        current = next(rounds)
        with contextlib.suppress(StopIteration):
            while True:
                if keys := self.list_unscored(current.candidates):
                    yield keys
                current = rounds.send(self.record_round(current))

    def _get_key(self, candidate: Candidate) -> TrackerKey:
        return self.space.build_tracker(candidate).dump_effective_json()


def select_best_trials(trials: Iterable[TrialRecord], count: int) -> list[TrialRecord]:
    """Return up to `count` distinct candidates by descending fitness. Ties keep the order of `trials`."""
    first_trials: dict[Candidate, TrialRecord] = {}
    for trial in trials:
        first_trials.setdefault(trial.candidate, trial)
    return sorted(first_trials.values(), key=lambda trial: -trial.fitness)[:count]
