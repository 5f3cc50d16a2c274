"""Headers, cut messages, retries and broadcast, against what can be worked out by hand."""

import math
from dataclasses import dataclass

import networkx as nx
import pytest
from helpers import assert_balanced, small
from hypothesis import given
from hypothesis import strategies as st
from interruptions import always_rolling_back, lasting

from p2p_recon import InputError, Peer, Prototypes, Scenario, check_protocol, open_run, run
from p2p_recon.core.packets import Packets

ARRIVALS = []


class Talker(Peer):
    """Client 0 sends some messages at the start, and everyone notes what arrives."""

    @dataclass
    class Options:
        size: int = 250
        count: int = 1
        to_all: bool = False

    def on_link_up(self, step, neighbour):
        if self.setup.address == 0 and neighbour == max(step.links):
            step.set_timer(0)

    def on_timer(self, step, tag):
        size, count, to_all = vars(self.setup.options).values()
        for _ in range(count):
            if to_all:
                step.broadcast(bytes(size), vectors=size)
            for neighbour in () if to_all else step.links:
                step.send(neighbour, bytes(size), vectors=size)

    def on_message(self, step, sender, payload):
        ARRIVALS.append((self.setup.address, step.now_us))

    def prototypes(self):
        return Prototypes.of_rows({}, self.setup.dimension)


def talk(blobs, network, graph=None, budget=None, **options):
    """A byte takes a millisecond to leave, and a second to arrive."""
    ARRIVALS.clear()
    result = run(
        small(
            blobs,
            topology=graph or nx.path_graph(2),
            network={"bandwidth": "8kbit/s", "latency": "1s", **network},
            gossip={"protocol": Talker, "options": options, "budget": budget},
            runtime={"until": "10h"},
        )
    )
    summary = result.summary
    assert_balanced(summary)
    assert summary["bytes"]["sent"] == sum(summary["bytes_by_content"].values())
    assert (
        summary["bytes"]["sent"] == result.links["bytes_sent"].sum() == result.metrics["bytes"][-1]
    )
    return summary


def test_each_packet_pays_its_header_in_bytes_and_in_time(blobs):
    summary = talk(blobs, {"header": 20, "mtu": "120B"}, count=2)
    assert ARRIVALS == [(1, 1_310_000), (1, 1_620_000)]
    assert summary["bytes_by_content"] == {
        "vectors": 500,
        "ids": 0,
        "control": 0,
        "headers": 120,
        "retries": 0,
    }
    assert summary["packets"] == {"sent": 6, "retries": 0}


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_packets_are_lost_and_tried_again_one_by_one(blobs, retries):
    network = {"header": 10, "mtu": 60, "loss": 0.3, "retries": retries}
    summary = talk(blobs, network, count=2000)
    assert len(ARRIVALS) / 2000 == pytest.approx((1 - 0.3 ** (1 + retries)) ** 5, abs=0.03)
    tries = sum(0.3**earlier for earlier in range(1 + retries))
    assert summary["bytes"]["sent"] == pytest.approx(2000 * 300 * tries, rel=0.02)
    assert summary["bytes"]["sent"] == 60 * summary["packets"]["sent"]
    assert ARRIVALS[-1][1] == pytest.approx(1e6 + 1e3 * summary["bytes"]["sent"], rel=0.02)


def test_headers_and_retries_count_against_a_budget(blobs):
    summary = talk(blobs, {"header": 50}, budget=899, count=3)
    assert (summary["bytes"]["sent"], summary["budget"]["withheld_bytes"]) == (600, 300)
    summary = talk(blobs, {"header": 50, "loss": 1, "retries": 9}, budget=1000)
    assert summary["packets"] == {"sent": 3, "retries": 2}
    talk(blobs, {"header": 50}, budget="100B/s", count=2)
    assert ARRIVALS == [(1, 4_300_000), (1, 7_300_000)]


def test_a_broadcast_is_paid_once_and_goes_at_the_slowest_links_rate(blobs):
    star = nx.star_graph(3)
    star.edges[0, 2]["bandwidth"] = 4000
    summary = talk(blobs, {"broadcast": True, "header": 50}, star, budget=300, to_all=True)
    assert sorted(ARRIVALS) == [(at, 1_600_000) for at in (1, 2, 3)]
    assert (summary["messages"]["sent"], summary["bytes"]["sent"]) == (1, 300)
    assert talk(blobs, {"header": 50}, star, to_all=True)["bytes"]["sent"] == 900


def test_a_radio_sends_one_thing_at_a_time(blobs):
    talk(blobs, {"broadcast": True}, nx.star_graph(3))
    assert sorted(ARRIVALS) == [(1, 1_278_000), (2, 1_556_000), (3, 1_834_000)]


def test_a_broadcast_is_lost_for_each_neighbour_on_its_own_and_never_tried_again(blobs):
    network = {"broadcast": True, "loss": 0.5, "retries": 5}
    summary = talk(blobs, network, nx.star_graph(2), to_all=True, count=2000)
    one, other = ({time for at, time in ARRIVALS if at == client} for client in (1, 2))
    assert [len(one), len(other), len(one & other)] == pytest.approx([1000, 1000, 500], abs=70)
    assert summary["bytes"]["sent"] == 2000 * (250 + 28)


@given(st.integers(0, 50), st.none() | st.integers(51, 200), st.integers(1, 2000))
def test_the_room_in_some_bytes_is_the_largest_payload_that_they_pay_for(header, mtu, size):
    packets = Packets(header, mtu)
    assert max(packets.sizes(size)) <= (mtu or math.inf)
    assert sum(each - header for each in packets.sizes(size)) == size
    assert packets.cost(packets.room(size) + 1) > size
    assert not packets.room(size) or packets.cost(packets.room(size)) <= size


