"""`fishray export globalarchive` and `export darwin-core`: MaxN and sample metadata for biodiversity archives."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from fishray.classification.class_list import ClassList
from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.formats.sample_status import read_success_flag
from fishray.formats.tabular.writers import write_csv
from fishray.formats.taxa import Taxon, read_taxa
from fishray.pipeline.open_results import open_results
from fishray.results.videos import read_videos
from fishray.schemas import SCHEMAS
from fishray.storage.location import Location, PathLike

TableRow = dict[str, Any]

_UNKNOWN = "Unknown"
_GLOBALARCHIVE_COLUMNS = ("location", "status", "observer_length")
_TIME_WITH_OFFSET = re.compile(r"T.*(Z|[+-]\d\d:\d\d)$")
_EVENT_TERMS = ("eventDate", "decimalLatitude", "decimalLongitude")  # OBIS's `check_fields` requires them in each row
_COUNT_COLUMNS = ("Sample", "Family", "Genus", "Species", "Count")
_OCCURRENCE_COLUMNS = (
    *("occurrenceID", "eventID", "basisOfRecord", "occurrenceStatus", "organismQuantity", "organismQuantityType"),
    *("scientificName", "scientificNameID", "family", "genus", "specificEpithet", "verbatimIdentification"),
    *("identifiedBy", "identificationVerificationStatus", "identificationReferences", "occurrenceRemarks"),
    *_EVENT_TERMS,
)


@dataclass(frozen=True)
class CountedSample:
    metadata: TableRow  # its first counted row in `deployments`
    counts: list[tuple[TableRow, Taxon]]  # only the rows whose `max_n` is not NULL
    model: str | None

    @property
    def name(self) -> str:
        return self.metadata["deployment"]

    @property
    def complete(self) -> bool:
        return bool(self.counts) and self.counts[0][0]["complete"]

    @property
    def is_successful(self) -> bool:
        """Whether a count of zero means that the taxon was absent."""
        return self.complete and read_success_flag(self.metadata, "successful_count") is not False

    @property
    def observer(self) -> str | None:
        """The annotator that the sheet names. Older GlobalArchive sheets call the column Observer."""
        names = (self.metadata.get(column) for column in ("observer_count", "observer"))
        return next((str(name) for name in names if name is not None), None)

    @property
    def date_time(self) -> str | None:
        """ISO 8601, with the time of day if the deployment sheet has one."""
        return self.metadata["date"] and "T".join(filter(None, (self.metadata["date"], self.metadata["time"])))


@dataclass(frozen=True)
class ArchiveExport:
    files: list[str]
    gaps: list[str]  # descriptions of the missing data that the user must supply


def export_darwin_core(
    results: PathLike, out: PathLike, *, campaign: str | None = None, taxa: PathLike | None = None
) -> ArchiveExport:
    """Write the Darwin Core tables `event.csv` and `occurrence.csv`, with one event per analysed deployment.

    Args:
        results: The results directory.
        out: The output directory.
        campaign: A prefix that makes each id unique within an archive.
        taxa: A sheet that assigns a taxon to each class. It takes precedence over the directory's class list.
    Returns:
        The written paths, and descriptions of missing data.
    Raises:
        FishrayError: Counts are stale, no deployment was analysed, or two classes have the same taxon.
    """
    samples, gaps = read_samples(results, taxa)
    if not (analysed := [sample for sample in samples if sample.counts]):
        raise FishrayError(f"{results}: no deployment was analysed, so there is no event to export")
    tables = build_darwin_core_tables(analysed, f"{campaign}:" if campaign else "")
    return write_archive_files(out, tables, gaps + describe_missing_terms(tables["occurrence"]))


def export_globalarchive(
    results: PathLike, out: PathLike, *, campaign: str | None = None, taxa: PathLike | None = None
) -> ArchiveExport:
    """Write `<campaign>_Count.csv` and `<campaign>_Metadata.csv` for GlobalArchive and CheckEM.

    Arguments and return value are as in `export_darwin_core`. `campaign` defaults to the results directory's name.

    Raises:
        FishrayError: Counts are stale, two classes have the same taxon, or `campaign` contains a slash.
    """
    if campaign and re.search(r"[/\\]", campaign):
        raise UsageError(f"--campaign is part of a file name, so it cannot contain a slash: '{campaign}'")
    campaign, (samples, gaps) = campaign or Location.from_path(results).name, read_samples(results, taxa)
    tables = build_globalarchive_tables(samples)
    gaps += describe_missing_columns(tables["Metadata"])
    return write_archive_files(out, {f"{campaign}_{name}": table for name, table in tables.items()}, gaps)


def read_samples(directory: PathLike, taxa_file: PathLike | None) -> tuple[list[CountedSample], list[str]]:
    """Return the samples, and descriptions of the missing data that concerns every archive."""
    results, taxa = open_results(directory), read_taxa(os.fspath(taxa_file)) if taxa_file else {}
    metadata = {row["deployment"]: row for row in reversed(results.read_rows("deployments")) if row["counted"]}
    if not metadata or not all(row["counts_key"] for row in metadata.values()):
        raise FishrayError(f"{results.root}: its counts are missing or out of date; run `fishray track` to update them")
    counts, count_rows, class_list = defaultdict(list), results.read_rows("counts"), ClassList.from_results(results)
    class_names = {row["class_name"] for row in count_rows}
    taxa = {class_list.resolve_name(name) or name: taxon for name, taxon in taxa.items()}
    listed = {name: class_list.get_taxon(name) for name in sorted(filter(None, class_names)) if class_list}
    unused_names, taxa = sorted(taxa.keys() - class_names), listed | taxa
    for row in count_rows:
        if row["max_n"] is not None:
            counts[row["deployment"]].append((row, _resolve_taxon(row["class_name"], taxa)))
    _reject_duplicate_taxa(taxa)
    models = {video.sequence_id: video.model for video in read_videos(results)}
    samples = [CountedSample(row, counts[key], models.get(row["sequence_id"])) for key, row in sorted(metadata.items())]
    gaps = describe_missing_data(samples) + _format_gaps({"row(s) of --taxa match no class": unused_names})
    return samples, gaps + describe_unknown_counts(count_rows)


def describe_unknown_counts(count_rows: list[TableRow]) -> list[str]:
    names = sorted({row["deployment"] for row in count_rows if row["max_n"] is None and row.get("unnamed_track_count")})
    problem = "deployment(s) have unnamed tracks, so a species without a row may be present; name them in review"
    return _format_gaps({problem: names})


def describe_missing_data(samples: list[CountedSample]) -> list[str]:
    """Describe the data that archives require and the results lack."""
    taxa = {row["class_name"]: taxon for sample in samples for row, taxon in sample.counts if row["max_n"]}
    missing = {
        "deployment(s) have no date": [sample.name for sample in samples if not sample.date_time],
        "deployment(s) have no position": [
            sample.name for sample in samples if None in (sample.metadata["latitude"], sample.metadata["longitude"])
        ],
        "deployment(s) have no depth": [sample.name for sample in samples if sample.metadata["depth_m"] is None],
        "deployment(s) were not analysed in full": [sample.name for sample in samples if not sample.complete],
        "class(es) have no taxon; --taxa gives them one": [str(name) for name in taxa if taxa[name] == Taxon()],
    }
    return _format_gaps(missing)


def describe_missing_terms(occurrences: pa.Table) -> list[str]:
    """Describe the taxonomic terms that OBIS requires. fishray has no copy of WoRMS, so only --taxa gives an ID."""
    gaps, rows = [], occurrences.to_pylist()
    for term, column in (("scientificName", "scientific_name"), ("scientificNameID", "scientific_name_id")):
        if names := [row["verbatimIdentification"] or "(no class)" for row in rows if not row[term]]:
            gaps.append(
                f"{len(names):,} occurrence(s) have no {term}, which OBIS requires; give {column} in --taxa for "
                f"{len(set(names)):,} class(es): {format_name_list(sorted(set(names)))}"
            )
    return gaps


def describe_missing_columns(metadata: pa.Table) -> list[str]:
    """Describe the empty cells of GlobalArchive's metadata that only the deployments sheet can fill."""
    missing = defaultdict(list)
    for row in metadata.to_pylist():
        conditions = {
            "status": not row["status"],
            "observer_count": row["successful_count"] == "Yes" and not row["observer_count"],
            "observer_length": row["successful_length"] == "Yes" and not row["observer_length"],
            "time of day with a UTC offset": row["date_time"] and not _TIME_WITH_OFFSET.search(row["date_time"]),
        }
        for name in filter(conditions.get, conditions):
            missing[f"deployment(s) have no {name}"].append(row["sample"])
    return _format_gaps(missing)


