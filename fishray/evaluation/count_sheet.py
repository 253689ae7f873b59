"""Reads a sheet of manual MaxN counts: one row per deployment and taxon, or a matrix with one column per taxon."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fishray.errors import FishrayError
from fishray.formats.deployments import VIDEO_ALIASES
from fishray.formats.tabular.cells import normalize_class_name
from fishray.formats.tabular.reader import Row, read_sheet
from fishray.formats.taxa import Taxon

_RANKS = ("family", "genus", "species")
_ALIASES = {
    "deployment": f"{VIDEO_ALIASES['deployment']} {VIDEO_ALIASES['path']}",
    "max_n": "true_count manual_count count abundance number n",
    "class": "class_name scientific_name scientific taxon species_name common_name label",
} | dict.fromkeys(_RANKS, "")


@dataclass(frozen=True)
class ManualCount:
    source_location: str
    deployment: str
    class_name: str | None  # None for all animals
    max_n: int | None  # None for an empty cell


@dataclass(frozen=True)
class CountSheet:
    counts: list[ManualCount]
    unused_headings: list[str]  # of a matrix: the columns that are not classes


def read_count_sheet(path: str, is_class: Callable[[str], bool]) -> CountSheet:
    """`is_class` selects the taxon columns of a matrix, and chooses between a row's names.

    Raise `FishrayError` if two rows contradict each other.
    """
    sheet = read_sheet(path, _ALIASES, [["deployment"]], ranked=("deployment", "max_n", "class"))
    headings = {name: " ".join(heading.split()) for name, heading in sheet.headings.items() if name != "deployment"}
    if "max_n" in headings:
        counts, unused_headings = [_read_long_row(row, is_class) for row in sheet.iter_rows()], []
    elif columns := {name: heading for name, heading in headings.items() if is_class(heading)}:
        counts = [count for row in sheet.iter_rows() for count in _iter_matrix_row(row, columns)]
        unused_headings = [heading for name, heading in headings.items() if name not in columns]
    else:
        raise FishrayError(f"{path}: needs a column 'max_n' or 'count', or columns that are named after the classes")
    if all(count.max_n is None for count in counts):
        raise FishrayError(f"{path}: has no counts")
    first_counts: dict[tuple[str, str], ManualCount] = {}
    for count in counts:
        first = first_counts.setdefault((count.deployment, normalize_class_name(count.class_name or "")), count)
        if first.max_n != count.max_n:
            raise FishrayError(
                f"{count.source_location}: gives another count for {count.class_name or 'all animals'} in "
                f"'{count.deployment}' than {first.source_location}; keep one row, with the MaxN"
            )
    return CountSheet(list(first_counts.values()), unused_headings)


def _read_long_row(row: Row, is_class: Callable[[str], bool]) -> ManualCount:
    family, genus, species = (row.parse_cell(rank, str) or "" for rank in _RANKS)
    species = species.removeprefix(f"{genus} ")
    ranked_name = Taxon(family, genus, species).class_name if family else f"{genus} {species}".strip()
    # Without a genus, the column `species` holds the whole name.
    names = list(filter(None, (row.parse_cell("class", str), ranked_name if genus or not species else species)))
    class_name = next(filter(is_class, names), names[0] if names else None)
    return ManualCount(row.source_location, row.require_text("deployment"), class_name, row.get_integer("max_n"))


def _iter_matrix_row(row: Row, columns: dict[str, str]) -> Iterator[ManualCount]:
    for column, heading in columns.items():
        yield ManualCount(row.source_location, row.require_text("deployment"), heading, row.get_integer(column))
