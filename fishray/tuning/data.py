"""The labelled sequences of a search, divided into a tuning split and a held-out split."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fishray.errors import FishrayError, UsageError
from fishray.evaluation.ground_truth import LabelledSequence
from fishray.metrics.scoring import TrackingTotals, Truth, pool, score_sequence
from fishray.metrics.trajectories import Trajectories
from fishray.results.labels import is_labelled
from fishray.settings.tune import Metrics, TuneSettings
from fishray.storage.files import compute_digest, match_name
from fishray.tracking.settings import TrackerSettings
from fishray.tuning.space import SearchSpace
from fishray.tuning.trial_history import TrackerKey, TrackerMetrics

_SCORE_THRESHOLD_KEYS = ("high_score", "low_score", "new_track_score", "linker.min_box_score", "linker.min_track_score")


class SplitItem(Protocol):
    @property
    def name(self) -> str: ...

    def hash_content(self) -> str: ...


@dataclass(frozen=True)
class SequenceSlice:
    """The scored steps of a sequence. The tracker always runs on the full sequence, as in production."""

    sequence: LabelledSequence
    first_step: int = 0
    stop_step: int | None = None

    @property
    def name(self) -> str:
        if self.stop_step is not None:
            return f"{self.sequence.name} before {self._get_time_s(self.stop_step):,.1f} s"
        return self.sequence.name + (f" from {self._get_time_s(self.first_step):,.1f} s" if self.first_step else "")

    @cached_property
    def truth(self) -> Truth:
        return self.sequence.truth._replace(trajectories=self._select_steps(self.sequence.truth.trajectories))

    def run_tracker(self, tracker: TrackerSettings) -> Trajectories:
        return self._select_steps(self.sequence.track(tracker))

    def hash_content(self) -> str:
        """Hash the labels and detections themselves: the `videos` table does not record label changes."""
        results, (animals, distractors) = self.sequence.results, self.truth
        arrays: list[np.ndarray] = [animals.steps, animals.track_ids, animals.boxes]
        arrays += [distractors.labels.steps, distractors.labels.boxes, distractors.is_distractor] if distractors else []
        arrays += [column for item in self.sequence.detections for column in vars(item).values()]
        labelled = (video.video_id for video in self.sequence.chapters if is_labelled(results, video))
        ranges = [results.read_table("label_ranges", video_id).to_pylist() for video_id in labelled]
        return compute_digest(hash_arrays(arrays), ranges, self.sequence.class_name, self.first_step, self.stop_step)

    def _select_steps(self, boxes: Trajectories) -> Trajectories:
        if self.stop_step is not None:
            return boxes.select_rows(boxes.steps < self.stop_step)
        return boxes.select_rows(boxes.steps >= self.first_step) if self.first_step else boxes

    def _get_time_s(self, step: int) -> float:
        return float(np.concatenate([item.times_s for item in self.sequence.detections])[step])


@dataclass(frozen=True)
class DataSplit[Item: SplitItem, Score](ABC):
    """Data that are scored together. They are cached on first use, so actors need not read them."""

    slices: list[Item]

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.slices]

    @abstractmethod
    def score_slices(self, tracker: TrackerSettings) -> list[Score]: ...

    @abstractmethod
    def pool_scores(self, scores: list[Score]) -> Metrics: ...

    def score_tracker(self, tracker: TrackerSettings) -> Metrics:
        return self.pool_scores(self.score_slices(tracker))

    def score_trackers(self, keys: list[TrackerKey]) -> TrackerMetrics:
        return {key: self.score_tracker(TrackerSettings.model_validate_json(key)) for key in keys}

    def compute_fingerprint(self, algorithm_version: str) -> str:
        """Return the cache key of the scores: a hash of the tracker's `algorithm_version` and all input data."""
        return compute_digest(algorithm_version, [item.hash_content() for item in self.slices])


class LabelledSplit(DataSplit[SequenceSlice, TrackingTotals]):
    def score_slices(self, tracker: TrackerSettings) -> list[TrackingTotals]:
        return [score_sequence(item.truth, item.run_tracker(tracker)) for item in self.slices]

    def pool_scores(self, scores: list[TrackingTotals]) -> Metrics:
        return pool(scores).metrics()


def hash_arrays(arrays: Iterable[ArrayLike]) -> list[str]:
    return [hashlib.sha256(np.asarray(array, np.float64).tobytes()).hexdigest() for array in arrays]


def split_sequences(sequences: list[LabelledSequence], tune: TuneSettings) -> tuple[LabelledSplit, LabelledSplit]:
    """Return the tuning split and the held-out split."""
    with_animals = {sequence.name for sequence in sequences if len(sequence.truth.trajectories)}
    if not with_animals:
        of_class = f" of class '{tune.class_name}'" if tune.class_name else ""
        raise FishrayError(f"{sequences[0].results.root}: no animal{of_class} is labelled in an analysed frame")
    held_out = choose_held_out([sequence.name for sequence in sequences], with_animals, tune)
    if not held_out:
        return _split_by_time(sequences, tune.holdout_share)
    return (
        LabelledSplit([SequenceSlice(sequence) for sequence in sequences if sequence.name not in held_out]),
        LabelledSplit([SequenceSlice(sequence) for sequence in sequences if sequence.name in held_out]),
    )


