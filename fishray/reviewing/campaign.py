"""The whole campaign: the list of deployments, and one queue of questions across them.

Both read the review columns of `counts`, so they open no sequence except those whose questions are offered.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

from fishray.corrections.corrected_tracks import DISAGREEMENT_COLUMNS, get_model_columns
from fishray.corrections.review_status import ReviewStatus, combine_statuses
from fishray.deployments.resolve import Deployment, sequence_sort_key
from fishray.errors import FishrayError
from fishray.results.videos import Video
from fishray.reviewing.questions import build_question
from fishray.reviewing.requests import QueueRequest
from fishray.reviewing.responses import Json, describe_question
from fishray.reviewing.sequence import is_analysed
from fishray.reviewing.sequence_cache import OpenSequence, ResultsSnapshot, SequenceCache

_SECONDS_PER_QUESTION = 5
_MAX_RERANKINGS = 3  # per request; each opens a sequence, and all stored priorities may be stale
# The counts of earlier releases have no review columns. Such a deployment is opened to find its question.
_UNASSESSED = {"open_questions": 1, "review_priority": 0.1}


@dataclass(frozen=True)
class DeploymentNeed:
    """The review columns of a deployment's counts, combined over its classes."""

    status: ReviewStatus
    question_count: int
    priority: float

    @classmethod
    def from_rows(cls, rows: list[Json]) -> Self:
        rows = [row if row.get("open_questions") is not None else _upgrade_row(row) for row in rows]
        open_rows = [row for row in rows if row["open_questions"]]
        return cls(
            combine_statuses(row["review_status"] for row in rows),
            sum(row["open_questions"] for row in rows),
            max((row["review_priority"] for row in open_rows or rows), default=0),
        )

    @property
    def rank(self) -> tuple[bool, float]:
        return self.question_count > 0, self.priority


def _upgrade_row(row: Json) -> Json:
    has_tracks = row["source"] == "tracks" and row["effort_s"]
    review = _UNASSESSED if has_tracks else dict.fromkeys(_UNASSESSED, 0)
    return row | review | {"review_status": "partial" if row["reviewed"] else "unreviewed"}


