"""Links over loopback: how they come and go, the limits that they keep, and whom they refuse."""

import asyncio
import functools
import logging
import random
import ssl
import time
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import replace

import msgpack
import pytest
from websockets.asyncio.client import connect
from websockets.frames import Frame, Opcode

from p2p_recon.core.errors import InputError
from p2p_recon.network.sockets.connection import Limits, parse_address
from p2p_recon.network.sockets.keys import new_key, tls_context
from p2p_recon.network.sockets.mesh import REPORTS_PER_MINUTE, Mesh

KEY = new_key()
MEMBER = tls_context(KEY, server=False)
QUICK = Limits(heartbeat_s=0.05, redial_s=0.1)
STACK = ContextVar("stack")


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING]


def on_a_loop(test):
    async def run(**arguments):
        async with AsyncExitStack() as stack, asyncio.timeout(60):
            STACK.set(stack)
            await test(**arguments)

    return functools.wraps(test)(lambda **arguments: asyncio.run(run(**arguments)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


class Owner:
    """A handler that notes what it is told, and refuses another width."""

    def __init__(self):
        self.changes, self.messages, self.reasons = [], [], []

    def judge(self, identity, hello):
        return "the widths differ" if hello.get("width") != self.mesh.hello["width"] else None

    def on_link_up(self, identity, hello):
        self.changes.append(("up", identity))

    def on_link_down(self, identity):
        self.changes.append(("down", identity))

    def on_message(self, identity, payload):
        self.messages.append(payload)

    def on_refused(self, where, reason):
        self.reasons.append(reason)


async def start(identity, *peers, key=KEY, listen=None, width=3, **limits):
    owner = Owner()
    limits = replace(QUICK, **limits)
    owner.mesh = Mesh(key, identity, {"width": width}, listen, peers, owner, limits)
    await owner.mesh.start()
    STACK.get().push_async_callback(owner.mesh.close)
    owner.address = owner.mesh.address
    return owner


async def pair(**limits):
    first = await start(1, **limits)
    second = await start(2, first.address)
    await until(lambda: first.changes and second.changes)
    return first, second


async def serve(answer, context=None):
    async def guarded(reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            await answer(reader, writer)
        writer.transport.abort()

    server = await asyncio.start_server(guarded, "127.0.0.1", ssl=context)
    STACK.get().callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


class Cable:
    """A relay that can hold everything back without a word, as a partition does."""

    async def to(self, address, pause_s=0):
        self.whole, self.target, self.pause_s = asyncio.Event(), address, pause_s
        self.whole.set()
        self.address = await serve(self.relay)
        return self

    async def relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*parse_address(self.target))
        await asyncio.gather(self.pump(reader, far_writer), self.pump(far_reader, writer))

    async def pump(self, reader, writer):
        try:
            while data := await reader.read(2**14):
                await asyncio.sleep(self.pause_s)
                await self.whole.wait()
                writer.write(data)
            await self.whole.wait()
        finally:
            writer.close()


def hello_of(identity, version=1):
    return msgpack.packb([version, identity, b"session", {"width": 3}])


async def guest(owner, hello=None):
    """Return the library's own client, which has the key and has sent a hello."""
    client = await connect(f"wss://{owner.address}", ssl=MEMBER, proxy=None)
    STACK.get().callback(client.transport.abort)
    await client.recv()
    await client.send(hello_of(99) if hello is None else hello)
    if hello is None:
        assert await client.recv() == b""
        await client.send(b"")
    return client


async def knock(owner, data=b"", context=None):
    """Return all that a node says to a caller who sends this."""
    reader, writer = await asyncio.open_connection(*parse_address(owner.address), ssl=context)
    writer.write(data)
    if data and not context:
        writer.write_eof()
    try:
        return await reader.read()
    except OSError:
        return b""
    finally:
        writer.transport.abort()


@on_a_loop
async def test_messages_arrive_whole_and_in_order_even_if_the_sender_closes():
    first, second = await pair()
    assert first.address.startswith("127.0.0.1:")
    payloads = [random.Random(size).randbytes(size) for size in (0, 1, 126, 70_000, 3_000_000, 5)]
    assert all(first.mesh.send(2, payload) for payload in payloads)
    assert all(second.mesh.send(1, payload) for payload in payloads)
    await until(lambda: len(first.messages) == len(second.messages) == len(payloads))
    assert first.messages == second.messages == payloads
    first.mesh.send(2, b"last")
    await first.mesh.close()
    await until(lambda: not second.mesh.links)
    assert second.messages[-1] == b"last"
    assert not second.mesh.send(1, b"late")


@on_a_loop
async def test_each_pair_has_one_link_when_all_dial_all_and_themselves():
    owners = [await start(identity) for identity in range(4)]
    for owner in owners:
        for other in owners:
            owner.mesh.dial(other.address)
    await until(lambda: all(len(owner.mesh.links) == 3 for owner in owners))
    await asyncio.sleep(0.2)
    for identity, owner in enumerate(owners):
        assert sorted(owner.changes) == [("up", other) for other in range(4) if other != identity]
        assert not owner.reasons


@on_a_loop
async def test_a_partition_takes_the_link_down_and_its_messages_with_it():
    first = await start(1, silence_s=0.4)
    cable = await Cable().to(first.address)
    second = await start(2, cable.address, silence_s=0.4)
    await until(lambda: first.changes and second.changes)
    cable.whole.clear()
    second.mesh.send(1, b"lost")
    await until(lambda: not first.mesh.links and not second.mesh.links)
    cable.whole.set()
    await until(lambda: second.mesh.send(1, b"found") and first.messages)
    assert set(first.messages) == {b"found"}
    assert first.changes[:3] == [("up", 2), ("down", 2), ("up", 2)]


@on_a_loop
async def test_a_link_outlasts_a_busy_peer():
    first, second = await pair()
    time.sleep(6 * QUICK.heartbeat_s)
    second.mesh.send(1, b"still here")
    await until(lambda: first.messages)
    assert first.changes == [("up", 2)]


@on_a_loop
async def test_a_message_that_takes_longer_than_the_silence_is_no_failure():
    first = await start(1, silence_s=1.5)
    cable = await Cable().to(first.address, pause_s=0.02)
    second = await start(2, cable.address, silence_s=1.5)
    await until(lambda: first.changes and second.changes)
    second.mesh.send(1, bytes(85 * 2**14))
    await until(lambda: first.messages or not first.mesh.links)
    assert (first.changes, second.changes) == ([("up", 2)], [("up", 1)])


@pytest.mark.parametrize("identity", [1, 9])
@on_a_loop
async def test_a_restarted_peer_replaces_its_stale_link(identity):
    steady = await start(5, silence_s=600)
    cable = await Cable().to(steady.address)
    before = await start(identity, cable.address)
    await until(lambda: steady.changes and before.changes)
    cable.whole.clear()
    await start(identity, steady.address)
    await until(lambda: len(steady.changes) == 3)
    assert steady.changes == [("up", identity), ("down", identity), ("up", identity)]


@on_a_loop
async def test_peers_that_swap_addresses_are_both_found_again():
    first, second = await start(1), await start(2)
    dialler = await start(3, first.address, second.address)
    await until(lambda: len(dialler.mesh.links) == 2)
    await first.mesh.close()
    await second.mesh.close()
    await start(1, listen=second.address)
    await until(lambda: dialler.mesh.links == {1: second.address})
    await start(2, listen=first.address)
    await until(lambda: len(dialler.mesh.links) == 2)


@on_a_loop
async def test_redials_back_off():
    calls = []

    async def hang_up(reader, writer):
        calls.append(time.monotonic())

    await start(1, await serve(hang_up), redial_s=60)
    await until(lambda: len(calls) == 5)
    assert calls[4] - calls[3] >= 0.2


@pytest.mark.parametrize(
    ("identity", "width", "reason"),
    [(1, 4, "widths differ"), (9, 4, "widths differ"), (5, 3, "one identity")],
)
@on_a_loop
async def test_both_sides_are_told_why_they_are_kept_apart(identity, width, reason):
    first = await start(5)
    second = await start(identity, first.address, width=width)
    await until(lambda: first.reasons and second.reasons)
    assert reason in first.reasons[0]
    assert first.reasons == second.reasons
    assert first.changes == second.changes == []


@on_a_loop
async def test_a_link_that_is_up_can_be_refused():
    first, second = await pair()
    first.mesh.refuse(2, "it lied\x1b")
    await until(lambda: second.reasons)
    assert second.reasons == ["it lied"]
    assert first.changes[:2] == [("up", 2), ("down", 2)]


@on_a_loop
async def test_an_error_in_the_handler_is_logged_and_ends_only_that_link(caplog):
    first, second = await pair()
    first.on_message = lambda identity, payload: 1 / 0
    second.mesh.send(1, b"")
    await until(lambda: len(first.changes) == 3)
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


@on_a_loop
async def test_a_node_with_the_wrong_key_is_told_so_and_changes_nothing(caplog):
    caplog.set_level(logging.DEBUG)
    first = await start(1)
    stranger = await start(2, first.address, key=new_key())
    await until(lambda: first.reasons and stranger.reasons)
    assert stranger.reasons == ["it has another key than this node"]
    assert "another key" in first.reasons[0]
    assert first.changes == stranger.changes == []
    assert KEY not in caplog.text + repr(vars(first.mesh))


@on_a_loop
async def test_a_caller_without_the_key_hears_nothing():
    owner = await start(1)
    request = (
        b"GET / HTTP/1.1\r\nHost: fleet\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
    )
    for context in ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls_context(new_key(), server=False):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        assert await knock(owner, request, context) == b""
    rng = random.Random(0)
    garbage = [lead + rng.randbytes(300) for lead in (b"", b"\x16\x03\x01\x00\x80") * 20]
    for data in [request, *garbage]:
        # An alert of TLS is seven bytes.
        assert len(await knock(owner, data)) <= 7
    assert owner.changes == []
    assert len(owner.reasons) == 1
    assert b"width" in await knock(await start(2, handshake_s=0.5), request, MEMBER)


@on_a_loop
async def test_no_proxy_is_used_and_no_redirect_is_followed(monkeypatch):
    calls = []

    async def note(reader, writer):
        calls.append(1)

    async def redirect(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.1 302 Found\r\nLocation: wss://{elsewhere}/\r\n".encode())
        writer.write(b"Content-Length: 0\r\n\r\n")
        await reader.read()

    elsewhere = await serve(note)
    for name in "all", "http", "https", "ws", "wss":
        monkeypatch.setenv(f"{name}_proxy", f"http://{elsewhere}")
    monkeypatch.setenv("no_proxy", "")
    owner = await start(1, await serve(redirect, tls_context(KEY, server=True)))
    await until(lambda: owner.reasons)
    assert owner.reasons == ["it does not speak a node's protocol"]
    assert not calls


@on_a_loop
async def test_the_size_of_a_message_is_limited_on_both_sides():
    first, second = await pair(message_bytes=100_000)
    assert not first.mesh.send(2, bytes(100_001))
    second.mesh.send(1, bytes(100_000))
    await until(lambda: first.messages)
    second.mesh.send(1, bytes(100_001))
    await until(lambda: len(first.reasons) == 2)
    assert "100,000 bytes" in first.reasons[0]
    assert "too large" in first.reasons[1]
    assert first.changes[1] == ("down", 2)
    assert (first.messages, second.messages) == ([bytes(100_000)], [])


@pytest.mark.parametrize("limit", [{"messages_per_s": 100}, {"bytes_per_s": 100_000}])
@on_a_loop
async def test_a_fast_sender_is_slowed_and_loses_nothing(limit):
    first, second = await pair(**limit)
    began = time.monotonic()
    for _ in range(130):
        second.mesh.send(1, bytes(1000))
    await until(lambda: len(first.messages) == 130)
    assert time.monotonic() - began >= 0.28


@on_a_loop
async def test_a_full_queue_drops_the_new_message_and_keeps_the_link():
    first, second = await pair(queue_bytes=2**20)
    payloads = [bytes([index]) * 100_000 for index in range(200)]
    taken = [payload for payload in payloads if first.mesh.send(2, payload)]
    assert 10 <= len(taken) < len(payloads)
    assert 2**19 < first.mesh.waiting(2) < 2**20 + 1000
    await until(lambda: len(second.messages) == len(taken))
    assert second.messages == taken
    assert first.mesh.waiting(2) == 0
    assert first.changes == [("up", 2)]


@on_a_loop
async def test_the_links_are_limited():
    hub = await start(3, links=2)
    spokes = [await start(identity, hub.address) for identity in (1, 2, 4, 5, 6)]
    await until(lambda: sum(bool(spoke.reasons) for spoke in spokes) == 3)
    assert [change for change, _ in hub.changes] == ["up", "up"]
    assert hub.reasons == ["one node is at its limit of 2 links"]


@on_a_loop
async def test_idle_callers_are_limited_and_keep_no_peer_out():
    owner = await start(1, handshakes=4, handshake_s=600)
    callers = [asyncio.create_task(knock(owner)) for _ in range(20)]
    await until(lambda: sum(caller.done() for caller in callers) >= 16)
    await start(2, owner.address)
    await until(lambda: owner.changes and sum(caller.done() for caller in callers) == 17)
    assert await knock(await start(3, handshake_s=0.05)) == b""


@on_a_loop
async def test_refusals_cannot_fill_a_log():
    owner = await start(1)
    for version in range(2, REPORTS_PER_MINUTE + 10):
        assert f"the other {version}" in await (await guest(owner, hello_of(9, version))).recv()
    assert len(owner.reasons) == REPORTS_PER_MINUTE


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(data))
        data[index : index + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


@on_a_loop
async def test_fuzzed_hellos_are_answered_and_bring_no_link_up():
    owner, rng = await start(0), random.Random(1)
    assert "over the limit" in await (await guest(owner, bytes(QUICK.hello_bytes + 1))).recv()
    odd = [b"", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x01", b"\xd4\xff\x00"]
    for hello in odd + [damaged(hello_of(99), rng) for _ in range(100)]:
        client = await guest(owner, hello)
        await client.recv()
        client.transport.abort()
    assert owner.changes == []


@on_a_loop
async def test_fuzzed_frames_harm_no_other_link():
    (first, second), rng = await pair(), random.Random(2)
    for _ in range(100):
        client = await guest(first)
        await until(lambda: 99 in first.mesh.links)
        for opcode in rng.choices([Opcode.BINARY, Opcode.TEXT, Opcode.PING, Opcode.PONG], k=2):
            # A mask of zeros keeps the bytes the same from run to run.
            head = Frame(opcode, bytes(20)).serialize(mask=True)[:2]
            client.transport.write(damaged(head + bytes(4), rng) + rng.randbytes(20))
        client.transport.abort()
        await until(lambda: 99 not in first.mesh.links)
    assert any("malformed" in reason for reason in first.reasons)
    second.mesh.send(1, b"unharmed")
    await until(lambda: b"unharmed" in first.messages)
    assert second.changes == [("up", 1)]


@pytest.mark.parametrize("address", ["", "host", "a:0", "a:65536", "a..b:1", "ws://a:1", "::1:7"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="host:port"):
        Mesh(KEY, 1, {}, None, [address], Owner())


def test_a_port_alone_is_on_loopback():
    assert parse_address("7000") == parse_address(":7000") == ("127.0.0.1", 7000)
    assert parse_address("[::1]:7000") == ("::1", 7000)


@on_a_loop
async def test_an_address_in_use_is_named():
    owner = await start(1)
    with pytest.raises(InputError, match=f"listen on {owner.address}"):
        await start(2, listen=owner.address)
