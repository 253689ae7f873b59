"""Video to tracks on one GPU, against `yolo track` in half precision, without Ray: python -m benchmarks.gpu_speed CLIP

Plain processes stand in for the actors, in the numbers that a cluster would give this machine. The boxes are also
compared with ultralytics' in float32. `--backend torch` takes the same steps on a CPU.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import fishray
from benchmarks.detection_speed import read_first_boxes
from benchmarks.videos import Encoding, write_repeated_videos
from fishray.cluster.executor import Executor
from fishray.cluster.resources import Node
from fishray.metrics.detection_errors import measure_agreement

_work = None


def _warm_up(work, item, lock, ready) -> None:
    global _work
    _work = work
    try:
        with lock:  # a segment that several have begun looks like one that keeps crashing
            work(item)
    finally:
        ready.wait()


def _call_worker(item):
    return _work(item)


def map_on_processes(_, start_times_s: list[float], shape, work, items, source=None):
    """The clock starts once each process has loaded its network and recorded its graph."""
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(shape.actor_count + 1)
    with context.Pool(shape.actor_count, _warm_up, (work, items[-1], context.Lock(), ready)) as pool:
        ready.wait()
        start_times_s.append(time.perf_counter())
        yield from pool.imap_unordered(_call_worker, items)


def main() -> None:
    from benchmarks.peer import Peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--model", default="starter", help="with one class: a file, or an architecture")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--seconds", type=int, default=600, help="of 1080p H.264")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--backend", choices=["cuda", "torch"], default="cuda")
    arguments = parser.parse_args()
    on_gpu, start_times_s = arguments.backend == "cuda", []
    with tempfile.TemporaryDirectory() as temporary:
        scratch, frames = Path(temporary), 30 * arguments.seconds
        peer = Peer.from_model(arguments.model, arguments.image_size, scratch)
        videos, results = (
            write_repeated_videos(arguments.clip, scratch, Encoding(), 30, arguments.seconds),
            scratch / "results",
        )
        settings = {"detect.backend": arguments.backend, "detect.image_size": peer.image_size}
        settings |= {"cluster.workers": arguments.workers, "cluster.min_work_s": 1e9}
        scheduling = {
            "nodes": [Node(os.cpu_count(), on_gpu)],
            "stream_rows": functools.partialmethod(map_on_processes, start_times_s),
        }
        with mock.patch.multiple(Executor, **scheduling):
            summary = fishray.run(videos, results, peer.checkpoint, overrides=settings)
        fishray_rate, files = frames / (time.perf_counter() - start_times_s[0]), list(videos.iterdir())
        assert summary.exit_status == 0, summary.videos[0].error
        peer_rate = peer.measure_track_rate(
            files, 1000, **({"device": 0, "quantize": 16} if on_gpu else {"device": "cpu"})
        )
        boxes = read_first_boxes(results, peer.image_size / 1920)
        comparison = measure_agreement(list(boxes.values()), peer.predict_boxes(files[0], list(boxes), device="cpu"))
    print(f"{summary.last_run.actors} processes: {dict(summary.last_run.frames_by_backend)}")
    print(f"fishray {fishray_rate:.1f} frames/s, yolo track {peer_rate:.1f}: {fishray_rate / peer_rate:.2f}×")
    print(f"Equal to ultralytics in float32: {comparison.equal_fraction or 0:.1%} of {comparison.box_count} boxes")


if __name__ == "__main__":
    main()
