"""The taxon of a class, parsed from a name of the form 'Family Genus species' or read from a sheet."""

import re
from dataclasses import dataclass, replace

from fishray.errors import FishrayError
from fishray.formats.tabular.reader import read_sheet

_BLANK = "?"  # placeholder for an empty rank
_PLACEHOLDER = re.compile(r"spp?\.?\d*|unknown|sus|", re.IGNORECASE)
_ALIASES = {
    "class_name": "class label",
    "family": "",
    "genus": "",
    "species": "specific_epithet",
    "scientific_name": "",
    "scientific_name_id": "lsid",
}


@dataclass(frozen=True)
class Taxon:
    family: str = ""
    genus: str = ""
    species: str = ""
    given_name: str = ""  # the scientific name that the taxa sheet assigns to the class
    name_id: str = ""

    @classmethod
    def from_class_name(cls, class_name: str | None) -> "Taxon":
        """Parse only names that start with a family: 'Blue groper' is indistinguishable from a genus and species."""
        words = (class_name or "").split(maxsplit=2)
        is_one_placeholder = len(words) == 3 and len(set(words)) == 1
        if not words or not (words[0].endswith("idae") or words[0] in (_BLANK, "Unknown") or is_one_placeholder):
            return cls()
        return cls(*("" if word == _BLANK else word for word in words))

    def fill_ranks(self, class_name: str | None) -> "Taxon":
        """A sheet's row without ranks adds its name and ID to the ranks in `class_name`."""
        if any(self.ranks):
            return self
        return replace(Taxon.from_class_name(class_name), given_name=self.given_name, name_id=self.name_id)

    @property
    def ranks(self) -> tuple[str, str, str]:
        return self.family, self.genus, self.species

    @property
    def class_name(self) -> str | None:
        return " ".join(rank or _BLANK for rank in self.ranks).rstrip(f" {_BLANK}") or None

    @property
    def named_ranks(self) -> tuple[str, ...]:
        """`ranks`, with placeholders such as 'sp1' and 'Unknown' replaced by empty strings."""
        return tuple("" if _PLACEHOLDER.fullmatch(rank) else rank for rank in self.ranks)

    @property
    def scientific_name(self) -> str:
        family, genus, species = self.named_ranks
        return self.given_name or (f"{genus} {species}".strip() if genus else family)

    @property
    def is_exact(self) -> bool:
        """Whether the class includes all of `scientific_name`. 'Labridae sp1' does not include all Labridae."""
        return bool(self.given_name) or all(self.named_ranks[1:])


def read_taxa(path: str, is_class_list: bool = False) -> dict[str, Taxon]:
    """Return the taxa by class name. A class list may omit either the taxa, or the names, which the taxa then give."""
    taxa: dict[str, Taxon] = {}
    row_numbers: dict[str, int] = {}
    required = [list(_ALIASES)[:5]] if is_class_list else [["class_name"], list(_ALIASES)[1:5]]
    for row in read_sheet(path, _ALIASES, required).iter_rows():
        family, genus, species, given_name, name_id = (row.get_text(name) or "" for name in list(_ALIASES)[1:])
        taxon = Taxon(family, genus, species.removeprefix(f"{genus} "), given_name, name_id)
        default_name = is_class_list and not row.get_text("class_name") and _format_default_name(taxon)
        class_name = default_name or row.require_text("class_name")
        first_number = row_numbers.setdefault(class_name, row.number)
        if taxa.setdefault(class_name, taxon) != taxon:
            raise FishrayError(
                f"{row.source_location}: '{class_name}' already has another taxon, in row {first_number}"
            )
    return taxa


def _format_default_name(taxon: Taxon) -> str:
    family, genus, _ = taxon.named_ranks
    return taxon.given_name or f"{genus or family} {taxon.species}".strip()
