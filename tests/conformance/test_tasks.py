"""Regression and multi-label tasks, against plain torch and scikit-learn."""

import copy

import networkx as nx
import numpy as np
import pytest
import torch
from interruptions import interrupted, lasting
from sklearn import datasets, linear_model, metrics
from torch import nn

import p2p_recon

RATE, ROUNDS = 0.05, 6
RNG = np.random.default_rng(0)
HOLDERS = np.repeat([0, 1, 2, 3, -1], [14, 14, 14, 14, 40])
IS_TEST = HOLDERS < 0
X = RNG.normal(size=(len(HOLDERS), 5)).astype(np.float32)
Y = (X @ RNG.normal(size=(5, 3)) + RNG.normal(size=(len(X), 3)) + 1).astype(np.float32)
LOSSES = {"regression": nn.MSELoss(), "multi-label": nn.BCEWithLogitsLoss()}


def scenario(task, targets, **learner):
    """Each step is on all of a client's examples, so that no draw decides a result."""
    owners = np.where(IS_TEST, np.arange(len(X)) % 4, HOLDERS)
    source = {"x": X, "y": targets, "split": np.where(IS_TEST, "test", "train"), "client": owners}
    usual = {"name": "dpsgd", "rounds": ROUNDS, "learning_rate": RATE}
    return p2p_recon.Scenario(
        data={"source": source, "task": task},
        missions={"mode": "static"},
        learner=usual | {"options": {"reference_epochs": 0}} | learner,
        topology=nx.cycle_graph(4),
        evaluation={"points": 2},
        runtime={"engine": "local"},
    )


def network(outputs, *last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, outputs), *last)


def plain_dpsgd(model, loss, targets):
    """On a ring, each client steps and then takes the mean of itself and its two neighbours."""
    models = [copy.deepcopy(model) for _ in range(4)]
    for _ in range(ROUNDS):
        for client, own in enumerate(models):
            rows = client == HOLDERS
            outputs = own(torch.tensor(X[rows]))
            own.zero_grad()
            loss(outputs, torch.tensor(targets[rows]).float().view_as(outputs)).backward()
            torch.optim.SGD(own.parameters(), RATE).step()
        flat = torch.stack([nn.utils.parameters_to_vector(each.parameters()) for each in models])
        mixed = ((flat + flat.roll(1, 0) + flat.roll(-1, 0)) / 3).detach()
        for own, row in zip(models, mixed, strict=True):
            nn.utils.vector_to_parameters(row.clone(), own.parameters())
    return [each(torch.tensor(X)).detach().numpy().reshape(len(X), -1) for each in models]


def measure(task, targets, outputs):
    if task == "regression":
        return metrics.r2_score(targets, outputs)
    return metrics.f1_score(targets, outputs > 0, average="micro")


def squeezing_loss(outputs, targets):
    return (outputs.squeeze() - targets).square().mean()


@pytest.mark.parametrize(
    ("task", "targets", "model", "own_loss"),
    [
        ("regression", Y, network(3), None),
        ("regression", Y[:, 0], network(1), None),
        ("regression", Y[:, :1], network(1, nn.Flatten(0)), None),
        ("regression", Y[:, 0], network(1), nn.MSELoss()),
        ("regression", Y[:, :1], network(1, nn.Flatten(0)), nn.MSELoss()),
        ("regression", Y[:, :1], network(1), squeezing_loss),
        ("multi-label", Y > 1, network(3), None),
        ("multi-label", (Y > 1).astype(int), network(3), nn.BCEWithLogitsLoss()),
    ],
)
def test_a_task_equals_plain_torch_and_scikit_learn(task, targets, model, own_loss):
    keys = {"loss": own_loss} if own_loss else {}
    result = p2p_recon.run(scenario(task, targets, model=model, **keys))
    wanted, targets = plain_dpsgd(model, LOSSES[task], targets), targets.reshape(len(X), -1)
    for client, outputs in enumerate(wanted):
        found = result.model(client)(torch.tensor(X))
        np.testing.assert_allclose(found, outputs, atol=1e-5)

    def loss(outputs, rows):
        return LOSSES[task](torch.tensor(outputs[rows]), torch.tensor(targets[rows]).float())

    summary, name = result.summary, {"regression": "r2", "multi-label": "f1"}[task]
    own_rows = [IS_TEST & (np.arange(len(X)) % 4 == client) for client in range(4)]
    for found, values in [
        (summary[name]["mean"], [measure(task, targets[IS_TEST], it[IS_TEST]) for it in wanted]),
        (summary["loss"]["mean"], [loss(each, IS_TEST) for each in wanted]),
        (summary["loss"]["train"], [loss(each, n == HOLDERS) for n, each in enumerate(wanted)]),
        (
            summary[f"local_{name}"]["mean"],
            [measure(task, targets[r], it[r]) for r, it in zip(own_rows, wanted, strict=True)],
        ),
    ]:
        assert found == pytest.approx(np.mean(values), abs=1e-5)
    assert summary["measure"] == name
    assert set(summary["accuracy"].values()) == {None}
    assert not any("one at a time" in note for note in summary["notes"])


