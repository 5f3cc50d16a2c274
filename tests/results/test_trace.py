"""messages.csv, knowledge.csv and clients.csv, and what `explain` and `export` make of them."""

import csv
import json
from collections import Counter

import networkx as nx
import numpy as np
import pytest
from helpers import small
from interruptions import always_rolling_back, interrupted
from PIL import Image

import p2p_recon
from p2p_recon.cli import main
from p2p_recon.results import trace_files
from p2p_recon.results.report import animation

ROUGH = {
    "network": {"loss": 0.1, "repeat": 0.1, "jitter": "80ms", "corrupt": 0.05},
    "faults": [
        {"kind": "crash", "clients": [1], "at": "5s", "until": "9s", "memory": "lost"},
        {"kind": "churn", "share": 0.2, "downtime": "2s", "memory": "kept"},
        {"kind": "garbled_messages", "clients": [3], "share": 0.2},
    ],
    "runtime.until": "25s",
}
RADIO = {"network": {"header": 28, "mtu": 100, "retries": 2, "broadcast": True, "loss": 0.2}}
DROPS = {"lost": "lost", "link_down": "cut_off"} | {
    name: name for name in ("corrupted", "malformed", "other_backbone")
}


def traced(source, changes=None):
    return small(source).replace({"evaluation.trace": True} | (changes or {}))


@pytest.mark.parametrize(
    "changes",
    [
        ROUGH | {"network.latency": "900ms"},
        ROUGH | {"gossip": {"protocol": "flood", "budget": "60B/s"}},
        ROUGH | {"gossip.protocol": "central", "gossip.budget": "1kB"},
        RADIO | {"gossip": {"protocol": "thrifty"}},
        RADIO | {"gossip": {"protocol": "flood", "budget": "2kB"}},
        {"faults": [{"kind": "other_backbone", "clients": [2]}], "runtime.until": "20s"},
        {"runtime.clock": "wall", "runtime.speed": 100, "runtime.actors": 2},
        {"learner.name": "dpsgd", "learner.rounds": 3, "missions": None, "missions.mode": "static"},
    ],
    ids=lambda changes: str(changes)[-60:],
)
def test_the_messages_add_up_to_the_summary(blobs, changes):
    result = p2p_recon.run(traced(blobs, changes))
    table, summary = result.messages, result.summary
    fates, size = table["fate"], table["bytes"]
    is_paid = (table["copy"] == 0) & (fates != "over_budget")
    masks = {
        "sent": is_paid,
        "repeated": table["copy"] == 1,
        "dropped": np.isin(fates, list(DROPS)),
    }
    masks |= {name: fates == name for name in ("delivered", "in_flight")}
    again = dict.fromkeys(("sent", "dropped"), table["retry_bytes"].sum())
    assert summary["messages"] == {name: mask.sum() for name, mask in masks.items()}
    assert summary["bytes"] == {
        at: size[mask].sum() + again.get(at, 0) for at, mask in masks.items()
    }
    assert summary["drops"] == {cause: (fates == fate).sum() for fate, cause in DROPS.items()}
    assert summary["budget"]["withheld_bytes"] == size[fates == "over_budget"].sum()
    assert summary["trace"]["messages"] == len(fates) > 20
    assert (np.diff(table["sent"]) >= 0).all()
    assert (table["arrived"] > table["sent"])[fates == "delivered"].all()
    assert np.isnan(table["arrived"][np.isin(fates, ["lost", "in_flight", "over_budget"])]).all()
    assert (table["kind"] != "").mean() > 0.9


@pytest.mark.parametrize("protocol", ["ledger", "thrifty", "central", "average"])
def test_knowledge_agrees_with_the_evaluations_and_tracing_changes_nothing(blobs, protocol):
    scenario = traced(blobs, ROUGH | {"gossip.protocol": protocol, "evaluation.points": 20})
    result, plain = (
        p2p_recon.run(scenario),
        p2p_recon.run(scenario.replace({"evaluation.trace": 0})),
    )
    assert result.summary["fingerprint"] == plain.summary["fingerprint"]
    assert plain.messages == plain.knowledge == {}
    known, clients = result.knowledge, result.clients
    gains = np.where(known["event"] == "forgot", -1, 1)
    assert set(known["event"]) == {"saw", "received", "forgot"}
    for time, client, classes in zip(
        *(clients[at] for at in ("time", "client", "classes")), strict=True
    ):
        assert gains[(known["client"] == client) & (known["time"] <= time)].sum() == classes


