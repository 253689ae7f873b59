"""The class list of a results directory, in `species/classes.json`.

Edits and labels are never rewritten. A renamed or merged class keeps its former names as aliases, and readers resolve
each stored name through the list.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Self

from pydantic import TypeAdapter, ValidationError

from fishray.errors import DamagedFileError, FishrayError, UsageError
from fishray.formats.tabular.cells import normalize_class_name
from fishray.formats.taxa import Taxon
from fishray.results.columns import collect_class_names
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.schemas import NOT_AN_ANIMAL
from fishray.storage.location import Location

MAX_NAME_LENGTH = 200
_GROUP_EPITHETS = ("", "sp", "sp.", "spp", "spp.")  # unlike "sp1", these stand for any species of the genus or family


@dataclass(frozen=True)
class ClassEntry:
    name: str
    taxon: Taxon = field(default_factory=Taxon)  # from a taxa sheet
    aliases: tuple[str, ...] = ()  # former names


@dataclass(frozen=True)
class ClassList:
    entries: tuple[ClassEntry, ...] = ()

    @classmethod
    def from_results(cls, results: Results) -> Self:
        try:
            return TypeAdapter(cls).validate_json((file := get_class_list_file(results)).read())
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise FishrayError(f"{file}: not a class list ({cause}); restore it, or delete it to start anew") from None

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @cached_property
    def taxa(self) -> dict[str, Taxon]:
        """The taxon of each class: that of the taxa sheet, or else the ranks in a name 'Family Genus species'."""
        return {entry.name: entry.taxon.fill_ranks(entry.name) for entry in self.entries}

    def get_taxon(self, name: str) -> Taxon:
        """`name` may also be a group from `list_groups`, or a class that is not listed."""
        return self.taxa.get(name) or self._group_taxa.get(name) or Taxon.from_class_name(name)

    def find_name(self, text: str) -> str | None:
        """Return the class that `text` denotes: by its name, by a former name, or by its scientific name."""
        taxon = Taxon.from_class_name(text)
        aliases = (text, taxon.scientific_name) if taxon.is_exact else (text,)
        return next(filter(None, (self._names_by_key.get(normalize_class_name(each)) for each in aliases)), None)

    def resolve_name(self, name: str | None) -> str | None:
        return name and (self.find_name(name) or name)

    def complete_name(self, text: str, limit: int = 20) -> list[str]:
        """Return the names in which every word of `text` starts a word. Names that start with `text` come first."""
        typed, keys = normalize_class_name(text), {name: normalize_class_name(name) for name in self.names}
        matches = [name for name, key in keys.items() if all(f" {word}" in f" {key}" for word in typed.split())]
        return sorted(matches, key=lambda name: (not keys[name].startswith(typed), keys[name]))[:limit]

    def list_members(self, name: str) -> list[str]:
        """Return the other classes that lie within `name`, if it stands for a whole genus or family."""
        return self._list_group_members(name, self.get_taxon(name))

    def list_groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return the genera, then the families, that join several of `names`, each with all its listed members.

        A group has the name of the class that stands for it in the list, or else a name such as 'Chaetodon spp'.
        """
        taxa = [self.get_taxon(name).named_ranks for name in names]
        families = {genus: family for family, genus, _ in taxa if genus}
        groups = [Taxon(family, genus, "spp") for genus, family in families.items() if _count_rank(taxa, 1, genus) > 1]
        for family in dict.fromkeys(family for family, _, _ in taxa if family):
            if len({genus or index for index, (other, genus, _) in enumerate(taxa) if other == family}) > 1:
                groups.append(Taxon(family, "", "spp"))
        listed = {_get_group_rank(taxon): name for name, taxon in self.taxa.items()}
        named = {listed.get(_get_group_rank(group)) or _format_group_name(group): group for group in groups}
        return {name: self._list_group_members(name, group) for name, group in named.items()}

    def add_names(self, names: Iterable[str]) -> Self:
        extended = self
        for name in names:
            if not extended.find_name(name):
                extended = replace(extended, entries=(*extended.entries, ClassEntry(validate_class_name(name))))
        return extended

    def add_taxa(self, taxa: Mapping[str, Taxon]) -> Self:
        """Add the rows of a taxa sheet. A class that is already listed takes the sheet's taxon and spelling."""
        entries = {entry.name: entry for entry in self.entries}
        names_by_key = dict(self._iter_name_keys())
        for text, taxon in taxa.items():
            name, key = validate_class_name(text), normalize_class_name(text)
            listed_name = names_by_key.setdefault(key, self._find_untyped_name(taxon) or name)
            entry = entries.get(listed_name, ClassEntry(name))
            if normalize_class_name(entry.name) == key:
                entry = replace(entry, name=name)
            elif key in map(normalize_class_name, entry.aliases) and entry.taxon != Taxon():
                continue  # The row is that of a class which was merged into this one.
            else:
                entry = replace(entry, aliases=tuple(dict.fromkeys((*entry.aliases, name))))
            entries[listed_name] = replace(entry, taxon=entry.taxon if taxon == Taxon() else taxon)
        return replace(self, entries=tuple(entries.values()))

    def rename_class(self, old: str, new: str) -> Self:
        """Rename `old`, or merge it into the class `new` if that is listed."""
        source, new = self._require_entry(old), validate_class_name(new)
        target_name = self.find_name(new)
        if target_name in (None, source.name):
            target = replace(source, name=new, taxon=source.taxon.fill_ranks(source.name))
            target = replace(target, taxon=source.taxon) if any(Taxon.from_class_name(new).ranks) else target
        else:
            target = self._require_entry(new)
        aliases = dict.fromkeys((*target.aliases, *source.aliases, source.name))
        target = replace(target, aliases=tuple(alias for alias in aliases if alias != target.name))
        replaced_name = target_name or source.name
        entries = (entry for entry in self.entries if entry.name != source.name or entry.name == replaced_name)
        return replace(self, entries=tuple(target if entry.name == replaced_name else entry for entry in entries))

    def remove_class(self, name: str) -> Self:
        removed = self._require_entry(name)
        return replace(self, entries=tuple(entry for entry in self.entries if entry != removed))

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, ensure_ascii=False)

    def _list_group_members(self, name: str, group: Taxon) -> list[str]:
        if not (rank := _get_group_rank(group)):
            return []
        return [other for other, taxon in self.taxa.items() if other != name and taxon.named_ranks[rank[0]] == rank[1]]

    def _require_entry(self, text: str) -> ClassEntry:
        if not (name := self.find_name(text)):
            hint = "".join(f" (the nearest is '{match}')" for match in self.complete_name(text[:3], 1))
            raise UsageError(f"the class list has no class '{text}'{hint}")
        return self.entries[self.names.index(name)]

    def _find_untyped_name(self, taxon: Taxon) -> str | None:
        """Return the class that was typed as the scientific name of `taxon`, before any sheet gave it a taxon."""
        name = self.find_name(taxon.scientific_name) if all(taxon.named_ranks[1:]) else None
        return name if name and self._require_entry(name).taxon == Taxon() else None

    def _iter_name_keys(self) -> Iterator[tuple[str, str]]:
        """Yield (normalized spelling, class name). A later pair takes precedence."""
        yield from ((normalize_class_name(alias), entry.name) for entry in self.entries for alias in entry.aliases)
        yield from ((normalize_class_name(name), name) for name in self.names)

    @cached_property
    def _group_taxa(self) -> dict[str, Taxon]:
        ranks = [taxon.named_ranks for taxon in self.taxa.values()]
        groups = (Taxon(family, each, "spp") for family, genus, _ in ranks for each in (genus, "") if family or each)
        return {_format_group_name(group): group for group in groups}

    @cached_property
    def _names_by_key(self) -> dict[str, str]:
        owners: dict[str, set[str]] = {}
        for name, taxon in self.taxa.items():
            for spelling in filter(None, (taxon.class_name, taxon.scientific_name if taxon.is_exact else None)):
                owners.setdefault(normalize_class_name(spelling), set()).add(name)
        # Classes such as the male and the female of a species share a scientific name, which then denotes neither.
        return {key: names.pop() for key, names in owners.items() if len(names) == 1} | dict(self._iter_name_keys())


