"""`fishray audit`: draw a sample of frames for review, and estimate abundance from those that are answered."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from fishray.auditing.estimates import MIN_ANSWERED_FRAMES, AbundanceEstimate, AuditEstimator, NameResolver
from fishray.auditing.estimator import MIN_INTERVAL_FRAMES
from fishray.auditing.population import Population
from fishray.auditing.sample import AuditSample, VideoTotals, read_answers, read_skipped_frames, update_sample
from fishray.classification.class_list import ClassList
from fishray.errors import UsageError, format_name_list
from fishray.formats.tabular.cells import match_class_name
from fishray.pipeline.open_results import open_results
from fishray.results.columns import collect_class_names
from fishray.results.store import Results
from fishray.storage.files import natural_sort_key
from fishray.storage.location import PathLike

DEFAULT_SAMPLE_SIZE = 150


@dataclass(frozen=True)
class Audit:
    seed: int
    sampled_frame_count: int  # distinct frames in videos that are still counted
    answered_frame_count: int
    skipped_frame_count: int
    estimates: list[AbundanceEstimate]  # for the campaign; empty until enough frames are answered
    by: str | None
    group_estimates: list[AbundanceEstimate]  # for each value of the column `by`
    warnings: list[str]

    @property
    def remaining_frame_count(self) -> int:
        return self.sampled_frame_count - self.answered_frame_count - self.skipped_frame_count


def audit_counts(
    results: PathLike, sample: int | None = None, *, seed: int | None = None, by: str | None = None
) -> Audit:
    """Estimate the mean number of animals per frame, and the model's bias, from a probability sample of frames.

    The first call draws and stores the sample, and `fishray review` presents it. Labelled frames need no answer.

    Args:
        results: Results directory.
        sample: Number of frames; by default that of the stored sample, or 150. A larger number adds frames to it.
        seed: By default that of the stored sample, or 0. Another seed replaces the sample, as does a smaller `sample`.
        by: A column of `deployments`, such as "site", for whose values to estimate too.

    Returns:
        The progress of the audit, and estimates by class with 95% confidence intervals.

    Raises:
        UsageError: `sample` is below 10, `seed` is negative, or `by` is not a column.
        FishrayError: No video has tracks.
    """
    if sample is not None and sample < MIN_INTERVAL_FRAMES:
        raise UsageError(f"--sample must be at least {MIN_INTERVAL_FRAMES}, not {sample}")
    if seed is not None and seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {seed}")
    store = open_results(results)
    column = _find_column(store, by) if by else None
    population, stored = Population.from_results(store), AuditSample.from_results(store)
    current, warnings = stored, []
    if current is None or sample is not None or seed not in (None, current.seed):
        size = sample or (len(stored.frames) if stored else DEFAULT_SAMPLE_SIZE)
        current = update_sample(population, stored, size, seed if seed is not None else stored.seed if stored else 0)
        if current != stored:
            current.write(store)
        if stored and current.batches[0] != stored.batches[0]:
            warnings.append("a new sample replaced the stored one, whose answers remain as labels")
    return _summarize_audit(population, current, column, (), warnings)


def read_audit(results: Results, by: str | None = None, deployments: Collection[str] = ()) -> Audit | None:
    """Return the stored audit, or None. If `deployments` is not empty, the estimates cover only those."""
    sample = AuditSample.from_results(results)
    return _summarize_audit(Population.from_results(results), sample, by, deployments, []) if sample else None


def create_name_resolver(results: Results, detector_classes: list[str | None]) -> NameResolver:
    """Map spellings and former names to present classes. A label without a class is of a detector's only class."""
    class_list = ClassList.from_results(results)

    @functools.cache
    def resolve_name(name: str | None) -> str | None:
        if name is None:
            return detector_classes[0] if len(detector_classes) == 1 else None
        return class_list.find_name(name) or match_class_name(detector_classes, name)

    return resolve_name


def _summarize_audit(
    population: Population, sample: AuditSample, by: str | None, deployments: Collection[str], warnings: list[str]
) -> Audit:
    results, audited_keys = population.plan.results, set(sample.video_keys)
    audited = Population(population.plan, {k: v for k, v in population.videos.items() if k in audited_keys})
    counts = audited.read_model_counts(include_interpolated=False)
    totals = {item.source.key: VideoTotals.from_counts(item) for item in counts}
    keys = [key for key in dict.fromkeys(frame.key for frame in sample.frames) if key[0] in totals]
    answers = read_answers(audited, keys)
    skipped = read_skipped_frames(results).intersection(keys) - answers.keys()
    classes = collect_class_names(item.video for item in audited.videos.values())
    estimator = AuditEstimator(sample, answers, skipped, totals, classes, create_name_resolver(results, classes))
    names = {key: item.deployment.name for key, item in audited.videos.items()}
    names = {key: name for key, name in names.items() if not deployments or name in deployments}
    groups = _group_videos(results, names, by) if by else {}
    group_estimates = [item for group, members in groups.items() for item in estimator.estimate_classes(members, group)]
    if unaudited := list(
        dict.fromkeys(v.deployment.name for k, v in population.videos.items() if k not in audited_keys)
    ):
        warnings.append(
            f"{len(unaudited):,} deployment(s) were added or changed after the sample was drawn, and the estimates "
            f"leave that video out: {format_name_list(unaudited)}. `fishray audit --sample N` draws a new sample"
        )
    warnings += _list_answer_warnings(estimator, len(answers), len(skipped))
    estimates = estimator.estimate_classes(names)
    return Audit(sample.seed, len(keys), len(answers), len(skipped), estimates, by, group_estimates, warnings)


def _list_answer_warnings(estimator: AuditEstimator, answered_count: int, skipped_count: int) -> list[str]:
    warnings = []
    if answered_count >= MIN_ANSWERED_FRAMES and (early_count := answered_count - len(estimator.answers)):
        warnings.append(
            f"{early_count:,} labelled frame(s) of the sample are not used until the frames before them are answered"
        )
    if skipped_count:
        warnings.append(
            f"{skipped_count:,} frame(s) were skipped; the estimates are biased if those differ from the others"
        )
    if estimator.unnamed_count:
        warnings.append(
            f"{estimator.unnamed_count:,} animal(s) in the sampled frames have no species from a reviewer, so each "
            "species' estimate is a lower bound, and a species that was never named has none"
        )
    return warnings


def _find_column(results: Results, name: str) -> str:
    rows = results.read_rows("deployments")
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] is not None for row in rows)]
    if (column := match_class_name(columns, name)) not in columns:
        raise UsageError(f"--by: the deployments of {results.root} have no '{name}'; they have {', '.join(columns)}")
    return column


def _group_videos(results: Results, deployment_names: dict[str, str], column: str) -> dict[str | None, list[str]]:
    """Group the keys of `deployment_names` by their deployment's value of `column`. Empty cells come last."""
    rows = (row for row in results.read_rows("deployments") if row["counted"] and row[column] is not None)
    values = {row["deployment"]: str(row[column]) for row in rows}
    groups: dict[str | None, list[str]] = {}
    for key, name in deployment_names.items():
        groups.setdefault(values.get(name), []).append(key)
    return dict(sorted(groups.items(), key=lambda item: (item[0] is None, natural_sort_key(item[0] or ""))))