def test_the_clients_table_gives_the_metrics_and_the_links_bytes(blobs):
    result = p2p_recon.run(small(blobs, network={"loss": 0.2}))
    clients, metrics, links = result.clients, result.metrics, result.links
    for row, time in enumerate(metrics["time"]):
        now = clients["time"] == time
        assert clients["accuracy"][now].mean() == pytest.approx(metrics["accuracy_mean"][row])
        assert clients["bytes_sent"][now].sum() == metrics["bytes"][row]
    delivered = np.bincount(links["target"], links["bytes_delivered"])
    assert clients["bytes_received"][now].tolist() == delivered.tolist()


def files_of(folder):
    return [(folder / f"{name}.csv").read_bytes() for name in ("messages", "knowledge", "clients")]


def test_the_files_are_the_same_on_any_hosts_in_any_blocks_and_after_a_resume(
    blobs, tmp_path, monkeypatch
):
    scenario = traced(blobs, ROUGH | {"gossip.budget": "300B/s"})
    whole = p2p_recon.run(scenario, out=tmp_path / "whole")
    monkeypatch.setattr(trace_files, "_BLOCK", 7)
    with always_rolling_back(130):
        rolled = p2p_recon.run(scenario.replace({"runtime.actors": 3}))
    assert rolled.summary["recoveries"]["rollbacks"] >= 5
    assert files_of(rolled.save(tmp_path / "rolled")) == files_of(tmp_path / "whole")
    with interrupted():
        p2p_recon.run(scenario, out=tmp_path / "resumed")
    with (tmp_path / "resumed/checkpoint.trace").open("ab") as spool:
        spool.write(b"half a record")
    resumed = p2p_recon.run(scenario, out=tmp_path / "resumed", resume=True)
    assert resumed.summary["recoveries"]["resumes"] == 1
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "whole")
    assert not list(tmp_path.glob("*/checkpoint*"))
    for table in ("messages", "knowledge", "clients"):
        np.testing.assert_equal(
            getattr(p2p_recon.open_run(tmp_path / "whole"), table), getattr(whole, table)
        )


def test_it_can_be_limited_by_client_and_time(blobs):
    whole = p2p_recon.run(traced(blobs, ROUGH)).messages
    limits = {"evaluation": {"trace_clients": [2, 4], "trace_from": "3s", "trace_until": "11s"}}
    part = p2p_recon.run(traced(blobs, ROUGH | limits)).messages
    rows = np.isin(whole["sender"], [2, 4]) | np.isin(whole["receiver"], [2, 4])
    rows &= (whole["sent"] >= 3) & (whole["sent"] < 11)
    assert 0 < rows.sum() < len(rows) / 2
    np.testing.assert_equal(part, {name: column[rows] for name, column in whole.items()})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trace_clients": [1]}, "evaluation.trace_clients: needs evaluation.trace: true"),
        ({"trace": True, "trace_clients": [99]}, "trace_clients: no client is called '99'"),
        ({"trace": True, "trace_from": "2s", "trace_until": "1s"}, "trace_until: must be later"),
    ],
)
def test_limits_that_make_no_sense_are_refused(blobs, keys, message):
    with pytest.raises(p2p_recon.InputError, match=message):
        p2p_recon.run(small(blobs, evaluation=keys))


class Shouter(p2p_recon.Peer):
    def on_mission(self, step, mission):
        step.broadcast(b"!")

    def message_kind(self, payload):
        return '=1+1,"a"\nb'

    def prototypes(self):
        return p2p_recon.Prototypes.of_rows({}, self.setup.dimension)


