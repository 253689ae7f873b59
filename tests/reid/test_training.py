import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.reid.crop_dataset import open_crop_set
from fishray.reid.embedder import fetch_reid_model
from fishray.reid.networks import load_reid_network
from fishray.reid.trainer import EpochBatches
from fishray.settings.loading import load_settings
from fishray.settings.models import ReidTrainSettings
from fishray.storage.location import Location
from tests.reid.settings import CROP_OVERRIDES, TRAINING_OVERRIDES, to_cli_arguments

JOBS = Path(__file__).parents[2] / "jobs"
ONE_EPOCH = TRAINING_OVERRIDES | {"reid.train.epochs": 1}


def make_interrupting_progress(epochs):
    def report_progress(activity, unit, done, total):
        if done == epochs:
            raise KeyboardInterrupt

    return report_progress


def test_training_lowers_the_loss_and_scores_other_identities(trained):
    assert trained["losses"][-1] < 0.9 * trained["losses"][0]
    assert (trained["training_identities"], trained["held_out_identities"], trained["model_labelled"]) == (8, 4, False)
    assert trained["mAP"] == trained["mAP_in_sequence"] != trained["before_training"]["mAP"]
    assert json.loads(Path(trained["model"]).with_name("scores.json").read_text())["rank1"] == trained["rank1"]


def test_a_batch_holds_several_crops_of_each_of_several_identities(crops):
    with open_crop_set(Location.from_path(crops)) as crop_set:
        settings = ReidTrainSettings(batch_size=12, crops_per_identity=3, width_px=48, height_px=32)
        (pixels, identities), (others, _) = (EpochBatches(crop_set.training, settings, epoch)[0] for epoch in (0, 1))

    assert pixels.shape == (12, 32, 48, 3)
    assert np.unique(identities, return_counts=True)[1].tolist() == [3] * 4
    assert len(np.unique([*pixels, *others], axis=0)) == 24


def test_a_stopped_training_resumes_to_the_same_model(crops, trained, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fishray.reid_train(crops, tmp_path, overrides=TRAINING_OVERRIDES, progress=make_interrupting_progress(2))
    with pytest.raises(UsageError, match="training with other seed"):
        fishray.reid_train(crops, tmp_path, overrides=TRAINING_OVERRIDES | {"reid.train.seed": 1})

    resumed = fishray.reid_train(crops, tmp_path, overrides=TRAINING_OVERRIDES, progress=make_interrupting_progress(1))

    assert Path(resumed["model"]).read_bytes() == Path(trained["model"]).read_bytes()
    with pytest.raises(UsageError, match="already holds a trained model"):
        fishray.reid_train(crops, tmp_path, overrides=TRAINING_OVERRIDES)


def test_fine_tuning_leaves_frozen_stages_as_they_were(crops, trained, tmp_path):
    settings = to_cli_arguments(ONE_EPOCH | {"reid.train.frozen_stages": 2})
    command = ["reid", "train", str(crops), "--out", str(tmp_path), "--model", trained["model"], *settings]

    result = CliRunner().invoke(app, command)

    assert "4 held-out identities" in result.output
    before, after = load_file(trained["model"]), load_file(tmp_path / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[2] for name in changed if name.startswith("backbone.stages.")} == {"2", "3"}


def test_bad_input_is_named_before_training(crops, tmp_path):
    directory, out = shutil.copytree(crops, tmp_path / "crops"), tmp_path / "model"
    with open_crop_set(Location.from_path(directory)) as crop_set:
        file = crop_set.held_out[0].files[0]
    with pytest.raises(UsageError, match="no architecture is called 'resnet'"):
        fishray.reid_train(directory, out, model="resnet")
    with pytest.raises(UsageError, match="batch_size must be"):
        fishray.reid_train(directory, out, overrides={"reid.train.batch_size": 30})
    file.write_bytes(b"")
    with pytest.raises(FishrayError, match=f"{file.name}: not a readable image"):
        fishray.reid_train(directory, out, overrides=TRAINING_OVERRIDES)
    (out / "_work" / "checkpoint.safetensors").write_text("damaged")
    with pytest.raises(FishrayError, match=r"checkpoint\.safetensors: cannot be resumed"):
        fishray.reid_train(directory, out, overrides=TRAINING_OVERRIDES)
    file.unlink()
    with pytest.raises(FishrayError, match=rf"1 crop\(s\) are missing: .*{file.name}"):
        fishray.reid_train(directory, out, overrides=TRAINING_OVERRIDES)


def test_crops_and_the_model_on_s3(labelled, s3_bucket):
    fishray.reid_crops(labelled, f"{s3_bucket}/crops", overrides=CROP_OVERRIDES | {"reid.crops.most_per_identity": 8})

    result = fishray.reid_train(f"{s3_bucket}/crops", f"{s3_bucket}/model", overrides=ONE_EPOCH)

    assert result["model"] == f"{s3_bucket}/model/model.safetensors"
    assert load_reid_network(fetch_reid_model(result["model"])).dimensions == 16


@pytest.mark.parametrize("model", ["osnet", "resnet50-mid"])
def test_the_job_files_have_the_papers_settings(model):
    job = load_settings(JOBS / f"reid-{model}.yaml").reid
    train = job.train

    assert (job.crops.min_side_px, job.crops.min_images, train.model) == (64, 10, model)
    assert (train.batch_size, train.epochs, train.step_epochs) == (32, 100, 20)
    assert (train.learning_rate, train.weight_decay) == (3e-4, 4e-4)
