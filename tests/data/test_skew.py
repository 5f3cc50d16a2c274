from collections import Counter, defaultdict

import networkx as nx
import numpy as np
import pytest
from helpers import planned, save_blobs, small

from p2p_recon import InputError
from p2p_recon.network.regions import regions_of


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Twelve field classes of 100 training examples."""
    return save_blobs(tmp_path_factory.mktemp("data") / "many.npz", classes=15, rows=106)


def seen(source, **missions):
    """(client, class, row) of each observation."""
    scenario = small(source, clients={"count": 12}, topology="ring", missions={"reshare": 0})
    plan, labels = planned(scenario.replace(missions=missions)), np.load(source)["labels"]
    return [(at.client, labels[row], row) for at in plan.missions for row in at.rows.tolist()]


@pytest.mark.parametrize("skew", ["region", "dirichlet", "popularity"])
def test_every_example_is_still_seen_once(many, skew):
    assert sorted(row for *_, row in seen(many, skew=skew)) == sorted(at[2] for at in seen(many))


def test_a_class_is_seen_only_along_one_arc_of_a_ring(many):
    clients_of = defaultdict(set)
    for client, label, _ in seen(many, skew="region", reshare=0.3):
        clients_of[label].add(client)
    arcs = Counter(map(frozenset, clients_of.values()))
    assert list(arcs.values()) == [3] * 4
    assert all(len(at) == 3 and nx.is_connected(nx.cycle_graph(12).subgraph(at)) for at in arcs)


def test_a_star_has_the_missions_of_the_topology_that_it_replaces(many):
    scenario = small(many, clients={"count": 12}, missions={"skew": "region"})
    gossip, star = (
        planned(scenario.replace({"gossip.protocol": at})) for at in ("ledger", "central")
    )
    np.testing.assert_equal(star.missions, gossip.missions)
    with pytest.raises(InputError, match=r"missions\.regions: is 13"):
        planned(scenario.replace({"missions.regions": 13}))


def test_regions_cover_a_graph_in_pieces_too():
    graph = nx.disjoint_union_all([nx.path_graph(8), nx.path_graph(2), nx.empty_graph(3)])
    assert set(regions_of(graph, 2)) == {0, 1}
    assert len(regions_of(graph, 2)) == 13


@pytest.mark.parametrize(("alpha", "expected"), [(0.01, 0.9), (0.5, 0.214), (1000, 1 / 12)])
def test_two_examples_of_a_class_share_a_client_as_often_as_alpha_says(many, alpha, expected):
    """That chance is (α + 1) ÷ (12 α + 1)."""
    counts = Counter(at[:2] for at in seen(many, skew="dirichlet", alpha=alpha))
    assert sum((n / 100) ** 2 for n in counts.values()) / 12 == pytest.approx(expected, rel=0.2)


def test_popular_classes_come_sooner_and_some_images_go_viral(many):
    even, popular = (seen(many, skew=at, reshare=0.5, zipf=1.5) for at in ("none", "popularity"))
    for column, span in ((1, slice(300)), (2, slice(None))):
        tops = [max(Counter(at[column] for at in each[span]).values()) for each in (even, popular)]
        assert tops[1] > 2 * tops[0]
    assert len(popular) == pytest.approx(2 * 1200, rel=0.1)
