"""What runs in a node's thread: it joins the device to the folder, the clock and the mesh.

An input is in the folder before the device takes it. So no neighbour or caller is ever told
anything that a crash could undo.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgpack
import xxhash

from p2p_recon.core.errors import InputError, RunError
from p2p_recon.core.files import WriteError
from p2p_recon.core.on_device import OnDevice
from p2p_recon.core.units import SECOND_US
from p2p_recon.network.sockets.mesh import Mesh
from p2p_recon.node.columns import Columns
from p2p_recon.node.device import (
    VERSION,
    Device,
    Input,
    Learn,
    LinkDown,
    LinkUp,
    Message,
    Outputs,
    Retract,
    Timer,
    pack_input,
)
from p2p_recon.node.folder import Folder, differences
from p2p_recon.node.record import INPUT, RESTORE, START, Record

_RETRY_S, _REFUSAL_SHOWN_S = 1, 120
_SNAPSHOT_BYTES_A_SECOND = 100_000
"""A larger state is written less often, which spares a flash card."""
_LEAST_JOURNAL_BYTES = 10_000_000
_COLUMNS = "the list of columns"

_log = logging.getLogger(__package__)


class Runtime:
    def __init__(
        self,
        method: OnDevice,
        folder: Folder,
        record: Record | None,
        key: str,
        listen: str | None,
        peers: Iterable[str],
    ) -> None:
        self._method, self._folder, self._record = method, folder, record
        self.mesh = Mesh(key, folder.identity, {}, listen, peers, self)
        self._origin_us, self._retry_at, self._save_at = 0, 0.0, math.inf
        self._alarm: asyncio.TimerHandle | None = None
        self._totals = Counter[str]()
        self._refusals: dict[str, tuple[float, str]] = {}
        self._last_error: str | None = None
        self._disk_error: str | None = None
        with folder.reading():
            self._load(START)
        self._stale = set(self.device.widths)
        """These links have changed, or lost a frame, and the device is yet to be told."""

    async def start(self) -> None:
        await self.mesh.start()
        self._plan_snapshot()
        self._wake()

    async def close(self) -> None:
        await self.mesh.close()
        if self._folder.journal_bytes:
            self._save()
        if self._alarm:
            self._alarm.cancel()

    def now_us(self) -> int:
        """Return the later of the system's time and the device's, which runs on by itself."""
        steady_us = time.monotonic_ns() // 1000
        latest_us = max(time.time_ns() // 1000, self.device.now_us)
        self._origin_us = max(self._origin_us, latest_us - steady_us)
        return self._origin_us + steady_us

    def command(self, given: Learn | Retract) -> None:
        """Do all that the owner asks, or raise and change nothing."""
        try:
            outputs = self._take(given)
            if error := outputs.error:
                self._folder.undo()
                self._load(RESTORE)
                raise error if isinstance(error, InputError) else RunError(_text(error)) from error
            self._send(outputs)
            if isinstance(given, Retract):
                self._save()
        finally:
            self._set_alarm()

    def status(self) -> dict[str, Any]:
        totals = self._totals
        return {
            "identity": self._folder.identity,
            "address": self.mesh.address,
            "width": self.device.width,
            "columns": list(self.device.columns),
            "settings": dict(self._method.settings),
            "links": sorted(self.mesh.links),
            "refusals": {where: reason for where, (_, reason) in self._recent_refusals().items()},
            "counts": self.device.counts(self.now_us()),
            "bytes": {way: totals[f"bytes {way}"] for way in ("sent", "received")},
            "messages": {way: totals[way] for way in ("sent", "received", "unsound")},
            "errors": totals["errors"],
            "last_error": self._last_error,
            "disk_error": self._disk_error,
            "recording": self._record is not None,
        }

    def judge(self, identity: int, hello: dict[str, Any]) -> str | None:
        ours, theirs = self.mesh.hello, hello
        for key in ("width", _COLUMNS):
            if None in (ours[key], theirs.get(key)):
                theirs = theirs | {key: ours[key]}
        return differences(ours, theirs, "on one node", "on the other") or None

    def on_link_up(self, identity: int, hello: dict[str, Any]) -> None:
        _log.info("The link with %s is up.", identity)
        self._stale.add(identity)
        self._wake()

    def on_link_down(self, identity: int) -> None:
        _log.info("The link with %s is down.", identity)
        self._stale.add(identity)
        self._wake()

    def on_message(self, identity: int, payload: bytes) -> None:
        self._totals.update({"received": 1, "bytes received": len(payload)})
        try:
            if identity not in self._stale:
                self._send(self._take(Message(identity, payload)))
        except WriteError:
            self._stale.add(identity)
        self._set_alarm()

    def on_refused(self, where: str, reason: str) -> None:
        _log.warning("No link with %s: %s", where, reason)
        self._refusals = self._recent_refusals() | {where: (time.monotonic(), reason)}

    def _recent_refusals(self) -> dict[str, tuple[float, str]]:
        since = time.monotonic() - _REFUSAL_SHOWN_S
        return {where: told for where, told in self._refusals.items() if told[0] > since}

    def _load(self, kind: str) -> None:
        memory = self._folder.memory()
        self.device = Device(self._method, self._folder.identity, memory)
        self._set_hello()
        if self._record:
            self._note(kind, msgpack.packb(memory))

    def _set_hello(self) -> None:
        own: dict[str, Any] = {"the nodes' version": VERSION, "width": self.device.width}
        own[_COLUMNS] = _summary(self.device.columns)
        self.mesh.hello = {**self._method.shared_settings, **own}

    def _take(self, given: Input) -> Outputs:
        packed = pack_input(time_us := self.now_us(), given)
        try:
            self._folder.append(packed)
        except WriteError as error:
            self._retry_at = time.monotonic() + _RETRY_S
            self._report_disk(error)
            raise
        outputs, self._disk_error = self.device.handle(time_us, given), None
        self.now_us()  # The clock runs on from the time of a faster neighbour.
        self._note(INPUT, packed, outputs)
        self._plan_snapshot()
        self._totals["unsound"] += outputs.is_unsound
        is_refused = isinstance(given, Learn | Retract) and isinstance(outputs.error, InputError)
        if outputs.error and not is_refused:
            self._totals["errors"] += 1
            if (text := _text(outputs.error)) != self._last_error:
                _log.error("The input %s failed.", type(given).__name__, exc_info=outputs.error)
            self._last_error = text
        return outputs

    def _send(self, outputs: Outputs) -> None:
        for neighbour, frame in outputs.frames:
            if neighbour not in self._stale and self.mesh.send(neighbour, frame):
                self._totals.update({"sent": 1, "bytes sent": len(frame)})
            else:
                self._stale.add(neighbour)
                self._retry_at = time.monotonic() + _RETRY_S
        self._set_hello()
        for neighbour, width in self.device.widths.items():
            told = {"width": width, _COLUMNS: _summary(outputs.columns.get(neighbour, ()))}
            if reason := self.judge(neighbour, self.mesh.hello | told):
                self.mesh.refuse(neighbour, reason)

    def _note(self, kind: str, content: bytes, outputs: Outputs | None = None) -> None:
        try:
            if self._record:
                self._record.add(kind, content, outputs)
        except WriteError as error:
            self._record = None  # What came after a gap couldn't be replayed.
            _log.error("Recording has stopped: %s", error)

    def _report_disk(self, error: WriteError) -> None:
        if not self._disk_error:
            _log.error("%s", error)
        self._disk_error = str(error)

    def _wake(self) -> None:
        """Do what has fallen due. Whatever a full disk prevents is tried again."""
        with suppress(WriteError):
            for neighbour in list(self._stale):
                if neighbour in self.device.widths:
                    self._send(self._take(LinkDown(neighbour)))
                outputs = self._take(LinkUp(neighbour)) if neighbour in self.mesh.links else None
                self._stale.discard(neighbour)
                self._send(outputs or Outputs())
            if self.device.timers and self.device.timers[0][0] <= self.now_us():
                busy = list(filter(self.mesh.waiting, self.device.links))
                self._send(self._take(Timer(busy)))
        if time.monotonic() >= self._save_at:
            self._save()
        self._set_alarm()

    def _set_alarm(self) -> None:
        now, timers = time.monotonic(), self.device.timers
        due = now + (timers[0][0] - self.now_us()) / SECOND_US if timers else math.inf
        if self._disk_error:
            due = max(due, self._retry_at)
        if self._stale:
            due = min(due, self._retry_at)
        if self._alarm:
            self._alarm.cancel()
        if (due := min(due, self._save_at)) < math.inf:
            self._alarm = asyncio.get_running_loop().call_later(due - now, self._wake)

    def _plan_snapshot(self) -> None:
        """A snapshot replaces the journal, and so erases whatever has been withdrawn."""
        size, journal = self._folder.snapshot_bytes, self._folder.journal_bytes
        wait_s = max(1, size / _SNAPSHOT_BYTES_A_SECOND)
        if journal:
            is_long = journal > max(size, _LEAST_JOURNAL_BYTES)
            self._save_at = min(self._save_at, time.monotonic() + (1 if is_long else wait_s))

    def _save(self) -> None:
        self._save_at = math.inf
        try:
            if snapshot := self.device.snapshot():
                self._folder.replace(snapshot)
                self._disk_error = None
        except WriteError as error:
            self._report_disk(error)
            self._plan_snapshot()
        except Exception:
            _log.exception("The node's state can't be saved, so its journal is kept.")


@lru_cache(2)
def _summary(columns: Columns) -> str | None:
    """A hello is short, so it has the first names and a hash of them all."""
    digest = xxhash.xxh3_64_hexdigest(msgpack.packb(columns))
    return f"{', '.join(columns):.50} (hash {digest})" if columns else None


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
