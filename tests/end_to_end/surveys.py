"""A private copy of the synthetic archive and its finished results."""

import shutil

import fishray
from tests.support.archives import FAST_OVERRIDES

CHAPTER_1, CHAPTER_2, EMPTY = "reef/GX010001.MP4", "reef/GX020001.MP4", "leer Wasser é.mp4"
REEF = "reef/GX0001"  # the sequence of the two chapters


def get_max_n(summary):
    return {row["deployment"]: row["max_n"] for row in summary.counts}


class RerunFixture:
    """A private copy of the synthetic archive and of its finished results."""

    def __init__(self, directory, archive, results):
        self.videos = shutil.copytree(archive, directory / "videos [2026]")
        self.results = shutil.copytree(results, directory / "results [1]*")
        self.frames_detected = 0
        self.run_pipeline()

    def run_pipeline(self, overrides=None, **options):
        def record_progress(activity, unit, done, total):
            self.frames_detected = done if activity == "Detecting" else self.frames_detected

        self.frames_detected = 0
        summary = fishray.run(
            self.videos,
            self.results,
            "starter",
            overrides=FAST_OVERRIDES | (overrides or {}),
            progress=record_progress,
            **options,
        )
        self.rows = {video.video_id: video for video in summary.videos}
        self.counts = {row["deployment"]: row for row in summary.counts}
        return summary
