import json

import numpy as np
import pytest

from fishray.settings.tune import TuneSettings, compute_fitness
from fishray.tracking.settings import PRESETS
from fishray.tuning.algorithms import (
    MUTATION_LIMITS,
    apply_blend_crossover,
    clamp_member,
    count_candidates,
    create_initial_members,
    generate_member_candidates,
    iter_rounds,
    mutate_positions,
    select_by_tournament,
    update_member,
)
from fishray.tuning.space import choose_space
from fishray.tuning.trial_history import TrialHistory, select_best_trials

SPACE = choose_space(PRESETS["botsort"], TuneSettings())
OPTIMUM = {"high_score": 0.62, "low_score": 0.33, "new_track_score": 0.41, "match_cost_limit": 0.55}
NO_CATEGORICALS = np.zeros(3, bool)


def score_quadratic(keys):
    return {key: {"HOTA": -sum((json.loads(key)[n] - optimum) ** 2 for n, optimum in OPTIMUM.items())} for key in keys}


def run_in_process(search, scores=None, **tune):
    history = TrialHistory(SPACE, {"HOTA": 1}, dict(scores or {}))
    for keys in history.iter_unscored(iter_rounds(search, SPACE, TuneSettings(**tune))):
        assert len(set(keys) - history.scores.keys()) == len(keys), "a key was scored twice"
        history.add_scores(score_quadratic(keys[::-1]))
    return history


@pytest.mark.parametrize("search", ["ga", "random", "tpe"])
def test_a_search_keeps_its_budget_follows_its_seed_and_resumes(search):
    tune = {"population": 15, "generations": 3}
    complete = run_in_process(search, **tune)
    half = dict(list(complete.scores.items())[::2])

    resumed = run_in_process(search, half, **tune)

    assert len(complete.trials) == count_candidates(search, SPACE, TuneSettings(**tune))
    assert resumed.trials == complete.trials
    assert resumed.scored_count == complete.scored_count - len(half)
    assert run_in_process(search, seed=1, **tune).trials != complete.trials


@pytest.mark.parametrize("search", ["ga", "tpe"])
def test_a_guided_search_has_less_than_half_the_error_of_random_search(search):
    def measure_error(search):
        runs = (run_in_process(search, seed=seed, population=20, generations=8) for seed in range(3))
        return -np.mean([select_best_trials(run.trials, 1)[0].fitness for run in runs])

    assert measure_error(search) < measure_error("random") / 2


def test_the_grid_seeds_the_population_and_the_hall_of_fame_stays_in_it():
    trials = run_in_process("ga").trials
    generations = [{entry.candidate for entry in trials if entry.generation == number} for number in range(11)]

    assert generations[0] == set(SPACE.list_grid()) < generations[1]
    for number in range(2, 11):
        elites = select_best_trials((entry for entry in trials if entry.generation < number), 8)
        assert {entry.candidate for entry in elites} <= generations[number]


def test_the_mean_winner_of_a_tournament_of_three_is_at_the_75th_percentile():
    ranks = np.random.default_rng(0).permutation(1000)

    winners = select_by_tournament(ranks, (20_000,), 3, np.random.default_rng(1))

    assert ranks[winners].mean() == pytest.approx(750, abs=5)


def test_blend_crossover_extends_the_range_by_alpha_and_only_swaps_categorical_values():
    parents = np.broadcast_to(np.array([0.4, 0.6])[:, None, None], (2, 5000, 2))

    children = apply_blend_crossover(parents, np.array([False, True]), 0.4, np.random.default_rng(0))

    assert children.sum(axis=0) == pytest.approx(np.ones((5000, 2)))
    assert (children[..., 0].min(), children[..., 0].max()) == pytest.approx((0.32, 0.68), abs=0.001)
    assert set(children[0, :, 1].round(9)) == {0.4, 0.6}


def test_mutation_adds_noise_only_to_masked_settings():
    mask = np.array([True, False, True])

    mutated = mutate_positions(np.full((5000, 3), 0.5), mask, NO_CATEGORICALS, 0.1, np.random.default_rng(0))

    assert mutated.std(axis=0) == pytest.approx([0.1, 0, 0.1], abs=0.005)


def test_members_partition_a_generation_and_keep_their_best_candidate():
    tune = TuneSettings(population=21)
    members = create_initial_members(SPACE, tune)

    for generation in (1, 2):
        assigned = generate_member_candidates(SPACE, tune, members, generation)
        assert sorted(map(len, assigned)) == [2, 2, 2, 3, 3, 3, 3, 3]
    member = update_member(members[0], assigned[0], [1.0, 5.0, 2.0])
    assert (member["best"], member["fitness"]) == (assigned[0][1], 5.0)
    assert update_member(member, assigned[1], [4.0, 0.0, 0.0]) == member
    clamped = clamp_member(member | {"sigma": 2.27, "probability": 0})
    assert clamped["sigma"] == MUTATION_LIMITS["sigma"][1]
    assert clamped["probability"] == MUTATION_LIMITS["probability"][0]


def test_errors_of_either_sign_reduce_fitness():
    metrics = {"HOTA": 50, "IDF1": 60, "track_count_mae": 3, "track_count_bias": -2}

    assert compute_fitness(TuneSettings().objective, metrics) == pytest.approx(54)
    assert compute_fitness(TuneSettings(objective="HOTA,track_count_mae=2,track_count_bias=1").objective, metrics) == 42
