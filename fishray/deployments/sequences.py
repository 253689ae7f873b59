"""Joins videos into sequences, on the evidence of the files and as the deployment sheet directs."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from fishray.deployments.resolve import infer_cameras, sequence_sort_key
from fishray.deployments.sheets import WINDOW_COLUMNS, RowMatch, Sheets, match_rows_to_sequences
from fishray.errors import FishrayError
from fishray.results.imported_tracks import find_imported_tracks, list_imported_tracks
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.storage.files import map_in_threads
from fishray.storage.location import Location
from fishray.video.chapters import group_chapters
from fishray.video.container import InvalidVideoError, read_start_times
from fishray.video.splits import is_continuation, needs_start_times, parse_series_position

_Sequences = Mapping[str, list[Video]]
_Links = dict[str, str]  # the ID of the preceding sequence, by sequence ID


def fill_start_times(videos: Iterable[Video]) -> None:
    """Read `creation_time` and `timecode` where they are needed and unknown. Each file must hold its row's content."""

    def fill_video(video: Video) -> None:
        try:
            with Location(video.path).open() as file:
                video.creation_time, video.timecode = read_start_times(file)
        except (InvalidVideoError, IsADirectoryError):
            video.creation_time = video.timecode = ""
        except OSError:
            pass  # The next run tries again.

    unread = [v for v in videos if v.creation_time is None and v.duration_s and needs_start_times(v.video_id)]
    list(map_in_threads(fill_video, unread))


def assign_sequences(videos: Collection[Video], results: Results, sheets: Sheets) -> None:
    """Set each video's `sequence_id`, `chapter` and `offset_s`. A joined sequence has the ID of its first part."""
    chapters_by_id = group_chapters(video.video_id for video in videos)
    for video in videos:
        video.sequence_id, video.chapter = chapters_by_id[video.video_id]
    parts = by_sequence(video for video in videos if video.size_bytes is not None)  # Other rows have only labels.
    links = _apply_sheet(_find_links(parts), parts, list(videos), sheets)
    links = _keep_imported_sequences(links, parts, results) if links else links
    successors = {earlier: later for later, earlier in links.items()}
    for name in successors.keys() - links.keys():
        chain = [name]
        while chain[-1] in successors:
            chain.append(successors[chain[-1]])
        _join_parts([parts[each] for each in chain])
    for chapters in by_sequence(videos).values():
        # A camera splits chapters at a fixed size, so the longest chapter estimates the duration of a missing one.
        default_s = max(video.duration_s or 0 for video in chapters)
        durations_s = {video.chapter: video.duration_s or 0 for video in chapters if video.is_intact}
        starts_s = [0.0, *itertools.accumulate(durations_s.get(n, default_s) for n in range(1, chapters[-1].chapter))]
        for video in chapters:
            video.offset_s = float(starts_s[video.chapter - 1])


def _find_links(parts: _Sequences) -> _Links:
    positions = {name: parse_series_position(chapters[0].video_id) for name, chapters in parts.items()}
    names = [name for _, name in sorted((position, name) for name, position in positions.items() if position)]
    pairs = itertools.pairwise(names)
    return {later: earlier for earlier, later in pairs if is_continuation(parts[earlier][-1], parts[later][0])}


def _apply_sheet(links: _Links, parts: _Sequences, videos: list[Video], sheets: Sheets) -> _Links:
    """Drop the links that contradict the sheet, and add those that its `join` column declares."""
    if not links and not any(row.values.get("join") is True for row in sheets.deployments):
        return links
    matches: dict[str, list[RowMatch]] = defaultdict(list)
    with contextlib.suppress(FishrayError):  # Counting reports it, and must not keep detections from being stored.
        for match in itertools.chain.from_iterable(match_rows_to_sequences(sheets, videos).values()):
            if match.sequence_id and match.sequence_id in parts:
                matches[match.sequence_id].append(match)
    for group in matches.values():
        group.sort(key=lambda match: -match.depth)
    heads, allowed, imported_names = dict[str, str](), _Links(), {row.deployment for row in sheets.imported}
    for later, earlier in links.items():  # in the order of recording
        head = heads.get(earlier, earlier)
        if _permits_join(matches.get(head, []), matches.get(later, []), imported_names):
            heads[later], allowed[later] = head, earlier
    declared = _list_declared_links(matches)
    continued = set(declared.values())
    return {later: earlier for later, earlier in allowed.items() if earlier not in continued} | declared


