"""The online tracker's compiled loop: retire, predict, match, start and write tracks, once per step."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Floats, Indices, Record, Records, entry_point, kernel
from fishray.tracking.online.association import Embeddings, mark_matched, match_boxes, score_pairs, update_embeddings
from fishray.tracking.online.kalman import estimate_box, init_filter, predict_state, reset_size_velocity, warp_state
from fishray.tracking.online.state import CONFIRMED, DROPPED, UNCONFIRMED
from fishray.tracking.overlaps import add_overlaps, prepare_sweep, read_box, write_box


class CapacityExceededError(Exception):
    """One step has more tracks, boxes or overlapping pairs than the workspace's capacity."""


class DetectionColumns(NamedTuple):
    steps: Indices
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]


class OutputColumns(NamedTuple):
    """Preallocated, with one row per detection."""

    track_ids: Indices
    detection_rows: Indices
    boxes: NDArray[np.float32]


class Workspace(NamedTuple):
    """Scratch arrays, all of one length."""

    tracks: Records
    detections: Records
    sweep: Records
    overlaps: Records
    edges: Records
    columns: Records


@kernel
def _check_capacity(count: int, capacity: int) -> None:
    if count >= capacity:
        raise CapacityExceededError


@kernel
def _retire_tracks(tracks: Records, config: Record, cursor: Record) -> int:
    """Move the surviving tracks to the front, in order; return their count."""
    count = 0
    for index in range(len(tracks)):
        track = tracks[index]
        gap_steps = cursor.step - track.last_step
        is_alive = gap_steps <= config.max_gap_steps and cursor.time - track.last_time <= config.max_gap_time
        if is_alive and (track.status == CONFIRMED or (track.status == UNCONFIRMED and gap_steps == 1)):
            if count < index:
                tracks[count] = track
            count += 1
    return count


@kernel
def _predict_tracks(tracks: Records, warp: NDArray[np.float32], config: Record, cursor: Record) -> None:
    camera_moved = not math.isnan(warp[0, 0])
    for index in range(len(tracks)):
        track = tracks[index]
        if track.last_step < cursor.step - 1:
            reset_size_velocity(track.motion)
        # As in ByteTrack, an unconfirmed track with a single box is not extrapolated.
        if track.status == CONFIRMED or track.last_step > track.first_step:
            predict_state(track.motion, cursor.elapsed)
        if camera_moved:
            warp_state(track.motion, warp)
        estimate_box(track.motion, track.box)


@kernel
def _read_detections(inputs: DetectionColumns, detections: Records, config: Record, cursor: Record) -> int:
    """Equations 9 and 10: load this step's high-score and low-score boxes; return their count."""
    count = 0
    while cursor.next_row < len(inputs.steps) and inputs.steps[cursor.next_row] == cursor.step:
        _check_capacity(count + 1, len(detections))
        detection, row = detections[count], cursor.next_row
        box = detection.box
        read_box(box, inputs.boxes, row)
        detection.row, detection.score, detection.is_matched = row, inputs.scores[row], False
        detection.is_high = detection.score >= config.high_score
        if (detection.is_high or detection.score > config.low_score) and box.x2 > box.x1 and box.y2 > box.y1:
            count += 1
        cursor.next_row += 1
    return count


@kernel
def _find_overlaps(tracks: Records, detections: Records, sweep: Records, overlaps: Records) -> int:
    for index in range(len(detections)):
        sweep[index].box, sweep[index].source_index = detections[index].box, index
    swept = sweep[: len(detections)]
    prepare_sweep(swept, sweep[len(swept)])
    count = 0
    for index in range(len(tracks)):
        count = add_overlaps(tracks[index].box, index, swept, overlaps, count)
    _check_capacity(count, len(overlaps))
    return count


@kernel
def _start_tracks(tracks: Records, count: int, detections: Records, config: Record, cursor: Record) -> int:
    for index in range(len(detections)):
        detection = detections[index]
        if detection.is_high and not detection.is_matched and detection.score >= config.new_track_score:
            _check_capacity(count + 1, len(tracks))
            track = tracks[count]
            track.status, track.track_id, track.first_step = UNCONFIRMED, 0, cursor.step
            init_filter(track.motion, detection.box, config.by_aspect)
            mark_matched(track, detection, config, cursor)
            count += 1
    return count


@kernel
def _find_lost_overlaps(tracks: Records, sweep: Records, overlaps: Records, cursor: Record) -> int:
    lost_count = 0
    for index in range(len(tracks)):
        if tracks[index].status == CONFIRMED and tracks[index].last_step < cursor.step:
            sweep[lost_count].box, sweep[lost_count].source_index = tracks[index].box, index
            lost_count += 1
    lost = sweep[:lost_count]
    prepare_sweep(lost, sweep[lost_count])
    count = 0
    for index in range(len(tracks)):
        if tracks[index].last_step == cursor.step:
            count = add_overlaps(tracks[index].box, index, lost, overlaps, count)
    _check_capacity(count, len(overlaps))
    return count


@kernel
def _drop_duplicates(tracks: Records, overlaps: Records, config: Record) -> None:
    for index in range(len(overlaps)):
        if overlaps[index].weight > config.duplicate_iou:
            active, lost = tracks[overlaps[index].row], tracks[overlaps[index].column]
            younger = lost if active.last_step - active.first_step > lost.last_step - lost.first_step else active
            younger.status = DROPPED


@kernel
def _write_tracks(tracks: Records, output: OutputColumns, cursor: Record) -> None:
    for index in range(len(tracks)):
        track = tracks[index]
        if track.status == CONFIRMED and track.last_step == cursor.step:
            if track.track_id == 0:
                cursor.last_track_id += 1
                track.track_id = cursor.last_track_id
            output.track_ids[cursor.output_count] = track.track_id
            output.detection_rows[cursor.output_count] = track.last_row
            write_box(track.box, output.boxes, cursor.output_count)
            cursor.output_count += 1


@entry_point
def run_engine(
    times: Floats,
    camera_motion: NDArray[np.float32],
    inputs: DetectionColumns,
    embeddings: Embeddings,
    config: Record,
    cursor: Record,
    scratch: Workspace,
    output: OutputColumns,
) -> int:
    """Track a sequence into `output`; return the number of rows written. `cursor` must start as zeros."""
    tracks = scratch.tracks[:0]
    for step in range(len(times)):
        cursor.step, cursor.time, cursor.elapsed = step, times[step], times[step] - cursor.time
        tracks = scratch.tracks[: _retire_tracks(tracks, config, cursor)]
        _predict_tracks(tracks, camera_motion[step], config, cursor)
        detections = scratch.detections[: _read_detections(inputs, scratch.detections, config, cursor)]
        overlaps = scratch.overlaps[: _find_overlaps(tracks, detections, scratch.sweep, scratch.overlaps)]
        score_pairs(overlaps, tracks, detections, embeddings, config)
        match_boxes(tracks, detections, overlaps, scratch.edges, scratch.columns, config, cursor)
        tracks = scratch.tracks[: _start_tracks(scratch.tracks, len(tracks), detections, config, cursor)]
        if config.with_reid:
            update_embeddings(embeddings, tracks, config, cursor)
        overlaps = scratch.overlaps[: _find_lost_overlaps(tracks, scratch.sweep, scratch.overlaps, cursor)]
        _drop_duplicates(tracks, overlaps, config)
        _write_tracks(tracks, output, cursor)
    return cursor.output_count