def test_an_mtu_with_no_room_is_refused():
    with pytest.raises(InputError, match=r"network\.mtu: must be more than the 28"):
        Scenario(network={"header": 28, "mtu": 28})


RADIO = {"header": 28, "mtu": 120, "retries": 2, "broadcast": True, "loss": 0.1, "repeat": 0.1}


@pytest.mark.parametrize("protocol", ["thrifty", "flood", "ledger", "central", "average"])
@pytest.mark.parametrize("budget", ["1500B", "40B/s"])
def test_a_radio_run_keeps_its_budget_and_is_the_same_however_it_is_run(
    blobs, tmp_path, protocol, budget
):
    gossip = {"protocol": protocol, "budget": budget}
    scenario = small(blobs, network=RADIO, gossip=gossip, runtime={"until": "2min"})
    whole = run(scenario).summary
    assert_balanced(whole)
    assert whole["budget"]["most_sent"] <= whole["budget"]["allowed"]
    assert whole["bytes_by_content"]["vectors"] > 0 < whole["bytes_by_use"]["useful"]
    with always_rolling_back(400):
        rolled = run(scenario.replace({"runtime.actors": 3}), out=tmp_path / "run").summary
    assert rolled["recoveries"]["rollbacks"]
    assert lasting(rolled) == lasting(whole)


@pytest.mark.parametrize("protocol", ["thrifty", "ledger", "central"])
def test_a_protocol_passes_the_fault_check_with_packets(protocol):
    assert check_protocol(protocol, 60, packets=True)["seeds"] == 60


def test_thrifty_holds_news_to_save_packets_and_broadcast_saves_more(blobs):
    fleet = {"clients.count": 20, "topology.generator": "random_regular", "missions.reshare": 0}
    base = small(blobs, network={"header": 28}).replace(fleet | {"gossip.protocol": "thrifty"})
    hasty, patient, radio = (
        run(base.replace({"gossip.growth": 1, "gossip.options.hold": 0.2} | keys)).summary
        for keys in ({"gossip.options.hold": 0}, {}, {"network.broadcast": True})
    )
    assert (
        hasty["messages"]["sent"]
        > 1.3 * patient["messages"]["sent"]
        > 2 * radio["messages"]["sent"]
    )
    assert hasty["bytes"]["sent"] > patient["bytes"]["sent"] > radio["bytes"]["sent"]
    assert all(each["regret"] < each["isolated_regret"] / 4 for each in (patient, radio))


def test_flood_with_broadcast_sends_each_entry_once_a_client(blobs):
    base = small(blobs, topology=nx.complete_graph(5), missions={"reshare": 0})
    plain, radio = (
        run(base.replace({"gossip.protocol": "flood", "network.broadcast": each})).summary
        for each in (False, True)
    )
    assert radio["exact"]["means"]
    # An entry goes out on 4 links from its maker, and on 3 from each of the others.
    assert radio["bytes_by_content"]["vectors"] * 16 == plain["bytes_by_content"]["vectors"] * 5


CONTACTS = """source,target,start,end,latency_ms,bandwidth_bps,loss
0,1,0,10,1000,8000,0
1,0,20,30,10,4000,0
0,1,30,40,500,80000,0
0,1,50,60,500,80000,1
"""


class Clockwork(Talker):
    def on_link_up(self, step, neighbour):
        for seconds in (1, 21, 31, 51) if self.setup.address == step.now_us == 0 else ():
            step.set_timer(seconds * 1_000_000)


@pytest.mark.parametrize("network", [{"header": 0}, {"header": 0, "mtu": 100}])
def test_each_contact_has_its_own_latency_bandwidth_and_loss(blobs, tmp_path, network):
    def arrivals(scenario, **arguments):
        ARRIVALS.clear()
        result = run(scenario, **arguments)
        return [time_us / 1e6 for _, time_us in ARRIVALS], result

    (tmp_path / "trace.csv").write_text(CONTACTS)
    own = small(blobs, topology=tmp_path / "trace.csv", network=network)
    own, wanted = own.replace({"gossip.protocol": Clockwork}), [2.25, 21.51, 31.525]
    times, result = arrivals(own.replace({"topology.per_contact": False}))
    assert times == [1.035, 21.035, 31.035, 51.035]
    assert "kept the best" in str(result.summary["notes"])
    assert arrivals(own.replace({"runtime.actors": 2}), out=tmp_path / "run")[0] == wanted
    assert arrivals(own.replace(topology=tmp_path / "run/graph.json"))[0] == wanted
    assert open_run(tmp_path / "run").graph.edges[0, 1]["changes"][1]["latency"] == 0.01


def test_a_graph_from_python_with_values_for_each_contact_repeats_from_its_folder(blobs, tmp_path):
    graph = nx.MultiGraph()
    graph.add_edge(0, 1, contacts=[(0, 5)], bandwidth=300)
    graph.add_edge(0, 1, contacts=[(5, None)], bandwidth=9600, loss=0.1)
    best = small(blobs, topology=graph).replace({"topology.per_contact": False})
    own = run(small(blobs, topology=graph), out=tmp_path / "run").summary
    assert run(tmp_path / "run/scenario.yaml").summary["fingerprint"] == own["fingerprint"]
    assert run(best).summary["fingerprint"] != own["fingerprint"]
