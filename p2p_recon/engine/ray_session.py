"""Joining a Ray cluster, or starting a private one that is gone afterwards."""

import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.utils import read_ray_address

from p2p_recon.errors import InputError

_CONNECT_TIMEOUT_S = 3
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR}


@contextmanager
def ray_session() -> Iterator[str]:
    """Be connected to Ray, and say to which. A session that was already open stays open."""
    if ray.is_initialized():
        yield "the open Ray session"
    elif address := _cluster_address():
        try:
            ray.init(address=address, **_QUIET)
            yield f"the Ray cluster at {address}"
        finally:
            ray.shutdown()
    else:
        with private_ray():
            yield "a private Ray"


@contextmanager
def private_ray(**resources: Any) -> Iterator[None]:
    # Not $TMPDIR: Ray's socket paths must stay under 108 bytes, and macOS sets a long one.
    parent = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)
    if parent:
        Path(parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix="p2p", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        try:
            with private_settings(Path(folder)) as options:
                ray.init(**options, **resources)
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


@contextmanager
def private_settings(folder: Path) -> Iterator[dict[str, Any]]:
    """While this is open, a Ray that starts with the yielded options stays on this machine."""
    environment = private_environment(folder)
    before = {name: os.environ.get(name) for name in environment}
    was_open_to_clusters = ray_constants.ENABLE_RAY_CLUSTER
    os.environ.update(environment)
    ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the variable when it imported Ray.
    try:
        yield {"address": "local", "include_dashboard": False, "_temp_dir": str(folder), **_QUIET}
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_open_to_clusters
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def private_environment(folder: Path) -> dict[str, str]:
    """Variables that keep Ray's processes on loopback and stop their outside calls.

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


def _cluster_address() -> str | None:
    """$RAY_ADDRESS, which `ray job submit` sets, or else the cluster of the last `ray start`."""
    given = os.environ.get("RAY_ADDRESS", "")
    if given == "local":
        return None
    if given in ("", "auto") or given.startswith("http"):  # A URL is for the job client.
        started: str | None = read_ray_address()
        if started and _answers(started):
            return started
        if given != "auto":
            return None
    elif _answers(given):
        return given
    # Ray itself would go on trying for minutes.
    raise InputError(
        f"RAY_ADDRESS is {given}, but no Ray cluster answers there; start one or unset it"
    )


def _answers(address: str) -> bool:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, ValueError):
        return False
    return True
