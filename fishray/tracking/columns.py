"""A tracker's input and output: one sequence, as validated columns."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

_EMPTY: NDArray[Any] = np.empty(0)


@dataclass(frozen=True)
class SequenceDetections:
    """Every analysed frame of a sequence, including empty ones, and the boxes detected in them.

    Box rows are sorted by frame. A "step" is the index of an analysed frame in `times_s`.
    """

    times_s: NDArray[np.float64]  # (steps,) increasing, not always evenly
    camera_motion: NDArray[np.float32]  # (steps, 2, 3) affine map from the previous step's pixels; NaN if unknown
    steps: NDArray[np.int64]  # (rows,)
    boxes: NDArray[np.float32]  # (rows, 4) x1, y1, x2, y2
    scores: NDArray[np.float32]  # (rows,)
    class_ids: NDArray[np.int64]  # (rows,) from 0
    frame_size: tuple[int, int] | None = None  # width, height
    embeddings: NDArray[np.float32] | None = None  # (rows, dimensions) unit vectors; zeros if missing
    step_s: float | None = None  # the nominal time between frames, if adaptive sampling skipped intervals

    def __post_init__(self) -> None:
        step_count, row_count = len(self.times_s), len(self.steps)
        coerce_column(self, "times_s", np.float64, (step_count,))
        coerce_column(self, "camera_motion", np.float32, (step_count, 2, 3))
        coerce_column(self, "steps", np.int64, (row_count,))
        coerce_column(self, "boxes", np.float32, (row_count, 4))
        coerce_column(self, "scores", np.float32, (row_count,))
        coerce_column(self, "class_ids", np.int64, (row_count,))
        self._check_values()
        if self.embeddings is not None:
            coerce_column(self, "embeddings", np.float32, (row_count, np.shape(self.embeddings)[-1]))
            squared_lengths = np.einsum("ij,ij->i", self.embeddings, self.embeddings)
            is_normalized = abs(squared_lengths - 1) < 0.01
            validate_rows(is_normalized | (squared_lengths == 0), "embeddings must have length 1 or 0")

    def _check_values(self) -> None:
        validate_rows(np.isfinite(self.times_s), "times_s must be finite")
        validate_rows(np.diff(self.times_s, prepend=-np.inf) > 0, "times_s must increase")
        validate_rows(~np.isinf(self.camera_motion), "camera_motion must be finite, or NaN if unknown")
        validate_step_order(self.steps)
        validate_rows(self.steps < len(self.times_s), "steps must be indices into times_s")
        validate_rows(np.isfinite(self.boxes), "boxes must be finite")
        validate_rows((self.scores >= 0) & (self.scores <= 1), "scores must be from 0 to 1")
        validate_rows(self.class_ids >= 0, "class_ids must not be negative")

    def require_embeddings(self) -> NDArray[np.float32]:
        if self.embeddings is None:
            raise ValueError("the tracker has with_reid set, but these detections have no embeddings")
        return self.embeddings

    @classmethod
    def make_empty(cls, times_s: ArrayLike = ()) -> Self:
        """Return a sequence that was analysed at `times_s` and has no detections."""
        times = np.asarray(times_s, np.float64)
        return cls(times, make_unknown_camera_motion(len(times)), _EMPTY, _EMPTY, _EMPTY, _EMPTY)


@dataclass(frozen=True)
class Tracks:
    """Boxes with identities, sorted by step. Ids are consecutive from 1, in order of appearance."""

    steps: NDArray[np.int64]
    track_ids: NDArray[np.int64]
    detection_rows: NDArray[np.int64]  # row in SequenceDetections; -1 for an interpolated box
    boxes: NDArray[np.float32]
    class_ids: NDArray[np.int64]

    def __post_init__(self) -> None:
        row_count = len(self.steps)
        for name in ("steps", "track_ids", "detection_rows", "class_ids"):
            coerce_column(self, name, np.int64, (row_count,))
        coerce_column(self, "boxes", np.float32, (row_count, 4))
        validate_step_order(self.steps)
        validate_rows(self.track_ids >= 1, "track_ids must count from 1")

    @classmethod
    def make_empty(cls) -> Self:
        return cls(_EMPTY, _EMPTY, _EMPTY, _EMPTY, _EMPTY)


def assign_track_classes(
    track_ids: NDArray[np.int64], class_ids: NDArray[np.int64], scores: NDArray[np.floating]
) -> NDArray[np.int64]:
    """Return, per row, the class with the highest total score in its track; the lower class id wins a tie."""
    if len(class_ids) == 0 or class_ids.min() == class_ids.max():
        return class_ids
    class_count = class_ids.max() + 1
    pair_keys, pair_indices = np.unique(track_ids * class_count + class_ids, return_inverse=True)
    tracks, classes = np.divmod(pair_keys, class_count)
    order = np.lexsort((-np.bincount(pair_indices, scores), tracks))
    return classes[order][np.searchsorted(tracks, track_ids)]


def make_unknown_camera_motion(step_count: int) -> NDArray[np.float32]:
    return np.full((step_count, 2, 3), np.nan, np.float32)


def coerce_column(columns: object, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    """Convert a frozen dataclass's field to the layout that compiled code, which checks no bounds, requires."""
    values = np.ascontiguousarray(getattr(columns, name), dtype)
    if values.size == 0 and shape[0] == 0:
        values = values.reshape(shape)
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has {values.shape}")
    object.__setattr__(columns, name, values)


def validate_rows(is_valid: NDArray[np.bool_], rule: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{rule}, but row {np.argwhere(~is_valid)[0, 0]} violates this")


def validate_step_order(steps: NDArray[np.int64]) -> None:
    validate_rows(np.diff(steps, prepend=0) >= 0, "steps must count from 0 and never decrease")
