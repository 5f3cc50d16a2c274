"""Joining a Ray cluster, or starting a private Ray that keeps to loopback, and cleaning up."""

import logging
import math
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from p2p_recon.core.machine import environment
from p2p_recon.engine.ray.cluster import cluster_address
from p2p_recon.engine.ray.internals import private_settings

_RAY_FOLDER = str(Path(ray.__file__).parent)
_WITHOUT_METRICS = {"RAY_enable_metrics_collection": "0", "RAY_enable_open_telemetry": "0"}
"""With Ray's metrics on, each `ray.init` leaks a thread that can crash on exit."""


@contextmanager
def ray_session() -> Iterator[str]:
    """Be connected to Ray, and say to which. A session that was already open stays open."""
    if ray.is_initialized():
        yield "the open Ray session"
    elif address := cluster_address():
        try:
            _connect(address=address)
            yield f"the Ray cluster at {address}"
        finally:
            ray.shutdown()
    else:
        with private_ray():
            yield "a private Ray"


def cluster_memory() -> float:
    """Return the bytes of memory of the Ray that a run would join."""
    with ray_session():
        totals = ray.cluster_resources()
    if not totals.get("CPU"):
        return math.inf  # It has yet to scale up, so its size isn't known.
    return float(totals.get("memory", 0) + totals.get("object_store_memory", 0))


@contextmanager
def private_ray(**resources: Any) -> Iterator[None]:
    # Not $TMPDIR: Ray's socket paths must stay under 108 bytes, and macOS sets a long one.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    Path(parent).mkdir(parents=True, exist_ok=True)
    with (
        _sigterm_after_cleaning_up(),
        tempfile.TemporaryDirectory(prefix="p2p", dir=parent, ignore_cleanup_errors=True) as folder,
    ):
        try:
            with private_settings(Path(folder)) as options:
                _connect(**options, **resources)
            yield
        finally:
            _shut_down(folder)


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


def _shut_down(folder: str) -> None:
    """Shut Ray down, and end what an interrupted `ray.init` started, which Ray misses."""
    started = _processes_using(folder)
    try:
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
    with _holding_back_ctrl_c(), environment(_WITHOUT_METRICS):
        ray.init(**options, logging_level=logging.ERROR)


@contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """Put off a first Ctrl-C, since a half-connected driver crashes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Ray replaces the program's SIGTERM handler, so that is put back too.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        signal.signal(number, handlers[signal.SIGINT])

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(signal.SIGINT)
