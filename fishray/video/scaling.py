"""Converts decoded frames to upright RGB images of a requested size."""

import functools
from typing import cast

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from numpy.typing import DTypeLike, NDArray

from fishray.video.decode import DecodedFrame, Pixels
from fishray.video.index import VideoIndex

_REUSABLE_WIDTH_STEP = 16  # `reformat_to` requires a destination width that is a multiple of this
_MIN_PLANAR_DOWNSCALE = 3  # smallest factor at which the planes are resized before colour conversion
# The format of the resized planes. FFmpeg rounds 8-bit 4:2:2 as it does 4:2:0, and 4:4:4 one grey level higher.
_RESIZED_FORMATS = {
    **dict.fromkeys(("yuv420p10le", "yuv422p10le"), ("yuv444p10le", np.uint16)),
    **dict.fromkeys(("yuv420p", "yuv422p"), ("yuv422p", np.uint8)),
    **dict.fromkeys(("yuvj420p", "yuvj422p"), ("yuvj422p", np.uint8)),
}
# Matrix coefficients, as numbered in ITU-T H.273. FFmpeg refuses to convert all but `_CONVERTIBLE_MATRICES`.
_UNSPECIFIED_MATRIX, _BT2020_MATRIX, _BT2020_CONSTANT_LUMINANCE_MATRIX = 2, 9, 10
_CONVERTIBLE_MATRICES = frozenset({0, 1, 2, 4, 5, 6, 7, 9})


class FrameScaler:
    """`size` is (width, height). With `is_exact`, 8-bit video gives the pixels that ultralytics reads with OpenCV."""

    def __init__(self, index: VideoIndex, size: tuple[int, int], is_exact: bool = True) -> None:
        self._is_exact = is_exact
        self._quarter_turns, self._is_mirrored = index.quarter_turns, index.is_mirrored
        self._stored_size = size[::-1] if index.quarter_turns % 2 else size
        self._converter = VideoReformatter()
        # Reusing the destination frame saves a third of the conversion time.
        self._get_bgr_frame = functools.lru_cache(maxsize=1)(functools.partial(av.VideoFrame, format="bgr24"))

    def __call__(self, frame: DecodedFrame) -> Pixels:
        if frame.colorspace not in _CONVERTIBLE_MATRICES:
            is_bt2020 = frame.colorspace == _BT2020_CONSTANT_LUMINANCE_MATRIX
            frame.colorspace = _BT2020_MATRIX if is_bt2020 else _UNSPECIFIED_MATRIX
        image = (
            self._resize_then_convert(frame) if self._should_resize_first(frame) else self._convert_then_resize(frame)
        )
        return np.ascontiguousarray(np.rot90(image[::-1] if self._is_mirrored else image, self._quarter_turns))

    def _should_resize_first(self, frame: DecodedFrame) -> bool:
        if frame.format.name not in _RESIZED_FORMATS or frame.interlaced_frame:
            return False
        # FFmpeg's 10-bit conversion is slow: at full 4K size it would take a quarter of the detection time.
        is_10_bit = _RESIZED_FORMATS[frame.format.name][1] is np.uint16
        return (is_10_bit or not self._is_exact) and frame.width >= _MIN_PLANAR_DOWNSCALE * self._stored_size[0]

    def _convert_then_resize(self, frame: DecodedFrame) -> Pixels:
        """Return the same pixels as `cv2.VideoCapture` followed by `cv2.resize`."""
        image = self._convert_to_bgr(frame).to_ndarray()
        if frame.interlaced_frame:
            image = image[::2]  # keep one field: both together show a moving animal twice
        scaled = cv2.resize(image, self._stored_size, interpolation=cv2.INTER_LINEAR)
        return cast(Pixels, cv2.cvtColor(scaled, cv2.COLOR_BGR2RGB))

    def _resize_then_convert(self, frame: DecodedFrame) -> Pixels:
        """Resize the planes. The result differs from `_convert_then_resize` by about one grey level."""
        resized_format, dtype = _RESIZED_FORMATS[frame.format.name]
        scaled = av.VideoFrame(*self._stored_size, resized_format)
        scaled.colorspace, scaled.color_range = frame.colorspace, frame.color_range
        for source, target in zip(frame.planes, scaled.planes, strict=True):
            _get_samples(target, dtype)[:] = cv2.resize(_get_samples(source, dtype), (target.width, target.height))
        return cast(Pixels, self._converter.reformat(scaled, format="rgb24", threads=1).to_ndarray())

    def _convert_to_bgr(self, frame: DecodedFrame) -> DecodedFrame:
        if frame.width % _REUSABLE_WIDTH_STEP:
            return self._converter.reformat(frame, format="bgr24", interpolation="BICUBIC", threads=1)
        bgr_frame = self._get_bgr_frame(frame.width, frame.height)
        self._converter.reformat_to(frame, bgr_frame, interpolation="BICUBIC", threads=1)
        return bgr_frame


def _get_samples(plane: VideoPlane, dtype: DTypeLike) -> NDArray:
    """Return a view of `plane`, without the padding at the end of each row."""
    return np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
