"""Reading text and YAML, writing large files atomically, concurrent I/O, name patterns and digests."""

import contextlib
import hashlib
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from fishray.errors import FishrayError, UsageError
from fishray.storage.location import Location

_REMOTE_THREADS = 16


def map_io[T, R](function: Callable[[T], R], items: Iterable[T], *locations: Location) -> Iterator[R]:
    """`map` for I/O on small files. Uses threads if any of `locations` is remote, where latency dominates."""
    is_local = all(location.is_local for location in locations)
    yield from map(function, items) if is_local else map_in_threads(function, items)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int = _REMOTE_THREADS
) -> Iterator[R]:
    """Yield `function(item)` in the order of `items`. Closing the iterator cancels the calls that have not started."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items)


def match_name(name: str, pattern: str) -> bool:
    """Match a glob or a prefix of complete words: `reef1` matches `reef1-top` and `reef1/GX0042`, but not `reef12`."""
    is_prefix = name.startswith(pattern) and not (pattern[-1:].isalnum() and name[len(pattern) :][:1].isalnum())
    return is_prefix or fnmatchcase(name, pattern)


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Compare runs of digits as integers, so that `part2` sorts before `part10`. `name` breaks ties."""
    return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", name))], name


def compute_digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def read_text(path: str) -> str:
    try:
        with Location.from_path(path).open() as file:
            return io.TextIOWrapper(file, "utf-8-sig").read()
    except UnicodeDecodeError:
        raise FishrayError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise FishrayError(f"{path}: cannot be read ({error.strerror or type(error).__name__})") from None


def read_yaml_mapping(path: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[str, Any]:
    try:
        values = yaml.load(read_text(path), loader)
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a scalar such as `0x_` or `!!int a`
        raise UsageError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path}: expected lines of 'setting: value'")
    return values


def validate_output_file(file: Location, suffixes: tuple[str, ...], replace: bool) -> Location:
    """Return `file`. Raise `UsageError` if it has none of `suffixes`, or if it exists and `replace` is false."""
    if not file.name.lower().endswith(suffixes):
        raise UsageError(f"{file}: --out must end in {' or '.join(suffixes)}")
    if not replace and file.exists():
        raise UsageError(f"{file} already exists; add --replace to overwrite it")
    return file


def reject_existing_model(model_file: Location) -> None:
    """Raise `UsageError` if a finished training has already written `model_file`."""
    if model_file.exists():
        raise UsageError(f"{model_file.parent} already holds a trained model; choose another --out")


@contextlib.contextmanager
def stage_file(file: Location) -> Iterator[Path]:
    """Yield a local temporary path, which replaces `file` only if the block raises no exception."""
    local_directory = Path(file.parent.url or "/") if file.is_local else None
    if local_directory:
        _prepare_output_file(Path(file.url))
    with tempfile.TemporaryDirectory(prefix=".fishray-", dir=local_directory) as temporary_directory:
        temporary_file = Path(temporary_directory, file.name)
        yield temporary_file
        if local_directory:
            temporary_file.replace(file.url)
        else:
            file.upload_file(temporary_file)


def write_chunks(file: Location, chunks: Iterable[bytes]) -> None:
    with stage_file(file) as temporary_file, temporary_file.open("wb") as stream:
        stream.writelines(chunks)


def _prepare_output_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a directory or a device; --out must name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
