"""Reads a deployment's tracks or labels as one timeline, limited to its window and outside its ignore regions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from fishray.counting.observations import (
    NO_TRACK,
    ObservationArrays,
    Shape,
    parse_line,
    parse_regions,
    round_to_microseconds,
)
from fishray.deployments.resolve import Deployment
from fishray.errors import UsageError
from fishray.results.columns import encode_class_names, expand_frame_ranges, stack_columns
from fishray.results.labels import PEAKS_ONLY
from fishray.results.readers import apply_track_classes, get_counted_table_name, read_animal_tracks
from fishray.results.store import Results, get_stored_settings
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, EDITED_FRAMES

if TYPE_CHECKING:
    from fishray.classification.assignment import SpeciesAssigner

_COLUMNS = ["video_id", "frame", "time_s", "track_id", "class_name", *BOX_COLUMNS]

CountSource = Literal["tracks", "labels"]
_FrameSize = tuple[int | None, int | None]
_TrackIndices = dict[tuple[str, int], int]  # by (sequence ID, track ID)
_TrackCandidates = dict[tuple[str, int], list[str]]  # the classes that an unnamed track could be, where that is known


@dataclass(frozen=True)
class VideoObservations:
    video: Video
    frames: NDArray[np.int64]  # the analysed or labelled frames, sorted
    times_s: NDArray[np.float64]
    weights_s: NDArray[np.float64]
    animals: pa.Table  # `_COLUMNS`, count and score; for corrected tracks, also reviewed
    peaks_only: bool = False
    edited_ranges: Sequence[Sequence[int]] = ()  # the (start, stop) frames that review confirmed or changed


def read_tracked_observations(results: Results, chapters: list[Video]) -> Iterator[VideoObservations]:
    analysed = [video for video in chapters if video.has_detections and video.frames_analysed]
    if not analysed:
        return
    sequence_id, track_columns = analysed[0].sequence_id, [*_COLUMNS, "score", "interpolated", "reviewed"]
    tracks = read_animal_tracks(results, get_counted_table_name(results, sequence_id), sequence_id, track_columns)
    boxes, edited_ranges = select_detected_boxes(tracks), get_stored_settings(tracks).get(EDITED_FRAMES, {})
    for video in analysed:
        columns = results.read_table("frames", video.video_id, ["frame", "time_s", "weight_s"]).columns
        frames, times_s, weights_s = (column.to_numpy() for column in columns)
        yield build_tracked_observations(video, (frames, times_s, weights_s), boxes, edited_ranges)


def select_detected_boxes(tracks: pa.Table) -> pa.Table:
    """Drop the interpolated rows of `tracks` or `corrected_tracks`, and give reviewed rows a score of 1."""
    boxes = tracks.select([*_COLUMNS, "score"])
    if "reviewed" in tracks.column_names:
        scores = pc.if_else(tracks["reviewed"], pa.scalar(1, pa.float32()), tracks["score"])
        boxes = boxes.set_column(len(_COLUMNS), "score", scores).append_column("reviewed", tracks["reviewed"])
    boxes = boxes.filter(pc.invert(tracks["interpolated"]))
    return boxes.append_column("count", pa.array(np.ones(len(boxes), np.int64)))


def build_tracked_observations(
    video: Video, analysed: tuple[NDArray, NDArray, NDArray], boxes: pa.Table, edited: Mapping[str, list[list[int]]]
) -> VideoObservations:
    """`analysed` is the video's (frames, times_s, weights_s). `boxes` and `edited` cover the whole sequence."""
    animals = boxes.filter(pc.equal(boxes["video_id"], video.video_id))
    return VideoObservations(video, *analysed, animals, edited_ranges=edited.get(video.video_id, []))


def read_labelled_observations(results: Results, chapters: list[Video]) -> Iterator[VideoObservations]:
    for video in chapters:
        if video.fps and results.get_file("label_ranges", video.video_id).has_file():
            ranges = results.read_table("label_ranges", video.video_id)
            labels = results.read_table("labels", video.video_id, [*_COLUMNS, "count", "ignore"])
            yield build_labelled_observations(video, labels, ranges, PEAKS_ONLY in get_stored_settings(ranges))