class Campaign:
    def __init__(self, cache: SequenceCache) -> None:
        self._cache, self._lock = cache, threading.RLock()
        self._snapshot: ResultsSnapshot | None = None
        self._rows: dict[str, list[Json]] = {}
        self._live_rows: dict[str, list[Json]] = {}  # They replace stored rows until those include every edit.
        self._needs: dict[str, DeploymentNeed] = {}
        self._edited_entries: dict[str, OpenSequence] = {}  # The stored counts may not include their edits yet.
        self._errors: dict[str, str] = {}  # by deployment

    def record_edit(self, entry: OpenSequence) -> None:
        name = entry.sequence.chapters[0].sequence_id
        for other in self._edited_entries.keys() - {name}:  # Release the entries of other sequences.
            self._assess_edits(other)
        self._edited_entries[name] = entry

    def list_deployments(self) -> Json:
        results = self._cache.results
        with self._lock:
            snapshot, disagreements = self._update_needs(), results.read_rows("disagreements")
            by_key = {(row["sequence_id"], row["detect_key"]): row for row in disagreements}
            rows = [
                self._describe_deployment(snapshot, deployment, by_key)
                for deployment in sorted(snapshot.plan.deployments, key=lambda each: sequence_sort_key(each.name))
            ]
            rounds = [_sum_disagreements(group) for _, group in sorted(_group_rows(disagreements, "round").items())]
            return {"directory": results.root.url, "deployments": rows, "rounds": rounds, "work": self._sum_work()}

    def get_questions(self, request: QueueRequest) -> Json:
        """Return the best questions, at most one per sequence, because an answer changes its sequence's others."""
        with self._lock:
            snapshot, excluded, questions = self._update_needs(), set(request.excluded), list[Json]()
            candidates = {
                deployment.name: [video.sequence_id for video in deployment.videos if is_analysed([video])]
                for deployment in snapshot.plan.deployments
                if deployment.name in self._needs and deployment.name not in self._errors
            }
            reranking_count = 0
            while len(questions) < request.count:
                names = [name for name, sequences in candidates.items() if sequences and excluded.isdisjoint(sequences)]
                name = max(names, key=lambda name: self._needs[name].rank, default=None)
                if name is None or not (self._needs[name].question_count or request.is_exhaustive):
                    break
                rank, question = self._needs[name].rank, self._find_question(name, candidates[name][0])
                if question is None:
                    del candidates[name]
                elif not (self._needs[name].question_count or request.is_exhaustive):
                    continue
                elif self._needs[name].rank < rank and reranking_count < _MAX_RERANKINGS:
                    reranking_count += 1
                else:
                    questions.append(question)
                    excluded.update(candidates[name])
            errors = [f"{name}: {message}" for name, message in self._errors.items()]
            return {"questions": questions, "work": self._sum_work(), "errors": errors}

    def _update_needs(self) -> ResultsSnapshot:
        if (snapshot := self._cache.get_snapshot()) is not self._snapshot:
            self._live_rows = {} if self._live_rows and snapshot.includes_all_edits() else self._live_rows
            self._rows = _group_rows(self._cache.results.read_rows("counts"), "deployment") | self._live_rows
            self._needs = {name: DeploymentNeed.from_rows(rows) for name, rows in self._rows.items()}
            self._snapshot, self._errors = snapshot, {}
        for name in list(self._edited_entries):
            self._assess_edits(name)
        return snapshot

    def _assess_edits(self, sequence_id: str) -> None:
        if entry := self._edited_entries.pop(sequence_id, None):
            self._assess_entry(entry)

    def _assess_entry(self, entry: OpenSequence) -> None:
        for review in entry.reviews if entry.is_counted else ():
            name = review.observations.deployment.name
            self._rows[name] = self._live_rows[name] = review.rows
            self._needs[name] = DeploymentNeed.from_rows(review.rows)

    def _find_question(self, deployment: str, sequence_id: str) -> Json | None:
        """Open the deployment and update its need. One that cannot be opened must not block the others."""
        try:
            self._assess_entry(entry := self._cache.load_sequence(sequence_id))
            review = next(each for each in entry.reviews if each.observations.deployment.name == deployment)
            candidates = [(name, each, each.questions[0]) for name, each in review.classes.items() if each.questions]
            if not candidates:
                return None
            class_name, class_review, question = max(candidates, key=lambda each: (each[2].is_open, each[2].priority))
            video, frame = review.locate_frame(question.step)
            entry = entry if video.sequence_id == sequence_id else self._cache.load_sequence(video.sequence_id)
            details = {"deployment": deployment, "className": class_name}
            details |= {"reason": describe_question(class_review, question)}
            return build_question(entry, video.video_id, frame) | details
        except FishrayError as error:
            self._errors[deployment] = str(error)
            self._needs[deployment] = replace(self._needs[deployment], question_count=0)
            return None

    def _sum_work(self) -> Json:
        question_count = sum(need.question_count for need in self._needs.values())
        statuses = [need.status for need in self._needs.values()]
        work = {status: statuses.count(status) for status in ("unreviewed", "partial", "confirmed")}
        return work | {"questions": question_count, "seconds": question_count * _SECONDS_PER_QUESTION}

    def _describe_deployment(self, snapshot: ResultsSnapshot, deployment: Deployment, disagreements: dict) -> Json:
        rows, videos = self._rows.get(deployment.name, []), deployment.videos
        need, statuses = (
            self._needs.get(deployment.name),
            {"ok" if video.is_intact else video.status for video in videos},
        )
        need = need or DeploymentNeed.from_rows([])
        compared = [
            disagreements.get((each.sequence_id, get_model_columns(each.chapters)["detect_key"]))
            for each in deployment.counted_sequences
            if each.chapters
        ]
        sequences = sorted(deployment.sequences, key=lambda each: not each.values["counted"])
        return {
            "name": deployment.name,
            "sequences": [
                {"name": each.sequence_id, "isReady": snapshot.is_ready(each.sequence_id)}
                | {"startTime": max(0, -deployment.get_start_s(each))}
                for each in sequences
                if each.sequence_id
            ],
            "videoStatus": "missing" if not statuses else statuses.pop() if len(statuses) == 1 else "partial",
            "error": _describe_error(videos),
            "isCounted": any(row["effort_s"] for row in rows),
            "duration": (deployment.window_s or max(0, deployment.video_end_s)) if videos else 0,
            "counts": [{key: row[key] for key in ("class_name", "max_n")} for row in rows if row["max_n"]],
            "status": need.status,
            "questions": need.question_count,
            "priority": need.priority if need.question_count else 0,
            "disagreement": _sum_disagreements(list(filter(None, compared))) if any(compared) else None,
        }


def _describe_error(videos: list[Video]) -> str | None:
    return next((f"{video.video_id}: {video.error}" for video in videos if video.error), None)


def _group_rows(rows: list[Json], column: str) -> dict[Any, list[Json]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return dict(groups)


def _sum_disagreements(rows: list[Json]) -> Json:
    sums = {name: sum(row[name] for row in rows) for name in DISAGREEMENT_COLUMNS}
    return {"round": rows[0]["round"], "model": rows[0]["model"], "sequences": len(rows), **sums}