def _permits_join(head: list[RowMatch], later: list[RowMatch], imported_names: set[str]) -> bool:
    """A row for a sequence's first part stands for all of it, so a part without rows may follow any."""
    if not later:
        return True
    head_rows = [match.row for match in head]
    # An imported list of files gives each the sum of the earlier durations, but a user's offset may state a gap.
    user_rows = [m.row for m in later if m.row not in head_rows and m.row.deployment not in imported_names]
    windows = [[_get_value(group, column) for column in sorted(WINDOW_COLUMNS)] for group in (head, later)]
    return (
        {row.deployment for row in head_rows} == {match.row.deployment for match in later}
        and all(_get_value(head, column) == _get_value(later, column) for column in ("camera", "counted"))
        and windows[1] in (windows[0], [None, None])
        and _get_value(later, "join") is not False
        and not any("offset_s" in row.values for row in user_rows)
    )


def _list_declared_links(matches: Mapping[str, list[RowMatch]]) -> _Links:
    """Link each part whose row has `join` to the preceding part of its deployment and camera."""
    by_deployment: dict[str, dict[str, object]] = defaultdict(dict)
    for name, group in matches.items():
        by_deployment[group[0].row.deployment][name] = _get_value(group, "camera")
    links = _Links()
    for cameras in by_deployment.values():
        if joined := [name for name in cameras if _get_value(matches[name], "join") is True]:
            unnamed = [name for name, camera in cameras.items() if camera is None]
            cameras.update(infer_cameras(unnamed, matches[joined[0]][0].row.place) if len(unnamed) > 1 else {})
            names = sorted(cameras, key=lambda name: (str(cameras[name]), sequence_sort_key(name)))
            links |= {b: a for a, b in itertools.pairwise(names) if cameras[a] == cameras[b] and b in joined}
    return links


def _get_value(matches: list[RowMatch], column: str) -> object:
    return next((match.row.values[column] for match in matches if column in match.row.values), None)


def _keep_imported_sequences(links: _Links, parts: _Sequences, results: Results) -> _Links:
    """Imported tracks cannot be recomputed for a longer sequence, so no part is added to one that has them."""
    if not list_imported_tracks(results):
        return links
    stored = by_sequence(read_videos(results))
    owners = {video.video_id: name for name in find_imported_tracks(results, stored) for video in stored[name]}
    return {
        later: earlier
        for later, earlier in links.items()
        if owners.get(parts[earlier][-1].video_id) == owners.get(parts[later][0].video_id)
    }


def _join_parts(parts: list[list[Video]]) -> None:
    """Keep a GoPro's own chapter numbers, so that a gap shows as a missing chapter."""
    sequence_id, videos = parts[0][0].sequence_id, [video for chapters in parts for video in chapters]
    positions = [parse_series_position(video.video_id) for video in videos]
    numbers = [position.number for position in positions if position and position.is_chapter]
    is_one_series = len({position and position.series for position in positions}) == 1
    if not is_one_series or sorted(set(numbers)) != numbers or not numbers:
        offsets = itertools.accumulate((part[-1].chapter for part in parts[:-1]), initial=0)
        numbers = [offset + video.chapter for part, offset in zip(parts, offsets, strict=True) for video in part]
    for video, number in zip(videos, numbers, strict=True):
        video.sequence_id, video.chapter = sequence_id, number
