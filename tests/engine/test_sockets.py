"""The engine `sockets`, with real processes and real connections on loopback."""

import os
import signal
import subprocess
import sys

import networkx as nx
import numpy as np
import psutil
import pytest
import sgd_helpers
from helpers import (
    CHECKOUT,
    assert_balanced,
    assert_exact,
    assert_holds,
    read_csv,
    row_embedder,
    run,
    sightings,
    small,
)

import p2p_recon

pytestmark = pytest.mark.usefixtures("without_report")
QUICKLY = {"engine": "sockets", "speed": 40}


def pair(blobs, keys=None):
    base = small(blobs, runtime=QUICKLY, clients={"count": 2}, topology="path")
    return base.replace({"missions.count": 2}).replace(keys)


def test_the_command_writes_a_folder_with_the_plain_means(tmp_path, blobs):
    keys = {"network": {}, "clients__count": 3, "topology": {"generator": "path"}}
    summary = run(tmp_path / "run", blobs, runtime=QUICKLY, evaluation__trace=True, **keys)
    assert_exact(tmp_path / "run", row_embedder(blobs))
    assert_balanced(summary)
    assert summary["settled"]
    pids = {actor["pid"] for actor in summary["actors"]} - {os.getpid()}
    assert len(pids) == 3
    assert not any(map(psutil.pid_exists, pids))
    messages = read_csv(tmp_path / "run/messages.csv")
    assert len(messages) == summary["messages"]["delivered"]
    assert {row["sender"] + row["receiver"] for row in messages} == {"01", "10", "12", "21"}


def test_a_star_takes_back_what_a_client_retracts(blobs):
    keys = {"gossip.protocol": "central", "retractions": [{"at": "20s", "clients": [1]}]}
    result = p2p_recon.run(pair(blobs, keys))
    kept = [(label, row) for _, client, label, row in sightings(result) if client == 0]
    assert len(result.summary["actors"]) == 3
    for client in range(2):
        assert_holds(result, client, kept, blobs)


def test_dpsgd_takes_the_steps_of_plain_torch():
    model, holders = sgd_helpers.small_network(), sgd_helpers.HOLDERS
    rows = holders < 2
    source = {"inputs": sgd_helpers.INPUTS[rows], "labels": sgd_helpers.LABELS[rows]}
    source |= {"split": np.where(holders < 0, "test", "train")[rows]}
    source |= {"client": holders.clip(0)[rows]}
    # The patience lets a busy machine give the same answer.
    keys = {"data.source": source, "learner.options.rounds": 4, "gossip.options.patience": 8}
    scenario = sgd_helpers.scenario("dpsgd", model, "path", keys)
    result = p2p_recon.run(scenario.replace(runtime=QUICKLY | {"speed": 4}))
    weights = sgd_helpers.flat(model)
    for _ in range(4):
        weights = weights - sgd_helpers.RATE * sgd_helpers.gradients(model, [weights] * 2).mean(0)
    for client in range(2):
        np.testing.assert_allclose(sgd_helpers.flat(result.model(client).model), weights, atol=1e-5)


SCRIPT = """
import sys, p2p_recon
from own_protocol import Rumor

class Telling(Rumor):
    def on_message(self, step, sender, payload):
        print("heard", "ray" in sys.modules or "torch" in sys.modules)
        while True:
            pass

p2p_recon.run(p2p_recon.Scenario(
    data={"source": sys.argv[1], "base_classes": 3, "test_per_class": 6},
    clients={"count": 2},
    topology="path",
    gossip={"protocol": Telling},
    runtime={"engine": "sockets", "speed": 40},
))
"""


def test_a_script_runs_its_own_class_and_no_process_outlives_it(tmp_path, blobs):
    (tmp_path / "study.py").write_text(SCRIPT)
    (tmp_path / "own_protocol.py").write_text((CHECKOUT / "examples/own_protocol.py").read_text())
    command = [sys.executable, tmp_path / "study.py", blobs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert driver.stdout.readline().startswith("heard")
            children = psutil.Process(driver.pid).children()
            assert len(children) == 2
            assert not psutil.Process(driver.pid).net_connections()
            for child in children:
                found = child.net_connections()
                assert sorted(each.status for each in found) == ["ESTABLISHED", "LISTEN"]
                assert {each.laddr.ip for each in found} == {"127.0.0.1"}
        finally:
            driver.kill()
        # The pipe ends only when every process that holds it has gone.
        assert "True" not in driver.communicate(timeout=30)[0]


@pytest.mark.parametrize(
    ("sent", "fate"), [(signal.SIGKILL, r"died \(signal 9"), (signal.SIGSTOP, "stayed stopped")]
)
def test_a_death_or_a_stop_is_told_with_the_clients_name(blobs, monkeypatch, sent, fate):
    monkeypatch.setattr("p2p_recon.engine.sockets.fleet._CHECK_EVERY_S", 0.02)

    class Dying(p2p_recon.Peer):
        def on_mission(self, step, mission):
            if self.setup.address == 1:
                os.kill(os.getpid(), sent)

        def prototypes(self):
            return p2p_recon.Prototypes.of_examples([], np.empty((0, self.setup.dimension)))

    before = psutil.Process().children()
    with pytest.raises(p2p_recon.RunError, match=f"process of client 1 {fate}"):
        p2p_recon.run(pair(blobs, {"gossip.protocol": Dying}))
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("network.loss", {"network.loss": 0.1}),
        ("network.bandwidth", {"network.bandwidth": "1kbit/s"}),
        ("network.broadcast", {"network.broadcast": True}),
        ("runtime.clock", {"runtime.clock": "virtual"}),
        ("runtime.actors", {"runtime.actors": 1}),
        ("faults", {"faults": [{"kind": "partition", "at": "1s", "until": "2s"}]}),
        ("topology", {"topology": [(0, 1, 0, 5)]}),
        ("topology", {"topology": nx.Graph([(0, 1, {"latency": "5ms"})])}),
        ("clients.count", {"clients.count": 100, "runtime.memory": "2GB"}),
    ],
)
def test_what_it_cannot_do_is_refused_by_key(blobs, monkeypatch, key, changes):
    monkeypatch.setattr(sys, "executable", "/nowhere")
    with pytest.raises(p2p_recon.InputError, match=f"{key}: "):
        p2p_recon.run(pair(blobs, changes))


def test_a_resume_and_a_sweep_are_refused(tmp_path, blobs):
    with pytest.raises(p2p_recon.InputError, match=r"runtime\.engine: .* can't be resumed"):
        p2p_recon.run(pair(blobs), out=tmp_path / "run", resume=True)
    with pytest.raises(p2p_recon.InputError, match=r"runtime\.engine: .* a sweep can't"):
        p2p_recon.run_sweep(pair(blobs), {"gossip.codec": ["int8"]}, out=tmp_path / "sweep")
