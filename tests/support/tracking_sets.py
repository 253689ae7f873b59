from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fishray.formats.mot import find_sequences, read_sequence
from fishray.metrics.scoring import Truth
from fishray.metrics.trajectories import Trajectories
from fishray.storage.location import Location
from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion


class BenchmarkSequence(NamedTuple):
    detections: SequenceDetections
    truth: Truth


def load_sequences(directory: Path, camera_motion: bool = False) -> list[BenchmarkSequence]:
    return [_load_sequence(path, camera_motion) for path in find_sequences(Location.from_path(directory))]


def _load_sequence(path: Location, camera_motion: bool) -> BenchmarkSequence:
    sequence = read_sequence(path)
    if not camera_motion:
        sequence = replace(sequence, camera_motion=make_unknown_camera_motion(sequence.frame_count))
    labels = sequence.labels
    trajectories = Trajectories(labels.frames, labels.ids, labels.boxes).select_rows(labels.confidences != 0)
    return BenchmarkSequence(sequence.to_sequence_detections(), Truth(trajectories))


def split_by_step(values: np.ndarray, steps: np.ndarray, step_count: int) -> list[np.ndarray]:
    return np.split(values, np.searchsorted(steps, np.arange(1, step_count)))
