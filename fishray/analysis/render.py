"""`fishray render`: write a video with its boxes drawn on each frame."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from fishray.errors import FishrayError, UsageError
from fishray.formats.annotations import Box, format_box_caption, interpolate_box
from fishray.html.templating import format_timestamp
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.results.columns import to_boxes
from fishray.results.frame_reader import FrameReader
from fishray.results.readers import choose_video, get_counting_shapes, read_box_rows, read_covered_frames
from fishray.results.run_records import validate_outside_archive, validate_outside_tables
from fishray.results.store import Results, make_file_stem
from fishray.results.videos import Video, read_videos
from fishray.storage.files import stage_file, validate_output_file
from fishray.storage.location import Location, PathLike
from fishray.video.decode import Pixels
from fishray.video.drawing import PALETTE, BoxOverlay, Canvas, Corners, fit_output_size
from fishray.video.encode import write_timed_video
from fishray.video.index import VideoIndex

_TRAJECTORY_S = 1.5
_MAX_GAP_FACTOR = 2  # boxes are not interpolated across more than this many median frame steps


class VideoOverlay:
    """Draws boxes, interpolated between analysed frames. Call `draw_frame` in frame order, for the trajectories."""

    def __init__(self, results: Results, table: str, video: Video, frames: range, size: tuple[int, int]) -> None:
        self._video, self._is_labels = video, table == "labels"
        self._uncovered_caption = "not labelled" if self._is_labels else "not analysed"
        self._scale = np.tile(np.divide(size, (video.width or size[0], video.height or size[1])), 2)
        covered = read_covered_frames(results, table, video)
        self._covered_frames: list[int] = covered.tolist()
        self._max_gap = _MAX_GAP_FACTOR * int(np.median(np.diff(covered))) if len(covered) > 1 else 1
        in_range = (pc.field("frame") >= frames.start - self._max_gap) & (
            pc.field("frame") < frames.stop + self._max_gap
        )
        self._boxes: dict[int, list[Box]] = defaultdict(list)
        for box in to_boxes(read_box_rows(results, table, video).filter(in_range)):
            self._boxes[box.frame].append(box)
        self._regions, self._line = get_counting_shapes(results.read_rows("deployments"), video)
        self._trajectories: dict[int | None, deque[tuple[float, float]]] = {}

    def draw_frame(self, frame: int, timestamp: str, pixels: Pixels) -> Pixels:
        canvas, boxes = Canvas(pixels), self._get_boxes(frame)
        for region in self._regions:
            canvas.draw_shaded_region(self._scale_corners(region[:4]))
        if self._line:
            canvas.draw_line(self._scale_corners(self._line[:4]))
        canvas.draw_boxes(list(self._iter_styled_boxes(boxes or [])))
        count = sum(box.animals for box in boxes or [] if not self._is_faint(box))
        status = self._uncovered_caption if boxes is None else f"{count} seen"
        canvas.draw_caption(self._video.video_id, f"{status}  ·  {timestamp}  ·  frame {frame}")
        return canvas.pixels

    def _get_boxes(self, frame: int) -> list[Box] | None:
        """Return None if `frame` is outside the analysed or labelled ranges."""
        covered = self._covered_frames
        index = bisect.bisect_right(covered, frame)
        if frame in self._boxes or not index:
            return self._boxes.get(frame)
        earlier, later = covered[index - 1], covered[min(index, len(covered) - 1)]
        if earlier == frame or not frame < later <= earlier + self._max_gap:
            is_within_step = frame - earlier < self._max_gap / _MAX_GAP_FACTOR
            return self._boxes.get(earlier, []) if is_within_step else None
        next_boxes = {box.track_id: box for box in self._boxes.get(later, []) if box.track_id is not None}
        return [
            interpolate_box(box, next_boxes[box.track_id], frame) if box.track_id in next_boxes else box
            for box in self._boxes.get(earlier, [])
        ]

    def _iter_styled_boxes(self, boxes: list[Box]) -> Iterator[BoxOverlay]:
        length = round(_TRAJECTORY_S * (self._video.fps or 1))
        previous = self._trajectories
        self._trajectories = {box.track_id: previous.get(box.track_id) or deque(maxlen=length) for box in boxes}
        for box in boxes:
            x1, y1, x2, y2 = corners = self._scale_corners(box.corners)
            trajectory = self._trajectories[box.track_id]
            if box.track_id is not None:
                trajectory.append(((x1 + x2) / 2, (y1 + y2) / 2))
            colour = PALETTE[(box.track_id or 0) % len(PALETTE)]
            yield BoxOverlay(corners, format_box_caption(box), colour, self._is_faint(box), trajectory)

    def _is_faint(self, box: Box) -> bool:
        """Interpolated tracker boxes are estimates and drawn faint; interpolated labels were checked by a person."""
        return box.ignore or (box.interpolated and not self._is_labels)

    def _scale_corners(self, corners: Corners) -> Corners:
        x1, y1, x2, y2 = (self._scale * np.array(corners)).tolist()
        return x1, y1, x2, y2


def render_video(
    results: PathLike,
    out: PathLike | None = None,
    *,
    video: str | None = None,
    start_s: float = 0,
    end_s: float | None = None,
    table: str = "corrected_tracks",
    width: int = 1280,
    replace: bool = False,
    progress: Progress = ignore_progress,
) -> str:
    """Write an MP4 of one video with its boxes, and return the output path.

    Args:
        results: Results directory, local or on S3.
        out: Output file; by default in `RESULTS/renders`.
        video: Video id or file name; required if there are several videos.
        start_s, end_s: Time range in seconds from the start of the file; by default the entire video.
        table: "corrected_tracks" (the tracks with any edits from review), the model's "tracks", "labels" or
            "detections".
        width: Maximum output width in pixels.
        replace: Overwrite `out` if it exists.
        progress: Called after each frame.

    Raises:
        FishrayError: An argument is invalid (`UsageError`), or the video cannot be decoded.
    """
    store = open_results(results)
    selected = choose_video(store, table, read_videos(store), video)
    if out:
        file = validate_output_file(Location.from_path(out), (".mp4",), replace)
    else:
        suffix = (f"-from-{start_s:g}s" if start_s else "") + ("" if end_s is None else f"-to-{end_s:g}s")
        file = store.root / "renders" / f"{make_file_stem(selected.video_id)}-{table}{suffix}.mp4"
    validate_outside_archive(store, validate_outside_tables(store, file))
    reader = FrameReader(store, selected)
    frames = _find_frame_range(reader.index, start_s, math.inf if end_s is None else end_s)
    size = fit_output_size(reader.index.width, reader.index.height, width)
    images = _iter_annotated_frames(reader, VideoOverlay(store, table, selected, frames, size), frames, size, progress)
    with stage_file(file) as temporary_file:
        write_timed_video(temporary_file, images, size, reader.index.fps)
    return file.url


def _find_frame_range(index: VideoIndex, start_s: float, end_s: float) -> range:
    times_s = index.get_times_s(np.arange(len(index.timestamps)))
    frames = range(*np.searchsorted(times_s + 1e-6, [start_s, end_s]).tolist())
    if not frames:
        duration = format_timestamp(index.duration_s, 1)
        raise UsageError(f"no frame lies between --start and --end; the video lasts {duration}")
    return frames


def _iter_annotated_frames(
    reader: FrameReader, overlay: VideoOverlay, frames: range, size: tuple[int, int], progress: Progress
) -> Iterator[tuple[float, Pixels]]:
    times_s, frame_count = reader.index.get_times_s(np.array(frames)), 0
    for frame_count, (frame, pixels) in enumerate(reader.iter_frames(frames.start, frames.stop, size), 1):
        time_s = float(times_s[frame - frames.start])
        yield time_s - times_s[0], overlay.draw_frame(frame, format_timestamp(time_s, 1), pixels)
        progress("Rendering", "frames", frame_count, len(frames))
    if not frame_count:
        raise FishrayError(f"none of the frames from {frames.start} to {frames[-1]} can be decoded")
