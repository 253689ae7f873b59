"""The report's evidence frames: the frame of each MaxN, with the boxes that were counted in it."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from fishray.analysis.report_data import DeploymentData, Row
from fishray.counting.observations import Shape
from fishray.errors import FishrayError
from fishray.formats.annotations import Box
from fishray.html.templating import encode_data_url
from fishray.results.columns import to_boxes
from fishray.results.frame_reader import FrameReader
from fishray.results.readers import get_counting_shapes, read_box_rows
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.video.drawing import fit_output_size

DECODE_THREAD_COUNT = min(8, os.cpu_count() or 1)  # decoding and S3 requests release the GIL
# (maximum image count, width in pixels, WebP quality). More images are made smaller, so that the page loads quickly.
_IMAGE_QUALITY_TIERS = ((60, 1280, 80), (300, 800, 60), (math.inf, 480, 40))


@dataclass(frozen=True)
class EvidenceFrame:
    count: Row
    size: tuple[int, int]
    boxes: list[Box]
    regions: list[Shape]
    image_url: str | None  # a data: URL
    image_error: str | None  # set if `image_url` is None


@dataclass(frozen=True)
class ImageBudget:
    """The `counts` rows that get an evidence image, and the images' maximum width and WebP quality."""

    rows: dict[str, list[Row]]  # by deployment name
    width: int
    quality: int
    omitted_count: int

    @classmethod
    def from_deployments(cls, deployments: list[DeploymentData], max_images: int) -> Self:
        """Select rows round-robin: each deployment's highest MaxN comes before any deployment's second highest."""
        ranks = itertools.zip_longest(*map(list_evidence_counts, deployments))
        ranked = [row for rank in ranks for row in rank if row]
        selected = ranked[:max_images]
        return cls.from_rows(selected, len(selected), len(ranked) - len(selected))

    @classmethod
    def from_rows(cls, selected: list[Row], page_image_count: int, omitted_count: int = 0) -> Self:
        """`page_image_count` includes the page's other images, and determines the width and quality."""
        rows = dict[str, list[Row]]()
        for row in selected:
            rows.setdefault(row["deployment"], []).append(row)
        _, width, quality = next(tier for tier in _IMAGE_QUALITY_TIERS if page_image_count <= tier[0])
        return cls(rows, width, quality, omitted_count)


def read_evidence_frames(results: Results, deployment: DeploymentData, budget: ImageBudget) -> list[EvidenceFrame]:
    selected, frames = budget.rows.get(deployment.name, []), list[EvidenceFrame]()
    for video in deployment.videos:
        if counts := [row for row in selected if row["max_n_video_id"] == video.video_id]:
            frames += _iter_video_evidence(results, deployment, video, counts, budget)
    return sorted(frames, key=lambda evidence: selected.index(evidence.count))


def list_evidence_counts(deployment: DeploymentData) -> list[Row]:
    """Return no rows for stale counts, because their track ids may refer to tracks that have been replaced."""
    sized_ids = {video.video_id for video in deployment.videos if video.width and video.height}
    rows = [] if deployment.state == "out of date" else deployment.nonzero_counts
    return [row for row in rows if row["max_n_video_id"] in sized_ids]


def _iter_video_evidence(
    results: Results, deployment: DeploymentData, video: Video, counts: list[Row], budget: ImageBudget
) -> Iterator[EvidenceFrame]:
    size, reader = (video.width or 1, video.height or 1), FrameReader(results, video)
    rows = read_box_rows(results, "labels" if deployment.source == "labels" else "corrected_tracks", video)
    regions = get_counting_shapes(deployment.sequences, video)[0]
    for count in counts:
        url: str | None = None
        error: str | None = "These boxes were imported without a video file."
        if video.size_bytes is not None:
            url, error = _encode_evidence_image(reader, count["max_n_frame"], size, budget)
        yield EvidenceFrame(count, size, _select_counted_boxes(rows, count, regions), regions, url, error)


def _select_counted_boxes(rows: pa.Table, count: Row, regions: list[Shape]) -> list[Box]:
    """Return the boxes that contribute to the MaxN of `count`, from left to right."""
    boxes = to_boxes(rows.filter(pc.equal(rows["frame"], count["max_n_frame"])))
    boxes = [box for box in boxes if box.class_name == count["class_name"] and not box.ignore]
    boxes.sort(key=lambda box: box.x1)
    if count["max_n_track_ids"] is not None:
        return [box for box in boxes if box.track_id in count["max_n_track_ids"]]
    return [box for box in boxes if not any(_is_centre_inside(box, region) for region in regions)]


def _is_centre_inside(box: Box, region: Shape) -> bool:
    return region.x1 <= (box.x1 + box.x2) / 2 <= region.x2 and region.y1 <= (box.y1 + box.y2) / 2 <= region.y2


def _encode_evidence_image(
    reader: FrameReader, frame: int, size: tuple[int, int], budget: ImageBudget
) -> tuple[str | None, str | None]:
    """Return `(data URL, None)`, or `(None, message)` if the video is missing or cannot be decoded."""
    try:
        for _, pixels in list(reader.iter_frames(frame, frame + 1, fit_output_size(*size, budget.width))):
            return encode_data_url(pixels, budget.quality), None
    except FishrayError as error:
        return None, str(error)
    return None, "The frame cannot be decoded."
