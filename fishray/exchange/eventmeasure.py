"""`fishray import eventmeasure`: points and periods as labels and counting windows."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from fishray.corrections.reviewed_labels import refresh_labels
from fishray.counting.settings import CountSettings
from fishray.deployments.sheets import RECORDING_COLUMNS, WINDOW_COLUMNS, Sheets
from fishray.errors import FishrayError, UsageError, validate_model
from fishray.exchange.eventmeasure_checks import (
    count_skip_reasons,
    find_uncounted_samples,
    list_warnings,
    validate_video,
)
from fishray.formats.deployments import SheetRow
from fishray.formats.eventmeasure import Campaign, CampaignSample, Movie, Point, read_campaign
from fishray.formats.eventmeasure_metadata import SampleKey
from fishray.pipeline.refresh import refresh_counts
from fishray.results.labels import PEAKS_ONLY, write_imported
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, read_videos, reject_conflict, write_videos
from fishray.schemas import SCHEMAS
from fishray.storage.location import PathLike

SOURCE = "eventmeasure"  # the `model` and `detect_key` of a placeholder video
SETTINGS = {"imported_from": SOURCE}

SampleVideos = dict[str, Video]  # a sample's videos, by EventMeasure's name for each


@dataclass(frozen=True)
class ImportedCampaign:
    deployments: list[str]
    points: int  # the number of counted points
    left_out: dict[str, int]  # the number of uncounted points, by reason
    beside_tracks: bool  # the labels were attached to the videos of an existing run
    warnings: list[str] = field(default_factory=list)  # unused files and rows, and samples whose counts need a check


def import_eventmeasure(path: PathLike, out: PathLike, *, date_order: str | None = None) -> ImportedCampaign:
    """Import an EventMeasure campaign as labels, and count it. If any file is invalid, nothing is written.

    Args:
        path: A Points, 3DPoints or Lengths file, or the directory that contains it.
        out: The results directory. If it contains a run on the same videos, the labels are attached to them.
        date_order: `day-first` or `month-first`, for ambiguous dates in the Metadata file.
    Returns:
        The deployment names, the numbers of counted and uncounted points, and warnings about unused input.
    Raises:
        FishrayError: A file is invalid, no row has a Number, or the campaign conflicts with the contents of `out`.
    """
    validate_model(CountSettings, {"date_order": date_order}, "--date-order")
    campaign, results = read_campaign(os.fspath(path), date_order), Results(out)
    with lock_results(results):
        stored = {video.video_id: video for video in read_videos(results)}
        refresh_labels(results, list(stored.values()))  # so that the overwrite check sees reviewed labels
        beside_tracks = any(video.detect_key != SOURCE for video in stored.values())
        resolve_videos = _find_campaign_videos if beside_tracks else _create_campaign_videos
        matched = resolve_videos(results, campaign, list(stored.values()))
        for video in (video for sample_videos in matched.values() for video in sample_videos.values()):
            reject_conflict(video, path)
        rows = build_sheet_rows(campaign, matched)
        uncounted = find_uncounted_samples(campaign)
        for opcode, sample in campaign.samples.items():
            store_sample(results, sample, matched[opcode], is_counted=opcode not in uncounted)
        stored |= {video.video_id: video for sample_videos in matched.values() for video in sample_videos.values()}
        other_rows = [row for row in Sheets.from_results(results).imported if row.values["opcode"] not in matched]
        refresh_counts(results, list(stored.values()), imported_rows=other_rows + rows)
        if not beside_tracks:
            write_videos(results, stored.values(), SETTINGS)
    point_count, left_out = count_skip_reasons(campaign, matched)
    deployments = sorted({row.deployment for row in rows})
    return ImportedCampaign(deployments, point_count, left_out, beside_tracks, list_warnings(campaign, matched))


def build_sample_videos(opcode: str, sample: CampaignSample) -> SampleVideos:
    """Create placeholders for files that are known only by name, with status `ok` and no analysed frames."""
    videos = {}
    for chapter, (filename, movie) in enumerate(sample.movies.items(), 1):
        name = f"{opcode}/{filename}"
        video = videos[filename] = Video(name, name, opcode, chapter, movie.start_s, "ok", frames_analysed=0)
        video.fps, video.duration_s, video.frames_expected = movie.fps, movie.frame_count / movie.fps, movie.frame_count
        video.model = video.detect_key = SOURCE
    return videos


def match_videos(campaign: Campaign, videos: list[Video]) -> dict[str, SampleVideos]:
    """Match movies to `videos` by file name. Cameras reuse names, so a duplicate needs its OpCode in its path."""
    by_name = defaultdict(list)
    for video in filter(lambda video: video.fps, videos):
        by_name[video.video_id.rpartition("/")[2].casefold()].append(video)
    name_counts = Counter(filename.casefold() for sample in campaign.samples.values() for filename in sample.movies)
    matched: dict[str, SampleVideos] = {opcode: {} for opcode in campaign.samples}
    for opcode, sample in campaign.samples.items():
        for filename in sample.movies:
            candidates = by_name[filename.casefold()]
            if len(candidates) > 1 or name_counts[filename.casefold()] > 1:
                candidates = [video for video in candidates if _has_opcode_in_path(video, opcode)]
            if len(candidates) > 1:
                raise FishrayError(f"{filename} of {opcode} may be {candidates[0].path} or {candidates[1].path}")
            if candidates:
                matched[opcode][filename] = candidates[0]
    return matched


def build_sheet_rows(campaign: Campaign, matched: dict[str, SampleVideos]) -> list[SheetRow]:
    """A sample with several named periods, such as transects, becomes one deployment per period."""
    excluded = WINDOW_COLUMNS | RECORDING_COLUMNS
    metadata = {
        key: {column: value for column, value in row.values.items() if column not in excluded}
        for key, row in campaign.metadata.items()
    }
    rows, opcodes = [], dict[str, str]()
    for opcode, sample in campaign.samples.items():
        for key, source_location, window in _iter_windows(opcode, sample):
            name = str(key) if len(sample.period_names) > 1 else opcode
            if opcodes.setdefault(name, opcode) != opcode:
                raise FishrayError(
                    f"{source_location}: the OpCodes '{opcodes[name]}' and '{opcode}' both give the deployment "
                    f"'{name}'; rename an OpCode or a period"
                )
            values = metadata.get(SampleKey(opcode), {}) | metadata.get(key, {}) | window | {"opcode": opcode}
            for filename, video in matched[opcode].items():
                offset_s = sample.movies[filename].start_s - video.offset_s
                rows.append(SheetRow(source_location, name, video.video_id, values | {"offset_s": offset_s}))
    return rows


def compute_labelled_ranges(sample: CampaignSample, filename: str) -> list[range]:
    movie, spans_s = sample.movies[filename], map(sample.get_period_interval_s, sample.periods)
    edges = ([round((time_s - movie.start_s) * movie.fps) for time_s in span_s] for span_s in spans_s)
    return list(filter(None, (range(max(start, 0), min(stop, movie.frame_count)) for start, stop in edges)))


def store_sample(results: Results, sample: CampaignSample, videos: SampleVideos, *, is_counted: bool) -> None:
    """Without `is_counted`, no frame is stored as labelled, so the sample's counts are NULL and not 0."""
    for filename, video in videos.items():
        points = [point for point in sample.points if point.reference.filename == filename]
        ranges = compute_labelled_ranges(sample, filename) if is_counted else []
        label_rows = [_build_label_row(point, video, sample.movies[filename]) for point in points]
        range_rows = [{"video_id": video.video_id, "start_frame": r.start, "stop_frame": r.stop} for r in ranges]
        labels = pa.Table.from_pylist(label_rows, SCHEMAS["labels"])
        range_table = pa.Table.from_pylist(range_rows, SCHEMAS["label_ranges"])
        write_imported(results, video.video_id, labels, range_table, SETTINGS | {PEAKS_ONLY: True})
        for table in ("frames", "detections") if video.detect_key == SOURCE else ():
            results.write_table(table, video.video_id, SCHEMAS[table].empty_table(), SETTINGS)


