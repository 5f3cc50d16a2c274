from collections import Counter

import networkx as nx
import numpy as np
import pytest
from bench import Bench, Kind
from helpers import assert_holds, in_domains, sightings, small

import p2p_recon
from p2p_recon.families.prototypes.baselines import AveragePeer, PushSumPeer
from p2p_recon.families.prototypes.flood import FloodPeer

EXCHANGES = ["push", "pull", "both"]


def pair(kind):
    """One example of 0 at client 0, and three of 8 at client 1, which then speaks."""
    bench = Bench([kind] * 2, [(0, 1)])
    bench.see(0, [(0, 1, [0, 0])])
    bench.see(1, [(0, example, [8, 8]) for example in (2, 3, 4)])
    bench.beat(1), bench.deliver_all()
    return bench.table(0)[0], bench.table(1)[0]


def test_average_weighs_by_age_and_keeps_the_greater():
    assert pair(AveragePeer) == (([6, 6], 3), ([8, 8], 3))


def test_push_sum_gives_half_its_weight_away():
    (mean, _), (kept, _) = pair(PushSumPeer)
    assert (mean, kept) == (pytest.approx([8 * 1.5 / 2.5] * 2), [8, 8])


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_push_sum_tends_to_the_pooled_means_and_average_does_not(blobs, exchange):
    def error(protocol):
        gossip, runtime = {"protocol": protocol, "exchange": exchange}, {"until": "150s"}
        scenario = small(blobs, gossip=gossip, missions={"reshare": 0}, runtime=runtime)
        return p2p_recon.run(scenario).summary["exact"]["largest_mean_error"]

    assert error("push-sum") < 1e-5
    assert error("average") > 0.01


def test_push_sum_forgets_no_class_when_nobody_answers():
    bench = Bench([PushSumPeer] * 2, [(0, 1)])
    bench.see(0, [(0, 1, [3, 4])])
    for _ in range(1200):
        bench.beat(0)
    bench.deliver(-1)
    assert bench.table(0) == bench.table(1) == {0: ([3, 4], 1)}


@pytest.mark.parametrize(("exchange", "loss"), [("push", 0), ("pull", 0.3), ("both", 0.3)])
def test_flood_is_exact_under_reshares_and_a_pull_mends_its_losses(blobs, exchange, loss):
    gossip = {"protocol": "flood", "exchange": exchange}
    scenario = small(blobs, gossip=gossip, network={"loss": loss}, runtime={"until": "150s"})
    result = p2p_recon.run(scenario.replace(topology=nx.cycle_graph(6)))
    for client in range(6):
        assert_holds(result, client, {(label, row) for *_, label, row in sightings(result)}, blobs)
    assert result.summary["settled"] == (exchange == "push")


def test_flood_pays_a_duplicate_on_all_but_a_tree_of_its_links(blobs):
    changes = {"missions": {"reshare": 0, "count": 1}, "topology": nx.petersen_graph()}
    summary = p2p_recon.run(small(blobs, gossip={"protocol": "flood"}, **changes)).summary
    entries, sends = summary["counters"]["contributions"], 2 * 15 - 9
    assert summary["bytes_by_content"]["vectors"] == entries * sends * 32
    assert summary["bytes_by_content"]["ids"] == entries * sends * 16
    assert summary["bytes_by_use"]["duplicate"] == entries * (sends - 9) * 48


@pytest.mark.parametrize("kind", [AveragePeer, PushSumPeer])
@pytest.mark.parametrize(("fanout", "picked"), [("auto", 1), (3, 3), (9, 5), ("all", 5)])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_a_beat_reaches_the_fan_out(kind, fanout, picked, exchange):
    bench = Bench([kind] * 6, [(0, at) for at in range(1, 6)], fanout=fanout, exchange=exchange)
    bench.see(0, [(0, 1, [1, 2])])
    bench.beat(0)
    pulls = sum(sent == Kind.PULL for sent in bench.kinds_sent())
    assert len({to for _, to, _ in bench.sent}) == picked
    assert (len(bench.sent) - pulls, pulls) == {
        "push": (picked, 0),
        "pull": (0, picked),
        "both": (picked, picked),
    }[exchange]


