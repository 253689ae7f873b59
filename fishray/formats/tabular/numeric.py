"""Text files that contain only rows of numbers. Every error names its line."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fishray.errors import FishrayError
from fishray.storage.files import read_text

# The comma is last, so that a decimal comma is reported instead of being parsed as a separator.
SEPARATORS = (";", "\t", "|", ",")
PADDING = " " + "".join(SEPARATORS)
EXACT_FLOAT_LIMIT = 2.0**53


@dataclass(frozen=True)
class NumberTable:
    path: str
    values: NDArray[np.float64]  # (rows, columns)
    lines: Sequence[str]  # every line of the file
    line_indices: Sequence[int]  # each row's index in `lines`
    separator: str | None

    def require_all(self, is_valid: NDArray[np.bool_], message: str) -> None:
        if not is_valid.all():
            self.raise_row_error(int(np.argwhere(~is_valid)[0, 0]), message)

    def raise_row_error(self, row: int, message: str) -> NoReturn:
        index = self.line_indices[row]
        raise FishrayError(f"{self.path}, line {index + 1}: {message} (found '{self.lines[index][:120]}')")

    def get_integers(self, column: int, name: str) -> NDArray[np.int64]:
        values = self.values[:, column]
        self.require_all(values == np.rint(values), f"the {name} must be an integer")
        is_rounded = np.abs(values) >= EXACT_FLOAT_LIMIT
        numbers = np.where(is_rounded, 0, values).astype(np.int64)
        for row in np.flatnonzero(is_rounded).tolist():
            exact = int(Decimal(self.get_fields(row)[column]))
            if abs(exact) >= 2**63:
                self.raise_row_error(row, f"the {name} must be below 2^63")
            numbers[row] = exact
        return numbers

    def get_fields(self, row: int) -> list[str]:
        line = self.lines[self.line_indices[row]].rstrip(PADDING)
        return [field.strip(' "') for field in line.split(self.separator)]


def read_numbers(path: str, min_columns: int, max_columns: int) -> NumberTable:
    """Skip empty rows and rows that begin with `#`. Every other row must have the same number of columns."""
    lines = read_text(path).split("\n")
    indices = [index for index, line in enumerate(lines) if line.lstrip(PADDING)[:1] not in ("", "#")]
    rows = [lines[index].rstrip(PADDING) for index in indices]
    separator = next((mark for mark in SEPARATORS if rows and mark in rows[0]), None)
    unparsed = NumberTable(path, np.empty((0, min_columns)), lines, indices, separator)
    if not rows:
        return unparsed
    try:
        values = np.loadtxt(rows, delimiter=separator, quotechar='"', comments=None, ndmin=2)
    except ValueError as error:
        _validate_rows(unparsed, min_columns, max_columns)
        raise FishrayError(f"{path}: {error}") from None
    _check_column_count(unparsed, 0, min_columns, max_columns)
    unparsed.require_all(np.isfinite(values), "every value must be a finite number")
    return NumberTable(path, values, lines, indices, separator)


def _validate_rows(table: NumberTable, min_columns: int, max_columns: int) -> None:
    column_count = len(table.get_fields(0))
    for row in range(len(table.line_indices)):
        for field in table.get_fields(row):
            _check_number(table, row, field)
        _check_column_count(table, row, min_columns, max_columns)
        if len(table.get_fields(row)) != column_count:
            table.raise_row_error(row, f"expected {column_count} columns, as in the first row")


def _check_number(table: NumberTable, row: int, field: str) -> None:
    try:
        float(field)
    except ValueError:
        if "," in field and field.replace(",", "").lstrip("-").isdigit():
            table.raise_row_error(row, f"'{field}' is not a number; write decimals with a point")
        is_heading = row == 0 and not table.get_fields(row)[0].isdigit()
        hint = "; remove any header or title row" if is_heading else ""
        table.raise_row_error(row, f"'{field[:40]}' is not a number{hint}")


def _check_column_count(table: NumberTable, row: int, min_count: int, max_count: int) -> None:
    count = len(table.get_fields(row))
    if not min_count <= count <= max_count:
        expected = min_count if min_count == max_count else f"{min_count} to {max_count}"
        table.raise_row_error(row, f"expected {expected} columns, not {count}")
