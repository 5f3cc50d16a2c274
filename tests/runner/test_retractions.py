"""Retractions, forgetting and drift from end to end, against numpy and scikit-learn."""

import re
from time import sleep

import numpy as np
import pytest
import yaml
from interruptions import always_rolling_back, lasting
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from p2p_recon import (
    InputError,
    Learner,
    LedgerPeer,
    Retraction,
    Scenario,
    Traits,
    Workload,
    open_run,
    run,
)

PROTOCOLS = ["ledger", "central"]
RNG = np.random.default_rng(0)
NAMES, TRAINED = np.array(["ant", "bee", "cat", "dog"]), 160
LABELS = np.tile(NAMES, 60)
VECTORS = np.tile(1.2 * RNG.normal(size=(4, 6)), (60, 1)) + RNG.normal(size=(240, 6))
VECTORS = VECTORS.astype(np.float32)


def scenario(changes=None, **sections):
    return Scenario(
        data={"source": (VECTORS, LABELS), "base_classes": 0, "test_per_class": 20},
        clients={"count": 5},
        missions={"classes": 2, "examples": 3, "every": "4s", "reshare": 0.3},
        network={"loss": 0.1, "repeat": 0.1},
        evaluation={"points": 6},
        runtime={"engine": "local"},
    ).replace(changes, **sections)


def left(result, retractions=(), age=np.inf, client=None, time=None):
    """Return the distinct (class, row) that count, from the observations alone."""
    seen, time = result.observations, result.summary["time"] if time is None else time
    counts = (seen["time"] <= time) & (time - seen["time"] < age)
    for each in retractions:
        is_named = np.isin(seen["client"], each.get("clients", []))
        is_named |= np.isin(seen["example"], each.get("examples", []))
        if (at := float(each["at"][:-1])) <= time:
            counts &= ~(is_named & (seen["time"] <= at))
    counts &= client is None or seen["client"] == client
    return sorted(set(zip(seen["class"][counts], seen["example"][counts], strict=True)))


def assert_holds(result, client, examples):
    table = result.prototypes
    assert table["counts"][client].sum() == len(examples)
    for name, mean, count in zip(
        table["classes"], table["means"][client], table["counts"][client], strict=True
    ):
        rows = [row for label, row in examples if label == name]
        assert count == len(rows)
        if rows:
            np.testing.assert_allclose(mean, VECTORS[rows].mean(axis=0), atol=1e-5)


def accuracy_of(examples, truth=LABELS, tested=None, vectors=VECTORS):
    """Score the nearest mean on the test rows of the `tested` classes, by default its own."""
    names = sorted({label for label, _ in examples})
    means = np.array([vectors[[r for c, r in examples if c == name]].mean(0) for name in names])
    rows = TRAINED + np.flatnonzero(np.isin(truth[TRAINED:], tested or names))
    nearest = np.square(vectors[rows, None] - means).sum(axis=2).argmin(axis=1)
    return np.mean(np.array(names)[nearest] == truth[rows])


MIXED = [
    {"at": "9s", "clients": [1]},
    {"at": "12s", "examples": list(range(0, TRAINED, 5))},
    {"at": "15s", "examples": list(range(1, 60, 4)), "label": "dog"},
]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_everyone_ends_at_the_plain_mean_of_what_is_left(protocol):
    result = run(scenario({"gossip.protocol": protocol}, retractions=MIXED))
    examples = left(result, MIXED)
    assert len(examples) < len(left(result))
    assert {label for label, row in examples if row in MIXED[2]["examples"]} == {"dog"}
    for client in range(5):
        assert_holds(result, client, examples)
    summary = result.summary
    assert summary["exact"]["means"]
    assert [group["exact"] for group in summary["reach"]] == [True]
    assert summary["examples"]["distinct"] == len(examples)
    for time, pooled in zip(result.metrics["time"], result.metrics["accuracy_pooled"], strict=True):
        assert pooled == pytest.approx(accuracy_of(left(result, MIXED, time=time)))


