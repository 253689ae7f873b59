"""`.pt` checkpoints of earlier releases, which name fishray's layers by other import paths."""

import zipfile

import pytest
import torch

from fishray.detector.architectures.builder import build_architecture_config, build_network
from fishray.detector.serialization import load_model

RELEASED_MODULES = {
    "fishray.detector.fishdet": ["SimAM", "StripPair", "OkmXr", "CspOkmXr"],
    "fishray.detector.omni_kernel": ["OmniKernel", "DualDomainChannelAttention", "FrequencySpatialAttention"],
    "fishray.detector.mobilenet": ["InvertedBottleneck"],
}


def write_released_checkpoint(network, path):
    """Save `network`, then rewrite the pickle's GLOBAL opcodes to the paths in `RELEASED_MODULES`."""
    current_modules = {type(layer).__name__: type(layer).__module__ for layer in network.modules()}
    torch.save({"model": network}, current_path := path.with_stem("current"))
    with zipfile.ZipFile(current_path) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.namelist():
            content = source.read(entry)
            for module, names in RELEASED_MODULES.items() if entry.endswith("data.pkl") else []:
                for name in current_modules.keys() & names:
                    current, released = (f"c{prefix}\n{name}\n".encode() for prefix in (current_modules[name], module))
                    content = content.replace(current, released)
            target.writestr(entry, content)
    return path


@pytest.mark.parametrize("architecture", ["fishdet-xr-mobile", "sfp-afpn-init-n"])
def test_a_checkpoint_with_released_import_paths_loads(tmp_path, architecture):
    network, images = build_network(build_architecture_config(architecture), ["fish"]).eval(), torch.rand(1, 3, 64, 64)
    path = write_released_checkpoint(network, tmp_path / "released.pt")
    stored_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)

    loaded = load_model(path, "released.pt").network

    assert b"cfishray.detector.fishdet\nCspOkmXr\n" in path.read_bytes()
    assert b"cfishray.detector.architectures" not in path.read_bytes()
    assert not [name for name in stored_names if name.startswith("fishray.")]
    torch.testing.assert_close(loaded(images)[0], network(images)[0])
