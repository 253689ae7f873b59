"""Tracking in memory on one core, without camera motion, against trackforge and ultralytics; then scaling.

pip install trackforge
python -m benchmarks.tracking_speed DATA
"""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import trackforge

from benchmarks.tracking_sets import create_argument_parser, measure_cpu_seconds, print_table
from fishray.environment import disable_telemetry
from fishray.settings.loading import UltralyticsTracker
from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.support.tracking_sets import load_sequences, split_by_step
from tests.support.ultralytics_tracker import run_tracker, to_update_arguments

FPS = 30
# Animals and seconds: up to ten hours of a few, then up to a school of 500.
SCALES = [(3, 3600), (3, 36_000), (50, 60), (500, 60)]


def convert_for_trackforge(detections: SequenceDetections) -> list[list[tuple]]:
    corner, size = detections.boxes[:, :2], detections.boxes[:, 2:] - detections.boxes[:, :2]
    table = np.column_stack([corner, size, detections.scores])
    frames = split_by_step(table, detections.steps, len(detections.times_s))
    return [[(box, score, 0) for *box, score in frame.tolist()] for frame in frames]


def run_trackforge(sequences: list[list[list[tuple]]]) -> None:
    for frames in sequences:
        tracker = trackforge.BOTSORT()
        for frame in frames:
            tracker.update(frame)


def run_ultralytics(sequences: list[list[tuple]]) -> None:
    for frames in sequences:
        run_tracker(frames, UltralyticsTracker(tracker_type="botsort"))


def run_preset(sequences: list[SequenceDetections], preset: str) -> None:
    for detections in sequences:
        track_sequence(detections, PRESETS[preset])


def compare_trackers(directory: Path) -> list[list[str]]:
    """Each peer gets its input ready-made, in its own form."""
    sequences = [sequence.detections for sequence in load_sequences(directory)]
    frame_count = sum(len(detections.times_s) for detections in sequences)
    peers = {
        "slr-tdr": ("trackforge", partial(run_trackforge, list(map(convert_for_trackforge, sequences))), 5),
        "linked": ("ultralytics", partial(run_ultralytics, list(map(to_update_arguments, sequences))), 1),
    }
    rows = []
    for preset, (peer, run_peer, repeats) in peers.items():
        fishray_rate = frame_count / measure_cpu_seconds(partial(run_preset, sequences, preset))
        peer_rate = frame_count / measure_cpu_seconds(run_peer, repeats)
        rows.append(
            [
                directory.name,
                preset,
                f"{fishray_rate:,.0f}",
                peer,
                f"{peer_rate:,.0f}",
                f"{fishray_rate / peer_rate:.1f}×",
            ]
        )
    return rows


def simulate_school(animals: int, seconds: int) -> SequenceDetections:
    """Simulated animals on crossing circles, as densely packed at any number, with one box in ten missed."""
    random = np.random.default_rng(0)
    times_s = np.arange(seconds * FPS) / FPS
    steps, animal = np.nonzero(random.random((len(times_s), animals)) > 0.1)
    orbit_centres = random.uniform(0, 80 * np.sqrt(animals), (animals, 2))
    angles = random.uniform(0, 2 * np.pi, animals)[animal] + times_s[steps]
    centres = orbit_centres[animal] + 60 * np.column_stack([np.cos(angles), np.sin(angles)])
    boxes = np.hstack([centres - (20, 10), centres + np.array([20, 10])]) + random.normal(0, 1, (len(steps), 4))
    scores = random.uniform(0.2, 1, len(steps))
    motion = make_unknown_camera_motion(len(times_s))
    return SequenceDetections(times_s, motion, steps, boxes, scores, np.zeros_like(steps))


def measure_scaling_row(preset: str, animals: int, seconds: int) -> list[str]:
    detections = simulate_school(animals, seconds)
    work, boxes = partial(run_preset, [detections], preset), len(detections.steps)
    microseconds = 1e6 * measure_cpu_seconds(work, 1)
    tracemalloc.start()
    work()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    per_box = [f"{microseconds / boxes:.2f}", f"{peak_bytes / boxes:.0f}"]
    return [preset, str(animals), f"{seconds / 60:.0f}", f"{boxes:,}", *per_box]


def main() -> None:
    disable_telemetry()
    arguments = create_argument_parser(__doc__, ["zebrafish-60fps", "mot17"]).parse_args()
    rows = [row for name in arguments.sets for row in compare_trackers(arguments.data / name)]
    print_table(["Set", "Preset", "Frames/s", "BoT-SORT of", "Frames/s", "Ratio"], rows)
    print()
    rows = [measure_scaling_row(preset, *scale) for preset in ("slr-tdr", "linked") for scale in SCALES]
    print_table(["Preset", "Animals", "Minutes", "Boxes", "µs per box", "Peak bytes per box"], rows)


if __name__ == "__main__":
    main()
