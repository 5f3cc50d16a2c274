"""What this process may use of its machine."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil
from threadpoolctl import ThreadpoolController

RARE_COLLECTIONS = (200_000, 50, 50)
"""A fleet is millions of objects that make no cycles, which Python would search again and again."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The machine's, or fewer where the process is pinned or its container has a CPU quota."""
    import joblib  # Slow to import, and an actor has no use for it.

    return int(joblib.cpu_count())


def free_memory() -> float:
    """The machine's, or less where a container or `ulimit -v` sets a limit."""
    free: float = psutil.virtual_memory().available
    process = psutil.Process()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # With no limit, the file may say "max".
            free = min(free, int((_CGROUP / name).read_text()) - process.memory_info().rss)
    if sys.platform == "linux" and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free = min(free, limit - process.memory_info().vms)
    return free


def blas_threads(most: int) -> AbstractContextManager[object]:
    """BLAS counts the machine's cores, and knows nothing of a container's quota."""
    pools = ThreadpoolController().select(user_api="blas")
    limit: AbstractContextManager[object]
    limit = pools.limit(limits=min([most, *(pool["num_threads"] for pool in pools.info())]))
    return limit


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
    """glibc maps each large block afresh, and the page faults double a training step's time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:  # To where glibc itself moves them in a program that frees large blocks.
        libc.mallopt(_M_MMAP_MAX, 65_536)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def can_keep_ray_private() -> bool:
    """That takes a HOME of its own and a symbolic link, and Windows has neither to give."""
    return sys.platform in ("linux", "darwin")
