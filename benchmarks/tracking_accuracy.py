"""Every preset, and ultralytics' trackers, on the same detections: the ablation and the parity check.

python -m benchmarks.tracking_accuracy DATA [--camera-motion]
"""

from collections.abc import Callable
from functools import partial

from benchmarks.tracking_sets import ALL_SETS, create_argument_parser, print_table
from fishray.environment import disable_telemetry
from fishray.metrics.scoring import pool, score_sequence
from fishray.settings.loading import UltralyticsTracker, convert_ultralytics_settings
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.support.tracking_sets import BenchmarkSequence, load_sequences
from tests.support.ultralytics_tracker import track_with_ultralytics

FORMATS = dict.fromkeys(["HOTA", "DetA", "AssA", "MOTA", "IDF1"], ".2f")
FORMATS |= dict.fromkeys(["IDSW", "Frag", "identities"], "d") | {"track_count_mae": ".2f", "max_n_mae": ".2f"}


def list_trackers() -> dict[str, Callable]:
    """ultralytics counts a lifetime in frames, so its equals are loaded from its own settings."""
    trackers = {name: partial(track_sequence, settings=settings) for name, settings in PRESETS.items()}
    for kind in ("bytetrack", "botsort"):
        peer_settings = UltralyticsTracker(tracker_type=kind)
        trackers[f"{kind}.yaml"] = partial(track_sequence, settings=convert_ultralytics_settings(peer_settings))
        trackers[f"ultralytics-{kind}"] = partial(track_with_ultralytics, settings=peer_settings)
    return trackers


def score_row(name: str, track: Callable, sequences: list[BenchmarkSequence]) -> list[str]:
    metrics = pool(score_sequence(truth, track(detections)) for detections, truth in sequences).metrics()
    return [name, *(format(metrics[metric], form) for metric, form in FORMATS.items())]


def main() -> None:
    disable_telemetry()
    trackers = list_trackers()
    parser = create_argument_parser(__doc__, ALL_SETS)
    parser.add_argument("--trackers", nargs="+", choices=trackers, default=list(trackers))
    parser.add_argument("--camera-motion", action="store_true", help="use gmc.txt where a sequence has one")
    arguments = parser.parse_args()
    for name in arguments.sets:
        sequences = load_sequences(arguments.data / name, arguments.camera_motion)
        print(f"\n{name}: {sum(truth.trajectories.identity_count for _, truth in sequences)} true identities\n")
        rows = [score_row(tracker, trackers[tracker], sequences) for tracker in arguments.trackers]
        print_table(["Tracker", *FORMATS], rows)


if __name__ == "__main__":
    main()
