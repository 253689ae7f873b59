"""The stored sample, `audit/sample.json`, and the answers to its frames, which are the fully labelled frames.

The sample keeps the model's counts from when it was drawn. Corrections, names and retraining fit the model's later
output to the sampled frames, which would hide its errors in the others.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fishray.auditing.estimator import build_design
from fishray.auditing.population import ClassValues, CountedVideo, ModelCounts, Population
from fishray.corrections.corrected_tracks import get_active_annotations
from fishray.corrections.reviewed_labels import ImportedLabels, merge_reviewed_frames, refresh_labels
from fishray.counting.observations import find_points_in_regions, parse_regions
from fishray.errors import DamagedFileError, FishrayError, UsageError
from fishray.results.columns import expand_frame_ranges, stack_columns
from fishray.results.edit_log import EditHistory, EditLogReference, find_edit_logs
from fishray.results.labels import LABEL_TABLES, select_labelled_videos
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence
from fishray.schemas import BOX_COLUMNS, SCHEMAS
from fishray.storage.files import map_io
from fishray.storage.location import Location

type FrameKey = tuple[str, int]  # `CountedVideo.key` and the frame's number
type ClassPairs = list[tuple[str | None, float]]  # `ClassValues` for JSON, whose keys cannot be null


class SampledFrame(BaseModel):
    video_key: str
    frame: int
    stratum: int = Field(ge=0)
    probability: float = Field(gt=0, le=1)
    weight_s: float = Field(gt=0)
    model_counts: ClassPairs

    @property
    def key(self) -> FrameKey:
        return self.video_key, self.frame


class VideoTotals(BaseModel):
    effort_s: float = Field(gt=0)
    model_animal_s: ClassPairs

    @classmethod
    def from_counts(cls, counts: ModelCounts) -> Self:
        return cls(effort_s=counts.weights_s.sum(), model_animal_s=list(counts.sum_animal_seconds().items()))


class Batch(BaseModel):
    """One stratified sample of the population. Enlarging an audit adds an independent batch."""

    totals: dict[str, VideoTotals]  # by `CountedVideo.key`
    frames: list[SampledFrame]  # in the order to present


class AuditSample(BaseModel):
    version: Literal[1] = 1
    seed: int
    video_keys: list[str]
    batches: list[Batch] = Field(min_length=1)

    @property
    def frames(self) -> list[SampledFrame]:
        return [frame for batch in self.batches for frame in batch.frames]

    @classmethod
    def from_results(cls, results: Results) -> Self | None:
        return _read_json(get_sample_file(results), TypeAdapter(cls), "`fishray audit` draws a new sample")

    def write(self, results: Results) -> None:
        get_sample_file(results).write(self.model_dump_json().encode())


@dataclass(frozen=True)
class AuditFrame:
    deployment: str
    sequence_id: str
    video_id: str
    frame: int
    is_answered: bool
    is_skipped: bool


class FrameSampler:
    """Draws batches of `size` frames. Building it sorts the population, and a draw is then cheap."""

    def __init__(self, videos: list[ModelCounts], size: int) -> None:
        names, frame_counts = [item.source.deployment.name for item in videos], [len(item.frames) for item in videos]
        deployment_ids = np.repeat(np.unique(names, return_inverse=True)[1], frame_counts)
        counts = np.concatenate([np.bincount(item.steps, minlength=len(item.frames)) for item in videos])
        self._design = build_design(deployment_ids, counts, np.concatenate([item.weights_s for item in videos]), size)
        self._videos, self._starts = videos, np.cumsum([0, *frame_counts])
        self._totals = {item.source.key: VideoTotals.from_counts(item) for item in videos}

    def draw_batch(self, seed: int, batch_index: int = 0) -> Batch:
        draws, frames = self._design.draw_frames(np.random.default_rng([seed, batch_index])), []
        for index, stratum, probability in zip(*(column.tolist() for column in draws), strict=True):
            video_index = np.searchsorted(self._starts, index, "right") - 1
            video, step = self._videos[video_index], index - self._starts[video_index]
            frames.append(
                SampledFrame(
                    video_key=video.source.key,
                    frame=int(video.frames[step]),
                    stratum=stratum,
                    probability=probability,
                    weight_s=video.weights_s[step],
                    model_counts=list(video.count_animals(step).items()),
                )
            )
        return Batch(totals=self._totals, frames=frames)


def update_sample(population: Population, stored: AuditSample | None, size: int, seed: int) -> AuditSample:
    """Keep or enlarge `stored` if it has this `seed` and population and at most `size` frames. Else draw anew."""
    video_keys, batches = sorted(population.videos), list[Batch]()
    if stored and (stored.seed, stored.video_keys) == (seed, video_keys) and len(stored.frames) <= size:
        if len(stored.frames) == size or all(frame.probability == 1 for frame in stored.batches[-1].frames):
            return stored
        batches = stored.batches
    if not (videos := population.read_model_counts(include_interpolated=True)):
        raise FishrayError(
            f"{population.plan.results.root}: has no tracked video to audit; `fishray run` analyses videos"
        )
    if size >= sum(len(item.frames) for item in videos):  # a census, which contains the stored frames
        batches = []
    batch = FrameSampler(videos, size - sum(len(batch.frames) for batch in batches)).draw_batch(seed, len(batches))
    return AuditSample(seed=seed, video_keys=video_keys, batches=[*batches, batch])


def list_audit_frames(results: Results) -> list[AuditFrame]:
    """Return the distinct sampled frames in the order to present them, or [] if there is no sample."""
    if not (sample := AuditSample.from_results(results)):
        return []
    population = Population.from_results(results)
    refresh_labels(results, population.plan.videos)
    keys = [key for key in dict.fromkeys(frame.key for frame in sample.frames) if key[0] in population.videos]
    answers, skipped, frames = read_answers(population, keys), read_skipped_frames(results), []
    for key in keys:
        source = population.videos[key[0]]
        identity = source.deployment.name, source.video.sequence_id, source.video.video_id, key[1]
        frames.append(AuditFrame(*identity, key in answers, key in skipped and key not in answers))
    return frames


def skip_audit_frame(results: Results, video_id: str, frame: int, is_skipped: bool = True) -> None:
    """Record that a sampled frame cannot be counted, so that the frames after it enter the estimate."""
    sample, videos = AuditSample.from_results(results), Population.from_results(results).videos
    video_keys = {key for key, source in videos.items() if source.video.video_id == video_id}
    keys = (
        {item.key for item in sample.frames if item.video_key in video_keys and item.frame == frame}
        if sample
        else set()
    )
    if not keys:
        raise UsageError(f"frame {frame} of {video_id} is not in the audit's sample")
    skipped = read_skipped_frames(results)
    _get_skipped_file(results).write(json.dumps(sorted(skipped | keys if is_skipped else skipped - keys)).encode())


def read_skipped_frames(results: Results) -> set[FrameKey]:
    remedy = "review offers the skipped frames again"
    return _read_json(_get_skipped_file(results), TypeAdapter(set[FrameKey]), remedy) or set()


def read_answers(population: Population, keys: list[FrameKey]) -> dict[FrameKey, ClassValues]:
    """Return the labelled animals of those `keys` that are fully labelled. The label tables must be current."""
    results, frames = population.plan.results, defaultdict[str, list[int]](list)
    for video_key, frame in keys:
        frames[video_key].append(frame)

    edit_logs, sequences = find_edit_logs(results, population.plan.videos), by_sequence(population.plan.videos)
    labelled_ids = {
        video.video_id for video in select_labelled_videos(results, (population.videos[key].video for key in frames))
    }

    def read_video(key: str) -> list[tuple[FrameKey, ClassValues]]:
        video = population.videos[key].video
        if video.video_id in labelled_ids:
            labels, ranges = (results.read_table(table, video.video_id) for table in LABEL_TABLES)
        elif video.sequence_id in edit_logs and results.get_file("label_ranges", video.video_id).has_file():
            labels, ranges = _read_reviewed_frames(results, video, sequences[video.sequence_id], edit_logs)
        else:
            return []
        return list(_iter_labelled_counts(population.videos[key], frames[key], labels, ranges))

    return {key: counts for items in map_io(read_video, frames, results.root) for key, counts in items}


def get_sample_file(results: Results) -> Location:
    return results.root / "audit" / "sample.json"


def _read_reviewed_frames(
    results: Results, video: Video, chapters: list[Video], edit_logs: dict[str, EditLogReference]
) -> tuple[pa.Table, pa.Table]:
    """Build the labels and ranges from the edit log. The label tables of a video with peak-only labels lack them."""
    labels, ranges = (SCHEMAS[table].empty_table() for table in LABEL_TABLES)
    annotations = get_active_annotations(EditHistory.from_results(results, edit_logs[video.sequence_id]), chapters)
    merged = merge_reviewed_frames(
        ImportedLabels(chapters, [labels] * len(chapters), [ranges] * len(chapters)), annotations
    )
    return next((item[1:] for item in merged if item[0].video_id == video.video_id), (labels, ranges))


def _iter_labelled_counts(
    source: CountedVideo, frames: list[int], labels: pa.Table, ranges: pa.Table
) -> Iterator[tuple[FrameKey, ClassValues]]:
    video, labelled_frames = source.video, np.intersect1d(frames, expand_frame_ranges(ranges))
    labels = labels.filter(pc.field("frame").isin(labelled_frames) & ~pc.field("ignore") & (pc.field("count") > 0))
    regions = parse_regions(source.deployment.get_setting("ignore_regions"))
    centres = stack_columns(labels, BOX_COLUMNS).astype(float).reshape(-1, 2, 2).mean(1)
    is_ignored = find_points_in_regions(centres, [region.to_pixels(video.width, video.height) for region in regions])
    counts: dict[int, ClassValues] = {frame: defaultdict(int) for frame in labelled_frames.tolist()}
    for row in labels.filter(~is_ignored).select(["frame", "class_name", "count"]).to_pylist():
        counts[row["frame"]][row["class_name"]] += row["count"]
    yield from (((source.key, frame), dict(by_class)) for frame, by_class in counts.items())


def _get_skipped_file(results: Results) -> Location:
    return results.root / "audit" / "skipped.json"


def _read_json[T](file: Location, adapter: TypeAdapter[T], remedy: str) -> T | None:
    try:
        return adapter.validate_json(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        raise DamagedFileError(
            f"{file}: cannot be read ({error.errors()[0]['msg']}); delete it, and {remedy}"
        ) from None
