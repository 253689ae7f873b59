"""`fishray evaluate`: score tracks and group sizes against labels."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.evaluation.ground_truth import LabelledSequence, Rules
from fishray.evaluation.group_sizes import GroupScores, list_skipped_warnings, score_groups
from fishray.evaluation.manual_counts import MaxNScores, score_max_n
from fishray.formats.deployments import read_group_counts
from fishray.metrics.scoring import TrackingTotals, describe_misalignment, pool, score_sequence
from fishray.metrics.trajectories import Trajectories
from fishray.pipeline.open_results import open_results
from fishray.results.detections import find_videos_without_embeddings, require_embeddings
from fishray.results.labels import select_labelled_videos
from fishray.results.manifest import Manifest, read_tracked_sequences
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.settings.loading import load_tracker
from fishray.storage.location import PathLike
from fishray.tracking.settings import TrackerSettings

STORED = "stored"


@dataclass(frozen=True)
class TrackerScores:
    tracker: str
    pooled: dict[str, float]
    sequences: dict[str, dict[str, float]]
    frames_per_s: float | None  # of tracking alone; None for stored tracks


@dataclass(frozen=True)
class ReidComparison:
    """One tracker's scores with `with_reid` off and on."""

    tracker: str
    motion_only: TrackerScores
    with_reid: TrackerScores


@dataclass(frozen=True)
class Evaluation:
    rules: Rules
    class_name: str | None
    trackers: list[TrackerScores]
    warnings: list[str]
    groups: GroupScores | None = None
    reid: list[ReidComparison] = field(default_factory=list)  # empty unless embeddings are stored
    max_n: MaxNScores | None = None  # with `counts`, or with EventMeasure labels


def evaluate_tracks(
    results: PathLike,
    *,
    trackers: Sequence[PathLike] = (),
    rules: Rules = "plain",
    class_name: str | None = None,
    groups: PathLike | None = None,
    counts: PathLike | None = None,
    out: PathLike | None = None,
) -> Evaluation:
    """Score trackers on the same labelled sequences; with and without ReID if embeddings are stored.

    With `counts`, or else with imported EventMeasure labels, also compare MaxN per deployment and class with those.
    The page of that comparison is the only file that is written.

    Args:
        results: Results directory.
        trackers: Preset names or YAML files to run on the stored detections, or "stored" (the default).
        rules: "plain", or "mot17" to apply MOT17's distractor classes.
        class_name: Score only boxes of this class and boxes without a class.
        groups: Sheet of observers' counts to compare with the stored tracks' group sizes. It requires no labels.
        counts: Sheet of manual MaxN counts. It requires no labels.
        out: The HTML page of the MaxN comparison, which is overwritten; by default `RESULTS/evaluation.html`.

    Returns:
        Each tracker's metrics, pooled and per sequence. HOTA, MOTA and IDF1 are percentages.

    Raises:
        UsageError: `rules` is unknown, or `groups` or `counts` is combined with `trackers` or `class_name`.
        FishrayError: The required labels, detections, embeddings or tracks are missing.
    """
    if rules not in get_args(Rules):
        raise UsageError(f"--rules must be {' or '.join(get_args(Rules))}, not '{rules}'")
    names = [os.fspath(tracker) for tracker in trackers] or [STORED]
    is_stored = names == [STORED] and not class_name
    if (groups or counts) and not is_stored:
        option = "--groups" if groups else "--counts"
        raise UsageError(f"{option} scores the stored tracks, in its sheet's classes: omit --tracker and --class")
    entries = [_Accumulator(name, None if name == STORED else load_tracker(name)) for name in names]
    store = open_results(results)
    videos = read_videos(store)
    compares_max_n = counts or (is_stored and not groups and select_labelled_videos(store, videos, peaks_only=True))
    if out and not compares_max_n:
        raise UsageError("--out is the page of a MaxN comparison, which needs --counts or EventMeasure labels")
    if not groups and not compares_max_n:
        return _score_against_labels(store, entries, rules, class_name)
    group_scores = score_groups(store, read_group_counts(os.fspath(groups))) if groups else None
    max_n_scores, warnings = score_max_n(store, counts, out) if compares_max_n else (None, [])
    warnings += list_skipped_warnings(group_scores.groups) if group_scores else []
    has_labels = any(video.has_detections for video in select_labelled_videos(store, videos))
    evaluation = _score_against_labels(store, entries, rules, None) if has_labels else Evaluation(rules, None, [], [])
    return replace(evaluation, groups=group_scores, max_n=max_n_scores, warnings=evaluation.warnings + warnings)


