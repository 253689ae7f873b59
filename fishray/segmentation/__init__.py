"""Labelling without a detector: SAM 2.1 turns a click into a box, and follows a box through later frames."""

from fishray.environment import disable_telemetry

disable_telemetry()
