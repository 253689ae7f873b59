"""JSON bodies of the review API. Frames are identified by step; a range is a half-open `[start, stop]` pair."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fishray.corrections.box_table import (
    AnalysedFrameIndex,
    BoxOrigin,
    BoxTable,
    IntArray,
    decode_frame_keys,
    encode_frame_keys,
    find_consecutive_runs,
    is_in_sorted,
)
from fishray.corrections.corrected_tracks import compare_with_review
from fishray.corrections.review_status import ClassReview, combine_statuses
from fishray.counting.questions import Question
from fishray.deployments.observations import DeploymentObservations
from fishray.pipeline.count import account_for_unnamed, compute_measures
from fishray.results.readers import get_counting_shapes
from fishray.results.videos import Video
from fishray.reviewing.queue import QueueItem, list_suspect_tracks
from fishray.reviewing.sequence import ReviewSequence, TrackStatistics, is_analysed

Json = dict[str, Any]
OTHER_SEQUENCE = -1


def build_layout(sequence: ReviewSequence, deployment_rows: list[Json]) -> Json:
    """Return the data that edits do not change. `deployment_rows` are the `deployments` rows that count `sequence`."""
    index = sequence.frame_index
    chapter_indices, frames = decode_frame_keys(index.frame_keys)
    chapters = [
        describe_chapter(sequence, deployment_rows, chapter) | {"first": int(np.searchsorted(chapter_indices, chapter))}
        for chapter in np.unique(chapter_indices).tolist()
    ]
    return {
        "sourceDigest": sequence.source_digest,
        "chapters": chapters,
        "frames": frames.tolist(),
        "times": index.sequence_times_s.round(3).tolist(),
        "imported": _find_step_ranges(index, sequence.imported.labelled_frame_keys),
        "isAnalysed": is_analysed(sequence.chapters),
    }


def describe_chapter(sequence: ReviewSequence, deployment_rows: list[Json], chapter: int) -> Json:
    video = sequence.chapters[chapter]
    regions, line = get_counting_shapes(deployment_rows, video)
    width, height = video.width or _estimate_extent(sequence, 2), video.height or _estimate_extent(sequence, 3)
    return {"video": video.video_id, "regions": regions, "line": line, "width": width, "height": height}


def _estimate_extent(sequence: ReviewSequence, edge: int) -> int:
    """Return the maximum of one box coordinate, for boxes that were imported without a frame size."""
    return int(sequence.tracked.boxes[:, edge].max(initial=100))


@dataclass(frozen=True)
class DeploymentReview:
    """A deployment's current counts and questions, seen from one of its sequences."""

    observations: DeploymentObservations
    classes: dict[str | None, ClassReview]
    steps: IntArray  # the sequence's step for each frame of the deployment, or `OTHER_SEQUENCE`

    @cached_property
    def rows(self) -> list[Json]:
        """Each class's row of the `counts` table, with the step of its MaxN frame."""
        observations, rows = self.observations, []
        for class_id, name in enumerate(observations.class_names):
            row = compute_measures(observations, observations.arrays.select_class(class_id))
            step = self.steps[observations.arrays.times_s.searchsorted(row["max_n_time_s"])] if row["max_n"] else None
            row |= {"reviewed": observations.reviewed, "step": None if step in (None, OTHER_SEQUENCE) else int(step)}
            rows.append(account_for_unnamed(observations, row | self.classes[name].to_row(), name))
        return rows

    def locate_frame(self, index: int) -> tuple[Video, int]:
        """Return the video and frame number of the deployment's frame `index`."""
        columns = self.observations.locate_steps([index])
        video_id, videos = columns["video_id"][0].as_py(), self.observations.deployment.videos
        return next(video for video in videos if video.video_id == video_id), int(columns["frame"][0])

    def get_track_classes(self, sequence_id: str) -> dict[int, str | None]:
        """Return the class under which each of the sequence's tracks is counted, by track ID."""
        observations = self.observations
        class_ids = np.full(len(observations.tracks), -1)
        if observations.source == "tracks":
            class_ids[observations.arrays.track_ids] = observations.arrays.class_ids
        return {
            track_id: observations.class_names[class_id]
            for (name, track_id), class_id in zip(observations.tracks, class_ids.tolist(), strict=True)
            if name == sequence_id and class_id >= 0
        }