def test_a_users_kinds_stay_text(blobs, tmp_path):
    result = p2p_recon.run(traced(blobs, {"gossip.protocol": Shouter}), out=tmp_path)
    with (tmp_path / "messages.csv").open(newline="") as file:
        assert {row["kind"] for row in csv.DictReader(file)} == {'\'=1+1,"a" b'}
    assert set(result.messages["kind"]) == {'=1+1,"a" b'}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Only `a` has the class owl. The link from `c` to `d` loses all, and that to `e` ends."""
    rows = np.random.default_rng(0).normal(size=(12, 4))
    data = {"embeddings": rows, "labels": ["owl"] * 6 + ["cat"] * 6}
    data |= {
        "client": ["a"] * 6 + ["b", "c", "d", "e", "f", "b"],
        "split": (["train"] * 5 + ["test"]) * 2,
    }
    graph = nx.path_graph("abcd")
    graph["c"]["d"]["loss"] = 1
    graph.add_edge("c", "e", contacts=[[0, 0.01]])
    graph.add_node("f")
    scenario = p2p_recon.Scenario(
        data={"source": data, "base_classes": 0},
        missions={"mode": "static"},
        topology=graph,
        network={"latency": "100ms"},
        gossip={"protocol": "flood"},
        evaluation={"trace": True},
        runtime={"engine": "local"},
    )
    p2p_recon.run(scenario, out=(folder := tmp_path_factory.mktemp("chain")))
    return folder


@pytest.mark.parametrize(
    ("client", "sentences"),
    [
        ("a", ["first seen by client a at 0.000 s", "client a saw it, before any message"]),
        (
            "c",
            [
                "reached client c at 0.202 s, by 2 hops",
                "0.101 s  client b received it from client a (relay",
            ],
        ),
        ("d", ["never reached", "3 of 6 clients", "stopped at client c, 1 hop away", "has 1 lost"]),
        ("e", ["stopped at client c", "link was never up after that"]),
        ("f", ["No chain of links"]),
    ],
)
def test_explain_tells_the_hops_or_where_a_class_stopped(chain, capsys, client, sentences):
    assert main(["explain", str(chain), "--client", client, "--class", "owl"]) == 0
    said = capsys.readouterr().out
    assert [each for each in sentences if each not in said] == [], said
    assert said.strip() == p2p_recon.open_run(chain).explain(client, "owl")


def test_explain_keeps_to_the_run_and_admits_a_limited_trace(chain):
    scenario = p2p_recon.open_run(chain).scenario.replace({"runtime.until": "20s"})
    later = [{"kind": "offline", "clients": ["d"], "at": "100s"}]
    result = p2p_recon.run(scenario.replace({"evaluation.trace_clients": ["a"]}, faults=later))
    assert "for good" not in result.explain("d", "owl")
    assert "limited to some clients" in result.explain("d", "owl")


def test_explain_refuses_what_the_run_does_not_have(chain, blobs):
    result = p2p_recon.open_run(chain)
    with pytest.raises(p2p_recon.InputError, match="did you mean 'owl'"):
        result.explain("a", "owls")
    with pytest.raises(p2p_recon.InputError, match="no client is called 'z'"):
        result.explain("z", "owl")
    with pytest.raises(p2p_recon.InputError, match=r"--set evaluation\.trace=true"):
        p2p_recon.run(small(blobs)).explain(0, 35)


def arrows_in_perfetto(events):
    """Bind flows as Perfetto's trace processor does, and return the slices at their ends.

    It sorts by time, with longer slices first and slices before flow events. An end of a flow then
    binds to the topmost slice on its track, and a slice that names a flow has just become that.
    """
    topmost, begun, arrows = {}, {}, []
    for event in sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0))):
        if event["ph"] in "Xi":
            topmost[event["tid"]] = event
        flow = event.get("bind_id", event.get("id"))
        if event["ph"] == "s" or event.get("flow_out"):
            begun[flow] = topmost[event["tid"]]
        if event["ph"] == "f" or event.get("flow_in"):
            arrows.append((begun.pop(flow), topmost[event["tid"]]))
    return arrows


def test_each_arrow_in_perfetto_joins_the_two_ends_of_one_message(blobs, tmp_path):
    result = p2p_recon.run(traced(blobs, ROUGH))
    events = json.loads(result.export(tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {at["tid"]: at["args"]["name"] for at in events if at["name"] == "thread_name"}
    arrows = arrows_in_perfetto(events)
    assert all(start["args"] == end["args"] for start, end in arrows)
    drawn = Counter(
        (tracks[start["tid"]], start["ts"], tracks[end["tid"]], end["ts"], end["args"]["bytes"])
        for start, end in arrows
    )
    names = "sender", "sent", "receiver", "arrived", "bytes"
    columns = (result.messages[name].tolist() for name in names)
    assert drawn == Counter(
        (f"client {one}", round(sent * 1e6), f"client {other}", round(came * 1e6), size)
        for one, sent, other, came, size in zip(*columns, strict=True)
        if came > 0
    )


@pytest.mark.draws
def test_the_animation_moves(chain, tmp_path, monkeypatch):
    monkeypatch.setattr(animation, "FRAMES", 4)
    assert main(["export", str(chain), "--out", str(tmp_path / "run.gif")]) == 0
    with Image.open(tmp_path / "run.gif") as picture:
        assert picture.n_frames == 4
    assert main(["export", str(chain), "--out", str(tmp_path / "run.gif"), "--client", "a"]) == 2
