"""A node's links: it listens, dials its peers, and keeps one link to each node that has the key.

A link comes up once both sides have accepted the other's hello. The side with the higher identity
answers last and drops a second connection, so a pair keeps the same one even if both dial.
Messages arrive in order, at most once, and never after their link has gone down.
"""

import asyncio
import logging
import random
import secrets
import socket
import time
from collections import Counter
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgpack

from p2p_recon.core.errors import InputError
from p2p_recon.network.sockets.connection import (
    Connection,
    Limits,
    RefusedError,
    format_address,
    parse_address,
)
from p2p_recon.network.sockets.keys import tls_context

WIRE_VERSION = 1
REPORTS_PER_MINUTE = 64
_FIRST_REDIAL_S = 0.05
# TCP waits ever longer for an answer, so a new attempt finds a healed network sooner.
_CONNECT_S = 4.0
_ACCEPTED = b""

_log = logging.getLogger(__name__)


class Handler(Protocol):
    """What a mesh calls, on its event loop. An exception is logged, and ends that link."""

    def judge(self, identity: int, hello: dict[str, Any]) -> str | None:
        """Return a reason to refuse the link, which both sides are told, or None."""

    def on_link_up(self, identity: int, hello: dict[str, Any]) -> None: ...

    def on_link_down(self, identity: int) -> None: ...

    def on_message(self, identity: int, payload: bytes) -> None: ...

    def on_refused(self, where: str, reason: str) -> None: ...


@dataclass
class _Link:
    """An attempt at a link. The hello fills in who is there, and which start of that node it is."""

    where: str
    identity: int | None = None
    session: bytes = b""


@dataclass(frozen=True)
class _Up:
    link: _Link
    connection: Connection
    task: asyncio.Task[Any]


