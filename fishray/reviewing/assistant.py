"""Labelling with a promptable model: a click gives a box, and a background job follows it. Neither stores an edit."""

import itertools
import threading
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fishray.corrections.box_table import decode_frame_keys
from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.reviewing.editing.boxes import find_follow_limit
from fishray.reviewing.frame_cache import DecoderPool
from fishray.reviewing.responses import Json
from fishray.reviewing.sequence import ReviewSequence

if TYPE_CHECKING:
    from fishray.segmentation.segmenter import Segmenter

_MAX_FOLLOW_FPS = 10
_MAX_FOLLOW_S = 60  # of video; this also ends the job of a page that was closed


@dataclass
class FollowJob:
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    cancel_event: threading.Event = field(default_factory=threading.Event)
    boxes: dict[int, list[float]] = field(default_factory=dict)  # by step
    error: str | None = None
    is_running: bool = True

    def to_json(self) -> Json:
        is_running = self.is_running  # Read first, so that a finished job reports all its boxes.
        return {"job": self.name, "isRunning": is_running, "boxes": self.boxes.copy(), "error": self.error}


class LabellingAssistant:
    """Runs one job at a time, since a job uses all cores."""

    def __init__(self, results: Results) -> None:
        self._decoders, self._lock = DecoderPool(results), threading.Lock()
        self._job = FollowJob(is_running=False)

    def segment_point(self, sequence: ReviewSequence, step: int, point: tuple[float, float]) -> list[float] | None:
        pixels = self._decoders.read_image(sequence, step)
        box = self._get_segmenter().segment_point(pixels, point)
        return None if box is None else box.astype(float).tolist()

    def start_job(self, sequence: ReviewSequence, track: int, step: int) -> FollowJob:
        """Follow `track` from its box at `step`. A job that is still running is cancelled."""
        rows, index = sequence.corrected.rows, sequence.frame_index
        boxes = rows.boxes[
            rows.is_animal & (rows.track_ids == track) & np.isin(rows.frame_keys, index.frame_keys[step:][:1])
        ]
        if not len(boxes):
            raise UsageError(f"track {track} has no box in this frame")
        if not (steps := _select_steps(sequence, step, find_follow_limit(sequence.corrected, track, step))):
            raise UsageError(f"track {track} cannot be followed: the video ends, or its next frame is already labelled")
        self._job.cancel_event.set()
        job = self._job = FollowJob()
        threading.Thread(target=self._run_job, args=(job, sequence, step, boxes[0], steps), daemon=True).start()
        return job

    def get_job(self, name: str) -> FollowJob:
        if name != self._job.name:
            raise UsageError("following was stopped, because another page started it or the server was restarted")
        return self._job

    def _run_job(self, job: FollowJob, sequence: ReviewSequence, first: int, box: np.ndarray, steps: list[int]) -> None:
        try:
            from fishray.segmentation.following import follow_box

            pixels = self._decoders.read_image(sequence, first)
            frames = ((step, self._decoders.read_image(sequence, step)) for step in steps)
            for step, followed in follow_box(self._get_segmenter(), pixels, box, frames, job.cancel_event):
                job.boxes[step] = followed.astype(float).tolist()
        except Exception as error:  # The thread has no caller, so the page reports it.
            job.error = str(error) if isinstance(error, FishrayError) else f"{type(error).__name__}: {error}"
        finally:
            job.is_running = False

    def _get_segmenter(self) -> "Segmenter":
        with self._lock:
            return self._segmenter

    @cached_property
    def _segmenter(self) -> "Segmenter":
        from fishray.segmentation.segmenter import Segmenter  # torch and transformers take seconds to import

        return Segmenter()


def _select_steps(sequence: ReviewSequence, first: int, stop: int) -> list[int]:
    """Return steps between `first` and `stop`, at up to `_MAX_FOLLOW_FPS`, while the frame size is constant."""
    index = sequence.frame_index
    elapsed_s = index.sequence_times_s[first:stop] - index.sequence_times_s[first]
    steps = first + np.unique(np.floor(elapsed_s[elapsed_s <= _MAX_FOLLOW_S] * _MAX_FOLLOW_FPS + 0.05), True)[1]
    sizes = [
        (sequence.chapters[n].width, sequence.chapters[n].height) for n in decode_frame_keys(index.frame_keys[steps])[0]
    ]
    return steps[1 : len(list(itertools.takewhile(sizes[0].__eq__, sizes)))].tolist()
