"""Writes Arrow tables as CSV with spreadsheet formulas escaped, or as a strict JSON array of row objects."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fishray.storage.location import Location

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$"  # not a formula despite its sign, such as a latitude as text
_BATCH_ROWS = 2**16


def write_csv(file: Location, table: pa.Table) -> None:
    file.write(format_csv(table))


def format_csv(table: pa.Table) -> bytes:
    return b"".join(iter_csv_chunks(table.to_reader(_BATCH_ROWS)))


def iter_csv_chunks(batches: pa.RecordBatchReader) -> Iterator[bytes]:
    """Yield the header, then one chunk per batch."""
    names = list(map(escape_formula, batches.schema.names))
    yield _encode_csv(pa.table([pa.nulls(0)] * len(names), names), header=True)
    for batch in batches:
        yield _encode_csv(pa.table([_to_csv_column(column) for column in batch.columns], names), header=False)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if re.match(_FORMULA, text) and not re.match(_NUMBER, text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def iter_json_chunks(batches: pa.RecordBatchReader) -> Iterator[bytes]:
    separator = "\n"
    yield b"["
    for batch in filter(len, batches):
        yield (separator + ",\n".join(map(format_json, to_json_rows(batch)))).encode()
        separator = ",\n"
    yield b"\n]\n"


def format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)


def to_json_rows(rows: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
    """Convert to JSON-compatible numbers; NaN and infinity become None."""
    columns = (map(_to_json_value, _to_shortest_float64(column).to_pylist()) for column in rows.columns)
    return [dict(zip(rows.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _escape_formula_column(texts: pa.Array) -> pa.Array:
    is_formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def _to_csv_column(column: pa.Array) -> pa.Array:
    data_type = column.type
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type):
        return column
    if pa.types.is_decimal(data_type) or pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return column
    if not pa.types.is_string(data_type):
        column = pa.array(map(_format_value, column.to_pylist()), pa.string())
    return _escape_formula_column(column)


def _format_value(value: object) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def _encode_csv(table: pa.Table, header: bool) -> bytes:
    buffer = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, buffer, pyarrow.csv.WriteOptions(include_header=header))
    return buffer.getvalue().to_pybytes()


def _to_shortest_float64(column: pa.Array) -> pa.Array:
    """Convert through text, because a float32 0.9 would otherwise be written as 0.8999999761581421."""
    return column.cast(pa.string()).cast(pa.float64()) if pa.types.is_float32(column.type) else column


def _to_json_value(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    return list(map(_to_json_value, value)) if isinstance(value, list | tuple) else value