def choose_held_out(names: Sequence[str], with_animals: Collection[str], tune: TuneSettings) -> set[str]:
    """Select whole groups so that both splits contain animals. The set is empty if only one group contains any."""
    groups = _build_groups(names, tune.groups)
    if tune.holdout:
        return _select_named_groups(groups, with_animals, tune.holdout)
    positive = [group for group in groups if not group.isdisjoint(with_animals)]
    if len(positive) < 2:
        return set()
    empty = [group for group in groups if group.isdisjoint(with_animals)]
    rng = np.random.default_rng(tune.seed)
    count = min(max(round(tune.holdout_share * len(positive)), 1), len(positive) - 1)
    empty_count = round(tune.holdout_share * len(empty))
    return _sample_groups(positive, count, rng) | _sample_groups(empty, empty_count, rng)


def find_first_held_out_step(label_steps: NDArray[np.int64], fraction: float) -> int | None:
    """Return the step that leaves about `fraction` of the labels at or after it; None if all are in one step."""
    steps, first_indices = np.unique(label_steps, return_index=True)
    if len(steps) < 2:
        return None
    return int(steps[1:][np.abs(first_indices[1:] - (1 - fraction) * len(label_steps)).argmin()])


def check_score_floor(space: SearchSpace, tune: TuneSettings, sequences: list[LabelledSequence]) -> list[str]:
    """Raise `UsageError` if `space` includes thresholds below the stored detections' `min_score`; return warnings.

    Imported detections record no `min_score`, so it is estimated from their scores. In that case a preset's default
    range produces only a warning.
    """
    recorded = _read_recorded_floor(sequences)
    floor = _find_min_score(sequences) if recorded is None else recorded
    minimums = {item.name: item.min_value for item in space.dimensions if item.name in _SCORE_THRESHOLD_KEYS}
    below = {name: minimum for name, minimum in minimums.items() if minimum < floor}
    if not below:
        return []
    starts = ", ".join(f"{name} starts at {minimum:g}" for name, minimum in below.items())
    message = f"{sequences[0].results.root} holds boxes only down to a score of {floor:g}, but {starts}"
    if recorded is None and below.keys().isdisjoint(tune.space or ()):
        return [message]
    remedy = "import boxes with lower scores" if recorded is None else "detect again with a lower detect.min_score"
    raise UsageError(f"tune.space: {message}; raise the range, or {remedy}")


def _match_names(names: Sequence[str], pattern: str, setting: str) -> set[str]:
    if matches := {name for name in names if match_name(name, pattern)}:
        return matches
    listed = ", ".join(sorted(names)[:5]) + (", …" if names[5:] else "")
    raise UsageError(f"{setting}: '{pattern}' matches none of the labelled sequences ({listed})")


def _build_groups(names: Sequence[str], patterns: Sequence[str]) -> list[set[str]]:
    """Group `names` by `patterns`, merging groups that overlap."""
    groups = [{name} for name in names]
    for pattern in patterns:
        members = _match_names(names, pattern, "tune.groups")
        joined = set().union(*(group for group in groups if group & members))
        groups = [joined, *(group for group in groups if not group & members)]
    return sorted(groups, key=min)


def _select_named_groups(groups: list[set[str]], with_animals: Collection[str], patterns: Sequence[str]) -> set[str]:
    names = [name for group in groups for name in group]
    named = set().union(*(_match_names(names, pattern, "tune.holdout") for pattern in patterns))
    held_out = set().union(*(group for group in groups if group & named))
    if held_out.isdisjoint(with_animals):
        raise UsageError("tune.holdout: these sequences have no labelled animal, so they cannot evaluate a tracker")
    if held_out.issuperset(with_animals):
        raise UsageError("tune.holdout: this leaves no labelled animal to tune on")
    return held_out


def _sample_groups(groups: list[set[str]], count: int, rng: np.random.Generator) -> set[str]:
    return set().union(*(groups[index] for index in rng.permutation(len(groups))[:count]))


def _read_recorded_floor(sequences: list[LabelledSequence]) -> float | None:
    """Read `min_score` from one video: all detections in a results directory have the same settings."""
    video = next(video for video in sequences[0].chapters if video.has_detections)
    return sequences[0].results.read_settings("detections", video.video_id).get("min_score")


def _find_min_score(sequences: list[LabelledSequence]) -> float:
    """Return the lowest score rounded down to 0.01, because it lies slightly above the threshold that was applied."""
    scores = [item.scores.min() for sequence in sequences for item in sequence.detections if len(item.scores)]
    return math.floor(round(100 * float(min(scores, default=0)), 4)) / 100


def _split_by_time(sequences: list[LabelledSequence], fraction: float) -> tuple[LabelledSplit, LabelledSplit]:
    """Hold out the end of each sequence. One with labels in fewer than two steps is used only for tuning."""
    cuts = [(sequence, find_first_held_out_step(sequence.truth.trajectories.steps, fraction)) for sequence in sequences]
    held_out = [SequenceSlice(sequence, first_step=cut) for sequence, cut in cuts if cut is not None]
    if not held_out:
        raise FishrayError(f"{sequences[0].results.root}: animals are labelled in one frame, so none can be held out")
    return LabelledSplit([SequenceSlice(sequence, stop_step=cut) for sequence, cut in cuts]), LabelledSplit(held_out)
