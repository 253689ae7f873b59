"""Finds the time of each video that some deployment counts, so that detection can skip the rest."""

import math
from collections.abc import Iterable
from dataclasses import replace

from fishray.counting.settings import CountSettings
from fishray.deployments.resolve import plan_deployments
from fishray.deployments.sequences import assign_sequences
from fishray.deployments.sheets import Sheets
from fishray.errors import FishrayError
from fishray.results.store import Results
from fishray.results.videos import Interval, Video

MARGIN_S = 5.0  # The linker judges a track at the window's edge by its boxes on both sides.


def find_counted_intervals(
    results: Results, videos: Iterable[Video], sheets: Sheets, settings: CountSettings
) -> dict[str, Interval | None]:
    """Return, by video ID, one interval that holds the video's windows, or None if it has none."""
    # A scanned video is expected to be intact, so that its own duration places the next chapter.
    copies = [replace(v, status="ok" if v.status == "pending" and v.duration_s else v.status) for v in videos]
    assign_sequences([video for video in copies if video.size_bytes is not None], results, sheets)
    try:
        deployments = plan_deployments(copies, sheets, settings)
    except FishrayError:  # Counting reports it, and must not keep detections from being stored.
        return {}
    intervals: dict[str, Interval | None] = {video.video_id: None for video in copies}
    for deployment in deployments:
        is_scanned = all(video.status != "pending" for video in deployment.videos)
        for sequence in deployment.counted_sequences:
            for video in sequence.chapters:
                start_s = -deployment.get_start_s(sequence) - video.offset_s
                window = Interval(start_s, start_s + (deployment.window_s or math.inf))
                needed = _add_margin(window, video) if is_scanned else Interval()
                if needed:
                    intervals[video.video_id] = needed.join(intervals[video.video_id])
    return intervals


def find_windowed_videos(videos: Iterable[Video], sheets: Sheets, settings: CountSettings) -> set[str]:
    """Return the IDs of the videos whose durations decide what is counted."""
    try:
        deployments = [each for each in plan_deployments(list(videos), sheets, settings) if each.counted_sequences]
    except FishrayError:
        return set()
    windowed = (each for each in deployments if each.window_s or each.get_setting("window_start_s"))
    return {video.video_id for deployment in windowed for video in deployment.videos}


def _add_margin(window: Interval, video: Video) -> Interval | None:
    start_s, end_s, duration_s = window.start_s - MARGIN_S, window.end_s + MARGIN_S, video.duration_s or math.inf
    if end_s <= 0 or start_s >= duration_s:
        return None
    return Interval(max(0.0, round(start_s, 3)), round(end_s, 3) if end_s < duration_s else math.inf)
