"""`central` takes sightings back, forgets old ones, and lets newer means replace older ones."""

import msgpack
import numpy as np
import pytest
from bench import Bench

from p2p_recon import Prototypes, Retraction
from p2p_recon.families.prototypes.revisable.aggregator import RevisableAggregator
from p2p_recon.families.prototypes.revisable.central import RevisableClient

A, B, C, D = (0, 1, [2, 0]), (0, 2, [4, 0]), (0, 3, [12, 0]), (0, 4, [20, 0])
HUB = 3


def star(**settings):
    kinds = [RevisableClient] * HUB + [RevisableAggregator]
    return Bench(kinds, [(each, HUB) for each in range(HUB)], host_cache={}, **settings)


def tables(bench):
    bench.settle()
    return [bench.table(address) for address in range(HUB + 1)]


def test_a_shared_example_counts_once_and_outlives_one_witness():
    bench = star()
    bench.see(0, [A, B]), bench.see(1, [B, C, D])
    assert tables(bench) == [{0: ([9.5, 0], 4)}] * 4
    bench.restart(1)
    bench.tell(2, Retraction(bench.now_us, client=0))
    assert tables(bench) == [{0: ([12, 0], 3)}] * 4
    assert all(bench.peers[to].is_sound(payload) for _, to, payload in bench.sent)


def test_no_state_keeps_a_withdrawn_vector_or_a_mean_that_held_it():
    bench, secret = star(), np.float32([1234.5, 77.25])
    bench.see(0, [A, (0, 9, secret), (1, 9, secret)]), bench.see(1, [B])
    bench.settle()
    traces = [secret, (secret + A[2]) / 2, bench.table(2)[0][0]]

    def holders():
        states = [msgpack.packb(peer.state()) for peer in bench.peers]
        return [any(np.float32(it).tobytes() in state for it in traces) for state in states]

    assert holders() == [True] * 4
    bench.tell(0, Retraction(bench.now_us, ids=(9,)))
    assert holders() == [False, True, True, True]
    bench.beat(0), bench.deliver_all()
    assert holders() == [False, True, True, False]
    assert tables(bench) == [{0: ([3, 0], 2)}] * 4
    assert holders() == [False] * 4


def test_a_table_that_was_on_its_way_does_not_undo_a_retraction():
    bench = star()
    bench.see(0, [A, B]), bench.see(1, [C])
    bench.beat(0), bench.beat(1), bench.deliver_all(), bench.beat(HUB)
    stale = list(bench.flying)
    bench.tell(0, Retraction(bench.now_us, client=0))
    bench.deliver_all()
    assert bench.table(0) == {}
    bench.settle()
    bench.flying += stale
    assert tables(bench) == [{0: ([12, 0], 1)}] * 4


def test_any_client_that_heard_of_a_withdrawal_tells_an_aggregator_that_restarts():
    bench = star()
    bench.see(0, [A, B]), bench.see(1, [C]), bench.settle()
    bench.set_link(0, HUB, up=False)
    bench.tell(2, Retraction(bench.now_us, client=0))
    bench.settle(), bench.restart(2), bench.restart(HUB), bench.settle()
    bench.set_link(0, HUB, up=True)
    assert tables(bench) == [{0: ([12, 0], 1)}] * 4


def test_means_replace_older_ones_and_a_round_makes_one_table():
    bench = star(classes=2**53)
    for value in (7, 3):
        bench.sent.clear()
        for client in range(HUB):
            label = 2**53 - 1 if value == 7 else 0
            bench.replace(client, Prototypes.of_rows({label: (np.array([value, client]), 1)}, 2))
        assert tables(bench) == [{label: ([value, 1], 3)}] * 4
        assert bench.kinds_sent().count(56) == HUB
        bench.restart(0), bench.settle()


@pytest.mark.parametrize(("wait_us", "left"), [(0, {0: ([3, 0], 2)}), (10**7, {})])
def test_a_client_that_is_cut_off_drops_a_class_that_has_wholly_expired(wait_us, left):
    bench = star(forget_after_us=10**7)
    bench.see(0, [A, B])
    bench.beat(0), bench.deliver_all(), bench.beat(HUB), bench.deliver_all()
    bench.peers[1].expire(bench.now_us + wait_us)
    assert bench.table(1) == left


def test_memory_is_bounded_on_an_endless_stream():
    bench, sizes = star(forget_after_us=200), []
    for turn in range(1, 201):
        bench.see(turn % HUB, [(turn % 4, turn + each, [turn, each]) for each in (0, 4, 1000)])
        if turn % 5 == 0:
            bench.tell(0, Retraction(bench.now_us, ids=(turn,)))
        for address in (*range(HUB), HUB):
            bench.timers.add(address)
            bench.beat(address)
            while bench.flying:
                bench.timers.clear(), bench.deliver()
        bench.timers.clear()
        if turn in (20, 200):
            sizes.append(np.array([len(msgpack.packb(peer.state())) for peer in bench.peers]))
    assert bench.table(1)
    assert sizes[1].sum() < 1.2 * sizes[0].sum()
