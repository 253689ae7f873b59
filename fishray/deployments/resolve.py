"""Builds deployments from sheet rows: their cameras, the offsets of their sequences, and their survey segments."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fishray.counting.settings import CountSettings
from fishray.deployments.sheets import RECORDING_COLUMNS, WINDOW_COLUMNS, RowMatch, Sheets, match_rows_to_sequences
from fishray.errors import FishrayError
from fishray.formats.deployments import SegmentRow, SheetRow
from fishray.results.video_lookup import VideoPathIndex
from fishray.results.videos import Video, by_sequence
from fishray.storage.files import natural_sort_key
from fishray.video.splits import is_full_chapter

_CAMERA_NAMES = r"left|right|port|starboard|stbd|[lr]|cam(?:era)?[ _-]?(?:\d\d?(?!\d)|[a-f])"
_CAMERA_PATTERN = re.compile(rf"(?<![a-z])({_CAMERA_NAMES})(?![a-z])")
_CAMERA_ALIASES = {"l": "left", "r": "right"}
_CARD_DIRECTORY = re.compile(r"(^|/)\d{3}\w{5}$")  # 100GOPRO, 101MEDIA: one camera creates these as its card fills
_NUMBERED_NAME = re.compile(r"([A-Z_]{1,5})(\d{4,5})")  # a camera's default file name
_MAX_NUMBER_GAP = 10  # Photos and deleted files leave gaps in the numbering.
_CAMERA_COLUMNS = frozenset(("ignore_regions", "line"))  # never shared between a deployment's cameras


@dataclass
class DeploymentSequence:
    """One row of the `deployments` table."""

    chapters: list[Video]  # empty if the sheet names a missing file
    values: dict[str, Any]

    @property
    def sequence_id(self) -> str | None:
        return self.chapters[0].sequence_id if self.chapters else None

    @property
    def duration_s(self) -> float:
        return self.chapters[-1].offset_s + (self.chapters[-1].duration_s or 0) if self.chapters else 0.0

    @property
    def missing_chapters(self) -> list[int]:
        present = {video.chapter for video in self.chapters}
        return sorted(set(range(1, max(present, default=1) + 2 * self.may_continue)) - present)

    @property
    def may_continue(self) -> bool:
        """Whether a chapter probably follows the last one that has a file."""
        previous = self.chapters[-2] if len(self.chapters) > 1 else None
        return bool(self.chapters) and is_full_chapter(self.chapters[-1], previous)


@dataclass(frozen=True)
class SurveySegment:
    """An interval in window time. The field names are columns of `groups`, and are hashed into `counts_key`."""

    start_s: float
    end_s: float
    group_id: str | None = None
    class_name: str | None = None


@dataclass
class Deployment:
    name: str
    sequences: list[DeploymentSequence]
    segments: list[SurveySegment] = field(default_factory=list)

    @property
    def counted_sequences(self) -> list[DeploymentSequence]:
        """The sequences of the counted camera, sorted by time."""
        return [sequence for sequence in self.sequences if sequence.values["counted"]]

    @property
    def videos(self) -> list[Video]:
        return [video for sequence in self.counted_sequences for video in sequence.chapters]

    def get_setting(self, column: str) -> Any:
        return self.counted_sequences[0].values.get(column)

    def get_start_s(self, sequence: DeploymentSequence) -> float:
        """Return the window time at which `sequence` starts."""
        return sequence.values["offset_s"] - self.get_setting("window_start_s")

    @property
    def video_end_s(self) -> float:
        return max(self.get_start_s(sequence) + sequence.duration_s for sequence in self.counted_sequences)

    @property
    def window_s(self) -> float | None:
        """The duration of the window, or None if it extends to the end of the video."""
        end_s = self.get_setting("window_end_s")
        return None if end_s is None else end_s - self.get_setting("window_start_s")


def plan_deployments(videos: list[Video], sheets: Sheets, settings: CountSettings) -> list[Deployment]:
    """Return the deployments sorted by name. A sequence that no sheet row matches is a deployment by itself."""
    sequences, matches = by_sequence(videos), match_rows_to_sequences(sheets, videos)
    defaults = {"counted": True, "window_start_s": 0.0} | settings.model_dump(include=set(_CAMERA_COLUMNS))
    deployments = [Deployment(name, list(_resolve_sequences(matches[name], sequences, defaults))) for name in matches]
    for name in sequences.keys() - {match.sequence_id for group in matches.values() for match in group}:
        if name in matches:
            raise FishrayError(f"{matches[name][0].row.place}: '{name}' is also a video that is in no deployment")
        deployments.append(Deployment(name, [DeploymentSequence(sequences[name], defaults | {"offset_s": 0.0})]))
    return sorted(deployments, key=lambda deployment: deployment.name)


def resolve_segments(
    rows: list[SegmentRow], deployments: list[Deployment]
) -> Iterator[tuple[Deployment, SurveySegment]]:
    """Yield one segment per row. A row without times covers the whole video or deployment that it names."""
    if not rows:
        return
    by_name = {deployment.name: deployment for deployment in deployments if deployment.counted_sequences}
    starts: dict[str, list[tuple[Deployment, float]]] = defaultdict(list)
    videos = {}
    for deployment in by_name.values():
        for sequence in deployment.counted_sequences:
            for video in sequence.chapters:
                videos[video.video_id] = video
                starts[video.video_id].append((deployment, deployment.get_start_s(sequence) + video.offset_s))
    index = VideoPathIndex(videos.values())
    for row in rows:
        if not row.path and row.deployment in by_name:
            deployment = by_name[row.deployment]
            yield deployment, _build_segment(row, -deployment.get_setting("window_start_s"), deployment.video_end_s)
        else:
            match = index.match_path(row.path or row.deployment or "", row.place)
            yield _resolve_video_segment(row, match.videos, starts)


def sequence_sort_key(name: str) -> tuple[bool, list[str | int]]:
    """Natural order that ignores case and puts names that start with a digit last."""
    return name[:1].isdigit(), natural_sort_key(name.casefold())[0]


def parse_camera_names(sequence_ids: list[str]) -> dict[str, str | None]:
    """Find a word such as 'left' or 'cam2' in each ID, ignoring the words that all IDs contain."""
    words = {name: [_CAMERA_ALIASES.get(w, w) for w in _CAMERA_PATTERN.findall(name.lower())] for name in sequence_ids}
    common = set.intersection(*map(set, words.values()))
    return {name: next((word for word in words[name] if word not in common), None) for name in words}


def infer_cameras(sequence_ids: list[str], source: str) -> dict[str, str | None]:
    """Infer each sequence's camera from its ID; all are None for a single camera. Raise if the IDs are ambiguous."""
    cameras = parse_camera_names(sequence_ids)
    sorted_ids = sorted(sequence_ids, key=lambda name: (cameras[name] or "", sequence_sort_key(name)))
    for earlier, later in itertools.pairwise(sorted_ids):
        is_one_unnamed = (cameras[earlier] is None) != (cameras[later] is None)
        if is_one_unnamed or (cameras[earlier] == cameras[later] and not _can_follow(earlier, later)):
            raise FishrayError(
                f"{source}: {earlier} and {later} may be two cameras, which must not be added up. Add a 'camera' "
                "column, with one name for consecutive recordings and different names for simultaneous ones"
            )
    return cameras


