"""Search with Optuna's tree-structured Parzen estimator, in rounds of `tune.tpe_batch` candidates."""

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from fishray.settings.tune import TuneSettings
from fishray.tuning.algorithms import SearchRound, SearchRounds
from fishray.tuning.space import CategoricalDimension, Dimension, SearchSpace


def iter_tpe_rounds(space: SearchSpace, tune: TuneSettings) -> SearchRounds:
    study = _create_study(tune.seed)
    distributions = {dimension.name: _build_distribution(dimension) for dimension in space.dimensions}
    (start,) = space.encode_candidates([space.get_default_candidate()]).tolist()
    study.enqueue_trial(dict(zip(space.names, start, strict=True)))
    for generation in range(1, tune.generations + 1):
        for proposed in range(0, tune.population, tune.tpe_batch):
            trials = [study.ask(distributions) for _ in range(min(tune.tpe_batch, tune.population - proposed))]
            positions = np.array([[trial.params[name] for name in space.names] for trial in trials])
            fitness = yield SearchRound(generation, space.decode_positions(positions))
            for trial, value in zip(trials, fitness, strict=True):
                study.tell(trial, value)


def _create_study(seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # `constant_liar` keeps the candidates of one round from clustering.
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
    return optuna.create_study(direction="maximize", sampler=sampler)


def _build_distribution(dimension: Dimension) -> BaseDistribution:
    """Return a distribution over positions, so that rounding and repair are the same as in the other searches."""
    if isinstance(dimension, CategoricalDimension):
        return CategoricalDistribution([dimension.encode_value(value) for value in dimension.values])
    return FloatDistribution(0, 1)
