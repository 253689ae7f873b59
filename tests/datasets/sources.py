"""Writers of small sources in each format, and readers of a built data set."""

import csv
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from fishray.formats.yolo import read_dataset

IMAGE_SIZE = (64, 32)
BOX = (16, 8, 48, 16)  # in pixels
NORMALIZED_BOX = [0.5, 0.375, 0.5, 0.25]  # BOX in YOLO format


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, size=IMAGE_SIZE, **options):
    """Write a JPEG whose bytes are unique to `path`."""
    Image.new("RGB", size).save(file := io.BytesIO(), "JPEG", comment=str(path), **options)
    return write_file(path, file.getvalue())


def write_mot(directory, frames, rows, info="imWidth=64\nimHeight=32"):
    write_file(directory / "seqinfo.ini", f"[Sequence]\nseqLength={frames}\n{info}\n")
    for number in range(1, frames + 1):
        write_image(directory / f"img1/{number:06}.jpg")
    if rows is not None:
        write_file(directory / "gt/gt.txt", "".join(f"{row}\n" for row in rows))
    return directory


def format_mot_row(frame, class_id=1, box="16,8,32,8", used=1):
    return f"{frame},{class_id},{box},{used},{class_id},1"


def write_yolo(directory, names, text="0 .5 .375 .5 .25"):
    for name in names:
        write_image(directory / f"images/{name}.jpg")
        if text is not None:
            write_file(directory / f"labels/{name}.txt", text)
    return directory


def format_voc_xml(name="fish", box=BOX, size=IMAGE_SIZE, extra=""):
    corners = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    shape = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{shape}<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object></annotation>"


def write_voc(directory, names, **options):
    for name in names:
        write_image(directory / f"{name}.jpg")
        write_file(directory / f"{name}.xml", format_voc_xml(**options))
    return directory


def write_coco(file, names, **changes):
    images = [{"id": n, "file_name": name, "width": 64, "height": 32} for n, name in enumerate(names)]
    annotations = [{"image_id": n, "category_id": 7, "bbox": [16, 8, 32, 8]} for n in range(len(names))]
    categories = [{"id": 0, "name": "animals"}, {"id": 7, "name": "fish"}]
    return write_file(
        file, json.dumps({"images": images, "annotations": annotations, "categories": categories} | changes)
    )


def make_names(count, prefix=""):
    return [f"{prefix}{number}" for number in range(count)]


def read_frame_rows(directory, split=None):
    with Path(directory, "frames.csv").open() as file:
        return [row for row in csv.DictReader(file) if split in (None, row["split"])]


def list_stems(directory, split):
    return sorted(file.stem for file in Path(directory, "images", split).iterdir())


def read_boxes(directory):
    """Return the label rows by image stem, as training reads them."""
    dataset = read_dataset(Path(directory, "data.yaml"))
    rows = {
        image.path.stem: np.column_stack([image.class_ids, image.boxes])
        for image in dataset.train + dataset.val + dataset.test
    }
    return {stem: table.round(5).tolist() for stem, table in rows.items()}
