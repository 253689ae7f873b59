"""The tables of a results directory. `schemas/` and docs/tables.md are generated from this file."""

import pyarrow as pa

SHARED_TABLES = ("counts", "crossings", "groups")  # one file for all deployments
EDITED_FRAMES = "edited_frames"  # metadata key of `corrected_tracks`: the edited frame ranges, by video
STATIC_TRACK_IDS = "static_track_ids"  # metadata key of `tracks`
NOT_AN_ANIMAL = "not an animal"  # the class in `track_classes` that deleted tracks teach

ALL_ANIMALS = "all animals"  # stands for the total over classes in estimates and scores; no table stores it

FORMAT_VERSION = 2

BOX_COLUMNS = ("x1", "y1", "x2", "y2")
MOTION_COLUMNS = ("motion_xx", "motion_xy", "motion_dx", "motion_yx", "motion_yy", "motion_dy")  # 2 × 3, row-major


def _make_column(name: str, data_type: pa.DataType, description: str) -> pa.Field:
    return pa.field(name, data_type, metadata={"description": description})


def _make_table(description: str, *columns: pa.Field) -> pa.Schema:
    return pa.schema(columns, metadata={"description": description})


_VIDEO_ID = _make_column("video_id", pa.string(), "The file's path relative to the archive's root.")
_SEQUENCE_ID = _make_column("sequence_id", pa.string(), "The recording's directory and name, without chapter number.")
_DEPLOYMENT = _make_column("deployment", pa.string(), "The sampling unit that is counted.")
_TRACK_ID = _make_column(
    "track_id", pa.int64(), "Numbered from 1 within the sequence, in order of appearance; scenery comes last."
)
_CLASS_NAME = _make_column("class_name", pa.string(), "The model's class; a track has one for all its boxes.")
_FRAME_COLUMNS = (
    _VIDEO_ID,
    _make_column("frame", pa.int64(), "Index of the frame in its file, in timestamp order, from 0."),
    _make_column("time_s", pa.float64(), "Time since the file's first frame."),
)
_BOX_COLUMNS = tuple(
    _make_column(name, pa.float32(), f"{edge} edge, in pixels of the frame as displayed.")
    for name, edge in zip(BOX_COLUMNS, ("Left", "Top", "Right", "Bottom"), strict=True)
)
_MOTION_DESCRIPTIONS = (
    "Camera motion since the previous analysed frame: a stationary point at x, y moves to "
    "xx·x + xy·y + dx, yx·x + yy·y + dy. NULL if unknown.",
    *["See `motion_xx`."] * 5,
)
_WINDOW_TIME = _make_column("window_time_s", pa.float64(), "Time since the start of the counting window.")
_MAX_N = _make_column("max_n", pa.int64(), "Maximum animals in one frame, excluding interpolated boxes.")
_MAX_N_EVIDENCE = (
    _make_column("max_n_time_s", pa.float64(), "Window time of the first such frame; NULL if none were seen."),
    _make_column("max_n_video_id", pa.string(), "That frame's file."),
    _make_column("max_n_frame", pa.int64(), "That frame's number in its file."),
    _make_column("max_n_video_time_s", pa.float64(), "That frame's time in its file, as a player shows it."),
)
_MEAN_COUNT = _make_column("mean_count", pa.float64(), "Time-weighted mean animals per frame; NULL from EventMeasure.")
_TRACK_COUNT = _make_column(
    "track_count", pa.int64(), "Distinct tracks; an animal that returns counts again. NULL without identities."
)
_UNNAMED_COUNT = _make_column(
    "unnamed_track_count",
    pa.int64(),
    "Unnamed tracks that could be this class; if there are any, a count of 0 is NULL. NULL without a class list.",
)
_EFFORT = _make_column("effort_s", pa.float64(), "The duration that was analysed or labelled.")
_SOURCE = _make_column("source", pa.string(), "The counted table, `tracks` or `labels`; one per deployment.")
_TELEMETRY_COLUMNS = (
    _make_column("recorded_at", pa.string(), "The drone's timestamp, in ISO 8601 without a time zone."),
    _make_column("latitude", pa.float64(), "The drone's latitude, in degrees north."),
    _make_column("longitude", pa.float64(), "The drone's longitude, in degrees east."),
    _make_column("height_m", pa.float64(), "The drone's height above its take-off point."),
    _make_column("altitude_m", pa.float64(), "The drone's estimate of its altitude above sea level."),
)

