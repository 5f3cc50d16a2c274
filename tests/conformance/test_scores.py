"""Losses, validation rows and each client's own rows, against plain torch and numpy."""

import copy

import numpy as np
import pytest
import torch
from interruptions import interrupted
from PIL import Image
from torch import nn
from torch.nn import functional

from p2p_recon import InputError, Scenario, open_run, run, run_sweep

pytestmark = pytest.mark.usefixtures("without_report")

RNG = np.random.default_rng(0)
CLIENTS = np.repeat(np.arange(5), [40, 60, 48, 52, 40])
LABELS = (CLIENTS + RNG.choice(3, 240, p=[0.7, 0.2, 0.1])) % 3
INPUTS = (1.5 * np.eye(4)[LABELS] + RNG.normal(size=(240, 4))).astype(np.float32)
SPLIT = np.tile(["train", "train", "val", "test"], 60)
SPLIT[(CLIENTS == 4) & (SPLIT == "test")] = "train"  # So one client has no test rows.
ROWS = {"inputs": INPUTS, "labels": LABELS, "client": CLIENTS, "split": SPLIT}
torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
SGD = {"name": "dpsgd", "model": MODEL, "rounds": 4, "learning_rate": 0.5}


def scenario(source=ROWS, keys=None, **sections):
    return Scenario(
        data={"source": source, "base_classes": 0},
        missions={"mode": "static"},
        topology={"generator": "ring"},
        evaluation={"points": 2},
        runtime={"engine": "local"},
    ).replace(keys, **sections)


def without(*names):
    return {name: column for name, column in ROWS.items() if name not in names}


def rows_of(split, client=None):
    return np.flatnonzero((split == SPLIT) & (client is None or client == CLIENTS))


def loss_of(model, rows, loss=functional.cross_entropy):
    return loss(model(torch.tensor(INPUTS[rows])), torch.tensor(LABELS[rows]))


def accuracy_of(model, rows):
    return (model(torch.tensor(INPUTS[rows])).argmax(dim=1).numpy() == LABELS[rows]).mean()


def trained_alone(client, loss=functional.cross_entropy):
    optimiser = torch.optim.SGD((model := copy.deepcopy(MODEL)).parameters(), 0.5)
    for _ in range(4):
        optimiser.zero_grad()
        loss_of(model, rows_of("train", client), loss).backward()
        optimiser.step()
    return model


def nearest_mean(trained, rows):
    classes = np.unique(LABELS[trained])
    means = np.array([INPUTS[trained][LABELS[trained] == each].mean(axis=0) for each in classes])
    answers = classes[np.linalg.norm(INPUTS[rows, None] - means, axis=2).argmin(axis=1)]
    return (answers == LABELS[rows]).mean()