def _can_follow(earlier: str, later: str) -> bool:
    """Return whether one camera could have recorded `later` after `earlier`."""
    (directory, _, name), (later_directory, _, later_name) = earlier.rpartition("/"), later.rpartition("/")
    if _CARD_DIRECTORY.sub("", directory) != _CARD_DIRECTORY.sub("", later_directory):
        return False
    first, second = _NUMBERED_NAME.fullmatch(name), _NUMBERED_NAME.fullmatch(later_name)
    if first and second and directory == later_directory:
        return first[1] == second[1] and 0 < int(second[2]) - int(first[2]) <= _MAX_NUMBER_GAP
    return name.rpartition(".")[0] != later_name.rpartition(".")[0] if "." in name else True


def _resolve_sequences(
    matches: list[RowMatch], chapters: dict[str, list[Video]], defaults: dict[str, Any]
) -> Iterator[DeploymentSequence]:
    """Yield one deployment's sequences. A cell that is empty in one of its rows is filled from the other rows."""
    common = defaults | _merge_values(matches, RECORDING_COLUMNS | _CAMERA_COLUMNS)
    common |= _merge_values([match for match in matches if "camera" not in match.row.values], RECORDING_COLUMNS)
    has_counted_camera = False
    for camera, recordings in _group_by_camera(matches).items():
        camera_values = _merge_camera_values([match for group in recordings for match in group]) | {"camera": camera}
        sequences = []
        for group in recordings:
            values: dict[str, Any] = common | _merge_recording_values(group) | camera_values
            values["counted"] &= not has_counted_camera
            sequences.append(DeploymentSequence(chapters.get(group[0].sequence_id or "", []), values))
        _assign_offsets(sequences)
        has_counted_camera |= any(sequence.values["counted"] for sequence in sequences)
        yield from sorted(sequences, key=lambda sequence: sequence.values["offset_s"])


def _merge_values(matches: list[RowMatch], excluded: frozenset[str] = frozenset()) -> dict[str, Any]:
    """For each column, take the value of the first row that has one."""
    return {key: value for match in reversed(matches) for key, value in match.row.values.items() if key not in excluded}


def _merge_recording_values(matches: list[RowMatch]) -> dict[str, Any]:
    return _merge_values(sorted(matches, key=lambda match: -match.depth))


