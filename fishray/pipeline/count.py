"""Builds a deployment's rows of the count tables, and the cache key of their inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fishray.classification.assignment import SpeciesAssigner
from fishray.corrections.review_status import assess_review, combine_statuses
from fishray.counting.measures import (
    TimeBins,
    count_per_frame,
    filter_tracks,
    find_crossings,
    find_encounters,
    get_direction_names,
    measure_abundance,
)
from fishray.counting.observations import NO_TRACK, ObservationArrays
from fishray.counting.settings import CountSettings
from fishray.deployments.observations import CountSource, CountTask, DeploymentObservations, list_labelled_classes
from fishray.deployments.resolve import Deployment, SurveySegment, plan_deployments, resolve_segments
from fishray.deployments.sheets import Sheets
from fishray.deployments.telemetry import TelemetryReader
from fishray.errors import FishrayError
from fishray.formats.tabular.cells import match_class_name
from fishray.pipeline.track import get_video_fingerprints
from fishray.results.columns import collect_class_names
from fishray.results.manifest import Manifest, Row
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from fishray.schemas import SCHEMAS
from fishray.storage.files import compute_digest
from fishray.storage.location import get_version

_COUNTING_VERSION = 3  # part of the cache keys; increment it when the same inputs give other rows
_SHEET_SETTINGS = {"deployments", "segments", "date_order"}
_ZERO_FILLED_COLUMNS = ("max_n", "mean_count", "track_count", "crossings_forward", "crossings_backward")
_COUNTING_COLUMNS = ("offset_s", "window_start_s", "window_end_s", "ignore_regions", "line")


@dataclass(frozen=True)
class CountPlan:
    results: Results
    videos: list[Video]
    settings: CountSettings
    deployments: list[Deployment]

    @classmethod
    def from_sheets(cls, results: Results, videos: list[Video], sheets: Sheets, settings: CountSettings) -> Self:
        """Raise `FishrayError` if `sheets` do not match `videos`. Write nothing."""
        plan = cls(results, videos, settings, plan_deployments(videos, sheets, settings))
        segments = resolve_segments(sheets.segments, plan.deployments)
        for row, (deployment, segment) in zip(sheets.segments, segments, strict=True):
            if row.class_name and plan._model_classes:
                find_class_id(row.class_name, plan.create_task(deployment).class_names, row.place)
            deployment.segments.append(segment)
        return plan

    @classmethod
    def from_results(cls, results: Results, source: CountSource) -> Self:
        """Plan to count `source` with the stored settings and deployments, without survey segments."""
        settings = Manifest.from_results(results).count_settings.model_copy(update={"source": source})
        sheets = replace(Sheets.from_results(results), segments=[])
        return cls.from_sheets(results, read_videos(results), sheets, settings)

    def create_task(self, deployment: Deployment) -> CountTask:
        """Counts are zero-filled over the class list, and over the model's classes or else all labelled ones."""
        source = self._choose_source(deployment)
        names = self._label_classes if source == "labels" else collect_class_names(deployment.videos)
        names = names or self._model_classes or [None]
        if not (self.species and self.species.class_list):
            return CountTask(deployment, source, names)
        names = list(dict.fromkeys([*self.species.class_names, *map(self.species.resolve_name, names)]))
        return CountTask(deployment, source, names, self.species)

    @cached_property
    def species(self) -> SpeciesAssigner | None:
        return SpeciesAssigner.from_results(self.results, self.videos)

    def compute_counts_key(
        self, deployment: Deployment, tracks_keys: Mapping[str, str], telemetry_ids: set[str]
    ) -> str | None:
        """Return None if `deployment` is not counted or lacks tracks. `tracks_keys` must cover edits and crops too."""
        sequences, videos = deployment.counted_sequences, deployment.videos
        source_keys: list[object]
        if self._choose_source(deployment) == "labels":
            source_keys = [self._labels_version, get_video_fingerprints(videos)]
        else:
            source_keys = [tracks_keys.get(sequence.sequence_id) for sequence in sequences if sequence.sequence_id]
        if not sequences or None in source_keys:
            return None
        return compute_digest(
            self._settings_digest,
            source_keys or self._model_classes,
            [[sequence.sequence_id, *map(sequence.values.get, _COUNTING_COLUMNS)] for sequence in sequences],
            [[video.duration_s, video.video_id in telemetry_ids] for video in videos],
            list(map(vars, deployment.segments)),
            *(sequence.missing_chapters for sequence in sequences if sequence.may_continue),
            *([self.species.key] if self.species and self.species.class_list else []),
        )

    def _choose_source(self, deployment: Deployment) -> CountSource:
        if self.settings.source != "auto":
            return self.settings.source
        videos = deployment.videos
        return "labels" if videos and all(map(has_only_labels, videos)) else "tracks"

    @cached_property
    def _settings_digest(self) -> str:
        return compute_digest(_COUNTING_VERSION, dump_count_settings(self.settings))

    @cached_property
    def _model_classes(self) -> list[str | None]:
        return collect_class_names(self.videos)

    @cached_property
    def _label_classes(self) -> list[str | None]:
        return list_labelled_classes(self.results, self.videos)

    @cached_property
    def _labels_version(self) -> str:
        """A digest of the listing of all label files, because any of them may add a class. It opens no file."""
        files = (entry for table in ("labels", "label_ranges") for entry in (self.results.root / table).iter_children())
        versions = ((file.name, info["size"], get_version(info)) for file, info in files)
        return compute_digest(sorted(versions))


def has_only_labels(video: Video) -> bool:
    """Return whether only an import created `video`. A video whose detection failed has the model's classes."""
    return not video.class_names and not video.frames_analysed


def dump_count_settings(settings: CountSettings) -> dict[str, Any]:
    """Omit the settings that locate and parse the sheets, because the tables store the sheets' content."""
    return settings.model_dump(exclude=_SHEET_SETTINGS)


def count_deployment(results: Results, settings: CountSettings, task: CountTask) -> dict[str, list[Row]]:
    """Write the deployment's `DEPLOYMENT_TABLES`, and return its rows of the shared tables."""
    observations, deployment = task.read_observations(results), task.deployment.name
    by_class = {name: observations.arrays.select_class(index) for index, name in enumerate(observations.class_names)}
    bins = TimeBins.from_observations(observations.arrays, observations.length_s, settings.bin_s)
    provenance = {"count": dump_count_settings(settings)}
    tables = {
        "frame_counts": {name: _build_frame_columns(observations, arrays) for name, arrays in by_class.items()},
        "time_bins": {name: _build_bin_columns(bins, observations, name) for name, arrays in by_class.items()},
    }
    for table, columns_by_class in tables.items():
        results.write_table(table, deployment, _stack_classes(table, deployment, columns_by_class), provenance)
    crossings = {name: _build_crossing_rows(observations, name, arrays) for name, arrays in by_class.items()}
    flags: Row = {"complete": observations.complete, "reviewed": observations.reviewed}
    detected = [video for video in task.deployment.videos if video.has_detections and task.source == "tracks"]
    flags["model"] = ", ".join(sorted({str(video.model) for video in detected})) or None
    flags["detect_key"] = ", ".join(sorted({video.config_key for video in detected})) or None
    reviews = assess_review(results, observations)
    counts: list[Row] = [
        compute_measures(observations, arrays) | _count_crossings(crossings[name]) | flags | reviews[name]
        for name, arrays in by_class.items()
    ]
    total_status = {"review_status": combine_statuses(row["review_status"] for row in counts)}
    return {
        "counts": [account_for_unnamed(observations, row, name) for row, name in zip(counts, by_class, strict=True)],
        "total_counts": [_build_total_row(observations) | flags | total_status] if observations.species else [],
        "crossings": [row for rows in crossings.values() for row in rows or ()],
        "groups": list(build_group_rows(observations, settings, TelemetryReader(results))),
    }


