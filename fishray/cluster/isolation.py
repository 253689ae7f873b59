"""Keeps a private Ray cluster off the network. This relies on undocumented Ray behaviour, which the tests trace."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from ray._private import ray_constants

from fishray.cluster import REAL_HOME_VARIABLE

# One token per process, because Ray caches the first token that it reads.
AUTH_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` in `os.environ`, and restore the whole environment on exit, because `ray.init` adds to it."""
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


@contextlib.contextmanager
def override_attribute(module: ModuleType, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of a Ray module that has no public setting. Raise if a new Ray no longer has it."""
    previous = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, previous)


@contextlib.contextmanager
def isolate_network(temporary_home: Path) -> Iterator[None]:
    """Make Ray processes that start in this context bind to loopback and skip the cloud metadata probes.

    Ray's dashboard process sends those probes even with usage statistics and the dashboard disabled, unless
    `~/ray_bootstrap_config.yaml` exists. `temporary_home` receives that file and must outlive the cluster.
    """
    (temporary_home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        "HOME": str(temporary_home),
        REAL_HOME_VARIABLE: str(Path.home()),
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    # The variable affects only child processes: this process read it when it imported Ray.
    with override_environment(variables), override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield
