"""Finds the tables of one EventMeasure export, and gives the reason why each other file beside them is not used."""

import re
from dataclasses import dataclass

from fishray.errors import FishrayError, format_name_list
from fishray.storage.location import Location

MEASUREMENT_TABLES = ("3dpoints", "lengths")
OBSERVATION_TABLES = ("points", *MEASUREMENT_TABLES)

_TABLE_FILE = re.compile(
    r"(?P<prefix>.*?)(?P<table>3d[ _]?points|points|lengths|period|movieseq|metadata)s?\.(txt|csv|tsv|xlsx)",
    re.IGNORECASE,
)
_SYSTEM_FILE_PREFIXES = (".", "~$")  # hidden files, and Excel's lock files


@dataclass(frozen=True)
class ExportFiles:
    paths: dict[str, str]  # by table name, such as `points`
    warnings: list[str]


def find_export_files(path: str) -> ExportFiles:
    """`path` is a table of the export, or its directory. The file names of one export share a prefix."""
    location = Location.from_path(path)
    if not location.exists():
        raise FishrayError(f"{location}: no such file or directory")
    is_directory = location.get_info()["type"] == "directory"
    directory = location if is_directory else location.parent
    sizes = {
        file.name: info["size"]
        for file, info in directory.iter_children()
        if info["type"] != "directory" and not file.name.startswith(_SYSTEM_FILE_PREFIXES)
    }
    selected_name = _select_observation_file(directory, sorted(sizes)) if is_directory else location.name
    prefix, selected_table = _parse_file_name(selected_name) or ("", "points")
    names, warnings, unknown_names = {selected_table: selected_name}, [], []
    for name in sorted(sizes.keys() - {selected_name}):
        if not (parsed := _parse_file_name(name)):
            unknown_names.append(name)
        elif parsed[0] != prefix:
            warnings.append(f"{name} is not used: its name has a different prefix than {selected_name}")
        elif parsed[1] in MEASUREMENT_TABLES and not sizes[name]:
            warnings.append(f"{name} is not used: it is empty")
        elif names.setdefault(parsed[1], name) != name:
            warnings.append(f"{name} is not used: {names[parsed[1]]} is read as the same table")
    if unknown_names:
        warnings.append(
            f"{len(unknown_names):,} file(s) are not used, because they are not named as a Points, 3DPoints, Lengths, "
            f"Period, MovieSeq or Metadata table: {format_name_list(unknown_names)}"
        )
    return ExportFiles({table: (directory / name).url for table, name in names.items()}, warnings)


def _parse_file_name(name: str) -> tuple[str, str] | None:
    """Return the prefix and the table name, in lower case."""
    match = _TABLE_FILE.fullmatch(name)
    return (match["prefix"].casefold(), re.sub("[ _]", "", match["table"].lower())) if match else None


def _select_observation_file(directory: Location, names: list[str]) -> str:
    parsed = {name: parts for name in names if (parts := _parse_file_name(name))}
    for table in OBSERVATION_TABLES:
        matches = [name for name in parsed if parsed[name][1] == table]
        if len(matches) > 1:
            raise FishrayError(f"{directory}: has both {matches[0]} and {matches[1]}; name the one to import")
        if matches:
            return matches[0]
    raise FishrayError(f"{directory}: has no file whose name ends in Points.txt, 3DPoints.txt or Lengths.txt")
