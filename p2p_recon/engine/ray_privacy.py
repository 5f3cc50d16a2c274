"""The settings that keep a Ray on loopback and stop its outside calls."""

import os
import site
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled


@contextmanager
def private_settings(folder: Path) -> Iterator[dict[str, Any]]:
    """While this is open, a Ray that starts with the yielded options stays on this machine."""
    with _environment(private_environment(folder)), without_metrics():
        was_open_to_clusters = ray_constants.ENABLE_RAY_CLUSTER
        ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the variable on importing Ray.
        try:
            yield {"address": "local", "include_dashboard": False, "_temp_dir": str(folder)}
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_open_to_clusters


def without_metrics() -> AbstractContextManager[None]:
    """With metrics on, each `ray.init` in a process leaks a thread that can crash it on exit."""
    return _environment({"RAY_enable_metrics_collection": "0", "RAY_enable_open_telemetry": "0"})


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def private_environment(folder: Path) -> dict[str, str]:
    """The variables for Ray's processes.

    Even with usage statistics off, Ray asks the cloud metadata addresses who its provider is,
    unless HOME holds a `ray_bootstrap_config.yaml`. So `folder` is made into such a HOME.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray caches its token in this process, so it has to stay in the real HOME.
    ensure_token_if_auth_enabled()
    (folder / ".ray").symlink_to(Path.home() / ".ray")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray can report that reports are off.
    }