def test_flood_relays_to_its_fan_out_and_never_back():
    bench = Bench([FloodPeer] * 6, [(0, at) for at in range(1, 6)], fanout=2)
    bench.see(1, [(0, 1, [1, 2])])
    bench.settle()
    assert Counter(sender for sender, _, _ in bench.sent) == {1: 1, 0: 2}
    assert [to for _, to, _ in bench.sent].count(1) == 0


def test_with_a_threshold_a_table_holds_only_what_has_grown():
    bench = Bench([AveragePeer] * 2, [(0, 1)], growth=0.5)
    bench.see(0, [(label, example, [0, 0]) for label in (0, 1) for example in range(4)])
    bench.settle()
    bench.see(0, [(0, 7, [1, 1]), *((1, example, [1, 1]) for example in (7, 8, 9))])
    bench.settle()
    assert {label: count for label, (_, count) in bench.table(1).items()} == {0: 4, 1: 7}


def test_with_a_threshold_a_neighbour_that_forgot_is_told_again():
    bench = Bench([AveragePeer] * 2, [(0, 1)], growth=0.5)
    bench.see(0, [(0, 1, [1, 2])])
    bench.settle()
    bench.set_link(0, 1, up=False), bench.restart(1), bench.set_link(0, 1, up=True)
    bench.settle()
    assert bench.table(1) == {0: ([1, 2], 1)}


def test_central_sends_a_class_once_it_has_grown(blobs):
    gossip, missions = {"protocol": "central", "growth": "100%"}, {"reshare": 0, "every": "1min"}
    result = p2p_recon.run(small(blobs, gossip=gossip, missions=missions))
    assert set(result.prototypes["counts"].flat) == {16}  # 2, 4, 8 and 16, of 30.


@pytest.mark.parametrize("protocol", ["average", "push-sum", "flood", "central", "thrifty"])
def test_a_protocol_that_paces_itself_still_has_bytes_for_late_news(blobs, protocol):
    gossip = {"protocol": protocol, "codec": "int8", "budget": "40 floors"}
    result = p2p_recon.run(small(blobs, gossip=gossip, missions={"reshare": 0, "every": "8s"}))
    spent = np.interp([20, 40], result.metrics["time"], result.metrics["bytes_per_client"])
    assert 0 < spent[0] < spent[1]
    assert (result.prototypes["counts"] > 0).all()


@pytest.mark.parametrize(
    "protocol", ["average", "push-sum", "flood", "central", "thrifty", "naive"]
)
def test_a_peer_restored_from_its_state_does_as_the_object_would(blobs, monkeypatch, protocol):
    gossip = {"protocol": protocol, "codec": "int4", "budget": "50 floors", "exchange": "both"}
    churn = {"kind": "churn", "share": 0.2, "downtime": "1s", "memory": "kept"}
    faults = [churn, *([churn | {"clients": "aggregator"}] if protocol == "central" else [])]
    scenario = small(
        blobs, gossip=gossip, faults=faults, network={"loss": 0.1}, runtime={"until": "60s"}
    )
    restored = p2p_recon.run(scenario)
    monkeypatch.setattr(
        "p2p_recon.engine.slot.PeerSlot.stop", lambda slot, **_: setattr(slot, "is_running", False)
    )
    kept = p2p_recon.run(scenario)
    assert restored.summary["fingerprint"] == kept.summary["fingerprint"]
    assert restored.prototypes["means"].tolist() == kept.prototypes["means"].tolist()


def test_push_sum_takes_a_repeated_model_once(shifted):
    clean = in_domains(shifted, "fedavg", gossip={"protocol": "push-sum"})
    repeated = p2p_recon.run(clean.replace(network={"repeat": 0.5})).summary
    assert repeated["messages"]["repeated"]
    assert repeated["cross_entropy"] == p2p_recon.run(clean).summary["cross_entropy"]
