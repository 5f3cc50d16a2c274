"""Joining a Ray cluster, or starting a private Ray that keeps to loopback, and cleaning up."""

import logging
import math
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants, utils
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.utils import read_ray_address

from p2p_recon.core.errors import InputError
from p2p_recon.core.machine import can_keep_ray_private, environment


@contextmanager
def private_settings(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield options with which a Ray that starts within this context stays on this machine."""
    with environment(private_environment(folder)), without_metrics():
        was_open_to_clusters = ray_constants.ENABLE_RAY_CLUSTER
        ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the variable on importing Ray.
        try:
            yield {"address": "local", "include_dashboard": False, "_temp_dir": str(folder)}
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_open_to_clusters


def without_metrics() -> AbstractContextManager[None]:
    """Turn Ray's metrics off, or each `ray.init` leaks a thread that can crash on exit."""
    return environment({"RAY_enable_metrics_collection": "0", "RAY_enable_open_telemetry": "0"})


def private_environment(folder: Path) -> dict[str, str]:
    """Return the environment variables for a private Ray's processes.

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
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray can report that reports are off.
    }


_CONNECT_TIMEOUT_S = 3
_RAY_FOLDER = str(Path(ray.__file__).parent)


@contextmanager
def ray_session() -> Iterator[str]:
    """Be connected to Ray, and say to which. A session that was already open stays open."""
    if ray.is_initialized():
        yield "the open Ray session"
    elif address := _cluster_address():
        try:
            with without_metrics():
                _connect(address=address)
            yield f"the Ray cluster at {address}"
        finally:
            ray.shutdown()
    else:
        with private_ray():
            yield "a private Ray"


def cluster_memory() -> float | None:
    """Return the bytes of memory of the Ray that a run would join, or None for a private one."""
    if not (ray.is_initialized() or _cluster_address()):
        return None
    with ray_session():
        totals = ray.cluster_resources()
    if not totals.get("CPU"):
        return math.inf  # It has yet to scale up, so its size isn't known.
    return float(totals.get("memory", 0) + totals.get("object_store_memory", 0))


@contextmanager
def private_ray(**resources: Any) -> Iterator[None]:
    if not can_keep_ray_private():
        cause = "a private Ray is kept from the network only on Linux and macOS; use local"
        raise InputError(cause, key="runtime.engine")
    # Not $TMPDIR: Ray's socket paths must stay under 108 bytes, and macOS sets a long one.
    parent = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)
    if parent:
        Path(parent).mkdir(parents=True, exist_ok=True)
    with (
        _sigterm_after_cleaning_up(),
        tempfile.TemporaryDirectory(prefix="p2p", dir=parent, ignore_cleanup_errors=True) as folder,
    ):
        try:
            with private_settings(Path(folder)) as options, _without_extras():
                _connect(**options, **resources)
            yield
        finally:
            _shut_down(folder)


@contextmanager
def _without_extras() -> Iterator[None]:
    """Leave out what a private Ray has no use for, and `ray.init` has no option against.

    That is the autoscaler, the API server, and the agent's modules for metrics and jobs. Together
    they take seconds to start. A Ray that has renamed these methods only starts more slowly.
    """
    with (
        patch.multiple(Node, create=True, start_monitor=_skip, start_api_server=_skip),
        patch.object(utils, "get_dashboard_dependency_error", ImportError, create=True),
    ):
        yield


def _skip(*arguments: object, **options: object) -> None:
    """Stand in for a step of Ray's that isn't wanted."""


@contextmanager
def _sigterm_after_cleaning_up() -> Iterator[None]:
    """Put SIGTERM off until after cleanup, or it would leave Ray's agents running."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def _kill_at_once(node: Node, kill: Any = Node.kill_all_processes, **options: Any) -> None:
    """Give Ray's processes no time to put in order what is about to be deleted."""
    kill(node, **options | {"allow_graceful": False})


def _shut_down(folder: str) -> None:
    """Shut Ray down, and end what an interrupted `ray.init` started, which Ray misses."""
    started = _processes_using(folder)
    try:
        with patch.object(Node, "kill_all_processes", _kill_at_once):
            ray.shutdown(wait_for_processes=True)
    finally:
        left = started | _processes_using(folder)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)


def _processes_using(folder: str) -> set[psutil.Process]:
    """Find Ray's processes that were given this folder or log to it, and their children.

    An agent outlives a raylet that a signal has ended, and is then no child of ours. It also
    overwrites its command line, so only its logs tell whose it is.
    """
    found, ours = set(), psutil.Process().children()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            is_rays = process in ours or command.startswith("ray::") or _RAY_FOLDER in command
            paths = (file.path for file in process.open_files()) if is_rays else ()
            if is_rays and (folder in command or any(folder in path for path in paths)):
                found |= {process, *process.children(recursive=True)}
    return found - {psutil.Process()}


def _connect(**options: Any) -> None:
    """Call `ray.init`, holding back a first Ctrl-C, since a half-connected driver crashes."""
    options["logging_level"] = logging.ERROR
    if threading.current_thread() is not threading.main_thread():
        ray.init(**options)
        return
    # Ray replaces the program's SIGTERM handler, so that is put back too.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        signal.signal(number, handlers[signal.SIGINT])

    signal.signal(signal.SIGINT, hold)
    try:
        ray.init(**options)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def _cluster_address() -> str | None:
    """Return $RAY_ADDRESS, which `ray job submit` sets, or the last `ray start`'s cluster."""
    given = os.environ.get("RAY_ADDRESS", "")
    if given == "local":
        return None
    started: str | None = read_ray_address()
    if given.startswith(("http://", "https://")):
        # A dashboard on this machine stands for the cluster that was started here.
        own_hosts = "localhost", "127.0.0.1", "::1", urlsplit(f"//{started}").hostname
        if started and urlsplit(given).hostname in own_hosts and _answers(started):
            return started
        raise InputError(
            f"RAY_ADDRESS is {given}, a dashboard, which takes only jobs. Use `ray job submit`; "
            "or set it to the cluster's own HOST:6379, or to local for a private Ray"
        )
    if given in ("", "auto"):
        if started and _answers(started):
            return started
        if not given:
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