def get_class_list_file(results: Results) -> Location:
    return results.species_directory / "classes.json"


def validate_class_name(text: str) -> str:
    """Return `text` with single spaces. Raise `UsageError` if it cannot name a class."""
    name = " ".join(text.split())
    if not normalize_class_name(name) or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"a class name needs 1 to {MAX_NAME_LENGTH} printable characters, found {text[:40]!r}")
    if normalize_class_name(name) == NOT_AN_ANIMAL:
        raise UsageError(f"'{NOT_AN_ANIMAL}' is the class of deleted tracks; delete the track instead of naming it")
    return name


@dataclass
class ClassListUpdate:
    class_list: ClassList


@contextlib.contextmanager
def update_class_list(results: Results) -> Iterator[ClassListUpdate]:
    """Store the `class_list` that the block assigns. The list has its own lease, so that a run does not block it."""
    with acquire_lease(Results(results.root.url), brief=True, scope="classes-lease"):
        update = ClassListUpdate(stored := ClassList.from_results(results))
        yield update
        if update.class_list != stored:
            get_class_list_file(results).write(update.class_list.to_json().encode())


def add_class(results: Results, text: str) -> str:
    """Return the spelling of the class that a user typed, and add it to the list unless the detector has it."""
    if name := ClassList.from_results(results).find_name(text):
        return name
    if name := find_detector_class(results, text):
        return name
    with update_class_list(results) as update:
        earlier_names = [] if update.class_list else _list_counted_names(results)
        update.class_list = update.class_list.add_names([*earlier_names, text])
    return update.class_list.find_name(text) or text