def build_labelled_observations(
    video: Video, labels: pa.Table, ranges: pa.Table, peaks_only: bool
) -> VideoObservations:
    """Interpolated labels count, because a labeller's keyframes assert that the animal is present between them."""
    frames = expand_frame_ranges(ranges)
    times_s, ends_s = _estimate_frame_times(np.array([frames, frames + 1]), labels, video.fps or 1)
    animals = labels.filter(pc.and_(pc.invert(labels["ignore"]), pc.greater(labels["count"], 0)))
    animals = animals.select([*_COLUMNS, "count"]).append_column("score", pa.array(np.ones(len(animals))))
    return VideoObservations(video, frames, times_s, ends_s - times_s, animals, peaks_only)


def list_labelled_classes(results: Results, videos: list[Video]) -> list[str | None]:
    names: set[str | None] = set()
    for video in videos:
        if results.get_file("labels", video.video_id).has_file():
            labels = results.read_table("labels", video.video_id, ["class_name", "ignore"])
            names.update(labels.filter(pc.invert(labels["ignore"]))["class_name"].unique().to_pylist())
    return sorted(names, key=lambda name: name or "")


ObservationReader = Callable[[Results, list[Video]], Iterable[VideoObservations]]


@dataclass(frozen=True)
class _VideoSlice:
    """The frames of one video that lie within the deployment's window."""

    observations: VideoObservations
    arrays: ObservationArrays
    first_index: int  # the index in `observations.frames` of the first step of `arrays`

    @property
    def frames(self) -> NDArray[np.int64]:
        return self.observations.frames[self.first_index : self.first_index + len(self.arrays.times_s)]

    @property
    def is_edited(self) -> bool:
        frames = self.frames
        return any(start <= frames[-1] and frames[0] < stop for start, stop in self.observations.edited_ranges)


