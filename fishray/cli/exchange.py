"""`fishray import` and `fishray export`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fishray
from fishray.cli.options import DeploymentNames, Replace, ResultsArgument
from fishray.cli.output import console, print_lines, print_warnings, sanitize_text, show_progress

if TYPE_CHECKING:
    from collections.abc import Iterable

    from fishray.exchange.biodiversity import ArchiveExport
    from fishray.exchange.label_import import ImportedLabels
    from fishray.exchange.tabular import ImportedTracks


LabelsPath = Annotated[str, typer.Argument(metavar="PATH", help="A file, or a directory of them.")]
OutputResults = Annotated[str, typer.Option(metavar="RESULTS", help="The results directory.")]
TargetVideo = Annotated[str | None, typer.Option(help="The video that the labels are for, if names do not tell.")]
LabelledFrames = Annotated[str | None, typer.Option(help="The video's fully labelled frames: all, or such as 0-899.")]
OutputDirectory = Annotated[str, typer.Option(metavar="DIR", help="The directory to write to.")]
BoxTableName = Annotated[
    str, typer.Option(help="The boxes to write: corrected_tracks, the model's tracks, labels or detections.")
]

import_app = typer.Typer(help="Bring other tools' files into a results directory.", no_args_is_help=True)
export_app = typer.Typer(help="Write results as other tools' files.", no_args_is_help=True)

Taxa = Annotated[
    str | None, typer.Option(metavar="SHEET", help="Each class's family, genus and species, or scientific_name.")
]


@import_app.command("mot")
def import_mot(
    directory: Annotated[str, typer.Argument(metavar="DIRECTORY", help="Sequences, each with det/det.txt.")],
    out: OutputResults,
    fps: Annotated[float | None, typer.Option(help="The frame rate, where seqinfo.ini gives none.")] = None,
    tracks: Annotated[
        str | None, typer.Option(metavar="DIR", help="Another tracker's <sequence>.txt files, to score.")
    ] = None,
) -> None:
    """MOTChallenge sequences: detections, labels and camera motion."""
    imported = fishray.import_mot(directory, out, fps=fps, tracks=tracks)
    for name in imported.without_detections:
        typer.echo(f"failed: {sanitize_text(name)}: no det/det.txt; only the labels were imported", err=True)
    for path in imported.unused_track_files:
        typer.echo(f"warning: {sanitize_text(path)} is named after no sequence and was left out", err=True)
    for path in imported.unread_paths:
        typer.echo(f"warning: {sanitize_text(path)} is not a sequence, det.txt or gt.txt, and was not read", err=True)
    contents = f"{len(imported.labelled):,} with labels, {len(imported.tracked):,} with tracks"
    console.print(f"Imported {len(imported.sequences):,} sequence(s): {contents}.")
    print_lines(f"Next: fishray {'evaluate' if tracks else 'track'} {out}")
    if imported.without_detections:
        raise typer.Exit(3)


@import_app.command("viame")
def import_viame(
    path: LabelsPath,
    out: OutputResults,
    video: TargetVideo = None,
    fps: Annotated[float | None, typer.Option(help="The rate at which the file counts frames.")] = None,
    frames: LabelledFrames = None,
    replace: Replace = False,
) -> None:
    """VIAME CSV, as DIVE saves it, as labels."""
    _print_imported(fishray.import_viame(path, out, video=video, fps=fps, frames=frames, replace=replace))


@import_app.command("cvat")
def import_cvat(
    path: LabelsPath,
    out: OutputResults,
    video: TargetVideo = None,
    fps: Annotated[float | None, typer.Option(help="The video's rate, if RESULTS holds no videos.")] = None,
    frames: LabelledFrames = None,
    replace: Replace = False,
) -> None:
    """CVAT for video XML, or its zip, as labels."""
    _print_imported(fishray.import_cvat(path, out, video=video, fps=fps, frames=frames, replace=replace))


@import_app.command("csv")
def import_csv(
    path: LabelsPath,
    out: OutputResults,
    table: Annotated[str, typer.Option(help="labels for ground truth, or tracks for predictions.")] = "labels",
    video: TargetVideo = None,
    fps: Annotated[float | None, typer.Option(help="The video's rate, if RESULTS holds no videos.")] = None,
    frames: LabelledFrames = None,
    replace: Replace = False,
) -> None:
    """A CSV or xlsx sheet with a row for each box, as labels or as tracks."""
    _print_imported(fishray.import_csv(path, out, table=table, video=video, fps=fps, frames=frames, replace=replace))


def _print_imported(imported: "Iterable[ImportedLabels | ImportedTracks]") -> None:
    from fishray.exchange.tabular import ImportedTracks

    for labels in imported:
        source = labels.sequence_id if isinstance(labels, ImportedTracks) else labels.file
        for warning in labels.warnings:
            typer.echo(sanitize_text(f"warning: {source}: {warning}"), err=True)
        if isinstance(labels, ImportedTracks):
            left_out = f"; {labels.left_out:,} in frames that were not analysed are left out" if labels.left_out else ""
            contents = f"{labels.boxes:,} box(es) in {labels.tracks:,} track(s){left_out}"
            print_lines(f"{labels.sequence_id}: {contents}")
            continue
        extent = f" from {labels.first_frame} to {labels.last_frame}" if labels.labelled_frames else ""
        console.print(
            f"{sanitize_text(labels.video_id)}: {labels.boxes:,} box(es) in {labels.tracks:,} track(s); "
            f"{labels.labelled_frames:,} frame(s){extent} count as fully labelled",
            soft_wrap=True,
        )


@export_app.command("mot")
def export_mot(
    results: ResultsArgument,
    out: OutputDirectory,
    table: Annotated[str, typer.Option(help="corrected_tracks, or the model's tracks.")] = "corrected_tracks",
) -> None:
    """Tracks as one MOTChallenge file per sequence."""
    _print_written(fishray.export_mot(results, out, table=table), out)


@export_app.command("viame")
def export_viame(
    results: ResultsArgument,
    out: OutputDirectory,
    table: BoxTableName = "corrected_tracks",
    deployments: DeploymentNames = None,
    replace: Replace = False,
) -> None:
    """Boxes as one VIAME CSV file per video, for DIVE."""
    _print_written(fishray.export_viame(results, out, table=table, deployments=deployments or (), replace=replace), out)


@export_app.command("cvat")
def export_cvat(
    results: ResultsArgument,
    out: OutputDirectory,
    table: BoxTableName = "corrected_tracks",
    deployments: DeploymentNames = None,
    replace: Replace = False,
) -> None:
    """Boxes as one CVAT for video XML file per video."""
    _print_written(fishray.export_cvat(results, out, table=table, deployments=deployments or (), replace=replace), out)


@export_app.command("coco")
def export_coco(
    results: ResultsArgument,
    out: OutputDirectory,
    table: BoxTableName = "corrected_tracks",
    deployments: DeploymentNames = None,
    images: Annotated[bool, typer.Option("--images", help="Also write each frame as a JPEG.")] = False,
) -> None:
    """Boxes as a COCO detection set."""
    with show_progress() as progress:
        file = fishray.export_coco(
            results, out, table=table, deployments=deployments or (), images=images, progress=progress
        )
    print_lines(f"Wrote {file}")


@export_app.command("csv")
def export_csv(
    results: ResultsArgument,
    out: OutputDirectory,
    tables: Annotated[
        list[str] | None, typer.Option("--table", help="May be repeated. By default, those that are not per frame.")
    ] = None,
    deployments: DeploymentNames = None,
) -> None:
    """Tables as CSV files for spreadsheets."""
    _print_written(fishray.export_csv(results, out, tables=tables or (), deployments=deployments or ()), out)


def _print_written(files: list[str], out: str) -> None:
    print_lines(f"Wrote {len(files):,} file(s) to {out}")


@import_app.command("eventmeasure")
def import_eventmeasure(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A Points, 3DPoints or Lengths file, or its directory.")],
    out: OutputResults,
    date_order: Annotated[
        Literal["day-first", "month-first"] | None, typer.Option(help="How to read 03/04/2026 in the Metadata file.")
    ] = None,
) -> None:
    """EventMeasure points and periods, as labels and counting windows."""
    imported = fishray.import_eventmeasure(path, out, date_order=date_order)
    print_warnings(imported.warnings)
    for reason, points in imported.left_out.items():
        typer.echo(f"warning: {points:,} point(s) {reason} and are not counted", err=True)
    console.print(f"Imported {imported.points:,} point(s) in {len(imported.deployments):,} deployment(s).")
    if imported.beside_tracks:
        console.print("The counts are still the tracks'; `--set count.source=labels` counts the points instead.")
    print_lines(f"Next: fishray report {out}")


@export_app.command("globalarchive")
def export_globalarchive(
    results: ResultsArgument,
    out: OutputDirectory,
    campaign: Annotated[
        str | None, typer.Option(help="Starts the files' names; else the directory's name does.")
    ] = None,
    taxa: Taxa = None,
) -> None:
    """MaxN and sample metadata, for GlobalArchive and CheckEM."""
    _print_files(fishray.export_globalarchive(results, out, campaign=campaign, taxa=taxa))


@export_app.command("darwin-core")
def export_darwin_core(
    results: ResultsArgument,
    out: OutputDirectory,
    campaign: Annotated[str | None, typer.Option(help="Goes before each event's id.")] = None,
    taxa: Taxa = None,
) -> None:
    """Darwin Core events and occurrences, for OBIS and GBIF."""
    _print_files(fishray.export_darwin_core(results, out, campaign=campaign, taxa=taxa))


def _print_files(written: "ArchiveExport") -> None:
    print_warnings(written.gaps)
    for file in written.files:
        print_lines(f"Wrote {file}")
