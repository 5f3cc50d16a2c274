"""These tests read every format's sample, however saved or damaged, and the published files."""

import codecs
import gzip
import random
from contextlib import suppress
from itertools import pairwise

import networkx as nx
import pytest

from p2p_recon import InputError
from p2p_recon.network.readers import text_file
from p2p_recon.network.readers.detection import read_file
from p2p_recon.scenario.topology import FileOptions

PATH_OF_FOUR = {
    "edges": "# Nodes: 4\n1 2\n2 3\n3 4\n",
    "csv": "source,target,latency_ms\n1,2,5\n2,3,1.5\n3,4,7\n",
    "matrix": ",1,2,3,4\n1,0,1,0,0\n2,1,0,1,0\n3,0,1,0,1\n4,0,0,1,0\n",
    "sociopatterns": "20 1 2\n40 2 3\n40 3 4\n80 1 2\n",
    "one": "0 CONN 1 2 up\n3 CONN 2 3 up\n5 CONN 1 2 down\n9 CONN 3 4 up\n",
    "haggle": "1 2 10 30 1 0\n2 3 5 5 1 0\n3 4 50 70 1 0\n",
    "ion": "".join(f"a contact +0 +9 {a} {b} 50\n" for a, b in pairwise("1234321")),
    "mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n3 2\n4 3\n",
    "pajek": '*Vertices 4\n1 "a b" 0.1 0.2\n*Edges\n1 2 1\n*Edgeslist\n3 2 4\n',
    "dot": 'graph g {\n1 -- 2 [latency="5ms"];\n3 -- {2; 4}\n}\n',
    "json": '{"nodes": [{"id": 1}, {"id": 2}, {"id": 3, "pos": [0, 1]}, {"id": 4}],\n"links": ['
    '{"source": 1, "target": 2, "contacts": [[0, 5]]}, [2, 3], [3, 4]]}\n',
    "gml": "graph [\nnode [ id 1 lat 5 lon 6 ] node [ id 2 ] node [ id 3 ] node [ id 4 ]\n"
    "edge [ source 1 target 2 ] edge [ source 2 target 3 ]\nedge [ source 3 target 4 ]\n]",
    "graphml": "\n".join(nx.generate_graphml(nx.path_graph([1, 2, 3, 4]))),
    "gexf": "\n".join(nx.generate_gexf(nx.path_graph([1, 2, 3, 4]))),
}
WAYS_TO_SAVE = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "marked": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "title": lambda text: f"Links from 2024 to 2025\n\n{text}".encode(),
    "short title": lambda text: f"Office network\n{text}".encode(),
}
PUBLISHED = {
    "zoo_Cogentco.gml": (197, 243, 1),
    "zoo_DialtelecomCz.gml": (193, 151, 56),
    "crosssilo_geantdistance.gml": (40, 61, 1),
    "snap_p2p-Gnutella08_count_line.txt": (6301, 20777, 2),
    "decentralizepy_96_regular.edges": (96, 190, 1),
    "soc-dolphins.mtx": (62, 159, 1),
    "pajek_USAir97.net": (332, 2126, 1),
    "gephi_celegans.gexf": (306, 2148, 10),
    "graphviz_world.dot": (48, 69, 1),
    "d3_miserables.json": (77, 254, 1),
    "asoiaf-book1-edges.csv": (187, 684, 1),
    "tgcn_sz_adj.csv": (156, 267, 2),
    "sociopatterns_infectious_2009_04_28.txt": (200, 714, 3),
    "one_haggle_cambridge_students.tsv": (36, 541, 1),
    "haggle_contacts.Exp1.dat": (128, 256, 1),
}


def read(folder, content, **options):
    """Read the content from a file whose name says nothing of its format."""
    path = folder / "sample"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_file(path, FileOptions(**options))


def links(reading):
    return sorted({tuple(sorted(edge)) for edge in reading.graph.edges()})


def arcs(reading):
    return sorted(reading.graph.edges())


def values(reading, name):
    return [value for *_, value in reading.graph.edges(data=name)]


def damaged(raw, rng):
    start = rng.randrange(len(raw))
    end = start + rng.choice([0, 1, 1, 3, 20, len(raw)])
    scraps = [b"", b"\n", b'"', b"-1", b"1e999", b"9" * 30, b"[", b"}", b" ", b",", b"nan", b"\xff"]
    return raw[:start] + rng.choice([*scraps, raw[rng.randrange(len(raw)) :][:12]]) + raw[end:]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("name", PATH_OF_FOUR)
def test_how_a_file_is_saved_changes_nothing(tmp_path, name, way):
    reading = read(tmp_path, WAYS_TO_SAVE[way](PATH_OF_FOUR[name]))
    assert reading.format == name.replace("csv", "edges")
    assert links(reading) == [(1, 2), (2, 3), (3, 4)]
    assert (len(reading.graph), reading.is_directed, reading.deferred_error) == (4, False, None)


@pytest.mark.parametrize("name", PATH_OF_FOUR)
def test_a_damaged_file_is_read_or_refused_without_a_traceback(tmp_path, name):
    rng = random.Random(name)
    for _ in range(150):
        with suppress(InputError):
            read(tmp_path, damaged(PATH_OF_FOUR[name].encode(), rng))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no links"),
        (b"# none\n", "holds no links"),
        (b"PK\x03\x04\x00\xff", "not plain text"),
        (b"0 1\n\x00\x00", "line 2: not plain text"),
        (gzip.compress(b"0 1\n" * 50)[:-9], "cut short"),
        (b"<!DOCTYPE html>\n<html></html>", "a web page"),
        (b"*Vertices 99999999999\n", "line 1: over the limit of 1,000,000 nodes"),
        (b"99999999999\n0 1\n", "line 1: over the limit of 1,000,000 nodes"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><graphml>&b;</graphml>', "entities are not read"),
        (b"graph " + b"{" * 50 + b"}" * 50, "levels of braces"),
        (b'{"links": ' + b"[" * 100_000, "too deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_graph_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, content)
    assert caught.value.key == "topology.file"


def test_the_limit_on_size_holds_after_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit of 1,000 bytes once unpacked"):
        read(tmp_path, gzip.compress(b"0 1\n" * 1000))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_file_gives_its_counts(real_topologies, name):
    reading = read_file(real_topologies / name, FileOptions())
    graph = nx.Graph(reading.graph)
    edges = graph.number_of_edges() - nx.number_of_selfloops(graph)
    assert (len(graph), edges, nx.number_connected_components(graph)) == PUBLISHED[name]
    assert (reading.is_directed, reading.deferred_error) == (name == "graphviz_world.dot", None)
