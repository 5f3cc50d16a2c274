"""What this process may use of its machine."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

RARE_COLLECTIONS = (200_000, 50, 50)
"""A fleet is millions of objects that make no cycles, which Python would search again and again."""
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> float:
    """The machine's, or less where a container has a limit."""
    free: float = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # With no limit, the file may say "max".
            limit = int((_CGROUP / name).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return free


@contextmanager
def rare_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*RARE_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
