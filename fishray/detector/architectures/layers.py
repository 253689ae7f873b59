"""FishDet-XR's layers, and the Omni-Kernel module (Cui, Ren and Knoll 2024) that they replace, for the ablation.

Equation numbers refer to the FishDet-XR paper. Checkpoints store class and attribute names: do not rename them.
"""

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv, DWConv

_LARGE_KERNEL_SIZE = 31


class SimAM(nn.Module):
    """Parameter-free attention: equations 6 to 8."""

    stabiliser = 1e-4

    def forward(self, features: Tensor) -> Tensor:
        deviation = (features - features.mean((2, 3), keepdim=True)).square()
        variance = deviation.mean((2, 3), keepdim=True)
        return features * torch.sigmoid(deviation / (4 * (variance + self.stabiliser)) + 0.5)


class StripPair(nn.Module):
    """The sum of a horizontal and a vertical depthwise strip convolution."""

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        radius = length // 2
        self.across = nn.Conv2d(channels, channels, (1, length), padding=(0, radius), groups=channels, bias=False)
        self.down = nn.Conv2d(channels, channels, (length, 1), padding=(radius, 0), groups=channels, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.across(features) + self.down(features)


class OkmXr(nn.Module):
    """Equation 5. The long strips have length `2 * strip_length + 1`, because an even kernel has no centre."""

    def __init__(self, channels: int, strip_length: int) -> None:
        super().__init__()
        strips = [StripPair(channels, length) for length in (strip_length, 2 * strip_length + 1)]
        self.branches = nn.ModuleList([DWConv(channels, channels, 3), *strips, SimAM()])
        self.merge = Conv(len(self.branches) * channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.merge(torch.cat([branch(features) for branch in self.branches], 1))


class CspOkmXr(nn.Module):
    """Equations 2 to 4: `enhance` processes the first `enhanced_count` channels, and the others bypass it."""

    def __init__(self, channels_in: int, channels_out: int, enhanced_count: int, enhance: nn.Module) -> None:
        super().__init__()
        self.split = (enhanced_count, channels_in - enhanced_count)
        self.enhance = enhance
        self.merge = Conv(channels_in, channels_out)

    def forward(self, features: Tensor) -> Tensor:
        enhanced, shortcut = features.split(self.split, 1)
        return self.merge(torch.cat([self.enhance(enhanced), shortcut], 1))


class OmniKernel(nn.Module):
    """A local, a large and a global branch, added to their input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        shapes = [(1, 1), (1, _LARGE_KERNEL_SIZE), (_LARGE_KERNEL_SIZE, 1), (_LARGE_KERNEL_SIZE, _LARGE_KERNEL_SIZE)]
        self.enter, self.leave = _make_pointwise_convolution(channels), _make_pointwise_convolution(channels)
        self.kernels = nn.ModuleList(
            nn.Conv2d(channels, channels, (h, w), padding=(h // 2, w // 2), groups=channels) for h, w in shapes
        )
        self.attention = nn.Sequential(DualDomainChannelAttention(channels), FrequencySpatialAttention(channels))

    def forward(self, features: Tensor) -> Tensor:
        projected = nn.functional.gelu(self.enter(features))
        return self.leave(torch.relu(features + sum(branch(projected) for branch in (*self.kernels, self.attention))))


class DualDomainChannelAttention(nn.Module):
    """DCAM. Scaling a channel's spectrum equals scaling the channel, so the FFT is omitted."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.in_frequency, self.in_space = _make_pointwise_convolution(channels), _make_pointwise_convolution(channels)

    def forward(self, features: Tensor) -> Tensor:
        features = (features * self.in_frequency(features.mean((2, 3), keepdim=True))).abs()
        return features * self.in_space(features.mean((2, 3), keepdim=True))


class FrequencySpatialAttention(nn.Module):
    """FSAM: one projection of the features filters the spectrum of another."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filter, self.signal = _make_pointwise_convolution(channels), _make_pointwise_convolution(channels)
        self.gain = nn.Parameter(torch.zeros(channels, 1, 1))
        self.bypass = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        # Cast to float32: cuFFT supports half precision only for sizes that are powers of two.
        spectrum = torch.fft.fft2(self.signal(features).float()) * self.filter(features).float()
        return torch.fft.ifft2(spectrum).abs().to(features.dtype) * self.gain + features * self.bypass


def _make_pointwise_convolution(channels: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 1)