def test_isolated_is_the_same_as_a_protocol_and_as_a_reference():
    gossip = {"protocol": "isolated", "forget_after": "14s"}
    result = run(scenario(gossip=gossip, retractions=MIXED))
    own = [left(result, MIXED, 14, client) for client in range(5)]
    for client in range(5):
        assert_holds(result, client, own[client])
    np.testing.assert_allclose(result.metrics["accuracy_mean"], result.metrics["accuracy_isolated"])
    tested = sorted({label for label, _ in left(result, MIXED, 14)})
    expected = np.mean([accuracy_of(each, tested=tested) if each else 0 for each in own])
    assert result.summary["accuracy"]["isolated"] == pytest.approx(expected)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_lda_is_scikit_learns_on_the_rows_that_are_left(protocol):
    keys = {"gossip.protocol": protocol, "head": "lda", "head_options.shrinkage": 1e-9}
    result = run(scenario(keys, retractions=MIXED))
    labels, rows = map(list, zip(*left(result, MIXED), strict=True))
    model = LinearDiscriminantAnalysis(priors=[0.25] * 4).fit(VECTORS[rows], labels)
    queries = np.random.default_rng(1).normal(size=(500, 6)).astype(np.float32)
    assert [each.nearest for each in result.predict(queries)] == model.predict(queries).tolist()
    assert result.summary["accuracy"]["pooled"] == model.score(VECTORS[TRAINED:], LABELS[TRAINED:])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_run_ends_with_what_is_young_enough(protocol):
    keys = {"gossip.protocol": protocol, "gossip.forget_after": "30s", "runtime.until": "50s"}
    result = run(scenario(keys, network={"loss": 0}))
    assert result.summary["time"] == 50
    examples = left(result, age=30)
    assert 0 < len(examples) < len(left(result))
    for client in range(5):
        assert_holds(result, client, examples)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("fault", [{"kind": "crash", "memory": "kept"}, {"kind": "offline"}])
def test_a_client_that_has_left_for_good_is_unlearned_and_not_stored(protocol, fault):
    faults, retractions = [fault | {"clients": [2], "at": "12s"}], [{"at": "50s", "clients": [2]}]
    result = run(scenario({"gossip.protocol": protocol}, faults=faults, retractions=retractions))
    for client in (0, 1, 3, 4):
        assert_holds(result, client, left(result, retractions))
    if fault["kind"] == "crash":
        assert not result.prototypes["counts"][2].any()
        assert not result.prototypes["means"][2].any()
        assert any("hasn't reached 1 client" in note for note in result.summary["notes"])


@pytest.mark.parametrize("memory", ["kept", "lost"])
def test_static_data_does_not_come_back_after_a_crash(memory):
    faults = [{"kind": "crash", "clients": [2], "at": "10s", "until": "40s", "memory": memory}]
    retractions = [{"at": "20s", "clients": [2]}]
    result = run(scenario({"missions.mode": "static"}, faults=faults, retractions=retractions))
    seen = result.observations
    kept = seen["client"] != 2
    for client in range(5):
        assert_holds(
            result, client, [*zip(seen["class"][kept], seen["example"][kept], strict=True)]
        )


@pytest.mark.parametrize(("protocol", "budget"), [("ledger", "1000B"), ("central", "300B")])
def test_a_spent_budget_leaves_nothing_withdrawn_in_what_is_stored(protocol, budget):
    holders = np.arange(len(LABELS)) // 4 % 5
    marked = np.column_stack([VECTORS, holders == 1])
    source = {"inputs": marked, "labels": LABELS, "client": holders}
    keys = {"data.source": source, "data.standardise": False, "missions.mode": "static"}
    keys |= {"gossip.protocol": protocol, "gossip.budget": budget}
    result = run(scenario(keys, retractions=[{"at": "60s", "clients": [1]}]))
    assert not result.prototypes["means"][..., -1].any()
    assert any("a retraction hasn't reached" in note for note in result.summary["notes"])


def test_a_side_that_never_hears_of_a_retraction_is_exact_on_what_reached_it():
    faults = [{"kind": "partition", "groups": [[0, 1], [2, 3, 4]], "at": "60s"}]
    result = run(scenario(faults=faults, retractions=[{"at": "70s", "clients": [0]}]))
    reach = {tuple(group["clients"]): group for group in result.summary["reach"]}
    assert reach[2, 3, 4]["examples"] == TRAINED > reach[0, 1]["examples"]
    assert reach[2, 3, 4]["exact"]
    assert reach[0, 1]["exact"]
    assert not result.summary["exact"]["counts"]
    assert result.prototypes["counts"].any(axis=1).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_run_that_is_rebuilt_from_every_checkpoint_is_the_same_run(protocol):
    missions = {
        "mode": "stream",
        "duration": "24s",
        "drift": [{"at": "8s", "swap": NAMES[:2].tolist()}],
    }
    gossip = {"protocol": protocol, "forget_after": "10s"}
    given = scenario(missions=missions, gossip=gossip, retractions=MIXED, runtime={"actors": 2})
    with always_rolling_back(60):
        found = run(given)
    assert found.summary["recoveries"]["rollbacks"] >= 3
    whole = run(given)
    assert lasting(found.summary) == lasting(whole.summary)
    np.testing.assert_equal(found.metrics, whole.metrics)
    np.testing.assert_equal(found.prototypes, whole.prototypes)


