"""Identifies a video by its content, and tells a file that has grown from another recording."""

import hashlib
from collections.abc import Sequence

from fishray.storage.archive import find_numbered_frames
from fishray.storage.files import compute_digest
from fishray.storage.location import Location, escape_path

_HASHED_BYTES = 2**16  # at each end
_SAMPLE_BYTES, _SAMPLE_COUNT = 1024, 5
_MIN_DISTINCT_BYTES = 100  # compressed video has about 250 in a sample; padding and unwritten ranges have few


def compute_content_hash(source: Location) -> str:
    """Hash a file's size, head and tail, or a directory's frame names and its first and last frames."""
    info = source.get_info()
    if info["type"] == "directory":
        return _hash_frames(source, _list_frames(source))
    return _hash_ends(info["size"], *_read_ends(source, info["size"]))


def sample_content(source: Location) -> list[str]:
    """Return "position:digest" for a few blocks or frames, which stay in place while an upload or recording goes on."""
    info = source.get_info()
    names = _list_frames(source) if info["type"] == "directory" else None
    length = info["size"] if names is None else len(names)
    indices = sorted({length * (index + 1) // (_SAMPLE_COUNT + 1) for index in range(_SAMPLE_COUNT)})
    positions = [str(index) if names is None else escape_path(names[index]) for index in indices]
    return [sample for position in positions if (sample := _read_sample(source, position))]


def is_same_recording(
    source: Location, content_hash: str, samples: Sequence[str] | None, size_bytes: int, frame_count: int
) -> bool:
    """Return whether `source` continues or completes the video that the other arguments describe."""
    info = source.get_info()
    if info["size"] < size_bytes:
        return False
    if samples and 2 * sum(_read_sample(source, s.rpartition(":")[0]) == s for s in samples) > len(samples):
        return True
    if info["type"] == "directory":
        return _hash_frames(source, _list_frames(source)[:frame_count]) == content_hash
    head, tail = _read_ends(source, size_bytes)
    # An upload that allocates the whole file first leaves a tail of zeros.
    return content_hash in (_hash_ends(size_bytes, head, tail), _hash_ends(size_bytes, head, bytes(len(tail))))


def _list_frames(directory: Location) -> list[str]:
    frames = find_numbered_frames(file.name for file, _ in directory.iter_children())
    return [frames[number] for number in sorted(frames)]


def _hash_frames(directory: Location, names: list[str]) -> str:
    return compute_digest(names, [compute_content_hash(directory / name) for name in names[:1] + names[-1:]])


def _read_ends(file: Location, size: int) -> tuple[bytes, bytes]:
    length = min(size, _HASHED_BYTES)
    return (file.read(0, length), file.read(size - length, size)) if size else (b"", b"")


def _hash_ends(size: int, head: bytes, tail: bytes) -> str:
    return hashlib.sha256(b"%d" % size + head + tail).hexdigest()[:16]


def _read_sample(source: Location, position: str) -> str | None:
    """`position` is a byte offset or a frame's file name. Return None where the content identifies nothing."""
    if not position.isdecimal():
        return f"{position}:{compute_content_hash(source / position)}" if (source / position).exists() else None
    block = source.read(int(position), int(position) + _SAMPLE_BYTES)
    return f"{position}:{hashlib.sha256(block).hexdigest()[:16]}" if len(set(block)) >= _MIN_DISTINCT_BYTES else None
