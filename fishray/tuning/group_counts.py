"""Observers' group counts as the data of a search, for video without labelled boxes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
from numpy.typing import NDArray

from fishray.deployments.observations import VideoObservations, build_tracked_observations, select_detected_boxes
from fishray.errors import FishrayError, UsageError
from fishray.evaluation.group_sizes import (
    ESTIMATES,
    ComparedGroup,
    ObservedDeployment,
    compute_errors,
    list_skipped_warnings,
    resolve_observed_deployments,
    select_analysed_groups,
)
from fishray.formats.deployments import SegmentRow
from fishray.pipeline.track import build_tracks_table
from fishray.results.detections import ContiguousChapters, read_contiguous_chapters, require_embeddings
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import SCHEMAS
from fishray.settings.tune import PAPER_OBJECTIVE, Metrics, TuneSettings
from fishray.storage.files import compute_digest
from fishray.tracking.settings import TrackerSettings
from fishray.tuning.data import DataSplit, choose_held_out, hash_arrays

DEFAULT_OBJECTIVE = {"track_count_mae": 1.0}
_ERROR_METRICS = {f"{estimate}_{error}": (estimate, error) for estimate in ESTIMATES for error in ("mae", "bias")}


@dataclass(frozen=True)
class GroupSlice:
    """Counted groups of one deployment. The tracker always runs on its full sequences, as in production."""

    name: str
    observed: ObservedDeployment
    with_embeddings: bool

    @cached_property
    def sequences(self) -> dict[str, list[Video]]:
        """The chapters of each sequence that has detections, by sequence id."""
        chapter_lists = (sequence.chapters for sequence in self.observed.deployment.counted_sequences)
        return {chapters[0].sequence_id: chapters for chapters in chapter_lists if any(map(_is_analysed, chapters))}

    def compare_groups(self, tracker: TrackerSettings | None) -> list[ComparedGroup]:
        """Measure the groups on the tracks of `tracker`. None gives no tracks, and shows which groups were analysed."""

        def read_observations(_: Results, chapters: list[Video]) -> Iterator[VideoObservations]:
            if analysed := list(filter(_is_analysed, chapters)):
                boxes = select_detected_boxes(self._run_tracker(chapters, tracker))
                yield from (build_tracked_observations(v, self._frames[v.video_id], boxes, {}) for v in analysed)

        return self.observed.compare_groups(read_observations)

    def hash_content(self) -> str:
        groups = itertools.chain(*self._detections.values())
        content = hash_arrays(column for group in groups for column in vars(group.columns).values())
        counts_key = self.observed.plan.compute_counts_key(self.observed.deployment, self._sequence_keys, set())
        rows = [[row.count, row.class_name, segment.start_s, segment.end_s] for row, segment in self.observed.rows]
        return compute_digest(content, counts_key, repr(rows))

    def _run_tracker(self, chapters: list[Video], tracker: TrackerSettings | None) -> pa.Table:
        if tracker is None:
            return SCHEMAS["tracks"].empty_table()
        return build_tracks_table(chapters, self._detections[chapters[0].sequence_id], tracker)

    @property
    def _sequence_keys(self) -> dict[str, str]:
        """Stands in for the tracks keys, because `hash_content` hashes the detections themselves."""
        return {item.sequence_id: "" for item in self.observed.deployment.counted_sequences if item.sequence_id}

    @cached_property
    def _detections(self) -> dict[str, list[ContiguousChapters]]:
        results, items = self.observed.plan.results, self.sequences.items()
        return {name: read_contiguous_chapters(results, chapters, self.with_embeddings) for name, chapters in items}

    @cached_property
    def _frames(self) -> dict[str, tuple[NDArray, NDArray, NDArray]]:
        frames = {}
        for video in filter(_is_analysed, itertools.chain(*self.sequences.values())):
            table = self.observed.plan.results.read_table("frames", video.video_id, ["frame", "time_s", "weight_s"])
            frames[video.video_id] = (
                table["frame"].to_numpy(),
                table["time_s"].to_numpy(),
                table["weight_s"].to_numpy(),
            )
        return frames


class GroupSplit(DataSplit[GroupSlice, list[ComparedGroup]]):
    def score_slices(self, tracker: TrackerSettings) -> list[list[ComparedGroup]]:
        return [item.compare_groups(tracker) for item in self.slices]

    def pool_scores(self, scores: list[list[ComparedGroup]]) -> Metrics:
        """Return the errors per group, and the total estimated and observed numbers of animals."""
        groups = list(itertools.chain(*scores))
        return {
            "identities": sum(group.track_count or 0 for group in groups),
            "true_identities": sum(group.true_count for group in groups),
        } | {name: compute_errors(groups, estimate)[error] for name, (estimate, error) in _ERROR_METRICS.items()}


def choose_group_objective(tune: TuneSettings) -> dict[str, float]:
    """Replace the default objective, which needs labels. Raise `UsageError` for any other setting that does."""
    if tune.class_name or tune.rules != "plain":
        raise UsageError("--groups takes the classes from its sheet: omit tune.class_name and tune.rules")
    if tune.objective == PAPER_OBJECTIVE:
        return DEFAULT_OBJECTIVE
    if names := [name for name in tune.objective if name not in _ERROR_METRICS]:
        raise UsageError(
            f"tune.objective: {names[0]} needs labelled boxes; with --groups use {', '.join(_ERROR_METRICS)}"
        )
    return tune.objective


def read_group_slices(results: Results, rows: list[SegmentRow], with_reid: bool) -> tuple[list[GroupSlice], list[str]]:
    """Return one slice per deployment with the analysed groups among `rows`, and a warning about the others."""
    slices, all_groups = [], []
    for observed in resolve_observed_deployments(results, rows):
        groups = GroupSlice(observed.deployment.name, observed, with_reid).compare_groups(None)
        all_groups += groups
        if analysed := [row for row, group in zip(observed.rows, groups, strict=True) if group.max_n is not None]:
            slices.append(GroupSlice(observed.deployment.name, replace(observed, rows=analysed), with_reid))
    select_analysed_groups(all_groups, rows)
    if with_reid:
        require_embeddings(results, (video for item in slices for video in item.observed.deployment.videos))
    return slices, list_skipped_warnings(all_groups)


def split_group_slices(slices: list[GroupSlice], tune: TuneSettings) -> tuple[GroupSplit, GroupSplit]:
    """Return the tuning split and the held-out split: whole deployments if possible, else the last groups of each."""
    with_animals = {item.name for item in slices if any(row.count for row, _ in item.observed.rows)}
    if not with_animals:
        raise FishrayError(f"{slices[0].observed.rows[0][0].place}: neither this group nor any other has an animal")
    if held_out := choose_held_out([item.name for item in slices], with_animals, tune):
        tuning = [item for item in slices if item.name not in held_out]
        return GroupSplit(tuning), GroupSplit([item for item in slices if item.name in held_out])
    earlier, later = [], []
    for item in slices:
        rows = sorted(item.observed.rows, key=lambda row: row[1].start_s)
        cut = max(len(rows) - max(round(tune.holdout_share * len(rows)), 1), 1)
        earlier.append(
            replace(item, name=f"{item.name} groups 1 to {cut}", observed=replace(item.observed, rows=rows[:cut]))
        )
        if rows[cut:]:
            name = f"{item.name} groups {cut + 1} to {len(rows)}"
            later.append(replace(item, name=name, observed=replace(item.observed, rows=rows[cut:])))
    if not later:
        raise FishrayError(f"{rows[0][0].place}: more counted groups are needed, so that some can be held out")
    return GroupSplit(earlier), GroupSplit(later)


def _is_analysed(video: Video) -> bool:
    return bool(video.has_detections and video.frames_analysed)
