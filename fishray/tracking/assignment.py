"""Sparse assignment: select edges that share no row and no column, for the maximum total weight.

Rows and columns may stay unmatched. With weight = limit − cost this is the problem that `lap.lapjv` solves under
`cost_limit`. Rows are added one at a time along a shortest augmenting path (Dijkstra's algorithm, with prices on the
columns). A search visits only the columns that compete with its row, so a problem with many small connected
components takes time linear in its edges.
"""

import numpy as np
from numpy.typing import ArrayLike

from fishray.jit import Mask, Records, entry_point, kernel, make_record_dtype
from fishray.tracking.columns import validate_rows

NONE = -1
UNREACHED = np.inf

EDGE = make_record_dtype(row=np.int64, column=np.int64, weight=np.float64)
COLUMN = make_record_dtype(
    edge=np.int64,  # the selected edge of this column
    price=np.float64,
    distance=np.float64,  # the weight lost by freeing this column for the row being added
    via_edge=np.int64,  # the edge that would be assigned to this column
    via_column=np.int64,  # the column that this edge's row would vacate
    queued=np.int64,  # the search queue, unrelated to column i: the i-th column that the search reached
)


def solve_assignment(rows: ArrayLike, columns: ArrayLike, weights: ArrayLike) -> Mask:
    """Return the mask of selected edges (rows[i], columns[i]), in any order. Negative weights are never selected."""
    order = np.argsort(rows, kind="stable")
    edges = np.empty(len(order), EDGE)
    for name, values in (("row", rows), ("column", columns), ("weight", weights)):
        edges[name] = np.asarray(values)[order]
    validate_rows(edges["column"] >= 0, "columns must not be negative")
    validate_rows(np.isfinite(edges["weight"]), "weights must be finite")
    selected = np.empty(len(edges), np.bool_)
    selected[order] = select_edges(edges)
    return selected


def select_edges(edges: Records) -> Mask:
    """`solve_assignment` for an array of EDGE in which each row's edges are contiguous."""
    selected = np.zeros(len(edges), np.bool_)
    _mark_selected(edges, np.empty(edges["column"].max(initial=0) + 1, COLUMN), selected)
    return selected


@kernel
def solve_edges(edges: Records, columns: Records) -> None:
    """Solve into the scratch array `columns`, for `is_selected` to read. Each row's edges must be contiguous."""
    for index in range(len(edges)):
        column = columns[edges[index].column]
        column.edge, column.price, column.distance = NONE, 0.0, UNREACHED
    for index in range(len(edges)):
        if index == 0 or edges[index].row != edges[index - 1].row:
            _add_row(edges, columns, index)


@kernel
def is_selected(edges: Records, columns: Records, index: int) -> bool:
    return columns[edges[index].column].edge == index


@kernel
def set_edge(edges: Records, index: int, row: int, column: int, weight: float) -> None:
    edge = edges[index]
    edge.row, edge.column, edge.weight = row, column, weight


@kernel
def _add_row(edges: Records, columns: Records, first_edge: int) -> None:
    """Apply the shortest augmenting path, which ends in a free column or leaves one row unmatched."""
    end, end_distance = NONE, 0.0
    settled, reached = 0, _relax_row(edges, columns, first_edge, NONE, 0.0, 0.0, 0, 0)
    while settled < reached:
        index = _pop_nearest(columns, settled, reached)
        column = columns[index]
        settled += 1
        if column.distance > end_distance:
            break
        if column.edge == NONE:
            end, end_distance = index, column.distance
            break
        eviction_distance = column.distance + edges[column.edge].weight - column.price
        if eviction_distance < end_distance:
            end, end_distance = index, eviction_distance
        reached = _relax_row(edges, columns, column.edge, index, eviction_distance, end_distance, settled, reached)
    _finish_search(columns, reached, end, end_distance)


@kernel
def _relax_row(
    edges: Records,
    columns: Records,
    index: int,
    vacated_column: int,
    row_distance: float,
    max_distance: float,
    settled: int,
    reached: int,
) -> int:
    """Relax the edges in the row of edge `index`, up to `max_distance`; return the new queue length."""
    row = edges[index].row
    # Rounding must not make a path shorter than its prefix: that could create a cycle.
    min_distance = columns[columns[settled - 1].queued].distance if settled else -np.inf
    while index > 0 and edges[index - 1].row == row:
        index -= 1
    while index < len(edges) and edges[index].row == row:
        column = columns[edges[index].column]
        distance = max(row_distance + column.price - edges[index].weight, min_distance)
        if distance <= max_distance and distance < column.distance:
            if column.distance == UNREACHED:
                columns[reached].queued = edges[index].column
                reached += 1
            column.distance, column.via_edge, column.via_column = distance, index, vacated_column
        index += 1
    return reached


@kernel
def _pop_nearest(columns: Records, settled: int, reached: int) -> int:
    """Move the nearest unsettled column to queue index `settled` and return it. A free column wins a tie."""
    head = columns[settled]
    for position in range(settled + 1, reached):
        other = columns[position]
        difference = columns[head.queued].distance - columns[other.queued].distance
        if difference > 0 or (difference == 0 and columns[other.queued].edge == NONE):
            head.queued, other.queued = other.queued, head.queued
    return head.queued


@kernel
def _finish_search(columns: Records, reached: int, end: int, end_distance: float) -> None:
    """Augment along the path to column `end`, and raise the prices that keep the assignment optimal."""
    while end != NONE:
        columns[end].edge = columns[end].via_edge
        end = columns[end].via_column
    for position in range(reached):
        column = columns[columns[position].queued]
        column.price += max(end_distance - column.distance, 0.0)
        column.distance = UNREACHED


@entry_point
def _mark_selected(edges: Records, columns: Records, selected: Mask) -> None:
    solve_edges(edges, columns)
    for index in range(len(edges)):
        selected[index] = is_selected(edges, columns, index)
