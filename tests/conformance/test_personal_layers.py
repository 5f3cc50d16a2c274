"""Private layers and fine-tuning in gossip SGD, against plain torch."""

import copy

import networkx as nx
import numpy as np
import pytest
import sgd_helpers
import torch
from interruptions import interrupted
from sgd_helpers import KITE, METHODS, RATE, ROUNDS, assert_equal, held, small_network, weights_of
from torch import nn

from p2p_recon import InputError, SyncPeer, run
from p2p_recon.families.sgd.gossip_learning import GossipLearningPeer


def with_norms():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh())
    return nn.Sequential(body, nn.LayerNorm(5), nn.Linear(5, 3))


def scenario(method, model, keys=None, **options):
    keys = {"evaluation.points": 1} | (keys or {})
    keys |= {f"learner.options.{name}": value for name, value in options.items()}
    return sgd_helpers.scenario(method, model, nx.complete_graph(5), keys)


def train(model, client, optimiser):
    inputs, labels = held(client)
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimiser.step()


def averaged(model, private=(), shares=(0.2,) * 5):
    """Each round is a step, and then the mean of each tensor that isn't private."""
    models = [copy.deepcopy(model) for _ in range(5)]
    for _ in range(ROUNDS):
        for client, own in enumerate(models):
            train(own, client, torch.optim.SGD(own.parameters(), RATE))
        states = [own.state_dict() for own in models]
        for name, tensor in states[0].items():
            if tensor.is_floating_point() and not name.startswith(private):
                mean = sum(share * state[name] for share, state in zip(shares, states, strict=True))
                for state in states:
                    state[name].copy_(mean)
    return models


def rows_of(models):
    states = (model.state_dict().values() for model in models)
    return torch.stack([torch.cat([each.flatten() for each in state]) for state in states])


def accuracy_of(models):
    inputs, labels = held(-1)
    return np.mean([(each.eval()(inputs).argmax(1) == labels).double().mean() for each in models])


@pytest.mark.parametrize(
    ("method", "given", "private"),
    [
        ("dpsgd", "normalisation", ("0.1.", "1.")),
        ("fedavg", "normalisation", ("0.1.", "1.")),
        ("fedavg", 2, ("2.",)),
        ("choco", [0], ("0.",)),
        ("epidemic", ["*.running_*", "2.bias"], ("0.1.running", "2.bias")),
    ],
)
def test_private_layers_are_left_out_of_the_mean(method, given, private):
    keys = {"gossip.fanout": "all"} if method == "epidemic" else {}
    result = run(scenario(method, with_norms(), keys, private=given))
    sizes = [len(held(client)[1]) if method == "fedavg" else 1 for client in range(5)]
    models = averaged(with_norms(), private, [size / sum(sizes) for size in sizes])
    assert_equal(result, rows_of(models))
    # The clients of a star have equal shared weights, and yet each has its own score.
    assert result.summary["accuracy"]["mean"] == pytest.approx(accuracy_of(models))
    assert np.isnan(result.metrics["accuracy_aggregator"]).all()


class Median(SyncPeer):
    def mix(self, own, received):
        return np.median([own, *(theirs.weights for theirs in received.values())], axis=0)


@pytest.mark.parametrize("method", [*METHODS, Median])
def test_a_private_layer_costs_what_a_frozen_one_does(method):
    name, keys = (method, {}) if method in METHODS else ("sgd", {"gossip.protocol": method})
    keys |= {"network.bandwidth": "500bit/s", "learner.rounds": 2}
    frozen = small_network()
    frozen[0].requires_grad_(False)
    wanted = run(scenario(name, frozen, keys)).summary
    result = run(scenario(name, small_network(), keys, private="0"))
    for key in ("bytes", "every"):
        assert result.summary[key] == wanted[key]
    assert len(weights_of(result)[:, 0].unique()) == 5


