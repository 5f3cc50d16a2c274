"""How a workload reports to `suite.py`. It needs only the standard library, as gossipy's does."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stopwatch() -> Iterator[dict[str, object]]:
    """Time a block, and print the times and the facts that it gathered as a line of JSON."""
    facts: dict[str, object] = {}
    cpu_s, wall_s = time.process_time(), time.monotonic()
    yield facts
    times = {"cpu_s": time.process_time() - cpu_s, "wall_s": time.monotonic() - wall_s}
    print(json.dumps(times | facts), flush=True)
