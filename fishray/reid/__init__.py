"""Appearance: ReID networks, their crop data sets and training, and pretrained backbones for species."""

from fishray.environment import disable_telemetry

disable_telemetry()
