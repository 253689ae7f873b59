"""The append-only logs of `fishray review`: one immutable file per edit, at `RESULTS/edits/<log>/<number>.parquet`.

An edit adds and drops annotations, or undoes or redoes another edit. Its file is created exclusively, so writers need
no lease. A marker file `<log>/<video key>.video` records that the log has annotations for that video.
"""

import contextlib
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fishray.errors import FishrayError
from fishray.results.store import Results, encode_parquet, get_stored_settings, read_parquet, write_parquet
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.schemas import BOX_COLUMNS
from fishray.storage.files import compute_digest, map_io
from fishray.storage.location import Location

EDIT_REVISIONS = "edits"  # key in the metadata of `deployments`: the revisions that the counts include
ORIGINAL_BOX_COLUMNS = tuple(f"anchor_{name}" for name in BOX_COLUMNS)
_ANNOTATION_FIELDS = (  # `corrections.box_table` describes them. A row with only `mark_id` drops that annotation.
    ("mark_id", pa.int64()),
    ("video", pa.string()),
    ("frame", pa.int64()),
    ("span", pa.int64()),
    ("time_s", pa.float64()),
    ("track_id", pa.int64()),
    *((name, pa.float32()) for name in (*BOX_COLUMNS, *ORIGINAL_BOX_COLUMNS, "score")),
    ("class_name", pa.string()),
    ("verdict", pa.int8()),
    ("origin", pa.int8()),
    ("checked", pa.bool_()),
    ("exclusive", pa.bool_()),  # absent from the edits of releases up to 0.2.0
)
ANNOTATION_SCHEMA = pa.schema(_ANNOTATION_FIELDS)
_LOG_SCHEMA = ANNOTATION_SCHEMA.append(pa.field("edit", pa.int64()))
_LOG_FILE = re.compile(r"(?P<log>[0-9a-f]{16})/((?P<number>\d{8})\.parquet|(?P<key>[0-9a-f]{16}-[0-9a-f]{16})\.video)")
_GROWTH_FILE = re.compile(r"grown/(?P<old>[0-9a-f]{16})-(?P<new>[0-9a-f]{16})")
_MIN_FILES_TO_COMPACT = 64
_IDS_PER_LOG = 1_000_000

EditHeader = dict[str, Any]


class EditConflictError(Exception):
    """Another writer appended an edit after this writer read the log."""


@dataclass(frozen=True)
class EditLogReference:
    """Locates a sequence's edits. It has several logs only if a rename joined two reviewed recordings."""

    video_keys: dict[str, str]  # each chapter's key in the logs, by video ID
    log_lengths: dict[str, int]  # the number of edits, by log name
    revision: str

    @classmethod
    def create_empty(cls, chapters: list[Video]) -> Self:
        video_keys = {video.video_id: _compute_video_key(video) for video in chapters}
        return cls(video_keys, {compute_digest(video_keys[chapters[0].video_id]): 0}, "")


def find_edit_logs(results: Results, videos: Iterable[Video] | None = None) -> dict[str, EditLogReference]:
    """Return a reference for each edited sequence, by sequence ID. This costs one listing and opens no edit."""
    lengths, logs_by_key = defaultdict[str, int](int), defaultdict[str, set[str]](set)
    paths = results.edits_directory.list_files_recursively()
    for match in filter(None, map(_LOG_FILE.fullmatch, paths)):
        lengths[match["log"]] = max(lengths[match["log"]], int(match["number"] or 0))
        if match["key"]:
            logs_by_key[match["key"]].add(match["log"])
    if not logs_by_key:
        return {}
    videos = read_videos(results) if videos is None else list(videos)
    predecessors = {match["new"]: match["old"] for match in map(_GROWTH_FILE.fullmatch, paths) if match}
    video_keys, references = _resolve_video_keys(videos, set(logs_by_key), predecessors), {}
    for sequence_id, chapters in by_sequence(videos).items():
        keys = {video.video_id: video_keys[video.video_id] for video in chapters}
        if logs := {log: lengths[log] for key in keys.values() for log in sorted(logs_by_key.get(key, ()))}:
            states = [(video.status, video.offset_s) for video in chapters]
            references[sequence_id] = EditLogReference(keys, logs, compute_digest(keys, logs, states))
    return references


