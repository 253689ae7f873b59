"""One set of defaults on every labelled set. `pytest -s` prints the figures."""

from functools import cache

import pytest

from fishray.metrics.scoring import Truth, pool, score_sequence
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.support.tracking_sets import load_sequences
from tests.tracking.linking import variations

# The minimum HOTA of each data set under any perturbation of its detections, and at 5 frames per second.
MIN_HOTA = {
    "zebrafish-15fps": (45, 43),
    "mot17": (69, 68),
    "porpoises-simulated": (75, 63),
    "salmon-simulated": (75, 70),
}
VARIATIONS = [
    variations.resample_to_5_fps,
    variations.reverse_time,
    variations.lower_scores,
    variations.raise_scores,
    variations.add_detection_errors,
    variations.remove_frame_size,
]


@pytest.fixture(scope="module")
def measure_metrics(test_data):
    load = cache(lambda name: load_sequences(test_data / name, camera_motion=True))

    def compute_metrics(name, perturb=variations.apply_identity):
        sequences = [perturb(detections, truth.trajectories) for detections, truth in load(name)]
        totals = [
            score_sequence(Truth(truth), track_sequence(perturbed, PRESETS["linked"])) for perturbed, truth in sequences
        ]
        metrics = pool(totals).metrics()
        figures = "HOTA {HOTA:.1f}, {identities} identities, count MAE {track_count_mae:.2f}".format(**metrics)
        print(f"\n{name} {perturb.__name__}: {figures}")  # noqa: T201
        return metrics

    return compute_metrics


@pytest.mark.parametrize("name", ["zebrafish-15fps", "zebrafish-60fps"])
def test_zebrafish(measure_metrics, name):
    metrics = measure_metrics(name)
    assert metrics["HOTA"] >= 50
    assert 20 <= metrics["identities"] <= 28


def test_pedestrians(measure_metrics):
    assert measure_metrics("mot17")["HOTA"] >= 71.5


@pytest.mark.parametrize(("name", "count_error"), [("porpoises-simulated", 0.5), ("salmon-simulated", 0.28)])
def test_simulated_detections(measure_metrics, name, count_error):
    metrics = measure_metrics(name)
    assert metrics["HOTA"] >= 75
    assert metrics["track_count_mae"] <= count_error


@pytest.mark.parametrize("name", MIN_HOTA)
@pytest.mark.parametrize("perturb", VARIATIONS)
def test_variations(measure_metrics, name, perturb):
    min_hota, min_hota_at_5_fps = MIN_HOTA[name]
    assert measure_metrics(name, perturb)["HOTA"] >= (
        min_hota_at_5_fps if perturb is variations.resample_to_5_fps else min_hota
    )