def _merge_camera_values(matches: list[RowMatch]) -> dict[str, Any]:
    """Return the values that must be equal for all recordings of one camera."""
    first_rows: dict[str, SheetRow] = {}
    for row in (match.row for match in matches):
        for key in sorted((WINDOW_COLUMNS | _CAMERA_COLUMNS) & row.values.keys()):
            if (first := first_rows.setdefault(key, row)).values[key] != row.values[key]:
                raise FishrayError(
                    f"{row.place}: {key} differs from that in {first.describe_cell(key)}; '{row.deployment}' has one"
                )
    return {key: row.values[key] for key, row in first_rows.items()}


def _group_by_camera(matches: list[RowMatch]) -> dict[str | None, list[list[RowMatch]]]:
    """Group `matches` by camera and then by recording. The first camera is the one to count."""
    recordings: dict[Any, list[RowMatch]] = defaultdict(list)  # by sequence ID, or by `(path,)` for a missing file
    for match in matches:
        recordings[match.sequence_id or (match.row.path,)].append(match)
    _reject_mixed_cameras([group for key, group in recordings.items() if isinstance(key, str)])
    values = {key: _merge_recording_values(group) for key, group in recordings.items()}
    inferred = _infer_missing_cameras(values, matches[0].row.place)
    cameras, canonical_names = defaultdict(list), dict[str | None, str | None]()
    for key in sorted(values, key=lambda key: ("counted" not in values[key], inferred.get(key) or "")):
        camera = values[key].get("camera") or inferred.get(key)
        cameras[canonical_names.setdefault(camera and camera.casefold(), camera)].append(recordings[key])
    return {camera: sorted(groups, key=_get_recording_sort_key) for camera, groups in cameras.items()}


def _reject_mixed_cameras(recordings: list[list[RowMatch]]) -> None:
    """Reject a row with a `camera` that matches another camera's files, as the path of a whole rig would."""
    by_row = defaultdict(list)
    for matches in recordings:
        named = sorted((match for match in matches if "camera" in match.row.values), key=lambda match: -match.depth)
        for match in named:
            if match.depth == named[0].depth and match.row.values["camera"] != named[0].row.values["camera"]:
                raise FishrayError(f"{match.row.place}: {match.sequence_id} has two cameras; give each its own path")
        if named:
            by_row[named[0].row.place, named[0].row.path].append(named[0].sequence_id or "")
    for (source, path), sequence_ids in by_row.items():
        if len(cameras := sorted(set(filter(None, parse_camera_names(sequence_ids).values())))) > 1:
            raise FishrayError(f"{source}: '{path}' has the cameras {' and '.join(cameras)}; give each its own row")


def _get_recording_sort_key(matches: list[RowMatch]) -> tuple:
    return sequence_sort_key(matches[0].sequence_id or matches[0].row.path)


def _infer_missing_cameras(values: dict[Any, dict[str, Any]], source: str) -> dict[str, str | None]:
    counted = {name: row for name, row in values.items() if isinstance(name, str) and row.get("counted", True)}
    unnamed = [name for name, row in counted.items() if "camera" not in row]
    if unnamed and len(unnamed) < len(counted):
        raise FishrayError(f"{source}: {unnamed[0]} has no camera, but other recordings of its deployment have")
    if len(unnamed) < 2 or all("offset_s" in row for row in counted.values()):
        return {}
    return infer_cameras(unnamed, source)


def _assign_offsets(sequences: list[DeploymentSequence]) -> None:
    """Default `offset_s` to the end of the previous sequence. A missing sequence gets the longest duration."""
    default_s, end_s = max(sequence.duration_s for sequence in sequences), 0.0
    for sequence in sequences:
        end_s = sequence.values.setdefault("offset_s", end_s) + (sequence.duration_s or default_s)


def _resolve_video_segment(
    row: SegmentRow, videos: list[Video], starts: dict[str, list[tuple[Deployment, float]]]
) -> tuple[Deployment, SurveySegment]:
    spans = [
        (deployment, start_s, start_s + (video.duration_s or 0))
        for video in videos
        for deployment, start_s in starts[video.video_id]
        if not row.path or row.deployment in (None, deployment.name)
    ]
    name, owners = row.path or row.deployment, sorted({span[0].name for span in spans})
    if not spans:
        scope = f"in '{row.deployment}'" if row.path and row.deployment else "or deployment that is counted"
        raise FishrayError(f"{row.place}: '{name}' is no video {scope}")
    if len(owners) > 1:
        raise FishrayError(f"{row.place}: '{name}' is in both '{owners[0]}' and '{owners[1]}'; name the deployment")
    return spans[0][0], _build_segment(row, min(span[1] for span in spans), max(span[2] for span in spans))


def _build_segment(row: SegmentRow, origin_s: float, default_end_s: float) -> SurveySegment:
    start_s = origin_s + (row.start_s or 0)
    end_s = max(start_s, default_end_s) if row.end_s is None else origin_s + row.end_s
    return SurveySegment(start_s, end_s, row.group_id, row.class_name)
