"""The directory in which private Ray clusters keep their logs and sockets, separate from other programs' sessions."""

import os
import re
import shutil
import sys
from pathlib import Path

import psutil
from ray._common.utils import get_default_system_temp_dir

from fishray.errors import FishrayError

KEPT_SESSION_COUNT = 5
_SESSION_NAME = re.compile(r"session_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d{6}_(?P<pid>\d{1,9})")
_LONGEST_SOCKET_PATH = "ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"
_MAX_SOCKET_PATH_BYTES = 103 if sys.platform == "darwin" else 107


def make_sessions_directory() -> Path:
    """Return `fishray-<user ID>/ray` in `RAY_TMPDIR` or `TMPDIR`, or in `/tmp` if a socket path would be too long."""
    temporary_directory = Path(get_default_system_temp_dir()).absolute()
    if sys.platform == "win32":  # The temporary directory is per user, and Ray uses TCP sockets.
        return temporary_directory / "fishray" / "ray"
    # Ray makes its directory world-writable, so the parent restricts access.
    parent = temporary_directory / f"fishray-{os.getuid()}"
    if len(os.fsencode(parent / _LONGEST_SOCKET_PATH)) > _MAX_SOCKET_PATH_BYTES:
        parent = Path("/tmp", parent.name)
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if parent.is_symlink() or parent.stat().st_uid != os.getuid():
            raise PermissionError("it is a symbolic link or belongs to another user")
    except OSError as error:
        raise FishrayError(f"{parent}: cannot hold Ray's logs: {error}; set RAY_TMPDIR to another directory") from error
    return parent / "ray"


def delete_old_sessions(sessions_directory: Path) -> None:
    """Keep the latest `KEPT_SESSION_COUNT` ended sessions and all live ones. This process must have no live session."""
    ended_sessions = [
        session
        for session, pid in _list_sessions(sessions_directory)
        if pid == os.getpid() or not psutil.pid_exists(pid)
    ]
    for session in ended_sessions[:-KEPT_SESSION_COUNT]:
        shutil.rmtree(session, ignore_errors=True)  # Another process may be deleting it too.


def find_log_directory(sessions_directory: Path) -> Path:
    """Return the log directory of this process's latest session, or `sessions_directory` if it has none."""
    sessions = [session for session, pid in _list_sessions(sessions_directory) if pid == os.getpid()]
    return sessions[-1] / "logs" if sessions else sessions_directory


def _list_sessions(sessions_directory: Path) -> list[tuple[Path, int]]:
    """Return each session's directory and its driver's process ID, oldest first."""
    paths = sorted(sessions_directory.glob("session_*"))
    return [(path, int(match["pid"])) for path in paths if (match := _SESSION_NAME.fullmatch(path.name))]