class Mesh:
    """The links of one node. Use it only from the thread of the loop that starts it."""

    def __init__(
        self,
        key: str,
        identity: int,
        hello: dict[str, Any],
        listen: str | None,
        peers: Iterable[str],
        handler: Handler,
        limits: Limits = Limits(),  # noqa: B008
    ) -> None:
        self.hello = hello
        self.address = ""
        self._identity, self._handler, self._limits = identity, handler, limits
        self._session = secrets.token_bytes(8)
        self._answering = tls_context(key, server=True)
        self._dialling = tls_context(key, server=False)
        self._listen = parse_address(listen or 0, listening=True)
        self._peers = {parse_address(peer) for peer in peers}
        self._server: asyncio.Server | None = None
        self._up: dict[int, _Up] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._handshakes: dict[asyncio.Task[Any], str] = {}
        self._reported: dict[tuple[str, str], float] = {}

    async def start(self) -> None:
        family = socket.AF_INET6 if ":" in self._listen[0] else socket.AF_INET
        try:
            listener = socket.create_server(self._listen, family=family)
        except OSError as error:
            where = format_address(*self._listen)
            raise InputError(f"Can't listen on {where}: {error.strerror}.") from None
        self.address = format_address(*listener.getsockname()[:2])
        self._server = await asyncio.start_server(self._answer, sock=listener, start_serving=False)
        self._spawn(self._beat())
        await self._server.start_serving()
        for peer in self._peers:
            self._spawn(self._redial(*peer))

    async def close(self) -> None:
        if self._server:
            self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def links(self) -> dict[int, str]:
        """Where each linked node is, by its identity."""
        return {identity: up.link.where for identity, up in self._up.items()}

    def dial(self, address: str) -> None:
        """Add a peer to a mesh that has started."""
        peer = parse_address(address)
        if peer not in self._peers:
            self._peers.add(peer)
            self._spawn(self._redial(*peer))

    def send(self, identity: int, payload: bytes) -> bool:
        """Queue a message. False means that it was dropped: no link, no room, or too large."""
        up = self._up.get(identity)
        if up and len(payload) > self._limits.message_bytes:
            limit = self._limits.message_bytes
            self._report(up.link.where, f"a message for it is over the limit of {limit:,} bytes")
            return False
        return up is not None and up.connection.send(payload)

    def waiting(self, identity: int) -> int:
        """Return the bytes in a link's queue."""
        return self._up[identity].connection.waiting if identity in self._up else 0

    def refuse(self, identity: int, reason: str) -> None:
        """End a link that is up, and tell both sides why."""
        if up := self._up.get(identity):
            up.connection.refuse(reason)
            self._report(up.link.where, reason)
            up.task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._limits.heartbeat_s)
            for up in self._up.values():
                up.connection.beat()

    def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tcp, caller = writer.transport, writer.get_extra_info("peername")
        if not (caller and self._server and self._server.is_serving()):
            tcp.abort()
            return
        host = caller[0]
        if len(self._handshakes) >= self._limits.handshakes:
            # The busiest host loses its oldest, so idle connections can't keep a peer out.
            held = Counter(self._handshakes.values())
            oldest = max(self._handshakes, key=lambda task: held[self._handshakes[task]])
            del self._handshakes[oldest]
            oldest.cancel()
        connection = Connection(reader, writer, self._limits)
        task = self._spawn(self._run(_Link(host), connection, dialled=False))
        self._handshakes[task] = host
        task.add_done_callback(lambda task: self._handshakes.pop(task, None))
        # A task that is cancelled before it starts closes nothing itself.
        task.add_done_callback(lambda task: tcp.abort())

    async def _redial(self, host: str, port: int) -> None:
        pause_s = _FIRST_REDIAL_S
        while True:
            link, began = _Link(format_address(host, port)), time.monotonic()
            with suppress(OSError):
                async with asyncio.timeout(_CONNECT_S):
                    streams = await asyncio.open_connection(host, port)
                connection = Connection(*streams, self._limits)
                await asyncio.wait([self._spawn(self._run(link, connection, dialled=True))])
            if link.session == self._session:
                return
            if link.identity is not None and link.identity in self._up:
                await asyncio.wait([self._up[link.identity].task])
            if time.monotonic() - began > self._limits.redial_s:
                pause_s = _FIRST_REDIAL_S
            await asyncio.sleep(pause_s * random.SystemRandom().uniform(0.5, 1))
            pause_s = min(2 * pause_s, self._limits.redial_s)

    async def _run(self, link: _Link, connection: Connection, *, dialled: bool) -> None:
        """See one connection through, from its handshake to its end."""
        try:
            async with asyncio.timeout(self._limits.handshake_s):
                await connection.open(self._dialling if dialled else self._answering)
                agreed = await self._greet(link, connection)
            if agreed:
                await self._carry(link, connection, *agreed)
        except RefusedError as error:
            self._report(link.where, str(error))
        except (ConnectionError, TimeoutError) as error:
            _log.debug("The link with %s is lost: %r", link.where, error)
        except Exception:
            _log.exception("The link with %s ended in an error.", link.where)
        finally:
            await connection.close()

    async def _greet(
        self, link: _Link, connection: Connection
    ) -> tuple[int, dict[str, Any]] | None:
        """Return the other's identity and hello, or None if this connection is not needed."""
        connection.send(msgpack.packb([WIRE_VERSION, self._identity, self._session, self.hello]))
        try:
            identity, session, hello = _read_hello(await connection.receive(), self._limits)
        except ValueError as error:
            raise connection.refuse(str(error)) from None
        link.identity, link.session = identity, session
        if session == self._session:
            return None
        if identity == self._identity:
            raise connection.refuse("both nodes have one identity: is one's folder a copy?")
        if self._identity < identity:
            self._judge(identity, hello, connection)
            connection.send(_ACCEPTED)
        await connection.receive()
        # Another link may have come up meanwhile, so the lower side judges again.
        self._judge(identity, hello, connection)
        if self._identity > identity:
            if identity in self._up and self._up[identity].link.session == session:
                return None
            connection.send(_ACCEPTED)
        return identity, hello

    def _judge(self, identity: int, hello: dict[str, Any], connection: Connection) -> None:
        if identity not in self._up and len(self._up) >= self._limits.links:
            raise connection.refuse(f"one node is at its limit of {self._limits.links} links")
        if reason := self._handler.judge(identity, hello):
            raise connection.refuse(reason)

    async def _carry(
        self, link: _Link, connection: Connection, identity: int, hello: dict[str, Any]
    ) -> None:
        task = asyncio.current_task()
        assert task
        self._handshakes.pop(task, None)
        if stale := self._up.pop(identity, None):
            stale.task.cancel()
            self._handler.on_link_down(identity)
        up = self._up[identity] = _Up(link, connection, task)
        try:
            self._handler.on_link_up(identity, hello)
            while True:
                payload = await connection.receive()
                self._handler.on_message(identity, payload)
        finally:
            if self._up.get(identity) is up:
                del self._up[identity]
                self._handler.on_link_down(identity)

    def _report(self, where: str, reason: str) -> None:
        """Pass on a refusal, but so seldom that a stranger can't fill a log."""
        now = time.monotonic()
        self._reported = {seen: when for seen, when in self._reported.items() if now - when < 60}
        if (where, reason) not in self._reported and len(self._reported) < REPORTS_PER_MINUTE:
            self._reported[where, reason] = now
            asyncio.get_running_loop().call_soon(self._handler.on_refused, where, reason)


def _read_hello(payload: bytes, limits: Limits) -> tuple[int, bytes, dict[str, Any]]:
    """Return a hello's identity, session and content, or raise `ValueError` with the reason."""
    if len(payload) > limits.hello_bytes:
        raise ValueError(f"a hello is over the limit of {limits.hello_bytes:,} bytes")
    fields = None
    with suppress(ValueError):
        fields = msgpack.unpackb(payload)
    match fields:
        case [int(version), *_] if version != WIRE_VERSION:
            raise ValueError(f"one node speaks version {WIRE_VERSION}, and the other {version}")
        case [int(), int(identity), bytes(session), dict(hello)] if identity >= 0:
            return int(identity), session, hello
    raise ValueError("a hello is malformed")
