"""Detector and tracker together, scored on MOTChallenge sequences with frames: the fish paper's Figure 11.

python -m benchmarks.whole_chain SEQUENCES OUT --classes 1 5 --chain MODEL TRACKER --chain MODEL TRACKER
"""

import argparse
from pathlib import Path

from tests.support.whole_chain import score_chains

METRICS = ("HOTA", "DetA", "AssA", "MOTA", "IDF1", "IDSW", "Frag")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--classes", type=int, nargs="+", required=True)
    parser.add_argument("--chain", nargs=2, action="append", required=True, metavar=("MODEL", "TRACKER"))
    arguments = parser.parse_args()
    print("| Model | Tracker |", " | ".join(METRICS), "|")
    scores = score_chains(arguments.sequences, arguments.out, arguments.classes, arguments.chain)
    for chain, pooled in zip(arguments.chain, scores, strict=True):
        print("|", " | ".join([*chain, *(f"{round(pooled[name], 3):g}" for name in METRICS)]), "|")


if __name__ == "__main__":
    main()
