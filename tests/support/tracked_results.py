"""Results directories with real videos and fixed tracks. The real code counts them, and no model runs."""

import numpy as np
import pyarrow as pa

import fishray
from fishray.counting.settings import CountSettings
from fishray.deployments.sheets import Sheets
from fishray.pipeline.refresh import refresh_counts
from fishray.results.imported_tracks import write_imported_tracks
from fishray.results.manifest import write_manifest
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, read_videos, write_videos
from fishray.schemas import SCHEMAS
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location
from fishray.video.chapters import group_chapters
from tests.support.clips import index_clip, write_clip

FIRST, SECOND, EMPTY, BROKEN = "reef/GX010001.MP4", "reef/GX020001.MP4", "sand.mp4", "broken.mp4"
REEF = "reef/GX0001"
FRAMES = 60


def make_track_rows(video_id, track_id, class_name, frames, lane, filled=()):
    """The boxes are in the lower half of the image, below the drawn frame number."""
    return [
        {"video_id": video_id, "track_id": track_id, "class_name": class_name, "frame": frame}
        | {"x1": frame + 10.25, "y1": 34 + 8 * lane, "x2": frame + 30.1, "y2": 40.5 + 8 * lane}
        | (
            {"interpolated": True}
            if frame in filled
            else {"interpolated": False, "score": 0.9, "detection_index": lane}
        )
        for frame in frames
    ]


def make_reef_tracks(step=1, classes=("cod", "ray")):
    """Track 1 spans every frame of both chapters; 2 has a gap and an interpolated box. MaxN is 2 cod and 1 ray."""
    cod, ray = classes
    return [
        *make_track_rows(FIRST, 1, cod, range(0, FRAMES, step), 0),
        *make_track_rows(SECOND, 1, cod, range(0, FRAMES, step), 0),
        *make_track_rows(SECOND, 2, cod, [*range(18, 30, step), *range(42, 48, step)], 1, filled={24}),
        *make_track_rows(FIRST, 3, ray, [36], 2),
        *make_track_rows(EMPTY, None, cod, [3 * step, 6 * step], 0),  # detections without a track
    ]


def write_survey(directory, step=1, classes=("cod", "ray"), timestamps=None):
    """A recording in two chapters, an empty video and one that failed. Return the results directory."""
    videos = [
        describe_video(write_clip(directory / "videos" / name, FRAMES, ticks=timestamps), name)
        for name in (FIRST, SECOND, EMPTY)
    ]
    videos[1].offset_s = videos[0].duration_s
    times_s = index_clip(directory / "videos" / FIRST).get_times_s(np.arange(FRAMES))
    failed = Video(BROKEN, str(directory / "videos" / BROKEN), "broken", status="failed", error="moov atom not found")
    store_survey(
        Results(directory / "results"), [*videos, failed], make_reef_tracks(step, classes), times_s, step, classes
    )
    return directory / "results"


def recount_results(directory, sheet=None, **settings):
    """Count again with the CSV text `sheet` or with other count `settings`, and keep the tracks."""
    results = Results(directory)
    if sheet:
        (directory.parent / "sheet.csv").write_text(sheet)
        stored = Sheets.from_results(results)
        stored.apply_settings(CountSettings(deployments=str(directory.parent / "sheet.csv"))).write_changes(
            results, stored
        )
    if settings:
        write_manifest(results, results.read_rows("deployments"), {"count": settings}, is_finished=False)
    refresh_counts(results, read_videos(results))
    return directory


def query_rows(results, sql):
    return [tuple(row.values()) for row in fishray.query(results, sql).to_pylist()]


def describe_video(path, video_id):
    index, (sequence_id, chapter) = index_clip(path), group_chapters([video_id])[video_id]
    video = Video(video_id, str(path), sequence_id, chapter, status="ok", model="by-hand", fps=index.fps)
    video.width, video.height, video.duration_s = index.width, index.height, index.duration_s
    video.frames_expected, video.size_bytes = len(index.timestamps), path.stat().st_size
    video.content_hash = compute_content_hash(Location.from_path(path))
    return video


def store_survey(results, videos, boxes, times_s, step, classes, frames=None):
    """`frames` overrides the analysed frames, which are otherwise every `step`-th."""
    frames = np.arange(0, len(times_s), step) if frames is None else frames
    for name, chapters in by_sequence(videos).items():
        tracks = []
        for video in chapters:
            video.class_names = list(classes)
            if video.has_detections:
                video_boxes = [box for box in boxes if box["video_id"] == video.video_id]
                tracks += _store_video(results, video, video_boxes, frames, times_s)
        write_imported_tracks(
            results, by_sequence(videos)[name], pa.Table.from_pylist(tracks, SCHEMAS["tracks"]), "test"
        )
    refresh_counts(results, videos)
    write_videos(results, videos, {})


def _store_video(results, video, boxes, frames, times_s):
    video.frames_analysed, weights_s = len(frames), np.diff(times_s[frames], append=video.duration_s)
    frame_rows = [
        {"video_id": video.video_id, "frame": frame, "time_s": times_s[frame], "weight_s": weight_s}
        for frame, weight_s in zip(frames, weights_s, strict=True)
    ]
    rows = [
        box
        | {"sequence_id": video.sequence_id, "time_s": times_s[box["frame"]]}
        | {"sequence_time_s": video.offset_s + times_s[box["frame"]]}
        for box in sorted(boxes, key=lambda box: box["frame"])
    ]
    detection_rows = [row for row in rows if not row["interpolated"]]
    rows = [row for row in rows if row["track_id"]]
    for table, content in (("frames", frame_rows), ("detections", detection_rows)):
        results.write_table(table, video.video_id, pa.Table.from_pylist(content, SCHEMAS[table]), {})
    return rows
