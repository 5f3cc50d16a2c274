"""These tests read GML, GraphML, GEXF, Pajek, Matrix Market, JSON and DOT."""

import json

import pytest
from test_readers_samples import arcs, links, read, values

from p2p_recon import InputError

ZOO = """Creator "Mark Newman on Fri Jul 21"
graph
[
  Note "over
  two lines, with a ] and a # in it"
  node [ id 0 label "Zürich" Latitude 47.4 Longitude 8.5 geocode-id 1e5 ]
  node [ id 1 label "Zürich" Latitude 147 Longitude 8 graphics [ x 1.5 y -2 ] ]
  node [ id 2 label "the "old" A&amp;B" node_for_adding yes ]  # A comment.
  edge [ source 0 target 1 key 0 LinkSpeed "2.5" LinkSpeedUnits "G" ]
  edge [ source 0 target 1 key 0 LinkSpeedRaw 155000000.0 ]
  edge [ source 2 target 1 LinkSpeedRaw 0.0 ]
]"""


def gexf(graph, edges, nodes='<node id="0"/><node id="1"/><node id="2"/>'):
    return f"<gexf><graph {graph}><nodes>{nodes}</nodes><edges>{edges}</edges></graph></gexf>"


def test_gml_that_networkx_refuses(tmp_path):
    reading = read(tmp_path, ZOO)
    assert dict(reading.graph.nodes(data=True)) == {
        0: {"label": "Zürich", "latitude": 47.4, "longitude": 8.5},
        1: {"label": "Zürich", "pos": (1.5, -2)},
        2: {"label": 'the "old" A&B'},
    }
    assert (arcs(reading), reading.is_directed) == ([(0, 1), (0, 1), (2, 1)], False)
    assert values(reading, "bandwidth") == [2.5e9, 155e6, None]
    assert len(reading.notes) == 2
    assert read(tmp_path, ZOO.replace("Note", "directed 1 Note")).is_directed


def test_graphml_with_defaults_a_nested_graph_and_mixed_directions(tmp_path):
    reading = read(
        tmp_path,
        """<?xml version="1.0" encoding="ISO-8859-1"?><graphml>
        <key id="d0" for="edge" attr.name="latency_ms" attr.type="int"><default>5</default></key>
        <key id="d1" for="node" attr.name="label"/>
        <graph edgedefault="undirected">
          <node id="a"><data key="d1">Genève</data><graph><node id="b"/></graph></node>
          <node id="c"><data key="x"><y:Shape><y:Geometry x="1" y="2"/></y:Shape></data></node>
          <edge source="a" target="b"/>
          <edge source="b" target="c" directed="true"><data key="d0">1.5</data></edge>
        </graph></graphml>""".encode("latin-1"),
    )
    assert sorted(reading.graph.edges(data="latency")) == [
        ("a", "b", 0.005),
        ("b", "a", 0.005),
        ("b", "c", 0.0015),
    ]
    assert dict(reading.graph.nodes) == {"a": {"label": "Genève"}, "b": {}, "c": {"pos": (1, 2)}}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (">", None),
        ('start="2" end="5.5">', [(2, 5.5)]),
        ('startopen="2">', [(2, None)]),
        ('end="5">', [(0, 5)]),
        ('start="2020-01-01" end="2020-01-02">', [(0, 86_400)]),
        ('><spells><spell start="1" end="2"/><spell start="4"/></spells>', [(1, 2), (4, None)]),
        ('><slices><slice start="1" end="2"/></slices>', [(1, 2)]),
        ('intervals="&lt;[1, 2]; [4, Infinity]&gt;">', [(1, 2), (4, None)]),
        ('><spells><spell timestamp="3"/></spells>', [(3, 3)]),
    ],
)
def test_a_gexf_edges_times_are_contacts(tmp_path, times, expected):
    text = gexf('mode="dynamic"', f'<edge source="0" target="1" {times}</edge>')
    assert values(read(tmp_path, text), "contacts") == [expected]


def test_a_gexf_edge_lasts_no_longer_than_its_nodes(tmp_path):
    nodes = '<node id="0" end="7"><viz:position x="1" y="2"/></node><node id="1" start="3"/>'
    edge = '<edge source="0" target="1" start="1" end="9"/>'
    reading = read(tmp_path, gexf('defaultedgetype="directed"', edge, nodes))
    assert (values(reading, "contacts"), reading.is_directed) == ([[(3, 7)]], True)
    assert reading.graph.nodes[0] == {"pos": (1, 2)}


