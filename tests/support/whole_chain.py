import shutil
from collections.abc import Iterator
from pathlib import Path

import fishray
from fishray.detector.loading import fetch_model


def write_truth(sequences: Path, out: Path, classes: list[int]) -> Path:
    """Copy `sequences` to `out` without their frames, keeping only the labels of `classes`."""
    for source in sequences.glob("*/gt/gt.txt"):
        directory = out / source.parents[1].name
        (directory / "gt").mkdir(parents=True, exist_ok=True)
        shutil.copy(source.parents[1] / "seqinfo.ini", directory)
        rows = [row for row in source.read_text().splitlines() if row.strip() and float(row.split(",")[7]) in classes]
        (directory / "gt" / "gt.txt").write_text("\n".join(rows))
    return out


def score_chains(sequences: Path, out: Path, classes: list[int], chains: list[list[str]]) -> Iterator[dict]:
    """Yield the pooled metrics of each [model, tracker] in `chains`. Each model's detections are computed once."""
    truth = write_truth(sequences, out / "truth", classes)
    for model, tracker in chains:
        directory = out / fetch_model(model).sha256[:12]
        if fishray.run(sequences, directory / "results", model, tracker=tracker).exit_status:
            raise SystemExit(f"some sequences were not analysed: see `fishray status {directory / 'results'}`")
        for file in map(Path, fishray.export_mot(directory / "results", directory / "tracks")):
            file.replace(file.parent.with_name(f"{file.parent.name}.txt"))  # a sequence's frames are in its img1
        fishray.import_mot(truth, directory / "scored", tracks=directory / "tracks")
        yield fishray.evaluate(directory / "scored").trackers[0].pooled
