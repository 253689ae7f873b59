"""Estimated group sizes compared with observers' counts (dolphin paper, 3.4)."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fishray.counting.measures import measure_abundance
from fishray.counting.observations import ObservationArrays
from fishray.deployments.observations import ObservationReader
from fishray.deployments.resolve import Deployment, SurveySegment, resolve_segments
from fishray.errors import FishrayError, format_name_list
from fishray.formats.deployments import SegmentRow
from fishray.pipeline.count import CountPlan, find_class_id, select_group_observations
from fishray.results.manifest import Manifest
from fishray.results.store import Results

ESTIMATES = ("max_n", "track_count")
_MIN_ANALYSED_FRACTION = 0.9  # tolerates frame sampling and a rounded end time, but not a failed chapter


@dataclass(frozen=True)
class ComparedGroup:
    """The estimates are None if the segment was not analysed."""

    deployment: str
    group_id: str | None
    class_name: str | None  # None for all classes together
    start_s: float  # in window time
    end_s: float
    true_count: int
    max_n: int | None
    track_count: int | None


@dataclass(frozen=True)
class GroupScores:
    groups: list[ComparedGroup]
    errors: dict[str, dict[str, float]]  # for each estimate, over the groups that were analysed


@dataclass(frozen=True)
class ObservedDeployment:
    """A deployment, and the rows of the observers' sheet that lie in it."""

    plan: CountPlan
    deployment: Deployment
    rows: list[tuple[SegmentRow, SurveySegment]]

    def compare_groups(self, read: ObservationReader | None = None) -> list[ComparedGroup]:
        """Measure each row on the stored tracks, or on those that `read` supplies."""
        observation = self.plan.create_task(self.deployment).read_observations(self.plan.results, read)
        all_observations, groups = select_group_observations(observation, self.plan.settings), []
        for row, segment in self.rows:
            observations = all_observations.slice_interval(segment.start_s, segment.end_s)
            if row.class_name:
                class_id = find_class_id(row.class_name, observation.class_names, row.place)
                observations = observation.select_sheet_class(observations, class_id)
            expected_s = min(segment.end_s, observation.length_s) - max(segment.start_s, 0)
            identity = (self.deployment.name, row.group_id, row.class_name, segment.start_s, segment.end_s)
            groups.append(ComparedGroup(*identity, row.count or 0, *_estimate_size(observations, expected_s)))
        return groups


def score_groups(results: Results, rows: list[SegmentRow]) -> GroupScores:
    """Measure each of `rows` on the stored tracks, with the count settings that produced the `groups` table."""
    tracked_ids, groups = Manifest.from_results(results).tracks_keys.keys(), []
    for observed in resolve_observed_deployments(results, rows):
        if {item.sequence_id for item in observed.deployment.counted_sequences if item.chapters} - tracked_ids:
            raise FishrayError(
                f"{results.root}: '{observed.deployment.name}' has no tracks; `fishray track` makes them"
            )
        groups += observed.compare_groups()
    analysed = select_analysed_groups(groups, rows)
    return GroupScores(groups, {estimate: compute_errors(analysed, estimate) for estimate in ESTIMATES})


def resolve_observed_deployments(results: Results, rows: list[SegmentRow]) -> list[ObservedDeployment]:
    """Assign each of `rows` that has a count to an interval of a deployment."""
    if not (truth := [row for row in rows if row.count is not None]):
        raise FishrayError(f"{rows[0].place}: neither this row nor any other has a count")
    plan = CountPlan.from_results(results, "tracks")
    segments, spans = defaultdict(list), defaultdict[str, dict](dict)
    for row, (deployment, segment) in zip(truth, resolve_segments(truth, plan.deployments), strict=True):
        segments[deployment.name].append((row, segment))
    for group in results.read_rows("groups"):
        spans[group["deployment"]][group["group_id"]] = {"start_s": group["start_s"], "end_s": group["end_s"]}
    return [
        ObservedDeployment(plan, deployment, list(_resolve_times(segments[deployment.name], spans[deployment.name])))
        for deployment in plan.deployments
        if deployment.name in segments
    ]


def select_analysed_groups(groups: list[ComparedGroup], rows: list[SegmentRow]) -> list[ComparedGroup]:
    """Raise `FishrayError`, which names the first of `rows` with a count, if no group was analysed."""
    if analysed := [group for group in groups if group.max_n is not None]:
        return analysed
    first = next(row for row in rows if row.count is not None)
    raise FishrayError(f"{first.place}: neither this group nor any other lies in video that was analysed")


def list_skipped_warnings(groups: list[ComparedGroup]) -> list[str]:
    skipped = [group.deployment for group in groups if group.max_n is None]
    return (
        [f"{len(skipped)} group(s) were not analysed and are left out: {format_name_list(skipped)}"] if skipped else []
    )


def _resolve_times(
    rows: list[tuple[SegmentRow, SurveySegment]], spans: dict[str, dict[str, float]]
) -> Iterator[tuple[SegmentRow, SurveySegment]]:
    """Fill in times from `spans`, by group id. Rows with the same interval and class need times or such an id."""
    rows_by_interval = defaultdict(list)
    for row, segment in rows:
        rows_by_interval[segment.start_s, segment.end_s, segment.class_name].append(row)
    for row, segment in rows:
        has_times = row.start_s is not None or row.end_s is not None
        is_unique = len(rows_by_interval[segment.start_s, segment.end_s, segment.class_name]) == 1
        if not has_times and not row.path and row.group_id in spans:
            yield row, replace(segment, **spans[row.group_id])  # type: ignore[arg-type]
        elif has_times or is_unique:
            yield row, segment
        else:
            raise FishrayError(f"{row.place}: several groups have the same interval; give each a start and an end")


def _estimate_size(observations: ObservationArrays, expected_s: float) -> tuple[int | None, int | None]:
    if observations.effort_s + observations.weights_s.max(initial=0) < _MIN_ANALYSED_FRACTION * expected_s:
        return None, None
    abundance = measure_abundance(observations)
    return abundance.max_n, abundance.track_count


def compute_errors(groups: list[ComparedGroup], estimate: str) -> dict[str, float]:
    errors = np.array([getattr(group, estimate) - group.true_count for group in groups])
    return {"groups": len(groups)} | summarize_errors(errors)


def summarize_errors(errors: np.ndarray) -> dict[str, float]:
    return {
        "mae": float(np.abs(errors).mean()),
        "bias": float(errors.mean()),
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "exact": float(np.mean(errors == 0)),
        "within_one": float(np.mean(np.abs(errors) <= 1)),
    }
