"""Reads a spreadsheet: CSV with any common separator, or xlsx. Skips empty rows and any rows above the header."""

import contextlib
import csv
import datetime
import io
import itertools
import math
import re
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from fishray.errors import FishrayError
from fishray.formats.tabular.cells import parse_nonnegative_integer, parse_number
from fishray.storage.location import Location

Lines = list[tuple[int, list[str]]]  # (row number, cells)
ParseCandidate = tuple[str, Callable[[], Iterator]]  # a decimal mark, and a function that yields the lines
RequiredColumns = Collection[Collection[str]]  # the header needs one name from each group

MAX_BYTES = 200 * 2**20  # uncompressed size, for xlsx
MAX_COLUMNS = 500
_HEADER_WITHIN_ROWS = 30
_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference; almost any bytes are valid Windows-1252
_INVISIBLE_CHARACTERS = str.maketrans("\xa0\u2007\u2009\u202f", "    ", "\u200b\u2060\ufeff")  # spaces; zero width
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "–", "\N{EM DASH}"}
_DECIMAL_MARKS = {";": ",", ",": ".", "\t": ".", "|": "."}  # only to disambiguate 1,200 and 1.200


@dataclass(frozen=True)
class Sheet:
    path: str
    headings: dict[str, str]  # the heading as written, by column name
    column_indices: dict[str, int]
    decimal_mark: str
    lines: Lines

    def iter_rows(self) -> Iterator["Row"]:
        return (Row(self, number, cells) for number, cells in self.lines)

    def describe_column(self, column: str) -> str:
        heading = " ".join(self.headings[column].split())  # A heading may wrap within its cell.
        return f"column {_format_column_letters(self.column_indices[column])} '{heading}'"


@dataclass(frozen=True)
class Row:
    sheet: Sheet
    number: int
    cells: list[str]

    @property
    def source_location(self) -> str:
        return f"{self.sheet.path}, row {self.number}"

    def get_text(self, column: str) -> str | None:
        index = self.sheet.column_indices.get(column, len(self.cells))
        return (self.cells[index] if index < len(self.cells) else "") or None

    def require_text(self, column: str) -> str:
        return self.get_text(column) or self.raise_cell_error(column, "a value is required")

    def parse_cell[Value](self, column: str, parse: Callable[[str], Value]) -> Value | None:
        """Return None for an empty or NA cell. A ValueError from `parse` is reported with the cell's address."""
        text = self.get_text(column) or ""
        try:
            return None if text.lower() in _MISSING else parse(text)
        except ValueError as error:
            self.raise_cell_error(column, str(error))

    def get_number(self, column: str) -> float | None:
        return self.parse_cell(column, lambda text: parse_number(text, self.sheet.decimal_mark))

    def get_integer(self, column: str) -> int | None:
        return self.parse_cell(column, lambda text: parse_nonnegative_integer(text, self.sheet.decimal_mark))

    def describe_cell(self, column: str) -> str:
        letters = _format_column_letters(self.sheet.column_indices[column])
        return f"cell {letters}{self.number} ({self.sheet.headings[column]})"

    def raise_cell_error(self, column: str, cause: str) -> NoReturn:
        content = f"'{text[:60]}'" if (text := self.get_text(column)) else "empty"
        raise FishrayError(f"{self.sheet.path}: {self.describe_cell(column)} is {content}: {cause}")


def read_sheet(
    path: str, aliases: Mapping[str, str], required_columns: RequiredColumns, ranked: Collection[str] = ()
) -> Sheet:
    """Read `path`. `aliases` maps a column name to its space-separated synonyms; other headings become snake case.

    The header must contain a name from each group in `required_columns`. Two headings for one name are an error,
    unless the name is in `ranked`, in which case the heading that is listed first in `aliases` is used.
    """
    names = {_normalize_heading(word): name for name, words in aliases.items() for word in (name, *words.split())}
    is_workbook = path.lower().endswith((".xlsx", ".xlsm"))
    candidates = _list_xlsx_candidates(path) if is_workbook else _list_csv_candidates(path)
    header_row, (decimal_mark, read_lines) = _find_header(path, candidates, names, required_columns)
    lines = [line for line in read_lines() if line[0] >= header_row]
    header_words = set(map(_normalize_heading, lines[0][1]))
    for name in ranked:
        for outranked in [word for word in names if names[word] == name and word in header_words][1:]:
            del names[outranked]
    return _build_sheet(path, names, decimal_mark, lines)