def choose_sequences(results: Results, needs_tracks: bool) -> tuple[list[list[Video]], list[str]]:
    """Return the chapters of each sequence that can be scored, and a warning about skipped labelled videos."""
    labelled = select_labelled_videos(results, read_videos(results))
    if not labelled:
        raise FishrayError(f"{results.root}: holds no labels; `fishray review` makes them, and `fishray import` too")
    available = read_tracked_sequences(results) if needs_tracks else by_sequence(read_videos(results))
    usable = [video for video in labelled if video.has_detections and video.sequence_id in available]
    table = "tracks" if needs_tracks else "detections"
    if not usable:
        raise FishrayError(f"{results.root}: no labelled video has {table}")
    skipped = sorted({video.video_id for video in labelled} - {video.video_id for video in usable})
    listed = format_name_list(skipped)
    warnings = [f"{len(skipped)} labelled video(s) have no {table} and are left out: {listed}"] if skipped else []
    return [available[name] for name in by_sequence(usable)], warnings


def _score_against_labels(
    store: Results, entries: list["_Accumulator"], rules: Rules, class_name: str | None
) -> Evaluation:
    sequences, warnings = choose_sequences(store, needs_tracks=any(entry.name == STORED for entry in entries))
    videos = list(itertools.chain(*sequences))
    if any(entry.settings and entry.settings.with_reid for entry in entries):
        require_embeddings(store, videos)
    has_embeddings = not find_videos_without_embeddings(store, videos)
    pairs = _create_reid_variants(store, entries) if has_embeddings else {}
    for chapters in sequences:
        sequence = LabelledSequence(store, chapters, rules, class_name, with_embeddings=bool(pairs))
        tracks = [entry.add_sequence(sequence) for entry in dict.fromkeys(itertools.chain(entries, *pairs.values()))]
        if misalignment := describe_misalignment(sequence.truth.trajectories, tracks[0]):
            warnings.append(f"{sequence.name}: {misalignment}")
    scores = [entry.compute_scores() for entry in entries]
    if not scores[0].pooled["true_identities"]:
        warnings.append("no labelled animal is left to score" + (f" in class '{class_name}'" if class_name else ""))
    reid = [ReidComparison(name, off.compute_scores(), on.compute_scores()) for name, (off, on) in pairs.items()]
    return Evaluation(rules, class_name, scores, warnings, reid=reid)


def _create_reid_variants(
    store: Results, entries: list["_Accumulator"]
) -> dict[str, tuple["_Accumulator", "_Accumulator"]]:
    """Return accumulators (without ReID, with ReID) by name. "stored" uses the settings in the manifest."""
    stored_settings = Manifest.from_results(store).settings.get("tracker")
    stored = TrackerSettings(**stored_settings) if stored_settings else None
    return {
        entry.name: (entry.get_variant(settings, with_reid=False), entry.get_variant(settings, with_reid=True))
        for entry in entries
        if (settings := entry.settings or stored)
    }


@dataclass(eq=False)
class _Accumulator:
    """One tracker's running totals."""

    name: str
    settings: TrackerSettings | None  # None for the stored tracks
    totals_by_sequence: dict[str, TrackingTotals] = field(default_factory=dict)
    frame_count: int = 0
    elapsed_s: float = 0.0

    def get_variant(self, settings: TrackerSettings, with_reid: bool) -> "_Accumulator":
        """Return an accumulator for `settings` and `with_reid`: `self` if they are equal, to avoid tracking twice."""
        changed = settings.model_copy(update={"with_reid": with_reid})
        return self if changed == self.settings else _Accumulator(self.name, changed)

    def add_sequence(self, sequence: LabelledSequence) -> Trajectories:
        tracks = self._time_tracking(sequence, self.settings) if self.settings else sequence.read_stored_tracks()
        self.totals_by_sequence[sequence.name] = score_sequence(sequence.truth, tracks)
        return tracks

    def _time_tracking(self, sequence: LabelledSequence, settings: TrackerSettings) -> Trajectories:
        self.frame_count += sum(len(detections.times_s) for detections in sequence.detections)
        if not self.totals_by_sequence:
            sequence.track(settings)  # warm-up: loads or compiles the tracker
        start = time.perf_counter()
        tracks = sequence.track(settings)
        self.elapsed_s += time.perf_counter() - start
        return tracks

    def compute_scores(self) -> TrackerScores:
        sequences = {name: totals.metrics() for name, totals in self.totals_by_sequence.items()}
        rate = self.frame_count / self.elapsed_s if self.settings else None
        return TrackerScores(self.name, pool(self.totals_by_sequence.values()).metrics(), sequences, rate)