SCHEMAS: dict[str, pa.Schema] = {
    "videos": _make_table(
        "One row per file.",
        _VIDEO_ID,
        _SEQUENCE_ID,
        _make_column("chapter", pa.int64(), "The file's position in the sequence, from 1."),
        _make_column("path", pa.string(), "The file's last known path."),
        _make_column("offset_s", pa.float64(), "Start time in the sequence; estimated after a missing chapter."),
        _make_column(
            "status",
            pa.string(),
            "`ok`, `partial`, `failed`, `pending` until a run finishes it, or `skipped` if no deployment counts it.",
        ),
        _make_column("error", pa.string(), "The cause of a `partial` or `failed` status."),
        _make_column("retry", pa.bool_(), "True if the error was not caused by the file; the next run retries."),
        _make_column("width", pa.int64(), "In pixels, as displayed."),
        _make_column("height", pa.int64(), "In pixels, as displayed."),
        _make_column("fps", pa.float64(), "Mean frame rate."),
        _make_column("duration_s", pa.float64(), "From the first frame to the end of the last."),
        _make_column("frames_expected", pa.int64(), "Number of frames in the file."),
        _make_column("frames_decoded", pa.int64(), "Frames without a decoding error; only needed frames are checked."),
        _make_column("frames_analysed", pa.int64(), "Frames processed by the detector."),
        _make_column(
            "model", pa.string(), "The model's name or path; `@` and a digest follow if other weights had it."
        ),
        _make_column("class_names", pa.list_(pa.string()), "The classes that the model can detect."),
        _make_column("size_bytes", pa.int64(), "The file's size."),
        _make_column("file_stamp", pa.string(), "The file's modification time or ETag."),
        _make_column("content_hash", pa.string(), "Digest of the file's size, head and tail."),
        _make_column("content_samples", pa.list_(pa.string()), "Digests of a few blocks, to recognise a grown file."),
        _make_column("detect_key", pa.string(), "Digest of the model's weights and the detection settings."),
        _make_column(
            "update_status",
            pa.string(),
            "Why the results stand although they are out of date: `pending`, `failed`, `unreadable` or `conflict`.",
        ),
        _make_column("update_error", pa.string(), "The cause of that `update_status`."),
        _make_column("creation_time", pa.string(), "From the header, or empty. Read only where it can join files."),
        _make_column("timecode", pa.string(), "The first frame's timecode, or empty. Read with `creation_time`."),
        _make_column(
            "index_version",
            pa.int64(),
            "The rules that number and orient the frames: 2, or NULL for releases up to 0.2.0 and for imports.",
        ),
        _make_column("analysed_start_s", pa.float64(), "Earlier frames are outside every window; NULL if none are."),
        _make_column("analysed_end_s", pa.float64(), "Later frames are outside every window; NULL if none are."),
    ),
    "frames": _make_table(
        "One row per analysed frame, with or without animals.",
        *_FRAME_COLUMNS,
        _make_column("weight_s", pa.float64(), "The duration that the frame represents."),
        *(
            _make_column(name, pa.float32(), text)
            for name, text in zip(MOTION_COLUMNS, _MOTION_DESCRIPTIONS, strict=True)
        ),
    ),
    "detections": _make_table(
        "One row per detection, including those with low scores.",
        *_FRAME_COLUMNS,
        _make_column("detection_index", pa.int64(), "Index within the frame, from 0, by descending score."),
        *_BOX_COLUMNS,
        _make_column("score", pa.float32(), "The model's confidence, from 0 to 1."),
        _CLASS_NAME,
    ),
    "embeddings": _make_table(
        "With `detect.reid_model`, one row per detection that scores `detect.reid_min_score` or more.",
        _VIDEO_ID,
        _FRAME_COLUMNS[1],
        _make_column("detection_index", pa.int64(), "The detection's index within the frame."),
        _make_column("embedding", pa.list_(pa.float16()), "The appearance embedding, a unit vector."),
    ),
    "tracks": _make_table(
        "One row per box of a track, including the scenery that `track_summaries.static` marks.",
        _SEQUENCE_ID,
        _TRACK_ID,
        _make_column("sequence_time_s", pa.float64(), "Time since the start of the sequence."),
        *_FRAME_COLUMNS,
        _make_column("detection_index", pa.int64(), "The index of the box's detection; NULL if interpolated."),
        *_BOX_COLUMNS,
        _make_column("score", pa.float32(), "That detection's score; NULL if interpolated."),
        _CLASS_NAME,
        _make_column("interpolated", pa.bool_(), "True if the box fills a gap in which there was no detection."),
    ),
    "corrected_tracks": _make_table(
        "One row per box of a sequence that has edits from `fishray review`. It is counted instead of `tracks`.",
        _SEQUENCE_ID,
        _make_column("track_id", pa.int64(), "The id shown in review; re-tracking keeps a corrected track's id."),
        _make_column("sequence_time_s", pa.float64(), "Time since the start of the sequence."),
        *_FRAME_COLUMNS,
        *_BOX_COLUMNS,
        _make_column("score", pa.float32(), "The model's confidence; NULL if the box is not a detection."),
        _make_column("class_name", pa.string(), "The model's class, or the class that a reviewer assigned."),
        _make_column("interpolated", pa.bool_(), "True for a tracker's interpolated box in an unreviewed frame."),
        _make_column("reviewed", pa.bool_(), "True if a reviewer drew or confirmed the box."),
    ),
    "track_summaries": _make_table(
        "One row per track.",
        _SEQUENCE_ID,
        _TRACK_ID,
        _CLASS_NAME,
        _make_column("start_s", pa.float64(), "Sequence time of its first box."),
        _make_column("end_s", pa.float64(), "Sequence time of its last box."),
        _make_column("boxes", pa.int64(), "Number of boxes, excluding interpolated ones."),
        _make_column("mean_score", pa.float64(), "Mean score of those boxes."),
        _make_column("speed", pa.float64(), "Pixels per second, straight from first to last box; NULL for one box."),
        _make_column("heading", pa.float64(), "Direction from first to last box, in degrees: 0 is up, 90 is right."),
        _make_column("static", pa.bool_(), "True for scenery, which is not counted unless a reviewer accepts it."),
    ),
    "track_classes": _make_table(
        "With a [class list](species.md), one row per track of `counted_tracks` or classified as no animal.",
        _SEQUENCE_ID,
        _make_column(
            "track_id", pa.int64(), "The id in `corrected_tracks` if the sequence has edits, else in `tracks`."
        ),
        _make_column("class_name", pa.string(), "A class, a genus or family, or `not an animal`; NULL if unnamed."),
        _make_column("probability", pa.float64(), "The classifier's, calibrated; 1 for a person's name, else NULL."),
        _make_column("source", pa.string(), "`review` if a person named the track, else `model`."),
        _make_column(
            "candidates",
            pa.list_(pa.string()),
            "The classes that an unnamed track, genus or family could be, likeliest first; NULL if it could be any.",
        ),
    ),
    "labels": _make_table(
        "One row per ground-truth box or point, imported or in a reviewed frame. Runs never change them.",
        _SEQUENCE_ID,
        _make_column("track_id", pa.int64(), "The animal's identity within the sequence; NULL if not given."),
        _make_column("sequence_time_s", pa.float64(), "Time since the start of the sequence."),
        *_FRAME_COLUMNS,
        _make_column("detection_index", pa.int64(), "The detection that the label confirms; NULL if none."),
        *_BOX_COLUMNS,
        _make_column("score", pa.float32(), "That detection's score; NULL if none."),
        _make_column("class_name", pa.string(), "The animal's class; NULL if not given."),
        _make_column("interpolated", pa.bool_(), "True if the box is interpolated between two drawn boxes."),
        _make_column("count", pa.int64(), "Number of animals: 1, unless a point represents several."),
        _make_column("ignore", pa.bool_(), "True if the box is excluded from scoring."),
        _make_column("source", pa.string(), "The label's origin: review, or an import format."),
    ),
    "label_ranges": _make_table(
        "One row per fully labelled frame range. A frame in a range without labels has no animals.",
        _VIDEO_ID,
        _make_column("start_frame", pa.int64(), "The range's first frame."),
        _make_column("stop_frame", pa.int64(), "The first frame after the range."),
    ),
    "disagreements": _make_table(
        "One row per reviewed sequence and model: its tracks compared with the reviewed frames. "
        "A model's rows are kept when another model replaces it.",
        _SEQUENCE_ID,
        _make_column("round", pa.int64(), "Numbers the directory's models from 1, in order of comparison."),
        _make_column(
            "model", pa.string(), "The model's name or path; `@` and a digest follow if other weights had it."
        ),
        _make_column("detect_key", pa.string(), "Digest of the model's weights and the detection settings."),
        _make_column("frames", pa.int64(), "Frames that were both reviewed and analysed."),
        _make_column("differing_frames", pa.int64(), "Frames with any of the four error types below."),
        _make_column("labels", pa.int64(), "Number of labelled boxes in the compared frames."),
        _make_column("missed", pa.int64(), "False negatives: labels that no tracked box matches at IoU 0.5."),
        _make_column("false_boxes", pa.int64(), "False positives: tracked boxes that match no label."),
        _make_column("wrong_classes", pa.int64(), "Matched boxes whose class differs from the label's."),
        _make_column("id_switches", pa.int64(), "Identity switches: an animal changes from one track to another."),
    ),
    "telemetry": _make_table(
        "One row per subtitle of a DJI `.SRT` file next to a video.",
        _VIDEO_ID,
        _make_column("time_s", pa.float64(), "Time since the file's first frame."),
        *_TELEMETRY_COLUMNS,
    ),
    "deployments": _make_table(
        "One row per sequence of a deployment. The sheet's other columns follow those listed here.",
        _DEPLOYMENT,
        _make_column("sequence_id", pa.string(), "The recording; NULL if the sheet names a missing file."),
        _make_column("camera", pa.string(), "The camera's name; NULL if the deployment has one camera."),
        _make_column("counted", pa.bool_(), "True for the one camera of a rig that is counted."),
        _make_column("offset_s", pa.float64(), "The sequence's start time in its camera's video of the deployment."),
        _make_column("window_start_s", pa.float64(), "Window time is `offset_s + sequence_time_s - window_start_s`."),
        _make_column(
            "window_end_s", pa.float64(), "The window's end time in that video; NULL is the end of the video."
        ),
        _make_column("site", pa.string(), "From the sheet."),
        _make_column("latitude", pa.float64(), "From the sheet, in degrees north."),
        _make_column("longitude", pa.float64(), "From the sheet, in degrees east."),
        _make_column("depth_m", pa.float64(), "From the sheet."),
        _make_column("date", pa.string(), "From the sheet, as YYYY-MM-DD."),
        _make_column("time", pa.string(), "From the sheet, as HH:MM:SS, with the offset from UTC if it gave one."),
        _make_column("ignore_regions", pa.string(), "Rectangles in which nothing is counted: `x1 y1 x2 y2; …`."),
        _make_column("line", pa.string(), "The line whose crossings are counted."),
        _make_column("missing_chapters", pa.list_(pa.int64()), "Chapters with no file, even a probable last one."),
        _make_column("tracks_key", pa.string(), "Digest of the inputs of tracking; NULL while stale."),
        _make_column("counts_key", pa.string(), "Digest of the inputs of counting; NULL while stale."),
    ),
    "counts": _make_table(
        "One row per deployment and class. 0 means analysed with no animals; NULL means not analysed, or not known.",
        _DEPLOYMENT,
        _CLASS_NAME,
        _MAX_N,
        *_MAX_N_EVIDENCE,
        _make_column(
            "max_n_track_ids", pa.list_(pa.int64()), "The tracks counted in that frame; see `corrected_tracks`."
        ),
        _MEAN_COUNT,
        _make_column("first_seen_s", pa.float64(), "Window time of the first sighting; NULL if none."),
        _TRACK_COUNT,
        _UNNAMED_COUNT,
        _make_column("crossings_forward", pa.int64(), "Tracks crossing the line rightwards or down; NULL if no line."),
        _make_column("crossings_backward", pa.int64(), "Tracks crossing the line leftwards or up."),
        _EFFORT,
        _make_column("complete", pa.bool_(), "True if the entire window was analysed or labelled."),
        _make_column("reviewed", pa.bool_(), "True if the counts come from labels or include review corrections."),
        _make_column("review_status", pa.string(), "`unreviewed`, `partial`, or `confirmed` once MaxN is settled."),
        _make_column("open_questions", pa.int64(), "Frames that the review queue still expects to ask about."),
        _make_column("review_priority", pa.float64(), "The next question's expected change in MaxN per second."),
        _SOURCE,
        _make_column("model", pa.string(), "`videos.model` of the counted videos, comma-separated; NULL for labels."),
        _make_column("detect_key", pa.string(), "Their `videos.detect_key`, which also differs with the settings."),
    ),
    "frame_counts": _make_table(
        "One row per frame and class with a count above 0. The window's other `frames` have a count of 0.",
        _DEPLOYMENT,
        _CLASS_NAME,
        *_FRAME_COLUMNS,
        _WINDOW_TIME,
        _make_column("count", pa.int64(), "Number of animals in the frame."),
    ),
    "time_bins": _make_table(
        "One row per deployment, class and interval of `count.bin_s` seconds. NULL means not analysed.",
        _DEPLOYMENT,
        _CLASS_NAME,
        _make_column("start_s", pa.float64(), "Window time of the bin's start."),
        _make_column("end_s", pa.float64(), "Window time of its end; the last bin may be short."),
        _MAX_N,
        _MEAN_COUNT,
        _TRACK_COUNT,
        _UNNAMED_COUNT,
        _EFFORT,
    ),
    "crossings": _make_table(
        "One row per track that crossed its deployment's line and did not return.",
        _DEPLOYMENT,
        _CLASS_NAME,
        _SEQUENCE_ID,
        _TRACK_ID,
        _make_column("direction", pa.string(), "`right` or `left`; `down` or `up` for a mostly horizontal line."),
        *_FRAME_COLUMNS,
        _WINDOW_TIME,
    ),
    "groups": _make_table(
        "One row per encounter, or per survey segment and class, excluding short and low-scoring tracks. "
        "The telemetry columns are those of the `max_n` frame.",
        _DEPLOYMENT,
        _make_column("group_id", pa.string(), "The segment's name, or a number from 1 within the deployment."),
        _CLASS_NAME,
        _make_column("start_s", pa.float64(), "Window time of the first sighting, or of the segment's start."),
        _make_column("end_s", pa.float64(), "Window time of the end of the last sighting, or of the segment."),
        _MAX_N,
        *_MAX_N_EVIDENCE,
        _MEAN_COUNT,
        _TRACK_COUNT,
        _UNNAMED_COUNT,
        _EFFORT,
        _SOURCE,
        *_TELEMETRY_COLUMNS,
    ),
}
SCHEMAS["total_counts"] = _make_table(
    "With a [class list](species.md), one row per deployment for all its animals together. `class_name` is NULL.",
    *SCHEMAS["counts"],
)
