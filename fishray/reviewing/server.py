"""`fishray review`: correct boxes and tracks in a browser."""

import contextlib
import errno
import logging
import mimetypes
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import uvicorn
from starlette.types import ASGIApp

from fishray.corrections.box_table import BoxTable
from fishray.corrections.overlay import match_boxes
from fishray.errors import FishrayError
from fishray.pipeline.open_results import apply_pending_edits
from fishray.results.store import Results
from fishray.reviewing.auth import is_loopback
from fishray.reviewing.refresher import TableRefresher
from fishray.reviewing.routes import build_app
from fishray.reviewing.unanalysed import add_unanalysed_videos
from fishray.storage.location import Location

DEFAULT_PORT = 8750

_log = logging.getLogger("fishray")


def create_listener(host: str, port: int | None) -> socket.socket:
    """If `port` is None, prefer `DEFAULT_PORT`, so that open tabs survive a restart, and fall back to a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return create_listener(host, 0)
        raise FishrayError(f"cannot listen on {host}, port {port or DEFAULT_PORT}: {error.strerror or error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm delays small responses by 40 ms
    return listener


def get_server_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}/"


def serve_app(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None], stop: threading.Event) -> None:
    mimetypes.add_type("text/javascript", ".js")  # Windows may map .js to text/plain, which browsers reject
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    _warm_up_libraries()
    with _stop_on_signals(stop):
        thread.start()
        try:
            on_ready()  # the socket already queues connections
            while thread.is_alive() and not stop.wait(0.5):
                pass
        finally:
            server.should_exit = True
            thread.join()


def _warm_up_libraries() -> None:
    """Load the Numba kernels and Arrow's lazy imports now, so that the first question and edit are not delayed."""
    pa.chunked_array([[0]]).to_numpy()
    box = BoxTable.from_frame_keys(np.zeros(1, np.int64), np.zeros(1), boxes=(0, 0, 1, 1))
    match_boxes(box, box)


@contextlib.contextmanager
def _stop_on_signals(stop: threading.Event) -> Iterator[None]:
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def serve_review(
    results: str | os.PathLike[str],
    *,
    videos: str | os.PathLike[str] | None = None,
    port: int | None = None,
    host: str = "127.0.0.1",
    token: bool = False,
    on_ready: Callable[[str], None] = _log.warning,
    stop: threading.Event | None = None,
) -> None:
    """Serve the review page until SIGINT, SIGTERM or `stop`.

    Args:
        results: Results directory, local or on S3.
        videos: Directory of videos to add to `results` without running a model. `results` is created if need be.
        port: TCP port. 0 selects a free port; None selects 8750, or a free port if that is in use.
        host: Address to listen on. Any address other than loopback requires a token.
        token: Require a token on loopback too.
        on_ready: Called with the URL to open, which includes the token.
        stop: Event that shuts the server down.

    Raises:
        FishrayError: `results` is not a results directory, or the port cannot be bound.
    """
    if videos is not None:
        add_unanalysed_videos(Results(results), Location.from_path(videos))
    store = Results.existing(results)
    secret = secrets.token_urlsafe(24) if token or not is_loopback(host) else None
    refresher = TableRefresher(lambda: apply_pending_edits(store))
    with create_listener(host, port) as listener, refresher.run_in_background():
        url = get_server_url(listener) + (f"?token={secret}" if secret else "")
        serve_app(build_app(store, refresher, secret), listener, lambda: on_ready(url), stop or threading.Event())
    if refresher.stale_reason:
        _log.warning("warning: every edit is saved, but %s", refresher.stale_reason)
