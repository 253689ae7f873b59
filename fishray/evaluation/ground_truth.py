"""The ground truth and detections of a labelled sequence, for scoring stored or recomputed tracks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.errors import FishrayError
from fishray.metrics.scoring import Truth, build_mot17_truth
from fishray.metrics.trajectories import Trajectories
from fishray.results.columns import collect_class_names, stack_columns
from fishray.results.detections import read_contiguous_chapters
from fishray.results.labels import is_labelled
from fishray.results.readers import read_animal_tracks
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS
from fishray.tracking.columns import SequenceDetections
from fishray.tracking.settings import TrackerSettings
from fishray.tracking.tracker import track_sequence

Rules = Literal["plain", "mot17"]
UNSCORED = -1


@dataclass(frozen=True)
class LabelledSequence:
    """One sequence's labels and detections, each read on first use and cached.

    Only frames that are both analysed and fully labelled are scored. Classes are ignored unless `class_name` is set,
    which keeps only boxes of that class and boxes without a class.
    """

    results: Results
    chapters: list[Video]
    rules: Rules = "plain"
    class_name: str | None = None
    with_embeddings: bool = False  # required by a tracker with `with_reid`

    @property
    def name(self) -> str:
        return self.chapters[0].sequence_id

    @cached_property
    def truth(self) -> Truth:
        videos = [video for video in self.chapters if is_labelled(self.results, video)]
        labels = pa.concat_tables(self.results.read_table("labels", video.video_id) for video in videos)
        if labels["track_id"].null_count:
            raise FishrayError(f"{self.name}: some labels have no track_id, so tracks cannot be scored")
        boxes, labels = self._select_scored_rows(labels)
        ignored = labels["ignore"].to_numpy()
        if self.rules == "mot17":
            return build_mot17_truth(boxes, ignored, self._parse_class_numbers(labels))
        return Truth(boxes.select_rows(~ignored))

    @cached_property
    def detections(self) -> list[SequenceDetections]:
        """The detections of each run of contiguous chapters."""
        return [run.columns for run in read_contiguous_chapters(self.results, self.chapters, self.with_embeddings)]

    def read_stored_tracks(self) -> Trajectories:
        return self._select_scored_rows(read_animal_tracks(self.results, "tracks", self.name))[0]

    def track(self, settings: TrackerSettings) -> Trajectories:
        """Run the tracker and return the scored rows of what `fishray track` would store. Writes nothing."""
        parts, first_step, id_offset = [], 0, 0
        for detections in self.detections:
            tracks = track_sequence(detections, settings)
            steps = tracks.steps + first_step
            kept = self._is_scored_step[steps] & self._is_scored_class[tracks.class_ids]
            parts.append((steps[kept], tracks.track_ids[kept] + id_offset, tracks.boxes[kept]))
            first_step += len(detections.times_s)
            id_offset += int(tracks.track_ids.max(initial=0))
        return Trajectories(*map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _analysed_frames(self) -> dict[str, NDArray[np.int64]]:
        """Frame numbers by video id. Concatenated, they are the steps of the sequence."""
        analysed = (video.video_id for video in self.chapters if video.has_detections)
        return {name: self.results.read_table("frames", name, ["frame"])["frame"].to_numpy() for name in analysed}

    @cached_property
    def _is_scored_step(self) -> NDArray[np.bool_]:
        return np.concatenate([self._is_in_label_ranges(video) for video in self.chapters if video.has_detections])

    @cached_property
    def _is_scored_class(self) -> NDArray[np.bool_]:
        return self._has_scored_class(pa.array(collect_class_names(self.chapters), pa.string()))

    def _is_in_label_ranges(self, video: Video) -> NDArray[np.bool_]:
        frames = self._analysed_frames[video.video_id]
        inside = np.zeros(len(frames), np.bool_)
        if is_labelled(self.results, video):
            ranges = self.results.read_table("label_ranges", video.video_id)
            for first, stop in np.searchsorted(frames, stack_columns(ranges, ("start_frame", "stop_frame"))):
                inside[first:stop] = True
        return inside

    def _has_scored_class(self, names: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
        matches = pc.equal(names, pa.scalar(self.class_name, pa.string()))  # NULL if either has no class
        return matches.fill_null(True).to_numpy(zero_copy_only=False)

    def _select_scored_rows(self, table: pa.Table) -> tuple[Trajectories, pa.Table]:
        """Return the scored rows of a `tracks` or `labels` table, sorted by step."""
        steps = self._map_rows_to_steps(table)
        is_scored = (steps != UNSCORED) & self._is_scored_step[steps] & self._has_scored_class(table["class_name"])
        rows = np.flatnonzero(is_scored)[np.argsort(steps[is_scored], kind="stable")]
        table = table.take(rows)
        return Trajectories(steps[rows], table["track_id"].to_numpy(), stack_columns(table, BOX_COLUMNS)), table

    def _map_rows_to_steps(self, table: pa.Table) -> NDArray[np.int64]:
        steps, row_frames, first_step = np.full(len(table), UNSCORED), table["frame"].to_numpy(), 0
        for video_id, frames in self._analysed_frames.items():
            rows = pc.equal(table["video_id"], video_id).to_numpy() & np.isin(row_frames, frames)
            steps[rows] = first_step + np.searchsorted(frames, row_frames[rows])
            first_step += len(frames)
        return steps

    def _parse_class_numbers(self, labels: pa.Table) -> NDArray[np.int64]:
        names = labels["class_name"]
        if not pc.all(pc.ascii_is_decimal(names).fill_null(False), min_count=0).as_py():
            raise FishrayError(f"{self.name}: --rules mot17 needs MOT17's class numbers in column 8 of gt.txt")
        return names.cast(pa.int64()).to_numpy()
