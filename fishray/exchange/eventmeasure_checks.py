"""Accounts for the points and samples of an EventMeasure import, and compares them with the videos of a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping

from fishray.deployments.sheets import RECORDING_COLUMNS
from fishray.errors import FishrayError, format_name_list
from fishray.formats.eventmeasure import FPS_TOLERANCE, Campaign, CampaignSample, Point
from fishray.formats.eventmeasure_metadata import SampleKey
from fishray.formats.sample_status import read_success_flag
from fishray.formats.window_headings import build_window_aliases
from fishray.results.videos import Video

MatchedVideos = Mapping[str, Mapping[str, Video]]  # by OpCode, then by file name

_OUTSIDE_PERIODS = "lie outside every period"


def validate_video(sample: CampaignSample, filename: str, video: Video) -> None:
    """Reject a `video` that cannot be the file that was annotated, such as a re-encoded or resized copy."""
    fps = sample.movies[filename].fps
    if video.fps and not math.isclose(fps, video.fps, rel_tol=FPS_TOLERANCE):
        raise FishrayError(
            f"{video.video_id} has {video.fps:g} fps, but EventMeasure's '{filename}' has {fps:g} fps, "
            "so their frame numbers differ; choose another --out"
        )
    frame_limit = video.frames_expected + fps if video.status == "ok" and video.frames_expected else math.inf
    for point in (point for point in sample.points if point.reference.filename == filename):
        source_location = point.reference.source_location
        if point.reference.frame >= frame_limit:  # The limit has a margin, because a header's count is an estimate.
            raise FishrayError(f"{source_location}: {video.video_id} has only {video.frames_expected:,} frames")
        if (point.x or 0) > (video.width or math.inf) or (point.y or 0) > (video.height or math.inf):
            raise FishrayError(
                f"{source_location}: the point ({point.x}, {point.y}) is outside the {video.width} x {video.height} "
                f"frame of {video.video_id}; choose another --out"
            )


def find_uncounted_samples(campaign: Campaign) -> dict[str, str]:
    """Return the reason, by OpCode, for each sample whose lack of counted points does not mean a count of zero."""
    reasons = {}
    for opcode, sample in campaign.samples.items():
        skip_reasons = (_get_skip_reason(sample, point, sample.movies) for point in sample.points)
        if not sample.periods:
            reasons[opcode] = "have points but no period"
        elif None in (distinct_reasons := set(skip_reasons)):
            continue
        elif distinct_reasons - {_OUTSIDE_PERIODS}:
            reasons[opcode] = "have no point with a Number in a period of the counted camera"
        elif _is_marked_unsuccessful(campaign, opcode):
            reasons[opcode] = "have no points, and successful_count is No"
    return reasons


def count_skip_reasons(campaign: Campaign, matched: MatchedVideos) -> tuple[int, dict[str, int]]:
    """Return the number of counted points, and the number of other observation rows by reason."""
    reasons = Counter(
        _get_skip_reason(sample, point, matched[opcode])
        for opcode, sample in campaign.samples.items()
        for point in sample.points
    )
    return reasons[None], {reason: count for reason, count in reasons.items() if reason} | campaign.left_out


def list_warnings(campaign: Campaign, matched: MatchedVideos) -> list[str]:
    names_by_problem = defaultdict(list)
    uncounted = find_uncounted_samples(campaign)
    for opcode in campaign.samples:
        if not matched[opcode]:
            names_by_problem["sample(s) have no file among the videos, and are not imported"].append(opcode)
        elif opcode in uncounted:
            names_by_problem[f"sample(s) {uncounted[opcode]}, so their counts are NULL"].append(opcode)
        else:
            for problem, name in _iter_sample_problems(campaign, opcode):
                names_by_problem[problem].append(name)
    columns = {column for row in campaign.metadata.values() for column in row.values}
    aliases = (f"{name} {synonyms}".replace("_", "") for name, synonyms in build_window_aliases().items())
    window_words = set(" ".join(aliases).split())
    unused_columns = {name for name in columns if name.removeprefix("sheet_").replace("_", "") in window_words}
    for name in sorted(unused_columns | (columns & RECORDING_COLUMNS)):
        names_by_problem["Metadata column(s) are not used for counting, because Period and MovieSeq are"].append(name)
    return campaign.warnings + [
        f"{len(names):,} {problem}: {format_name_list(names)}" for problem, names in names_by_problem.items()
    ]


def _get_skip_reason(sample: CampaignSample, point: Point, filenames: Container[str]) -> str | None:
    if point.reference.filename not in sample.movies:
        return "are in the second camera"
    if point.reference.filename not in filenames:
        return "are in files that were not found among the videos"
    if not sample.find_period_names(point):
        return _OUTSIDE_PERIODS
    return None if point.number else "have no Number"


def _is_marked_unsuccessful(campaign: Campaign, opcode: str) -> bool:
    keys = [SampleKey(opcode, name) for name in (None, *campaign.samples[opcode].period_names)]
    flags = {
        read_success_flag(campaign.metadata[key].values, "successful_count") for key in keys if key in campaign.metadata
    }
    return flags == {False}


def _iter_sample_problems(campaign: Campaign, opcode: str) -> Iterator[tuple[str, str]]:
    sample = campaign.samples[opcode]
    reasons = [(point, _get_skip_reason(sample, point, sample.movies)) for point in sample.points]
    counted = [point for point, reason in reasons if reason is None]
    annotated_periods = {name for point in counted for name in sample.find_period_names(point)}
    for period_name in sample.period_names:
        key = SampleKey(opcode, period_name)
        name = str(key) if len(sample.period_names) > 1 else opcode
        if period_name not in annotated_periods:
            yield "deployment(s) have a period without points, and count as 0; check that they were annotated", name
        if campaign.metadata and not campaign.metadata.keys() & {key, SampleKey(opcode)}:
            yield "deployment(s) have no Metadata row", name
    if any(point.is_measurement for point in counted):
        yield (
            "sample(s) are counted from 3DPoints or Lengths; max_n is the largest count in one frame, not a total",
            opcode,
        )
    skipped_classes = {point.class_name for point, reason in reasons if reason not in (None, _OUTSIDE_PERIODS)}
    for class_name in sorted(filter(None, skipped_classes - {point.class_name for point in counted})):
        yield (
            "count(s) are 0 although the taxon has points without a Number or in the second camera",
            f"{class_name} in {opcode}",
        )
