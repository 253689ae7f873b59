"""The winner's gain in held-out fitness over the directory's current tracker, with its uncertainty."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fishray.settings.tune import TuneSettings, compute_fitness
from fishray.storage.files import match_name
from fishray.tracking.settings import TrackerSettings
from fishray.tuning.data import DataSplit

_MAX_JACKKNIFE_BLOCKS = 30


@dataclass(frozen=True)
class FitnessGain:
    value: float
    low: float | None  # the 95% confidence interval; None with only one unit
    high: float | None
    unit_count: int  # held-out sequences or deployments; those of one entry of `tune.groups` count once


def estimate_gain(
    split: DataSplit, winner: TrackerSettings, current: TrackerSettings, tune: TuneSettings
) -> FitnessGain:
    """Use a paired jackknife over units, because the pooled metrics are not means of the sequences' metrics."""
    units = [next((pattern for pattern in tune.groups if match_name(name, pattern)), name) for name in split.names]
    distinct, unit_indices = np.unique(units, return_inverse=True)
    blocks, block_count = unit_indices % _MAX_JACKKNIFE_BLOCKS, min(len(distinct), _MAX_JACKKNIFE_BLOCKS)
    scores = [split.score_slices(tracker) for tracker in (winner, current)]

    def compute_gain(omitted_block: int | None) -> float:
        kept = ([score for score, block in zip(each, blocks, strict=True) if block != omitted_block] for each in scores)
        winner_fitness, current_fitness = (compute_fitness(tune.objective, split.pool_scores(each)) for each in kept)
        return winner_fitness - current_fitness

    gain = compute_gain(None)
    if block_count < 2:
        return FitnessGain(gain, None, None, len(distinct))
    standard_error = np.sqrt((block_count - 1) * np.var([compute_gain(block) for block in range(block_count)]))
    half_width = float(stdtrit(block_count - 1, 0.975) * standard_error)
    return FitnessGain(gain, gain - half_width, gain + half_width, len(distinct))


def describe_gain(gain: FitnessGain, preset: str) -> str:
    tracker = f"the directory's current tracker ({preset})"
    if gain.low is None or gain.high is None:
        interval = "one held-out sequence or group gives no interval"
    else:
        interval = f"95% interval {gain.low:+.2f} to {gain.high:+.2f}, from {gain.unit_count} sequences or groups"
    if gain.value <= 0:
        return f"It does not beat {tracker}: its gain is {gain.value:+.2f} ({interval}). Keep the current tracker."
    conclusion = "" if (gain.low or 0) > 0 else " That may be chance: label more sequences before you rely on it."
    return f"Its gain over {tracker} is {gain.value:+.2f} ({interval}).{conclusion}"