def assert_local(result, own, alone):
    expected = {"mean": np.mean(own), "p10": np.percentile(own, 10), "std": np.std(own)}
    expected |= {"isolated": np.mean(alone), "isolated_p10": np.percentile(alone, 10)}
    found = result.summary["local_accuracy"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert found["clients"] == len(own)


@pytest.mark.parametrize("own_loss", [None, nn.MultiMarginLoss()])
def test_losses_equal_torchs(own_loss):
    result = run(scenario(learner=SGD | ({"loss": own_loss} if own_loss else {})))
    loss, models = own_loss or functional.cross_entropy, list(map(result.model, range(5)))

    def mean(models, rows):
        losses = (loss_of(model, rows(client), loss) for client, model in enumerate(models))
        return pytest.approx(np.mean([each.item() for each in losses]), abs=1e-5)

    found, alone = result.summary["loss"], [trained_alone(client, loss) for client in range(5)]
    assert found["mean"] == mean(models, lambda _: rows_of("test"))
    assert found["isolated"] == mean(alone, lambda _: rows_of("test"))
    assert found["train"] == mean(models, lambda client: rows_of("train", client))
    assert result.summary["validation"]["loss"] == mean(models, lambda _: rows_of("val"))
    assert found["pooled"] == result.metrics["loss_pooled"][-1] < found["isolated"]
    assert result.metrics["loss_train"][0] > result.metrics["loss_train"][-1] == found["train"]
    assert result.summary["cross_entropy"]["mean"] is None
    assert len(result.plot("loss").axes[0].lines) == 5


def test_measuring_a_random_loss_changes_no_weight():
    def noisy(output, labels):
        return functional.cross_entropy(output + torch.randn_like(output), labels)

    often = {"evaluation.points": 9}
    runs = [run(scenario(keys=keys, learner=SGD | {"loss": noisy})) for keys in (None, often)]
    torch.testing.assert_close(*(each.model(0).state_dict() for each in runs), rtol=0, atol=0)


def test_a_loss_that_only_training_can_take_is_left_out_with_a_note():
    class WithAuxiliary(nn.Linear):
        def forward(self, inputs):
            scores = super().forward(inputs)
            return (scores, 2 * scores) if self.training else scores

    def of_both(output, labels):
        main, auxiliary = output
        return functional.cross_entropy(main + auxiliary, labels)

    summary = run(scenario(learner=SGD | {"model": WithAuxiliary(4, 3), "loss": of_both})).summary
    assert summary["loss"]["mean"] is None
    assert any("no loss is reported" in note for note in summary["notes"])


def test_rows_that_name_a_client_score_its_model():
    result = run(scenario(learner=SGD))
    models, alone = list(map(result.model, range(5))), list(map(trained_alone, range(5)))
    own, by_itself = (
        [accuracy_of(each[client], rows_of("test", client)) for client in range(4)]
        for each in (models, alone)
    )
    assert_local(result, own, by_itself)
    np.testing.assert_allclose(result.clients["local_accuracy"][-5:], [*own, np.nan])
    validation = result.summary["validation"]
    everywhere = [accuracy_of(model, rows_of("val")) for model in models]
    at_home = [accuracy_of(model, rows_of("val", client)) for client, model in enumerate(models)]
    assert validation["accuracy"] == pytest.approx(np.mean(everywhere))
    assert validation["local_accuracy"] == pytest.approx(np.mean(at_home))


def test_prototypes_leave_out_a_stopped_client_on_both_sides(tmp_path):
    faults = [{"kind": "crash", "clients": [1], "at": "20s"}]
    run(scenario(faults=faults), out=tmp_path)
    result, tested = open_run(tmp_path), {each: rows_of("test", each) for each in (0, 2, 3)}
    own = [nearest_mean(rows_of("train"), rows) for rows in tested.values()]
    alone = [nearest_mean(rows_of("train", client), rows) for client, rows in tested.items()]
    assert_local(result, own, alone)
    assert result.summary["local_accuracy"]["pooled"] == pytest.approx(np.mean(own))
    validated = nearest_mean(rows_of("train"), rows_of("val"))
    assert result.summary["validation"]["accuracy"] == pytest.approx(validated)
    assert len(result.plot("local").axes[1].collections) == 1


def test_a_drawn_split_keeps_each_test_row_with_its_client():
    result = run(scenario(without("split"), {"data.test_share": 0.3, "data.resplit": True}))
    own = result.own_rows
    assert (CLIENTS[own["example"]] == own["client"]).all()
    assert sorted([*own["example"], *result.observations["example"]]) == list(range(240))


def test_dealt_rows_have_each_clients_mix():
    keys = {"missions.skew": "dirichlet", "missions.alpha": 0.3, "clients.count": 4}
    plain = scenario(without("client"), keys)
    assert run(plain).summary["local_accuracy"] is None
    result = run(plain.replace({"evaluation.local": True}))
    own, seen = result.own_rows, result.observations
    is_test = own["split"] == "test"
    assert sorted(own["example"][is_test]) == rows_of("test").tolist()
    tested = [own["example"][is_test & (own["client"] == client)] for client in range(4)]
    trained = [seen["example"][seen["client"] == client] for client in range(4)]
    share = np.bincount(LABELS[rows_of("test")]) / np.bincount(LABELS[rows_of("train")])
    for mine, held in zip(tested, trained, strict=True):
        counts, wanted = (np.bincount(LABELS[each], minlength=3) for each in (mine, held))
        assert np.abs(counts - share * wanted).max() < 1
    pairs = [pair for pair in zip(trained, tested, strict=True) if len(pair[1])]
    together = [nearest_mean(rows_of("train"), mine) for _, mine in pairs]
    assert_local(result, together, [nearest_mean(*pair) for pair in pairs])


def test_training_alone_covers_the_fleets_own_sample_beyond_fifty_clients():
    source = ROWS | {"client": np.arange(240) // 4, "split": np.tile(["train", "test"], 120)}
    keys = {"gossip.protocol": "isolated", "evaluation.sample": 5}
    result = run(scenario(source, keys, learner=SGD | {"name": "sgd"}))
    assert result.summary["local_accuracy"]["clients"] == 60
    assert result.metrics["clients_evaluated"][0] == 5
    columns = (result.metrics[f"local_accuracy_{name}"] for name in ("mean", "isolated"))
    np.testing.assert_allclose(*columns)


@pytest.mark.parametrize("learner", [{}, {"name": "dpsgd", "rounds": 3}])
def test_validation_rows_reach_neither_training_nor_scaling(learner):
    source = ROWS | {"split": np.where(SPLIT == "val", "train", SPLIT)}
    keys = {"data.validation": "25%"} | ({} if learner else {"data.standardise": True})
    first = run(scenario(source, keys, learner=learner))
    held_out = np.setdiff1d(np.flatnonzero(SPLIT != "test"), first.observations["example"])
    quarters = np.bincount(LABELS[SPLIT != "test"]) / 4
    assert np.abs(np.bincount(LABELS[held_out]) - quarters).max() <= 0.5
    assert set(CLIENTS[held_out]) == set(range(5))
    spoilt = INPUTS.copy()
    spoilt[held_out, 0] += 1000
    second = run(scenario(source | {"inputs": spoilt}, keys, learner=learner))
    for key in ("accuracy", "loss", "local_accuracy"):
        assert first.summary[key] == second.summary[key]
    assert first.summary["validation"]["accuracy"] > second.summary["validation"]["accuracy"]


def test_a_share_beside_val_rows_is_refused():
    with pytest.raises(InputError, match=r"data\.validation.*has val rows"):
        run(scenario(keys={"data.validation": 0.1}))


def test_a_class_that_only_val_rows_have_is_left_out():
    labels = np.where(np.arange(240) == 2, 7, LABELS)
    result = run(scenario(ROWS | {"labels": labels}))
    assert result.prototypes["classes"].tolist() == [0, 1, 2]
    assert any("1 val row left out" in note for note in result.summary["notes"])


def test_a_table_of_images_has_own_rows_and_validation_rows(tmp_path):
    lines = ["path,label,client,split"]
    for number in range(12):
        Image.new("RGB", (16, 16), (200 * (number % 2), number, 0)).save(tmp_path / f"{number}.png")
        split = ("train", "val", "test")[number // 4]
        lines.append(f"{number}.png,{number % 2},{'ab'[number // 2 % 2]},{split}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    result = run(scenario(tmp_path / "t.csv", {"data.image_size": 16}, learner={"name": "dpsgd"}))
    assert sorted(result.observations["example"]) == [f"{number}.png" for number in range(4)]
    own = {name: column[result.own_rows["client"] == 1] for name, column in result.own_rows.items()}
    assert own["example"].tolist() == ["6.png", "7.png", "10.png", "11.png"]
    assert own["split"].tolist() == ["val", "val", "test", "test"]


def test_a_resumed_run_has_the_same_scores(tmp_path):
    whole = run(keys := scenario(learner=SGD))
    with interrupted(30):
        run(keys, out=tmp_path)
    resumed = run(keys, out=tmp_path, resume=True)
    np.testing.assert_equal(resumed.metrics, whole.metrics)
    assert resumed.summary["local_accuracy"] == whole.summary["local_accuracy"]


def test_a_sweep_has_the_runs_scores(tmp_path):
    summary = run(base := scenario(keys={"evaluation.cross_entropy": True})).summary
    axes = {"gossip.protocol": ["ledger", "isolated"]}
    found = run_sweep(base, axes, seeds=1, out=tmp_path).table
    local = summary["local_accuracy"]
    assert found["local_accuracy"].tolist() == pytest.approx([local["mean"], local["isolated"]])
    assert found["loss_test"].tolist() == pytest.approx(
        [summary["loss"][key] for key in ("mean", "isolated")]
    )
    assert found["loss_validation"][0] == pytest.approx(summary["validation"]["loss"])


def test_regression_has_local_and_validation_scores():
    targets = INPUTS @ np.arange(4) + CLIENTS
    keys = {"data.task": "regression", "learner.rounds": 5, "learner.name": "dpsgd"}
    result = run(scenario(ROWS | {"labels": targets}, keys))

    def errors(client, rows):
        found = result.model(client)(torch.tensor(INPUTS[rows])).detach().numpy().ravel()
        return np.square(found - targets[rows]).mean()

    tested = [rows_of("test", client) for client in range(4)]
    own = [1 - errors(client, rows) / targets[rows].var() for client, rows in enumerate(tested)]
    assert result.summary["local_r2"]["mean"] == pytest.approx(np.mean(own), abs=1e-5)
    for split, found in (("val", "loss_validation"), ("test", "loss_test")):
        expected = np.mean([errors(client, rows_of(split)) for client in range(5)])
        assert result.metrics[found][-1] == pytest.approx(expected, rel=1e-5)
    trained = np.mean([errors(client, rows_of("train", client)) for client in range(5)])
    assert result.summary["loss"]["train"] == pytest.approx(trained, rel=1e-5)
