"""The frames that an audit samples from, with the model's counts before any correction."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.deployments.observations import VideoObservations, build_tracked_observations, select_detected_boxes
from fishray.deployments.resolve import Deployment
from fishray.pipeline.count import CountPlan
from fishray.results.manifest import Manifest
from fishray.results.readers import read_animal_tracks
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.storage.files import compute_digest, map_io

type ClassValues = dict[str | None, float]  # by class name; zeros are omitted


@dataclass(frozen=True)
class CountedVideo:
    """The part of a video that lies in one deployment's window."""

    key: str  # of the content, window and ignore regions, so it survives a new path, deployment name or model
    deployment: Deployment
    video: Video


@dataclass(frozen=True)
class ModelCounts:
    """The model's boxes in the analysed frames of a `CountedVideo`."""

    source: CountedVideo
    frames: NDArray[np.int64]
    weights_s: NDArray[np.float64]
    steps: NDArray[np.int32]  # per box, an index into `frames`
    class_ids: NDArray[np.int32]  # per box, an index into `class_names`
    class_names: list[str | None]

    def count_animals(self, step: int) -> ClassValues:
        return self._sum_by_class(self.steps == step)

    def sum_animal_seconds(self) -> ClassValues:
        return self._sum_by_class(self.weights_s[self.steps])

    def _sum_by_class(self, values: NDArray) -> ClassValues:
        totals = np.bincount(self.class_ids, values, len(self.class_names)).tolist()
        return {name: total for name, total in zip(self.class_names, totals, strict=True) if total}


@dataclass(frozen=True)
class Population:
    plan: CountPlan
    videos: dict[str, CountedVideo]  # by key

    @classmethod
    def from_results(cls, results: Results) -> Self:
        plan, tracked_ids = CountPlan.from_results(results, "tracks"), Manifest.from_results(results).tracks_keys
        videos, copy_counts = dict[str, CountedVideo](), Counter[str]()
        for deployment in plan.deployments:
            for video, digest in _iter_video_digests(deployment):
                if video.sequence_id in tracked_ids:
                    copy_counts[digest] += 1
                    key = f"{digest}-{copy_counts[digest]}"
                    videos[key] = CountedVideo(key, deployment, video)
        return cls(plan, videos)

    def read_model_counts(self, include_interpolated: bool) -> list[ModelCounts]:
        """Interpolated boxes are in no published count, but they predict the true count better."""
        by_deployment: dict[str, list[CountedVideo]] = {}
        for video in self.videos.values():
            by_deployment.setdefault(video.deployment.name, []).append(video)
        read = functools.partial(self._read_deployment, include_interpolated=include_interpolated)
        return [item for items in map_io(read, by_deployment.values(), self.plan.results.root) for item in items]

    def _read_deployment(self, videos: list[CountedVideo], include_interpolated: bool) -> list[ModelCounts]:
        by_id = {item.video.video_id: item for item in videos}

        def read_tracks(results: Results, chapters: list[Video]) -> Iterator[VideoObservations]:
            if included := [video for video in chapters if video.video_id in by_id]:
                tracks = read_animal_tracks(results, "tracks", included[0].sequence_id)
                if include_interpolated:
                    tracks = tracks.drop_columns("interpolated")
                    tracks = tracks.append_column("interpolated", pa.repeat(False, len(tracks)))
                boxes = select_detected_boxes(tracks)
                for video in included:
                    columns = results.read_table("frames", video.video_id, ["frame", "time_s", "weight_s"]).columns
                    frames, times_s, weights_s = (column.to_numpy() for column in columns)
                    yield build_tracked_observations(video, (frames, times_s, weights_s), boxes, {})

        observations = self.plan.create_task(videos[0].deployment).read_observations(self.plan.results, read_tracks)
        arrays, counts, start = observations.arrays, [], 0
        for part in observations.slices:
            stop = start + len(part.frames)
            boxes = slice(*np.searchsorted(arrays.steps, [start, stop]))
            steps, class_ids = (arrays.steps[boxes] - start).astype(np.int32), arrays.class_ids[boxes].astype(np.int32)
            source, weights_s = by_id[part.observations.video.video_id], arrays.weights_s[start:stop]
            counts.append(ModelCounts(source, part.frames, weights_s, steps, class_ids, observations.class_names))
            start = stop
        return counts


def _iter_video_digests(deployment: Deployment) -> Iterator[tuple[Video, str]]:
    for sequence in deployment.counted_sequences:
        for video in (video for video in sequence.chapters if video.has_detections and video.frames_analysed):
            offset_s, duration_s = deployment.get_start_s(sequence) + video.offset_s, video.duration_s or np.inf
            start_s, end_s = max(0.0, -offset_s), min(duration_s, (deployment.window_s or np.inf) - offset_s)
            if start_s < end_s:
                identity = video.content_hash or video.video_id, video.index_version
                window = f"{start_s:.3f} {end_s:.3f}"
                yield video, compute_digest(identity, window, deployment.get_setting("ignore_regions"))
