"""A lease that allows one writer at a time in a results directory.

A writer creates its lease file and then lists the others. Of two concurrent writers at least one sees the other's
file, so the storage only has to provide consistent listings. A lease's age is measured on the store's clock, because
the clocks of two hosts may differ by more than `EXPIRY_S`.
"""

import contextlib
import os
import random
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from email.utils import parsedate_to_datetime

import psutil
from pydantic import BaseModel, Field, ValidationError

from fishray.errors import FishrayError
from fishray.results.store import Results
from fishray.storage.location import Location
from fishray.storage.s3_requests import head_object

HEARTBEAT_S = 25.0
EXPIRY_S = 120.0
_MAX_ATTEMPTS = 4
_WAIT_TIMEOUT_S = 600.0
_DEFAULT_SCOPE = "lease"

_held_by_this_process: set[Location] = set()


@contextlib.contextmanager
def acquire_lease(results: Results, *, brief: bool = False, scope: str = _DEFAULT_SCOPE) -> Iterator[None]:
    """Hold the lease. A dead holder's lease is invalid immediately on its own host, and after `EXPIRY_S` on others.

    Other writers wait for a `brief` holder, and fail on any other. Leases with different `scope` are independent.
    """
    lease = _LeaseRecord(results, brief, scope)
    try:
        lease.acquire()
        with lease.run_heartbeat():
            results.before_write = lease.confirm_ownership
            yield
    finally:
        results.before_write = None
        lease.release()


def get_lease_holder(results: Results) -> str | None:
    """Describe the live holder, if there is one. This needs no write access."""
    holder = _find_live_holder(_list_lease_files(results.work_directory / _DEFAULT_SCOPE), is_reader=True)
    return holder.name if holder else None


class _Holder(BaseModel):
    """The content of a lease file. `since` is the creation time of process `pid`, which detects a reused ID."""

    host: str
    pid: int = Field(gt=0, lt=2**31)
    since: float
    brief: bool = False

    @property
    def name(self) -> str:
        return f"process {self.pid} on {self.host}"


class _LeaseRecord:
    def __init__(self, results: Results, is_brief: bool, scope: str) -> None:
        self._root, self._directory = results.root, results.work_directory / scope
        self._file = self._directory / f"{uuid.uuid4().hex}.json"
        self._is_brief, self._renewed_at = is_brief, (time.time(), time.monotonic())
        self._loss_cause: str | None = None

    def acquire(self) -> None:
        for _ in range(_MAX_ATTEMPTS):
            if holder := self._wait_for_brief_holder():
                break
            _held_by_this_process.add(self._file)
            self._renew()
            other_files = [file for file in _list_lease_files(self._directory) if file != self._file]
            if not (holder := _find_live_holder(other_files)):
                for file in other_files:
                    file.delete()  # A suspended holder detects the deletion in `confirm_ownership`.
                return
            self.release()  # Both writers may have seen each other, so each retries after a random delay.
            time.sleep(random.SystemRandom().uniform(0, 0.5))
        raise FishrayError(f"{self._root}: in use by {holder and holder.name}; wait for it to end")

    def confirm_ownership(self) -> None:
        """Check that no other run acquired the lease during a gap in the heartbeat, such as a suspend or an outage."""
        # The monotonic clock stops during a suspend, and the wall clock can be set back.
        elapsed_s = max(time.time() - self._renewed_at[0], time.monotonic() - self._renewed_at[1])
        if not self._loss_cause and elapsed_s > EXPIRY_S / 2:
            files = _list_lease_files(self._directory)
            if self._file not in files or _find_live_holder(file for file in files if file != self._file):
                self._loss_cause = f"no heartbeat for {elapsed_s:.0f} s (limit {EXPIRY_S:.0f} s)"
            else:
                self._renew()
        if self._loss_cause:
            raise FishrayError(f"lease on {self._root} was lost to another run: {self._loss_cause}")

    @contextlib.contextmanager
    def run_heartbeat(self) -> Iterator[None]:
        def renew_periodically() -> None:
            while not stopped.wait(HEARTBEAT_S):
                with contextlib.suppress(OSError, FishrayError):  # The holder's next write raises the error.
                    self._detect_takeover()
                    self.confirm_ownership()
                    self._renew()

        stopped, thread = threading.Event(), threading.Thread(target=renew_periodically, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def release(self) -> None:
        if self._file in _held_by_this_process:
            _held_by_this_process.remove(self._file)
            with contextlib.suppress(OSError):  # The lease will expire.
                self._file.delete()

    def _detect_takeover(self) -> None:
        """Another writer can acquire the lease without a gap in the heartbeat if this file was damaged or deleted."""
        files = _list_lease_files(self._directory)
        if self._file not in files and (holder := _find_live_holder(files)):
            self._loss_cause = self._loss_cause or f"{holder.name} holds it"

    def _wait_for_brief_holder(self) -> _Holder | None:
        """Return the holder that remains after waiting up to `_WAIT_TIMEOUT_S` for brief ones."""
        deadline = time.monotonic() + _WAIT_TIMEOUT_S
        while True:
            holder = _find_live_holder(_list_lease_files(self._directory))
            if not holder or not holder.brief or time.monotonic() >= deadline:
                return holder
            time.sleep(0.1)

    def _renew(self) -> None:
        since = psutil.Process().create_time()
        holder = _Holder(host=socket.gethostname(), pid=os.getpid(), since=since, brief=self._is_brief)
        try:
            self._file.write(holder.model_dump_json().encode())
        except OSError as error:
            raise FishrayError(f"{self._root}: cannot be written: {error}") from error
        self._renewed_at = time.time(), time.monotonic()


def _list_lease_files(directory: Location) -> list[Location]:
    return [file for file, info in directory.iter_children() if file.name.endswith(".json") and info["type"] == "file"]


def _find_live_holder(files: Iterable[Location], is_reader: bool = False) -> _Holder | None:
    return next(filter(None, (_read_live_holder(file, is_reader) for file in files)), None)


def _read_live_holder(file: Location, is_reader: bool) -> _Holder | None:
    try:
        holder = _Holder.model_validate_json(file.read())
        if holder.host == socket.gethostname():
            is_this_process = holder.pid == os.getpid()
            if not (file in _held_by_this_process if is_this_process else _is_running(holder.pid, holder.since)):
                return None
        age_s = _measure_s3_age_s(file) if file.is_s3 else _measure_disk_age_s(file, is_reader)
    except (FileNotFoundError, ValidationError):  # Writes are atomic, so an invalid file is not an unfinished write.
        return None
    return holder if age_s < EXPIRY_S else None


def _measure_s3_age_s(file: Location) -> float:
    """Subtract the `Last-Modified` header from the `Date` header of the same response."""
    from botocore.exceptions import BotoCoreError  # slow to import

    try:
        response = head_object(file.filesystem, file.url)
    except BotoCoreError as error:
        raise ConnectionError(str(error)) from error
    server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
    return (server_time - response["LastModified"]).total_seconds()


def _measure_disk_age_s(file: Location, is_reader: bool) -> float:
    """Compare the modification time with that of a new file, because a file server sets both."""
    modified_at = file.filesystem.modified(file.url).timestamp()
    try:
        with tempfile.TemporaryFile(dir=file.parent.url) as probe:
            return os.fstat(probe.fileno()).st_mtime - modified_at
    except OSError as error:
        if is_reader:  # A read-only disk does not expose its clock. A reader only displays the result.
            return time.time() - modified_at
        raise FishrayError(f"{file.parent}: cannot be written: {error}") from error


def _is_running(pid: int, create_time: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - create_time) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
