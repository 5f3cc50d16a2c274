"""Hosts that keep time among themselves, with letters that come late and in any order."""

import random

import pytest
from helpers import small
from interruptions import always_rolling_back, lasting

import p2p_recon
from p2p_recon.engine import clocks
from p2p_recon.engine.layout import Layout
from p2p_recon.engine.worker import Worker
from p2p_recon.families.prototypes.isolated import IsolatedPeer


def run_by_slow_post(scenario, monkeypatch):
    """Some letters are delivered whenever the driver sleeps."""
    rng, bag = random.Random(0), []

    def deliver_some(seconds):
        assert bag, "the driver waits, but nothing is on its way"
        for _ in range(rng.randrange(40)):
            if bag:
                worker, batch = bag.pop(rng.randrange(len(bag)))
                worker.receive(batch)

    def post(sender, host, batch):
        bag.append((sender._workers[host], batch))

    monkeypatch.setattr(Layout, "runs_in_lockstep", lambda *_: True)
    monkeypatch.setattr(Worker, "post", post)
    monkeypatch.setattr(clocks.time, "sleep", deliver_some)
    return p2p_recon.run(scenario).summary


@pytest.mark.parametrize(
    ("protocol", "actors", "until"),
    [("ledger", 2, None), ("thrifty", 5, None), ("central", 1, None), ("naive", 3, "9s")],
)
def test_the_run_is_that_of_one_host(blobs, monkeypatch, protocol, actors, until):
    scenario = small(
        blobs,
        clients={"count": 20},
        gossip={"protocol": protocol},
        network={"loss": 0.2, "jitter": "2s"},
        faults=[{"kind": "churn", "downtime": "2s"}],
        runtime={"until": until},
    )
    alone = p2p_recon.run(scenario).summary
    together = run_by_slow_post(scenario.replace({"runtime.actors": actors}), monkeypatch)
    assert (alone["bytes"]["in_flight"] > 0) == (until is not None)
    for key in ("fingerprint", "settled", "time", "messages", "bytes", "accuracy", "regret"):
        assert together[key] == alone[key]


def test_hosts_pause_together_for_checkpoints_and_roll_back(blobs, monkeypatch):
    scenario = small(blobs, clients={"count": 12}, network={"loss": 0.2, "jitter": "2s"})
    alone = p2p_recon.run(scenario).summary
    with always_rolling_back(reads_per_interval=200):
        together = run_by_slow_post(scenario.replace({"runtime.actors": 3}), monkeypatch)
    assert together["recoveries"]["rollbacks"] >= 5
    assert lasting(together) == lasting(alone)


def test_an_error_in_a_window_reaches_the_driver(blobs, monkeypatch):
    class Broken(IsolatedPeer):
        def on_mission(self, step, mission):
            raise LookupError("my mistake")

    scenario = small(blobs, gossip={"protocol": Broken}, runtime={"actors": 2})
    with pytest.raises(LookupError, match="my mistake"):
        run_by_slow_post(scenario, monkeypatch)
