"""The Ray connection, actor pool sizing and the executor."""

import os

from fishray.environment import disable_telemetry

# A private cluster starts with a temporary HOME. Its workers restore the real one here, for ~/.aws and the cache.
REAL_HOME_VARIABLE = "FISHRAY_REAL_HOME"
if REAL_HOME_VARIABLE in os.environ:
    os.environ["HOME"] = os.environ[REAL_HOME_VARIABLE]
disable_telemetry()

# Ray Data would request further nodes whenever its actors are busy, and hold every existing one. With an unreachable
# threshold it requests none, so the cluster grows only by the actors that fishray plans.
os.environ.setdefault("RAY_DATA_CLUSTER_AUTOSCALER", "V2")
os.environ.setdefault("RAY_DATA_CLUSTER_SCALING_UP_UTIL_THRESHOLD", "inf")
