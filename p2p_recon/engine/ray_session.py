"""Joining a Ray cluster, or starting a private one that is gone afterwards."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.utils import read_ray_address

from p2p_recon.basics.errors import InputError
from p2p_recon.engine.ray_privacy import private_settings, without_metrics

_CONNECT_TIMEOUT_S = 3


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
    """Of the Ray that a run would join, in bytes. None if it would start a private one."""
    if not (ray.is_initialized() or _cluster_address()):
        return None
    with ray_session():
        totals = ray.cluster_resources()
    return float(totals.get("memory", 0) + totals.get("object_store_memory", 0))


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
                _connect(**options, **resources)
            yield
        finally:
            _shut_down(folder)


def _shut_down(folder: str) -> None:
    """`ray.shutdown` alone misses what an interrupted `ray.init` had started."""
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
    """Our children that were given this folder, and theirs."""
    found = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                found |= {child, *child.children(recursive=True)}
    return found


def _connect(**options: Any) -> None:
    """`ray.init`, holding back a first Ctrl-C, since a half-connected driver crashes on exit."""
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
