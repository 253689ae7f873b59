"""Indexes and decodes a video source, which is a video file or a directory of numbered images."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.errors import DamagedFileError, FishrayError
from fishray.formats.mot import read_frame_rate
from fishray.results.checkpoints import compute_cache_key, get_index_file
from fishray.results.store import Results, get_stored_settings, read_parquet, write_parquet
from fishray.results.videos import Video
from fishray.storage.archive import find_numbered_frames
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location
from fishray.video import decode
from fishray.video.container import InvalidVideoError
from fishray.video.decode import DecodedFrame, Pixels
from fishray.video.index import INDEX_VERSION, VideoIndex, build_index
from fishray.video.scaling import FrameScaler

_INDEX_ARRAYS = ("timestamps", "keyframes")


class FrameReader:
    """Reads the frames of a video in a results directory, with the frame numbers and orientation used in detection."""

    def __init__(self, results: Results, video: Video) -> None:
        self._results, self._video = results, video

    @functools.cached_property
    def index(self) -> VideoIndex:
        source, cache_key = Location(self._video.path), compute_cache_key(self._video)
        with self._translate_errors():
            if compute_content_hash(source) != self._video.content_hash:
                raise FishrayError(f"{source}: not the video that these results were made from")
            with contextlib.suppress(DamagedFileError):
                return read_index(self._results, cache_key)
            return index_source(source, self._video.fps, self._video.index_version)

    def iter_frames(self, start: int, stop: int, size: tuple[int, int] | None = None) -> Iterator[tuple[int, Pixels]]:
        """Yield (frame number, upright RGB image of `size`), skipping damaged frames."""
        scaler = FrameScaler(self.index, size or (self.index.width, self.index.height))
        with self._translate_errors():
            for number, frame in decode_source(Location(self._video.path), self.index, start, stop):
                yield number, scaler(frame)

    def iter_selected_frames(self, numbers: NDArray[np.int64]) -> Iterator[tuple[int, Pixels]]:
        """Like `iter_frames`, at full size, for the increasing frame `numbers`."""
        index = self.index
        scaler, in_range = FrameScaler(index, (index.width, index.height)), numbers[numbers < len(index.timestamps)]
        decoded = decode_selected_source(Location(self._video.path), index, in_range) if len(in_range) else ()
        with self._translate_errors():
            for number, frame in decoded:
                if frame is not None:
                    yield number, scaler(frame)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, InvalidVideoError) as error:
            raise FishrayError(f"{self._video.path}: the video cannot be read: {error}") from error


def index_source(source: Location, directory_fps: float | None, version: int | None = INDEX_VERSION) -> VideoIndex:
    if source.get_info()["type"] == "directory":
        names = find_numbered_frames(file.name for file, _ in source.iter_children())
        fps = resolve_frame_rate(source, directory_fps)
        return decode.index_image_sequence(names, fps, lambda name: (source / name).read())
    with source.open() as file:
        return build_index(file, version)


def decode_source(
    source: Location, index: VideoIndex, start: int, stop: int, threads: int = 1
) -> Iterator[tuple[int, DecodedFrame]]:
    stop = min(stop, len(index.timestamps))
    if index.file_names:
        yield from decode.decode_image_sequence(index, start, stop, lambda name: (source / name).read())
    elif start < stop:
        with source.open() as file:
            yield from decode.decode_range(file, index, start, stop, threads)


def decode_selected_source(
    source: Location, index: VideoIndex, numbers: NDArray[np.int64], threads: int = 1
) -> Iterator[tuple[int, DecodedFrame | None]]:
    """Yield (frame number, frame) for the increasing frame `numbers`. A damaged frame is None."""
    if index.file_names:
        for number in numbers.tolist():
            yield next(decode_source(source, index, number, number + 1), (number, None))
    else:
        with source.open() as file:
            yield from decode.decode_selected(file, index, numbers, threads)


def resolve_frame_rate(directory: Location, default_fps: float | None) -> float:
    """Use `seqinfo.ini`, then `default_fps`. Images have no timestamps, and a guessed rate would falsify every time."""
    try:
        fps = read_frame_rate(directory.parent) or default_fps
    except FishrayError as error:
        raise ValueError(str(error)) from error
    if not fps:
        raise ValueError("a directory of frames needs a rate: set archive.folder_fps, or skip it with archive.exclude")
    return fps


def read_index(results: Results, cache_key: str) -> VideoIndex:
    stored = read_parquet(get_index_file(results, cache_key))
    arrays: dict[str, Any] = {name: np.asarray(stored[name][0].values) for name in _INDEX_ARRAYS}
    return VideoIndex(**get_stored_settings(stored) | arrays)


def write_index(results: Results, cache_key: str, index: VideoIndex) -> None:
    fields = vars(index).copy()
    arrays = pa.table({name: [fields.pop(name)] for name in _INDEX_ARRAYS})
    write_parquet(get_index_file(results, cache_key), arrays, fields)
