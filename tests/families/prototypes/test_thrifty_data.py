"""How much of the data `thrifty` ends with, against numpy's means and `ledger`'s bytes."""

import numpy as np
import pytest

from p2p_recon import Scenario, Workload, run

TESTS = 500


def in_clients(examples, clients, copies=0, **changes):
    """Return two classes of static data whose clients differ, and each class's plain mean.

    An example's last number is 1 if two clients hold it, so a mean shows if those weigh more.
    """
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], examples + TESTS)
    owners = rng.integers(clients, size=len(labels))
    rows = rng.normal(size=(2, 8))[labels] / 2 + rng.normal(size=(len(labels), 8))
    rows += rng.normal(size=(clients, 2, 8))[owners, labels]
    is_test = np.arange(len(labels)) % (examples + TESTS) >= examples
    rows[:, -1] = is_copied = rng.random(len(labels)) < copies
    seconds = np.where(is_copied, (owners + rng.integers(1, clients, len(labels))) % clients, -1)

    class Held(Workload):
        def missions(self):
            for client in range(clients):
                is_held = (owners == client) | (seconds == client)
                yield 0, client, np.flatnonzero(is_held & ~is_test)

    source = {"x": rows, "y": labels, "split": np.where(is_test, "test", "train")}
    scenario = Scenario(
        data={"source": source, "base_classes": 0},
        clients={"count": clients},
        missions={"mode": Held},
        gossip={"protocol": "thrifty"},
        runtime={"engine": "local"},
    )
    means = [rows[(labels == label) & ~is_test].mean(axis=0) for label in (0, 1)]
    return scenario.replace(changes), np.array(means)


@pytest.mark.parametrize(
    ("examples", "clients", "copies", "changes"),
    [
        (200, 20, 0, {}),
        (6000, 20, 0, {}),
        (1000, 4, 0, {"gossip.codec": "int8"}),
        (1000, 30, 0, {"topology": "ring"}),
        (1000, 20, 0.3, {}),
        (1000, 20, 0, {"network.loss": 0.2}),
    ],
    ids=str,
)
def test_static_data_ends_near_the_plain_mean_for_half_of_ledgers_bytes(
    examples, clients, copies, changes
):
    scenario, means = in_clients(examples, clients, copies, **changes)
    result = run(scenario)
    ledger = run(scenario.replace({"gossip.protocol": "ledger"})).summary
    summary, counts = result.summary, result.prototypes["counts"]
    assert summary["settled"]
    assert 0.95 * examples <= counts.min() <= counts.max() <= examples
    assert np.abs(result.prototypes["means"] - means).max() < 0.06
    assert summary["accuracy"]["min"] > summary["accuracy"]["pooled"] - 0.01
    assert summary["bytes"]["sent"] < ledger["bytes"]["sent"] / 2


def test_static_data_is_shared_in_a_few_round_trips_and_not_in_many_beats():
    scenario, _ = in_clients(200, 20, **{"missions.mode": "static", "runtime.until": "4s"})
    assert run(scenario).prototypes["counts"].min() > 150


def test_a_count_stops_at_the_slots_that_were_asked_for():
    faults = [{"kind": "garbled_messages", "clients": [0], "share": 0.1}]
    scenario, _ = in_clients(6000, 5, faults=faults, **{"gossip.options.slots": 4096})
    assert 3000 < np.median(run(scenario).prototypes["counts"]) <= 4096


def test_what_is_left_is_published_in_a_long_gap_between_missions():
    class Bursts(Workload):
        def missions(self):
            first, second, last = np.split(self.setup.rows, [170, 195])
            return [(1_000_000, 0, first), (2_000_000, 1, second), (3_600_000_000, 2, last)]

    scenario, _ = in_clients(100, 5, **{"missions.mode": Bursts, "runtime.until": "30min"})
    assert run(scenario).prototypes["counts"].sum(axis=1).min() >= 190
