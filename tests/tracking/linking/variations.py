"""Perturbations that the linker must tolerate. Each takes and returns detections and truth."""

from dataclasses import replace

import numpy as np

from fishray.metrics.trajectories import Trajectories
from tests.tracking.linking.swimmers import select_rows


def apply_identity(detections, truth):
    return detections, truth


def resample_to_5_fps(detections, truth):
    stride = round(0.2 / (detections.times_s[1] - detections.times_s[0]))
    kept, truth = select_rows(detections, detections.steps % stride == 0), truth.select_rows(truth.steps % stride == 0)
    warps = _to_homogeneous(detections.camera_motion)
    combined = warps[::stride].copy()
    for offset in range(1, stride):
        combined[1:] = combined[1:] @ warps[stride - offset :: stride][: len(combined) - 1]
    resampled = replace(kept, times_s=kept.times_s[::stride], camera_motion=combined[:, :2], steps=kept.steps // stride)
    return resampled, Trajectories(truth.steps // stride, truth.track_ids, truth.boxes)


def reverse_time(detections, truth):
    last, motion = len(detections.times_s) - 1, detections.camera_motion.copy()
    motion[1:] = np.linalg.inv(_to_homogeneous(np.nan_to_num(motion[1:], nan=0) + np.isnan(motion[1:]) * np.eye(2, 3)))[
        ::-1, :2
    ]
    columns = {name: getattr(detections, name)[::-1] for name in ("boxes", "scores", "class_ids")}
    backwards = replace(detections, camera_motion=motion, steps=last - detections.steps[::-1], **columns)
    return backwards, Trajectories(last - truth.steps[::-1], truth.track_ids[::-1], truth.boxes[::-1])


def lower_scores(detections, truth):
    return replace(detections, scores=0.6 * detections.scores), truth


def raise_scores(detections, truth):
    return replace(detections, scores=np.sqrt(detections.scores)), truth


def add_detection_errors(detections, truth):
    """Drop 20% of the boxes. Add one false positive per two frames, of an animal's size, scoring 0.05 to 0.6."""
    rng, count = np.random.default_rng(len(detections.steps)), len(detections.times_s) // 2
    kept = select_rows(detections, rng.random(len(detections.steps)) > 0.2)
    templates = rng.choice(detections.boxes, count)
    half_sizes, centres = (templates[:, 2:] - templates[:, :2]) / 2, rng.random((count, 2)) * detections.frame_size
    steps = np.append(kept.steps, rng.integers(len(detections.times_s), size=count))
    boxes = np.vstack([kept.boxes, np.hstack([centres - half_sizes, centres + half_sizes])])
    scores, order = np.append(kept.scores, rng.uniform(0.05, 0.6, count)), np.argsort(steps, kind="stable")
    return replace(kept, steps=steps[order], boxes=boxes[order], scores=scores[order], class_ids=0 * steps), truth


def remove_frame_size(detections, truth):
    return replace(detections, frame_size=None), truth


def _to_homogeneous(warps):
    return np.concatenate([warps, np.tile([0, 0, 1], (len(warps), 1, 1))], axis=1)
