"""A file or directory on disk or S3. Every I/O failure is raised as an OSError."""

import contextlib
import itertools
import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import fsspec

from fishray.errors import UsageError
from fishray.storage import s3_requests

PathLike = str | os.PathLike[str]

_FILESYSTEM_OPTIONS: dict[str, dict[str, Any]] = {
    "s3": {
        "use_listings_cache": False,  # a cached listing would omit files that other nodes have written
        "default_cache_type": "blockcache",  # a video's header is read repeatedly, but downloaded only once
        # Uploads carry Content-MD5. R2, Google Cloud Storage and older MinIO refuse a second checksum.
        "config_kwargs": dict.fromkeys(
            ("request_checksum_calculation", "response_checksum_validation"), "when_required"
        ),
    },
    "hf": {},
}
_BLOCK_BYTES = 2 * 2**20
_MAX_DELETED_KEYS = 1000
_CONFLICT_DELAYS_S = (0.1, 0.3, 1.0, 3.0)
# Each variable lists buckets, separated by commas.
_BUCKET_OPTIONS = {"FISHRAY_S3_ANONYMOUS": "anon", "FISHRAY_S3_REQUESTER_PAYS": "requester_pays"}
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_DRIVE = re.compile(r"[A-Za-z]:")


@contextlib.contextmanager
def _convert_connection_errors() -> Iterator[None]:
    """Raise client errors as ConnectionError: s3fs converts error responses, but not failed connections."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp", "httpx")):  # slow to import
            raise ConnectionError(str(error)) from error
        raise


def escape_path(path: str) -> str:
    """Return `path` as valid UTF-8, which Parquet requires. `Location` accepts the result in place of `path`."""
    return path.encode(errors="backslashreplace").decode()


def get_version(info: dict[str, Any]) -> str:
    """Return the ETag or the modification time in a file's `info`."""
    return str(info.get("ETag") or info.get("mtime"))


