"""The driver's side of the engine: it starts the processes, links them, and calls them.

A call goes over a pair of sockets with no name, so nobody else can connect to it or read the key.
"""

import io
import marshal
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from types import CodeType
from typing import Any, TypeVar

import cloudpickle
import networkx as nx
import psutil

from p2p_recon.core.errors import RunError
from p2p_recon.core.user_code import searched_folders
from p2p_recon.engine.host_spec import HostSpec
from p2p_recon.engine.layout import lay_out
from p2p_recon.engine.plan import Plan
from p2p_recon.engine.shipping import sending_code, unsendable
from p2p_recon.engine.sockets.process import SocketWorker, serve
from p2p_recon.engine.worker import Fleet, Shared
from p2p_recon.network.sockets.keys import new_key

T = TypeVar("T")

_LINKING_S, _LINKING_POLL_S, _START_IN_S = 60, 0.02, 0.1
_STOPPED_CHECKS, _CHECK_EVERY_S = 10, 1.0
"""Checks are counted, and not seconds, so that a job that is suspended whole goes on."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        """Keep the file names of a user's code for its tracebacks. cloudpickle drops them."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class SocketFleet(Fleet):
    """The processes start at once, so that they are up when the driver has prepared."""

    has_gpu = False

    def __init__(self, plan: Plan, stack: ExitStack) -> None:
        self._plan, self.layout = plan, lay_out(plan, cpus=1)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._controls: list[Connection] = []
        path = list(sys.path)
        for folder in searched_folders():  # A user's file there must not hide a library.
            path.remove(str(folder))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        for _ in self.layout.hosts:
            ours, theirs = Pipe()
            self._controls.append(stack.enter_context(ours))
            # A new interpreter never runs the user's script again, as multiprocessing's would.
            program = (
                f"from {serve.__module__} import serve; serve({theirs.fileno()}, {os.getpid()})"
            )
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", program],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is the driver's to handle.
                )
            self._processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        self._stopped, is_over = set[int](), threading.Event()
        stack.callback(is_over.set)
        threading.Thread(target=self._kill_stopped, args=(is_over,), daemon=True).start()

    def _kill_stopped(self, is_over: threading.Event) -> None:
        """Kill a process that stays stopped, since a call to it would wait for ever."""
        checks = [0] * len(self._processes)
        while not is_over.wait(_CHECK_EVERY_S):
            for host, process in enumerate(self._processes):
                with suppress(psutil.Error):
                    is_stopped = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
                    checks[host] = checks[host] + 1 if is_stopped else 0
                if checks[host] >= _STOPPED_CHECKS:
                    self._stopped.add(host)
                    process.kill()

    def load(self, specs: list[HostSpec], shared: Shared) -> list[dict[str, Any]]:
        with sending_code(cloudpickle, self._plan.plugins, [shared.prepared]) as modules:
            self.call_all(SocketWorker.take_code, modules)
            places = super().load(specs, shared)
        self._link()
        return places

    def _link(self) -> None:
        """Have each peer dial its neighbours that listen already, and wait for every link."""
        graph = nx.from_dict_of_lists({peer: list(own) for peer, own in self._plan.links.items()})
        key, addresses = new_key(), dict[int, str]()
        for host, (peer,) in enumerate(self.layout.hosts):
            earlier = [addresses[other] for other in graph[peer] if other in addresses]
            addresses[peer] = self.call(SocketWorker.listen, {host: (key, earlier)})[host]
        deadline = time.monotonic() + _LINKING_S
        while sum(self.call_all(SocketWorker.count_links)) < 2 * graph.number_of_edges():
            if time.monotonic() > deadline:
                raise RunError(f"the peers could not all connect on loopback in {_LINKING_S} s")
            time.sleep(_LINKING_POLL_S)

    def start(self) -> None:
        """Give all the same time 0, or a round's message could come before the round."""
        self.call_all(SocketWorker.start_at, time.monotonic() + _START_IN_S)

    def call(self, method: Callable[..., T], calls: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        for host, arguments in calls.items():
            try:
                _Pickler(call := io.BytesIO()).dump((method.__name__, arguments))
            except (TypeError, pickle.PicklingError) as error:
                raise unsendable(error) from None
            with suppress(OSError):  # A death is found when the answer is read.
                self._controls[host].send_bytes(call.getbuffer())
        waiting: dict[Any, int] = {self._controls[host]: host for host in calls}
        answers = {}
        while waiting:
            host = waiting.pop(wait(list(waiting))[0])
            try:
                answers[host] = self._controls[host].recv()
            except (EOFError, OSError):
                raise self._death(host) from None
        for failure in (failure for _, failure in answers.values() if failure):
            # A neighbour may be the first to tell of a death, as a lost connection.
            ended = [host for host, each in enumerate(self._processes) if each.poll() is not None]
            raise self._death(ended[0]) if ended else failure
        return {host: answers[host][0] for host in calls}

    def _death(self, host: int) -> RunError:
        (peer,), process = self.layout.hosts[host], self._processes[host]
        code, name = process.wait(), self._plan.topology.name_of(peer)
        who = "the aggregator" if peer == self._plan.aggregator else f"client {name}"
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        fate = "stayed stopped" if host in self._stopped else f"died ({how})"
        return RunError(f"the process of {who} {fate}, so the run can't go on")


@contextmanager
def socket_fleet(plan: Plan) -> Iterator[Fleet]:
    with ExitStack() as stack:
        try:
            fleet = SocketFleet(plan, stack)
        except OSError as error:
            cause = f"this machine can't start {len(plan.links):,} processes: {error.strerror}"
            raise RunError(f"{cause}; lower clients.count") from None
        yield fleet
