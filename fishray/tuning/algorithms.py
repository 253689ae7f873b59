"""Search algorithms: grid, random, genetic, and the hill climbing of PBT members.

A search is a generator that yields a `SearchRound` and receives the fitness of its candidates.
"""

from collections.abc import Generator, Mapping
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from fishray.errors import UsageError
from fishray.settings.tune import MAX_CANDIDATES, Search, TuneSettings
from fishray.tuning.space import Candidate, Positions, SearchSpace

MAX_GRID_POINTS = 100  # a larger grid is sampled

# Bounds of the parameters that PBT perturbs: the Gaussian step size, and the mutation probability per setting.
MUTATION_LIMITS = {"sigma": (0.02, 0.4), "probability": (0.1, 0.8)}


SearchRounds = Generator["SearchRound", list[float], None]


class SearchRound(NamedTuple):
    generation: int
    candidates: list[Candidate]


class PopulationMember(TypedDict):
    best: Candidate
    fitness: float
    sigma: float
    probability: float


def iter_rounds(search: Search, space: SearchSpace, tune: TuneSettings) -> SearchRounds:
    """Start the search named `search`. "pbt" is not supported here: `run_pbt` drives it."""
    if search == "tpe":
        from fishray.tuning.tpe import iter_tpe_rounds  # Optuna is slow to import

        return iter_tpe_rounds(space, tune)
    return {"ga": iter_genetic_rounds, "grid": iter_grid_rounds, "random": iter_random_rounds}[search](space, tune)


def count_candidates(search: Search, space: SearchSpace, tune: TuneSettings) -> int:
    """Return the number of candidates that `search` proposes, including repeats."""
    if search != "grid":
        return tune.population * tune.generations + (min(space.grid_size, MAX_GRID_POINTS) if search == "ga" else 0)
    if space.grid_size > MAX_CANDIDATES:
        raise UsageError(f"tune.space: the grid has {space.grid_size:,} points, and the limit is {MAX_CANDIDATES:,}")
    return space.grid_size


def iter_grid_rounds(space: SearchSpace, tune: TuneSettings) -> SearchRounds:
    yield SearchRound(0, space.list_grid())


def iter_random_rounds(space: SearchSpace, tune: TuneSettings) -> SearchRounds:
    rng = np.random.default_rng(tune.seed)
    for generation in range(1, tune.generations + 1):
        start = [space.get_default_candidate()] if generation == 1 else []
        yield SearchRound(generation, start + space.sample_candidates(tune.population - len(start), rng))


