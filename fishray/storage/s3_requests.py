"""S3 operations that take one request. s3fs follows each miss with others, to tell files from directories."""

import base64
import hashlib
import io
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.exceptions import FSTimeoutError

_PART_BYTES = 2**29  # s3fs uploads up to two parts as one request, and only that has Content-MD5
# aiohttp has no timeout while it sends a body, so an upload has a deadline that allows for retries and a slow link.
_UPLOAD_TIMEOUT_S, _MIN_UPLOAD_BYTES_PER_S = 600, 20_000


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def head_object(filesystem: AbstractFileSystem, url: str) -> dict[str, Any]:
    """Return the response. Raise FileNotFoundError unless `url` is an object."""
    bucket, key = split_url(url)
    return filesystem.call_s3("head_object", Bucket=bucket, Key=key, **filesystem.req_kw)


def upload_object(filesystem: AbstractFileSystem, url: str, source: bytes | Path, mode: str = "overwrite") -> None:
    """Upload the bytes or the file `source`. With `mode="create"`, the server refuses to replace an object."""
    from botocore.handlers import add_expect_header  # slow to import

    # aiohttp would wait for "100 Continue" without a timeout. That wait also costs a round trip.
    filesystem.connect().meta.events.unregister("before-call.s3", add_expect_header)
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as content:
        # Without Content-MD5, SeaweedFS stores an empty object when an upload is interrupted before its body.
        md5 = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).digest()
        timeout_s = _UPLOAD_TIMEOUT_S + content.seek(0, io.SEEK_END) / _MIN_UPLOAD_BYTES_PER_S
    options = {"ContentMD5": base64.b64encode(md5).decode(), "chunksize": _PART_BYTES, "timeout": timeout_s}
    try:
        if isinstance(source, Path):
            filesystem.put_file(str(source), url, mode=mode, **options)
        else:
            filesystem.pipe_file(url, source, mode=mode, **options)
    except FSTimeoutError as error:
        raise TimeoutError(f"the upload to {url} did not finish within {timeout_s:.0f} s") from error


def iter_objects(filesystem: AbstractFileSystem, url_prefix: str, is_recursive: bool) -> Iterator[dict[str, Any]]:
    """Yield the fsspec info of each entry whose URL starts with `url_prefix`. `name` is its key."""
    bucket, prefix = split_url(url_prefix)
    options = {"Bucket": bucket, "Prefix": prefix, **filesystem.req_kw} | ({} if is_recursive else {"Delimiter": "/"})
    filesystem.connect()
    # botocore's general parser of dates costs as much as the rest of a listing.
    filesystem.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_timestamp)
    while True:
        page = filesystem.call_s3("list_objects_v2", **options)
        for entry in page.get("CommonPrefixes", ()):
            yield {"name": entry["Prefix"][:-1], "size": 0, "type": "directory"}
        for entry in page.get("Contents", ()):
            if not entry["Key"].endswith("/"):  # Consoles and SeaweedFS list such a marker for a directory.
                yield entry | {"name": entry["Key"], "size": entry["Size"], "type": "file"}
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def _parse_timestamp(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:  # Headers have other formats than listings.
        from botocore.utils import parse_timestamp  # slow to import

        return parse_timestamp(text)
