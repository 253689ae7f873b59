"""The labelled MOTChallenge directories that the tracking benchmarks read, and how they time a call."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

ALL_SETS = ["zebrafish-60fps", "zebrafish-15fps", "mot17", "porpoises-simulated", "salmon-simulated"]


def create_argument_parser(description: str | None, sets: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds the sets")
    parser.add_argument("--sets", nargs="+", default=sets)
    return parser


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """The fastest of several runs, which leaves out compilation."""
    durations = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
