"""EventMeasure's exported tables: points, stereo measurements, periods and the movie files of each sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fishray.errors import FishrayError
from fishray.formats.deployments import SheetRow
from fishray.formats.eventmeasure_files import OBSERVATION_TABLES, find_export_files
from fishray.formats.eventmeasure_metadata import SampleKey, read_metadata
from fishray.formats.tabular.cells import MAX_SECONDS
from fishray.formats.tabular.reader import Row, read_sheet
from fishray.formats.taxa import Taxon

MAX_SAMPLE_FRAMES = 20_000_000  # over three days at 60 fps
_MOVIE_COLUMNS = ("opcode", "camera", "filename", "frames", "rate")
_MIN_FPS, _MAX_FPS = 0.001, 10_000
_TIME_TOLERANCE_S = 2.0  # A spreadsheet may round Time to 0.01 min.
FPS_TOLERANCE = 0.03  # relative; accepts 29.97 for 30, but not 24 for 25

_RANKS = ("family", "genus", "species")
_POINT_COLUMNS = ("opcode", "filename", "frame", *_RANKS, "number")
_MEASUREMENT_COLUMNS = ("opcode", "filenameleft", "frameleft", *_RANKS, "number")
_INDEX_COLUMNS = ("pointindex", "imageptpair")
_PERIOD_COLUMNS = ("opcode", "filenamestart", "framestart", "filenameend", "frameend")


class FrameReference(NamedTuple):
    filename: str
    frame: int  # within the file
    time_s: float | None  # from the start of the sample's first file
    source_location: str


@dataclass(frozen=True)
class Movie:
    start_s: float
    frame_count: int
    fps: float

    def get_time_s(self, frame: int) -> float:
        return self.start_s + frame / self.fps


Movies = dict[str, Movie]  # by file name, in order


@dataclass(frozen=True)
class Point:
    reference: FrameReference
    x: float | None
    y: float | None
    class_name: str | None
    number: int | None
    is_measurement: bool = False  # from 3DPoints or Lengths, which give no image position


@dataclass(frozen=True)
class Period:
    name: str
    start: FrameReference
    end: FrameReference | None  # inclusive; None if the period has no end


@dataclass
class CampaignSample:
    """The points, periods and movies of one OpCode."""

    points: list[Point] = field(default_factory=list)
    periods: list[Period] = field(default_factory=list)
    movies: dict[str, Movie] = field(default_factory=dict)  # of the counted camera, in order

    @property
    def references(self) -> list[FrameReference]:
        ends = [reference for period in self.periods for reference in (period.start, period.end) if reference]
        return ends + [point.reference for point in self.points]

    @property
    def period_names(self) -> list[str]:
        return list(dict.fromkeys(period.name for period in self.periods))

    def get_period_interval_s(self, period: Period) -> tuple[float, float]:
        for reference in (period.start, period.end):
            if reference and (filename := reference.filename) not in self.movies:
                raise FishrayError(f"{reference.source_location}: '{filename}' is not from the counted camera")
        start_s = self.movies[period.start.filename].get_time_s(period.start.frame)
        end_movie = self.movies[period.end.filename] if period.end else next(reversed(self.movies.values()))
        end_s = end_movie.get_time_s(period.end.frame + 1 if period.end else end_movie.frame_count)
        if end_s <= start_s:
            raise FishrayError(f"{period.start.source_location}: the period ends before it starts")
        return start_s, end_s

    def find_period_names(self, point: Point) -> set[str]:
        """Return the names of the periods that contain `point`. A point in the second camera is in none."""
        if not (movie := self.movies.get(point.reference.filename)):
            return set()
        time_s = movie.get_time_s(point.reference.frame) + 0.5 / movie.fps  # mid-frame, clear of rounding errors
        intervals = ((period.name, *self.get_period_interval_s(period)) for period in self.periods)
        return {name for name, start_s, end_s in intervals if start_s <= time_s < end_s}


@dataclass(frozen=True)
class Campaign:
    samples: dict[str, CampaignSample]
    metadata: dict[SampleKey, SheetRow]
    left_out: Counter[str]  # the number of observation rows that are in no sample's `points`, by reason
    warnings: list[str]  # the files and the other tables' rows that are not used


def read_campaign(path: str, date_order: str | None = None) -> Campaign:
    """`path` is a Points, 3DPoints or Lengths file, or its directory. The other tables are in the same directory."""
    files = find_export_files(path)
    paths, warnings, left_out = files.paths, list(files.warnings), Counter[str]()
    samples: dict[str, CampaignSample] = defaultdict(CampaignSample)
    opcodes: dict[str, str] = {}
    point_rows, left_out["repeat an earlier row"] = _read_observation_rows(paths, path)
    for (row, is_measurement), class_name in zip(
        point_rows, _read_class_names([row for row, _ in point_rows]), strict=True
    ):
        samples[_read_opcode(row, opcodes)].points.append(_read_point(row, class_name, is_measurement))
    period_rows = list(_read_rows(paths.get("period"), _PERIOD_COLUMNS, ("period", "timestart", "timeend", "hasend")))
    for row in period_rows:
        samples[_read_opcode(row, opcodes)].periods.append(period := _read_period(row))
        if not period.end:
            warnings.append(f"{row.source_location}: the period has no end, so it lasts until the end of the video")
    if "period" in paths and not period_rows:
        warnings.append(f"{paths['period']} has no rows, so all of the video is counted")
    by_opcode = {opcode: sample.references for opcode, sample in samples.items()}
    if movies_path := paths.get("movieseq"):
        cameras = _read_cameras(movies_path, opcodes)
        movies = {key: _select_counted_camera(cameras.pop(key, []), by_opcode[key], movies_path) for key in by_opcode}
        warnings += [f"{movies_path}: '{opcode}' is not imported: it has no points or period" for opcode in cameras]
    else:
        movies = infer_movies(by_opcode)
    for opcode, sample in samples.items():
        sample.movies = movies[opcode]
        if not period_rows:
            start = FrameReference(next(iter(sample.movies)), 0, None, sample.points[0].reference.source_location)
            sample.periods = [Period("", start, None)]
        _validate_sample(sample)
        left_out["are measurements of a taxon that Points counts"] += _drop_repeated_measurements(sample)
    metadata: dict[SampleKey, SheetRow] = {}
    if metadata_path := paths.get("metadata"):
        period_names = {opcode: sample.period_names for opcode, sample in samples.items()}
        metadata, metadata_warnings = read_metadata(metadata_path, date_order, period_names)
        warnings += metadata_warnings
    return Campaign(dict(samples), metadata, +left_out, warnings)


def read_frame_reference(row: Row, suffix: str, time_column: str) -> FrameReference:
    frame, minutes = row.get_integer(f"frame{suffix}"), row.get_number(time_column)
    if minutes is not None and abs(minutes) * 60 > MAX_SECONDS:
        row.raise_cell_error(time_column, f"expected at most {MAX_SECONDS // 60:,} minutes")
    if frame is None:
        row.raise_cell_error(f"frame{suffix}", "a value is required")
    time_s = None if minutes is None else minutes * 60
    return FrameReference(row.require_text(f"filename{suffix}"), frame, time_s, row.source_location)


def infer_movies(by_opcode: dict[str, list[FrameReference]]) -> dict[str, Movies]:
    """Infer each file's start from one reference, and the fps from two. A file ends where the next one starts."""
    for reference in (
        reference for references in by_opcode.values() for reference in references if reference.time_s is None
    ):
        raise FishrayError(f"{reference.source_location}: has no Time; export the MovieSeq table too")
    estimates = {opcode: _estimate_fps(references) for opcode, references in by_opcode.items()}
    best_estimate = max(estimates.values())
    if not best_estimate[0]:
        source_location = next(iter(by_opcode.values()))[0].source_location
        raise FishrayError(f"{source_location}: the frame rate is unknown; export MovieSeq too")
    rates = {opcode: fps if span else best_estimate[1] for opcode, (span, fps) in estimates.items()}
    for opcode, fps in rates.items():
        if not _MIN_FPS <= fps <= _MAX_FPS:
            source_location = by_opcode[opcode][0].source_location
            raise FishrayError(f"{source_location}: Frame and Time of '{opcode}' give {fps:g} fps; export MovieSeq too")
    return {opcode: _infer_sample_movies(references, rates[opcode]) for opcode, references in by_opcode.items()}


