"""Independent calls as Ray tasks of one CPU each, in a Ray session that is open."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from pickle import PicklingError
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from p2p_recon.basics.errors import InputError

T = TypeVar("T")

_QUEUED_A_CPU = 2
"""Enough that no CPU waits for the driver, and that a cluster sees a reason to grow."""
_POLL_S = 1.0


def _call(function: Callable[[Any, Any], T], shared: object, own: object) -> T:
    return function(shared, own)


# A call that killed its worker would kill the next one too, so it isn't retried.
_TASK: Any = ray.remote(num_cpus=1, max_retries=0)(_call)


def cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def run_tasks(
    function: Callable[[Any, Any], T], calls: Sequence[tuple[Any, Any]]
) -> Generator[dict[int, T | Exception], None, None]:
    """Yield the results that have come, by their places in `calls`, at least once a second.

    A call that can't be sent, or whose worker dies, gives an exception as its result. A call's
    first argument is large, and is stored once for all the calls that have it. Closing the
    generator ends the tasks that are left.
    """
    if not cluster_cpus():
        cause = "the Ray cluster has no CPU to run on; add a node, or use local"
        raise InputError(cause, key="runtime.engine")
    stored = {key: ray.put(each) for key, each in {id(at[0]): at[0] for at in calls}.items()}
    waiting = deque(enumerate(calls))
    running: dict[Any, int] = {}
    try:
        while waiting or running:
            room = _QUEUED_A_CPU * max(1, cluster_cpus())
            while waiting and len(running) < room:
                index, (shared, own) = waiting.popleft()
                try:
                    running[_TASK.remote(function, stored[id(shared)], own)] = index
                except (TypeError, PicklingError) as error:
                    yield {index: error}
            ready, _ = ray.wait(list(running), timeout=_POLL_S)
            yield {running.pop(reference): _result(reference) for reference in ready}
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return error
