import pytest
import torch

from fishray.detector.architectures.builder import build_architecture_config, build_network
from fishray.detector.architectures.layers import CspOkmXr, OmniKernel, SimAM, StripPair


@pytest.mark.parametrize(("name", "millions"), [("yolo11s", 9.43), ("fishdet-xr-s-25", 10.07), ("yolo11s-p2", 9.57)])
def test_parameter_counts_match_the_papers_ablation(name, millions):
    network = build_network(build_architecture_config(name), ["fish"])

    assert sum(map(torch.numel, network.parameters())) / 1e6 == pytest.approx(millions, abs=0.006)


@pytest.mark.parametrize("name", ["fishdet-xr-n", "fishdet-xr-m", "fishdet-xr-l", "fishdet-xr-mobile"])
def test_every_scale_trains_its_new_layers(name):
    network = build_network(build_architecture_config(name), ["fish", "ray"])

    outputs = network(torch.rand(2, 3, 64, 96))
    outputs["scores"].square().sum().backward()

    assert outputs["scores"].shape == (2, 2, 8 * 12 + 4 * 6 + 2 * 3)
    assert isinstance(network.model[19], CspOkmXr)
    assert all(parameter.grad.any() for parameter in network.model[17:20].parameters())


def test_the_omni_kernel_block_has_a_global_receptive_field_with_nonzero_gain():
    torch.manual_seed(0)
    block = build_network(build_architecture_config("sfp-afpn-init-n"), ["fish"]).model[19].enhance
    features = torch.rand(1, 32, 40, 40, requires_grad=True)
    block.attention[1].gain.data += 1

    block(features)[..., 0, 0].sum().backward()

    assert isinstance(block, OmniKernel)
    assert features.grad[..., -1, -1].any()
    assert all(parameter.grad.any() for parameter in block.parameters())


def test_simam_follows_equations_6_to_8():
    features = torch.tensor([1.0, 1, 1, 5]).view(1, 1, 2, 2)  # mean 2, variance 3

    expected = features * torch.sigmoid(torch.tensor([1.0, 1, 1, 9]).view(1, 1, 2, 2) / 12.0004 + 0.5)

    torch.testing.assert_close(SimAM()(features), expected)


def test_a_strip_pair_has_a_centred_cross_as_receptive_field():
    point = torch.zeros(1, 1, 15, 15)
    point[0, 0, 7, 7] = 1
    cross = torch.zeros(15, 15, dtype=torch.bool)
    cross[7, 2:13] = cross[2:13, 7] = True

    assert torch.equal(StripPair(1, 11)(point)[0, 0] != 0, cross)