def build_overview(sequence: ReviewSequence, reviews: list[DeploymentReview]) -> Json:
    corrected, index = sequence.corrected, sequence.frame_index
    stats, disagreement = TrackStatistics.from_corrected(corrected), compare_with_review(sequence.tracked, corrected)
    by_step, track_classes = np.zeros(len(index), np.int64), dict[int, str | None]()
    for review in reviews:  # transects may overlap
        arrays, is_in_sequence = review.observations.arrays, review.steps != OTHER_SEQUENCE
        counts = np.bincount(arrays.steps, arrays.counts, len(review.steps)).astype(np.int64)
        np.maximum.at(by_step, review.steps[is_in_sequence], counts[is_in_sequence])
        track_classes |= review.get_track_classes(sequence.chapters[0].sequence_id)
    changes, rows = np.flatnonzero(np.diff(by_step, prepend=-1)), [row for each in reviews for row in each.rows]
    next_edits = {action: sequence.history.get_next_edit(action) for action in ("undo", "redo")}
    return {
        "sourceDigest": sequence.source_digest,
        "revision": sequence.revision,
        "status": combine_statuses(row["review_status"] for row in rows),
        "counts": rows,
        "countSteps": changes.tolist(),
        "countValues": by_step[changes].tolist(),
        "tracks": stats.to_json(track_classes),
        "queue": [item._asdict() for item in (*_list_question_items(reviews), *list_suspect_tracks(stats))],
        "reviewed": _find_step_ranges(index, corrected.reviewed_frames.frame_keys),
        "differing": _find_step_ranges(index, disagreement.frame_keys),
        "disagreement": disagreement.counts,
        **{action: edit and edit[1]["description"] for action, edit in next_edits.items()},
    }


def _list_question_items(reviews: list[DeploymentReview]) -> list[QueueItem]:
    """Return each class's next question. Later ones depend on its answer."""
    questions = [
        (question.priority, int(review.steps[question.step]), describe_question(each, question))
        for review in reviews
        for each in review.classes.values()
        for question in each.questions[:1]
        if question.is_open and review.steps[question.step] != OTHER_SEQUENCE
    ]
    reasons = {step: reason for _, step, reason in sorted(questions)}
    return [QueueItem("maxn", None, step, reason) for step, reason in reversed(reasons.items())]


def describe_question(review: ClassReview, question: Question) -> str:
    """Return why the frame is asked about."""
    assert review.evidence
    counts, step = review.evidence.counts, question.step
    max_n, is_confirmed = int(counts.max()), review.evidence.is_confirmed
    if counts[step] == max_n > counts[is_confirmed].max(initial=-1):
        return f"This frame sets MaxN to {max_n}" if max_n else "Nothing was counted; this is the likeliest frame"
    if review.evidence.gap_counts[step]:
        return f"A track has a gap here, which may hide more than {max_n}"
    if review.evidence.detector_scores[step] > counts[step] + 0.5:
        return f"Weak detections here may hide more than {max_n}"
    return f"This unchecked interval may hide more than {max_n}"


def _find_step_ranges(index: AnalysedFrameIndex, keys: IntArray) -> list[list[int]]:
    return find_consecutive_runs(np.flatnonzero(is_in_sorted(index.frame_keys, keys))).tolist()


def map_frames_to_steps(observation: DeploymentObservations, index: AnalysedFrameIndex) -> IntArray:
    """Map each frame of the deployment to a step or `OTHER_SEQUENCE`. A frame between steps maps to the next."""
    chapter_indices, steps = {video.video_id: chapter for chapter, video in enumerate(index.chapters)}, []
    for video_slice in observation.slices:
        chapter = chapter_indices.get(video_slice.observations.video.video_id)
        slice_steps = np.minimum(index.find_steps(encode_frame_keys(chapter or 0, video_slice.frames)), len(index) - 1)
        steps.append(np.full_like(slice_steps, OTHER_SEQUENCE) if chapter is None else slice_steps)
    return np.concatenate([np.empty(0, np.int64), *steps])


def build_box_layers(sequence: ReviewSequence, start: int, stop: int) -> Json:
    """Return three layers, each a list of `[step, id, x1, y1, x2, y2, score or 0, origin, checked]`."""
    index = sequence.frame_index
    keys = index.frame_keys[start:stop]

    def serialize_boxes(boxes: BoxTable) -> list[tuple]:
        boxes = boxes[boxes.find_frame_slice(keys[0], keys[-1]) if len(keys) else slice(0)]
        boxes = boxes[boxes.is_animal & is_in_sorted(boxes.frame_keys, keys)]
        scores = np.nan_to_num(boxes.scores).astype(float).round(2)
        origins = np.array([origin.name.lower() for origin in BoxOrigin])[boxes.origins]
        steps, corners = index.find_steps(boxes.frame_keys), boxes.boxes.astype(float).round(2)
        columns = (steps, boxes.track_ids, *corners.T, scores, origins, boxes.checked)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    layers = {"current": sequence.corrected.rows, "model": sequence.tracked, "imported": sequence.imported.boxes}
    return {"revision": sequence.revision} | {name: serialize_boxes(boxes) for name, boxes in layers.items()}