def test_a_class_that_loses_every_example_is_not_tested_stored_or_answered(tmp_path):
    retractions = [{"at": "60s", "examples": np.flatnonzero(LABELS[:TRAINED] == "bee")}]
    run(scenario({"evaluation.trace": True}, retractions=retractions), out=tmp_path / "out")
    result = open_run(tmp_path / "out")
    assert result.prototypes["classes"].tolist() == ["ant", "cat", "dog"]
    expected = accuracy_of(left(result, retractions))
    assert result.summary["accuracy"]["mean"] == pytest.approx(expected)
    assert {each.nearest for each in result.predict(VECTORS)} == {"ant", "cat", "dog"}
    assert "forgot it" in result.explain(0, "bee")
    assert result.summary["retractions"][0]["examples"] == retractions[0]["examples"].tolist()
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for words in ("40 examples withdrawn", "Both references leave", "Fixed upright"):
        assert words in page
    assert run(result.scenario).summary["fingerprint"] == result.summary["fingerprint"]


@pytest.mark.parametrize("head", ["nearest-mean", "lda"])
def test_a_run_may_end_with_nothing(head):
    result = run(scenario(head=head, retractions=[{"at": "60s", "clients": "all"}]))
    assert result.summary["examples"]["distinct"] == result.prototypes["means"].size == 0
    assert result.summary["accuracy"]["mean"] is None
    assert result.summary["regret"] is not None
    assert "5 clients withdraw" in repr(result)
    with pytest.raises(InputError, match="knows no class"):
        result.predict(VECTORS)


@pytest.mark.usefixtures("without_report")
def test_a_run_that_withdraws_more_rows_than_a_file_may_list_opens(tmp_path):
    retractions = [{"at": "1s", "examples": [*range(TRAINED)] * 70}]
    result = run(scenario({"gossip.protocol": "isolated"}, retractions=retractions))
    assert any("nobody has seen" in note for note in result.summary["notes"])
    assert open_run(result.save(tmp_path / "out")).summary == result.summary


def test_a_row_of_a_base_class_is_refused():
    retractions = [{"at": "9s", "examples": [1, 4]}]
    with pytest.raises(InputError, match=r"retractions\.0\.examples: row 4 is of a base class"):
        run(scenario({"data.base_classes": 1}, retractions=retractions))


def test_a_test_row_is_not_said_to_count_later():
    notes = run(scenario(retractions=[{"at": "9s", "examples": [TRAINED]}])).summary["notes"]
    (note,) = (note for note in notes if note.startswith("retractions"))
    assert f"1 held-out row, such as {TRAINED}" in note


def test_a_note_says_that_all_is_forgotten():
    result = run(scenario({"gossip.forget_after": "1s", "runtime.until": "5min"}))
    assert any("younger than gossip.forget_after" in note for note in result.summary["notes"])


def test_drift_without_a_stream_names_the_mode():
    with pytest.raises(InputError, match=r"it needs missions\.mode: stream"):
        scenario({"missions.drift": [{"at": "5s", "swap": ["ant", "bee"]}]})


class Mine(Learner):
    pass


class MyLedger(LedgerPeer):
    pass


