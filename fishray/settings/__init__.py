"""The typed model of all settings. Precedence, lowest first: these defaults, a job file, `--set` overrides."""

from fishray.counting.settings import CountSettings
from fishray.settings.models import (
    ArchiveSettings,
    ClassifySettings,
    ClusterSettings,
    DetectSettings,
    ReidSettings,
    Section,
    TrainSettings,
)
from fishray.settings.tune import TuneSettings
from fishray.tracking.settings import TrackerSettings


class Settings(Section):
    archive: ArchiveSettings = ArchiveSettings()
    detect: DetectSettings = DetectSettings()
    tracker: TrackerSettings = TrackerSettings()
    classify: ClassifySettings = ClassifySettings()
    count: CountSettings = CountSettings()
    cluster: ClusterSettings = ClusterSettings()
    tune: TuneSettings = TuneSettings()
    train: TrainSettings = TrainSettings()
    reid: ReidSettings = ReidSettings()
