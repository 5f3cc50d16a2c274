"""Seeded runs with loss, repeats, reordering, partitions and overlapping batches.

The checker keeps its own account of who holds what, from the missions and the delivered bytes.
"""

import io
import random
import struct
from collections import Counter

import msgpack
import networkx as nx
import numpy as np
import pytest
from bench import CLASSES, DIMENSION, Bench, Kind

from p2p_recon.families.prototypes import reconciliation
from p2p_recon.families.prototypes.baselines import NaivePeer
from p2p_recon.families.prototypes.central import Aggregator, CentralClient
from p2p_recon.families.prototypes.isolated import IsolatedPeer
from p2p_recon.families.prototypes.ledger import LedgerPeer

EXAMPLES = 14
EMBEDDINGS = (
    np.random.default_rng(0).normal(3, 1, (CLASSES, EXAMPLES, DIMENSION)).astype(np.float32)
)


def example_id(index):
    """The same ids recur in every class, and use all 64 bits."""
    return 2**64 - 1 - index


def contributions_in(keys, bodies):
    entries = zip(struct.iter_unpack("<q", keys), msgpack.Unpacker(io.BytesIO(bodies)), strict=True)
    for (key,), body in entries:
        yield from zip(body[::3], body[1::3], strict=True) if key >= 0 else ()


class Chaos:
    def __init__(self, kind, seed, *, restarts=False, reloads=False):
        self.rng = rng = random.Random(seed)
        self.clients = clients = rng.randint(2, 6)
        kinds = [kind] * clients
        if kind is CentralClient:
            kinds.append(Aggregator)
            self.links = [(client, clients) for client in range(clients)]
        else:
            graph = nx.compose(nx.path_graph(clients), nx.gnp_random_graph(clients, 0.4, seed))
            self.links = list(graph.edges)
        self.bench = Bench(kinds, self.links)
        self.held = [set() for _ in kinds]
        self.reloads = reloads
        self.actions = {
            self.mission: 2,
            self.beat: 6,
            self.deliver: 16,
            self.lose: rng.uniform(0, 12),
            self.repeat: rng.uniform(0, 4),
            self.flip_link: 0.5,
            self.restart: 0.3 * restarts,
        }

    def play(self, events=300):
        for number in range(events):
            self.rng.choices(list(self.actions), self.actions.values())[0]()
            if self.reloads:
                self.bench.reload(number % len(self.held))
            yield

    def heal(self):
        for link in self.links:
            self.bench.set_link(*link, up=True)
        for _ in range(5000):
            if not self.bench.flying and not self.bench.timers:
                return
            (self.deliver if self.bench.flying else self.beat)()
            yield
        raise AssertionError("the peers never fell silent")

    def mission(self):
        rng = self.rng
        client = rng.randrange(self.clients)
        drawn = [
            (rng.randrange(CLASSES), rng.randrange(EXAMPLES)) for _ in range(rng.randint(1, 9))
        ]
        self.held[client] |= set(drawn)
        self.bench.see(client, [(c, example_id(i), EMBEDDINGS[c, i]) for c, i in drawn])

    def beat(self):
        if self.bench.timers:
            self.bench.beat(self.rng.choice(sorted(self.bench.timers)))

    def deliver(self):
        flying = self.bench.flying
        if flying and (message := self.bench.deliver(self.rng.randrange(len(flying)))):
            sender, receiver, payload = message
            _, kind, *fields = msgpack.unpackb(payload)
            lives = [self.bench.peers[address].setup.incarnation for address in (sender, receiver)]
            if kind == Kind.DATA and fields[:2] == lives:
                for label, ids in contributions_in(*fields[2:]):
                    indices = (example_id(value) for (value,) in struct.iter_unpack("<Q", ids))
                    self.held[receiver] |= {(label, index) for index in indices}

    def lose(self):
        if self.bench.flying:
            self.bench.flying.pop(self.rng.randrange(len(self.bench.flying)))

    def repeat(self):
        if self.bench.flying:
            self.bench.flying.append(self.rng.choice(self.bench.flying))

    def flip_link(self):
        self.bench.set_link(*self.rng.choice(self.links), up=self.rng.random() < 0.6)

    def restart(self):
        client = self.rng.randrange(self.clients)
        self.bench.restart(client)
        self.held[client] = set()

    def counts(self, address):
        return {label: count for label, (_, count) in self.bench.table(address).items()}

    def pooled(self):
        return set().union(*self.held)

    def assert_holds(self, address, examples):
        assert self.counts(address) == counts_of(examples)
        for label, (mean, _) in self.bench.table(address).items():
            plain = EMBEDDINGS[label, [i for c, i in examples if c == label]].mean(0, dtype=float)
            assert np.linalg.norm(mean - plain) <= 1e-5 * np.linalg.norm(plain)