def test_a_private_layer_of_gossip_learning_is_trained_on_its_own_clients_examples_alone():
    class Twins(nn.Module):
        """The loss is a sum of two parts, so `own` learns the same whatever `shared` is."""

        def __init__(self):
            super().__init__()
            self.shared, self.own = nn.Linear(6, 3), nn.Linear(6, 3)

        def forward(self, inputs):
            return self.shared(inputs), self.own(inputs)

    def both(output, labels):
        return sum(nn.functional.cross_entropy(each, labels) for each in output)

    steps, model = [0] * 5, Twins()

    class Counted(GossipLearningPeer):
        def _end_training(self, step):
            steps[self.setup.address] += 1
            super()._end_training(step)

    keys = {"gossip.protocol": Counted, "learner.loss": both}
    result = run(scenario("sgd", model, keys, private="own"))
    for client, count in enumerate(steps):
        own = copy.deepcopy(model.own)
        for _ in range(count):
            train(own, client, torch.optim.SGD(own.parameters(), RATE))
        found = result.model(client).model.own.weight
        torch.testing.assert_close(found, own.weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["0", "head"], "'head' matches no layer .* 0, 2"),
        ("normalization", "did you mean 'normalisation'"),
        ("normalisation", "no normalisation layer"),
        ("*", "no parameter to share"),
    ],
)
def test_a_name_must_match_and_something_must_be_left(given, message):
    with pytest.raises(InputError, match=f"learner.options.private: .*{message}"):
        run(scenario("dpsgd", small_network(), private=given))


def test_a_fine_tuned_copy_is_scored_and_stored():
    keys = {"evaluation.points": 4}
    result = run(scenario("fedavg", with_norms(), keys, fine_tune=3, fine_tune_scale=0.5))
    sizes = [len(held(client)[1]) for client in range(5)]
    models = averaged(with_norms(), shares=[size / sum(sizes) for size in sizes])
    assert result.metrics["accuracy_aggregator"][-1] == pytest.approx(accuracy_of(models))
    for client, model in enumerate(models):
        for _ in range(3):
            train(model.train(), client, torch.optim.SGD(model.parameters(), RATE / 2))
    assert_equal(result, rows_of(models))
    assert result.summary["accuracy"]["mean"] == pytest.approx(accuracy_of(models))
    inputs, labels = held(-1)
    losses = [nn.functional.cross_entropy(model(inputs), labels).item() for model in models]
    assert result.summary["loss"]["mean"] == pytest.approx(np.mean(losses), abs=1e-5)


def test_isolated_is_fine_tuned_too_and_pooled_is_not():
    keys = {"learner.rounds": 1, "learner.learning_rate": 0.1}
    usual, tuned = (
        run(scenario("dpsgd", small_network(), keys, reference_epochs=1, **options)).summary
        for options in ({}, {"fine_tune": 5, "private": 2})
    )
    models = [small_network() for _ in range(5)]
    for client, model in enumerate(models):
        for _ in range(1 + 5):
            train(model, client, torch.optim.SGD(model.parameters(), 0.1))
    assert tuned["accuracy"]["isolated"] == pytest.approx(accuracy_of(models))
    assert tuned["accuracy"]["isolated"] != usual["accuracy"]["isolated"]
    assert tuned["accuracy"]["pooled"] == usual["accuracy"]["pooled"]


def drawing(keys=None, **options):
    """Batches, dropout and Adam's state would all show a disturbance."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Dropout(0.3), nn.BatchNorm1d(5), nn.Linear(5, 3))
    own = {"learner.batch": 4, "learner.optimiser": "adam", "learner.learning_rate": 0.05}
    own |= {"evaluation.points": 3, "topology": KITE}
    return scenario("dpsgd", model, own | (keys or {}), private="normalisation", **options)


def test_fine_tuning_disturbs_nothing_and_depends_on_neither_evaluations_nor_hosts():
    usual, tuned = run(drawing()), run(drawing(fine_tune=1))
    np.testing.assert_array_equal(*(each.metrics["consensus_distance"] for each in (usual, tuned)))
    for key in ("bytes", "counters", "fingerprint"):
        assert usual.summary[key] == tuned.summary[key]
    assert not torch.equal(weights_of(usual), weights_of(tuned))
    apart = run(drawing({"evaluation.points": 1, "runtime.actors": 3}, fine_tune=1))
    assert torch.equal(weights_of(apart), weights_of(tuned))


def test_both_resume_to_the_same_weights(tmp_path):
    given = drawing({"runtime.checkpoint_every": "20s"}, fine_tune=1)
    with interrupted(30):
        run(given, out=tmp_path / "run")
    resumed = run(given, out=tmp_path / "run", resume=True)
    assert torch.equal(weights_of(resumed), weights_of(run(given)))


def test_a_scale_without_fine_tuning_is_refused():
    with pytest.raises(InputError, match="fine_tune_scale needs fine_tune"):
        run(scenario("dpsgd", small_network(), fine_tune_scale=0.1))