def compute_measures(observations: DeploymentObservations, arrays: ObservationArrays) -> Row:
    """Measure `arrays`, which is a subset of `observations.arrays`."""
    row = vars(measure_abundance(arrays)) | {"effort_s": arrays.effort_s}
    if observations.peaks_only:  # The frames between the peaks are unlabelled, not empty.
        row |= {"mean_count": None, "track_count": None}
    if row["max_n"]:
        row |= _locate_max_n(observations, arrays, row["max_n_time_s"])
    return row | {"deployment": observations.deployment.name, "source": observations.source}


def select_group_observations(observations: DeploymentObservations, settings: CountSettings) -> ObservationArrays:
    """Drop short and low-scoring tracks. Labels are never dropped."""
    if observations.source == "labels":
        return observations.arrays
    return filter_tracks(observations.arrays, settings.group_min_track_s, settings.group_min_score)


def find_class_id(name: str, class_names: list[str | None], source_location: str) -> int:
    if (match := match_class_name(class_names, name)) not in class_names:
        choices = ", ".join(map(str, class_names[:20]))
        raise FishrayError(f"{source_location}: '{name}' is not one of the classes: {choices}")
    return class_names.index(match)


def build_group_rows(
    observations: DeploymentObservations, settings: CountSettings, telemetry: TelemetryReader
) -> Iterator[Row]:
    arrays = select_group_observations(observations, settings)
    by_class = [arrays.select_class(class_id) for class_id in range(len(observations.class_names))]
    segments = _list_sheet_segments(observations) or _list_encounters(observations, by_class, settings.group_silence_s)
    for segment, class_id in segments:
        selected = observations.select_sheet_class(arrays, class_id) if segment.class_name else by_class[class_id]
        interval = selected.slice_interval(segment.start_s, segment.end_s)
        row = vars(segment) | compute_measures(observations, interval)
        fix = telemetry.get_fix(row["max_n_video_id"], row["max_n_video_time_s"]) if row["max_n"] else {}
        yield account_for_unnamed(observations, row | fix, observations.class_names[class_id], segment)


def account_for_unnamed(
    observations: DeploymentObservations, row: Row, class_name: str | None, segment: SurveySegment | None = None
) -> Row:
    """Name the `row`. Replace its zeros with NULL if an unnamed track, within `segment`, could be of the class."""
    row = row | {"class_name": class_name}
    if not observations.species or row["max_n"] is None:
        return row
    unnamed = observations.select_unnamed(class_name)
    abundance = measure_abundance(unnamed.slice_interval(segment.start_s, segment.end_s) if segment else unnamed)
    unnamed_count = abundance.track_count or abundance.max_n or 0  # Labels may lack identities.
    is_unknown = unnamed_count and not row["max_n"] and not observations.species.is_generic(class_name)
    if unnamed_count and row.get("review_status") == "confirmed" and observations.source == "tracks":
        row["review_status"] = "partial"  # Naming a track can still change the count.
    return row | {"unnamed_track_count": unnamed_count} | dict.fromkeys(_ZERO_FILLED_COLUMNS if is_unknown else ())


def _build_total_row(observations: DeploymentObservations) -> Row:
    arrays = observations.arrays
    return compute_measures(observations, arrays) | _count_crossings(_build_crossing_rows(observations, None, arrays))


def _locate_max_n(observations: DeploymentObservations, arrays: ObservationArrays, time_s: float) -> Row:
    frame = observations.locate_steps([np.searchsorted(observations.arrays.times_s, time_s)])
    tracks = arrays.track_ids[arrays.steps == np.searchsorted(arrays.times_s, time_s)]
    return {
        "max_n_video_id": frame["video_id"][0].as_py(),
        "max_n_frame": int(frame["frame"][0]),
        "max_n_video_time_s": float(frame["time_s"][0]),
        "max_n_track_ids": None if NO_TRACK in tracks else sorted(observations.tracks[track][1] for track in tracks),
    }


