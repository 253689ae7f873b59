"""Video to tracks on a CPU, against the machine's limit and `yolo track`: python -m benchmarks.detection_speed CLIP

CLIP is scaled, encoded and repeated for each case. All sides get the same weights and input size and all cores; fishray
and the peers also estimate camera motion and track. The limit is one process per core that only decodes what it must
and runs the network, in fishray's optimized form and order, on an image that is scaled already.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

import fishray
from benchmarks.videos import Encoding, write_repeated_videos
from fishray.detector.backends.base import load_network
from fishray.detector.loading import fetch_model, prepare_model
from fishray.detector.postprocess import Letterbox
from fishray.metrics.detection_errors import FrameBoxes, measure_agreement
from fishray.pipeline.detect import choose_batch_size
from fishray.results.frame_reader import decode_selected_source, index_source
from fishray.storage.location import Location
from fishray.video.sampling import sample_frames
from fishray.video.scaling import FrameScaler

LIMIT_S, PEER_FRAMES, COMPARED_FRAMES = 6, 120, 15


@dataclass(frozen=True)
class Case:
    encoding: Encoding
    piece_frames: int
    pieces: int
    files: int = 1
    fps: int | None = None


CASES = {
    "1080p": Case(Encoding(), 300, 6),
    "4k-hevc": Case(Encoding((3840, 2160), codec="libx265", layout="yuv420p10le"), 30, 60),
    "60-at-5": Case(Encoding(fps=60), 300, 72, fps=5),
    "long": Case(Encoding(), 300, 30),
    "500-short": Case(Encoding(), 60, 1, files=500),
    "500-tiny": Case(Encoding(), 15, 1, files=500),
}


def _measure_bare_rate(video: Path, model_file: Path, image_size: int, precision: str, fps: int | None) -> float:
    source, model = Location.from_path(video), prepare_model(fetch_model(str(model_file)))
    index = index_source(source, None)
    letterbox = Letterbox.from_frame_size((index.width, index.height), image_size, 32)
    network = load_network(model, "openvino", precision, 1, 0.05)
    ((_, first),) = decode_selected_source(source, index, np.array([0]))
    network(image := letterbox.pad_images([FrameScaler(index, letterbox.scaled_size)(first)]))
    selected_frames, started_s, done = sample_frames(index, fps).frames, time.perf_counter(), 0
    decoded = chain.from_iterable(decode_selected_source(source, index, selected_frames) for _ in count())
    while (elapsed_s := time.perf_counter() - started_s) < LIMIT_S:
        run = sum(1 for _ in islice(decoded, choose_batch_size(letterbox)))
        for _ in range(run):
            network(image)
        done += run
    return done / elapsed_s


def measure_limit_rate(*arguments) -> float:
    with multiprocessing.get_context("spawn").Pool() as pool:
        return sum(pool.starmap(_measure_bare_rate, [arguments] * os.cpu_count(), chunksize=1))


def time_run(videos: Path, model: Path, scratch: Path, overrides: dict) -> tuple[float, Path]:
    out, started_s = Path(tempfile.mkdtemp(dir=scratch)), time.perf_counter()
    assert fishray.run(videos, out, model, overrides=overrides).exit_status == 0
    return time.perf_counter() - started_s, out


def measure_startup_s(clip: Path, directory: Path, model: Path, scratch: Path, overrides: dict) -> float:
    """Time a run on two-frame videos. The first of the two runs fills the caches."""
    tiny = write_repeated_videos(clip, directory, Encoding((640, 360)), 2, 1, files=os.cpu_count())
    return min(time_run(tiny, model, scratch, overrides)[0] for _ in range(2))


def read_first_boxes(results: Path, scale: float) -> dict[int, FrameBoxes]:
    where = "WHERE video_id = 'video 0.mp4'"
    frames = fishray.query(results, f"SELECT frame FROM frames {where} ORDER BY 1 LIMIT {COMPARED_FRAMES}")["frame"]
    table = fishray.query(
        results, f"SELECT frame, x1, y1, x2, y2, score FROM detections {where} ORDER BY 1, score DESC"
    )
    rows = np.column_stack(table.columns)
    by_frame = {frame: rows[rows[:, 0] == frame] for frame in frames.to_pylist()}
    return {
        frame: (frame_rows[:, 1:5] * scale, np.zeros(len(frame_rows)), frame_rows[:, 5])
        for frame, frame_rows in by_frame.items()
    }


def main() -> None:
    from benchmarks.peer import Peer  # here, so that the limit's processes need not import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--model", default="starter", help="with one class: a file, or an architecture")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--precision", choices=["auto", "float32"], default="auto", help="of fishray and the limit")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pieces", type=int, help="another length, in place of each case's own")
    parser.add_argument("--footage", type=Path, help="a directory that keeps the videos for the next time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch, directory = Path(temporary), arguments.footage or Path(temporary)
        peer = Peer.from_model(arguments.model, arguments.image_size, scratch)
        settings = {"detect.image_size": peer.image_size, "detect.precision": arguments.precision}
        startup_s = measure_startup_s(arguments.clip, directory, peer.checkpoint, scratch, settings)
        print(f"Start-up: {startup_s:.1f} s. Rates are analysed frames per second; ratios are of the steady rate.")
        print("| Case | Frames | fishray, whole run | Steady | Limit | yolo, OpenVINO | yolo, PyTorch | Equal boxes |")
        for name in arguments.cases:
            case = CASES[name]
            pieces = arguments.pieces or case.pieces
            videos = write_repeated_videos(
                arguments.clip, directory, case.encoding, case.piece_frames, pieces, case.files
            )
            files, stride = sorted(videos.iterdir()), case.encoding.fps // (case.fps or case.encoding.fps)
            bare = files[0], peer.checkpoint, peer.image_size, arguments.precision, case.fps
            before, frames = measure_limit_rate(*bare), case.piece_frames * pieces * case.files // stride
            total_s, results = time_run(videos, peer.checkpoint, scratch, settings | {"detect.fps": case.fps})
            limit, steady = (before + measure_limit_rate(*bare)) / 2, frames / (total_s - startup_s)
            peers = [peer.measure_track_rate(files, PEER_FRAMES, export, vid_stride=stride) for export in (True, False)]
            fishray_boxes = read_first_boxes(results, peer.image_size / max(case.encoding.size))
            comparison = measure_agreement(
                list(fishray_boxes.values()), peer.predict_boxes(files[0], list(fishray_boxes))
            )
            cells = [
                name,
                f"{frames:,}",
                f"{frames / total_s:.1f}",
                f"{steady:.1f}",
                f"{limit:.1f} ({steady / limit:.0%})",
            ]
            cells += [f"{rate:.1f} ({steady / rate:.2f}×)" for rate in peers]
            print(
                "|",
                " | ".join([*cells, f"{comparison.equal_fraction or 0:.1%} of {comparison.box_count}"]),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
