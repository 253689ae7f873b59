"""The recipe of the starter models, and a benchmark that scores a detector on unseen cameras."""

from fishray.environment import disable_telemetry

disable_telemetry()  # before these modules import ultralytics and OpenVINO
