"""Small synthetic sequences for the linker's tests."""

from dataclasses import dataclass, replace

import numpy as np

from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion
from fishray.tracking.settings import LinkerSettings, TrackerSettings
from fishray.tracking.tracker import track_sequence

FRAME_SIZE = (1920, 1080)


@dataclass(frozen=True)
class Animal:
    """Moves in a straight line from `origin`, and is detected from `start_s` to `stop_s`."""

    origin: tuple[float, float] = (300, 500)
    velocity: tuple[float, float] = (120, 0)
    start_s: float = 0
    stop_s: float = np.inf
    missed_s: tuple[float, float] = (0, 0)
    size: tuple[float, float] = (100, 50)
    score: float = 0.85
    class_id: int = 0

    def get_boxes(self, times_s):
        centres = np.add(self.origin, np.outer(times_s - self.start_s, self.velocity))
        return np.hstack([centres - np.divide(self.size, 2), centres + np.divide(self.size, 2)])

    def get_detected_steps(self, times_s):
        times_s = times_s + 1e-9
        missed = (times_s >= self.missed_s[0]) & (times_s < self.missed_s[1])
        return np.flatnonzero((times_s >= self.start_s) & (times_s < self.stop_s) & ~missed)


def make_times_s(seconds, fps=15):
    return np.arange(round(seconds * fps)) / fps


def simulate_detections(times_s, *animals, jitter=1.0):
    """Return the detections, and each row's index into `animals`."""
    detected_steps = [animal.get_detected_steps(times_s) for animal in animals]
    steps, animal_ids = (
        np.concatenate(detected_steps),
        np.repeat(np.arange(len(animals)), list(map(len, detected_steps))),
    )
    boxes = np.vstack(
        [animal.get_boxes(times_s[animal_steps]) for animal, animal_steps in zip(animals, detected_steps, strict=True)]
    )
    boxes += np.random.default_rng(0).normal(0, jitter, boxes.shape)
    order = np.argsort(steps, kind="stable")
    scores, classes = np.array([(animal.score, animal.class_id) for animal in animals])[animal_ids[order]].T
    motion = make_unknown_camera_motion(len(times_s))
    return SequenceDetections(times_s, motion, steps[order], boxes[order], scores, classes, FRAME_SIZE), animal_ids[
        order
    ]


def clip_to_frame(detections):
    """Clip boxes to the frame as a detector does, and drop those with a side of 15 pixels or less."""
    boxes = detections.boxes.clip(0, FRAME_SIZE * 2)
    return select_rows(replace(detections, boxes=boxes), (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 15)


def select_rows(detections, rows):
    names = ("steps", "boxes", "scores", "class_ids")
    return replace(detections, **{name: getattr(detections, name)[rows] for name in names})


def apply_pan(detections, offsets):
    """Shift the boxes by `offsets` (steps, 2), and record the corresponding camera motion."""
    motion = np.tile(np.eye(2, 3), (len(offsets), 1, 1))
    motion[1:, :, 2] = np.diff(offsets, axis=0)
    return replace(detections, camera_motion=motion, boxes=detections.boxes + np.tile(offsets, 2)[detections.steps])


def make_false_positives(times_s, count, scores, seed=0):
    """Return boxes at random positions and times, with scores uniform in the range `scores`."""
    rng = np.random.default_rng(seed)
    centres, half_sizes = rng.random((count, 2)) * FRAME_SIZE, rng.uniform(20, 60, (count, 2))
    steps, boxes = (
        np.sort(rng.integers(len(times_s), size=count)),
        np.hstack([centres - half_sizes, centres + half_sizes]),
    )
    motion, classes = make_unknown_camera_motion(len(times_s)), np.zeros(count, int)
    return SequenceDetections(times_s, motion, steps, boxes, rng.uniform(*scores, count), classes, FRAME_SIZE)


def run_linker(detections, **settings):
    return track_sequence(detections, TrackerSettings(linker=LinkerSettings(**settings)))


def count_identities(tracks):
    return tracks.track_ids.max(initial=0)


def group_animals_by_track(tracks, animal_ids):
    """Return, per track, the set of animals whose boxes it contains."""
    is_detected = tracks.detection_rows >= 0
    ids, row_animals = tracks.track_ids[is_detected], animal_ids[tracks.detection_rows[is_detected]]
    return [set(row_animals[ids == track].tolist()) for track in range(1, count_identities(tracks) + 1)]