def _list_sheet_segments(observations: DeploymentObservations) -> list[tuple[SurveySegment, int]]:
    """Return (segment, class ID) pairs. A segment without a class yields one pair per class."""
    deployment, names = observations.deployment, observations.class_names
    return [
        (replace(segment, group_id=segment.group_id or str(number)), class_id)
        for number, segment in enumerate(sorted(deployment.segments, key=lambda segment: segment.start_s), 1)
        for class_id in (
            [find_class_id(segment.class_name, names, deployment.name)] if segment.class_name else range(len(names))
        )
    ]


def _list_encounters(
    observations: DeploymentObservations, by_class: list[ObservationArrays], min_gap_s: float
) -> list[tuple[SurveySegment, int]]:
    if observations.peaks_only:  # A gap between peaks does not show that the animals left.
        return []
    spans = sorted(
        (*span, class_id) for class_id, arrays in enumerate(by_class) for span in find_encounters(arrays, min_gap_s)
    )
    return [(SurveySegment(start, end, str(index + 1)), class_id) for index, (start, end, class_id) in enumerate(spans)]


def _stack_classes(table: str, deployment: str, columns_by_class: dict[str | None, dict[str, Any]]) -> pa.Table:
    schema, tables = SCHEMAS[table], []
    for class_name, columns in columns_by_class.items():
        if row_count := len(next(iter(columns.values()), ())):
            names = {"deployment": deployment, "class_name": class_name}
            repeated = {key: pa.repeat(pa.scalar(name, pa.string()), row_count) for key, name in names.items()}
            tables.append(pa.table(repeated | columns).select(schema.names).cast(schema))
    return pa.concat_tables(tables) if tables else schema.empty_table()


def _build_frame_columns(observations: DeploymentObservations, arrays: ObservationArrays) -> dict[str, Any]:
    steps, counts = count_per_frame(arrays)
    return observations.locate_steps(steps) | {"count": counts} if len(steps) else {}


def _build_bin_columns(bins: TimeBins, observations: DeploymentObservations, class_name: str | None) -> dict[str, Any]:
    values = bins.compute_measures(observations.arrays.select_class(observations.class_names.index(class_name)))
    unnamed_counts = np.full(len(bins.effort_s), np.nan)
    if observations.species:
        unnamed = bins.compute_measures(observations.select_unnamed(class_name))
        unnamed_counts = np.fmax(unnamed["track_count"], unnamed["max_n"])
        is_unknown = (unnamed_counts > 0) & (values["max_n"] == 0)
        values = {name: np.where(is_unknown, np.nan, column) for name, column in values.items()}
    values["unnamed_track_count"] = unnamed_counts
    if observations.peaks_only:
        values["max_n"][values["max_n"] == 0] = values["mean_count"][:] = values["track_count"][:] = np.nan
    edges = {"start_s": bins.edges_s[:-1], "end_s": bins.edges_s[1:], "effort_s": bins.effort_s.round(9)}
    return edges | {name: pa.array(column, mask=np.isnan(column)) for name, column in values.items()}


def _build_crossing_rows(
    observations: DeploymentObservations, class_name: str | None, arrays: ObservationArrays
) -> list[Row] | None:
    """Return None if crossings cannot be determined, and an empty list if there are none."""
    if not observations.line or observations.peaks_only or NO_TRACK in arrays.track_ids:
        return None
    rows, forward_flags = find_crossings(arrays, observations.line)
    directions = get_direction_names(observations.line)
    frames = pa.table(observations.locate_steps(arrays.steps[rows])).to_pylist()
    return [
        {"deployment": observations.deployment.name, "class_name": class_name, "direction": directions[is_forward]}
        | dict(zip(("sequence_id", "track_id"), observations.tracks[track], strict=True), forward=is_forward)
        | frame
        for frame, track, is_forward in zip(frames, arrays.track_ids[rows], forward_flags.tolist(), strict=True)
    ]


def _count_crossings(crossings: list[Row] | None) -> dict[str, int]:
    if crossings is None:
        return {}
    forward_count = sum(row["forward"] for row in crossings)
    return {"crossings_forward": forward_count, "crossings_backward": len(crossings) - forward_count}
