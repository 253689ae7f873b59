"""Frames and track crops as JPEG, decoded by the same code as the detector's input."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from fishray.corrections.box_table import AnnotationKind, BoxOrigin, BoxTable, IntArray, decode_frame_keys, is_in_sorted
from fishray.errors import FishrayError, UsageError
from fishray.results.frame_reader import FrameReader, decode_selected_source
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.reviewing.sequence import ReviewSequence
from fishray.storage.location import Location
from fishray.video.container import InvalidVideoError
from fishray.video.decode import DecodedFrame, Pixels
from fishray.video.drawing import ZoomedCrop
from fishray.video.encode import encode_image
from fishray.video.scaling import FrameScaler

_MAX_CACHED_PIXELS = 60 * 1920 * 1080  # per decoder; about 200 MB
_STEPS_PER_PASS, _STEPS_BEHIND = 2000, 6
_SEEK_COST_FRAMES = 8
_MAX_DECODERS = 3
_CROP_SIZE, _BOX_FRACTION, _MAX_ZOOM = (320, 240), 0.78, 8
_DECODE_PENALTY = 0.01  # subtracted from a crop's score for each frame after its keyframe
_THREAD_COUNT = min(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class CachedDecoder:
    """Decoder of one video that keeps its stream position and caches the most recently decoded frames."""

    def __init__(self, results: Results, video: Video, analysed_frames: IntArray) -> None:
        if video.size_bytes is None:
            raise FishrayError(f"{video.video_id} was imported without a video file")
        self.index = FrameReader(results, video).index
        self._source, self._analysed_frames = Location(video.path), analysed_frames
        self._keyframes = np.searchsorted(self.index.timestamps, self.index.keyframes)
        self._capacity = max(2, _MAX_CACHED_PIXELS // (self.index.width * self.index.height))
        self._cache: OrderedDict[int, DecodedFrame] = OrderedDict()
        self._decoded_frames: Iterator[tuple[int, DecodedFrame | None]] = iter(())
        self._remaining_frames = range(0)

    def read_image(self, number: int, max_width: int) -> Pixels:
        if number not in self._cache:
            try:
                self._decode_until(number)
            except (OSError, InvalidVideoError) as error:
                self._remaining_frames = range(0)
                raise FishrayError(f"{self._source}: the video cannot be read: {error}") from error
        if number not in self._cache:
            raise FishrayError(f"{self._source}: frame {number} is damaged")
        scale = min(1, max_width / self.index.width)
        size = max(1, round(self.index.width * scale)), max(1, round(self.index.height * scale))
        return FrameScaler(self.index, size)(self._cache[number])

    def find_previous_keyframes(self, numbers: IntArray) -> IntArray:
        return self._keyframes.take(np.searchsorted(self._keyframes, numbers, "right") - 1, mode="clip")

    def _decode_until(self, target: int) -> None:
        keyframe = min(target, int(self.find_previous_keyframes(np.array(target))))
        if target not in self._remaining_frames or keyframe > self._remaining_frames.start + _SEEK_COST_FRAMES:
            self._start_pass(keyframe, target)
        for number, frame in self._decoded_frames:
            self._remaining_frames = range(number + 1, self._remaining_frames.stop)
            if frame is not None:
                self._cache[number] = frame
                self._cache.move_to_end(number)
            if len(self._cache) > self._capacity:
                self._cache.popitem(last=False)
            if number >= target:
                return

    def _start_pass(self, keyframe: int, target: int) -> None:
        """Seek to `keyframe`. Output only `_STEPS_BEHIND` steps before `target`, or all of them if stepping back."""
        frames = self._analysed_frames
        step = int(np.searchsorted(frames, target))
        is_step_back = step + 1 < len(frames) and int(frames[step + 1]) in self._cache
        first = max(int(np.searchsorted(frames, keyframe)), 0 if is_step_back else step - _STEPS_BEHIND)
        selected = np.union1d([keyframe], frames[first : step + _STEPS_PER_PASS])
        self._remaining_frames = range(target, int(selected[-1]) + 1)
        self._decoded_frames = decode_selected_source(self._source, self.index, selected, _THREAD_COUNT)


class DecoderPool:
    """LRU cache of decoders. Each screen has its own pool, so that none makes another seek."""

    def __init__(self, results: Results) -> None:
        self._results, self._lock = results, threading.Lock()
        self._decoders: OrderedDict[tuple[str, str], CachedDecoder] = OrderedDict()

    def encode_frame(self, sequence: ReviewSequence, step: int, max_width: int) -> bytes:
        return encode_image(self.read_image(sequence, step, max_width), "jpeg", 88)

    def read_image(self, sequence: ReviewSequence, step: int, max_width: int = 2**31) -> Pixels:
        if step >= len(sequence.frame_index):
            raise UsageError(f"the sequence has only {len(sequence.frame_index):,} analysed frames")
        chapter, number = map(int, decode_frame_keys(sequence.frame_index.frame_keys[step]))
        with self._lock:
            return self._get_decoder(sequence, chapter).read_image(number, max_width)

    def encode_crop(self, sequence: ReviewSequence, track: int) -> bytes:
        """Return a JPEG of the track's best box, with the background dimmed."""
        rows = sequence.corrected.rows
        boxes = rows[(rows.track_ids == track) & (rows.kinds != AnnotationKind.NO_BOX)]
        if not len(boxes := boxes[is_in_sorted(boxes.frame_keys, sequence.frame_index.frame_keys)]):
            raise UsageError(f"there is no track {track}")
        chapters, numbers = decode_frame_keys(boxes.frame_keys)
        chapter = int(chapters[len(boxes) // 2])
        boxes, numbers = boxes[chapters == chapter], numbers[chapters == chapter]
        with self._lock:
            decoder = self._get_decoder(sequence, chapter)
            penalties = _DECODE_PENALTY * (numbers - decoder.find_previous_keyframes(numbers))
            best = (_score_crop_candidates(boxes) - penalties).argmax()
            pixels = decoder.read_image(int(numbers[best]), decoder.index.width)
        return encode_image(_crop_box(pixels, boxes.boxes[best]), "jpeg", 85)

    def _get_decoder(self, sequence: ReviewSequence, chapter: int) -> CachedDecoder:
        video = sequence.chapters[chapter]
        key = sequence.source_digest, video.video_id
        if key not in self._decoders:
            chapters, frames = decode_frame_keys(sequence.frame_index.frame_keys)
            self._decoders[key] = CachedDecoder(self._results, video, frames[chapters == chapter])
        self._decoders.move_to_end(key)
        if len(self._decoders) > _MAX_DECODERS:
            self._decoders.popitem(last=False)
        return self._decoders[key]


def _score_crop_candidates(boxes: BoxTable) -> np.ndarray:
    """Prefer a high score and at least the median area; a smaller box is probably truncated or occluded."""
    areas = np.prod(boxes.boxes[:, 2:] - boxes.boxes[:, :2], axis=1)
    scores = np.where(boxes.origins == BoxOrigin.DRAWN, 1, np.nan_to_num(boxes.scores))
    return scores + 0.5 * np.minimum(1, areas / max(1, np.median(areas)))


def _crop_box(pixels: Pixels, box: np.ndarray) -> Pixels:
    zoom = min(_MAX_ZOOM, _BOX_FRACTION * (_CROP_SIZE / np.maximum(box[2:] - box[:2], 1)).min())
    centre = ((box[:2] + box[2:]) / 2).clip(0, pixels.shape[1::-1])
    view = ZoomedCrop(centre - np.divide(_CROP_SIZE, 2 * zoom), zoom, _CROP_SIZE)
    crop = view.crop_image(pixels)
    x1, y1, x2, y2 = np.add(view.transform_box(box), [-4, -4, 4, 4]).round().clip(0).astype(int)
    dimmed = (crop * 0.7).astype(np.uint8)
    dimmed[y1:y2, x1:x2] = crop[y1:y2, x1:x2]
    return dimmed
