"""Marine survey video in; detections, tracks and counts out. Each command is a function here."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fishray.analysis.compare import compare_results as compare
    from fishray.analysis.query import open_database as open
    from fishray.analysis.query import run_query as query
    from fishray.analysis.render import render_video as render
    from fishray.analysis.report import write_report as report
    from fishray.auditing.api import audit_counts as audit
    from fishray.datasets.api import build_dataset as dataset
    from fishray.diagnostics.diagnose import diagnose_model as diagnose
    from fishray.diagnostics.explain import explain_detection as explain
    from fishray.diagnostics.model_info import describe_model as model
    from fishray.evaluation.api import evaluate_tracks as evaluate
    from fishray.evaluation.ground_truth import LabelledSequence
    from fishray.exchange.biodiversity import export_darwin_core, export_globalarchive
    from fishray.exchange.eventmeasure import import_eventmeasure
    from fishray.exchange.label_export import export_coco, export_cvat, export_viame
    from fishray.exchange.label_import import import_cvat, import_viame
    from fishray.exchange.mot import import_mot
    from fishray.exchange.mot_export import export_mot
    from fishray.exchange.tabular import export_csv, import_csv
    from fishray.pipeline.api import remove_videos as remove
    from fishray.pipeline.api import run_pipeline as run
    from fishray.pipeline.api import track_results as track
    from fishray.pipeline.configure import configure_results as config
    from fishray.pipeline.dry_run import estimate_run as dry_run
    from fishray.pipeline.status import get_status as status
    from fishray.results.store import Results
    from fishray.results.videos import by_sequence, read_videos
    from fishray.reviewing.server import serve_review as review
    from fishray.synthetic.api import run_demo as demo
    from fishray.training.detector import train_detector as train
    from fishray.training.quantization import quantise_model as quantise
    from fishray.training.reid_crops import extract_reid_crops as reid_crops
    from fishray.training.reid_train import train_reid_model as reid_train
    from fishray.training.species import classify_tracks as classify
    from fishray.tuning.api import tune_tracker as tune

_EXPORTS = {
    "LabelledSequence": "fishray.evaluation.ground_truth:LabelledSequence",
    "Results": "fishray.results.store:Results",
    "audit": "fishray.auditing.api:audit_counts",
    "by_sequence": "fishray.results.videos:by_sequence",
    "classify": "fishray.training.species:classify_tracks",
    "compare": "fishray.analysis.compare:compare_results",
    "config": "fishray.pipeline.configure:configure_results",
    "dataset": "fishray.datasets.api:build_dataset",
    "demo": "fishray.synthetic.api:run_demo",
    "diagnose": "fishray.diagnostics.diagnose:diagnose_model",
    "dry_run": "fishray.pipeline.dry_run:estimate_run",
    "evaluate": "fishray.evaluation.api:evaluate_tracks",
    "explain": "fishray.diagnostics.explain:explain_detection",
    "export_coco": "fishray.exchange.label_export:export_coco",
    "export_csv": "fishray.exchange.tabular:export_csv",
    "export_cvat": "fishray.exchange.label_export:export_cvat",
    "export_darwin_core": "fishray.exchange.biodiversity:export_darwin_core",
    "export_globalarchive": "fishray.exchange.biodiversity:export_globalarchive",
    "export_mot": "fishray.exchange.mot_export:export_mot",
    "export_viame": "fishray.exchange.label_export:export_viame",
    "import_csv": "fishray.exchange.tabular:import_csv",
    "import_cvat": "fishray.exchange.label_import:import_cvat",
    "import_eventmeasure": "fishray.exchange.eventmeasure:import_eventmeasure",
    "import_mot": "fishray.exchange.mot:import_mot",
    "import_viame": "fishray.exchange.label_import:import_viame",
    "model": "fishray.diagnostics.model_info:describe_model",
    "open": "fishray.analysis.query:open_database",
    "quantise": "fishray.training.quantization:quantise_model",
    "query": "fishray.analysis.query:run_query",
    "read_videos": "fishray.results.videos:read_videos",
    "reid_crops": "fishray.training.reid_crops:extract_reid_crops",
    "reid_train": "fishray.training.reid_train:train_reid_model",
    "remove": "fishray.pipeline.api:remove_videos",
    "render": "fishray.analysis.render:render_video",
    "report": "fishray.analysis.report:write_report",
    "review": "fishray.reviewing.server:serve_review",
    "run": "fishray.pipeline.api:run_pipeline",
    "status": "fishray.pipeline.status:get_status",
    "track": "fishray.pipeline.api:track_results",
    "train": "fishray.training.detector:train_detector",
    "tune": "fishray.tuning.api:tune_tracker",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    """Import each name on first use, so that a command loads only the libraries that it needs."""
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fishray' has no attribute '{name}'")
    return pkgutil.resolve_name(_EXPORTS[name])
