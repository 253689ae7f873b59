"""The latency of `fishray review`, measured in Chromium on synthetic footage and tracks.

    python -m benchmarks.review_speed [--minutes 60] [--tracks 5000] [--deployments 1000]

A second of drawn 1080p footage, from one keyframe to the next, is repeated without being encoded again. The long
sequence is smooth, to keep its file small. Frames are timed on a short one that is as grainy as a camera's. The
campaign's deployments are hard links to one such file of 20 s, each with its own tracks.
"""

import argparse
import contextlib
import functools
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
from playwright.sync_api import Page, sync_playwright

from fishray.corrections.box_table import AnalysedFrameIndex, BoxOrigin, build_box_columns, concatenate_ranges
from fishray.pipeline.refresh import refresh_counts
from fishray.results.checkpoints import compute_cache_key
from fishray.results.frame_reader import index_source, write_index
from fishray.results.imported_tracks import write_imported_tracks
from fishray.results.store import Results
from fishray.results.videos import Video, write_videos
from fishray.schemas import MOTION_COLUMNS
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location
from fishray.synthetic.scene import Scene
from fishray.video.encode import write_video

Latencies = dict[str, list[float]]

GRAINY = (60, 14, 80)  # seconds, levels of grain, and tracks
CAMPAIGN = (20, 14, 12)
FPS, SIZE, TRACK_FRAMES = 30, (1920, 1080), 200
# From the key or click to the moment at which the canvas holds that frame, or the panel the new count.
_TIMER = """([selector, attribute]) => {
    window.waited = new Promise((resolve) => {
        let since;
        for (const type of ["keydown", "pointerdown"]) addEventListener(type, (event) => (since ??= event.timeStamp));
        const read = () => attribute ? document.querySelector(selector)?.dataset[attribute]
                                     : document.querySelector(selector).textContent;
        const before = read();
        new MutationObserver((_, observer) => {
            if (read() === before) return;
            observer.disconnect();
            resolve(performance.now() - since);
        }).observe(document.body, { subtree: true, childList: true, attributes: true });
    });
}"""


