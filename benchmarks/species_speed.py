"""Time the species screen in Chromium, on a synthetic campaign with random embeddings of DINOv2-small's size:

python -m benchmarks.species_speed DIRECTORY [--sequences 200] [--tracks 500]

DIRECTORY needs 2 GB, and is reused by a later call.
"""

import argparse
import shutil
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pyarrow as pa
from playwright.sync_api import Page, sync_playwright

from benchmarks.review_speed import start_server
from fishray.classification.classifier_file import BackboneReference
from fishray.classification.crop_store import CROP_SCHEMA, CropStore, encode_embeddings
from fishray.classification.stored_state import write_backbone
from fishray.pipeline.refresh import refresh_counts
from fishray.results.imported_tracks import write_imported_tracks
from fishray.results.store import Results
from fishray.results.videos import Video, write_videos
from fishray.schemas import BOX_COLUMNS, SCHEMAS
from fishray.video.encode import encode_image

DIMENSIONS, SPECIES_COUNT, BOXES_PER_TRACK, FPS = 1536, 30, 20, 5
THUMBNAIL = encode_image(np.full((96, 160, 3), 90, np.uint8), "jpeg", 80)


def write_campaign(results: Results, sequence_count: int, track_count: int) -> None:
    """Tracks follow one another, and track `n` is of species `n % SPECIES_COUNT`."""
    rng, videos, frames = np.random.default_rng(0), [], np.arange(track_count * BOXES_PER_TRACK)
    centres, store = rng.standard_normal((SPECIES_COUNT, DIMENSIONS), np.float32), CropStore(results, "synthetic")
    write_backbone(results, BackboneReference("synthetic", 224, store.backbone_key))
    for index in range(sequence_count):
        name = f"drop-{index}"
        video = Video(f"{name}.mp4", f"{name}.mp4", name, status="ok", width=1920, height=1080, fps=FPS)
        video.duration_s, video.class_names, video.content_hash = len(frames) / FPS, ["fish"], name
        video.frames_expected = video.frames_analysed = len(frames)
        videos.append(video)
        constants = {"video_id": video.video_id, "sequence_id": name, "class_name": "fish", "weight_s": 1 / FPS}
        constants |= {"score": 0.9, "detection_index": 0, "interpolated": False}
        constants |= dict(zip(BOX_COLUMNS, (100, 100, 200, 160), strict=True))
        columns = {"frame": frames, "time_s": frames / FPS, "sequence_time_s": frames / FPS}
        columns |= {"track_id": 1 + frames // BOXES_PER_TRACK}
        boxes = pa.table(columns | {key: pa.repeat(value, len(frames)) for key, value in constants.items()})
        motion = SCHEMAS["frames"].empty_table()
        results.write_table(
            "frames", video.video_id, pa.concat_tables([motion, boxes], promote_options="permissive"), {}
        )
        results.write_table("detections", video.video_id, boxes, {})
        write_imported_tracks(results, [video], boxes, "synthetic")
        first_boxes = boxes.take(frames[::BOXES_PER_TRACK])
        embeddings = centres[first_boxes["track_id"].to_numpy() % SPECIES_COUNT]
        embeddings += 3 * rng.standard_normal(embeddings.shape, np.float32)
        crops = {key: first_boxes[key] for key in ("frame", *BOX_COLUMNS)} | {"quality": first_boxes["score"]}
        crops |= {"embedding": encode_embeddings(embeddings), "thumbnail": [THUMBNAIL] * track_count}
        store.append_crops(video, pa.table(crops).cast(CROP_SCHEMA))
    write_videos(results, videos, {})
    refresh_counts(results, videos)


def open_screen(page: Page, address: str) -> float:
    """Return the seconds from the click on the list's link until the first crop is drawn."""
    page.goto(address)
    (link := page.get_by_role("link", name="Species")).wait_for()
    start_s = time.perf_counter()
    link.dispatch_event("click")
    page.wait_for_function("() => document.querySelector('.species-crop img')?.naturalWidth")
    return time.perf_counter() - start_s


def name_active_group(page: Page) -> float:
    """Give the active group its first track's species. Return the seconds until the new suggestions are drawn."""
    url = page.locator(".species-group.active img").first.get_attribute("src")
    page.keyboard.press("n")
    page.locator("dialog input").fill(f"Species {int(parse_qs(urlsplit(url).query)['track'][0]) % SPECIES_COUNT}")
    start_s = time.perf_counter()
    with page.expect_response("**/species/suggestions*") as response:
        page.keyboard.press("Enter")
    response.value.finished()
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
    return time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sequences", type=int, default=200)
    parser.add_argument("--tracks", type=int, default=500)
    parser.add_argument("--answers", type=int, default=30)
    arguments = parser.parse_args()
    if not (results := Results(arguments.directory)).is_initialised:
        write_campaign(results, arguments.sequences, arguments.tracks)
    shutil.rmtree(arguments.directory / "edits", ignore_errors=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with start_server(results) as address:
            print(
                f"Opening, on a server that has just started: {open_screen(page := browser.new_page(), address):.2f} s"
            )
            times_s = [name_active_group(page) for _ in range(arguments.answers)]
            print(f"Naming a group and updating: median {np.median(times_s):.2f} s, slowest {max(times_s):.2f} s")


if __name__ == "__main__":
    main()
