"""The result of a search, and its output directory with the stored scores from which it resumes."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import yaml

from fishray.results.store import Results, read_parquet, write_parquet
from fishray.settings import Settings
from fishray.settings.tune import Metrics, Search
from fishray.storage.files import compute_digest
from fishray.storage.location import Location
from fishray.tracking.settings import TrackerSettings
from fishray.tuning.gain import FitnessGain
from fishray.tuning.trial_history import TrackerMetrics, TrialHistory

_KEY_COLUMN = "tracker"


@dataclass(frozen=True)
class SplitComparison:
    """The metrics of the defaults, the best candidate and the directory's tracker on one split, with `fitness`."""

    sequences: list[str]
    defaults: Metrics
    tuned: Metrics
    trackeval: Metrics | None  # the best candidate, scored by TrackEval; None above MAX_IDENTITIES or without labels
    current: Metrics

    @property
    def has_labels(self) -> bool:
        """False if the metrics come from observers' group counts."""
        return "HOTA" in self.defaults

    @property
    def gain(self) -> float:
        return self.tuned["fitness"] - self.defaults["fitness"]


@dataclass(frozen=True)
class SettingChange:
    setting: str
    default: Any
    tuned: Any


@dataclass(frozen=True)
class TuningResult:
    folder: str
    preset: str  # the preset nearest to the defaults
    search: Search
    seed: int
    objective: dict[str, float]
    proposed: int  # candidates, repeats included
    scored: int  # candidates that had no stored score
    changes: list[SettingChange]  # one per searched setting
    tuning: SplitComparison
    held_out: SplitComparison
    improved: bool  # whether best.yaml contains the best candidate instead of the defaults
    verdict: str
    warnings: list[str]
    current_preset: str  # the preset nearest to the tracker that the results directory uses
    gain_over_current: FitnessGain  # on the held-out split
    is_recommended: bool  # `improved`, and the whole interval of `gain_over_current` is above 0
    command: str | None  # applies the winner; None unless it beats both the defaults and the current tracker


def check_improvement(tuning: SplitComparison, held_out: SplitComparison) -> tuple[bool, str]:
    """Return whether the best candidate beats the defaults on both splits, and a sentence that reports it."""
    comparison = f"fitness {held_out.tuned['fitness']:.2f} against {held_out.defaults['fitness']:.2f}"
    if held_out.gain <= 0:
        return False, f"The winner does not beat the defaults on the held-out part ({comparison}), so they are kept."
    if tuning.gain <= 0:
        return False, "No candidate beats the defaults on the tuning part, so they are kept."
    return True, f"The winner beats the defaults on the held-out part: {comparison}."


class TuningDirectory(Results):
    def get_scores_directory(self, fingerprint: str) -> Location:
        return self.work_directory / "scores" / fingerprint

    def read_scores(self, fingerprint: str) -> TrackerMetrics:
        children = self.get_scores_directory(fingerprint).iter_children()
        files = (file for file, _ in children if file.name.endswith(".parquet"))
        return {row.pop(_KEY_COLUMN): row for file in files for row in read_parquet(file).to_pylist()}

    def add_scores(self, fingerprint: str, scores: TrackerMetrics) -> None:
        """Write one file per batch, so that a crash loses only the batches in progress."""
        self.confirm_lease()
        table = pa.Table.from_pylist([{_KEY_COLUMN: key, **metrics} for key, metrics in scores.items()])
        write_parquet(self.get_scores_directory(fingerprint) / f"{compute_digest(*scores)}.parquet", table, {})

    def write_trials(self, history: TrialHistory, settings: Settings) -> None:
        first_indices = {entry.candidate: index for index, entry in reversed(list(enumerate(history.trials)))}
        rows = [
            {"trial": index, "generation": entry.generation, "repeat": first_indices[entry.candidate] != index}
            | dict(zip(history.space.names, entry.candidate, strict=True))
            | {"fitness": entry.fitness, **entry.metrics}
            for index, entry in enumerate(history.trials)
        ]
        metadata = settings.model_dump(mode="json", include={"tracker", "tune"})
        write_parquet(self.root / "trials.parquet", pa.Table.from_pylist(rows), metadata)

    def write_report(self, html: str) -> None:
        (self.root / "report.html").write(html.encode())

    def write_best(self, tracker: TrackerSettings, tuning: TuningResult) -> None:
        """Write every setting explicitly, so that a later change to the preset does not affect the file."""
        header = f"# From `fishray tune`: {tuning.preset}, search {tuning.search}, seed {tuning.seed}.\n"
        body = yaml.safe_dump(tracker.model_dump(), sort_keys=False)
        (self.root / "best.yaml").write(f"{header}# {tuning.verdict}\n{body}".encode())
