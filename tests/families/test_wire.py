import re

import msgpack
import pytest
from bench import Bench
from helpers import CHECKOUT, codec_of

from p2p_recon.core import messages as wire
from p2p_recon.families.prototypes.baselines import NaivePeer, PushSumPeer
from p2p_recon.families.prototypes.central import Aggregator, CentralClient
from p2p_recon.families.prototypes.flood import FloodPeer
from p2p_recon.families.prototypes.ledger import LedgerPeer
from p2p_recon.families.prototypes.thrifty.peer import ThriftyPeer

PAGE = (CHECKOUT / "docs/wire-format.md").read_text(encoding="utf-8")
DOCUMENTED = {
    name: bytes.fromhex(digits)
    for name, digits in re.findall(r"^([a-z-]+) +([0-9a-f]{2}[0-9a-f ]+)$", PAGE, re.MULTILINE)
}
SEEN = [(3, 10, [1, 2]), (3, 11, [1, 2])]


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        ([LedgerPeer, LedgerPeer], ["offer", "want", "data", "ack"]),
        ([CentralClient, Aggregator], ["upload", "receipt", "merged", "merged-ack"]),
    ],
)
def test_an_exchange_is_the_documented_bytes(kinds, names):
    bench = Bench(kinds, [(0, 1)])
    bench.see(0, SEEN)
    bench.settle()
    assert [payload for _, _, payload in bench.sent] == [DOCUMENTED[name] for name in names]


def test_thrifty_sends_the_documented_bytes():
    bench = Bench([ThriftyPeer] * 4, [(0, 1), (1, 2), (1, 3)])
    bench.settle(), bench.sent.clear()
    bench.see(0, SEEN)
    bench.deliver()
    bench.flying.pop(0)  # The pass is lost, so a reminder follows.
    bench.settle()
    bench.see(2, [(3, 12, [1, 2])])
    bench.set_link(2, 3, up=True)
    names = ["hello", "have", "remind", "pass", "fetch", "block", "gather"]
    assert {payload for _, _, payload in bench.sent} >= {DOCUMENTED[name] for name in names}


@pytest.mark.parametrize(
    ("kind", "speaker", "names"),
    [(PushSumPeer, 0, ["shares", "pull"]), (FloodPeer, 1, ["relay", "pull-tail", "tail"])],
)
def test_a_baseline_pushes_and_pulls_the_documented_bytes(kind, speaker, names):
    bench = Bench([kind] * 2, [(0, 1)], exchange="both")
    bench.see(0, SEEN)
    bench.beat(speaker), bench.deliver_all()
    assert [sent[2] for sent in bench.sent[: len(names)]] == [DOCUMENTED[name] for name in names]


@pytest.mark.parametrize("name", ["float32", "float16", "int8", "int4"])
def test_a_vector_is_the_documented_bytes(name):
    documented = bytes.fromhex(re.search(f"^{name}: (.*)", PAGE, re.MULTILINE)[1])
    assert codec_of(name, 3).encode([1, 4, 16]) == documented
    assert codec_of(name, 3).decode(documented)[0] == pytest.approx([1, 4, 16])


def test_a_patch_is_the_documented_bytes():
    bench = Bench([LedgerPeer] * 3, [(0, 1), (1, 2)])
    bench.see(0, SEEN)
    bench.see(1, SEEN[:1])
    bench.settle()
    key, body = DOCUMENTED["patch-key"], DOCUMENTED["patch"]
    assert any(key in payload and payload.endswith(body) for _, _, payload in bench.sent)


def test_naive_sends_the_documented_table_and_its_counts_never_overflow():
    bench = Bench([NaivePeer] * 2, [(0, 1)])
    bench.see(0, SEEN)
    for _ in range(2000):
        bench.beat(0), bench.deliver_all(), bench.beat(1), bench.deliver_all()
    assert bench.sent[0][2] == DOCUMENTED["table"]
    assert bench.table(0) == {3: ([1, 2], 2**53)}


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", DOCUMENTED["data"][:-1], msgpack.packb(7), msgpack.packb([2, 4, 0, 0, 1])],
)
def test_other_versions_and_broken_bytes_are_refused(payload):
    with pytest.raises(wire.WireError):
        wire.decode(payload)
