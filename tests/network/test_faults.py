"""These tests watch faults and contacts from inside a peer that sends on every link."""

import math
import struct

import networkx as nx
import numpy as np
import pytest
from helpers import assert_balanced, assert_holds, sightings, small

from p2p_recon import InputError, Scenario, run
from p2p_recon.families.prototypes.isolated import IsolatedPeer


def spy_on(scenario, **changes):
    """Return the result, and (sender, receiver, sent, received) for every message that arrived."""
    arrived = []

    class Chatter(IsolatedPeer):
        is_ticking = False

        def on_link_up(self, step, neighbour):
            if not self.is_ticking:
                self.on_timer(step, 0)

        def on_timer(self, step, tag):
            self.is_ticking = True
            for neighbour in step.links:
                step.send(neighbour, struct.pack("<q", step.now_us))
            step.set_timer(step.now_us + 100_000)

        def on_message(self, step, sender, payload):
            (sent_us,) = struct.unpack("<q", payload)
            arrived.append((sender, self.setup.address, sent_us / 1e6, step.now_us / 1e6))

        def state(self):
            return None

    gossip = {"protocol": Chatter, "every": "100ms"}
    result = run(scenario.replace(gossip=gossip, runtime={"until": "30s"}).replace(**changes))
    assert_balanced(result.summary)
    return result, arrived


def seen_by(result, clients=None, before=math.inf):
    rows = (row for row in sightings(result) if clients is None or row[1] in clients)
    return {(label, example) for time, _, label, example in rows if time < before}


@pytest.mark.parametrize("clock", [{}, {"clock": "wall", "speed": 30, "actors": 3}])
def test_nothing_travels_outside_a_contact(blobs, clock):
    contacts = [(0, 1, 2, 5), (1, 0, 4, 9), (1, 2, 7, 7), (1, 2, 12, 20), (0, 2, 15, 15.2)]
    network = {"latency": "300ms", "jitter": "200ms", "repeat": 0.2, "corrupt": 0.1}
    result, arrived = spy_on(small(blobs, topology=contacts, network=network), runtime=clock)
    open_spans = {(0, 1): (2, 9), (1, 2): (12, 20)}
    assert {row[:2] for row in arrived} == {(0, 1), (1, 0), (1, 2), (2, 1)}
    for sender, receiver, sent, received in arrived:
        start, end = open_spans[min(sender, receiver), max(sender, receiver)]
        assert start <= sent <= received - 0.299999 < end - 0.3
    drops = result.summary["drops"]
    assert drops["cut_off"] > 0 < drops["corrupted"]
    assert sum(drops.values()) == result.summary["messages"]["dropped"]
    assert len(arrived) == result.summary["messages"]["delivered"]


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "offline", "clients": [1], "until": "20s"},
        {"kind": "crash", "clients": [1], "until": "20s", "memory": "kept"},
        {"kind": "crash", "clients": [1], "until": "20s", "memory": "lost"},
        {"kind": "partition", "groups": [[1]], "until": "20s"},
    ],
)
def test_a_client_that_is_away_sends_and_gets_nothing(blobs, fault):
    scenario = small(blobs, topology=nx.complete_graph(3), faults=[{"at": "10s", **fault}])
    result, arrived = spy_on(scenario)
    during = {row[:2] for row in arrived if row[3] >= 10 and row[2] < 20}
    assert during == {(0, 2), (2, 0)}
    assert len({row[:2] for row in arrived if row[2] >= 20}) == 6
    # One chain of timers sends ten messages per second, whatever became of the memory.
    assert result.links["messages_sent"][result.links["source"] == 1].tolist() == [201, 201]
    missions_meanwhile = [row for row in sightings(result) if row[1] == 1 and 10 <= row[0] < 20]
    assert bool(missions_meanwhile) == (fault["kind"] != "crash")


def test_the_wall_clock_ends_in_time_though_a_contact_is_still_to_come(blobs):
    runtime = {"clock": "wall", "speed": 50, "until": "10s"}
    result = run(small(blobs, topology=[(0, 1, "1h", "2h")], runtime=runtime))
    assert (result.summary["settled"], result.summary["bytes"]["sent"]) == (False, 0)


def test_edges_have_their_own_latency_bandwidth_loss_and_direction(blobs):
    graph = nx.DiGraph()
    graph.add_edge(0, 1, latency=0.25, bandwidth=6400)
    graph.add_edge(1, 0)
    graph.add_edge(1, 2, loss=1)
    graph.add_edge(2, 0, latency="3ms", bandwidth="64Mbit/s")
    result, arrived = spy_on(small(blobs, topology=graph))
    delays = {(one, other, round(received - sent, 6)) for one, other, sent, received in arrived}
    assert delays == {(0, 1, 0.295), (1, 0, 0.020288), (2, 0, 0.003005)}
    assert result.links["bytes_sent"].tolist() == [301 * 36] * 4
    assert result.links["bytes_delivered"].tolist() == [298 * 36, 300 * 36, 0, 300 * 36]


