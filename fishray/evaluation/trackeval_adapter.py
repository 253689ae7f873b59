"""Scoring with TrackEval, as an independent check of `fishray.metrics`."""

import contextlib
import io
from typing import Any

import numpy as np

from fishray.metrics.scoring import Truth
from fishray.metrics.trajectories import Trajectories, drop_distractor_matches
from fishray.settings.tune import Metrics

with contextlib.redirect_stdout(io.StringIO()):  # TrackEval prints the optional readers that it cannot import
    from trackeval.datasets import MotChallenge2DBox
    from trackeval.metrics import CLEAR, HOTA, Identity

MAX_IDENTITIES = 5_000  # true plus predicted, per sequence: TrackEval allocates square matrices of this size
_PERCENT_METRICS = ("HOTA", "DetA", "AssA", "LocA", "MOTA", "IDF1")
_COUNT_METRICS = ("IDSW", "Frag")


def score_with_trackeval(sequences: list[tuple[Truth, Trajectories]]) -> Metrics | None:
    """Return pooled metrics in the units of `fishray.metrics`, or None if a sequence exceeds `MAX_IDENTITIES`."""
    if any(truth.trajectories.identity_count + tracks.identity_count > MAX_IDENTITIES for truth, tracks in sequences):
        return None
    data = [_to_trackeval_data(truth, tracks) for truth, tracks in sequences]
    values: dict[str, Any] = {}
    for metric in (HOTA(), CLEAR({"PRINT_CONFIG": False}), Identity({"PRINT_CONFIG": False})):
        values |= metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, data))))
    percentages = {name: 100 * float(np.mean(values[name])) for name in _PERCENT_METRICS}
    return percentages | {name: int(values[name]) for name in _COUNT_METRICS}


def _to_trackeval_data(truth: Truth, tracks: Trajectories) -> dict[str, Any]:
    """Build the input of `eval_sequence`. Steps without boxes do not affect the metrics and are omitted."""
    if truth.distractors is not None:
        tracks = drop_distractor_matches(tracks, truth.distractors)
    steps = np.union1d(truth.trajectories.steps, tracks.steps)
    (true_ids, true_boxes), (ids, boxes) = _split_by_step(truth.trajectories, steps), _split_by_step(tracks, steps)
    compute_ious = MotChallenge2DBox._calculate_box_ious
    return {
        "num_timesteps": len(steps),
        "num_gt_ids": truth.trajectories.identity_count,
        "num_gt_dets": len(truth.trajectories),
        "gt_ids": true_ids,
        "num_tracker_ids": tracks.identity_count,
        "num_tracker_dets": len(tracks),
        "tracker_ids": ids,
        "similarity_scores": [compute_ious(*pair, "x0y0x1y1") for pair in zip(true_boxes, boxes, strict=True)],
    }


def _split_by_step(boxes: Trajectories, steps: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    starts = np.searchsorted(boxes.steps, steps[1:])
    return np.split(boxes.identities, starts), np.split(boxes.boxes, starts)
