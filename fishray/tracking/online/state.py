"""Record dtypes of the online engine."""

import numpy as np

from fishray.jit import make_record_dtype
from fishray.tracking.online.kalman import FILTER
from fishray.tracking.overlaps import BOX

# A track's status.
UNCONFIRMED = 0
CONFIRMED = 1
DROPPED = 2

# TrackerSettings in the engine's units. Times are in median steps.
ENGINE_CONFIG = make_record_dtype(
    high_score=np.float32,  # the dtype of the scores, so that a score of 0.1 equals a threshold of 0.1
    low_score=np.float32,
    new_track_score=np.float32,
    fuse_score=np.bool_,
    match_cost_limit=np.float64,
    confirm_cost_limit=np.float64,
    confirm_steps=np.int64,
    recovery_min_iou=np.float64,
    recover_lost_tracks=np.bool_,
    max_gap_time=np.float64,
    max_gap_steps=np.float64,
    duplicate_iou=np.float64,
    by_aspect=np.bool_,
    tdr_weight=np.float64,
    tdr_cost_margin=np.float64,
    tdr_min_sizes_per_step=np.float64,
    tdr_min_age_steps=np.int64,
    with_reid=np.bool_,
    reid_min_iou=np.float64,
    reid_min_similarity=np.float64,
    reid_momentum=np.float64,
)

# The engine's position in the sequence.
CURSOR = make_record_dtype(
    step=np.int64,
    time=np.float64,
    elapsed=np.float64,  # since the previous step
    next_row=np.int64,  # the first detection not yet read
    output_count=np.int64,  # boxes written so far
    last_track_id=np.int64,
)

# For TDR: the edges of one track or detection that are within `tdr_cost_margin` of its best edge.
CANDIDATES = make_record_dtype(best_weight=np.float64, count=np.int64)

TRACK = make_record_dtype(
    motion=FILTER,
    box=BOX,  # the filter's estimate
    status=np.int64,
    track_id=np.int64,  # 0 until first written, so that ids are consecutive
    first_step=np.int64,
    last_step=np.int64,  # the `last_` fields describe the most recent match
    last_time=np.float64,
    last_row=np.int64,
    embedding_row=np.int64,  # in `Embeddings.tracks`
    candidates=CANDIDATES,
)

DETECTION = make_record_dtype(
    box=BOX, score=np.float64, row=np.int64, is_high=np.bool_, is_matched=np.bool_, candidates=CANDIDATES
)