@dataclass(frozen=True)
class Location:
    """Stores only the URL, so that each process creates its own client. Names are never expanded as globs."""

    url: str

    def __post_init__(self) -> None:
        if "\\udc" in self.url and self.is_local:  # reverses `escape_path`
            object.__setattr__(self, "url", _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), self.url))

    @classmethod
    def from_path(cls, path: PathLike) -> "Location":
        url = os.fspath(path).removeprefix("file://")
        protocol, separator, bucket_and_key = url.partition("://")
        if not separator:
            return cls(Path(url).expanduser().resolve().as_posix())
        # Both messages omit the URL, because it may contain credentials.
        if protocol not in _FILESYSTEM_OPTIONS:
            raise UsageError(f"a path must be local, s3:// or hf://, not {protocol}://")
        if protocol == "s3" and {"@", ":"} & set(bucket_and_key.partition("/")[0]):
            raise UsageError("an s3:// path starts with the bucket; keys and endpoint belong in AWS_* variables")
        return cls(url.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(self.prefix + name)

    @property
    def prefix(self) -> str:
        """The start of every descendant's URL. The URL of a root, such as `/` or `E:/`, already ends with a slash."""
        return f"{self.url.removesuffix('/')}/"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        url = self.url.rpartition("/")[0]
        return Location(f"{url}/" if _DRIVE.fullmatch(url) else url)  # `E:` is the drive's working directory

    def contains(self, path: str) -> bool:
        """Return whether `path` is this location or one of its descendants."""
        return Location(path).prefix.startswith(self.prefix)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_s3(self) -> bool:
        return self.url.startswith("s3://")

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        protocol = "file" if self.is_local else self.url.partition("://")[0]
        options = _FILESYSTEM_OPTIONS.get(protocol, {})
        if protocol == "s3":
            bucket = self.url.split("/")[2]
            buckets = {option: os.environ.get(name, "").replace(" ", "") for name, option in _BUCKET_OPTIONS.items()}
            options = options | {option: True for option, names in buckets.items() if bucket in names.split(",")}
        return fsspec.filesystem(protocol, **options)

    def exists(self) -> bool:
        """Raise OSError if existence is unknown, so that an unreachable directory is not treated as a new one."""
        try:
            return bool(self.get_info())
        except (FileNotFoundError, NotADirectoryError):
            return False

    @_convert_connection_errors()
    def has_file(self) -> bool:
        """Like `exists`, for a name that is never a directory. On S3 it saves a listing."""
        try:
            return bool(s3_requests.head_object(self.filesystem, self.url)) if self.is_s3 else self.exists()
        except FileNotFoundError:
            return False

    @_convert_connection_errors()
    def get_info(self) -> dict[str, Any]:
        return self.filesystem.info(self.url)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _convert_connection_errors(), self.filesystem.open(self.url, "rb", block_size=_BLOCK_BYTES) as file:
            yield file

    @_convert_connection_errors()
    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        options = {"max_concurrency": 1} if self.is_s3 else {}  # Otherwise s3fs first asks for the size.
        return self.filesystem.cat_file(self.url, start=start, end=end, **options)

    @_convert_connection_errors()
    def write(self, content: bytes) -> None:
        """Replace the file atomically: readers see either the old content or the new content."""
        if not self.is_local:
            self._upload(content)
            return
        with self._write_temporary_file(content) as temporary_file:
            temporary_file.replace(self.url)

    @_convert_connection_errors()
    def upload_file(self, source: Path) -> None:
        """Upload `source` to S3 atomically."""
        self._upload(source)

    def _upload(self, source: bytes | Path, mode: str = "overwrite") -> None:
        if not self.is_s3:
            raise PermissionError(f"{self.url}: fishray writes only to disk and to S3")
        s3_requests.upload_object(self.filesystem, self.url, source, mode)

    @_convert_connection_errors()
    def create_exclusive(self, content: bytes) -> bool:
        """Write the file durably unless it exists. Exactly one of several concurrent callers gets True."""
        try:
            if self.is_local:
                self._create_on_disk(content)
            else:
                self._create_on_s3(content)
        except OSError:  # the error varies by S3 server, and a retried request may conflict with its own object
            if not self.exists():
                raise
            return not self.is_local and self.read() == content
        return True

    def _create_on_s3(self, content: bytes) -> None:
        """S3 answers 409 to concurrent conditional writes, of which none may succeed, so retry those."""
        if self.has_file():  # Some servers, such as rclone's, ignore the condition and would overwrite the file.
            raise FileExistsError(self.url)
        for delay_s in (*_CONFLICT_DELAYS_S, None):
            try:
                self._upload(content, mode="create")
                return
            except OSError as error:
                status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
                if status != HTTPStatus.CONFLICT or delay_s is None:
                    raise
                time.sleep(delay_s)

    def _create_on_disk(self, content: bytes) -> None:
        with self._write_temporary_file(content) as temporary_file:
            try:
                os.link(temporary_file, self.url)
            except FileExistsError:
                raise
            except OSError:  # exFAT and some network filesystems have no hard links
                Path(self.url).touch(exist_ok=False)
                temporary_file.replace(self.url)
        with contextlib.suppress(OSError):  # some platforms cannot fsync a directory
            directory_fd = os.open(self.parent.url, os.O_RDONLY)
            try:
                os.fsync(directory_fd)
            finally:
                os.close(directory_fd)

    @contextlib.contextmanager
    def _write_temporary_file(self, content: bytes) -> Iterator[Path]:
        temporary_file = Path(self.parent.url, f".{uuid.uuid4().hex}.draft")
        temporary_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_file.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # otherwise a power failure could persist the rename without the content
            yield temporary_file
        finally:
            temporary_file.unlink(missing_ok=True)

    @_convert_connection_errors()
    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.rm_file(self.url)

    @_convert_connection_errors()
    def delete_children(self, names: Sequence[str]) -> None:
        """Delete the files at the relative paths `names`: on S3, a thousand with each request."""
        bucket, prefix = s3_requests.split_url(self.prefix)
        for batch in itertools.batched(names, _MAX_DELETED_KEYS):
            if not self.is_local:
                keys = {"Objects": [{"Key": prefix + name} for name in batch], "Quiet": True}
                with contextlib.suppress(OSError):  # Google Cloud Storage has no such request.
                    if not self.filesystem.call_s3("delete_objects", Bucket=bucket, Delete=keys).get("Errors"):
                        continue
            for name in batch:
                (self / name).delete()

    @_convert_connection_errors()
    def list_names(self, prefix: str = "") -> list[str]:
        """Return the sorted names in this directory that start with `prefix`, which S3 filters by itself."""
        if self.is_local:
            with contextlib.suppress(FileNotFoundError):
                names = sorted(os.listdir(self.url))  # noqa: PTH208
                return [name for name in names if name.startswith(prefix)] if prefix else names
        return [file.name for file, _ in self.iter_children(prefix)]

    def iter_children(self, prefix: str = "") -> Iterator[tuple["Location", dict[str, Any]]]:
        """Yield each entry whose name starts with `prefix`, with its fsspec info. A missing directory has none.

        The entries are sorted by name, because their order differs between filesystems and between S3 servers.
        """
        with _convert_connection_errors(), contextlib.suppress(FileNotFoundError):
            entries = self._list_objects(prefix) if self.is_s3 else self.filesystem.ls(self.url, detail=True)
            for info in sorted(entries, key=itemgetter("name")):
                if (name := info["name"].rpartition("/")[2]) and name.startswith(prefix):
                    yield self / name, info

    @_convert_connection_errors()
    def list_files_recursively(self) -> dict[str, dict[str, Any]]:
        """Return the fsspec info of the files at any depth, keyed and sorted by relative path."""
        if self.is_s3:
            prefix = s3_requests.split_url(self.prefix)[1]
            objects = sorted(self._list_objects("", is_recursive=True), key=itemgetter("name"))
            return {info["name"].removeprefix(prefix): info for info in objects}
        prefix = self.prefix.rpartition("://")[2]
        entries = self.filesystem.find(self.url, detail=True).items()  # fsspec sorts them
        return {path.removeprefix(prefix): info for path, info in entries if path != prefix.rstrip("/")}

    def _list_objects(self, name_prefix: str, is_recursive: bool = False) -> list[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError):  # of the bucket
            return list(s3_requests.iter_objects(self.filesystem, self.prefix + name_prefix, is_recursive))
        return []
