"""Write the fixture of a release. Run it with that release installed: python write_fixture.py OUTPUT.tar.xz

The videos are synthetic. The models are tiny and untrained: they test the file formats, not accuracy.
It imports the modules of 0.1.0 and 0.2.0, which made the fixtures beside it.
"""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import fishray

CHAPTERS = ["videos/reef/GX010001.MP4", "videos/reef/GX020001.MP4"]
SEQUENCE = "reef/GX0001"
OVERRIDES = {"detect.image_size": 288, "detect.fps": 5, "tracker.lost_lifetime_s": 2, "count.line": "vertical"}
EDITS = [
    {"action": "set_class", "tracks": [1], "class_name": "Bream"},
    {"action": "delete_tracks", "tracks": [2]},
    {"action": "set_box", "step": 3, "box": [10, 10, 50, 30], "class_name": "fish"},
    {"action": "review", "start": 0, "stop": 6},
]


def write_results():
    from fishray.synthetic.archive import film

    from fishray.synthetic.scene import Scene

    film(Scene(4, 4, 4, (384, 216)), list(map(Path, CHAPTERS)), 20, 10)
    film(Scene(5, 0, 1, (384, 216)), [Path("videos/sand.mp4")], 12, 10)
    Path("sheet.csv").write_text("deployment,path,site\nReef 1,reef,North\nSand 1,sand.mp4,South\n")
    overrides = OVERRIDES | {"count.deployments": "sheet.csv"}
    fishray.run("videos", "results", "starter", tracker="botsort", overrides=overrides)
    Path("labels.csv").write_text("# metadata,fps: 10\n1,,2,20,20,60,40,1,-1,fish,1\n")
    fishray.import_viame("labels.csv", "results", video="sand.mp4", frames="0-5")


def write_edits():
    command = [sys.executable, "-m", "fishray", "review", "results", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        api_url = re.search(r"http://\S+", server.stdout.readline())[0] + "api"
        revision = json.load(urllib.request.urlopen(f"{api_url}/revision?sequence={SEQUENCE}"))["revision"]
        for edit in EDITS:
            body = json.dumps({"sequence": SEQUENCE, "revision": revision, "edit": edit}).encode()
            request = urllib.request.Request(f"{api_url}/edits", body, {"Content-Type": "application/json"})
            revision = json.load(urllib.request.urlopen(request))["revision"]
        server.terminate()


def write_detector():
    """Returns the network's class logits for a seeded image."""
    module = importlib.import_module(f"fishray.detector.{'architectures' if hasattr(fishray, 'review') else 'fishdet'}")
    import torch
    from fishray.detector.model_file import Model, load_model, serialise

    torch.manual_seed(0)
    config = module.architecture("fishdet-xr-n") | {"scales": {"n": [0.25, 0.125, 512]}}
    network = module.build_network(config, ["fish"])
    for layer in network.modules():  # calibrated, so that the outputs depend on every layer
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    network(torch.rand(4, 3, 64, 64))
    for branch in network.model[-1].cv3:
        branch[-1].bias.data[:] = -2
    Path("model.safetensors").write_bytes(serialise(Model(network, 64)))
    network = load_model(Path("model.safetensors"), "model").network
    logits = network(torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64))[1]["scores"].flatten().tolist()
    torch.save({"model": network.half(), "train_args": {"imgsz": 64}}, "model.pt")
    return logits


def write_reid_model():
    """Returns the embedding of a seeded crop."""
    import numpy as np
    from fishray.reid.design import Design
    from fishray.reid.model_file import serialise
    from fishray.reid.network import ReidNetwork

    design = Design(architecture="osnet", osnet_width=0.125, embedding_size=8, input_size=(32, 32), padding=0)
    network = ReidNetwork(design).eval()
    Path("reid.safetensors").write_bytes(serialise(network))
    return network.embed(np.arange(32 * 32 * 3).astype(np.uint8).reshape(1, 32, 32, 3))[0].tolist()


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(output_path):
    directory = Path(tempfile.gettempdir(), "survey")  # the tables store this path
    directory.mkdir()
    os.chdir(directory)
    write_results()
    expected = {"logits": write_detector()}
    if hasattr(fishray, "review"):  # from 0.2.0
        write_edits()
        fishray.quantise("videos", "model.int8", "model.safetensors", frames=4, overrides={"detect.min_score": 0.05})
        expected["embedding"] = write_reid_model()
    for table in ("counts", "labels", "tracks"):
        expected[table] = fishray.query("results", f"FROM {table} ORDER BY ALL").to_pylist()
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(output_path, "w:xz") as archive:
        archive.add(directory, ".", filter=clear_owner)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
