"""fishray's scorer against motrics, on BoT-SORT's tracks: HOTA, CLEAR and identity metrics, one core.

pip install motrics
python -m benchmarks.scoring_speed DATA
"""

from pathlib import Path

import motrics

from benchmarks.tracking_sets import create_argument_parser, measure_cpu_seconds, print_table
from fishray.metrics.scoring import pool, score_sequence
from fishray.metrics.trajectories import Trajectories
from fishray.tracking.columns import Tracks
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.support.tracking_sets import load_sequences, split_by_step


def split_by_frame(boxes: Trajectories | Tracks, step_count: int) -> motrics.Frames:
    """The input that motrics reads fastest. Making it is not timed."""
    ids = split_by_step(boxes.track_ids, boxes.steps, step_count)
    corners = split_by_step(boxes.boxes.astype(float), boxes.steps, step_count)
    return motrics.Frames([frame.tolist() for frame in ids], corners)


def compare_scorers(directory: Path) -> list[str]:
    fishray_inputs, peer_inputs = [], []
    for detections, truth in load_sequences(directory):
        tracks, step_count = track_sequence(detections, PRESETS["botsort"]), len(detections.times_s)
        fishray_inputs.append((truth, tracks))
        peer_inputs.append((split_by_frame(truth.trajectories, step_count), split_by_frame(tracks, step_count)))
    fishray_s = measure_cpu_seconds(lambda: pool(score_sequence(*sequence) for sequence in fishray_inputs).metrics())
    peer_s = measure_cpu_seconds(lambda: [motrics.evaluate(*sequence) for sequence in peer_inputs])
    return [directory.name, f"{1000 * fishray_s:.1f}", f"{1000 * peer_s:.1f}", f"{peer_s / fishray_s:.1f}×"]


if __name__ == "__main__":
    arguments = create_argument_parser(__doc__, ["zebrafish-15fps", "mot17"]).parse_args()
    rows = [compare_scorers(arguments.data / name) for name in arguments.sets]
    print_table(["Set", "fishray, ms", "motrics, ms", "Ratio"], rows)
