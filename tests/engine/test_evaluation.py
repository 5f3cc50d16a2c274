"""Samples of large fleets, and the paper's three evaluations of a round."""

from collections import Counter

import numpy as np
import pytest
from helpers import BASE_CLASSES, TEST_PER_CLASS, planned, sightings, small

import p2p_recon
from p2p_recon.engine.plan import draw_samples
from p2p_recon.scenario.schema import Scenario


def test_every_running_client_is_as_likely_to_be_drawn():
    keys = Scenario.model_validate({"clients": {"count": 30}, "evaluation": {"sample": 3}})
    samples = draw_samples(keys, list(range(5_000)), lambda client, _: client < 10).values()
    drawn = Counter(client for sample in samples for client in sample)
    assert {len(sample) for sample in samples} == {3}
    assert [drawn[client] for client in range(10)] == pytest.approx([1_500] * 10, abs=100)


def test_a_sample_is_within_its_stated_error_of_the_whole_fleet(blobs):
    faults = [{"kind": "crash", "clients": "10%", "at": "1s", "memory": "kept"}]
    fleet = small(blobs, clients={"count": 210}, missions={"every": "20s"}, faults=faults)
    fleet = fleet.replace(evaluation={"points": 12})
    whole, sampled = (
        p2p_recon.run(fleet.replace({"evaluation.sample": "all"})),
        p2p_recon.run(fleet),
    )
    errors, evaluated = (sampled.metrics[key] for key in ("sampling_error", "clients_evaluated"))
    gaps = np.abs(sampled.metrics["accuracy_mean"] - whole.metrics["accuracy_mean"])
    assert (evaluated[:-1].max(), evaluated[-1], errors[-1]) == (50, 189, 0)
    assert np.mean(gaps[errors > 0] <= errors[errors > 0]) >= 0.8
    assert 0.15 < gaps.sum() / errors.sum() < 0.7  # A normal error is 0.41 of its 95% interval.
    assert (
        abs(sampled.summary["regret"] - whole.summary["regret"]) < sampled.summary["regret_error"]
    )
    assert (whole.summary["regret_error"], "from sampling" in str(whole)) == (0, False)
    assert "from sampling" in str(sampled)
    assert np.array_equal(sampled.metrics["clients_running"], whole.metrics["clients_running"])
    for key in ("fingerprint", "accuracy", "exact"):
        assert sampled.summary[key] == whole.summary[key]


def test_a_sample_takes_all_where_few_are_running(blobs):
    faults = [{"kind": "join", "clients": list(range(3, 40)), "at": "1000s"}]
    fleet = small(blobs, clients={"count": 40}, missions={"count": 2}, faults=faults)
    whole, sampled = (p2p_recon.run(fleet.replace({"evaluation.sample": n})) for n in ("all", 4))
    assert sampled.metrics["clients_evaluated"][0] == 3
    assert sampled.summary["regret"] == whole.summary["regret"]
    assert sampled.summary["regret_error"] == 0


@pytest.mark.parametrize("rounds", [2, 3, 7, 9, 13, 17])
@pytest.mark.parametrize("points", [4, 6])
def test_the_regret_of_rounds_takes_each_slice_and_each_phase_once(blobs, rounds, points):
    missions = {"mode": "rounds", "every": "12s", "count": rounds, "reshare": 1}
    plan = planned(small(blobs, missions=missions, evaluation={"points": points}))
    since_s = np.array(plan.regret_times_us) / 1e6 - 12
    assert (since_s // (12 * (rounds - 1) / points)).tolist() == list(range(points))
    assert sorted(since_s % 12) == [12 * (index + 0.5) / points for index in range(points)]


def test_a_single_round_has_no_regret_and_says_why(blobs):
    result = p2p_recon.run(small(blobs, missions={"mode": "rounds", "count": 1}))
    assert (result.summary["regret"], result.summary["isolated_regret"]) == (None, None)
    assert any("no regret" in note for note in result.summary["notes"])


def test_clients_with_one_table_are_marked_apart_if_they_have_predictions_of_their_own(blobs):
    class Stubborn(p2p_recon.Learner):
        def observe(self, mission, known):
            return None

        def predict(self, known, queries):
            return super().predict(known, queries) * self.setup.address

    metrics = p2p_recon.run(small(blobs, clients={"count": 2}, learner={"name": Stubborn})).metrics
    assert (metrics["accuracy_min"] < metrics["accuracy_max"]).all()


def plain_accuracy(blobs, examples):
    """On base classes and on the classes of these (class, row) pairs, with just those competing."""
    embeddings, labels = (np.load(blobs)[name] for name in ("embeddings", "labels"))
    rows_of = {name: np.flatnonzero(labels == name) for name in np.unique(labels).tolist()}
    base = {name: rows_of[name][:-TEST_PER_CLASS] for name in list(rows_of)[:BASE_CLASSES]}
    field = {name: list({row for other, row in examples if other == name}) for name, _ in examples}
    names = np.array([*base, *field])
    means = np.array([embeddings[rows].mean(axis=0) for rows in (base | field).values()])

    def accuracy_on(classes):
        tests = np.concatenate([rows_of[name][-TEST_PER_CLASS:] for name in classes])
        nearest = np.linalg.norm(embeddings[tests, None] - means, axis=2).argmin(axis=1)
        return np.mean(names[nearest] == labels[tests])

    return np.mean([accuracy_on(classes) for classes in (base, field) if classes])


def test_rounds_give_the_papers_eval_0_1_and_2(blobs):
    missions = {"mode": "rounds", "every": "10s", "count": 2, "reshare": 0}
    scenario = small(blobs, clients={"count": 3}, missions=missions, gossip={"protocol": "central"})
    result = p2p_recon.run(scenario)
    seen, times = sightings(result), result.metrics["time"].tolist()
    assert {each[:2] for each in seen} == {(at, who) for at in (10, 20) for who in range(3)}
    server = dict(zip(times, result.metrics["accuracy_aggregator"], strict=True))
    clients = dict(zip(times, result.metrics["accuracy_known"], strict=True))
    first_round = [each[2:] for each in seen if each[0] == 10]
    own = [[each[2:] for each in seen if each[:2] == (10, who)] for who in range(3)]
    assert server[9.999999] == pytest.approx(plain_accuracy(blobs, []))
    assert clients[10] == pytest.approx(np.mean([plain_accuracy(blobs, each) for each in own]))
    assert server[19.999999] == pytest.approx(plain_accuracy(blobs, first_round))
    assert server[times[-1]] == pytest.approx(plain_accuracy(blobs, [each[2:] for each in seen]))
