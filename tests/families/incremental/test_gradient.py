"""iCaRL, Lower, Upper and OML, on images small enough to learn in seconds."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_balanced
from PIL import Image

from p2p_recon import Scenario, open_run, run, run_sweep
from p2p_recon.core.codec import Codecs, Float32
from p2p_recon.core.model import Model
from p2p_recon.families.incremental.averaging import average
from p2p_recon.families.incremental.baselines import distillation
from p2p_recon.families.incremental.exemplars import Exemplar, ExemplarMemory

SIDE, CLASSES = 16, 8
MODEL_BYTES = 4 * (113_088 + 4 * 128)
"""conv4's parameters and its batch norm's statistics, without the head."""


@pytest.fixture(scope="module", autouse=True)
def _patterns(tmp_path_factory):
    """In mini-ImageNet's layout: each class is a pattern of colours under noise."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for label in range(CLASSES):
        (place := folder / "mini-imagenet" / f"n{label}").mkdir(parents=True)
        pattern = np.kron(rng.integers(64, 192, size=(2, 2, 3)), np.ones((8, 8, 1)))
        for number in range(24):
            pixels = (pattern + rng.normal(0, 20, pattern.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(place / f"{number:02}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("P2P_RECON_DATA", str(folder))
        yield


def scenario(name, **changes):
    return Scenario(
        data={"source": "mini-imagenet", "image_size": SIDE},
        backbone={"pretraining": {"loss": "classification", "episodes": 40, "batch": 16}},
        learner={"name": name, "epochs": 4, "batch": 16, "exemplars": 32, "server_steps": 20},
        clients={"count": 2},
        missions={"mode": "rounds", "classes": 1, "examples": 20, "every": "5min"},
        network={"bandwidth": "100Mbit/s"},
        evaluation={"points": 2, "cross_entropy": True},
        runtime={"engine": "local"},
    ).replace(**changes)


def test_icarl_learns_the_field_classes_and_keeps_the_base_ones(tmp_path):
    result = run(scenario("icarl"), out=tmp_path)
    summary, metrics = result.summary, result.metrics
    assert min(summary["accuracy"]["base"], summary["accuracy"]["field"]) > 0.85
    assert metrics["accuracy_aggregator"][-1] == summary["accuracy"]["min"]
    assert (summary["settled"], summary["counters"]) == (True, {"averages": 2})
    # Four models go up and four come down. Each class's exemplars go up once and down twice.
    heads = 4 * 65 * (5 + 5 + 6 + 6 + 7 + 7 + 8 + 8)
    pixels = 3 * SIDE**2 * ((6 + 6 + 4 + 4) + 2 * (5 + 5 + 4 + 4))
    assert summary["bytes_by_content"]["vectors"] == 8 * MODEL_BYTES + heads + pixels

    assert not (tmp_path / "prototypes.npz").exists()
    opened = open_run(tmp_path)
    assert (opened.prototypes, opened.summary["exact"], repr(opened)) == ({}, None, repr(result))
    assert opened.observations["class"].tolist() == result.observations["class"].tolist()


def test_lower_learns_its_mission_and_forgets_the_rest():
    changes = {"clients": {"count": 1}, "learner": {"epochs": 10, "learning_rate": 0.05}}
    first, last = (
        run(scenario("lower", missions={"classes": 2, "count": count}, **changes)).summary
        for count in (1, 2)
    )
    assert first["evals"][0]["accuracy"] > 0.9
    assert first["accuracy"]["field"] > 0.9
    assert 0.4 < last["accuracy"]["field"] < 0.7
    assert last["accuracy"]["base"] < 0.3


def test_upper_knows_every_class_and_sends_nothing():
    summary = run(scenario("upper")).summary
    assert min(summary["accuracy"]["base"], summary["accuracy"]["field"]) > 0.9
    assert summary["bytes"]["sent"] == 0


def test_oml_forgets_less_after_meta_training():
    def final(episodes):
        recipe = {"episodes": episodes, "classes": 6, "min_shots": 3, "max_shots": 3}
        keys = Scenario(
            data={"field_classes": 10, "field_examples": 15},
            backbone={"last_channels": 1024, "pretraining": recipe | {"dropout": 0}},
            learner={"name": "oml", "learning_rate": 0.003},
            clients={"count": 1},
            missions={"mode": "rounds", "classes": 1},
            runtime={"engine": "local"},
        )
        return run(keys).summary["accuracy"]["mean"]

    assert final(80) > final(0) + 0.3


BAD_LINKS = {"loss": 0.3, "repeat": 0.2, "reorder": 0.2}
QUICK = {"epochs": 1, "server_steps": 2}


def test_bad_links_and_kept_memories_change_no_weight():
    """Crashes fall between the rounds, and each peer then goes on from its plain state."""
    clean = scenario("icarl", learner=QUICK | {"wait": "2min"})
    crashes = [
        {"kind": "crash", "clients": [who], "at": f"{at}s", "until": f"{at + 2}s", "memory": "kept"}
        for who, at in ((0, 300.001), ("aggregator", 310), (1, 500), ("aggregator", 550))
    ]
    hostile = run(clean.replace(network=BAD_LINKS, faults=crashes[1:])).summary
    assert hostile["settled"]
    assert hostile["drops"]["lost"]
    assert_balanced(hostile)
    assert hostile["cross_entropy"] == run(clean).summary["cross_entropy"]
    assert run(clean.replace(faults=crashes[:1])).summary["settled"]


@pytest.mark.parametrize("who", [1, "aggregator"])
def test_after_a_lost_memory_all_end_with_one_model(who):
    at = 700 if who == 1 else 400
    crash = {
        "kind": "crash",
        "clients": [who],
        "at": f"{at}s",
        "until": f"{at + 9}s",
        "memory": "lost",
    }
    result = run(scenario("icarl", learner=QUICK, network=BAD_LINKS, faults=[crash]))
    assert result.summary["settled"]
    assert (result.spread["known"][-1] == 1).all()
    assert result.summary["evals"][-1]["cross_entropy"] == result.summary["cross_entropy"]["mean"]


def test_a_client_with_no_mission_holds_the_average_up_for_the_wait():
    learner = QUICK | {"training_time": "20s", "wait": "20min"}
    summary = run(scenario("lower", learner=learner, clients={"count": 5})).summary
    assert summary["counters"] == {"averages": 1}
    assert 300 + 1220 < summary["time"] < 300 + 1225


def test_a_budget_caps_the_weights_and_a_codec_shrinks_them():
    gossip = {"codec": "int8", "budget": "150kB"}
    summary = run(scenario("lower", learner=QUICK, gossip=gossip)).summary
    assert (summary["settled"], summary["counters"]) == (True, {"averages": 1})
    assert MODEL_BYTES / 4 < summary["budget"]["most_sent"] < 150_000


def test_a_slow_rate_sends_no_model_twice():
    summary = run(scenario("lower", learner=QUICK, gossip={"budget": "1kB/s"})).summary
    assert summary["counters"]["averages"]
    assert summary["bytes_by_use"]["duplicate"] == 0


def test_a_late_model_is_averaged_with_those_that_came_in_time():
    """Lower's aggregator takes no step, so two averages of one model each come to that of both."""
    on_time = scenario("lower", learner=QUICK, missions={"count": 1})
    outage = {"kind": "offline", "clients": [1], "at": "299s", "until": "305s"}
    late, usual = (run(each).summary for each in (on_time.replace(faults=[outage]), on_time))
    assert (late["counters"]["averages"], usual["counters"]["averages"]) == (2, 1)
    assert late["cross_entropy"] == pytest.approx(usual["cross_entropy"], rel=1e-4)


def test_learners_that_bring_their_own_pretraining_get_their_own_panels():
    keys = scenario("prototypes", learner=QUICK).to_dict()
    keys |= {"backbone": {"pretraining": {"episodes": 0}}, "gossip": {}}
    figure = run_sweep(Scenario(**keys), {"learner.name": ["prototypes", "lower"]}).plot()
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["prototypical pretraining", "classification pretraining"]


def test_a_seed_gives_one_result_on_one_host_or_many():
    one = scenario("icarl", learner=QUICK, missions={"mode": "staggered", "examples": 9})
    first, second = (run(each).summary for each in (one, one.replace(runtime={"actors": 2})))
    assert (first["fingerprint"], first["cross_entropy"]) == (
        second["fingerprint"],
        second["cross_entropy"],
    )


@pytest.mark.ray
def test_icarl_trains_inside_ray_actors():
    local = scenario("icarl", clients={"count": 1}, missions={"classes": 4})
    summary = run(local.replace(runtime={"engine": "ray"})).summary
    assert summary["fingerprint"] == run(local).summary["fingerprint"]
    assert summary["accuracy"]["field"] > 0.85
    assert len({actor["pid"] for actor in summary["actors"]}) == 2


def test_a_sweep_puts_every_learner_on_one_plot():
    axes = {"learner.name": ["prototypes", "icarl", "lower", "upper"]}
    result = run_sweep(scenario("prototypes", learner=QUICK), axes)
    (axes,) = [each for each in result.plot("accuracy").axes if each.get_ylabel()]
    legend = [text.get_text()[1:] for text in axes.figure.legends[0].texts]
    assert legend[:4] == ["ledger", "icarl", "lower", "upper"]
    assert legend[4:] == ["pooled (reference)", "isolated (reference)"]
    assert len(set(result.table["pooled"])) == 1
    sent = result.table["bytes_per_client"]
    assert sent[1] > sent[2] > 100 * sent[0] > sent[3] == 0
    assert (
        result.table["accuracy"][2]
        == run(scenario("lower", learner=QUICK)).summary["accuracy"]["mean"]
    )


def test_a_row_of_the_head_is_averaged_over_those_that_have_its_class():
    def model(value, classes):
        head, counts = np.full((len(classes), 2), value, np.float32), np.ones(len(classes), int)
        return Model({"w": np.float32([value])}, np.array(classes), head, counts)

    mean = average([model(1, [0, 5]), model(3, [1, 5])], old=model(9, [2, 5]))
    assert (mean.weights["w"], mean.classes.tolist()) == (2, [0, 1, 2, 5])
    assert (mean.head[:, 0].tolist(), mean.counts.tolist()) == ([1, 3, 9, 2], [1, 1, 1, 3])
    assert replace(mean).key == mean.unpack(mean.pack(Codecs(Float32)), Codecs(Float32)).key


def test_exemplars_are_balanced_and_the_same_in_any_order():
    offered = [Exemplar(number % 5, number, b"") for number in range(100)]
    at_once, bit_by_bit = ExemplarMemory(22, 0).plus(offered), ExemplarMemory(22, 0)
    for rows in np.array_split(np.random.default_rng(0).permutation(200) % 100, 30):
        bit_by_bit = bit_by_bit.plus(offered[row] for row in rows)
    assert bit_by_bit.kept == at_once.kept != ExemplarMemory(22, 1).plus(offered).kept
    assert np.bincount([each.label for each in at_once.kept]).tolist() == [4] * 5


def test_distillation_is_cross_entropy_at_temperature_2_on_the_old_classes():
    penalty = distillation(torch.tensor([[9.0, 9.0], [0.0, 2.0]]), np.array([0, 2]))
    targets, guesses = (np.exp(at) / np.exp(at).sum() for at in ([0, 1], [2, 0]))
    found = penalty(SimpleNamespace(logits=torch.tensor([[4.0, 50.0, 0.0]]), rows=np.array([1])))
    assert found.item() == pytest.approx(-targets @ np.log(guesses))
