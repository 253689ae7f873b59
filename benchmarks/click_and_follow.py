"""One click per fish, followed for two seconds: python -m benchmarks.click_and_follow DATA [CLIP ...]

The labels of DATA/clips have no identities, so they are linked from frame to frame by distance. Each fish is clicked at
the centre of its first labelled box, and again every two seconds. The score is the fraction of its labelled frames
with an IoU of 0.5 or more.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from benchmarks.tracking_sets import print_table
from fishray.geometry import compute_ious
from fishray.segmentation.following import follow_box
from fishray.segmentation.segmenter import Segmenter

_FOLLOWED_FRAMES, _MAX_GAP_FRAMES, _MIN_LABELS = 20, 5, 5  # the clips have 10 frames a second

type Track = dict[int, NDArray]  # boxes by frame


def link_labels(path: Path) -> list[Track]:
    rows, tracks = np.loadtxt(path, delimiter=","), list[Track]()
    for frame in np.unique(rows[:, 0]).astype(int).tolist():
        boxes = rows[rows[:, 0] == frame, 2:6].copy()
        boxes[:, 2:] += boxes[:, :2]
        active = [track for track in tracks if frame - 1 - max(track) <= _MAX_GAP_FRAMES]
        last = np.reshape([track[max(track)] for track in active], (-1, 1, 4))
        distances = np.abs(last - boxes).mean(2) / (last[..., 2:] - last[..., :2]).max(2)  # in body lengths
        pairs = zip(*linear_sum_assignment(np.minimum(distances, 1)), strict=True)
        matches = {column: active[row] for row, column in pairs if distances[row, column] < 1}
        for column, box in enumerate(boxes):
            if column not in matches:
                tracks.append(matches.setdefault(column, {}))
            matches[column][frame - 1] = box
    return [track for track in tracks if len(track) >= _MIN_LABELS]


def split_track(track: Track) -> list[Track]:
    """Return the rest of `track` from each of its clicks."""
    starts = range(min(track), max(track), _FOLLOWED_FRAMES)
    return [{frame: box for frame, box in track.items() if frame >= start} for start in starts]


def read_frames(path: Path) -> list[NDArray]:
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
    return frames


def follow_fish(segmenter: Segmenter, frames: list[NDArray], track: Track) -> tuple[list[float], float, float]:
    """Return the IoU in each labelled frame, the CPU seconds of the click, and those per followed frame."""
    first, start = min(track), time.process_time()
    box = segmenter.segment_point(frames[first], track[first].reshape(2, 2).mean(0))
    click_s, later = time.process_time() - start, list(enumerate(frames))[first + 1 : first + 1 + _FOLLOWED_FRAMES]
    remaining = iter(later)
    boxes = {} if box is None else {first: box} | dict(follow_box(segmenter, frames[first], box, remaining))
    frame_s = (time.process_time() - start - click_s) / (1 + len(later) - len(list(remaining)))
    ious = [
        compute_ious(boxes[frame], [label]).item() if frame in boxes else 0
        for frame, label in track.items()
        if frame <= first + _FOLLOWED_FRAMES
    ]
    return ious, click_s, frame_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("clips", nargs="*", default=["reef_7463_F6"])
    parser.add_argument("--max-fish", type=int)
    arguments, segmenter, rows = parser.parse_args(), Segmenter(), []
    for clip in arguments.clips:
        frames = read_frames(arguments.data / "clips" / f"{clip}.mp4")
        tracks = link_labels(arguments.data / "clips" / f"{clip}.boxes.txt")[: arguments.max_fish]
        later_tracks = [part for track in tracks for part in split_track(track)[1:]]
        ious, click_s, frame_s = zip(*(follow_fish(segmenter, frames, t) for t in tracks + later_tracks), strict=True)
        scores = {
            f"{clip}, fish {index + 1} from frame {min(track)}": ious[index] for index, track in enumerate(tracks)
        }
        scores |= {f"{clip}, first clicks": np.concatenate(ious[: len(tracks)])}
        for name, values in (scores | {f"{clip}, all {len(ious)} clicks": np.concatenate(ious)}).items():
            rows.append([name, str(len(values)), f"{np.mean(np.array(values) >= 0.5):.0%}", f"{np.mean(values):.2f}"])
        print(f"{clip}: {np.median(click_s):.2f} CPU seconds per click, {np.median(frame_s):.2f} per followed frame")
    print_table(["Fish", "Labelled frames", "IoU of 0.5 or more", "Mean IoU"], rows)


if __name__ == "__main__":
    main()
