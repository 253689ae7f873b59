"""Seeded corruption of label files. Each must give finite boxes or a FishrayError that names the file."""

import random

import numpy as np
import pytest

from fishray.errors import FishrayError
from fishray.formats import mot
from fishray.formats.box_csv import read_boxes
from fishray.formats.cvat import read_cvat
from fishray.formats.image_sets import read_image_set
from fishray.formats.viame import read_viame
from fishray.storage.location import Location
from tests.datasets.sources import format_voc_xml, write_coco, write_image
from tests.exchange.test_label_accounting import SEGMENTS, format_overlapping_jobs, format_timed_rows

MUTATION_COUNT = 150
TOKENS = [*b' nan inf -1 0 1e999 99999999999999999999 " , ; : . [ { < > / # \xff \x00'.split(b" "), b"\n"]
TIMED_ROWS = format_timed_rows([(1, "00:00:00.200000"), (9, "00:00:01.800000")])


def read_video_corners(read):
    return lambda file: [box.corners for content in read(str(file)) for box in content.boxes]


def read_image_corners(file):
    detected = read_image_set(Location.from_path(file.parent))
    return [box.corners for image in (detected.content.images if detected else ()) for box in image.boxes or ()]


SAMPLES = {
    "boxes.csv": ("frame,id,class,x1,y1,w,h\n0,1,cod,5,5,9,9\n1,1,cod,6,5,9,9\n", read_video_corners(read_boxes)),
    "viame.csv": (TIMED_ROWS, read_video_corners(read_viame)),
    "dive.csv": (TIMED_ROWS.replace("\n", ",(trk-atr) fishray fps=5:frames=0-9\n"), read_video_corners(read_viame)),
    "cvat.xml": (format_overlapping_jobs(1, SEGMENTS), read_video_corners(read_cvat)),
    "gt.txt": ("1,1,5,5,9,9,1,1,1\n2,1,6,5,9,9,1,1,1\n", lambda file: mot.read_labels(str(file)).boxes),
    "0.xml": (format_voc_xml(), read_image_corners),
    "0.txt": ("0 .5 .5 .2 .2\n1 .1 .1 .2 .1 .2 .2\n", read_image_corners),
    "coco.json": (None, read_image_corners),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_corrupt_file_gives_finite_boxes_or_an_error(tmp_path, name):
    (text, read_corners), file, rng = SAMPLES[name], tmp_path / name, random.Random(name)
    write_image(tmp_path / "0.jpg")
    original, error_count = text.encode() if text else write_coco(file, ["0.jpg"]).read_bytes(), 0
    for _ in range(MUTATION_COUNT):
        start = rng.randrange(len(original))
        file.write_bytes(original[:start] + rng.choice(TOKENS) + original[start + rng.choice([0, 1, 1, 4, 999]) :])
        try:
            assert np.isfinite(read_corners(file)).all(), file.read_bytes()
        except FishrayError as error:
            assert str(tmp_path) in str(error)
            error_count += 1
    assert 0 < error_count < MUTATION_COUNT