def test_a_slow_client_speaks_less_often_and_takes_longer_to_send(blobs):
    slow = {"kind": "slow", "clients": [0], "factor": 5, "at": "10s", "until": "20s"}
    network = {"latency": "1ms", "bandwidth": "288kbit/s"}
    _, arrived = spy_on(small(blobs, topology=[(0, 1)], faults=[slow], network=network))
    for client, start, count, delay in [(0, 0, 100, 2), (0, 10, 20, 6), (1, 10, 100, 2)]:
        rows = [row for row in arrived if row[0] == client and start <= row[2] < start + 10]
        assert [round(1000 * (row[3] - row[2])) for row in rows] == [delay] * count


def test_churn_keeps_its_share_away_for_its_mean_time(blobs):
    churn = {"kind": "churn", "share": "20%", "downtime": "5s", "until": "2000s"}
    result = run(small(blobs, clients={"count": 10}, faults=[churn]))
    lengths = result.faults["end"] - result.faults["start"]
    assert lengths.sum() / 10 / 2000 == pytest.approx(0.2, abs=0.02)
    assert lengths.mean() == pytest.approx(5, abs=0.5)
    for client in range(10):
        assert_holds(result, client, seen_by(result), blobs)


def test_each_side_of_a_partition_has_its_own_until_it_heals(blobs):
    partition = {"kind": "partition", "until": "5min"}
    scenario = small(blobs, topology={"generator": "complete"}, faults=[partition])
    apart, healed = run(scenario.replace({"runtime.until": "4min"})), run(scenario)
    for side in ([0, 1, 2], [3, 4, 5]):
        for client in side:
            assert_holds(apart, client, seen_by(apart, side), blobs)
            assert_holds(healed, client, seen_by(healed), blobs)
    assert [group["clients"] for group in healed.summary["reach"]] == [list(range(6))]
    assert sorted(group["clients"] for group in apart.summary["reach"]) == [[0, 1, 2], [3, 4, 5]]
    assert healed.summary["faults"] == [{"what": "partition", "start": 0, "end": 300}]
    assert healed.spread["held"][healed.spread["times"] < 300][-1].max() < 0.8
    assert (healed.spread["held"][-1] == 1).all()


@pytest.mark.parametrize("protocol", ["ledger", "central"])
@pytest.mark.parametrize("memory", ["kept", "lost"])
def test_what_no_one_else_heard_goes_with_the_memory(blobs, protocol, memory):
    faults = [
        {"kind": "offline", "clients": [2], "until": "15s"},
        {"kind": "crash", "clients": [2], "at": "12s", "until": "18s", "memory": memory},
    ]
    changes = {"missions": {"reshare": 0}, "gossip": {"protocol": protocol}, "faults": faults}
    result = run(small(blobs, **changes))
    gone = seen_by(result, [2], before=12)
    survived = seen_by(result) - (gone if memory == "lost" else set())
    assert gone
    for client in range(6):
        assert_holds(result, client, survived, blobs)
    (group,) = result.summary["reach"]
    assert (group["examples"], group["exact"]) == (len(survived), True)
    assert result.summary["exact"]["counts"] == (memory == "kept")


@pytest.mark.parametrize("memory", ["kept", "lost"])
def test_the_star_stalls_without_its_aggregator_and_recovers(blobs, memory):
    outage = {"kind": "crash", "clients": "aggregator", "at": "8s", "until": "2min"}
    scenario = small(blobs, faults=[{**outage, "memory": memory}], network={"loss": 0.2})
    star, gossip = run(scenario.replace({"gossip.protocol": "central"})), run(scenario)
    during = (star.metrics["time"] > 8) & (star.metrics["time"] < 120)
    assert len(set(star.metrics["bytes"][during])) == 1 < during.sum()
    assert star.summary["regret"] > 3 * gossip.summary["regret"]
    assert "has no aggregator" in gossip.summary["notes"][0]
    for client in range(6):
        assert_holds(star, client, seen_by(star), blobs)


def test_joiners_and_leavers_count_only_while_they_run(blobs):
    faults = [
        {"kind": "join", "clients": "50%", "at": "15s"},
        {"kind": "crash", "clients": [0], "at": "25s", "memory": "kept"},
        {"kind": "crash", "clients": [1], "at": "16s", "until": "20s"},
    ]
    result = run(small(blobs, faults=faults, gossip={"protocol": "isolated"}))
    times, metrics = result.metrics["time"], result.metrics
    running = np.where(times < 15, 3, 6) - (times >= 25) - ((times >= 16) & (times < 20))
    assert metrics["clients_running"].tolist() == running.tolist()
    np.testing.assert_allclose(metrics["accuracy_mean"], metrics["accuracy_isolated"])
    joiners = result.faults["client"][result.faults["kind"] == "join"]
    assert not seen_by(result, joiners, before=15)