def record_growth(results: Results, previous: Video, video: Video) -> None:
    """Record that `video` continues the file of `previous`, so that the edits of that file apply to it."""
    if previous.content_hash not in (None, video.content_hash):
        name = f"{compute_digest(previous.content_hash)}-{compute_digest(video.content_hash)}"
        (results.edits_directory / "grown" / name).write(name.encode())


def copy_edit_logs(source: Results, target: Results) -> None:
    """Copy the edits of `source`, and the labels that wait there for their footage."""
    for path in source.edits_directory.list_files_recursively():
        if _LOG_FILE.fullmatch(path) or _GROWTH_FILE.fullmatch(path) or path.startswith("detached/"):
            (target.edits_directory / path).write((source.edits_directory / path).read())


def get_revisions(references: dict[str, EditLogReference]) -> dict[str, str]:
    return {name: reference.revision for name, reference in references.items()}


@dataclass(frozen=True)
class EditLog:
    directory: Location
    headers: list[EditHeader] = field(default_factory=list)  # Edit numbers start at 1, so edit n is at index n - 1.
    rows: pa.Table = field(default_factory=_LOG_SCHEMA.empty_table)

    @classmethod
    def from_results(cls, results: Results, name: str, length: int) -> "EditLog":
        """Read the first `length` edits. Opening many small files is slow, so cache a compacted copy in `_work/`."""
        compacted_file = results.work_directory / "edits" / f"{name}.parquet"
        log = cls(results.edits_directory / name)._load_compacted(compacted_file, length)
        files = [log.get_edit_file(number) for number in range(len(log.headers) + 1, length + 1)]
        log = log._extend_with(list(map_io(read_parquet, files, log.directory)))
        if len(files) >= _MIN_FILES_TO_COMPACT:
            with contextlib.suppress(FishrayError):  # The directory may be read-only.
                write_parquet(compacted_file, log.rows, {"headers": log.headers})
        return log

    def get_edit_file(self, number: int) -> Location:
        return self.directory / f"{number:08d}.parquet"

    def append_edit(self, rows: pa.Table, header: EditHeader) -> "EditLog":
        """Write the edit durably and return the extended log. Raise `EditConflictError` if its number is taken."""
        header = header | {"id": uuid.uuid4().hex, "at": datetime.now(UTC).isoformat(timespec="seconds")}
        file, content = self.get_edit_file(len(self.headers) + 1), encode_parquet(rows, header)
        try:
            for video_key in set(header["videos"]) - {key for stored in self.headers for key in stored["videos"]}:
                (self.directory / f"{video_key}.video").create_exclusive(video_key.encode())
            if not file.create_exclusive(content):
                raise EditConflictError
        except OSError as error:
            raise FishrayError(f"{file}: cannot be written: {error}") from error
        return self._extend_with([rows], [header])

    def build_undo_stacks(self, video_keys: Iterable[str]) -> tuple[list[int], list[int]]:
        """Return the numbers of these videos' applied edits and of their undone edits, each with the latest last."""
        selected_keys, applied, undone = set(video_keys), dict[int, None](), dict[int, None]()
        for number, header in enumerate(self.headers, 1):
            if selected_keys.isdisjoint(header["videos"]):
                continue
            if "undoes" in header:
                undone[header["undoes"]] = applied.pop(header["undoes"], None)
            elif "redoes" in header:
                applied[header["redoes"]] = undone.pop(header["redoes"], None)
            else:
                applied[number], undone = None, {}
        return list(applied), list(undone)

    def _extend_with(self, tables: list[pa.Table], headers: list[EditHeader] | None = None) -> "EditLog":
        numbered = (
            table.replace_schema_metadata().append_column("edit", pa.array(np.full(len(table), number)))
            for number, table in enumerate(tables, len(self.headers) + 1)
        )
        rows = pa.concat_tables([_LOG_SCHEMA.empty_table(), self.rows, *numbered], promote_options="default")
        rows = rows.combine_chunks()
        return EditLog(self.directory, self.headers + (headers or list(map(get_stored_settings, tables))), rows)

    def _load_compacted(self, file: Location, length: int) -> "EditLog":
        if length >= _MIN_FILES_TO_COMPACT:
            with contextlib.suppress(FishrayError):  # It is only a cache.
                rows = read_parquet(file)
                headers = get_stored_settings(rows)["headers"][:length]
                if headers[-1] == get_stored_settings(read_parquet(self.get_edit_file(len(headers)), [])):
                    rows = rows.replace_schema_metadata().filter(pc.field("edit") <= length)
                    return EditLog(self.directory, headers, rows)
        return self


