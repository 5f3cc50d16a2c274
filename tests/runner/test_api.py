import gc
import json
import subprocess
import sys
import threading
import tracemalloc

import networkx as nx
import numpy as np
import pytest
from helpers import CHECKOUT, assert_holds, read_summary, sightings, small

import p2p_recon
from p2p_recon import InputError, Scenario, open_run, run
from p2p_recon.cli import main

TABLES = ("metrics", "observations", "links", "faults", "prototypes", "spread")


def assert_same(one, other):
    assert (one.summary, one.names, repr(one)) == (other.summary, other.names, repr(other))
    assert nx.utils.graphs_equal(one.graph, other.graph)
    for table in TABLES:
        np.testing.assert_equal(getattr(one, table), getattr(other, table))


def test_the_surface_is_what_the_guide_lists():
    guide = (CHECKOUT / "docs/python.md").read_text(encoding="utf-8")
    for name in p2p_recon.__all__:
        assert getattr(p2p_recon, name).__doc__
        assert f"`{name}" in guide
    with pytest.raises(AttributeError):
        p2p_recon.simulate  # noqa: B018


def test_any_hashable_names_a_client(blobs):
    names = [("north", 1), "b", 7, frozenset({1}), 2.5, object()]
    graph = nx.cycle_graph(names)
    crash = {"kind": "crash", "clients": [("north", 1)], "at": "1s", "until": "9s"}
    result = run(small(blobs, topology=graph, faults=[crash]))
    assert result.names == names
    assert nx.utils.edges_equal(result.graph.edges, graph.edges)
    assert result.faults["client"].tolist() == [0]
    for client in range(6):
        assert_holds(result, client, {row[2:] for row in sightings(result) if row[0] > 1}, blobs)


def test_a_scenario_never_changes():
    graph = nx.path_graph(3)
    first = Scenario(topology=graph, network={"loss": "10%", "latency": "5ms"})
    second = first.replace({"network.loss": 0.5}, topology={"generator": "ring"}, seed=3)
    graph.add_edge(0, 9)
    assert (len(first.graph()), len(second.graph())) == (3, 6)
    assert [each.to_dict()["network"]["loss"] for each in (first, second)] == [0.1, 0.5]
    assert (second.to_dict()["network"]["latency"], second.to_dict()["seed"]) == ("5ms", 3)
    assert nx.utils.graphs_equal(Scenario(**first.to_dict()).graph(), first.graph())
    assert len(Scenario(topology=graph.edges).graph()) == 4
    assert len(Scenario.load("demo").replace(topology="ladder").graph()) == 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"network": {"los": 1}}, "network.los: unknown key; did you mean 'loss'"),
        ({"network": {"latency": 20}}, "network.latency: needs a unit"),
        ({"gossip": {"protocol": "legder"}}, "did you mean 'ledger'"),
        ({"topology": {"links": [(0, 1)], "k": 4}}, "topology.k: can't be used with"),
    ],
)
def test_a_mistake_is_refused_at_once(keys, message):
    with pytest.raises(InputError, match=message):
        Scenario(**keys)


