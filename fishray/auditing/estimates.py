"""Turns a sample and its answers into estimates by class, for any set of videos."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fishray.auditing.estimator import AnsweredDraws, estimate_mean
from fishray.auditing.population import ClassValues
from fishray.auditing.sample import AuditSample, Batch, FrameKey, SampledFrame, VideoTotals
from fishray.schemas import ALL_ANIMALS

MIN_ANSWERED_FRAMES = 20  # of an unfinished audit

type NameResolver = Callable[[str | None], str | None]


@dataclass(frozen=True)
class AbundanceEstimate:
    """Mean animals per frame, weighted by time, with 95% limits. The limits are None with too few frames."""

    class_name: str | None
    mean_count: float | None  # None if no answered frame is in the group
    mean_count_low: float | None
    mean_count_high: float | None
    frame_count: int  # the sampled frames that it rests on
    model_mean_count: float | None  # without corrections; None if it is not comparable with `mean_count`
    bias: float | None  # `model_mean_count - mean_count`
    bias_low: float | None
    bias_high: float | None
    is_lower_bound: bool  # some sampled animals have no species, and may be of this one
    group: str | None = None  # the value of the sheet column; None for the campaign, or for an empty cell


class AuditEstimator:
    """`answers` may hold any frames. Only the answered prefix of `sample` is used.

    Frames that were labelled for another reason, such as a peak, would bias the estimate if they could enter it ahead
    of their turn. Frames of videos outside `current_totals`, and `skipped` ones, do not end the prefix.
    """

    def __init__(
        self,
        sample: AuditSample,
        answers: Mapping[FrameKey, ClassValues],
        skipped: Collection[FrameKey],
        current_totals: Mapping[str, VideoTotals],
        detector_classes: list[str | None],
        resolve_name: NameResolver = lambda name: name,
    ) -> None:
        self._sample, self._current_totals, self._resolve_name = sample, current_totals, resolve_name
        self._detector_classes = detector_classes
        self._prefixes: list[list[SampledFrame]] = []
        self.is_complete = True
        for batch in sample.batches:
            frames = [frame for frame in batch.frames if frame.key in answers or frame.key not in skipped]
            prefix = list(
                itertools.takewhile(lambda frame: frame.key in answers or frame.video_key not in current_totals, frames)
            )
            self._prefixes.append(prefix if self.is_complete else [])
            self.is_complete &= len(prefix) == len(frames)
        keys = (frame.key for prefix in self._prefixes for frame in prefix if frame.video_key in current_totals)
        self.answers = {key: self._merge_classes(answers[key].items()) for key in keys}
        self.sampled_totals = self._merge_classes(pair for counts in self.answers.values() for pair in counts.items())
        self._model_classes = self._merge_classes(
            pair for totals in current_totals.values() for pair in totals.model_animal_s
        )

    @property
    def unnamed_count(self) -> int:
        """The sampled animals that have only the class of a single-class detector, where others have a species."""
        has_species = len({*self._detector_classes, *self.sampled_totals, *self._model_classes}) > 1
        is_generic = len(self._detector_classes) == 1 and has_species
        return int(self.sampled_totals.get(self._detector_classes[0], 0)) if is_generic else 0

    def estimate_classes(self, video_keys: Collection[str], group: str | None = None) -> list[AbundanceEstimate]:
        """Estimate over the videos of `video_keys`. The total comes first if there are several classes."""
        if not self.answers or (not self.is_complete and len(self.answers) < MIN_ANSWERED_FRAMES):
            return []
        video_keys = {key for key in video_keys if key in self._current_totals}
        names = list({**self.sampled_totals, **self._model_classes, **dict.fromkeys(self._detector_classes)})
        if len(names) == 1:
            return self._estimate(names, video_keys, group)
        if len(self._detector_classes) == 1:
            names.remove(self._detector_classes[0])  # the unnamed animals, which are not a class
        if self.unnamed_count:  # Nothing is known of a species that no reviewer named.
            names = [name for name in names if name in self.sampled_totals]
        names.sort(key=lambda name: (-self.sampled_totals.get(name, 0), name or ""))
        return self._estimate([ALL_ANIMALS, *names], video_keys, group)

    def _estimate(self, names: list[str | None], video_keys: set[str], group: str | None) -> list[AbundanceEstimate]:
        batches = [pair for pair in zip(self._sample.batches, self._prefixes, strict=True) if pair[1]]
        draws = [self._build_draws(batch, prefix, names, video_keys) for batch, prefix in batches]
        frame_count = sum(video_key in video_keys for video_key, _ in self.answers)
        model_means, estimates = self._average_totals(self._current_totals, video_keys), []
        for index, name in enumerate(names):
            mean, low, high = estimate_mean([by_class[index] for by_class in draws]) or (None, None, None)
            is_total = name == ALL_ANIMALS or len(names) == 1
            is_lower_bound = not is_total and self.unnamed_count > 0
            is_modelled = is_total or name in self._model_classes or name in self._detector_classes
            model_mean = _get_value(model_means, name) if is_modelled and not is_lower_bound else None
            bias, bias_low, bias_high = (_subtract(model_mean, value) for value in (mean, high, low))
            estimates.append(
                AbundanceEstimate(
                    name, mean, low, high, frame_count, model_mean, bias, bias_low, bias_high, is_lower_bound, group
                )
            )
        return estimates

    def _build_draws(
        self, batch: Batch, frames: list[SampledFrame], names: list[str | None], video_keys: set[str]
    ) -> list[AnsweredDraws]:
        """Return one entry for each of `names`."""
        columns = zip(*((frame.stratum, frame.probability, frame.weight_s) for frame in frames), strict=True)
        strata, probabilities, weights_s = map(np.array, columns)
        is_in_domain = np.array([frame.video_key in video_keys for frame in frames])
        errors = np.zeros((len(names), len(frames)))
        for index in np.flatnonzero(is_in_domain):
            truth, predicted = self.answers[frames[index].key], self._merge_classes(frames[index].model_counts)
            errors[:, index] = [_get_value(truth, name) - _get_value(predicted, name) for name in names]
        means, size = self._average_totals(batch.totals, video_keys), len(batch.frames)
        return [
            AnsweredDraws(strata, probabilities, weights_s, class_errors, is_in_domain, size, _get_value(means, name))
            for name, class_errors in zip(names, errors, strict=True)
        ]

    def _average_totals(self, totals: Mapping[str, VideoTotals], video_keys: set[str]) -> ClassValues:
        selected = [totals[key] for key in sorted(video_keys) if key in totals]
        effort_s = sum(item.effort_s for item in selected)
        return self._merge_classes((name, value / effort_s) for item in selected for name, value in item.model_animal_s)

    def _merge_classes(self, pairs: Iterable[tuple[str | None, float]]) -> ClassValues:
        merged: ClassValues = {}
        for name, value in pairs:
            resolved = self._resolve_name(name)
            merged[resolved] = merged.get(resolved, 0) + value
        return merged


def _subtract(left: float | None, right: float | None) -> float | None:
    return None if left is None or right is None else left - right


def _get_value(values: ClassValues, name: str | None) -> float:
    return sum(values.values()) if name == ALL_ANIMALS else values.get(name, 0)
