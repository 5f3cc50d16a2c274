"""`Node`, the public face of a device."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from p2p_recon.core.classifier import Prediction
from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.on_device import Examples
from p2p_recon.data.new_inputs import NamedRows, with_names
from p2p_recon.network.sockets import keys
from p2p_recon.node.choosing import method_for
from p2p_recon.node.columns import Columns, in_order
from p2p_recon.node.device import Learn, Retract
from p2p_recon.node.folder import Folder
from p2p_recon.node.labels import as_labels
from p2p_recon.node.record import Record, Replay, replay, write_contacts
from p2p_recon.node.runtime import Runtime

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
MAX_EXAMPLES, MAX_BYTES = 100_000, 2**28
"""One call can learn or take back this much."""


class Node:
    """A node learns from labelled examples, and gossips with other nodes over real sockets.

    It runs in a thread of its own until it is closed, and any thread may call it. It keeps what it
    knows in `folder`. `key` is the fleet's secret. It listens on `listen`, by default a free port
    of 127.0.0.1, and dials the addresses in `peers`. With no `scenario` it runs `ledger` on
    vectors. With `record`, it adds all its inputs and outputs to that file.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        key: str,
        listen: str | None = None,
        peers: Iterable[str] | None = (),
        scenario: Any = None,
        record: PathLike | None = None,
    ) -> None:
        key, self._method = keys.check_key(key), method_for(scenario)
        peers, settings = [peers] if isinstance(peers, str) else peers or (), self._method.settings
        self._lock, self._is_open = threading.Lock(), True
        with ExitStack() as undo:
            stored = undo.enter_context(closing(Folder(_path(folder), settings)))
            kept = None
            if record is not None:
                kept = Record.of_node(_path(record), stored.identity, settings)
                undo.callback(kept.close)
            self._runtime = Runtime(self._method, stored, kept, key, listen, peers)
            self._loop = undo.enter_context(closing(asyncio.new_event_loop()))
            thread = threading.Thread(target=self._loop.run_forever, name="node", daemon=True)
            thread.start()
            undo.callback(thread.join)
            undo.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            undo.callback(lambda: self._wait_for(self._runtime.close()))
            self._wait_for(self._runtime.start())
            self._undo = undo.pop_all()
        self.identity = stored.identity
        """Other nodes know this one by this random number, which its folder keeps."""
        self.address = self._runtime.mesh.address
        """This is `host:port`, for another node's `peers` or this one's next `listen`."""

    @staticmethod
    def new_key() -> str:
        """Return a new secret for a fleet. Whoever has it can teach every node."""
        return keys.new_key()

    def learn(self, inputs: Any, labels: Any) -> None:
        """Learn from examples, given a label for each or one for all. A number becomes text.

        Once this returns, they are on the disk. If it raises, nothing has changed.
        """
        rows, columns = self._in_order(inputs)
        ids, vectors = self._read(rows)
        texts = as_labels(labels, len(ids))
        given = Learn(texts, ids.astype("<u8").tobytes(), vectors.astype("<f4").tobytes(), columns)
        self._call(lambda: self._runtime.command(given), columns)

    def retract(self, inputs: Any) -> None:
        """Take these examples back from the whole fleet, whoever saw them, under any label."""
        self._method.check_can_retract()
        rows, columns = self._in_order(inputs)
        ids = self._read(rows).ids.astype("<u8").tobytes()
        self._call(lambda: self._runtime.command(Retract(ids)), columns)

    def retract_all(self) -> None:
        """Take back all that this node has been shown. What other nodes were shown stays."""
        self._method.check_can_retract()
        self._call(lambda: self._runtime.command(Retract(None)))

    def predict(self, inputs: Any, *, unknown: float | str | None = None) -> list[Prediction]:
        """Classify inputs with what the node knows now, and answer as `Result.predict` does."""
        runtime = self._runtime
        rows, columns = self._in_order(inputs)
        vectors = self._method.read(rows, runtime.device.width).vectors
        return self._call(
            lambda: runtime.device.predict(runtime.now_us(), vectors, unknown), columns
        )

    def counts(self) -> dict[str, int]:
        """Return the number of distinct examples of each label that the node knows of."""
        return self._call(lambda: self._runtime.device.counts(self._runtime.now_us()))

    def status(self) -> dict[str, Any]:
        """Return the node's links, refusals, counts, traffic and errors, as plain data."""
        return self._call(self._runtime.status)

    @staticmethod
    def replay(record: PathLike, scenario: Any = None) -> Replay:
        """Run a record's inputs again, with no sockets, and compare the outputs with its own."""
        return replay(_path(record), method_for(scenario))

    @staticmethod
    def write_contacts(records: PathLike | Iterable[PathLike], path: PathLike) -> None:
        """Write the contacts in some nodes' records as one CSV file, for `topology.file`."""
        listed = [records] if isinstance(records, str | os.PathLike) else records
        write_contacts(list(map(_path, listed)), _path(path))

    def close(self) -> None:
        """End the links, and free the folder and the port."""
        with self._lock:
            self._is_open = False
            self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _in_order(self, inputs: Any) -> NamedRows:
        if not isinstance(inputs, NamedRows):
            takes_images = self._method.settings.get("backbone.name")
            inputs = NamedRows(inputs) if takes_images else with_names(inputs)
        return in_order(inputs, self._runtime.device.columns)

    def _read(self, inputs: Any) -> Examples:
        found = self._method.read(inputs, self._runtime.device.width)
        if len(found.ids) > MAX_EXAMPLES or found.vectors.nbytes > MAX_BYTES:
            most = f"{MAX_EXAMPLES:,} examples and {MAX_BYTES // 2**20} MiB of vectors"
            raise InputError(f"one call takes at most {most}; give them in parts")
        return found

    def _call(self, function: Callable[[], T], columns: Columns = ()) -> T:
        async def call() -> T:
            if self._runtime.device.clashes(columns):
                raise InputError("the fleet's columns were set while the table was read; try again")
            return function()

        with self._lock:
            if not self._is_open:
                raise RunError("the node is closed")
            future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        return future.result()

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _path(given: PathLike) -> Path:
    return Path(given).expanduser().absolute()
