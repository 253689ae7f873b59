"""`fishray export mot`: tracks in MOTChallenge format."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fishray.errors import UsageError
from fishray.formats import mot
from fishray.formats.mot import NO_CLASS, NO_CONFIDENCE, MotRows
from fishray.pipeline.open_results import open_results
from fishray.results.columns import stack_columns
from fishray.results.manifest import read_tracked_sequences
from fishray.results.readers import TRACK_TABLES, apply_stored_classes, get_counted_table_name, read_animal_tracks
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS
from fishray.storage.location import Location, PathLike


def export_mot(results: PathLike, out: PathLike, *, table: str = "corrected_tracks") -> list[str]:
    """Write `out/<sequence>.txt` in MOTChallenge format for each tracked sequence.

    Args:
        results: The results directory.
        out: The output directory.
        table: `corrected_tracks` (the tracks with any edits from review) or the model's `tracks`.
    Returns:
        The written paths. A sequence without tracks has an empty file; one that could not be analysed has no file.
    Raises:
        FishrayError: `results` contains no tracks, or `table` is invalid (`UsageError`).
    """
    if table not in TRACK_TABLES:
        raise UsageError(f"--table must be {' or '.join(TRACK_TABLES)}, not '{table}'")
    store, paths = open_results(results), []
    for name, chapters in read_tracked_sequences(store).items():
        file = Location.from_path(out) / f"{name}.txt"
        file.write(mot.format_rows(_read_mot_rows(store, table, chapters)).encode())
        paths.append(file.url)
    return paths


def _read_mot_rows(results: Results, table: str, chapters: list[Video]) -> MotRows:
    """Number the frames consecutively across `chapters`, as if the files were concatenated."""
    sequence_id = chapters[0].sequence_id
    stored_table = get_counted_table_name(results, sequence_id) if table == "corrected_tracks" else table
    tracks = read_animal_tracks(results, stored_table, sequence_id)
    tracks = apply_stored_classes(results, sequence_id, tracks) if table == "corrected_tracks" else tracks
    scores = tracks["score"].fill_null(1).to_numpy()  # A box that a reviewer drew has no score.
    first_frames = np.cumsum([0, *(video.frames_expected or 0 for video in chapters)])
    chapter = pc.index_in(tracks["video_id"], pa.array([video.video_id for video in chapters])).to_numpy()
    return MotRows(
        frames=first_frames[chapter] + tracks["frame"].to_numpy(),
        ids=tracks["track_id"].to_numpy(),
        boxes=stack_columns(tracks, BOX_COLUMNS),
        confidences=np.where(tracks["interpolated"], NO_CONFIDENCE, scores),
        classes=np.full(len(tracks), NO_CLASS),
    )
