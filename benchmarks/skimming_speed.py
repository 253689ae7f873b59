"""`detect.scan_fps` on footage that is 85% empty: python -m benchmarks.skimming_speed DEEPFISH

The footage is spliced from DeepFish's test habitats and scaled to 1080p. Each run of consecutive frames with fish is a
visit, played forwards and back, and the same habitat's frames without fish lie between the visits.
"""

import argparse
import csv
import itertools
import tempfile
from pathlib import Path

import cv2
import numpy as np

import fishray
from benchmarks.detection_speed import PEER_FRAMES, measure_startup_s, time_run
from benchmarks.starter_dataset import DEEPFISH_IMAGE_ROWS, TEST_HABITATS
from benchmarks.videos import Encoding, concatenate_videos, encode_video

EMPTY_FRACTION, MIN_RUN_FRAMES, EMPTY_PIECE_FRAMES = 0.85, 20, 60
LASTING_TRACKS = """
    SELECT sequence_id, track_id, frame, detection_index FROM tracks JOIN track_summaries USING (sequence_id, track_id)
    WHERE end_s - start_s >= {} AND NOT interpolated
"""


def read_ping_pong_frames(deepfish: Path, clip: dict, max_frames: int = 1000) -> list[np.ndarray]:
    files = {int(file.stem.rpartition("f")[2]): file for file in (deepfish / "images" / clip["clip"]).iterdir()}
    first, length = int(clip["run_start"]), min(int(clip["longest_consecutive_run"]), max_frames)
    images = [cv2.imread(files[n], cv2.IMREAD_COLOR_RGB)[DEEPFISH_IMAGE_ROWS] for n in range(first, first + length)]
    return images + images[::-1]


def write_videos(deepfish: Path, directory: Path) -> Path:
    clips = list(csv.DictReader((deepfish / "clips.csv").read_text().splitlines()))
    for habitat in TEST_HABITATS:
        rows = [c for c in clips if c["habitat"] == habitat and int(c["longest_consecutive_run"]) >= MIN_RUN_FRAMES]
        empty_images = read_ping_pong_frames(
            deepfish, next(c for c in rows if c["boxes"] == "0"), EMPTY_PIECE_FRAMES // 2
        )
        empty, pieces, remainder = encode_video(directory / f"{habitat}-empty.mp4", empty_images, Encoding()), [], 0.0
        for clip in (clip for clip in rows if clip["boxes"] != "0"):
            visit = read_ping_pong_frames(deepfish, clip)
            count, remainder = divmod(remainder + len(visit) * EMPTY_FRACTION / (1 - EMPTY_FRACTION), len(empty_images))
            before = int(count) // 2
            pieces += [*[empty] * before, encode_video(directory / f"{clip['clip']}.mp4", visit, Encoding())]
            pieces += [empty] * (int(count) - before)
        concatenate_videos(directory / "mostly-empty" / f"{habitat}.mp4", pieces)
    return directory / "mostly-empty"


def match_tracks(dense: Path, adaptive: Path) -> list[bool]:
    """For each dense track of a second or more: are most of its boxes in a track of the adaptive run?"""
    expected, actual = (fishray.query(r, LASTING_TRACKS.format(s)).to_pylist() for r, s in ((dense, 1), (adaptive, 0)))
    boxes = {(row["sequence_id"], row["frame"], row["detection_index"]) for row in actual}
    hits = sorted(
        ((row["sequence_id"], row["track_id"]), (row["sequence_id"], row["frame"], row["detection_index"]) in boxes)
        for row in expected
    )
    return [np.mean([hit for _, hit in rows]) > 0.5 for _, rows in itertools.groupby(hits, lambda entry: entry[0])]


def main() -> None:
    from benchmarks.peer import Peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deepfish", type=Path)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--scan-fps", type=float, nargs="+", default=[2])
    parser.add_argument("--footage", type=Path, help="a directory that keeps the videos for the next time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch, directory = Path(temporary), arguments.footage or Path(temporary)
        videos, peer = write_videos(arguments.deepfish, directory), Peer.from_model(arguments.model, None, scratch)
        files, sizing = sorted(videos.iterdir()), {"detect.image_size": peer.image_size}
        startup_s = measure_startup_s(files[0], directory, peer.checkpoint, scratch, sizing)
        fastest = max(
            peer.measure_track_rate(files, 3 * PEER_FRAMES, on, tracker="bytetrack.yaml") for on in (True, False)
        )
        print(f"yolo track at its fastest, without camera motion: {fastest:.1f} frames/s. Start-up: {startup_s:.1f} s.")
        dense = None
        for scan_fps in [None, *arguments.scan_fps]:
            total_s, results = time_run(videos, peer.checkpoint, scratch, sizing | {"detect.scan_fps": scan_fps})
            dense = dense or results
            totals = "SELECT sum(frames_expected)::INT, sum(frames_analysed)::INT FROM videos"
            frames, analysed = fishray.query(results, totals).to_pylist()[0].values()
            counts = fishray.query(
                results, "SELECT max_n, round(mean_count, 3), effort_s FROM counts ORDER BY deployment"
            )
            kept, steady = match_tracks(dense, results), frames / (total_s - startup_s)
            print(f"scan_fps={scan_fps}: {analysed:,} of {frames:,} frames; {frames / total_s:.1f} frames/s, ", end="")
            print(f"steady {steady:.1f} ({steady / fastest:.2f}×); {sum(kept)} of {len(kept)} tracks")
            print("  MaxN, MeanCount, effort:", *(column.to_pylist() for column in counts.columns), flush=True)


if __name__ == "__main__":
    main()