def house_prices():
    """Forty features in mixed units go together so closely that a rate of 0.1 would diverge."""
    rng = np.random.default_rng(1)
    sizes = rng.normal(size=(1500, 1)) + 0.7 * rng.normal(size=(1500, 40))
    prices = 4e5 + 2e4 * sizes[:, :6].sum(axis=1) + 5e4 * rng.normal(size=1500)
    return sizes * np.logspace(-2, 4, 40), prices


def precise_readings():
    """The noise is so low that even the features' weakest directions matter. One is repeated."""
    rng = np.random.default_rng(2)
    readings = rng.normal(size=(1500, 20)) @ rng.normal(size=(20, 20)) + rng.normal(size=(1500, 1))
    targets = readings @ rng.normal(size=20) + 0.1 * rng.normal(size=1500)
    return np.c_[readings, readings[:, 0]], targets


@pytest.mark.parametrize(
    "data", [house_prices(), precise_readings(), datasets.load_diabetes(return_X_y=True)]
)
def test_linear_regression_ends_within_5_percent_of_least_squares(data):
    (inputs, targets), cut = data, len(data[0]) * 3 // 4
    train, test = (inputs[:cut], targets[:cut]), (inputs[cut:], targets[cut:])
    keys = {"source": (train, test), "task": "regression"}
    result = p2p_recon.run(
        p2p_recon.Scenario(
            data=keys,
            learner={"name": "dpsgd"},
            evaluation={"points": 5},
            runtime={"engine": "local"},
        )
    )
    least_squares = linear_model.LinearRegression().fit(*train).predict(test[0])
    best = metrics.mean_squared_error(test[1], least_squares)
    errors = [
        metrics.mean_squared_error(test[1], result.predict(test[0], client=n)) for n in range(6)
    ]
    assert result.summary["loss"]["mean"] == pytest.approx(np.mean(errors), rel=1e-5)
    assert np.mean(errors) < 1.05 * best
    assert result.summary["loss"]["pooled"] < 1.05 * best
    assert result.summary["regret"] < result.summary["isolated_regret"]


def test_the_targets_units_change_nothing_but_the_units():
    scale, shift = np.array([1e5, 1e-3, 1]), np.array([1e6, 0, -7])
    plain, scaled = (
        p2p_recon.run(scenario("regression", targets, model="mlp", learning_rate=None))
        for targets in (Y, Y * scale + shift)
    )
    np.testing.assert_allclose((scaled.predict(X) - shift) / scale, plain.predict(X), atol=1e-4)
    assert scaled.summary["r2"]["mean"] == pytest.approx(plain.summary["r2"]["mean"], abs=1e-5)
    assert plain.summary["r2"]["mean"] > 0.3
    assert scaled.summary["loss"]["train"] > 1e8


def test_a_model_that_diverges_scores_worst():
    result = p2p_recon.run(scenario("regression", Y, learning_rate=10, rounds=40))
    assert result.summary["r2"]["mean"] == -1e9
    assert result.summary["loss"]["mean"] is None
    assert any("diverged" in note for note in result.summary["notes"])


def test_an_own_model_that_diverges_on_large_units_gets_advice_that_works():
    raw = scenario("regression", 1e6 * Y, model=nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)))
    assert any("standardised" in note for note in p2p_recon.run(raw).summary["notes"])
    mended = p2p_recon.run(raw.replace({"learner.options.standardise": True}))
    assert not any("diverged" in note for note in mended.summary["notes"])


def test_a_resumed_run_ends_the_same(tmp_path):
    keys = {"missions.mode": "staggered", "missions.examples": 1, "learner.batch": 4}
    wanted = scenario("regression", Y, learning_rate=None).replace(keys)
    with interrupted(150):
        p2p_recon.run(wanted, out=tmp_path)
    resumed, whole = p2p_recon.run(wanted, out=tmp_path, resume=True), p2p_recon.run(wanted)
    assert resumed.summary["recoveries"]["resumes"] == 1
    assert lasting(resumed.summary) == lasting(whole.summary)