ONE = [{"at": "5s", "clients": [1]}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gossip.protocol": "thrifty"}, "retractions: gossip.protocol is thrifty, .* ledger"),
        ({"gossip.protocol": MyLedger}, "retractions: gossip.protocol is .*MyLedger"),
        ({"learner.name": Mine}, "retractions: learner.name is .*Mine"),
        ({"learner.name": "dpsgd"}, "retractions: learner.name is dpsgd"),
        ({"privacy.min_examples": 2}, "retractions: can't go with privacy"),
        (
            {"retractions": [], "gossip.forget_after": "9s", "gossip.protocol": "flood"},
            "gossip.forget_after: gossip.protocol is flood",
        ),
        ({"retractions": [{"clients": [1]}]}, "retractions.0.at: is missing"),
        ({"retractions": [{"at": "1s"}]}, "retractions.0.clients: is missing"),
        ({"retractions": [{"at": "1s", "clients": [9]}]}, "retractions.0.clients: .*9"),
        ({"retractions": [{"at": "1s", "examples": [240]}]}, "0.examples: .* no row '240'"),
        ({"retractions": [{"at": "1s", "examples": [True]}]}, "0.examples: must be a list"),
        ({"retractions": [{"at": "1s", "examples": [1], "label": "dgo"}]}, "0.label: .*'dog'"),
        ({"missions.mode": "stream", "missions.drift": [{"at": "1s"}]}, "drift: each item needs"),
        (
            {"missions.mode": "stream", "missions.drift": [{"at": "1s", "domain": "x"}]},
            "drift.0: there is no domain 'x'",
        ),
        ({"missions.mode": "stream", "missions.duration": "900d"}, "duration: is so long"),
    ],
)
def test_what_cannot_be_done_is_refused_by_key(changes, message):
    with pytest.raises(InputError, match=message):
        run(scenario(retractions=ONE).replace(changes))