@pytest.mark.parametrize(
    ("sections", "expected", "is_directed"),
    [
        ("*Arcs\n*Edges\n1 2 0.5\n% a comment\n2 3", [(1, 2), (2, 3)], False),
        ("*arcs :1\n1 2\n*edges\n2: 2 3", [(1, 2), (2, 3), (3, 2)], True),
        ("*Arcslist\n1 2 3\n2", [(1, 2), (1, 3)], True),
        ("*Matrix\n0 1 0\n0 0 2\n0 0 0", [(1, 2), (2, 3)], True),
        ("*Matrix\n0 1 0\n1 0 0\n0 0 0", [(1, 2), (2, 1)], False),
        ("*Edges\n1 2\n*Partition p\n*Vertices 3\n1\n1\n2", [(1, 2)], False),
    ],
)
def test_pajek_sections(tmp_path, sections, expected, is_directed):
    head = '*Partition p\n*Vertices 3\n7\n7\n7\n*Network n\n*Vertices 3\n2 "St Mary\'s" 0.1 0.2 0.5'
    reading = read(tmp_path, f"{head}\n{sections}")
    assert (arcs(reading), reading.is_directed) == (expected, is_directed)
    assert dict(reading.graph.nodes) == {1: {}, 2: {"label": "St Mary's", "pos": (0.1, 0.8)}, 3: {}}


@pytest.mark.parametrize(
    "text",
    [
        "%MatrixMarket matrix coordinate pattern symmetric \n% c\n3 3 1\n2 1",
        "%%MatrixMarket matrix coordinate integer general\n3 3 2\n1 2 0.5\n1 3 0",
        "%% MatrixMarket matrix coordinate real symmetric\n3,3,1\n2,1",
        "%%MatrixMarket matrix coordinate pattern symmetric\n% 3 3 1\n2 1",
        "%%MatrixMarket matrix coordinate complex hermitian\n3 3 1\n2 1 0 1",
        "%%MatrixMarket matrix array real symmetric\n3 3\n0\n1\n0\n0\n0\n0",
    ],
)
def test_matrix_market_whatever_its_banner_claims(tmp_path, text):
    reading = read(tmp_path, text)
    assert (links(reading), sorted(reading.graph)) == ([(1, 2)], [1, 2, 3])


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"nodes": [{"name": "a"}, {"name": "b"}], "links": [{"source": 1, "target": 0}]}, (1, 0)),
        ({"nodes": [{"name": "a"}, {"name": "b"}], "edges": [["b", "a"]]}, ("b", "a")),
        ({"nodes": [{"id": "a"}, {"id": "b"}], "links": [[1, 0]]}, ("b", "a")),
        ({"nodes": [{"id": 1}, {"id": 0}], "edges": [{"from": "1", "to": 0.0}]}, (1, 0)),
        ({"nodes": ["1", "01"], "links": [["1", "01"]]}, ("1", "01")),
        ({"elements": {"edges": [{"data": {"source": "a", "target": "b"}}]}}, ("a", "b")),
        ([{"source": {"id": "a"}, "target": {"id": "b"}}], ("a", "b")),
    ],
)
def test_json_links_name_nodes_by_id_name_or_place(tmp_path, document, expected):
    assert arcs(read(tmp_path, json.dumps(document, indent=1))) == [expected]


def test_json_passes_on_what_a_link_has(tmp_path):
    first = {"latency": "20ms", "bandwidth": "1Mbit/s", "loss": 0.1, "colour": "red"}
    document = {
        "directed": True,
        "nodes": [{"id": 0, "pos": [1, 2], "label": "hub", "size": 3}, {"id": 1}],
        "edges": [
            {"source": 0, "target": 1, "contacts": [[0, 5], ["1min", None]], **first},
            {"source": 1, "target": 0, "contacts": []},
        ],
    }
    reading = read(tmp_path, json.dumps(document))
    assert (reading.graph.nodes[0], reading.is_directed) == ({"pos": (1, 2), "label": "hub"}, True)
    assert [given for *_, given in reading.graph.edges(data=True)] == [
        {"latency": 0.02, "bandwidth": 1e6, "loss": 0.1, "contacts": [(0, 5), (60, None)]},
        {"contacts": []},
    ]


