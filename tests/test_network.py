import networkx as nx
import numpy as np
import pytest

from p2p_recon.errors import InputError
from p2p_recon.files import bundled_folder
from p2p_recon.network.edge_list import read_edge_list
from p2p_recon.network.link import Link
from p2p_recon.plan import plan_graph
from p2p_recon.scenario.schema import Network, Scenario
from p2p_recon.scenario.topology import GENERATOR_DEFAULTS


def graph_of(count, seed=0, **topology):
    return plan_graph(Scenario(seed=seed, clients={"count": count}, topology=topology))[1]


def test_messages_queue_for_the_bandwidth_and_then_take_the_latency():
    link = Link(Network(latency="20ms", bandwidth="1Mbit/s"), 0, 0, 1)
    assert link.transmit(0, 1250) == [30_000]
    assert link.transmit(5_000, 1250) == [40_000]
    assert link.transmit(100_000, 125) == [121_000]


def test_loss_repeats_and_jitter_come_at_their_rates():
    link = Link(Network(loss=0.3, repeat=0.1, jitter="10ms", bandwidth="1000Gbit/s"), 0, 0, 1)
    copies = [copy for _ in range(20_000) for copy in link.transmit(0, 0)]
    arrivals = [copy for copy in copies if copy is not None]
    assert len(copies) / 20_000 == pytest.approx(1.1, abs=0.01)
    assert len(arrivals) / len(copies) == pytest.approx(0.7, abs=0.01)
    assert np.percentile(arrivals, [0, 50, 100]) == pytest.approx([20_000, 25_000, 30_000], abs=200)


@pytest.mark.parametrize("generator", GENERATOR_DEFAULTS)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 12])
def test_every_generator_gives_a_simple_graph_of_the_clients(generator, count):
    graph = graph_of(count, generator=generator)
    assert sorted(graph) == list(range(count))
    assert not nx.number_of_selfloops(graph)


def test_generators_have_their_shapes_and_follow_the_seed():
    assert nx.is_isomorphic(graph_of(7, generator="cycle_graph"), nx.cycle_graph(7))
    assert graph_of(7, generator="star").degree[0] == 6
    assert {degree for _, degree in graph_of(10, generator="random_regular", d=3).degree} == {3}
    assert {degree for _, degree in graph_of(100, generator="random_regular", d=95).degree} == {95}
    assert graph_of(30).edges == graph_of(30).edges != graph_of(30, seed=1).edges


@pytest.mark.parametrize(
    ("count", "topology", "message"),
    [
        (5, {"generator": "random_regular", "d": 3}, "must be even"),
        (5000, {"generator": "complete"}, "over the limit"),
        (5, {"file": str(bundled_folder("topologies") / "ladder.edges")}, "is 5, but .* has 8"),
    ],
)
def test_an_impossible_graph_is_refused(count, topology, message):
    with pytest.raises(InputError, match=message):
        graph_of(count, **topology)


@pytest.mark.parametrize("topology", [{"generator": "ring"}, {"file": "unread.edges"}])
def test_central_ignores_the_topology(topology):
    scenario = Scenario(clients={"count": 6}, topology=topology, gossip={"protocol": "central"})
    assert sorted(map(sorted, plan_graph(scenario)[1].edges)) == [
        [client, 6] for client in range(6)
    ]


@pytest.mark.parametrize(
    "text",
    ["0 1\n1 2", "\ufeff# a path\r\n0,1\r\n\r\n1, 2 # last\r\n", '"0";"1"\r1\t2\r2.0 1.000e+00'],
)
def test_an_edge_list_however_it_is_saved(tmp_path, text):
    (tmp_path / "a.edges").write_bytes(text.encode())
    assert sorted(read_edge_list(tmp_path / "a.edges").edges) == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target\n0,1", "line 1: expected two client numbers"),
        ("0,1\n#N/A,2", "line 2: expected two client numbers"),
        ("0 1 0.5", "line 1: expected two client numbers"),
        ("1 2\n2 3", "0 has no link"),
        ("0 1\n1 1", "line 2: client 1 is linked to itself"),
        ("0 99999", "over the limit"),
        ("# none", "holds no links"),
    ],
)
def test_a_doubtful_edge_list_is_refused(tmp_path, text, message):
    (tmp_path / "a.edges").write_text(text)
    with pytest.raises(InputError, match=message):
        read_edge_list(tmp_path / "a.edges")