def iter_genetic_rounds(space: SearchSpace, tune: TuneSettings) -> SearchRounds:
    rng = np.random.default_rng(tune.seed)
    grid = space.list_grid() if space.grid_size <= MAX_GRID_POINTS else space.sample_grid(MAX_GRID_POINTS, rng)
    fitness_by_candidate = dict(zip(grid, (yield SearchRound(0, grid)), strict=True))
    seeds = _select_fittest(fitness_by_candidate, tune.population // 2)
    population = seeds + space.sample_candidates(tune.population - len(seeds), rng)
    for generation in range(1, tune.generations + 1):
        fitness = yield SearchRound(generation, population)
        fitness_by_candidate.update(zip(population, fitness, strict=True))
        elites = _select_fittest(fitness_by_candidate, min(tune.hall_of_fame, tune.population // 2))
        population = elites + _create_offspring(space, population, np.array(fitness), tune, rng)[len(elites) :]


def select_by_tournament(
    fitness: NDArray[np.float64], shape: tuple[int, ...], size: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return indices in `shape`, each of the fittest of `size` entrants drawn with replacement."""
    entrants = rng.integers(len(fitness), size=(*shape, size))
    return np.take_along_axis(entrants, fitness[entrants].argmax(axis=-1, keepdims=True), axis=-1)[..., 0]


def apply_blend_crossover(
    parents: Positions, is_categorical: NDArray[np.bool_], alpha: float, rng: np.random.Generator
) -> Positions:
    """Apply BLX-alpha to `parents`, of shape (2, pairs, dimensions). Categorical values are only swapped."""
    weights = rng.uniform(-alpha, 1 + alpha, parents.shape[1:])
    return parents + np.where(is_categorical, weights > 0.5, weights) * (parents[::-1] - parents)


def mutate_positions(
    positions: Positions, mask: NDArray, is_categorical: NDArray, sigma: float, rng: np.random.Generator
) -> Positions:
    """Where `mask` is true, add Gaussian noise to a numeric position and resample a categorical one."""
    mutated = np.where(is_categorical, rng.random(positions.shape), rng.normal(positions, sigma))
    return np.where(mask, mutated, positions)


def create_initial_members(space: SearchSpace, tune: TuneSettings) -> list[PopulationMember]:
    rng = np.random.default_rng(tune.seed)
    count = min(tune.pbt_members, tune.population)
    sigmas, probabilities = (rng.uniform(*limits, count).tolist() for limits in MUTATION_LIMITS.values())
    return [
        PopulationMember(best=space.get_default_candidate(), fitness=-np.inf, sigma=sigma, probability=probability)
        for sigma, probability in zip(sigmas, probabilities, strict=True)
    ]


def generate_member_candidates(
    space: SearchSpace, tune: TuneSettings, members: list[PopulationMember], generation: int
) -> list[list[Candidate]]:
    """Return each member's candidates. Generation 1 samples the whole space, later ones the member's neighbourhood."""
    rng, count = np.random.default_rng([tune.seed, generation]), len(members)
    if generation == 1:
        sampled = [space.get_default_candidate(), *space.sample_candidates(tune.population - 1, rng)]
        return [sampled[index::count] for index in range(count)]
    sizes = [len(range(index, tune.population, count)) for index in range(count)]
    return [_sample_neighbours(space, member, size, rng) for member, size in zip(members, sizes, strict=True)]


def update_member(member: PopulationMember, candidates: list[Candidate], fitness: list[float]) -> PopulationMember:
    best = int(np.argmax(fitness))
    if fitness[best] < member["fitness"]:  # equal fitness is accepted, to cross plateaus
        return member
    return {**member, "best": candidates[best], "fitness": fitness[best]}


def clamp_member(member: PopulationMember) -> PopulationMember:
    sigma, probability = (float(np.clip(member[name], *MUTATION_LIMITS[name])) for name in ("sigma", "probability"))
    return {**member, "sigma": sigma, "probability": probability}


def _select_fittest(fitness_by_candidate: Mapping[Candidate, float], count: int) -> list[Candidate]:
    return sorted(fitness_by_candidate, key=lambda candidate: -fitness_by_candidate[candidate])[:count]


def _create_offspring(
    space: SearchSpace,
    population: list[Candidate],
    fitness: NDArray[np.float64],
    tune: TuneSettings,
    rng: np.random.Generator,
) -> list[Candidate]:
    pairs = select_by_tournament(fitness, (2, (len(population) + 1) // 2), tune.tournament_size, rng)
    parents = space.encode_candidates(population)[pairs]
    crossover_mask = rng.random((pairs.shape[1], 1)) < tune.crossover_probability
    blended = apply_blend_crossover(parents, space.is_categorical, tune.blend_alpha, rng)
    children = np.concatenate(np.where(crossover_mask, blended, parents))
    mask = rng.random(children.shape) < tune.mutation_probability
    mutated = mutate_positions(children, mask, space.is_categorical, tune.mutation_sigma, rng)
    return space.decode_positions(mutated)[: len(population)]


def _sample_neighbours(
    space: SearchSpace, member: PopulationMember, count: int, rng: np.random.Generator
) -> list[Candidate]:
    positions = space.encode_candidates([member["best"]] * count)
    draws = rng.random(positions.shape)
    mask = draws <= np.maximum(draws.min(axis=1, keepdims=True), member["probability"])  # at least one setting
    return space.decode_positions(mutate_positions(positions, mask, space.is_categorical, member["sigma"], rng))