@dataclass(frozen=True)
class DeploymentObservations:
    deployment: Deployment
    source: CountSource
    class_names: list[str | None]
    arrays: ObservationArrays  # in window time
    tracks: list[tuple[str, int]]  # (sequence ID, track ID), indexed by `arrays.track_ids`
    line: Shape | None
    slices: list[_VideoSlice]
    species: "SpeciesAssigner | None" = None  # None without a class list
    track_candidates: _TrackCandidates = field(default_factory=dict)

    @property
    def peaks_only(self) -> bool:
        return any(part.observations.peaks_only for part in self.slices)

    @property
    def reviewed(self) -> bool:
        return any(self.source == "labels" or part.is_edited for part in self.slices)

    @property
    def length_s(self) -> float:
        """The duration of the window, up to the end of the video."""
        return max(0.0, min(self.deployment.video_end_s, self.deployment.window_s or np.inf))

    @property
    def complete(self) -> bool:
        """The window may start between two analysed frames, so the effort may be short by one frame's weight."""
        expected_s = self.deployment.window_s or self.length_s
        max_weight_s = max((part.observations.weights_s.max(initial=0) for part in self.slices), default=0)
        tolerance_s = min(max_weight_s, self.arrays.times_s[0]) if len(self.arrays.times_s) else -np.inf
        return bool(self.arrays.effort_s >= expected_s - tolerance_s - 1e-3) and self._has_intact_videos()

    def select_sheet_class(self, arrays: ObservationArrays, class_id: int) -> ObservationArrays:
        """Return the rows of `arrays` that a sheet means by a class: a dolphin with a species is still a `dolphin`."""
        if not self.species or self.species.generic_names - {None} != {self.class_names[class_id]}:
            return arrays.select_class(class_id)
        other_names = set(map(self.species.resolve_name, set(self.species.detector_names) - self.species.generic_names))
        return arrays.select_rows(np.array([name not in other_names for name in self.class_names])[arrays.class_ids])

    def select_unnamed(self, class_name: str | None) -> ObservationArrays:
        """Return the animals that could be of `class_name`, but have no name or only a genus or family."""
        if not self.species or self.species.is_generic(class_name):
            return self.arrays.select_class(self.class_names.index(class_name) if self.species else -1)
        arrays, candidates, inverse = self._unnamed
        is_candidate = np.array([class_name in names for names in candidates], np.bool_)
        return arrays.select_rows(is_candidate[inverse])

    @cached_property
    def _unnamed(self) -> tuple[ObservationArrays, list[list[str]], NDArray[np.int64]]:
        """The rows that are not named to species, each distinct track's candidates, and each row's index in those."""
        assert self.species
        by_class = [self.species.list_possible_classes(name) for name in self.class_names]
        arrays = self.arrays.select_rows(np.array(list(map(bool, by_class)), np.bool_)[self.arrays.class_ids])
        keys, inverse = np.unique(arrays.track_ids * len(by_class) + arrays.class_ids, return_inverse=True)
        candidates = [
            by_class[class_id]
            if track == NO_TRACK
            else self.track_candidates.get(self.tracks[track], by_class[class_id])
            for track, class_id in (divmod(key, len(by_class)) for key in keys.tolist())
        ]
        return arrays, candidates, inverse

    def locate_steps(self, steps: ArrayLike) -> dict[str, Any]:
        """Return the columns video_id, frame, time_s and window_time_s for `steps` of `arrays`."""
        steps = np.asarray(steps, np.int64)
        starts = np.cumsum([0, *(len(part.arrays.times_s) for part in self.slices)])
        slice_indices = np.searchsorted(starts, steps, "right") - 1
        frames, times_s = np.zeros(len(steps), np.int64), np.zeros(len(steps))
        for slice_index in np.unique(slice_indices):
            part, mask = self.slices[slice_index], slice_indices == slice_index
            indices = steps[mask] - starts[slice_index] + part.first_index
            frames[mask], times_s[mask] = part.observations.frames[indices], part.observations.times_s[indices]
        video_ids = pa.array([part.observations.video.video_id for part in self.slices], pa.string())
        columns = {"video_id": video_ids.take(slice_indices), "frame": frames, "time_s": times_s}
        return columns | {"window_time_s": self.arrays.times_s[steps]}

    def _has_intact_videos(self) -> bool:
        """Ignore damage after the end of the window. Damage before its start counts, because it shifts the window."""
        end_s = self.deployment.window_s or np.inf
        for sequence in self.deployment.counted_sequences:
            start_s = self.deployment.get_start_s(sequence)
            videos = [video for video in sequence.chapters if start_s + video.offset_s < end_s]
            is_missing = start_s < end_s and not sequence.chapters
            has_gap = any(chapter < video.chapter for video in videos[-1:] for chapter in sequence.missing_chapters)
            has_gap |= sequence.may_continue and start_s + sequence.duration_s < end_s
            if is_missing or (self.source == "tracks" and (has_gap or not all(video.is_intact for video in videos))):
                return False
        return True


@dataclass(frozen=True)
class CountTask:
    deployment: Deployment
    source: CountSource
    class_names: list[str | None]
    species: "SpeciesAssigner | None" = None  # None without a class list

    def read_observations(self, results: Results, read: ObservationReader | None = None) -> DeploymentObservations:
        """`read` can supply observations that are not stored yet. Classes that review added extend `class_names`."""
        deployment, class_names = self.deployment, list(self.class_names)
        read = read or (read_labelled_observations if self.source == "labels" else read_tracked_observations)
        size = next(((v.width, v.height) for v in deployment.videos if v.width and v.height), (None, None))
        tracks: _TrackIndices = {}
        slices: list[_VideoSlice] = []
        candidates: _TrackCandidates = {}
        next_start_s = 0.0
        for sequence in deployment.counted_sequences:
            for observations in self._assign_species(results, list(read(results, sequence.chapters)), candidates):
                names = observations.animals["class_name"].unique().to_pylist()
                class_names += [name for name in names if name not in class_names]
                start_s = deployment.get_start_s(sequence) + observations.video.offset_s
                full = _build_arrays(observations, start_s, class_names, tracks, size)
                arrays = full.slice_interval(next_start_s, max(next_start_s, deployment.window_s or np.inf))
                if len(arrays.times_s):
                    slices.append(_VideoSlice(observations, arrays, int(full.times_s.searchsorted(arrays.times_s[0]))))
                    next_start_s = arrays.times_s[-1] + arrays.weights_s[-1] / 2  # counts overlapping videos once
        regions, line = _parse_shapes(deployment, size) if slices else ([], None)
        arrays = _concatenate_arrays([part.arrays for part in slices]).drop_in_regions(regions)
        return DeploymentObservations(
            deployment, self.source, class_names, arrays, list(tracks), line, slices, self.species, candidates
        )

    def _assign_species(
        self, results: Results, chapters: list[VideoObservations], candidates: _TrackCandidates
    ) -> list[VideoObservations]:
        """Classify one sequence's tracks, and add to `candidates`. Labels get only their present spelling."""
        if not (self.species and chapters):
            return chapters
        if self.source == "labels":
            return [replace(each, animals=self.species.resolve_names(each.animals)) for each in chapters]
        videos, boxes = [each.video for each in chapters], [each.animals for each in chapters]
        classes = self.species.classify_tracks(results, videos, pa.concat_tables(boxes))
        for row in classes.filter(classes["candidates"].is_valid()).select(["track_id", "candidates"]).to_pylist():
            candidates[videos[0].sequence_id, row["track_id"]] = row["candidates"]
        return [replace(each, animals=apply_track_classes(each.animals, classes)) for each in chapters]


