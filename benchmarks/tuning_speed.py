"""The wall time of the dolphin paper's search: `fishray tune` against DEAP, ultralytics' BoT-SORT and TrackEval.

Both use every core, tune on the same sequences, and include their start-up. The paper's stack scores only a sample
of the candidates that DEAP asks for, and its time is scaled up from that.
"""

import argparse
import functools
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from deap import algorithms, base, creator, tools

import fishray
from benchmarks.tracking_sets import print_table
from fishray.environment import disable_telemetry
from fishray.settings.loading import UltralyticsTracker, load_settings
from fishray.settings.tune import PAPER_OBJECTIVE, compute_fitness
from fishray.tuning.api import SearchPlan, plan_search
from fishray.tuning.space import Candidate
from tests.support.ultralytics_tracker import track_with_ultralytics

PEER_SETTING_NAMES = ("track_high_thresh", "track_low_thresh", "new_track_thresh", "track_buffer", "match_thresh")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path, help="a directory of labelled MOTChallenge sequences")
    parser.add_argument("--holdout", default="ZeF03")
    parser.add_argument("--sample", type=int, default=24, help="candidates that the paper's stack scores")
    return parser.parse_args()


@functools.cache
def make_paper_plan(results: Path, holdout: str) -> SearchPlan:
    return plan_search(results, load_settings(None, {"tune.holdout": holdout}, "botsort"))


def time_fishray(results: Path, holdout: str, out: Path) -> float:
    command = ["tune", results, "--out", out, "--tracker", "botsort", "--holdout", holdout]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fishray", *command], check=True, capture_output=True)
    return time.perf_counter() - start


def generate_deap_candidates(plan: SearchPlan) -> list[Candidate]:
    """All that DEAP evaluates. fishray's scores steer it, to save time."""
    space, tune, evaluated = plan.space, plan.settings.tune, []

    def evaluate_individual(positions: list[float]) -> tuple[float]:
        evaluated.extend(space.decode_positions(np.array([positions])))
        return (compute_fitness(PAPER_OBJECTIVE, plan.tuning.score_tracker(space.build_tracker(evaluated[-1]))),)

    creator.create("Fitness", base.Fitness, weights=(1,))
    creator.create("Individual", list, fitness=creator.Fitness)
    toolbox = base.Toolbox()
    toolbox.register("evaluate", evaluate_individual)
    toolbox.register("mate", tools.cxBlend, alpha=tune.blend_alpha)
    toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=tune.mutation_sigma, indpb=tune.mutation_probability)
    toolbox.register("select", tools.selTournament, tournsize=tune.tournament_size)
    grid = space.encode_candidates(space.list_grid()).tolist()
    for point in grid:
        evaluate_individual(point)
    drawn = [[random.random() for _ in space.names] for _ in range(tune.population - len(grid))]
    population, hall_of_fame = list(map(creator.Individual, grid + drawn)), tools.HallOfFame(tune.hall_of_fame)
    algorithms.eaSimple(
        population, toolbox, tune.crossover_probability, 1, tune.generations - 1, halloffame=hall_of_fame, verbose=False
    )
    return evaluated


def score_with_peer_stack(results: Path, holdout: str, candidate: Candidate) -> tuple[float, float]:
    """The fitness, and the seconds that it took once everything was imported and read."""
    import ultralytics.trackers  # noqa: F401

    from fishray.evaluation.trackeval_adapter import score_with_trackeval

    sequences = [(part.truth, *part.sequence.detections) for part in make_paper_plan(results, holdout).tuning.slices]
    start = time.perf_counter()
    settings = UltralyticsTracker(tracker_type="botsort", **dict(zip(PEER_SETTING_NAMES, candidate, strict=True)))
    metrics = score_with_trackeval([(truth, track_with_ultralytics(boxes, settings)) for truth, boxes in sequences])
    return compute_fitness(PAPER_OBJECTIVE, metrics), time.perf_counter() - start


def time_peer_stack(results: Path, holdout: str, sample: list[Candidate], cores: int) -> tuple[float, float]:
    """Its start-up, and its wall time per candidate with every core busy."""
    start = time.perf_counter()
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        timings = pool.map(functools.partial(score_with_peer_stack, results, holdout), sample, chunksize=1)
    scoring_s = sum(seconds for _, seconds in timings) / cores
    return time.perf_counter() - start - scoring_s, scoring_s / len(sample)


def main() -> None:
    arguments, cores = parse_arguments(), len(os.sched_getaffinity(0))
    disable_telemetry()
    random.seed(0)
    with tempfile.TemporaryDirectory() as directory:
        fishray.import_mot(arguments.sequences, results := Path(directory, "results"))
        plan = make_paper_plan(results, arguments.holdout)
        candidates = generate_deap_candidates(plan)  # which also fills Numba's cache
        fishray_s = time_fishray(results, arguments.holdout, Path(directory, "tuned"))
        start_s, candidate_s = time_peer_stack(
            results, arguments.holdout, random.sample(candidates, arguments.sample), cores
        )
    counts = {"every candidate": len(candidates), "only distinct ones": len(set(candidates))}
    print(f"{cores} cores. The paper's stack: {start_s:.1f} s to start, then {candidate_s:.2f} s per candidate.")
    rows = [["`fishray tune`", f"{plan.candidate_count:,}", f"{fishray_s:.1f}", "1"]]
    for name, count in counts.items():
        peer_s = start_s + candidate_s * count
        label = f"The paper's stack, {name} (scaled from {arguments.sample})"
        rows.append([label, f"{count:,}", f"{peer_s:,.0f}", f"{peer_s / fishray_s:.0f}"])
    print_table(["Search", "Candidates", "Wall time, s", "Ratio"], rows)


if __name__ == "__main__":
    main()
