"""Keeps imported labels with their footage when a video is renamed, replaced or removed.

Labels whose footage has no row wait in `edits/detached/<content hash>-<digest of the video ID>/`, and return when a
video with that content does. Edits need no transfer, because the edit log identifies videos by content.

`edits/legacy-index.txt` lists the content hashes of departed rows that had no `index_version`. If such content
returns, its frames must get the same numbers and orientation, or its labels and edits would move to other pixels.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from fishray.results.labels import LABEL_TABLES, find_imported_file, lock_label_tables, read_imported
from fishray.results.store import Results, get_stored_settings, read_parquet
from fishray.results.transaction import Transaction
from fishray.results.videos import Video
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

_LabelFiles = dict[str, Location]  # by table


@contextlib.contextmanager
def transfer_labels(
    results: Results,
    transaction: Transaction,
    departed: Sequence[Video],
    arrived: Sequence[Video],
    kept: Sequence[tuple[Video, Video]],
) -> Iterator[None]:
    """Stage the move of labels from the rows in `departed` to those in `arrived`. Commit inside this context.

    `kept` has the stored and the new row of every other video, whose labels follow it into another sequence.
    """
    regrouped = [(old, new) for old, new in kept if old.sequence_id != new.sequence_id]
    names = _list_label_files(results) if regrouped or departed else set()

    def has_labels(video: Video) -> bool:
        return results.get_file("labels", video.video_id).name in names

    regrouped = [(old, new) for old, new in regrouped if has_labels(new)]
    if any(map(_is_legacy, departed)):
        _write_legacy_hashes(transaction.staged, find_legacy_hashes(results, departed))
    departed = [video for video in departed if has_labels(video)]
    available = _list_detached_labels(results) if arrived else defaultdict(dict)
    if not departed and not regrouped and not any(video.content_hash in available for video in arrived):
        yield
        return
    with lock_label_tables(results) as tables:
        for _, video in regrouped:
            tables.mark_stale(video.video_id)
            tables.remove_overlay(video.video_id)
        _stage_regrouped_labels(results, transaction, regrouped, kept)
        for video in departed:
            tables.mark_stale(video.video_id)
            tables.remove_overlay(video.video_id)
            available[str(video.content_hash)][_get_directory_name(video)] = _find_label_files(results, video)
        departed_ids = {video.video_id for video in departed}
        # A video that had these labels under its present name goes before a copy of it.
        for video in sorted(arrived, key=lambda v: _get_directory_name(v) not in available[str(v.content_hash)]):
            candidates = available[video.content_hash] if video.content_hash else {}
            if candidates and (video.video_id in departed_ids or not _has_labels(results, video)):
                files = candidates.pop(_get_directory_name(video), None) or candidates.pop(min(candidates), {})
                for table, file in files.items():
                    copy_video_table(file, transaction.staged, table, video)
                    transaction.delete_file(file)
        for video in departed:
            files = available[str(video.content_hash)].get(_get_directory_name(video), {})
            _write_detached_labels(transaction.staged, video, files)
            for file in files.values():
                transaction.delete_file(file)
        yield


def copy_labels_detached(source: Results, target: Results, videos: Sequence[Video]) -> None:
    """Give `target` the imported labels of `videos` in `source`, to attach when it scans videos with their content."""
    for video in videos:
        _write_detached_labels(target, video, _find_label_files(source, video))
    _write_legacy_hashes(target, find_legacy_hashes(source, videos))


def find_legacy_hashes(results: Results, videos: Iterable[Video]) -> set[str]:
    """Return the content hashes without an `index_version`, of `videos` and of the rows that have left `results`."""
    file = _get_legacy_file(results)
    stored = file.read().decode(errors="replace").split() if file.has_file() else []
    return {*stored, *(str(video.content_hash) for video in videos if _is_legacy(video))}


def has_detached_labels(results: Results) -> bool:
    return bool(_list_detached_labels(results))


def copy_video_table(file: Location, results: Results, table: str, video: Video, track_offset: int = 0) -> None:
    """Write the rows of `file` as the `table` of `video`, under its video and sequence IDs."""
    rows = read_parquet(file)
    id_columns = {name: pa.repeat(getattr(video, name), len(rows)) for name in ("video_id", "sequence_id")}
    columns = dict(zip(rows.column_names, rows.columns, strict=True)) | id_columns
    if track_offset:
        columns["track_id"] = pc.add(rows["track_id"], track_offset)
    results.write_table(table, video.video_id, pa.table(columns), get_stored_settings(rows))


def _stage_regrouped_labels(
    results: Results,
    transaction: Transaction,
    regrouped: Sequence[tuple[Video, Video]],
    kept: Sequence[tuple[Video, Video]],
) -> None:
    """Each former sequence numbered its tracks independently, so shift their IDs past those of the others."""
    groups: dict[str, dict[str, list[Video]]] = {new.sequence_id: defaultdict(list) for _, new in regrouped}
    for old, new in sorted(kept, key=lambda pair: (pair[0].sequence_id != pair[1].sequence_id, pair[1].chapter)):
        if new.sequence_id in groups:
            groups[new.sequence_id][old.sequence_id].append(new)
    for sequence_id, videos_by_origin in groups.items():
        next_id = None
        for origin, videos in videos_by_origin.items():
            track_ids = [read_imported(results, "labels", video.video_id)["track_id"] for video in videos]
            limits = pc.min_max(pa.concat_arrays([ids.combine_chunks() for ids in track_ids])).as_py()
            offset = 0 if next_id is None or limits["min"] is None else max(0, next_id - limits["min"])
            next_id = next_id if limits["max"] is None else limits["max"] + offset + 1
            for video in videos if origin != sequence_id else ():
                if file := find_imported_file(results, "labels", video.video_id):
                    copy_video_table(file, transaction.staged, "labels", video, offset)


def _is_legacy(video: Video) -> bool:
    return video.index_version is None and bool(video.size_bytes and video.content_hash)


def _get_legacy_file(results: Results) -> Location:
    return results.edits_directory / "legacy-index.txt"


def _write_legacy_hashes(results: Results, hashes: set[str]) -> None:
    if hashes:
        _get_legacy_file(results).write("\n".join(sorted(hashes)).encode())


def _list_label_files(results: Results) -> set[str]:
    return {name for table in LABEL_TABLES for name in (results.root / table).list_names()}


def _has_labels(results: Results, video: Video) -> bool:
    return any(results.get_file(table, video.video_id).has_file() for table in LABEL_TABLES)


def _find_label_files(results: Results, video: Video) -> _LabelFiles:
    return {table: file for table in LABEL_TABLES if (file := find_imported_file(results, table, video.video_id))}


def _write_detached_labels(results: Results, video: Video, files: _LabelFiles) -> None:
    for table, file in files.items():
        (results.edits_directory / "detached" / _get_directory_name(video) / f"{table}.parquet").write(file.read())


def _list_detached_labels(results: Results) -> defaultdict[str, dict[str, _LabelFiles]]:
    """Return the files by content hash, directory name and table."""
    root, labels = results.edits_directory / "detached", defaultdict[str, dict[str, _LabelFiles]](dict)
    for path in root.list_files_recursively():
        name, _, file_name = path.partition("/")
        if (table := file_name.removesuffix(".parquet")) in LABEL_TABLES:
            labels[name.partition("-")[0]].setdefault(name, {})[table] = root / path
    return labels


def _get_directory_name(video: Video) -> str:
    return f"{video.content_hash}-{compute_digest(video.video_id)}"
