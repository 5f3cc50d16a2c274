"""One WebSocket over TLS, and the limits that it keeps.

`websockets` is used without its I/O, which leaves out proxies and redirects. It also lets every
byte count towards the rate and as a sign of life, so a long message on a slow link is no failure.
"""

import asyncio
import re
import socket
import ssl
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import Event, Protocol, State
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from p2p_recon.core.errors import InputError

LOOPBACK = "127.0.0.1"
REASON_CHARACTERS = 1000
_CHUNK_BYTES = 2**16
_CLOSING_S = 1.0
_ADDRESS = re.compile(
    r"(?:(?:\[(?P<ipv6>[\w:.%]{2,63})\]|(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))?:)?"
    r"(?P<port>\d{1,5})",
    re.ASCII,
)


@dataclass(frozen=True)
class Limits:
    """What a node allows. docs/node-security.md says what happens at each limit."""

    message_bytes: int = 64 * 2**20
    queue_bytes: int = 128 * 2**20
    bytes_per_s: float = 64 * 2**20
    messages_per_s: float = 2000
    links: int = 64
    handshakes: int = 32
    hello_bytes: int = 64 * 2**10
    handshake_s: float = 10
    heartbeat_s: float = 2
    silence_s: float = 15
    redial_s: float = 3


class RefusedError(Exception):
    """One side won't have the link, for a reason that its owner should read."""


def parse_address(address: object, *, listening: bool = False) -> tuple[str, int]:
    """Split `host:port`. A port alone is on loopback, and only a listener may ask for port 0."""
    match = _ADDRESS.fullmatch(str(address).strip())
    if not match or not (0 if listening else 1) <= int(match["port"]) < 2**16:
        raise InputError(f"{address!r} is not an address. Write host:port, as in 127.0.0.1:7000.")
    return match["ipv6"] or match["host"] or LOOPBACK, int(match["port"])


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Rate:
    """A token bucket that holds one second's worth."""

    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._paid_until = float("-inf")

    async def spend(self, amount: int) -> None:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - 1) + amount / self._per_s
        await asyncio.sleep(max(0, self._paid_until - now))


class Connection:
    """Whole messages in both directions. `ConnectionError` means that it is lost."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, limits: Limits
    ) -> None:
        self._reader, self._writer, self._limits = reader, writer, limits
        self._tcp = writer.transport
        self._protocol: Protocol
        self._events: deque[Event] = deque()
        self._bytes, self._messages = _Rate(limits.bytes_per_s), _Rate(limits.messages_per_s)
        self._idle = True

    async def open(self, context: ssl.SSLContext) -> None:
        """Go through the handshakes of TLS and WebSocket, on the side that `context` is for."""
        # The kernel would otherwise hide megabytes of the queue from `waiting`.
        tcp = self._tcp.get_extra_info("socket")
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _CHUNK_BYTES)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        size = max(self._limits.message_bytes, self._limits.hello_bytes)
        if context.protocol == ssl.PROTOCOL_TLS_SERVER:
            try:
                await self._writer.start_tls(context)
            except OSError:
                raise RefusedError("it has another key than this node, or is no node") from None
            self._protocol = server = ServerProtocol(max_size=size)
            request = await self._next_event()
            if isinstance(request, Request):
                server.send_response(server.accept(request))
            self._flush()
        else:
            try:
                await self._writer.start_tls(context)
            except ssl.SSLCertVerificationError:
                raise RefusedError("it has another key than this node") from None
            except ssl.SSLError:
                raise RefusedError("what answers there is no node") from None
            except OSError as error:
                raise ConnectionError from error
            self._protocol = client = ClientProtocol(parse_uri("wss://fleet"), max_size=size)
            client.send_request(client.connect())
            self._flush()
            await self._next_event()
        if self._protocol.handshake_exc:
            raise RefusedError("it does not speak a node's protocol")

    @property
    def waiting(self) -> int:
        """The bytes that were sent, and that the kernel has not yet taken."""
        if self._tcp.is_closing():
            return 0
        return self._tcp.get_write_buffer_size() + self._writer.transport.get_write_buffer_size()

    def send(self, payload: bytes) -> bool:
        """Queue a message, unless the queue has no room for it."""
        if not self._is_open() or self.waiting + len(payload) > self._limits.queue_bytes:
            return False
        self._protocol.send_binary(payload)
        self._flush()
        self._idle = False
        return True

    def refuse(self, reason: str) -> RefusedError:
        """Tell the other side why the link ends. Reasons are the only messages of text."""
        if self._is_open():
            self._protocol.send_text(reason[:REASON_CHARACTERS].encode(errors="replace"))
            self._flush()
        return RefusedError(reason)

    def beat(self) -> None:
        """Give a sign of life, if no message has given one since the last beat."""
        if self._idle and self._is_open() and not self.waiting:
            self._protocol.send_pong(b"")
            self._flush()
        self._idle = True

    async def receive(self) -> bytes:
        while True:
            await self._messages.spend(1)
            frame = await self._next_event()
            if not isinstance(frame, Frame) or frame.opcode is Opcode.CLOSE:
                raise ConnectionResetError
            if not frame.fin:
                raise self.refuse("a message came in fragments, which no node sends")
            if frame.opcode is Opcode.TEXT:
                reason = bytes(frame.data[: 4 * REASON_CHARACTERS]).decode(errors="replace")
                raise RefusedError("".join(filter(str.isprintable, reason[:REASON_CHARACTERS])))
            if frame.opcode is Opcode.BINARY:
                return bytes(frame.data)

    async def close(self) -> None:
        """Give what is queued a moment to leave, and then let go of the socket."""
        try:
            if self._writer.transport is not self._tcp and not self._tcp.is_closing():
                self._writer.close()
                with suppress(OSError):
                    async with asyncio.timeout(_CLOSING_S):
                        await self._writer.wait_closed()
        finally:
            self._tcp.abort()

    async def _next_event(self) -> Event:
        while not self._events:
            if self._protocol.parser_exc or self._protocol.handshake_exc:
                raise RefusedError("it sent a message that is malformed or too large")
            try:
                async with asyncio.timeout(self._limits.silence_s):
                    data = await self._reader.read(_CHUNK_BYTES)
            except OSError as error:
                raise ConnectionError from error
            if not data:
                raise ConnectionResetError
            await self._bytes.spend(len(data))
            self._protocol.receive_data(data)
            self._events.extend(self._protocol.events_received())
            # Answers to pings are dropped, like messages, when the queue is full.
            answers = b"".join(self._protocol.data_to_send())
            if self._is_open() and self.waiting + len(answers) <= self._limits.queue_bytes:
                self._writer.write(answers)
        return self._events.popleft()

    def _is_open(self) -> bool:
        closing = self._tcp.is_closing() or self._writer.is_closing()
        return self._protocol.state is State.OPEN and not closing

    def _flush(self) -> None:
        self._writer.write(b"".join(self._protocol.data_to_send()))
