"""A sweep's cells as Ray tasks."""

import math
import pickle
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import ray
import ray.cloudpickle
from ray.exceptions import RayError

from p2p_recon.core.errors import InputError
from p2p_recon.core.progress import Progress
from p2p_recon.core.user_code import SentModules
from p2p_recon.engine.ray.resources import cluster_cpus, free_gpus, free_share, only_reserved_gpus
from p2p_recon.engine.shipping import sending_code, unsendable

T = TypeVar("T")
sending_to_tasks = partial(sending_code, ray.cloudpickle)
"""Ray has a cloudpickle of its own, which must be the one that is told what to send."""

_QUEUED_A_CPU = 2
"""This many tasks per CPU keep every CPU busy, and give a cluster a reason to grow."""
_MOST_TASKS_A_GPU = 4
"""Each task has a whole fleet's models, and a CUDA context of its own."""
_TASK_POLL_S = 1.0


class Call(NamedTuple):
    shared: object
    """This is large, and is stored once for all the calls that have it."""
    own: object
    gpu: float


def _call(function: Callable[[Any, Any], T], modules: SentModules, shared: Any, own: bytes) -> T:
    """Unpickle the arguments only here, where the user's modules can be imported."""
    with only_reserved_gpus(), modules.importable():
        return function(ray.get(shared[0]), pickle.loads(own))


# A call that killed its worker would kill the next one too, so it isn't retried.
_TASK: Any = ray.remote(num_cpus=1, max_retries=0)(_call)
# A process keeps the first GPU that it used, and its memory there, so it serves only one call.
_GPU_TASK: Any = ray.remote(num_cpus=1, max_retries=0, max_calls=1)(_call)


def task_gpu_share(tasks: int, progress: Progress) -> float:
    """Divide the free GPUs among as many of these tasks as can run at once."""
    free = free_gpus()
    at_once = min(tasks, cluster_cpus(), math.floor(_MOST_TASKS_A_GPU * free))
    return free_share(max(1, at_once), free, progress)


def run_tasks(
    function: Callable[[Any, Any], T], calls: Sequence[Call], modules: SentModules
) -> Generator[dict[int, T | Exception], None, None]:
    """Yield the results that have come, by their places in `calls`, at least once per second.

    A call that can't be sent, or whose worker dies, gives an exception as its result. Closing the
    generator ends the tasks that are left.
    """
    if not cluster_cpus():
        cause = "the Ray cluster has no CPU to run on; add a node, or use local"
        raise InputError(cause, key="runtime.engine")
    distinct = {id(call.shared): call.shared for call in calls}
    try:
        # Ray leaves a reference within a list as it is.
        stored = {key: [ray.put(each)] for key, each in distinct.items()}
    except (TypeError, pickle.PicklingError) as error:
        raise unsendable(error) from None
    waiting = deque(enumerate(calls))
    running: dict[Any, int] = {}
    try:
        while waiting or running:
            room = _QUEUED_A_CPU * max(1, cluster_cpus())
            while waiting and len(running) < room:
                index, (shared, own, gpu) = waiting.popleft()
                task = _GPU_TASK.options(num_gpus=gpu) if gpu else _TASK
                try:
                    pickled = ray.cloudpickle.dumps(own)  # type: ignore[no-untyped-call]
                    running[task.remote(function, modules, stored[id(shared)], pickled)] = index
                except (TypeError, pickle.PicklingError) as error:
                    yield {index: error}
            ready, _ = ray.wait(list(running), timeout=_TASK_POLL_S)
            yield {running.pop(reference): _result(reference) for reference in ready}
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return error