def _find_header(
    path: str, candidates: list[ParseCandidate], names: Mapping[str, str], required_columns: RequiredColumns
) -> tuple[int, ParseCandidate]:
    """Return the row number and parse candidate with the most recognized headings."""
    headers = []
    for candidate in candidates:
        with contextlib.suppress(FishrayError):  # a wrong separator can also unbalance the quotation marks
            for number, cells in itertools.islice(candidate[1](), _HEADER_WITHIN_ROWS):
                recognized = {names[word] for word in map(_normalize_heading, cells) if word in names}
                if all(recognized & set(group) for group in required_columns):
                    headers.append((len(recognized), number, candidate))
    if not headers:
        expected = ", and ".join(" or ".join(f"'{name}'" for name in group) for group in required_columns)
        raise FishrayError(f"{path}: found no header row; it needs a column {expected}")
    return max(headers, key=lambda header: header[0])[1:]


def to_snake_case(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def _normalize_heading(heading: str) -> str:
    return to_snake_case(heading).replace("_", "")


def _format_column_letters(index: int) -> str:
    return (_format_column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _build_sheet(path: str, names: Mapping[str, str], decimal_mark: str, lines: Lines) -> Sheet:
    (_, header), *body = lines
    column_indices: dict[str, int] = {}
    for index, heading in enumerate(header):
        if heading:
            name = names.get(_normalize_heading(heading)) or to_snake_case(heading) or heading
            if column_indices.setdefault(name, index) != index:
                raise FishrayError(f"{path}: columns '{header[column_indices[name]]}' and '{heading}' both give {name}")
    if len(column_indices) > MAX_COLUMNS:
        raise FishrayError(f"{path}: has {len(column_indices):,} columns; the limit is {MAX_COLUMNS}")
    width = max(column_indices.values()) + 1
    for number, cells in body:
        if any(cells[width:]):
            raise FishrayError(f"{path}, row {number}: has more cells than the header; quote a cell with a separator")
    headings = {name: header[index] for name, index in column_indices.items()}
    return Sheet(path, headings, column_indices, decimal_mark, [line for line in body if line[1] != header])


def _iter_nonempty_rows(rows: Iterator[list[str]]) -> Iterator[tuple[int, list[str]]]:
    for number, row in enumerate(rows, 1):
        if any(cells := [(cell if cell.isascii() else _normalize_text(cell)).strip() for cell in row]):
            yield number, cells


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS))


def _check_byte_count(path: str, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise FishrayError(f"{path}: holds {size_bytes >> 20:,} MiB; the limit for a sheet is {MAX_BYTES >> 20}")


def _read_bytes(path: str) -> bytes:
    file = Location.from_path(path)
    try:
        _check_byte_count(path, file.get_info()["size"])
        return file.read()
    except OSError as error:
        raise FishrayError(f"{path}: cannot be read ({error.strerror or type(error).__name__})") from None


def _decode_text(path: str, content: bytes) -> str:
    from charset_normalizer import from_bytes  # slow to import, and `status` does not need it

    # No threshold: a short sheet with many symbols, such as degrees and minutes, would count as noise.
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise FishrayError(f"{path}: not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _list_csv_candidates(path: str) -> list[ParseCandidate]:
    """Return one candidate per separator."""
    if path.lower().endswith((".xls", ".ods", ".numbers")):
        raise FishrayError(f"{path}: save it as .xlsx or .csv")
    text = _decode_text(path, _read_bytes(path))

    def make_reader(separator: str) -> Callable[[], Iterator]:
        return lambda: _iter_nonempty_rows(_iter_csv_rows(path, text, separator))

    return [(_DECIMAL_MARKS[separator], make_reader(separator)) for separator in _SEPARATORS]


def _iter_csv_rows(path: str, text: str, separator: str) -> Iterator[list[str]]:
    lines = itertools.chain((line[0] for line in re.finditer(r".*\n|.+", text)), ["\n", "\0"])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for number, row in enumerate(reader, 1):
            if row and row[-1].endswith("\n\0"):  # an unclosed quote consumed the remaining rows and the sentinel
                raise FishrayError(f"{path}, row {number}: a quotation mark is never closed")
            if row != ["\0"]:
                yield row
    except csv.Error as error:
        raise FishrayError(f"{path}, line {reader.line_num}: {error}; is a quotation mark left open?") from None


def _list_xlsx_candidates(path: str) -> list[ParseCandidate]:
    """Return one candidate per visible worksheet."""
    import openpyxl

    content = io.BytesIO(_read_bytes(path))
    try:
        _check_byte_count(path, sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
        worksheets = openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
        tables = [_read_worksheet(sheet) for sheet in worksheets if sheet.sheet_state == "visible"]
    except (zipfile.BadZipFile, OSError, KeyError, ValueError, SyntaxError) as error:
        raise FishrayError(f"{path}: not an xlsx workbook ({error})") from None
    return [(".", lines.__iter__) for lines in tables]


def _read_worksheet(worksheet: Any) -> Lines:
    worksheet.reset_dimensions()  # some programs store wrong dimensions, which would truncate the rows
    return list(_iter_nonempty_rows(list(map(_format_cell, row)) for row in worksheet.iter_rows(values_only=True)))


def _format_cell(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ", "seconds").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return "" if value is None else str(value)
