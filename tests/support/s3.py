"""A real S3 server on loopback, behind a TCP proxy that counts bytes, and can delay, answer or drop requests."""

import contextlib
import itertools
import json
import os
import socket
import socketserver
import subprocess
import threading
import time
from unittest import mock

from fishray.storage.location import Location

ACCESS_KEY, SECRET_KEY = "TESTACCESSKEY", "test-secret-that-must-never-be-written"
_THREAD_STATE = threading.local()


class S3Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.server_port, self.bytes_served = 0, 0
        self.drops = lambda request: False
        self.answers = lambda request: None  # may return a response, in place of the server's
        self.cpu_s = 0  # of the threads that forward data
        self.delay_s = 0  # added to each request
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.server_port)) as upstream:
            for connection in (upstream, self.request):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward_responses, args=(upstream,), daemon=True).start()
            while (data := self.request.recv(2**16)) and not self.server.drops(data):
                if response := self.server.answers(data):
                    self.request.sendall(response)
                    break
                if self.server.delay_s and b" HTTP/1.1\r\n" in data:
                    time.sleep(self.server.delay_s)
                upstream.sendall(data)
                self._add_cpu_time()
            upstream.shutdown(socket.SHUT_RDWR)

    def _add_cpu_time(self):
        previous_s, _THREAD_STATE.cpu_s = getattr(_THREAD_STATE, "cpu_s", 0), time.thread_time()
        self.server.cpu_s += _THREAD_STATE.cpu_s - previous_s

    def _forward_responses(self, upstream):
        with contextlib.suppress(OSError):
            while data := upstream.recv(2**16):
                self.server.bytes_served += len(data)
                self.request.sendall(data)
                self._add_cpu_time()
            self.request.shutdown(socket.SHUT_RDWR)


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def run_seaweedfs(weed, directory):
    """Yields the S3 port."""
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    (directory / "keys.json").write_text(
        json.dumps({"identities": [{"name": "t", "credentials": keys, "actions": ["Admin"]}]})
    )
    flags = [
        f"-{part}.port{kind}" for part, kind in itertools.product(("s3", "master", "volume", "filer"), ("", ".grpc"))
    ]
    ports = find_free_ports(len(flags))
    command = [
        weed,
        "server",
        "-s3",
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += [
        "-s3.config=keys.json",
        "-s3.port.iceberg=0",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=40",
    ]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    one_volume = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # more volumes add a 15 s delay
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, env=one_volume, stdout=log, stderr=log) as server,
    ):
        try:
            yield ports[0]
        finally:
            server.kill()


@contextlib.contextmanager
def run_rclone(rclone, directory):
    """Yields the S3 port."""
    (port,), data_directory = find_free_ports(1), directory / "data"
    data_directory.mkdir()
    command = [
        rclone,
        "serve",
        "s3",
        data_directory,
        f"--addr=127.0.0.1:{port}",
        f"--auth-key={ACCESS_KEY},{SECRET_KEY}",
    ]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen([*command, "--config=/dev/null"], stdout=log, stderr=log) as server,
    ):
        try:
            yield port
        finally:
            server.kill()


@contextlib.contextmanager
def record_requests():
    """Yield a list of the S3 operations that this process sends, apart from those of its actors."""
    from aiobotocore.client import AioBaseClient

    operations, make_call = [], AioBaseClient._make_api_call

    def record_call(client, name, parameters):
        operations.append((name, parameters.get("Key") or parameters.get("Prefix")))
        return make_call(client, name, parameters)

    with mock.patch.object(AioBaseClient, "_make_api_call", record_call):
        yield operations


def build_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        # Only botocore retries a 500, which SeaweedFS sends now and then. More attempts would slow the fault tests.
        "AWS_MAX_ATTEMPTS": "2",
    }


def make_bucket(name):
    bucket, deadline = Location(f"s3://{name}"), time.monotonic() + 90
    while True:
        try:
            bucket.filesystem.makedirs(name, exist_ok=True)
            (bucket / "ready").write(b"yes")
            return bucket
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.3)


def upload_directory(directory, url):
    for file in filter(lambda path: path.is_file(), directory.rglob("*")):
        (Location(url) / file.relative_to(directory).as_posix()).write(file.read_bytes())
    return url


def download_directory(url, directory):
    for name in Location(url).list_files_recursively():
        (Location.from_path(directory) / name).write((Location(url) / name).read())
    return directory
