"""The online tracker: converts columns and settings for the compiled engine, and its output to `Tracks`."""

import numpy as np

from fishray.errors import FishrayError
from fishray.jit import Record, to_read_only
from fishray.tracking.assignment import COLUMN, EDGE
from fishray.tracking.columns import SequenceDetections, Tracks, assign_track_classes
from fishray.tracking.online.association import Embeddings
from fishray.tracking.online.engine import CapacityExceededError, DetectionColumns, OutputColumns, Workspace, run_engine
from fishray.tracking.online.state import CURSOR, DETECTION, ENGINE_CONFIG, TRACK
from fishray.tracking.overlaps import SWEPT_BOX
from fishray.tracking.settings import TrackerSettings

# Compiled code cannot allocate, so a sequence that exceeds one workspace is restarted with the next size.
WORKSPACE_SIZES = (4_000, 100_000, 1_000_000)
# `lost_lifetime_s` starts at the first missed step, and the track is retired after the first step past it.
GRACE_STEPS = 2


def track_online(detections: SequenceDetections, settings: TrackerSettings) -> Tracks:
    """Return the filtered boxes of confirmed tracks, in the steps where they matched a detection."""
    if len(detections.steps) == 0:
        return Tracks.make_empty()
    for size in WORKSPACE_SIZES:
        try:
            return _track_in_workspace(_allocate_workspace(size), detections, settings)
        except CapacityExceededError:
            continue
    raise FishrayError(
        f"one frame holds over {WORKSPACE_SIZES[-1]:,} tracks or overlapping pairs of boxes, which is the "
        "tracker's limit; suppress duplicate detections, or raise low_score and high_score"
    )


def compute_median_step_s(detections: SequenceDetections) -> float:
    """Return `detections.step_s` if it is set, else the median time between analysed frames."""
    times_s = detections.times_s
    if detections.step_s or len(times_s) < 2:
        return detections.step_s or 1.0
    return float(np.sort(np.diff(times_s))[(len(times_s) - 2) // 2])


def _track_in_workspace(workspace: Workspace, detections: SequenceDetections, settings: TrackerSettings) -> Tracks:
    step_s = compute_median_step_s(detections)
    steps, boxes, scores = detections.steps, detections.boxes, detections.scores
    inputs = DetectionColumns(to_read_only(steps), to_read_only(boxes), to_read_only(scores))
    output = OutputColumns(*map(np.empty_like, (steps, steps, boxes)))
    count = run_engine(
        (detections.times_s - detections.times_s[0]) / step_s,
        to_read_only(detections.camera_motion),
        inputs,
        _allocate_embeddings(detections, settings, len(workspace.tracks)),
        _build_config(settings, step_s),
        np.zeros(1, CURSOR)[0],
        workspace,
        output,
    )
    track_ids, rows, boxes = output.track_ids[:count], output.detection_rows[:count], output.boxes[:count]
    class_ids = assign_track_classes(track_ids, detections.class_ids[rows], detections.scores[rows])
    return Tracks(detections.steps[rows], track_ids, rows, boxes, class_ids)


def _allocate_workspace(size: int) -> Workspace:
    return Workspace(*(np.empty(size, dtype) for dtype in (TRACK, DETECTION, SWEPT_BOX, EDGE, EDGE, COLUMN)))


def _allocate_embeddings(detections: SequenceDetections, settings: TrackerSettings, max_tracks: int) -> Embeddings:
    embeddings = detections.require_embeddings() if settings.with_reid else np.empty((0, 0), np.float32)
    return Embeddings(to_read_only(embeddings), np.empty_like(embeddings[:max_tracks]))


def _build_config(settings: TrackerSettings, step_s: float) -> Record:
    lifetime_steps = settings.lost_lifetime_steps
    # Adding half a step rounds to the nearest frame despite timestamp jitter.
    max_gap_time = settings.lost_lifetime_s / step_s + GRACE_STEPS + 0.5
    values = dict(
        settings,
        by_aspect=settings.box_model == "aspect-height",
        max_gap_time=max_gap_time if lifetime_steps is None else np.inf,
        # ultralytics' `track_buffer` is the number of missed steps that a track survives, and at least 1.
        max_gap_steps=np.inf if lifetime_steps is None else max(lifetime_steps, 1) + 1,
    )
    return np.array([tuple(values[name] for name in ENGINE_CONFIG.names or ())], ENGINE_CONFIG)[0]
