"""Group-size error on simulated pods of diving dolphins, with jobs/drone-survey.yaml and with the defaults.

python -m benchmarks.tracking_dives [--first-seed 0]
"""

import argparse

import numpy as np

from benchmarks.tracking_sets import print_table
from fishray.settings.loading import load_settings
from tests.tracking.linking.pods import JOB_FILE, PodScenario, compute_group_size_errors

POD_COUNT = 50
SCENARIOS = {
    "the drone follows, and its motion is measured": PodScenario(),
    "the drone follows, and its motion is unknown": PodScenario(camera="unknown"),
    "the drone hovers over a slow pod": PodScenario(camera="fixed"),
    "60 s of video": PodScenario(duration_s=60),
    "400 s of video": PodScenario(duration_s=400),
    "animals wander by 1.5 m": PodScenario(wander=1.5),
    "dives of 20 to 55 s, in 240 s of video": PodScenario(dive_s=(20, 55), duration_s=240),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0, help="seeds from 1000 were used for development")
    first_seed = parser.parse_args().first_seed
    seeds, rows = range(first_seed, first_seed + POD_COUNT), []
    for name, scenario in SCENARIOS.items():
        job, defaults = (compute_group_size_errors(seeds, scenario, load_settings(path)) for path in (JOB_FILE, None))
        columns = (job[:, 0], defaults[:, 0], job[:, 1])
        rows.append([name, *(f"{np.abs(errors).mean():.2f} / {errors.mean():+.2f}" for errors in columns)])
    print_table(["MAE / bias", "`track_count`, job file", "`track_count`, defaults", "`max_n`"], rows)


if __name__ == "__main__":
    main()