def test_each_component_is_told_what_it_could_reach(blobs):
    graph = nx.Graph([("a", "b"), ("b", "c"), ("d", "e")])
    graph.add_node("f")
    result = run(small(blobs, topology=graph))
    groups = result.summary["reach"]
    assert [group["clients"] for group in groups] == [[0, 1, 2], [3, 4], [5]]
    for group in groups:
        assert_holds(result, group["clients"][-1], seen_by(result, group["clients"]), blobs)
        assert group["examples"] == len(seen_by(result, group["clients"]))
        assert group["best"] == pytest.approx(group["accuracy"])
    assert "in 3 components; 6 of 6 clients are exact" in repr(result)


def test_a_fault_finds_its_clients_however_python_lists_them(blobs):
    graph = nx.path_graph([(np.int64(1), 0), 1, "1", 2])
    crashed = run(small(blobs, topology=graph, faults=[{"kind": "crash", "clients": {(1, 0), 2}}]))
    assert crashed.faults["client"].tolist() == [0, 3]
    with pytest.raises(InputError, match="'1' could be any of 2 clients"):
        run(small(blobs, topology=graph, faults=[{"kind": "crash", "clients": np.arange(1, 3)}]))


def test_a_short_slow_contact_carries_part_of_a_long_log(tmp_path):
    source = tmp_path / "wide.npz"
    rows = np.random.default_rng(0).normal(size=(200, 1000))
    np.savez(source, embeddings=rows, labels=np.arange(200) % 10)
    changes = {"topology": [(0, 1, 500, 502)], "network": {"bandwidth": "200kbit/s"}}
    result = run(small(source, missions={"reshare": 0}, **changes))
    held = result.prototypes["counts"][0].sum()
    assert len(seen_by(result, [0])) < held < len(seen_by(result))


@pytest.mark.parametrize(
    "faults",
    [
        [{"kind": "crash", "clients": "all"}],
        [{"kind": "crash", "clients": "all", "at": "10s"}],
        [{"kind": "join", "clients": "all", "at": "1h"}],
        [{"kind": "offline", "clients": "all"}],
    ],
)
def test_a_fleet_that_is_wholly_away_still_ends_with_a_report(tmp_path, blobs, faults):
    result = run(small(blobs, faults=faults), out=tmp_path / "run")
    assert result.summary["settled"]
    assert result.summary["clients_running"] == (0 if faults[0]["kind"] == "crash" else 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("faults: {kind: crash}", "line 1: faults: must be a list"),
        ("faults:\n- {kind: crush}", "line 2: faults.0.kind: unknown kind .* 'crash'"),
        ("faults:\n- {kind: partition}\n- {kind: crash}", "line 3: faults.1.clients: is missing"),
        ("faults:\n- {kind: crash, clients: 3}", r"must be a list such as \[3\]"),
        ("faults:\n- {kind: crash, clients: [6]}", "line 2: .* the names go from 0 to 5"),
        ("faults:\n- {kind: offline, clients: all, memory: lost}", "not a setting of offline"),
        ("faults:\n- {kind: partition, at: 9s, until: 5s}", "until: is a time, not a length"),
        ("faults:\n- {kind: partition, groups: [[0, 1], [1]]}", "'1' is in two groups"),
        ("faults:\n- {kind: partition, groups: [0, 1]}", "or lists of names"),
        ("faults:\n- {kind: churn, share: 1}", "faults.0.share: must be less than 1"),
        ("faults:\n- {kind: churn, downtime: 1us}", "limit of 1,000,000 absences"),
    ],
)
def test_a_bad_fault_is_refused_with_its_line(tmp_path, blobs, text, message):
    rest = f"\ndata: {{source: {blobs}, base_classes: 3}}\nruntime: {{engine: local}}"
    (tmp_path / "mine.yaml").write_text(text + rest)
    with pytest.raises(InputError, match=f"mine.yaml, .*{message}"):
        run(Scenario.load(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("protocol", ["ledger", "central", "naive"])
def test_faults_give_one_fingerprint_on_any_hosts(blobs, protocol):
    graph = nx.random_geometric_graph(9, 0.6, seed=1)
    for one, other, values in graph.edges(data=True):
        values["latency"] = math.dist(graph.nodes[one]["pos"], graph.nodes[other]["pos"]) / 10
    faults = [
        {"kind": "churn", "share": 0.3, "downtime": "2s", "memory": "lost"},
        {"kind": "slow", "clients": "30%"},
        {"kind": "partition", "groups": 3, "at": "5s", "until": "9s"},
    ]
    network = {"loss": 0.2, "burst": "1s", "corrupt": 0.1, "reorder": 0.2}
    scenario = small(blobs, topology=graph, faults=faults, network=network)
    scenario = scenario.replace({"gossip.protocol": protocol, "runtime.until": "90s"})
    one, *others = (run(scenario.replace({"runtime.actors": count})) for count in (1, 2, 4, 9))
    for other in others:
        assert other.summary["fingerprint"] == one.summary["fingerprint"]
        np.testing.assert_equal(other.metrics, one.metrics)
        np.testing.assert_equal(other.links, one.links)