def write_archive_files(out: PathLike, tables: dict[str, pa.Table], gaps: list[str]) -> ArchiveExport:
    files = {Location.from_path(out) / f"{name}.csv": table for name, table in tables.items()}
    for file, table in files.items():
        write_csv(file, table)
    return ArchiveExport([file.url for file in files], gaps)


def build_globalarchive_tables(samples: list[CountedSample]) -> dict[str, pa.Table]:
    """Omit zero counts: in GlobalArchive, a successful sample without a row for a taxon has a count of zero."""
    counts = [
        (sample.name, *_get_export_ranks(row["class_name"], taxon), row["max_n"])
        for sample in samples
        for row, taxon in sample.counts
        if row["max_n"]
    ]
    metadata = pa.Table.from_pylist(list(map(_build_metadata_row, samples)))
    if "opcode" in metadata.column_names and any(row["opcode"] != row["sample"] for row in metadata.to_pylist()):
        # CheckEM replaces `sample` by `opcode`, which would then match no Sample of the counts.
        metadata = metadata.rename_columns({"opcode": "sheet_opcode"})
    return {"Count": _build_table(_COUNT_COLUMNS, counts), "Metadata": metadata}


def build_darwin_core_tables(samples: list[CountedSample], id_prefix: str) -> dict[str, pa.Table]:
    occurrences = [row for sample in samples for row in _iter_occurrence_rows(sample, id_prefix + sample.name)]
    events = pa.Table.from_pylist([_build_event_row(sample, id_prefix + sample.name) for sample in samples])
    return {"event": events, "occurrence": _build_table(_OCCURRENCE_COLUMNS, occurrences)}


