"""The whole chain from image files to names, with the default backbone on real crops."""

import shutil

import numpy as np

import fishray

SPECIES = ("Abudefduf vaigiensis", "Amphiprion clarkii", "Chaetodon lunulatus", "Myripristis kuntee")


def test_default_backbone_tells_real_species_apart_from_eight_crops_each(
    test_data, dinov2_path, species_campaign, tmp_path
):
    for name in SPECIES:
        (tmp_path / "examples" / name).mkdir(parents=True)
        for file in sorted((test_data / "species" / name).glob("*_0.jpg"))[::4][:8]:
            shutil.copy(file, tmp_path / "examples" / name)
    results = shutil.copytree(species_campaign.directory / "results", tmp_path / "results")
    overrides = {"classify.crops_per_track": 1, "cluster.threads": 1}
    summary = fishray.classify(results, examples=tmp_path / "examples", overrides=overrides)
    assert summary.embedded_crop_count == 17
    assert np.mean([score.precision for score in summary.scores]) > 0.9
    assert np.mean([score.recall for score in summary.scores]) > 0.7