def _read_opcode(row: Row, opcodes: dict[str, str]) -> str:
    """Return the first spelling of the OpCode, so that letter case does not separate points from their period."""
    opcode = row.require_text("opcode")
    return opcodes.setdefault(opcode.casefold(), opcode)


def _read_observation_rows(paths: dict[str, str], source: str) -> tuple[list[tuple[Row, bool]], int]:
    """Return (row, is_measurement) pairs, and the number of repeated rows, as in two concatenated exports."""
    rows: dict[tuple, tuple[Row, bool]] = {}
    row_count = 0
    for table in OBSERVATION_TABLES:
        required = _POINT_COLUMNS if table == "points" else _MEASUREMENT_COLUMNS
        for row in _read_rows(paths.get(table), required, ("time", "imagecol", "imagerow", *_INDEX_COLUMNS)):
            has_index = any(map(row.get_text, _INDEX_COLUMNS))  # Without an index, equal rows may be two animals.
            rows.setdefault((table, tuple(row.cells) if has_index else row.number), (row, table != "points"))
            row_count += 1
    if not any(row.get_integer("number") for row, _ in rows.values()):
        raise FishrayError(
            f"{source}: no row of Points, 3DPoints or Lengths has a Number, so there is nothing to count; "
            "export the tables that have the annotations"
        )
    return list(rows.values()), row_count - len(rows)