def rename_class(results: Results, old: str, new: str) -> str:
    """Rename the class `old` in the whole campaign, or merge it into `new` if that is listed. Return its new name."""
    with update_class_list(results) as update:
        validate_new_name(results, update.class_list, new)
        update.class_list = update.class_list.rename_class(old, new)
    return update.class_list.find_name(new) or new


def validate_new_name(results: Results, class_list: ClassList, name: str) -> None:
    if not class_list.find_name(name) and find_detector_class(results, name):
        raise UsageError(f"'{name}' is a class of the detector, so no class can be renamed to it")


def find_detector_class(results: Results, text: str) -> str | None:
    names = filter(None, collect_class_names(read_videos(results)))
    return next((name for name in names if normalize_class_name(name) == normalize_class_name(text)), None)


def _get_group_rank(taxon: Taxon) -> tuple[int, str] | None:
    """Return the index and the name of the rank for all of which `taxon` stands, or None for a species."""
    family, genus, _ = taxon.named_ranks
    if taxon.species.lower() not in _GROUP_EPITHETS or not (family or genus):
        return None
    return (1, genus) if genus else (0, family)


def _format_group_name(group: Taxon) -> str:
    return f"{group.genus or group.family} spp"


def _count_rank(taxa: list[tuple[str, ...]], index: int, value: str) -> int:
    return sum(ranks[index] == value for ranks in taxa)


def _list_counted_names(results: Results) -> list[str]:
    """Return the names that reviewers gave before the directory had a class list."""
    detector_names, rows = collect_class_names(read_videos(results)), []
    with contextlib.suppress(DamagedFileError):
        rows = results.read_rows("counts")
    names = {row["class_name"] for row in rows if row["source"] == "tracks"} - {None, *detector_names}
    return sorted(name for name in names if normalize_class_name(name) != NOT_AN_ANIMAL)
