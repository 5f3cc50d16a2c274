"""The values that a file gives its links, by what a run's links then have at each time."""

import json
import math
import re
import shutil

import networkx as nx
import pytest
from helpers import CHECKOUT

from p2p_recon import InputError, Scenario, run
from p2p_recon.cli import main
from p2p_recon.engine.checkpoint import read_checkpoint

STORED = CHECKOUT / "tests/stored/0.2/links"


@pytest.fixture
def graph_of(tmp_path):
    def read(text, **keys):
        (path := tmp_path / "links.txt").write_text(text)
        return Scenario(topology={"file": path, **keys}).graph()

    return read


@pytest.fixture
def facts_of(tmp_path, capsys):
    def describe(text):
        (path := tmp_path / "links.txt").write_text(text)
        assert main(["topology", str(path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return describe


def over_time(edge, name):
    return [(each["start"], each.get(name)) for each in edge["changes"]]


PASSES = """
a contact +0 +60 4 9 5000
a contact +0 +60 9 4 5000
a contact +100 +400 4 9 2
a contact +100 +400 9 4 2
a range +0 +60 4 9 2
a range +100 +200 4 9 30
a range +200 +300 4 9 31
"""


def test_each_pass_of_an_ion_plan_has_its_own_rate_and_range(graph_of, facts_of):
    edge = graph_of(PASSES)[4][9]
    assert edge["contacts"] == [[0, 60], [100, 400]]
    assert over_time(edge, "latency") == [(0, 2), (100, 30), (200, 31), (300, None)]
    assert over_time(edge, "bandwidth") == [(0, 40_000), (100, 16), (200, 16), (300, 16)]
    facts = facts_of(PASSES)
    assert (facts["latency"]["max"], facts["bandwidth"]["min"]) == (31, 16)
    assert "no range covers" in facts["notes"][0]


@pytest.mark.parametrize(
    ("ranges", "there", "back"),
    [(["9 10 3"], 3, 3), (["10 9 3"], None, 3), (["10 9 5", "9 10 3"], 3, 5)],
)
def test_only_a_range_from_the_lower_node_implies_the_way_back(graph_of, ranges, there, back):
    plan = ["a contact +0 +60 9 10 1", "a contact +0 +60 10 9 1"]
    graph = graph_of("\n".join(plan + [f"a range +0 +60 {each}" for each in ranges]))
    assert (graph[9][10].get("latency"), graph[10][9].get("latency")) == (there, back)


@pytest.mark.parametrize(("first", "start"), [("+30", 30), ("2031/05/01-00:00:00", 0)])
def test_a_relative_reference_time_adds_to_the_last(graph_of, first, start):
    contact = "a contact +0 +5 1 2 1"
    graph = graph_of("\n".join([f"@ {first}", contact, "@ +20", contact, "@ +20", contact]))
    assert graph[1][2]["contacts"] == [[start + 20 * n, start + 20 * n + 5] for n in range(3)]


def test_a_hypothetical_contact_is_named_and_a_registered_node_is_kept(graph_of, facts_of):
    plan = "a contact -1 0 7 7 0\na contact +5 +60 1 2 1\na contact +30 0 1 3 0"
    graph = graph_of(plan)
    assert (list(graph), list(graph.edges(data="contacts"))) == ([1, 2, 7], [(1, 2, [[5, 60]])])
    assert facts_of(plan)["notes"] == ["left out the hypothetical contact from 1 to 3, line 3"]


def gexf(values):
    edge = f'<edge source="a" target="b"><attvalues>{values}</attvalues></edge>'
    nodes = '<node id="a"/><node id="b"/>'
    return f"<gexf><graph><nodes>{nodes}</nodes><edges>{edge}</edges></graph></gexf>"


CONTACTS = [(0, 10, 30), (10, 20, 5), (20, 30, None)]
IN_EACH_FORMAT = {
    "table": "source,target,start,end,latency_ms\na,b,0,10,30\nb,a,10,20,5\na,b,20,30,",
    "json": json.dumps(
        [{"from": "a", "to": "b", "contacts": [span], "latency_ms": ms} for *span, ms in CONTACTS]
    ),
    "gexf": gexf(
        '<attvalue for="latency_ms" value="30" start="0" end="10"/>'
        '<attvalue for="latency_ms" value="5" start="10" end="20"/>'
    ),
    "pajek": '*Vertices 2\n1 "a"\n2 "b"\n*Edges\n1 2 1 latency 30ms [0-9]\n'
    "1 2 1 latency 5ms [10-19]\n1 2 1 [20-*]",
}


@pytest.mark.parametrize("text", IN_EACH_FORMAT.values(), ids=IN_EACH_FORMAT)
def test_a_links_values_differ_by_contact_in_every_format(graph_of, text):
    assert over_time(graph_of(text)["a"]["b"], "latency") == [(0, 0.03), (10, 0.005), (20, None)]


def test_a_value_of_one_contact_is_not_given_to_another(graph_of):
    edge = graph_of("source,target,start,end,loss\na,b,0,10,50%\na,b,20,30,")["a"]["b"]
    assert over_time(edge, "loss") == [(0, 0.5), (20, None)]


def test_a_gexf_value_with_a_timestamp_holds_until_the_next(graph_of):
    values = "".join(f'<attvalue for="bw_bps" value="{n + 1}" timestamp="{n}"/>' for n in (4, 0))
    assert over_time(graph_of(gexf(values))["a"]["b"], "bandwidth") == [(0, 1), (4, 5)]


def test_a_pajek_link_is_up_in_its_time_steps_while_its_vertices_are_there(graph_of):
    text = '*Vertices 3\n1 "a" [0-*]\n2 "b" [2-20]\n3 "c"\n*Edges\n1 2 1 [1-3,7,9-*]\n1 3'
    graph = graph_of(text)
    assert graph["a"]["b"]["contacts"] == [[2, 4], [7, 8], [9, 21]]
    assert graph["a"]["c"]["contacts"] == [[0, None]]


PINGS = ";Graz;Cork;Bern\nGraz;0;41.5;18\nCork;41.5;0;33.25\nBern;18;33.25;0"
MARKET = "%%MatrixMarket matrix coordinate real symmetric\n3 3 3\n2 1 41.5\n3 1 18\n3 2 33.25"


@pytest.mark.parametrize("text", [PINGS, MARKET])
def test_a_matrix_of_measurements_is_read_or_refused(graph_of, facts_of, text):
    refusal = r"a run will be refused.*such as 41\.5.*`topology\.latency_unit: ms`"
    assert re.match(refusal, facts_of(text)["notes"][-1])
    latencies = nx.get_edge_attributes(graph_of(text, latency_unit="ms"), "latency")
    assert sorted(latencies.values()) == [0.018, 0.03325, 0.0415]
    speeds = nx.get_edge_attributes(graph_of(text, bandwidth_unit="kbit/s"), "bandwidth")
    assert sorted(speeds.values()) == [18_000, 33_250, 41_500]
    assert len(graph_of(text, attributes=False).edges) == 3


def test_each_way_of_a_matrix_keeps_its_value_and_a_negative_one_is_no_link(graph_of):
    graph = graph_of(",a,b,c\na,0,10,-1\nb,90,0,5\nc,-1,5,0", latency_unit="s")
    expected = {("a", "b"): 10, ("b", "a"): 90, ("b", "c"): 5, ("c", "b"): 5}
    assert nx.get_edge_attributes(graph, "latency") == expected


@pytest.mark.parametrize(
    "text",
    [
        ",a,b,c\na,0,7,0\nb,7,0,5\nc,0,5,0",
        "*Vertices 2\n*Edges\n1 2 7",
        "*Vertices 2\n*Matrix\n0 7\n7 0",
        gexf("").replace("<edge ", '<edge weight="7" '),
    ],
)
def test_weights_that_are_not_read_are_named(facts_of, text):
    assert any("weight" in note or "latency_unit" in note for note in facts_of(text)["notes"])


def test_degrees_are_not_taken_for_metres(graph_of):
    """A degree of latitude is 111.2 km, and one of longitude half of that at 60 degrees."""
    text = "time,id,x,y\n0,here,10,60\n0,east,10.002,60\n0,north,10,60.002"
    with pytest.raises(InputError, match=r"are x and y degrees.*topology\.coordinates"):
        graph_of(text, range="150m")
    graph = graph_of(text, range="150m", coordinates="degrees")
    assert list(graph.edges) == [("east", "here")]
    assert graph.nodes["east"]["pos"] == pytest.approx([111.2, 0], abs=0.1)
    assert graph.nodes["north"]["pos"] == pytest.approx([0, 222.4], abs=0.1)
    assert len(graph_of(text, range="150m", coordinates="metres").edges) == 3
    with pytest.raises(InputError, match="a latitude of up to 90"):
        graph_of(text.replace(",60", ",160"), range="150m", coordinates="degrees")


def test_degrees_on_both_sides_of_the_date_line_are_close(graph_of):
    text = "time,id,x,y\n0,a,179.9996,0\n0,b,-179.9996,0"
    graph = graph_of(text, range="100m", coordinates="degrees")
    assert math.dist(*(pos for _, pos in graph.nodes(data="pos"))) == pytest.approx(89, abs=0.1)


RELEASED = json.loads((STORED / "released.json").read_text())


@pytest.mark.parametrize("case", RELEASED["graphs"], ids=lambda case: str(case["keys"]))
def test_a_run_of_an_earlier_version_has_the_links_that_it_had(case):
    keys = case["keys"] | {"file": STORED / case["keys"]["file"]}
    graph = Scenario(topology=keys, began_with="0.2").graph()
    assert list(map(list, graph.edges(data=True))) == case["edges"]


@pytest.mark.usefixtures("without_report")
def test_a_run_that_began_on_an_ion_plan_ends_as_it_did(tmp_path):
    shutil.copy(STORED / "checkpoint.msgpack", tmp_path)
    files = {"data.source": STORED.parents[1] / "blobs.npz", "topology.file": STORED / "plan.ionrc"}
    scenario = Scenario(**read_checkpoint(tmp_path / "checkpoint.msgpack").keys).replace(files)
    summary = run(scenario.replace({"topology.directed": False}), out=tmp_path, resume=True).summary
    assert (summary["recoveries"]["resumes"], summary["fingerprint"]) == (
        1,
        RELEASED["fingerprint"],
    )


def test_gexf_values_that_overlap_give_the_best(graph_of):
    values = "".join(
        f'<attvalue for="latency_ms" value="{ms}" start="{start}" end="{end}"/>'
        for ms, start, end in [(30, 0, 20), (5, 10, 30), (9, 15, 40)]
    )
    expected = [(0, 0.03), (10, 0.005), (30, 0.009), (40, None)]
    assert over_time(graph_of(gexf(values))["a"]["b"], "latency") == expected
