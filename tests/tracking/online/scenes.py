"""Small scripted and random sequences for the online tracker's tests."""

import numpy as np

from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion
from fishray.tracking.settings import PRESETS, TrackerSettings
from fishray.tracking.tracker import track_sequence


def make_box(x, score=1.0, y=100.0, class_id=0):
    """Return a 40 × 20 box centred at (x, y), with its score and class id."""
    return (x - 20, y - 10, x + 20, y + 10, score, class_id)


def make_sequence(frames, fps=30, times_s=None, camera_motion=None):
    rows = np.array([box for frame in frames for box in frame]).reshape(-1, 6)
    return SequenceDetections(
        times_s=np.arange(len(frames)) / fps if times_s is None else times_s,
        camera_motion=make_unknown_camera_motion(len(frames)) if camera_motion is None else camera_motion,
        steps=np.repeat(np.arange(len(frames)), list(map(len, frames))),
        boxes=rows[:, :4],
        scores=rows[:, 4],
        class_ids=rows[:, 5],
    )


def make_settings(name, **overrides):
    return TrackerSettings(**PRESETS[name].model_dump() | overrides)


def track_all_frames(detections, settings):
    """Run the tracker, and return each box's track id or None, per frame."""
    tracks = track_sequence(detections, settings)
    id_of_row = dict(zip(tracks.detection_rows.tolist(), tracks.track_ids.tolist(), strict=True))
    rows = (np.flatnonzero(detections.steps == step) for step in range(len(detections.times_s)))
    return [[id_of_row.get(row) for row in frame] for frame in rows]


def track_last_frame(frames, settings, **options):
    return track_all_frames(make_sequence(frames, **options), settings)[-1]


def make_random_school(seed, animals=8, steps=120, moving_camera=False):
    """Return crossing random walks, with missed detections, low scores and jitter."""
    rng = np.random.default_rng(seed)
    velocities = rng.normal(0, 0.3, (steps, animals, 2)).cumsum(axis=0)
    centres = rng.uniform(0, 90 * np.sqrt(animals), (animals, 2)) + velocities.cumsum(axis=0)
    motion = make_unknown_camera_motion(steps)
    if moving_camera:
        pans = rng.normal(0, 8, (steps, 2))
        centres += pans.cumsum(axis=0)[:, None]
        motion[:, :, :2], motion[:, :, 2] = np.eye(2), pans
    step, animal = np.nonzero(rng.random((steps, animals)) > 0.15)
    half_sizes = rng.uniform(15, 40, (animals, 2))[animal]
    boxes = np.hstack([centres[step, animal] - half_sizes, centres[step, animal] + half_sizes])
    boxes += rng.normal(0, 1.5, boxes.shape)
    scores = rng.uniform(0, 1, len(step)) ** 0.6
    return SequenceDetections(np.arange(steps) / 30, motion, step, boxes, scores, animal % 3)
