import pytest

import fishray
from tests.reid.settings import CROP_OVERRIDES, TRAINING_OVERRIDES
from tests.support.archives import SIZE, use_serial_executor
from tests.support.reid_videos import render_labelled_videos, run_and_import_labels


@pytest.fixture(scope="session")
def labelled_videos(tmp_path_factory):
    return render_labelled_videos(
        tmp_path_factory.mktemp("videos"), range(3), fish_count=4, duration_s=4, fps=5, size=SIZE
    )


@pytest.fixture(scope="session")
def labelled(labelled_videos):
    """A read-only results directory without embeddings."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        return run_and_import_labels(labelled_videos, labelled_videos / "results", image_size=288, fps=1)


@pytest.fixture(scope="session")
def crops(labelled, tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    fishray.reid_crops(labelled, directory, overrides=CROP_OVERRIDES)
    return directory


@pytest.fixture(scope="session")
def trained(crops, tmp_path_factory):
    return fishray.reid_train(crops, tmp_path_factory.mktemp("model"), overrides=TRAINING_OVERRIDES)
