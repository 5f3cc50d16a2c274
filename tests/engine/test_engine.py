"""Whole runs in this process, checked from their run folders."""

import random

import numpy as np
import pytest
from helpers import (
    assert_balanced,
    assert_exact,
    assert_stopped_with_bytes_in_flight,
    distance_from_plain_means,
    read_csv,
    read_summary,
    row_embedder,
    run,
    run_command,
    save_scenario,
)

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.mark.parametrize("seed", range(16))
def test_random_networks_are_exact_balanced_and_the_same_on_any_hosts(tmp_path, blobs, seed):
    rng = random.Random(seed)
    changes = {
        "seed": seed,
        "gossip": {
            "protocol": ["ledger", "central"][seed % 2],
            "every": rng.choice(["30ms", "1s"]),
        },
        "topology": {"generator": rng.choice(["ring", "star", "complete", "barabasi_albert"])},
        "network": {
            "latency": rng.choice(["0s", "20ms", "1500ms"]),
            "jitter": rng.choice(["0s", "2s"]),
            "bandwidth": rng.choice(["2kbit/s", "1Gbit/s"]),
            "loss": rng.choice([0, 0.1, 0.4]),
            "repeat": rng.choice([0, 0.3]),
        },
    }
    summary = run(tmp_path / "one", blobs, **changes)
    assert summary["settled"]
    assert summary["bytes"]["in_flight"] == 0
    assert_balanced(summary)
    assert_exact(tmp_path / "one", row_embedder(blobs))
    split = run(tmp_path / "split", blobs, runtime__actors=rng.randint(2, 8), **changes)
    assert split["fingerprint"] == summary["fingerprint"]
    assert read_csv(tmp_path / "split/metrics.csv") == read_csv(tmp_path / "one/metrics.csv")


@pytest.mark.parametrize("protocol", ["ledger", "central", "naive"])
def test_a_run_cut_short_counts_its_bytes_in_flight(tmp_path, blobs, protocol):
    changes = {"gossip__protocol": protocol, "runtime__until": "5s", "network__latency": "900ms"}
    one, many = (run(tmp_path / f"on{n}", blobs, runtime__actors=n, **changes) for n in (1, 8))
    assert (one["settled"], one["time"]) == (False, 5)
    assert all(one["bytes"].values())
    assert_balanced(one)
    assert (many["bytes"], many["fingerprint"]) == (one["bytes"], one["fingerprint"])
    assert max(float(row["time"]) for row in read_csv(tmp_path / "on1/observations.csv")) <= 5


def test_naive_overcounts_and_ends_ten_minutes_after_the_last_mission(tmp_path, blobs):
    summary = run(tmp_path / "run", blobs, gossip__protocol="naive")
    counts_agree, error = distance_from_plain_means(tmp_path / "run", row_embedder(blobs))
    assert not counts_agree
    assert error > 0.05
    assert summary["exact"]["largest_mean_error"] == pytest.approx(error, rel=1e-4)
    assert not any([summary["settled"], summary["exact"]["counts"], summary["exact"]["means"]])
    last_mission = float(read_csv(tmp_path / "run/observations.csv")[-1]["time"])
    assert summary["time"] == pytest.approx(last_mission + 600)


@pytest.mark.parametrize(
    "changes",
    [
        {"gossip__protocol": "isolated"},
        {"network__loss": 1},
        {"topology": {"generator": "erdos_renyi", "p": 0}},
    ],
)
def test_with_no_messages_the_clients_equal_the_isolated_reference(tmp_path, blobs, changes):
    summary = run(tmp_path / "run", blobs, **changes)
    assert summary["bytes"]["delivered"] == 0
    assert summary["accuracy"]["mean"] == pytest.approx(summary["accuracy"]["isolated"])
    assert summary["regret"] == pytest.approx(summary["isolated_regret"])
    assert summary["regret"] > 0.05


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"network__latency": "21ms"}, {"network__loss": 0.3}, {"missions__reshare": 0.3}],
)
def test_the_fingerprint_notices_a_change(tmp_path, blobs, change):
    assert (
        run(tmp_path / "a", blobs)["fingerprint"]
        != run(tmp_path / "b", blobs, **change)["fingerprint"]
    )


