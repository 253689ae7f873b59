"""Score tracks against ground truth, pool the scores of sequences, and detect misaligned inputs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.metrics import mot
from fishray.metrics.trajectories import (
    BoxPairs,
    Distractors,
    Trajectories,
    drop_distractor_matches,
    find_overlapping_boxes,
)
from fishray.tracking.columns import Tracks

MIN_BOX_COUNT = 20  # with fewer boxes, misalignment is not checked
SHIFTS = (-1, 1, -2, 2, -3, 3, -4, 4, -5, 5)
# A shift is reported if it removes this fraction of (1 − mean IoU); a Kalman filter's lag rarely does.
MIN_SHIFT_GAIN = 0.1
GOOD_MEAN_IOU = 0.3
POOR_MEAN_IOU = 0.1
MAX_SCALE_RATIO = 1.15

MOT17_PEDESTRIAN = 1
MOT17_DISTRACTORS = (2, 7, 8, 12)  # person on a vehicle, static person, distractor, reflection


class Truth(NamedTuple):
    trajectories: Trajectories
    distractors: Distractors | None = None


class TrackingTotals(NamedTuple):
    """The sums from which the metrics are computed. Unlike the metrics, they are additive over sequences."""

    hota: mot.HotaTotals
    clear: mot.ClearTotals
    identity: mot.IdentityTotals
    counts: mot.CountTotals

    def metrics(self) -> dict[str, float]:
        """Return every metric by name. HOTA, DetA, AssA, LocA, MOTA and IDF1 are percentages."""
        return {name: value for part in self for name, value in part.compute_metrics().items()}


def build_mot17_truth(labels: Trajectories, ignored: NDArray[np.bool_], classes: NDArray[np.int64]) -> Truth:
    """Score only pedestrians, and ignore tracked boxes that match a distractor class."""
    scored = labels.select_rows(~ignored & (classes == MOT17_PEDESTRIAN))
    return Truth(scored, Distractors(labels, np.isin(classes, MOT17_DISTRACTORS)))


def score_sequence(truth: Truth, tracks: Tracks | Trajectories) -> TrackingTotals:
    """Score one sequence. Reuse `truth` across trackers: it caches derived arrays."""
    if isinstance(tracks, Tracks):
        tracks = Trajectories(tracks.steps, tracks.track_ids, tracks.boxes)
    if truth.distractors is not None:
        tracks = drop_distractor_matches(tracks, truth.distractors)
    pairs = BoxPairs.from_trajectories(tracks, truth.trajectories)
    return TrackingTotals(
        mot.accumulate_hota(tracks, truth.trajectories, pairs),
        mot.accumulate_clear(tracks, truth.trajectories, pairs),
        mot.accumulate_identity(tracks, truth.trajectories, pairs),
        mot.accumulate_counts(tracks, truth.trajectories),
    )


def pool(totals: Iterable[TrackingTotals]) -> TrackingTotals:
    """Combine sequences as TrackEval does, with equal weight per box. Raise ValueError if `totals` is empty."""
    by_metric = list(zip(*totals, strict=True))
    if not by_metric:
        raise ValueError("`totals` is empty: at least one sequence is required")
    return TrackingTotals(*(type(parts[0])(*map(sum, zip(*parts, strict=True))) for parts in by_metric))


def describe_misalignment(truth: Trajectories, tracks: Trajectories) -> str | None:
    """Return a warning if `tracks` appear shifted in time or scaled relative to `truth`."""
    if min(len(truth), len(tracks)) < MIN_BOX_COUNT:
        return None
    mean_iou = _compute_mean_iou(truth, tracks, 0)
    shifted_iou, shift = max((_compute_mean_iou(truth, tracks, shift), shift) for shift in SHIFTS)
    if shifted_iou > GOOD_MEAN_IOU and shifted_iou - mean_iou > MIN_SHIFT_GAIN * (1 - mean_iou):
        return (
            f"the tracks fit the labels better {abs(shift)} frame(s) {'later' if shift > 0 else 'earlier'} "
            f"(mean IoU {shifted_iou:.2f} against {mean_iou:.2f}); either the two number their frames "
            "differently, or the tracker's boxes lag behind the animals"
        )
    return _describe_scale(truth, tracks, mean_iou) if mean_iou < GOOD_MEAN_IOU else None


def _describe_scale(truth: Trajectories, tracks: Trajectories, mean_iou: float) -> str | None:
    """Detect a different frame size, which scales box sizes and positions by the same factor."""
    with np.errstate(divide="ignore", invalid="ignore"):
        size, position = _compute_median_geometry(tracks) / _compute_median_geometry(truth)
    if np.any((np.minimum(size, position) > MAX_SCALE_RATIO) | (np.maximum(size, position) < 1 / MAX_SCALE_RATIO)):
        return (
            f"the tracks appear to have a different scale from the labels ({size[0]:.2g} times as wide and "
            f"{size[1]:.2g} times as high); check that both are in pixels of the same frame size"
        )
    if mean_iou < POOR_MEAN_IOU:
        return "the tracks barely overlap the labels; check that both are for the same video, frames and pixels"
    return None


def _compute_median_geometry(trajectories: Trajectories) -> np.ndarray:
    top_left, bottom_right = trajectories.boxes[:, :2], trajectories.boxes[:, 2:]
    return np.median([bottom_right - top_left, bottom_right], axis=1)


def _compute_mean_iou(truth: Trajectories, tracks: Trajectories, shift: int) -> float:
    """Return the mean best IoU of the side with fewer boxes, with `tracks` delayed by `shift` steps."""
    edges = find_overlapping_boxes(_shift_steps(tracks, max(shift, 0)), _shift_steps(truth, max(-shift, 0)))
    side = "row" if len(tracks) < len(truth) else "column"
    best = np.zeros(min(len(tracks), len(truth)))
    np.maximum.at(best, edges[side], edges["weight"])
    return float(best.mean())


def _shift_steps(trajectories: Trajectories, steps: int) -> Trajectories:
    return replace(trajectories, steps=trajectories.steps + steps) if steps else trajectories