def write_repeated_video(path: Path, seconds: int, grain_levels: int) -> None:
    clip, rng = path.with_name("clip.mp4"), np.random.default_rng(0)
    image = Scene(1, 10, 1, SIZE).render_frame(0.5).pixels
    grain = rng.integers(0, grain_levels, (*image.shape[:2], 1), np.uint8)
    write_video(clip, (np.roll(image, 3 * n, 1) // 8 * 7 + np.roll(grain, 97 * n, 0) for n in range(FPS)), SIZE, FPS)
    with av.open(clip) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets, base = [packet for packet in source.demux(video=0) if packet.size], source.streams.video[0].time_base
        for second, packet in itertools.product(range(seconds), packets):
            copy, shift = av.Packet(bytes(packet)), int(second / base)
            copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
            copy.time_base, copy.is_keyframe, copy.stream = base, packet.is_keyframe, stream
            target.mux(copy)


def write_results(results: Results, path: Path, track_count: int, video_count: int = 1) -> int:
    """Returns the number of boxes."""
    index, source = index_source(Location.from_path(path), None), Location.from_path(path)
    frames, videos, box_count = np.arange(len(index.timestamps)), [], 0
    template = Video("", "", status="ok", class_names=["fish"], fps=FPS, model="synthetic")
    (template.width, template.height), template.duration_s = SIZE, index.duration_s
    template.frames_expected = template.frames_analysed = len(frames)
    template.size_bytes, template.content_hash = path.stat().st_size, compute_content_hash(source)
    for number in range(video_count):
        (link := path.with_stem(f"{path.stem}{number}")).hardlink_to(path)
        videos.append(video := replace(template, video_id=link.name, path=str(link), sequence_id=link.stem))
        write_index(results, compute_cache_key(video), index)
        columns = {"video_id": [link.name] * len(frames), "frame": frames, "time_s": frames / FPS}
        columns |= {"weight_s": np.full(len(frames), 1 / FPS)} | dict.fromkeys(MOTION_COLUMNS, pa.nulls(len(frames)))
        results.write_table("frames", video.video_id, pa.table(columns), {})
        tracks = generate_tracks(AnalysedFrameIndex.from_results(results, [video]), track_count, number)
        results.write_table("detections", video.video_id, tracks, {})
        write_imported_tracks(results, [video], tracks, "synthetic")
        box_count += len(tracks)
    refresh_counts(results, videos)
    write_videos(results, videos, {})
    return box_count


def generate_tracks(frame_index: AnalysedFrameIndex, count: int, seed: int) -> pa.Table:
    rng = np.random.default_rng(seed)
    starts = np.sort(rng.integers(0, len(frame_index) - TRACK_FRAMES, count))
    steps, tracks = concatenate_ranges(starts, starts + TRACK_FRAMES), np.repeat(np.arange(count), TRACK_FRAMES)
    positions, speeds = rng.uniform((300, 300), (1500, 750), (count, 2)), rng.uniform(-1.5, 1.5, (count, 2))
    corners = positions[tracks] + speeds[tracks] * (steps - starts[tracks])[:, None]
    boxes, scores = np.hstack([corners, np.add(corners, (110, 45))]), rng.uniform(0.35, 0.95, count)[tracks]
    box_table = frame_index.make_annotations(
        steps, track_ids=tracks + 1, boxes=boxes, scores=scores, class_names="fish"
    ).sort_by_frame()
    rest = {"detection_index": pa.nulls(len(box_table)), "interpolated": box_table.origins == BoxOrigin.GAP_FILLED}
    return pa.table(build_box_columns(box_table, frame_index.chapters) | rest)


def measure_latency_ms(
    page: Page, action: Callable[[], None], watched: tuple = ("canvas.frame-view", "step"), pause_ms: int = 100
) -> float:
    page.wait_for_timeout(pause_ms)
    page.evaluate(_TIMER, list(watched))
    action()
    return page.evaluate("window.waited")


def make_key_press(page: Page, key: str) -> Callable[[], None]:
    return lambda: page.keyboard.press(key)


def open_sequence(page: Page) -> float:
    """On a server that has just started."""
    return measure_latency_ms(page, page.get_by_role("link", name="transect").click, pause_ms=500)


def time_frames(page: Page) -> Latencies:
    open_sequence(page)
    area = page.locator(".timeline").bounding_box()
    positions = np.random.default_rng(1).permutation(np.linspace(0.1, 0.9, 20)) * area["width"]
    seeks = (functools.partial(page.mouse.click, x, area["y"] + 10) for x in positions)
    return {
        "Far seek": [measure_latency_ms(page, seek, pause_ms=300) for seek in seeks],
        "Next frame": [measure_latency_ms(page, make_key_press(page, "ArrowRight")) for _ in range(60)],
        "Previous frame": [measure_latency_ms(page, make_key_press(page, "ArrowLeft")) for _ in range(60)],
    }


def time_long_sequence(page: Page) -> Latencies:
    opening, deleting = open_sequence(page), []
    page.keyboard.press("m")
    for _ in range(5):
        page.wait_for_timeout(2000)
        page.keyboard.press("ArrowDown")
        deleting.append(measure_latency_ms(page, make_key_press(page, "x"), (".track-count", None)))
    return {"Open the long sequence": [opening], "Delete a track in it, until the counts change": deleting}


def time_queue(page: Page) -> Latencies:
    """From loading the page on a server that has just started. Each answer takes 2 s."""
    page.wait_for_selector("canvas[data-question]")
    opening, watched = page.evaluate("performance.now()"), ("canvas.frame-view", "question")
    answering = [measure_latency_ms(page, make_key_press(page, "Enter"), watched, pause_ms=2000) for _ in range(20)]
    return {"Open the campaign's queue": [opening], "Answer, until the next question is drawn": answering}


@contextlib.contextmanager
def serve_results(seconds: int, grain_levels: int, tracks: int, videos: int = 1) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        path, results = Path(directory, "transect.mp4"), Results(Path(directory, "results"))
        write_repeated_video(path, seconds, grain_levels)
        boxes, rate = write_results(results, path, tracks, videos), path.stat().st_size * 8e-6 / seconds
        print(f"{videos:,} × {seconds:,} s of 1080p at {rate:.1f} Mbit/s, {tracks:,} tracks each, {boxes:,} boxes")
        with start_server(results) as address:
            yield address


@contextlib.contextmanager
def start_server(results: Results) -> Iterator[str]:
    command = [sys.executable, "-m", "fishray", "review", results.root.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--tracks", type=int, default=5000)
    parser.add_argument("--deployments", type=int, default=1000)
    options, latencies = parser.parse_args(), Latencies()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        for timing, route, video_options in (
            (time_frames, "", GRAINY),
            (time_long_sequence, "", (60 * options.minutes, 1, options.tracks)),
            (time_queue, "#queue", (*CAMPAIGN, options.deployments)),
        ):
            with serve_results(*video_options) as address:
                page.goto(address + route)
                latencies |= timing(page)
    print("| Wait | Median, ms | 95th percentile, ms |\n|---|--:|--:|")
    for name, values in latencies.items():
        print(f"| {name} | {np.median(values):,.0f} | {np.percentile(values, 95):,.0f} |")


if __name__ == "__main__":
    main()
