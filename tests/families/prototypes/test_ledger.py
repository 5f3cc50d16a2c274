"""The ledger's rules, one at a time."""

from bench import Bench, Kind

from p2p_recon.families.prototypes.ledger import LedgerPeer

A, B, C = (0, 1, [2, 0]), (0, 2, [4, 0]), (0, 3, [12, 0])


def ledger_bench(*links):
    return Bench([LedgerPeer] * (max(map(max, links)) + 1), links)


def unpatched_overlap():
    """Three clients in a line. Both ends claim B, and only the middle one knows it yet."""
    bench = ledger_bench((0, 1), (1, 2))
    bench.see(0, [A, B])
    bench.see(2, [B, C])
    bench.beat(0), bench.beat(2), bench.deliver_all()
    return bench


def test_one_exchange_is_four_messages_and_then_silence():
    bench = ledger_bench((0, 1))
    assert not bench.timers
    bench.see(0, [A, B])
    bench.settle()
    assert bench.kinds_sent() == [Kind.OFFER, Kind.WANT, Kind.DATA, Kind.ACK]
    assert bench.table(1) == {0: ([3, 0], 2)}


def test_the_worked_example_of_the_docs():
    bench = unpatched_overlap()
    assert bench.table(1) == {0: ([5.5, 0], 3)}
    bench.settle()
    assert [bench.table(client) for client in range(3)] == [{0: ([6, 0], 3)}] * 3


def test_an_example_known_through_gossip_is_not_claimed_again():
    bench = ledger_bench((0, 1))
    bench.see(0, [A, B])
    bench.settle()
    bench.see(1, [B, C, C])
    bench.settle()
    assert bench.table(0) == {0: ([6, 0], 3)}
    assert [peer.counters()["patches"] for peer in bench.peers] == [0, 0]


def test_one_image_under_two_labels_is_two_examples():
    bench = ledger_bench((0, 1))
    bench.see(0, [(0, 7, [1, 1])])
    bench.see(1, [(1, 7, [1, 1])])
    bench.settle()
    assert bench.table(0) == {0: ([1, 1], 1), 1: ([1, 1], 1)}


def test_news_offered_by_two_neighbours_at_once_is_fetched_once():
    bench = ledger_bench((0, 1), (0, 2), (1, 3), (2, 3))
    bench.see(0, [A])
    bench.settle()
    assert bench.kinds_sent().count(Kind.DATA) == 3
    assert bench.table(3) == {0: ([2, 0], 1)}


def test_wants_that_crossed_the_data_are_not_served_again():
    bench = ledger_bench((0, 1))
    bench.see(0, [A])
    bench.beat(0), bench.beat(0), bench.beat(0)
    bench.settle()
    assert bench.kinds_sent().count(Kind.WANT) == 3
    assert bench.kinds_sent().count(Kind.DATA) == 1


def test_an_unanswered_offer_backs_off():
    bench = ledger_bench((0, 1))
    bench.see(0, [A])
    asked_at = []
    for beat in range(30):
        bench.beat(0)
        asked_at += [beat] * len(bench.flying)
        bench.flying.clear()
    assert asked_at == [0, 1, 2, 3, 5, 9, 17, 25]


def test_a_restarted_client_gets_everything_back_and_reuses_no_key():
    bench = ledger_bench((0, 1))
    bench.see(0, [A, B])
    bench.settle()
    bench.restart(0)
    bench.see(0, [C])
    bench.settle()
    assert bench.table(0) == bench.table(1) == {0: ([6, 0], 3)}


def test_only_the_count_is_exact_when_no_holder_is_left_to_patch():
    bench = unpatched_overlap()
    bench.restart(0), bench.restart(2)
    bench.settle()
    assert [bench.table(client) for client in range(3)] == [{0: ([5.5, 0], 3)}] * 3


def test_a_client_that_sees_the_example_later_patches_it():
    bench = unpatched_overlap()
    bench.restart(0), bench.restart(2)
    bench.see(1, [B])
    bench.settle()
    assert [bench.table(client) for client in range(3)] == [{0: ([6, 0], 3)}] * 3


def test_a_restarted_client_with_no_news_still_gets_everything_back():
    bench = ledger_bench((0, 1))
    bench.see(0, [A])
    bench.settle()
    bench.restart(1)
    bench.settle()
    assert bench.table(1) == {0: ([2, 0], 1)}


def test_news_expected_from_a_neighbour_that_leaves_comes_from_another():
    bench = ledger_bench((0, 1), (0, 2), (1, 2))
    bench.see(0, [A])
    bench.beat(0)
    bench.deliver(1), bench.flying.pop()  # Client 2 wants the news from 0, and the want is lost.
    bench.deliver_all()
    bench.beat(1), bench.deliver_all()
    bench.set_link(0, 2, up=False)
    bench.settle()
    assert bench.table(2) == {0: ([2, 0], 1)}
