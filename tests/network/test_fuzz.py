"""These tests mutate files and messages. $P2P_RECON_FUZZ multiplies the number of cases."""

import copy
import os
import random
import re
import zipfile
from contextlib import suppress

import msgpack
import networkx as nx
import pytest
from bench import Bench
from helpers import CHECKOUT, PROTOCOLS, save_blobs
from pictures import colour_files, encoded, load, write_files
from PIL import Image

from p2p_recon import InputError
from p2p_recon.data.sources import load_dataset
from p2p_recon.families.prototypes.learner import _flaw_in
from p2p_recon.network.topology import read_topology
from p2p_recon.scenario.data import Data
from p2p_recon.scenario.loading import RawScenario
from p2p_recon.scenario.topology import TopologySettings
from p2p_recon.sweep.grid import Grid

SCALE = int(os.environ.get("P2P_RECON_FUZZ", "1"))
WORDS = [
    *(
        b"",
        b"\0",
        b"\xff",
        b"\t",
        b"\n",
        b"\r",
        b" ",
        b"-",
        b"-1",
        b"0",
        b"1e999",
        b"9" * 30,
        b"nan",
    ),
    *(b"[", b"]", b"{", b"}", b":", b",", b";", b'"', b"'", b"#", b"%", b"&a ", b"*a", b"<<: "),
    *(
        b"null",
        b"true",
        b"[]",
        b"{}",
        b"[[1]]",
        b"!!set ",
        b"..",
        b"/",
        "é²".encode(),
        b'"\\ud800"',
    ),
]


def mutated(content, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, other = (rng.randrange(len(content) + 1) for _ in range(2))
        end = start + rng.choice([0, 1, 1, 2, 4, 12])
        new = rng.choice([rng.choice(WORDS), rng.randbytes(end - start), content[other:][:20]])
        content = content[:start] + new + content[end:]
    return content[: rng.randrange(len(content) + 1)] if rng.random() < 0.05 else content


def assert_read_or_refused(read, samples, path, cases):
    """Any error but an `InputError` fails the test, and leaves its file."""
    rng, were_read = random.Random(path.name), 0
    for number in range(cases * SCALE):
        suffix, content = samples[number % len(samples)]
        path.with_suffix(suffix).write_bytes(mutated(content, rng))
        with suppress(InputError):
            read(path.with_suffix(suffix))
            were_read += 1
    assert 0 < were_read < cases * SCALE


def bundled(pattern):
    paths = sorted(path for path in CHECKOUT.glob(pattern) if path.suffix not in (".py", ".md"))
    return [(path.suffix, path.read_bytes()) for path in paths]


def test_scenarios(tmp_path):
    def read(path):
        RawScenario.read(path).with_files_found()

    assert_read_or_refused(read, bundled("scenarios/*"), tmp_path / "scenario", 500)


def test_sweeps(tmp_path):
    def read(path):
        next(Grid.read(path).points()).raw.with_files_found()

    assert_read_or_refused(read, bundled("sweeps/*"), tmp_path / "sweep", 300)


def test_topologies(tmp_path):
    graph = nx.path_graph(4)
    nx.set_edge_attributes(graph, "5ms", "latency")
    texts = {
        ".graphml": "\n".join(nx.generate_graphml(graph)),
        ".gexf": re.sub("<meta.*</meta>", "", "".join(nx.generate_gexf(graph))),
        ".net": '*Vertices 3\n1 "a"\n2 "b"\n3 "c"\n*Edges\n1 2 1\n2 3 1\n',
        ".json": '{"nodes": [{"id": 1}, {"id": 2}], "links": [{"source": 1, "target": 2}]}',
        ".mtx": "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n",
        ".csv": "0,1,0\n1,0,1\n0,1,0\n",
        ".txt": "0 CONN 1 2 up\n5 CONN 1 2 down\n6 CONN 2 3 up\n",
    }
    samples = bundled("topologies/*") + [(suffix, text.encode()) for suffix, text in texts.items()]

    def read(path):
        read_topology(path, TopologySettings(file=str(path)))

    assert_read_or_refused(read, samples, tmp_path / "graph", 400)


def test_tables_of_images(tmp_path):
    write_files(tmp_path, colour_files(2))
    rows = "red/00.png,red,a,{}\nblue/00.png,blue,b,{}\nred/01.png,red,,\n"
    times = (1, 2.5), ("2026-01-01 10:00", "2026-01-02")
    samples = [(".csv", ("path,label,client,time\n" + rows.format(*at)).encode()) for at in times]
    assert_read_or_refused(load, samples, tmp_path / "table", 300)


def test_zips_and_embeddings(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, content in list(colour_files(1).items())[:2]:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    save_blobs(tmp_path / "a.npz", classes=2, rows=2, dimension=2)
    samples = [(at, (tmp_path / f"a{at}").read_bytes()) for at in (".zip", ".npz")]

    def read(path):
        load_dataset(Data(source=str(path), base_classes=0, test_per_class=0))

    assert_read_or_refused(read, samples, tmp_path / "archive", 400)


def test_images(tmp_path):
    write_files(tmp_path, {"b/1.png": colour_files(1)["red/00.png"], "a/1.png": b""})
    exif, image = Image.Exif(), Image.radial_gradient("L").resize((9, 7))
    exif[0x0112] = 6
    kinds = "PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP"
    samples = [(".png", encoded(image, kind, exif=exif)) for kind in kinds]
    assert_read_or_refused(lambda _: load(tmp_path), samples, tmp_path / "a/1", 200)


def with_a_field_changed(value, rng):
    if isinstance(value, list) and value and rng.random() < 0.9:
        at = rng.randrange(len(value))
        return [*value[:at], with_a_field_changed(value[at], rng), *value[at + 1 :]]
    if isinstance(value, bytes) and rng.random() < 0.8:
        return mutated(value, rng)
    return rng.choice([None, True, -1, 0, 1, 3, 4, 200, 2**53, 2**64 - 1, 0.5, "a", b"", [], {}])


@pytest.mark.parametrize("name", sorted(PROTOCOLS.keys() - {"isolated"}))
def test_a_message_is_dropped_or_leaves_its_peer_working(name):
    kind, rng, verdicts = PROTOCOLS[name], random.Random(name), set()
    for _ in range(150 * SCALE):
        settings = {"exchange": "both", "codec": rng.choice(["float32", "float16", "int4"])}
        bench = Bench([kind, kind.aggregator or kind, kind], [(0, 1), (1, 2)], **settings)
        is_misled = False
        for client in (0, 2):
            bench.see(client, [(3, 10, [1, 2]), (rng.randrange(4), 11 + client, [3, 4])])
        for _ in range(40):
            if not bench.flying:
                for address in sorted(bench.timers):
                    bench.beat(address)
                continue
            sender, receiver, payload = bench.flying[0]
            peer = bench.peers[receiver]
            assert is_misled or peer.is_sound(payload)
            if rng.random() < 0.3:
                changed = msgpack.packb(with_a_field_changed(msgpack.unpackb(payload), rng))
                changed, before = (
                    rng.choice([changed, mutated(payload, rng)]),
                    copy.deepcopy(peer.state()),
                )
                verdicts.add("believed" if peer.is_sound(changed) else "dropped")
                is_misled |= peer.is_sound(changed)
                assert peer.state() == before
                payload = changed
            bench.flying[0] = sender, receiver, payload
            bench.deliver() if peer.is_sound(payload) else bench.flying.pop(0)
            assert _flaw_in(peer.prototypes(), 4, 2) is None
    assert verdicts == {"believed", "dropped"}
