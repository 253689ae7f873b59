"""Results directories with synthetic detections, in the state before tracking."""

from dataclasses import dataclass

import pyarrow as pa

import fishray
from fishray.deployments.sequences import assign_sequences
from fishray.deployments.sheets import Sheets
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos, write_videos
from fishray.schemas import SCHEMAS
from tests.support.archives import read_result_table

FPS, DURATION_S = 10, 10


@dataclass(frozen=True)
class SyntheticFish:
    """Moves right at 20 px/s in a horizontal lane that is 100 px high."""

    lane: int
    start_s: float = 0
    end_s: float = DURATION_S
    x: float = 100
    class_name: str = "fish"
    score: float = 0.9

    def iter_boxes(self, video_id):
        for frame in range(round(self.start_s * FPS), round(self.end_s * FPS)):
            x, y = self.x + 2 * frame, 100 * self.lane + 50
            corners = {"x1": x - 30, "y1": y - 15, "x2": x + 30, "y2": y + 15}
            attributes = {"score": self.score, "class_name": self.class_name, "detection_index": self.lane}
            yield {"video_id": video_id, "frame": frame, "time_s": frame / FPS} | corners | attributes


def make_shoal(size, **options):
    return [SyntheticFish(lane, **options) for lane in range(size)]


class DetectionFixture:
    def __init__(self, directory):
        self.directory, self.archive, self.results = directory, directory / "archive", Results(directory / "results")
        self.results_directory = directory / "results"

    def add_videos(self, fish_by_video):
        """`fish_by_video` has a list of `SyntheticFish` per video ID, or None for a failed video."""
        videos = {video.video_id: video for video in read_videos(self.results)}
        videos |= {name: self._write_detections(name, fish_list) for name, fish_list in fish_by_video.items()}
        assign_sequences(list(videos.values()), self.results, Sheets([], [], []))
        write_videos(self.results, videos.values(), {})
        return self

    def _write_detections(self, name, fish_list):
        video = Video(name, f"{self.archive}/{name}", status="failed", class_names=["fish", "ray"], model="starter")
        if fish_list is None:
            return video
        frames = [
            {"video_id": name, "frame": n, "time_s": n / FPS, "weight_s": 1 / FPS} for n in range(FPS * DURATION_S)
        ]
        boxes = sorted((box for fish in fish_list for box in fish.iter_boxes(name)), key=lambda box: box["frame"])
        for table, rows in {"frames": frames, "detections": boxes}.items():
            self.results.write_table(table, name, pa.Table.from_pylist(rows, SCHEMAS[table]), {})
        video.status, video.width, video.height, video.content_hash = "ok", 800, 600, repr(fish_list)
        video.fps, video.duration_s, video.frames_analysed = FPS, DURATION_S, len(frames)
        return video

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)
        return str(self.directory / name)

    def count_fish(self, sheet=None, **settings):
        """Run `fishray.track`, and return the `counts` row of the class "fish" by deployment."""
        settings |= {"deployments": self.write_file("sheet.csv", sheet)} if sheet else {}
        summary = fishray.track(
            self.results_directory, overrides={f"count.{key}": value for key, value in settings.items()}
        )
        return {row["deployment"]: row for row in summary.counts if row["class_name"] == "fish"}

    def read_rows(self, name, *columns, **conditions):
        rows = [
            row
            for row in read_result_table(self.results_directory, name).to_pylist()
            if conditions.items() <= row.items()
        ]
        return [select_columns(row, *columns) for row in rows] if columns else rows


def select_columns(row, *columns):
    return tuple(row[column] for column in columns)