def test_an_error_in_a_file_names_its_line(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(
        yaml.safe_dump({"retractions": [*ONE, {"at": "1s"}]})
    )
    with pytest.raises(InputError, match=re.escape("line 5: retractions.1.clients")):
        Scenario.load(path)


def test_a_learner_that_gives_the_trait_is_told():
    told = []

    class Listening(Learner):
        traits = Traits(gives=("means", "embeddings", "retractions"))

        def on_retraction(self, retraction):
            told.append((self.setup.address, retraction))

    run(scenario({"learner.name": Listening}, retractions=ONE))
    assert told == [(1, Retraction(5_000_000, 1))]


def test_after_a_swap_the_test_set_has_the_new_labels_and_forgetting_recovers():
    drift = [{"at": "30s", "swap": ["ant", "bee"]}]
    given = scenario(missions={"mode": "stream", "duration": "60s", "drift": drift})
    swapped = np.tile(NAMES[[1, 0, 2, 3]], 60)
    result = run(given.replace({"gossip.forget_after": "15s", "evaluation.metrics": "worst-class"}))
    seen = result.observations
    expected = np.where(seen["time"] < 30, LABELS[seen["example"]], swapped[seen["example"]])
    np.testing.assert_equal(seen["class"], expected)
    for time, pooled in zip(result.metrics["time"], result.metrics["accuracy_pooled"], strict=True):
        truth = LABELS if time < 30 else swapped
        assert pooled == pytest.approx(accuracy_of(left(result, age=15, time=time), truth))
    assert result.summary["metrics"]["worst_class"] > 0.6
    assert result.summary["accuracy"]["mean"] > run(given).summary["accuracy"]["mean"] + 0.1


def test_a_relabelled_row_follows_only_the_later_drifts():
    drift = [{"at": "10s", "swap": ["ant", "dog"]}, {"at": "20s", "swap": ["dog", "bee"]}]
    drift += [{"at": "30s", "labels": {"bee": "cat"}}]
    retractions = [{"at": "10s", "examples": list(range(0, TRAINED, 3)), "label": "dog"}]
    missions = {"mode": "stream", "duration": "40s", "drift": drift}
    result = run(scenario(missions=missions, retractions=retractions))
    seen = result.observations
    is_relabelled = (seen["example"] % 3 == 0) & (seen["time"] > 10)
    periods = np.digitize(seen["time"][is_relabelled], [20, 30])
    assert set(periods) == {0, 1, 2}
    np.testing.assert_equal(seen["class"][is_relabelled], np.array(["dog", "bee", "cat"])[periods])
    assert_holds(result, 0, left(result, retractions))


def test_a_label_that_cannot_be_followed_through_a_drift_is_refused():
    drift = [{"at": "5s", "labels": {"dog": "cat"}}, {"at": "20s", "swap": ["dog", "bee"]}]
    retractions = [{"at": "10s", "examples": [0], "label": "dog"}]
    with pytest.raises(InputError, match=r"retractions\.0\.label: .* the drift at 20"):
        run(scenario(missions={"mode": "stream", "drift": drift}, retractions=retractions))


@pytest.mark.parametrize(
    ("domains", "message"),
    [("all", "ignore_columns: .* gives times"), (None, "drift.0: there is no domain 'b'")],
)
def test_a_table_with_times_cannot_drift_to_a_domain(domains, message):
    rows = np.arange(len(LABELS))
    source = {"inputs": VECTORS, "labels": LABELS, "time": rows // 8}
    source |= {"domain": np.where(rows // 4 % 2, "b", "a")} if domains else {}
    missions = {"mode": "stream", "drift": [{"at": "10s", "domain": "b"}]}
    with pytest.raises(InputError, match=message):
        run(scenario({"data.source": source, "data.domains": domains}, missions=missions))


def test_on_the_wall_clock_each_host_marks_by_its_own_period():
    class Slow(Learner):
        def predict(self, known, queries):
            sleep(0.005)  # Other Hosts go on to later evaluations meanwhile.
            return super().predict(known, queries)

    turn = dict(zip(NAMES.tolist(), np.roll(NAMES, 1).tolist(), strict=True))
    drift = [{"at": f"{second}s", "labels": turn} for second in range(1, 20)]
    keys = {"learner.name": Slow, "gossip.protocol": "isolated", "evaluation.points": 20}
    keys |= {"runtime.clock": "wall", "runtime.speed": 100, "runtime.actors": 3}
    missions = {"mode": "stream", "every": "2s", "duration": "20s", "drift": drift}
    metrics = run(scenario(missions=missions).replace(keys)).metrics
    np.testing.assert_allclose(metrics["accuracy_mean"], metrics["accuracy_isolated"])


def test_a_long_stream_is_refused_if_its_sightings_would_not_fit():
    given = scenario(missions={"mode": "stream", "duration": "10s"})
    given = given.replace({"runtime.memory": "20MB", "runtime.until": "10s"})
    run(given)
    with pytest.raises(InputError, match=r"would need about .* a shorter missions\.duration"):
        run(given.replace({"missions.duration": "6h", "runtime.until": None}))


def test_thrifty_has_slots_for_the_rows_that_drift_into_a_class():
    source = np.arange(2400, dtype=np.float32)[:, None], np.arange(2400) % 8
    drift = [{"at": "0s", "labels": dict.fromkeys(range(1, 8), 0)}]
    missions = {"mode": "stream", "duration": "60s", "examples": 40, "drift": drift}
    keys = {"data.source": source, "gossip.protocol": "thrifty", "gossip.growth": 0}
    result = run(scenario(missions=missions).replace(keys))
    assert result.prototypes["counts"].sum(axis=1).min() > 0.97 * len(left(result))


def test_a_note_says_that_a_drift_follows_the_last_mission():
    drift = [{"at": "5min", "swap": ["ant", "bee"]}]
    result = run(scenario(missions={"mode": "stream", "duration": "10s", "drift": drift}))
    assert any("follows the last mission" in note for note in result.summary["notes"])


def test_a_stream_moves_on_to_another_domain(shifted):
    missions = {"mode": "stream", "duration": "40s", "drift": [{"at": "20s", "domain": "b"}]}
    data = {"source": shifted, "domains": ["a", "b"]}
    result = run(scenario(data=data, missions=missions, gossip={"forget_after": "8s"}))
    seen, times, pooled = result.observations, *map(result.metrics.get, ("time", "accuracy_pooled"))
    domains = np.load(shifted)["domains"][seen["example"]]
    np.testing.assert_equal(domains, np.where(seen["time"] < 20, "a", "b"))
    assert (pooled[(times < 20) | (times > 28)] == 1).all()
    assert pooled.min() < 0.9


class Reversing(Workload):
    def missions(self):
        yield 0, 0, self.setup.rows
        yield 10_000_000, 1, self.setup.rows[:1]

    def drift(self):
        yield 5_000_000, 3 - self.setup.labels, self.test_rows()[:30]


def test_a_users_workload_changes_the_test_rows():
    result = run(scenario({"missions.mode": Reversing, "gossip.protocol": "thrifty"}))
    truth = np.tile(NAMES[::-1], 60)[: TRAINED + 30]
    assert result.summary["accuracy"]["pooled"] == pytest.approx(accuracy_of(left(result), truth))
    assert result.metrics["accuracy_pooled"][0] > 0.7 > result.summary["accuracy"]["pooled"]
