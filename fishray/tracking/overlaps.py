"""Sweep-line search for the overlapping pairs of two sets of boxes, with their IoU."""

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Record, Records, kernel, make_record_dtype
from fishray.tracking.assignment import set_edge

BOX = make_record_dtype(x1=np.float64, y1=np.float64, x2=np.float64, y2=np.float64)
SWEPT_BOX = make_record_dtype(
    box=BOX,
    source_index=np.int64,  # becomes the column of an edge
    max_x2=np.float64,  # the largest x2 of this box and all before it
)


@kernel
def read_box(box: Record, corners: NDArray[np.floating], row: int) -> None:
    box.x1, box.y1, box.x2, box.y2 = corners[row, 0], corners[row, 1], corners[row, 2], corners[row, 3]


@kernel
def write_box(box: Record, corners: NDArray[np.floating], row: int) -> None:
    corners[row, 0], corners[row, 1], corners[row, 2], corners[row, 3] = box.x1, box.y1, box.x2, box.y2


@kernel
def compute_area(box: Record) -> float:
    return (box.x2 - box.x1) * (box.y2 - box.y1)


@kernel
def compute_iou(first: Record, second: Record) -> float:
    width = min(first.x2, second.x2) - max(first.x1, second.x1)
    height = min(first.y2, second.y2) - max(first.y1, second.y1)
    if min(width, height) > 0:
        return width * height / (compute_area(first) + compute_area(second) - width * height)
    return 0.0


@kernel
def prepare_sweep(sweep: Records, scratch: Record) -> None:
    """Sort the boxes by x1 and fill in `max_x2`. Shellsort needs no allocation and compiles quickly."""
    gap = len(sweep)
    while gap > 1:
        gap = gap // 3 + 1 if gap > 16 else 1
        for start in range(gap, len(sweep)):
            _insert_sorted(sweep, start, gap, scratch)
    max_x2 = -np.inf
    for index in range(len(sweep)):
        max_x2 = max(max_x2, sweep[index].box.x2)
        sweep[index].max_x2 = max_x2


@kernel
def _insert_sorted(sweep: Records, index: int, gap: int, scratch: Record) -> None:
    scratch.box, scratch.source_index = sweep[index].box, sweep[index].source_index
    while index >= gap and sweep[index - gap].box.x1 > scratch.box.x1:
        sweep[index] = sweep[index - gap]
        index -= gap
    sweep[index] = scratch


@kernel
def add_overlaps(box: Record, row: int, sweep: Records, edges: Records, count: int) -> int:
    """Append an edge, weighted by IoU, from `row` to each box in `sweep` that `box` overlaps.

    Return the new edge count. Edges beyond the capacity of `edges` are counted but not written.
    """
    index = _find_sweep_start(sweep, box.x1)
    while index < len(sweep) and sweep[index].box.x1 < box.x2:
        iou = compute_iou(box, sweep[index].box)
        if iou > 0:
            if count < len(edges):
                set_edge(edges, count, row, sweep[index].source_index, iou)
            count += 1
        index += 1
    return count


@kernel
def _find_sweep_start(sweep: Records, x: float) -> int:
    low, high = 0, len(sweep)
    while low < high:
        middle = (low + high) >> 1
        if sweep[middle].max_x2 > x:
            high = middle
        else:
            low = middle + 1
    return low