def rotating(time):
    return nx.Graph([((0, 0), (0, 1 + int(time) // 5 % 3), {"latency": 0.0125, "loss": 0.1})])


@pytest.mark.parametrize(
    "changes",
    [
        {"topology": nx.grid_2d_graph(2, 3), "faults": [{"kind": "partition", "until": "9s"}]},
        {"topology": {"links": rotating, "duration": "40s"}, "faults": [{"kind": "churn"}]},
        {"topology": [("=x", "b", 0.000001, 7.3), ("b", "007", 5, None), ("b", "d", 3, 3)]},
        {"topology": nx.DiGraph([(5, 3), (3, 9)]), "gossip": {"protocol": "isolated"}},
        {"topology": nx.path_graph("abc"), "gossip": {"protocol": "central"}},
        {"topology": {"generator": "random_waypoint", "speed": "50km/h", "duration": "1min"}},
        {"clients": {"count": 1}, "runtime": {"until": "0s"}},
    ],
)
def test_a_folder_reopens_as_the_same_result_and_repeats_the_run(tmp_path, blobs, changes):
    result = run(small(blobs, **changes), out=tmp_path / "first")
    reopened = open_run((tmp_path / "first").rename(tmp_path / "moved"))
    assert_same(reopened, result)
    again = run(reopened.scenario)
    assert (again.summary["fingerprint"], again.names) == (
        result.summary["fingerprint"],
        result.names,
    )


def test_python_and_the_command_line_share_a_folder(tmp_path):
    source, labels = tmp_path / "a.npz", np.repeat(["007", "=1", "1e3", "'x", "a\nb"], 12)
    np.savez(source, embeddings=np.random.default_rng(0).normal(size=(60, 3)), labels=labels)
    result = run(small(source, data={"base_classes": 0}, topology=nx.wheel_graph(5)))
    copy = open_run(result.save(tmp_path / "a")).save(tmp_path / "b")
    assert_same(open_run(copy), result)
    assert main(["run", str(copy / "scenario.yaml"), "--out", str(tmp_path / "c")]) == 0
    assert read_summary(tmp_path / "c")["fingerprint"] == result.summary["fingerprint"]
    with pytest.raises(InputError, match="already holds"):
        result.save(copy)
    source.unlink()
    assert_same(open_run(copy), result)


def test_a_folder_that_is_not_whole_is_refused_by_name(tmp_path, blobs):
    with pytest.raises(InputError, match="not a finished run"):
        open_run(tmp_path)
    summary = run(small(blobs), out=tmp_path).summary
    for name in ("metrics.csv", "spread.npz", "graph.json", "summary.json"):
        whole = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(whole[:230])
        with pytest.raises(InputError, match=f"{name}: damaged"):
            open_run(tmp_path)
        (tmp_path / name).write_bytes(whole)
    (tmp_path / "summary.json").write_text(json.dumps({**summary, "format": 99}))
    with pytest.raises(InputError, match="upgrade p2p-recon"):
        open_run(tmp_path)


@pytest.mark.draws
def test_plots_and_the_notebook_form_show_the_run(blobs):
    name = "<script>$^$"
    faults = [{"kind": "offline", "clients": [name], "at": "5s", "until": "9s"}]
    result = run(small(blobs, topology=nx.path_graph([name, "b", "c"]), faults=faults))
    by_time = result.plot(beside={"again": result}).axes[0]
    np.testing.assert_equal(by_time.lines[1].get_ydata(), result.metrics["accuracy_mean"])
    assert list(by_time.lines[-1].get_xdata()) == [5, 9]
    lines, dots = result.plot("traffic").axes[0].collections
    assert 1000 * lines.get_array().sum() == pytest.approx(result.summary["bytes"]["sent"])
    assert 1000 * dots.get_array().sum() == pytest.approx(result.summary["bytes"]["sent"])
    assert "<svg" in result.plot("spread")._repr_svg_()
    assert result.summary["fingerprint"] in result._repr_html_()
    assert "<script" not in result._repr_html_()


def test_thirty_runs_leave_nothing_and_the_last_equals_the_same_run_alone(
    tmp_path, blobs, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scenario = small(blobs, faults=[{"kind": "churn"}], missions={"count": 3})
    threads, used = threading.active_count(), []
    tracemalloc.start()
    try:
        for seed in range(30):
            fingerprint = run(scenario.replace(seed=seed)).summary["fingerprint"]
            if seed in (4, 29):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 100_000
    assert (threading.active_count(), list(tmp_path.iterdir())) == (threads, [])
    keys = scenario.replace(seed=29).to_dict()
    program = f"""import p2p_recon as p, sys
print(p.run(p.Scenario(**{keys})).summary["fingerprint"], "ray" in sys.modules)"""
    alone = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert alone.split() == [fingerprint, "False"]


def test_the_command_line_works_off_the_main_thread():
    statuses = []
    thread = threading.Thread(target=lambda: statuses.append(main(["topology", "ladder"])))
    thread.start(), thread.join()
    assert statuses == [0]