@dataclass(frozen=True)
class EditHistory:
    """All edits of one sequence. New edits are appended to the first log."""

    video_keys: dict[str, str]
    logs: list[EditLog]

    @classmethod
    def from_results(cls, results: Results, reference: EditLogReference) -> Self:
        logs = [EditLog.from_results(results, name, length) for name, length in reference.log_lengths.items()]
        return cls(reference.video_keys, logs)

    @property
    def lengths(self) -> dict[str, int]:
        return {log.directory.name: len(log.headers) for log in self.logs}

    def get_active_rows(self) -> pa.Table:
        """Return the annotations that have been neither undone nor dropped."""
        rows = pa.concat_tables(map(self._get_applied_rows, range(len(self.logs))))
        is_dropped = pc.field("mark_id").isin(rows["mark_id"].filter(rows["video"].is_null()).combine_chunks())
        return rows.filter(pc.field("video").isin(list(self.video_keys.values())) & ~is_dropped)

    def get_next_edit(self, action: str) -> tuple[int, EditHeader] | None:
        """Return the number and header of the edit that `action` ("undo" or "redo") would affect."""
        stack = self.logs[0].build_undo_stacks(self.video_keys.values())[action == "redo"]
        return (stack[-1], self.logs[0].headers[stack[-1] - 1]) if stack else None

    def append_edit(self, rows: pa.Table, header: EditHeader) -> Self:
        log = self.logs[0].append_edit(rows, {"videos": sorted(self.video_keys.values())} | header)
        return replace(self, logs=[log, *self.logs[1:]])

    def _get_applied_rows(self, log_index: int) -> pa.Table:
        """Each log assigned track IDs independently, so offset them by `log_index * _IDS_PER_LOG`."""
        log = self.logs[log_index]
        applied, _ = log.build_undo_stacks(self.video_keys.values())
        rows = log.rows.filter(pc.field("edit").isin(pa.array(applied, pa.int64())))
        track_ids = pc.add(rows["track_id"], log_index * _IDS_PER_LOG)
        return rows.set_column(rows.column_names.index("track_id"), "track_id", track_ids)


def _compute_video_key(video: Video) -> str:
    return f"{compute_digest(video.content_hash)}-{compute_digest(video.video_id)}"


def _resolve_video_keys(videos: list[Video], stored_keys: set[str], predecessors: dict[str, str]) -> dict[str, str]:
    """Match a renamed video to a stored key by its content hash, and a grown one by the hashes that it had before."""
    keys, unmatched = {video.video_id: _compute_video_key(video) for video in videos}, defaultdict(list)
    for key in sorted(stored_keys - set(keys.values())):
        unmatched[key.partition("-")[0]].append(key)
    # Format 1 dropped the hash of a video that it set to pending again, so only the ID tells whose edits they are.
    keys_by_id = {key.partition("-")[2]: key for group in unmatched.values() for key in group}
    for video in sorted(videos, key=lambda video: video.video_id) if unmatched else ():
        if video.content_hash and keys[video.video_id] not in stored_keys:
            digest, visited = compute_digest(video.content_hash), set()
            while not unmatched[digest] and digest in predecessors and digest not in visited:
                visited.add(digest)
                digest = predecessors[digest]
            keys[video.video_id] = unmatched[digest].pop(0) if unmatched[digest] else keys[video.video_id]
        elif not video.content_hash and video.content_samples is None:
            keys[video.video_id] = keys_by_id.get(compute_digest(video.video_id), keys[video.video_id])
    return keys