def _estimate_frame_times(frames: NDArray[np.int64], labels: pa.Table, fps: float) -> NDArray[np.float64]:
    """Use the mean rate `fps`, corrected by the times of the labelled frames, because the rate may vary."""
    labelled_frames, rows = np.unique(np.append(labels["frame"].to_numpy(), 0), return_index=True)
    corrections_s = np.append(labels["time_s"].to_numpy(), 0)[rows] - labelled_frames / fps
    return frames / fps + np.interp(frames, labelled_frames, corrections_s)


def _parse_shapes(deployment: Deployment, size: _FrameSize) -> tuple[list[Shape], Shape | None]:
    regions, line = parse_regions(deployment.get_setting("ignore_regions")), parse_line(deployment.get_setting("line"))
    try:
        return [region.to_pixels(*size) for region in regions], line and line.to_pixels(*size)
    except ValueError as error:
        raise UsageError(f"{deployment.name}: {error}") from None


def _build_arrays(
    source: VideoObservations, start_s: float, class_names: list[str | None], tracks: _TrackIndices, size: _FrameSize
) -> ObservationArrays:
    """Scale the box centres to `size`, in case the videos differ in resolution. Add new tracks to `tracks`."""
    video, animals = source.video, source.animals
    frames = animals["frame"].to_numpy()
    is_covered = np.isin(frames, source.frames)
    if not is_covered.all() or (frames[1:] < frames[:-1]).any():
        animals = animals.filter(is_covered).sort_by("frame")
    scale = [new / old if new and old else 1 for new, old in zip(size, (video.width, video.height), strict=True)]
    corners = stack_columns(animals, BOX_COLUMNS)
    return ObservationArrays(
        times_s=round_to_microseconds(source.times_s + start_s),
        weights_s=source.weights_s,
        steps=np.searchsorted(source.frames, animals["frame"].to_numpy()),
        class_ids=encode_class_names(animals["class_name"], class_names),
        track_ids=_index_tracks(animals["track_id"], video.sequence_id, tracks),
        counts=animals["count"].to_numpy(),
        centres=np.add(corners[:, :2], corners[:, 2:], dtype=float) / 2 * scale,
        scores=animals["score"].fill_null(1).to_numpy().astype(np.float64),
    )


def _index_tracks(track_ids: pa.ChunkedArray, sequence_id: str, tracks: _TrackIndices) -> NDArray[np.int64]:
    distinct = track_ids.drop_null().unique()
    indices = [tracks.setdefault((sequence_id, track_id), len(tracks)) for track_id in distinct.to_pylist()]
    return pa.array(indices, pa.int64()).take(pc.index_in(track_ids, distinct)).fill_null(NO_TRACK).to_numpy()


def _concatenate_arrays(parts: list[ObservationArrays]) -> ObservationArrays:
    ints, floats = np.empty(0, np.int64), np.empty(0)
    parts = [ObservationArrays(floats, floats, ints, ints, ints, ints, np.empty((0, 2)), floats), *parts]
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])}
    first_steps = np.cumsum([0, *(len(part.times_s) for part in parts[:-1])])
    columns["steps"] += np.repeat(first_steps, [len(part.steps) for part in parts])
    return ObservationArrays(**columns)
