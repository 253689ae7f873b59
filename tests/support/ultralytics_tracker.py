"""ultralytics' ByteTrack and BoT-SORT, fed with stored detections, camera motion and embeddings."""

from types import SimpleNamespace

import numpy as np

from fishray.metrics.trajectories import Trajectories
from fishray.settings.loading import UltralyticsTracker
from fishray.tracking.columns import SequenceDetections
from tests.support.tracking_sets import split_by_step


def to_update_arguments(detections: SequenceDetections) -> list[tuple]:
    """Return each step's arguments for `update`. The camera motion is passed as the image argument."""
    from ultralytics.engine.results import Boxes

    table = np.column_stack([detections.boxes, detections.scores, detections.class_ids.astype(np.float32)])
    frames = split_by_step(table, detections.steps, len(detections.times_s))
    warps = [None if np.isnan(warp).any() else warp for warp in detections.camera_motion]
    embeddings = np.empty((len(table), 0)) if detections.embeddings is None else detections.embeddings
    features = [
        vectors if vectors.size else None for vectors in split_by_step(embeddings, detections.steps, len(frames))
    ]
    return [(Boxes(frame, (1, 1)), *rest) for frame, *rest in zip(frames, warps, features, strict=True)]


def run_tracker(frames: list[tuple], settings: UltralyticsTracker) -> list[np.ndarray]:
    from ultralytics.trackers import BOTSORT, BYTETracker

    if settings.tracker_type == "botsort":
        tracker = BOTSORT(settings)
        tracker.gmc = SimpleNamespace(method="stored", apply=lambda warp, boxes: warp)
    else:
        tracker = BYTETracker(settings)
    return [tracker.update(*arguments) for arguments in frames]


def track_with_ultralytics(detections: SequenceDetections, settings: UltralyticsTracker) -> Trajectories:
    outputs = run_tracker(to_update_arguments(detections), settings)
    steps = np.repeat(np.arange(len(outputs)), [len(output) for output in outputs])
    rows = np.concatenate([output.reshape(-1, 8) for output in outputs])
    boxes, track_ids = rows[:, :4], rows[:, 4]
    return Trajectories(steps, track_ids, boxes)