def _has_opcode_in_path(video: Video, opcode: str) -> bool:
    directory = video.video_id.rpartition("/")[0]
    return bool(re.search(rf"(?<![^\W_]){re.escape(opcode)}(?![^\W_])", directory, re.IGNORECASE))


def _iter_windows(opcode: str, sample: CampaignSample) -> Iterator[tuple[SampleKey, str, dict[str, float]]]:
    by_name = defaultdict(list)
    for period in sample.periods:
        by_name[period.name].append(period)
    for name, periods in by_name.items():
        starts_s, ends_s = zip(*map(sample.get_period_interval_s, periods), strict=True)
        window = {"window_start_s": min(starts_s), "window_end_s": max(ends_s)}
        yield SampleKey(opcode, name), periods[0].start.source_location, window
    if not by_name:
        yield SampleKey(opcode), sample.points[0].reference.source_location, {}


def _build_label_row(point: Point, video: Video, movie: Movie) -> dict:
    """Store a point as a zero-size box. A point without a Number is stored, but not counted."""
    time_s = point.reference.frame / movie.fps
    return {
        "sequence_id": video.sequence_id,
        "sequence_time_s": video.offset_s + time_s,
        "video_id": video.video_id,
        "frame": point.reference.frame,
        "time_s": time_s,
        **{"x1": point.x, "y1": point.y, "x2": point.x, "y2": point.y},
        "class_name": point.class_name,
        "interpolated": False,
        "count": point.number or 0,
        "ignore": not point.number,
        "source": SOURCE,
    }


def _create_campaign_videos(results: Results, campaign: Campaign, stored: list[Video]) -> dict[str, SampleVideos]:
    created = {opcode: build_sample_videos(opcode, sample) for opcode, sample in campaign.samples.items()}
    for opcode, stored_chapters in by_sequence(stored).items():
        names = {video.video_id for video in created.get(opcode, {}).values()}
        if names and (orphans := [video for video in stored_chapters if video.video_id not in names]):
            raise UsageError(
                f"{results.root} already has a sample '{opcode}' with other files, such as {orphans[0].video_id}; "
                "choose another --out"
            )
    return created


def _find_campaign_videos(results: Results, campaign: Campaign, stored: list[Video]) -> dict[str, SampleVideos]:
    matched = match_videos(campaign, stored)
    videos = [video for sample_videos in matched.values() for video in sample_videos.values()]
    if not videos:
        raise FishrayError(f"{results.root} holds none of the campaign's videos; choose another --out")
    for video in videos:
        has_labels = results.get_file("labels", video.video_id).exists()
        if has_labels and results.read_settings("labels", video.video_id).get("imported_from") != SOURCE:
            raise UsageError(f"{video.video_id} in {results.root} has labels from elsewhere; choose another --out")
    for opcode, sample_videos in matched.items():
        for filename, video in sample_videos.items():
            validate_video(campaign.samples[opcode], filename, video)
    return matched