def test_the_fingerprint_ignores_the_hash_seed_and_the_evaluations(tmp_path, blobs):
    expected = run(tmp_path / "here", blobs, evaluation__points=3)["fingerprint"]
    scenario = save_scenario(tmp_path / "a.yaml", blobs)
    for hash_seed in ("1", "2"):
        run_command("run", scenario, "--out", tmp_path / hash_seed, PYTHONHASHSEED=hash_seed)
        assert read_summary(tmp_path / hash_seed)["fingerprint"] == expected


@pytest.mark.parametrize(("protocol", "hosts"), [("ledger", 1), ("ledger", 4), ("central", 3)])
def test_the_wall_clock_settles_on_the_same_prototypes(tmp_path, blobs, protocol, hosts):
    wall = {"runtime__clock": "wall", "runtime__speed": 50, "runtime__actors": hosts}
    summary = run(tmp_path / "wall", blobs, gossip__protocol=protocol, **wall)
    run(tmp_path / "virtual", blobs)
    assert (summary["settled"], summary["fingerprint"]) == (True, None)
    assert_balanced(summary)
    one, other = (np.load(tmp_path / name / "prototypes.npz") for name in ("wall", "virtual"))
    assert np.array_equal(one["counts"], other["counts"])
    np.testing.assert_allclose(one["means"], other["means"], atol=1e-5)


def test_the_wall_clock_stops_a_protocol_that_never_settles(tmp_path, blobs):
    wall = {"engine": "local", "clock": "wall", "speed": 50, "actors": 4, "until": "30s"}
    summary = run(
        tmp_path / "run", blobs, gossip__protocol="naive", runtime=wall, network__latency="3s"
    )
    assert_stopped_with_bytes_in_flight(summary)


@pytest.mark.parametrize(
    "changes",
    [
        {"clients__count": 1},
        {"clients__count": 1, "missions__count": 1},
        {"clients__count": 1, "gossip__protocol": "central"},
        {"clients__count": 60, "missions__examples": 1000},
        {"data__base_classes": 0},
        {"data__test_per_class": 0},
        {"missions__every": "30d", "gossip__every": "1ms", "network": {"latency": "1ms"}},
    ],
)
def test_runs_at_the_edges_settle_exactly(tmp_path, blobs, changes, monkeypatch):
    monkeypatch.undo()  # Their reports have to be drawn too.
    assert run(tmp_path / "run", blobs, **changes)["settled"]
    assert_exact(tmp_path / "run", row_embedder(blobs))


def test_a_run_that_ends_before_any_mission_has_no_regret(tmp_path, blobs):
    summary = run(tmp_path / "run", blobs, runtime__until="0s")
    assert (summary["settled"], summary["regret"], summary["examples"]["observed"]) == (
        False,
        None,
        0,
    )


@pytest.mark.parametrize("protocol", ["ledger", "central"])
def test_a_beat_shorter_than_the_round_trip_causes_no_needless_retries(tmp_path, blobs, protocol):
    changes = {"gossip": {"protocol": protocol, "every": "20ms"}, "topology": {"generator": "path"}}
    changes["missions__reshare"] = 0  # A slower network rightly needs more patches.
    near, far = (
        run(tmp_path / latency, blobs, network={"latency": latency}, **changes)["bytes"]["sent"]
        for latency in ("1ms", "200ms")
    )
    assert far < 1.1 * near


def test_a_wall_clock_too_fast_to_keep_up_with_says_so(tmp_path, blobs, capsys):
    run(tmp_path / "run", blobs, runtime__clock="wall", runtime__speed=100_000)
    assert "lower runtime.speed" in capsys.readouterr().err
    assert_exact(tmp_path / "run", row_embedder(blobs))