def _format_gaps(names_by_problem: dict[str, list[str]]) -> list[str]:
    return [f"{len(names):,} {key}: {format_name_list(names)}" for key, names in names_by_problem.items() if names]


def _resolve_taxon(class_name: str, taxa: dict[str, Taxon]) -> Taxon:
    return taxa.get(class_name, Taxon()).fill_ranks(class_name)


def _has_placeholder_rank(taxon: Taxon) -> bool:
    return taxon.ranks != taxon.named_ranks


def _reject_duplicate_taxa(taxa: dict[str, Taxon]) -> None:
    """Classes such as 'Labridae ? sp1' and 'Labridae ? sp2' are different taxa, even with one scientific name."""
    classes: dict[Taxon, str] = {}
    for name, sheet_taxon in taxa.items():
        resolved = _resolve_taxon(name, taxa)
        taxon = resolved if _has_placeholder_rank(resolved) else sheet_taxon
        if taxon != Taxon() and classes.setdefault(taxon, name) != name:
            raise FishrayError(f"'{classes[taxon]}' and '{name}' have the same taxon, but their MaxN cannot be summed")


def _build_table(names: tuple[str, ...], rows: list[tuple]) -> pa.Table:
    return pa.table({name: [row[index] for row in rows] for index, name in enumerate(names)})


def _get_export_ranks(class_name: str | None, taxon: Taxon) -> tuple[str | None, ...]:
    """A class without a taxon is exported with its name as the species, so that classes remain distinct."""
    if any(taxon.ranks) or not class_name:
        return tuple(rank or None for rank in taxon.ranks)
    return _UNKNOWN, _UNKNOWN, taxon.given_name or class_name


def _build_metadata_row(sample: CountedSample) -> TableRow:
    metadata = sample.metadata
    extra_columns = {name: value for name, value in metadata.items() if name not in SCHEMAS["deployments"].names}
    is_from_model = bool(sample.counts) and sample.counts[0][0]["source"] == "tracks"
    standard_columns = {
        "sample": sample.name,
        "latitude_dd": metadata["latitude"],
        "longitude_dd": metadata["longitude"],
        "date_time": sample.date_time,
        "site": metadata["site"],
        "depth": metadata["depth_m"],
        "successful_count": "Yes" if sample.is_successful else "No",
        "successful_length": "Yes" if read_success_flag(metadata, "successful_length") else "No",  # fishray has none
        "observer_count": sample.observer or (f"fishray, model {sample.model}" if is_from_model else None),
    }
    return standard_columns | dict.fromkeys(_GLOBALARCHIVE_COLUMNS) | extra_columns | standard_columns


def _build_event_row(sample: CountedSample, event_id: str) -> TableRow:
    metadata = sample.metadata
    return {
        "eventID": event_id,
        "eventDate": sample.date_time,
        "decimalLatitude": metadata["latitude"],
        "decimalLongitude": metadata["longitude"],
        "minimumDepthInMeters": metadata["depth_m"],
        "maximumDepthInMeters": metadata["depth_m"],
        "locality": metadata["site"],
        "samplingProtocol": "video",
        "sampleSizeValue": sample.counts[0][0]["effort_s"],
        "sampleSizeUnit": "second",
        "eventRemarks": None if sample.complete else "Part of the counting window was not analysed.",
    }


def _iter_occurrence_rows(sample: CountedSample, event_id: str) -> Iterator[tuple]:
    """Record an absence only if the sample is successful and the class includes all of its scientific name."""
    event = _build_event_row(sample, event_id)
    present = {taxon.scientific_name for row, taxon in sample.counts if row["max_n"]}
    for row, taxon in sample.counts:
        is_exact = taxon.is_exact and not _has_placeholder_rank(taxon)
        if not row["max_n"] and not (sample.is_successful and is_exact and taxon.scientific_name not in present):
            continue
        is_validated = row["reviewed"] and row["source"] == "labels"  # one correction does not validate the rest
        occurrence_id = f"{event_id}:{quote(row['class_name'] or '', safe='')}"
        names = (taxon.scientific_name, taxon.name_id, *taxon.named_ranks, row["class_name"])
        yield (
            *(occurrence_id, event_id, "MachineObservation", "present" if row["max_n"] else "absent", row["max_n"]),
            "MaxN",
            *(name or None for name in names),
            sample.observer if is_validated else f"fishray, model {sample.model}",
            "ValidatedByHuman" if is_validated else "PredictedByMachine",
            sample.metadata.get("identification_references"),
            f"MaxN in frame {row['max_n_frame']} of {row['max_n_video_id']}" if row["max_n"] else None,
            *(event[term] for term in _EVENT_TERMS),
        )
