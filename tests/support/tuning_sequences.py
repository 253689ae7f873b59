"""Synthetic MOTChallenge sequences for tuning, and a patch that runs searches without Ray."""

import numpy as np

import fishray
from fishray.tuning.algorithms import iter_rounds
from fishray.tuning.runner import score_in_process
from tests.support.mot_files import write_files

FRAME_COUNT = 60
SMALL_SEARCH = {"tune.population": 12, "tune.generations": 3}


def write_tank(directory, seed, clutter_score=0.35, fish_score=0.85, fish=3):
    """Write fish that move horizontally, and static false positives that score above the default thresholds."""
    rng = np.random.default_rng(seed)
    truth, detections = [], []
    for frame in range(1, FRAME_COUNT + 1):
        for lane in range(fish):
            x, y = 20 + (3 + 2 * lane) * frame, 40 + 80 * lane
            truth.append(f"{frame},{lane + 1},{x},{y},50,24,1,1,1\n")
            if rng.random() < 0.9:
                dx, dy, score = *rng.normal(0, 2, 2), fish_score + rng.uniform(-0.1, 0.1)
                detections.append(f"{frame},-1,{x + dx:.1f},{y + dy:.1f},50,24,{score:.3f}\n")
        if clutter_score:
            detections += [f"{frame},-1,{x},400,40,40,{clutter_score + rng.uniform(0, 0.1):.3f}\n" for x in (100, 300)]
        detections.append(f"{frame},-1,{rng.uniform(0, 600):.0f},340,20,20,0.05\n")
    info = f"[Sequence]\nframeRate=10\nseqLength={FRAME_COUNT}\nimWidth=640\nimHeight=480\n"
    return write_files(
        directory, {"det/det.txt": "".join(detections), "gt/gt.txt": "".join(truth), "seqinfo.ini": info}
    )


def import_tanks(directory, tanks=None):
    """`tanks` maps each sequence's name to its arguments for `write_tank`."""
    for seed, (name, options) in enumerate((tanks or {"a": {}, "b": {}, "c": {}}).items()):
        write_tank(directory / "tanks" / name, seed, **options)
    fishray.import_mot(directory / "tanks", directory / "results")
    return directory / "results"


def patch_search_in_process(monkeypatch):
    """Make `fishray.tune` score its candidates in this process."""

    def run_search(search, history, task, settings):
        score_in_process(history.iter_unscored(iter_rounds(search, history.space, settings.tune)), history, task.scorer)

    monkeypatch.setattr("fishray.tuning.api.run_search", run_search)