def _read_cameras(path: str, opcodes: dict[str, str]) -> dict[str, list[Movies]]:
    """Return the movies of each camera, by OpCode."""
    cameras: dict[str, dict[str, Movies]] = defaultdict(lambda: defaultdict(dict))
    for row in _read_rows(path, _MOVIE_COLUMNS, ()):
        movies = cameras[_read_opcode(row, opcodes)][row.require_text("camera")]
        movie = _read_movie(row, next(reversed(movies.values()), None))
        first = movies.setdefault(row.require_text("filename"), movie)
        if (first.frame_count, first.fps) != (movie.frame_count, movie.fps):
            row.raise_cell_error(
                "filename", f"an earlier row gives it {first.frame_count:,} frames at {first.fps:g} fps"
            )
    return {opcode: list(by_camera.values()) for opcode, by_camera in cameras.items()}


def _read_movie(row: Row, previous: Movie | None) -> Movie:
    frame_count, fps = row.get_integer("frames"), row.get_number("rate")
    if not frame_count:
        row.raise_cell_error("frames", "expected a number above 0")
    if not fps or not _MIN_FPS <= fps <= _MAX_FPS:
        row.raise_cell_error("rate", f"expected a frame rate from {_MIN_FPS} to {_MAX_FPS:,}")
    return Movie(previous.get_time_s(previous.frame_count) if previous else 0.0, frame_count, fps)


def _validate_sample(sample: CampaignSample) -> None:
    """Reject an invalid period, and two rows of one file whose Frame and Time contradict its frame rate."""
    for period in sample.periods:
        sample.get_period_interval_s(period)
    first_references: dict[str, FrameReference] = {}
    for reference in sample.references:
        if reference.time_s is None or not (movie := sample.movies.get(reference.filename)):
            continue
        first = first_references.setdefault(reference.filename, reference)
        expected_s, actual_s = (reference.frame - first.frame) / movie.fps, reference.time_s - (first.time_s or 0)
        if abs(actual_s - expected_s) > _TIME_TOLERANCE_S + FPS_TOLERANCE * abs(expected_s):
            raise FishrayError(
                f"{reference.source_location}: at {movie.fps:g} fps, frame {reference.frame} is {expected_s:.1f} s "
                f"after frame {first.frame} ({first.source_location}), but Time differs by {actual_s:.1f} s"
            )


def _drop_repeated_measurements(sample: CampaignSample) -> int:
    """Annotators measure the animals that they marked as points, so a taxon's points in a period take precedence."""
    if not any(point.is_measurement for point in sample.points):
        return 0
    keys = [{(point.class_name, name) for name in sample.find_period_names(point)} for point in sample.points]
    pairs = list(zip(sample.points, keys, strict=True))
    counted = {key for point, point_keys in pairs if point.number and not point.is_measurement for key in point_keys}
    sample.points = [point for point, point_keys in pairs if not (point.is_measurement and point_keys & counted)]
    return len(pairs) - len(sample.points)


