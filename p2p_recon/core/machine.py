"""What this process may use of its machine."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import cast

import psutil
from threadpoolctl import ThreadpoolController

RARE_COLLECTIONS = (200_000, 50, 50)
"""These thresholds make garbage collection rare, since a fleet is millions of acyclic objects."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the machine's cores, or fewer if the process is pinned or has a CPU quota."""
    import joblib  # It is slow to import, and an actor has no use for it.

    return int(joblib.cpu_count())


def free_memory() -> float:
    """Return the machine's free bytes, or fewer if a container or `ulimit -v` sets a limit."""
    free: float = psutil.virtual_memory().available
    process = psutil.Process()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # With no limit, the file may say "max".
            free = min(free, int((_CGROUP / name).read_text()) - process.memory_info().rss)
    if sys.platform == "linux" and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free = min(free, limit - process.memory_info().vms)
    return free


def blas_threads(most: int) -> AbstractContextManager[object]:
    """Limit BLAS's threads, since it counts the machine's cores and ignores a container's quota."""
    pools = _blas_pools(len(sys.modules))
    threads = min([most, *(pool["num_threads"] for pool in pools.info())])
    return cast(AbstractContextManager[object], pools.limit(limits=threads))


@lru_cache(maxsize=1)
def _blas_pools(module_count: int) -> ThreadpoolController:
    """Search the loaded libraries, which is slow, only when an import may have added one."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def rare_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*RARE_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def reused_memory() -> Iterator[None]:
    """Make glibc reuse large blocks, since mapping each afresh doubles a training step's time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # glibc itself reaches these values in a program that frees large blocks.
        libc.mallopt(_M_MMAP_MAX, 65_536)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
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
