"""GA, PBT, random search and TPE at an equal number of distinct candidates, over several seeds."""

import argparse
import contextlib
import itertools
import tempfile
from pathlib import Path

import numpy as np

import fishray
from benchmarks.tracking_sets import print_table
from fishray.cluster.connection import connect_ray
from fishray.settings.loading import load_settings
from fishray.settings.tune import compute_fitness
from fishray.storage.location import Location
from fishray.tuning.algorithms import iter_rounds
from fishray.tuning.api import SearchPlan, plan_search
from fishray.tuning.runner import ScoringTask, run_search, score_in_process
from fishray.tuning.trial_history import TrialHistory, TrialRecord

SEARCHES = ["ga", "tpe", "random", "pbt"]
GENERATIONS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path, help="a directory of labelled MOTChallenge sequences")
    parser.add_argument("--holdout", default="", help="as in fishray tune; by default each seed draws its own")
    parser.add_argument("--tracker", default="linked")
    parser.add_argument("--budget", type=int, default=400, help="distinct candidates; a tenth are a generation")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--searches", nargs="+", default=SEARCHES)
    return parser.parse_args()


def make_plan(results: Path, search: str, seed: int, arguments: argparse.Namespace) -> SearchPlan:
    """Repeats cost nothing, so the searches get spare generations, and are cut off at the budget."""
    generations = GENERATIONS + 1 if search == "pbt" else 10 * GENERATIONS
    tune = {"search": search, "seed": seed, "holdout": arguments.holdout}
    tune |= {"population": arguments.budget // GENERATIONS, "generations": generations}
    return plan_search(results, load_settings(None, {"tune": tune}, arguments.tracker))


def take_distinct_candidates(plan: SearchPlan, budget: int, scratch: Path) -> list[TrialRecord]:
    """Only PBT needs Ray. The others make the same candidates in this process."""
    history = TrialHistory(plan.space, plan.settings.tune.objective)
    if plan.search == "pbt":
        plan.tuning.score_tracker(plan.settings.tracker)
        run_search(
            "pbt", history, ScoringTask(plan.tuning.score_trackers, 1.0, Location.from_path(scratch)), plan.settings
        )
    else:
        unscored = history.iter_unscored(iter_rounds(plan.search, plan.space, plan.settings.tune))
        score_in_process(
            itertools.takewhile(lambda _: len(history.scores) < budget, unscored), history, plan.tuning.score_trackers
        )
    distinct = list({entry.candidate: entry for entry in history.trials}.values())
    if len(distinct) < budget:
        raise SystemExit(f"{plan.search} made only {len(distinct)} distinct candidates")
    return distinct[:budget]


def measure_search(plan: SearchPlan, budget: int, scratch: Path) -> list[float]:
    """The best fitness after a quarter of the budget and after all, and the winner's when held out."""
    entries = take_distinct_candidates(plan, budget, scratch)
    early, winner = (max(entries[:count], key=lambda entry: entry.fitness) for count in (budget // 4, budget))
    held_out = plan.held_out.score_tracker(plan.space.build_tracker(winner.candidate))
    figures = [early.fitness, winner.fitness, compute_fitness(plan.settings.tune.objective, held_out)]
    print(plan.search, plan.settings.tune.seed, *(f"{figure:.2f}" for figure in figures), winner.candidate, flush=True)
    return figures


def score_defaults(plan: SearchPlan) -> list[float]:
    parts = (plan.tuning, plan.tuning, plan.held_out)
    return [compute_fitness(plan.settings.tune.objective, part.score_tracker(plan.settings.tracker)) for part in parts]


def format_summary(name: str, figures: list[list[float]]) -> list[str]:
    return [name, *(f"{row.mean():.2f} ({row.min():.2f} to {row.max():.2f})" for row in np.transpose(figures))]


def main() -> None:
    arguments, rows = parse_arguments(), []
    with tempfile.TemporaryDirectory() as directory:
        fishray.import_mot(arguments.sequences, results := Path(directory, "results"))
        for search in arguments.searches:
            plans = [make_plan(results, search, seed, arguments) for seed in range(arguments.seeds)]
            with connect_ray(None) if search == "pbt" else contextlib.nullcontext():
                figures = [measure_search(plan, arguments.budget, Path(directory, "tune")) for plan in plans]
            rows.append(format_summary(search, figures))
        rows.append(format_summary("defaults", list(map(score_defaults, plans))))
    print_table(["Search", "Tuning part, a quarter of the budget", "Tuning part", "Held out"], rows)


if __name__ == "__main__":
    main()