def _select_counted_camera(cameras: list[Movies], references: list[FrameReference], path: str) -> Movies:
    """Return the movies of the camera that has the sample's first period, or else its first point."""
    all_movies = {name: movie for movies in reversed(cameras) for name, movie in movies.items()}
    for filename, frame, _, source_location in references:
        if filename not in all_movies:
            raise FishrayError(f"{source_location}: {path} does not list '{filename}' for this OpCode")
        if frame >= all_movies[filename].frame_count:
            raise FishrayError(f"{source_location}: '{filename}' has only {all_movies[filename].frame_count:,} frames")
    return _validate_frame_count(next(movies for movies in cameras if references[0].filename in movies), path)


def _find_first_and_last(references: list[FrameReference]) -> dict[str, tuple[FrameReference, FrameReference]]:
    by_frame = sorted(references, key=lambda reference: reference.frame)
    firsts = {reference.filename: reference for reference in reversed(by_frame)}
    return {reference.filename: (firsts[reference.filename], reference) for reference in by_frame}


def _estimate_fps(references: list[FrameReference]) -> tuple[int, float]:
    """Return the longest frame interval between two references in one file, and the fps over that interval."""
    endpoints = _find_first_and_last(references).values()
    spans = ((last.frame - first.frame, (last.time_s or 0) - (first.time_s or 0)) for first, last in endpoints)
    return max(((frames, frames / seconds) for frames, seconds in spans if seconds > 0), default=(0, 0.0))


def _infer_sample_movies(references: list[FrameReference], fps: float) -> Movies:
    endpoints, source_location = _find_first_and_last(references), references[0].source_location
    files = sorted(((a.time_s or 0) * fps - a.frame, name, b.frame) for name, (a, b) in endpoints.items())
    movies, start = {}, round(files[0][0])
    for (start_frame, name, last_frame), next_file in zip(files, [*files[1:], None], strict=True):
        frame_count = round(next_file[0] - start_frame) if next_file else 0
        if next_file and frame_count < last_frame - fps:
            raise FishrayError(f"{source_location}: '{name}' and '{next_file[1]}' overlap in time; export MovieSeq too")
        movies[name] = Movie(start / fps, max(frame_count, last_frame + 1), fps)
        start += movies[name].frame_count
    return _validate_frame_count(movies, source_location)


def _validate_frame_count(movies: Movies, source: str) -> Movies:
    if (frame_count := sum(movie.frame_count for movie in movies.values())) > MAX_SAMPLE_FRAMES:
        raise FishrayError(f"{source}: one sample has {frame_count:,} frames; the limit is {MAX_SAMPLE_FRAMES:,}")
    return movies


def _read_rows(path: str | None, required: tuple[str, ...], optional: tuple[str, ...]) -> Iterator[Row]:
    aliases = dict.fromkeys(required + optional, "")
    return read_sheet(path, aliases, [[name] for name in required]).iter_rows() if path else iter(())


def _read_class_names(rows: list[Row]) -> list[str | None]:
    """Map names that differ only in letter case to their most frequent spelling, so that MaxN is not split."""
    ranks = [tuple(" ".join((row.parse_cell(rank, str) or "").split()) for rank in _RANKS) for row in rows]
    names = {row_ranks: Taxon(*row_ranks).class_name for row_ranks, _ in Counter(ranks).most_common()}
    canonical = {(name or "").casefold(): name for name in reversed(names.values())}
    return [canonical[(names[row_ranks] or "").casefold()] for row_ranks in ranks]


def _read_point(row: Row, class_name: str | None, is_measurement: bool) -> Point:
    reference = read_frame_reference(row, "left" if is_measurement else "", "time")
    position = row.get_number("imagecol"), row.get_number("imagerow")
    return Point(reference, *position, class_name, row.get_integer("number"), is_measurement)


def _read_period(row: Row) -> Period:
    end_filename = row.parse_cell("filenameend", str)
    has_end = row.get_integer("hasend") != 0 and end_filename is not None
    start = read_frame_reference(row, "start", "timestart")
    return Period(row.get_text("period") or "", start, read_frame_reference(row, "end", "timeend") if has_end else None)