def test_dot_subgraphs_fans_chains_ports_and_defaults(tmp_path):
    reading = read(
        tmp_path,
        r"""/* graph { not -- this } */
        strict digraph "a name" {
          node [shape=box; label="\N"]; rankdir=LR
          "a":p:n -> "node" -> -1 [latency="5ms"]  // x -> y
          subgraph cluster_0 { edge [latency="7ms"]; {a "b:" + "c"} -> {d -> e} }
          d, e -> a
          e [label=<<b>E</b>>, pos="1,2!"]; lone
        }""",
    )
    assert sorted(reading.graph.edges(data="latency")) == [
        ("a", "d", 0.007),
        ("a", "e", 0.007),
        ("a", "node", 0.005),
        ("b:c", "d", 0.007),
        ("b:c", "e", 0.007),
        ("d", "a", None),
        ("d", "e", 0.007),
        ("e", "a", None),
        ("node", "-1", 0.005),
    ]
    assert (len(reading.graph), reading.graph.nodes["e"]["pos"]) == (7, (1, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ZOO[:-1], "not valid GML"),
        (ZOO.replace("source 2", "source 9"), "undefined source '9'"),
        (gexf("", '\n<edge source="0" target="9"/>'), "line 2: an edge names '9'"),
        (gexf("", "")[:-9], "not valid XML"),
        ("*Vertices 2\n*Edges\n1 3", "line 3: '3' is not the number of one of the 2 vertices"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1", "promises 2 entries"),
        ("%%MatrixMarket matrix coordinate real general\n2 3 1\n1 2 1", "not square"),
        ('{"nodes": [{"id": "a"}], "links": [["a", "b"]]}', "names 'b', which is no node"),
        ('{"nodes": [{"id": 1}, {"id": 2}, {"id": 3}], "links": [[0, 3]]}', "which is no node"),
        ('{"links": [\n[0, 1],', "line 2: not valid JSON"),
        ("graph {\na -- b\nb -- \n}", "line 3: not valid DOT"),
        ("graph { a -- b } graph { c }", "holds 2 graphs"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_broken_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


CYRILLIC = """<?xml version="1.0" encoding="{}"?><graphml><graph>
<node id="Омск"/><node id="Уфа"/><edge source="Омск" target="Уфа"/></graph></graphml>"""


@pytest.mark.parametrize(
    ("declared", "saved", "options"),
    [
        ("windows-1251", "cp1251", {}),
        ("KOI8-R", "koi8-r", {}),
        ("windows-1251", "utf-8", {}),
        ("UTF-8", "cp1251", {"encoding": "cp1251"}),
        ("Shift_JIS", "shift_jis", {"encoding": "shift_jis"}),
    ],
)
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, declared, saved, options):
    reading = read(tmp_path, CYRILLIC.format(declared).encode(saved), **options)
    assert (links(reading), reading.notes) == ([("Омск", "Уфа")], [])


@pytest.mark.parametrize("declared", ["UTF-8", "klingon"])
def test_an_encoding_that_xml_declares_wrongly_has_to_be_named(tmp_path, declared):
    with pytest.raises(InputError, match=r"`topology\.encoding`"):
        read(tmp_path, CYRILLIC.format(declared).encode("shift_jis"))


def test_a_nested_graph_has_its_own_edgedefault(tmp_path):
    reading = read(
        tmp_path,
        """<graphml><graph edgedefault="undirected"><node id="a"><graph edgedefault="directed">
        <node id="b"><graph><node id="d"/><edge source="b" target="d"/></graph></node>
        <node id="c"/><edge source="b" target="c"/></graph></node>
        <edge source="a" target="b"/></graph></graphml>""",
    )
    assert arcs(reading) == [("a", "b"), ("b", "a"), ("b", "c"), ("b", "d")]


def test_dots_dir_back_turns_an_edge_round_or_is_noted(tmp_path):
    reading = read(tmp_path, "digraph { a -> b [dir=back]; edge [dir=back]; c -> {d e} }")
    assert arcs(reading) == [("b", "a"), ("d", "c"), ("e", "c")]
    assert "ignored the dir" in read(tmp_path, "graph { a -- b [dir=back] }").notes[0]


def test_a_dot_subgraph_that_is_opened_again_keeps_its_nodes_and_defaults(tmp_path):
    reading = read(
        tmp_path,
        """digraph { subgraph s { edge [latency="5ms"]; a } subgraph t { z } subgraph { y }
        subgraph "s" { b -> c } x -> subgraph s {} w -> subgraph { v } }""",
    )
    assert sorted(reading.graph.edges(data="latency")) == [
        ("b", "c", 0.005),
        ("w", "v", None),
        *(("x", node, None) for node in "abc"),
    ]


def test_an_edges_attribute_that_has_no_effect_is_named(tmp_path):
    text = '{"links": [{"source": 0, "target": 1, "start": 5, "weight": 2, "label": "x"}]}'
    assert read(tmp_path, text).notes == ["ignored the edge attributes start, weight"]