def counts_of(examples):
    return dict(Counter(label for label, _ in examples))


@pytest.mark.parametrize("seed", range(150))
def test_ledger_counts_what_it_holds_after_every_event_and_settles_on_pooled(seed, monkeypatch):
    monkeypatch.setattr(reconciliation, "MAX_OFFER", [1024, 5][seed % 2])
    chaos = Chaos(LedgerPeer, seed)
    for phase in (chaos.play(), chaos.heal()):
        for _ in phase:
            for client in range(chaos.clients):
                assert chaos.counts(client) == counts_of(chaos.held[client])
    for client in range(chaos.clients):
        chaos.assert_holds(client, chaos.pooled())


def test_the_chaos_makes_overlapping_claims():
    """Otherwise the test above would pass without a single patch."""
    patched = 0
    for seed in range(10):
        chaos = Chaos(LedgerPeer, seed)
        list(chaos.play()), list(chaos.heal())
        patched += any(peer.counters()["patches"] for peer in chaos.bench.peers)
    assert patched >= 9


@pytest.mark.parametrize("seed", range(100))
def test_ledger_with_restarts_agrees_on_the_counts_of_all_that_survived(seed):
    chaos = Chaos(LedgerPeer, seed, restarts=True)
    list(chaos.play())
    survived = chaos.pooled()
    list(chaos.heal())
    tables = [chaos.bench.table(client) for client in range(chaos.clients)]
    assert all(table == tables[0] for table in tables)
    # Data from a peer's former life may still have been on its way, and adds to what survived.
    log = chaos.bench.peers[0].log
    held = {(c, i) for c, i in np.ndindex(CLASSES, EXAMPLES) if log.claims(c, example_id(i))}
    assert held >= survived
    assert chaos.counts(0) == counts_of(held)


@pytest.mark.parametrize("seed", range(60))
def test_central_never_overcounts_and_settles_on_pooled(seed):
    chaos = Chaos(CentralClient, seed)
    for phase in (chaos.play(), chaos.heal()):
        for _ in phase:
            limit = counts_of(chaos.pooled())
            for address in range(chaos.clients + 1):
                assert all(count <= limit[label] for label, count in chaos.counts(address).items())
    for address in range(chaos.clients + 1):
        chaos.assert_holds(address, chaos.pooled())


@pytest.mark.parametrize("seed", range(5))
def test_isolated_holds_its_own_distinct_examples_and_says_nothing(seed):
    chaos = Chaos(IsolatedPeer, seed)
    list(chaos.play())
    assert not chaos.bench.sent
    assert not chaos.bench.timers
    for client in range(chaos.clients):
        chaos.assert_holds(client, chaos.held[client])


@pytest.mark.parametrize("kind", [LedgerPeer, CentralClient, NaivePeer, IsolatedPeer])
@pytest.mark.parametrize("seed", range(8))
def test_a_peer_restored_from_its_state_carries_on_byte_for_byte(kind, seed):
    plain, reloaded = (
        Chaos(kind, seed, restarts=kind is LedgerPeer, reloads=reloads) for reloads in (False, True)
    )
    list(plain.play()), list(reloaded.play())
    assert reloaded.bench.sent == plain.bench.sent
    for address, peer in enumerate(plain.bench.peers):
        assert reloaded.bench.table(address) == plain.bench.table(address)
        assert reloaded.bench.peers[address].counters() == peer.counters()
