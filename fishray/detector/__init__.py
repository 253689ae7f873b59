"""Detection networks: architectures, model files, inference and training."""

from fishray.environment import disable_telemetry

disable_telemetry()
