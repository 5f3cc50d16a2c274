"""What is measured in gossip SGD: the references, regret, loss and divergence, against torch."""

import copy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from p2p_recon import Scenario, run

ROWS, LABELS = load_digits(return_X_y=True)
ROWS = (ROWS / 16).astype(np.float32)
TRAIN, TEST = slice(400), slice(1400, None)
QUERIES, TRUTH = torch.tensor(ROWS[TEST]), torch.tensor(LABELS[TEST])
WITHOUT_REFERENCES = {"learner.options.reference_epochs": 0}
TWO_CLASSES_EACH = {"missions.skew": "classes", "missions.classes": 2, "clients.count": 5}


def digits(changes):
    return Scenario(
        data={"source": ((ROWS[TRAIN], LABELS[TRAIN]), (ROWS[TEST], LABELS[TEST]))},
        learner={"name": "dpsgd"},
        clients={"count": 3},
        topology="ring",
        evaluation={"points": 5, "cross_entropy": True},
        runtime={"engine": "local"},
    ).replace({"missions.mode": "static"} | changes)


def plain_scores(model, rows, rates):
    """Take a step on all these rows at each rate, and score the test rows."""
    model = copy.deepcopy(model)
    for rate in rates:
        model.zero_grad()
        cross_entropy(model(torch.tensor(ROWS[rows])), torch.tensor(LABELS[rows])).backward()
        torch.optim.SGD(model.parameters(), rate).step()
    return model(QUERIES).detach()


@pytest.mark.parametrize(
    ("length", "pooled_steps"),
    [({"learner.options.steps": 2}, 3 * 2 * 40), ({"learner.epochs": 2}, 2 * 40)],
)
def test_the_references_take_the_fleets_steps_and_only_pooled_cools_down(length, pooled_steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 10)
    keys = {"learner.model": model, "learner.rounds": 40, "learner.batch": 400}
    result = run(digits(keys | length))
    seen, cooling = result.observations, list(np.linspace(0.1, 0, 100, endpoint=False))
    pooled = plain_scores(model, TRAIN, [0.1] * pooled_steps + cooling)
    alone = [
        plain_scores(model, seen["example"][seen["client"] == client], [0.1] * 80)
        for client in range(3)
    ]
    loss, accuracy = result.summary["cross_entropy"], result.summary["accuracy"]
    assert loss["pooled"] == pytest.approx(cross_entropy(pooled, TRUTH).item(), rel=1e-4)
    assert accuracy["isolated"] == pytest.approx(
        (torch.stack(alone).argmax(dim=2) == TRUTH).double().mean().item(), abs=1e-3
    )


def test_with_missions_a_slow_fleet_is_never_ahead_of_pooled():
    missions = {"missions.mode": "staggered", "missions.examples": 30, "gossip.every": "1s"}
    result = run(digits(missions | {"learner.rounds": 300, "learner.learning_rate": 0.003}))
    assert result.summary["examples"]["distinct"] == 400  # No class is set aside as a base class.
    assert result.metrics["cross_entropy"][-1] > result.metrics["cross_entropy_pooled"][-1]


def test_regret_covers_the_whole_training_and_ranks_as_the_curves_do():
    shared, alone = (
        run(digits(TWO_CLASSES_EACH | {"gossip.protocol": protocol, "learner.rounds": 150}))
        for protocol in ("dpsgd", "isolated")
    )
    times, summary = shared.metrics["time"], shared.summary
    gaps = shared.metrics["accuracy_pooled"] - shared.metrics["accuracy_mean"]
    evenly = np.interp(np.linspace(0, 150 * summary["every"], 1000), times, gaps)
    assert summary["regret"] == pytest.approx(evenly.mean(), abs=0.02)
    assert summary["regret"] < summary["isolated_regret"] / 2
    assert alone.summary["regret"] == pytest.approx(summary["isolated_regret"], abs=0.01)


def test_in_a_short_training_isolated_has_the_regret_of_clients_that_train_alone():
    summary = run(digits({"gossip.protocol": "isolated", "learner.rounds": 10})).summary
    assert summary["regret"] > 0.3
    assert summary["isolated_regret"] == pytest.approx(summary["regret"], abs=0.03)


@pytest.mark.parametrize("base_classes", [0, 3])
def test_the_cross_entropy_is_torchs_on_all_rows_of_the_field_classes(base_classes):
    changes = {"learner.rounds": 20, "data.base_classes": base_classes}
    result = run(digits(TWO_CLASSES_EACH | WITHOUT_REFERENCES | changes))
    truth = TRUTH[base_classes <= TRUTH]
    scores = [result.model(client=client)(QUERIES[base_classes <= TRUTH]) for client in range(5)]
    loss = np.mean([cross_entropy(each, truth).item() for each in scores])
    accuracy = np.mean([(each.argmax(dim=1) == truth).numpy() for each in scores])
    assert result.summary["cross_entropy"]["mean"] == pytest.approx(loss, rel=1e-4)
    assert result.summary["accuracy"]["mean"] == pytest.approx(accuracy)


@pytest.mark.parametrize(("gamma", "diverged"), [(0.3, 5), (0.02, 0)])
def test_a_fleet_that_blows_up_short_of_nan_is_flagged(gamma, diverged):
    changes = {"learner.name": "choco", "learner.rounds": 250, "gossip.codec": "random-k"}
    changes |= {"gossip.options.gamma": gamma}
    summary = run(digits(TWO_CLASSES_EACH | WITHOUT_REFERENCES | changes)).summary
    assert summary["metrics"]["consensus_distance"] is not None
    assert summary["metrics"]["clients_diverged"] == diverged
    assert any("diverged" in note for note in summary["notes"]) == bool(diverged)


def test_clients_whose_weights_are_nan_leave_no_cross_entropy():
    changes = {"learner.model": "mlp", "learner.learning_rate": 10, "learner.rounds": 60}
    result = run(digits(TWO_CLASSES_EACH | WITHOUT_REFERENCES | changes))
    assert result.summary["metrics"]["clients_diverged"] == 5
    assert result.summary["cross_entropy"]["mean"] is None
