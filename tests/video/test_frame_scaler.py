import platform

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import Interpolation

from fishray.synthetic.scene import Scene
from fishray.video.decode import decode_range
from fishray.video.index import VideoIndex
from fishray.video.scaling import FrameScaler
from tests.support.clips import index_clip


def render_image(size):
    return cv2.resize(Scene(1, 5, 2).render_frame(1).pixels, size)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg rounds differently on other architectures")
@pytest.mark.parametrize(
    ("pixel_format", "size"), [("yuv420p", (448, 252)), ("yuv420p10le", (1600, 900))], ids=["8-bit", "10-bit"]
)
def test_4k_has_exactly_the_pixels_that_opencv_reads(tmp_path, pixel_format, size):
    source = av.VideoFrame.from_ndarray(render_image((3840, 2160)), "rgb24")
    with av.open(path := tmp_path / "4k.mp4", "w") as container:
        stream = container.add_stream("libx264", 1, {"preset": "ultrafast"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 3840, 2160, pixel_format
        container.mux([*stream.encode(source), *stream.encode()])
    index = index_clip(path)

    with path.open("rb") as file:
        ((_, frame),) = decode_range(file, index, 0, 1)

    expected = cv2.resize(cv2.VideoCapture(str(path)).read()[1], size)[..., ::-1]
    np.testing.assert_array_equal(FrameScaler(index, size)(frame), expected)


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv422p10le"])
@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (2, 0), (9, 1)])
@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_resizing_10_bit_planes_first_keeps_the_colours(pixel_format, colorspace, color_range, quarter_turns):
    frame = av.VideoFrame.from_ndarray(render_image((1930, 1082)), "rgb24").reformat(format=pixel_format)
    frame.colorspace, frame.color_range = colorspace, color_range
    index = VideoIndex(np.zeros(1), np.zeros(1), 1, 1, frame.width, frame.height, quarter_turns, None)
    accurate = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    full_size = frame.reformat(format="rgb24", interpolation=accurate).to_ndarray()
    expected = np.rot90(cv2.resize(full_size, (447, 251)), quarter_turns)

    image = FrameScaler(index, expected.shape[1::-1])(frame)

    assert np.abs(image.astype(int) - expected).mean() < 0.5


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv422p", "yuvj422p"])
@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (2, 0), (9, 1)])
@pytest.mark.parametrize(("size", "quarter_turns"), [((512, 288), 0), ((447, 251), 0), ((250, 446), 1)])
def test_resizing_8_bit_planes_first_keeps_the_colours(pixel_format, colorspace, color_range, size, quarter_turns):
    frame = av.VideoFrame.from_ndarray(render_image((1930, 1082)), "rgb24").reformat(format=pixel_format)
    frame.colorspace, frame.color_range = colorspace, color_range
    index = VideoIndex(np.zeros(1), np.zeros(1), 1, 1, frame.width, frame.height, quarter_turns, None)

    errors = np.abs(FrameScaler(index, size, is_exact=False)(frame).astype(int) - FrameScaler(index, size)(frame))

    assert errors.any()
    assert max(errors.mean(0).max(), errors.mean(1).max()) < 3  # of each row and column, so also of the last
