"""Decides a deployment's review questions, and from them the `review_status` of each of its counts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.corrections.corrected_tracks import read_confirmed_frames
from fishray.counting.observations import ObservationArrays, find_points_in_regions, parse_regions
from fishray.counting.questions import CountEvidence, Question, plan_questions, weight_detections
from fishray.deployments.observations import DeploymentObservations
from fishray.errors import DamagedFileError
from fishray.results.columns import stack_columns
from fishray.results.manifest import Row
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, SCHEMAS

type ReviewStatus = Literal["unreviewed", "partial", "confirmed"]
type FrameRanges = Mapping[str, Sequence[Sequence[int]]]  # [start, stop) frame numbers, by video ID


@dataclass(frozen=True)
class ClassReview:
    status: ReviewStatus
    questions: list[Question]  # Their steps index the deployment's frames.
    evidence: CountEvidence | None = None

    def to_row(self) -> Row:
        """Return the review columns of `counts`."""
        return {
            "review_status": self.status,
            "open_questions": sum(question.is_open for question in self.questions),
            "review_priority": round(self.questions[0].priority, 6) if self.questions else 0.0,
        }


def combine_statuses(statuses: Iterable[str | None]) -> ReviewStatus:
    """Return the status of a deployment or campaign, given those of its parts. None counts as unreviewed."""
    distinct = {status or "unreviewed" for status in statuses}
    return "unreviewed" if distinct <= {"unreviewed"} else "confirmed" if distinct == {"confirmed"} else "partial"


def assess_review(results: Results, observations: DeploymentObservations) -> dict[str | None, Row]:
    """Return the review columns of `counts` by class name, from the stored tables."""
    confirmed_ranges: dict[str, list[list[int]]] = {}
    for sequence in observations.deployment.counted_sequences if observations.reviewed else ():
        confirmed_ranges |= read_confirmed_frames(results, sequence.chapters) if sequence.chapters else {}
    reviews = review_classes(observations, read_summed_scores(results, observations), confirmed_ranges)
    return {name: review.to_row() for name, review in reviews.items()}


def read_summed_scores(results: Results, observations: DeploymentObservations) -> NDArray[np.float64]:
    """Return, per frame of the deployment, the summed weights of all detections outside its ignore regions."""
    sums, regions = [np.empty(0)], parse_regions(observations.deployment.get_setting("ignore_regions"))
    for part in observations.slices if observations.source == "tracks" else ():
        video, frames = part.observations.video, part.frames
        detections = read_detections(results, video, ["frame", "score", *BOX_COLUMNS])
        numbers, boxes = detections["frame"].to_numpy(), stack_columns(detections, BOX_COLUMNS)
        weights = weight_detections(numbers, boxes, np.nan_to_num(detections["score"].to_numpy()).clip(0, 1))
        if shapes := [region.to_pixels(video.width, video.height) for region in regions]:
            weights[find_points_in_regions(boxes.reshape(-1, 2, 2).mean(1), shapes)] = 0
        sums.append(np.bincount(numbers, weights, frames[-1] + 1)[frames])
    return np.concatenate(sums)


def read_detections(results: Results, video: Video, columns: list[str]) -> pa.Table:
    """Imported tracks have no detections. Damaged ones are reported and replaced by `fishray run`."""
    try:
        return results.read_table("detections", video.video_id, columns)
    except DamagedFileError:
        return SCHEMAS["detections"].empty_table()


def review_classes(
    observations: DeploymentObservations, summed_scores: NDArray[np.float64], confirmed_ranges: FrameRanges
) -> dict[str | None, ClassReview]:
    """A count is confirmed once a confirmed frame holds its MaxN and no question about it is open.

    A class without boxes has no questions of its own, and is confirmed when all other classes are.
    """
    arrays, names = observations.arrays, observations.class_names
    open_status: ReviewStatus = "partial" if observations.reviewed else "unreviewed"
    if observations.source == "labels" or not len(arrays.times_s):
        return dict.fromkeys(names, ClassReview("confirmed" if observations.complete else open_status, []))
    is_confirmed, frame_count = _find_confirmed_steps(observations, confirmed_ranges), len(arrays.times_s)
    box_counts, reviews = np.bincount(arrays.class_ids, minlength=len(names)), {}
    # An uncounted detection has no species yet, so the classes divide its score in proportion to their boxes.
    fractions = box_counts / box_counts.sum() if box_counts.any() else np.arange(len(names)) == 0
    uncounted_scores = np.maximum(summed_scores - _sum_scores(arrays), 0)
    for class_id in np.flatnonzero(fractions).tolist():
        boxes = arrays.select_class(class_id)
        counts = np.bincount(boxes.steps, minlength=frame_count)
        scores = _sum_scores(boxes) + fractions[class_id] * uncounted_scores
        gap_counts = np.maximum(_count_spanning_tracks(boxes, len(observations.tracks)) - counts, 0)
        evidence = CountEvidence(
            arrays.times_s, counts, scores, fractions[class_id] * summed_scores, gap_counts, is_confirmed
        )
        questions = plan_questions(evidence)
        is_open = any(question.is_open for question in questions)
        reviews[names[class_id]] = ClassReview(open_status if is_open else "confirmed", questions, evidence)
    absent = ClassReview(combine_statuses(review.status for review in reviews.values()), [])
    return {name: reviews.get(name, absent) for name in names}


def _sum_scores(boxes: ObservationArrays) -> NDArray[np.float64]:
    return np.bincount(boxes.steps, np.sqrt(np.nan_to_num(boxes.scores).clip(0, 1)), len(boxes.times_s))


def _find_confirmed_steps(observations: DeploymentObservations, confirmed_ranges: FrameRanges) -> NDArray[np.bool_]:
    edges = (np.ravel(confirmed_ranges.get(part.observations.video.video_id, [])) for part in observations.slices)
    indices = (
        np.searchsorted(each, part.frames, "right") for each, part in zip(edges, observations.slices, strict=True)
    )
    return np.concatenate(list(indices)) % 2 == 1


def _count_spanning_tracks(boxes: ObservationArrays, track_count: int) -> NDArray[np.int64]:
    """Return, per frame, the number of tracks that start at or before it and end at or after it."""
    frame_count = len(boxes.times_s)
    starts, stops = np.full(track_count, frame_count), np.zeros(track_count, np.int64)
    np.minimum.at(starts, boxes.track_ids, boxes.steps)
    np.maximum.at(stops, boxes.track_ids, boxes.steps)
    changes = (np.bincount(steps[starts <= stops], minlength=frame_count + 1) for steps in (starts, stops + 1))
    return np.subtract(*changes).cumsum()[:-1]
