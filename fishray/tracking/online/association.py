"""Association of tracks with detections in one step: three rounds, with appearance and direction (TDR) costs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Record, Records, kernel
from fishray.tracking.assignment import is_selected, set_edge, solve_edges
from fishray.tracking.online.kalman import correct_state, estimate_box
from fishray.tracking.online.state import CONFIRMED, UNCONFIRMED
from fishray.tracking.overlaps import compute_area

Vectors = NDArray[np.float32]  # one per row; all zeros if missing

# A penalized edge keeps at least this fraction of its weight: TDR reorders edges and never removes one.
MIN_WEIGHT_FRACTION = 1e-6

# The rounds, in order.
MATCH = 0  # confirmed tracks, active or lost, with high-score boxes
RECOVER = 1  # the remaining confirmed tracks with low-score boxes: SLR, or ByteTrack's second association
CONFIRM = 2  # unconfirmed tracks with the remaining high-score boxes
ROUND_COUNT = 3

FORBIDDEN = -1.0


class Embeddings(NamedTuple):
    detections: Vectors  # by detection row
    tracks: Vectors  # moving averages, by `track.embedding_row`


@kernel
def compute_dot_product(first: Vectors, first_row: int, second: Vectors, second_row: int) -> float:
    total = 0.0
    for axis in range(first.shape[1]):
        total += first[first_row, axis] * second[second_row, axis]
    return total


@kernel
def score_pairs(
    overlaps: Records, tracks: Records, detections: Records, embeddings: Embeddings, config: Record
) -> None:
    """Replace the IoU of each pair with a high-score box by 1 − cost. Appearance can only lower a cost."""
    for index in range(len(overlaps)):
        pair = overlaps[index]
        iou, detection = pair.weight, detections[pair.column]
        if detection.is_high and config.fuse_score:
            pair.weight = iou * detection.score
        if config.with_reid and detection.is_high and iou >= config.reid_min_iou:
            pair.weight = max(pair.weight, _compute_similarity(embeddings, tracks[pair.row], detection, config))


@kernel
def match_boxes(
    tracks: Records,
    detections: Records,
    overlaps: Records,
    edges: Records,
    columns: Records,
    config: Record,
    cursor: Record,
) -> None:
    """Update each track with its assigned detection. `edges` and `columns` are scratch arrays."""
    for matching_round in range(ROUND_COUNT):
        allowed = edges[: _collect_edges(matching_round, tracks, detections, overlaps, edges, config, cursor)]
        if matching_round == MATCH and config.tdr_weight > 0:
            _rerank_by_direction(allowed, tracks, detections, config, cursor)
        solve_edges(allowed, columns)
        for index in range(len(allowed)):
            if is_selected(allowed, columns, index):
                track, detection = tracks[allowed[index].row], detections[allowed[index].column]
                correct_state(track.motion, detection.box)
                mark_matched(track, detection, config, cursor)


@kernel
def mark_matched(track: Record, detection: Record, config: Record, cursor: Record) -> None:
    estimate_box(track.motion, track.box)
    track.last_step, track.last_time, track.last_row = cursor.step, cursor.time, detection.row
    detection.is_matched = True
    # Tracks that start in step 0 are confirmed at once: no earlier frame could have confirmed them.
    if cursor.step - track.first_step + 1 >= config.confirm_steps or cursor.step == 0:
        track.status = CONFIRMED


@kernel
def update_embeddings(embeddings: Embeddings, tracks: Records, config: Record, cursor: Record) -> None:
    """Compact and update the mean embeddings. Tracks only move to lower indices, so no live row is overwritten."""
    means = embeddings.tracks
    for index in range(len(tracks)):
        track = tracks[index]
        for axis in range(means.shape[1]):
            means[index, axis] = 0.0 if track.first_step == cursor.step else means[track.embedding_row, axis]
        track.embedding_row = index
        if track.last_step == cursor.step:
            _update_mean(means, index, embeddings.detections, track.last_row, config.reid_momentum)


@kernel
def _compute_similarity(embeddings: Embeddings, track: Record, detection: Record, config: Record) -> float:
    """Return (1 + cosine) / 2, or 0 if that is below `reid_min_similarity` or an embedding is missing."""
    cosine = compute_dot_product(embeddings.tracks, track.embedding_row, embeddings.detections, detection.row)
    similarity = (1 + min(cosine, 1.0)) / 2
    has_embeddings = cosine != 0
    return similarity if has_embeddings and similarity >= config.reid_min_similarity else 0.0


@kernel
def _update_mean(means: Vectors, mean_row: int, embeddings: Vectors, row: int, momentum: float) -> None:
    for axis in range(means.shape[1]):
        means[mean_row, axis] = momentum * means[mean_row, axis] + (1 - momentum) * embeddings[row, axis]
    length = math.sqrt(compute_dot_product(means, mean_row, means, mean_row))
    if length > 0:
        for axis in range(means.shape[1]):
            means[mean_row, axis] /= length


@kernel
def _collect_edges(
    matching_round: int,
    tracks: Records,
    detections: Records,
    overlaps: Records,
    edges: Records,
    config: Record,
    cursor: Record,
) -> int:
    count = 0
    for index in range(len(overlaps)):
        pair = overlaps[index]
        track, detection = tracks[pair.row], detections[pair.column]
        if track.last_step < cursor.step and not detection.is_matched:
            weight = _compute_weight(matching_round, track, detection, pair.weight, config, cursor)
            if weight >= 0:
                set_edge(edges, count, pair.row, pair.column, weight)
                count += 1
    return count


@kernel
def _compute_weight(
    matching_round: int, track: Record, detection: Record, affinity: float, config: Record, cursor: Record
) -> float:
    """Return the pair's margin to the round's limit; negative if it cannot be matched in this round."""
    if detection.is_high:
        cost = 1 - affinity
        if matching_round == MATCH and track.status == CONFIRMED:
            return config.match_cost_limit - cost
        if matching_round == CONFIRM and track.status == UNCONFIRMED:
            return config.confirm_cost_limit - cost
    elif matching_round == RECOVER and track.status == CONFIRMED:
        is_lost = track.last_step < cursor.step - 1
        if config.recover_lost_tracks or not is_lost:
            return affinity - config.recovery_min_iou  # equation 11
    return FORBIDDEN


@kernel
def _rerank_by_direction(edges: Records, tracks: Records, detections: Records, config: Record, cursor: Record) -> None:
    _count_candidates(edges, tracks, detections, config.tdr_cost_margin)
    for index in range(len(edges)):
        edge = edges[index]
        track, detection = tracks[edge.row], detections[edge.column]
        if (
            _is_ambiguous(track.candidates, edge.weight, config.tdr_cost_margin)
            and _is_ambiguous(detection.candidates, edge.weight, config.tdr_cost_margin)
            and _has_direction(track, config, cursor)
        ):
            penalty = config.tdr_weight * _compute_reversal(track, detection.box, cursor)  # equation 13
            edge.weight = max(edge.weight - penalty, edge.weight * MIN_WEIGHT_FRACTION)


@kernel
def _count_candidates(edges: Records, tracks: Records, detections: Records, margin: float) -> None:
    """Find each track's and each detection's best weight, and count the edges within `margin` of it."""
    for index in range(len(edges)):
        for candidates in (tracks[edges[index].row].candidates, detections[edges[index].column].candidates):
            candidates.best_weight, candidates.count = 0.0, 0
    for index in range(len(edges)):
        for candidates in (tracks[edges[index].row].candidates, detections[edges[index].column].candidates):
            candidates.best_weight = max(candidates.best_weight, edges[index].weight)
    for index in range(len(edges)):
        for candidates in (tracks[edges[index].row].candidates, detections[edges[index].column].candidates):
            candidates.count += _is_candidate(candidates, edges[index].weight, margin)


@kernel
def _is_candidate(candidates: Record, weight: float, margin: float) -> bool:
    return candidates.best_weight - weight <= margin  # equation 16


@kernel
def _is_ambiguous(candidates: Record, weight: float, margin: float) -> bool:
    return candidates.count > 1 and _is_candidate(candidates, weight, margin)


@kernel
def _has_direction(track: Record, config: Record, cursor: Record) -> bool:
    is_mature = cursor.step - track.first_step >= config.tdr_min_age_steps  # equation 14
    speed = math.hypot(track.motion.x.velocity, track.motion.y.velocity)
    return is_mature and speed >= config.tdr_min_sizes_per_step * math.sqrt(compute_area(track.box))  # equation 15


@kernel
def _compute_reversal(track: Record, box: Record, cursor: Record) -> float:
    """Equation 12: 0 if `box` lies straight ahead of the track's last matched position, 1 if straight behind."""
    x, y = track.motion.x, track.motion.y
    elapsed = cursor.time - track.last_time
    move_x = (box.x1 + box.x2) / 2 - (x.value - elapsed * x.velocity)
    move_y = (box.y1 + box.y2) / 2 - (y.value - elapsed * y.velocity)
    lengths = math.hypot(move_x, move_y) * math.hypot(x.velocity, y.velocity)
    cosine = (move_x * x.velocity + move_y * y.velocity) / lengths if lengths > 0 else 0.0
    return (1 - cosine) / 2
