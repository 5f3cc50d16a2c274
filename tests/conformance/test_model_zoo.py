"""Ordinary models and optimisers train as in plain torch, under every method of gossip SGD.

The five clients hold 9 to 20 examples each.
"""

import copy
import pickle
import random
import warnings
from functools import partial
from typing import ClassVar

import networkx as nx
import numpy as np
import pytest
import torch
from interruptions import always_rolling_back
from sgd_helpers import HOLDERS, INPUTS, LABELS, RATE, ROUNDS, scenario, weights_of
from torch import nn
from torch.nn.functional import cross_entropy

from p2p_recon import run
from p2p_recon.core.plugins import traits_of
from p2p_recon.core.registry import LEARNERS, PROTOCOLS, VARIANTS

RING, SGD = nx.cycle_graph(5), partial(torch.optim.SGD, lr=RATE)
TOKENS = 1 + 2 * np.arange(6) + (INPUTS > 1)
WINDOWS = INPUTS.reshape(-1, 2, 3)
IMAGES = INPUTS.reshape(-1, 1, 2, 3)
BYTES = (IMAGES * 25 + 100).clip(0, 255).astype(np.uint8)


def carries_gradients(name):
    kind = PROTOCOLS.built_in_class(name)
    return "gradients" in (*traits_of(kind).needs, *VARIANTS.get(name, ()))


METHODS = list(filter(carries_gradients, PROTOCOLS.built_in))


class Tied(nn.Module):
    """It has a weight that is used twice, a frozen one, an unused one and a constant buffer."""

    def __init__(self):
        super().__init__()
        self.one, self.two, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.two.weight, self.unused = self.one.weight, nn.Parameter(torch.ones(2))
        self.two.bias.requires_grad_(False)
        self.register_buffer("scale", torch.full([6], 0.5))
        self.head = self.last

    def forward(self, inputs):
        return self.last(self.two(self.one(inputs * self.scale).tanh()))


class After(nn.Linear):
    """This is a linear model of some function of the inputs."""

    def __init__(self, function):
        super().__init__(6, 3)
        self.function = function

    def forward(self, inputs):
        return super().forward(self.function(inputs))


class Gated(nn.Linear):
    """Its rows begin independent, and come to depend on their batch."""

    def __init__(self):
        super().__init__(6, 3)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return super().forward(inputs + self.gate * inputs.mean(dim=0))


class Packed(nn.Module):
    """It refuses a row of zeros."""

    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(13, 4), nn.LSTM(4, 3)

    def forward(self, tokens):
        lengths = (tokens > 0).sum(dim=1)
        packed = nn.utils.rnn.pack_padded_sequence(self.words(tokens), lengths, True, False)
        return self.lstm(packed)[1][0][0]


class Wrapped(nn.Linear):
    def __init__(self, wrap):
        super().__init__(6, 3)
        self.wrap = wrap

    def forward(self, inputs):
        return self.wrap(super().forward(inputs))


class Freezing(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def ending(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


def normalised(*layers):
    return ending(nn.Conv2d(1, 4, 2, bias=False), nn.BatchNorm2d(4), *layers, nn.Tanh())


def frozen_norm():
    return nn.BatchNorm1d(6).requires_grad_(False).eval()


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)
    return ending(nn.Embedding(13, 4), layer)


def scripted():
    with warnings.catch_warnings(action="ignore"):  # Torch has deprecated it.
        return torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)))


ZOO = {
    "linear": (lambda: nn.Linear(6, 3), INPUTS),
    "mlp": (lambda: ending(nn.Linear(6, 4), nn.GELU()), INPUTS),
    "float64": (lambda: ending(nn.Linear(6, 4), nn.Tanh()).double(), INPUTS.astype(float)),
    "cnn with batch norm": (normalised, IMAGES),
    "bytes": (lambda: After(lambda rows: (rows >> 5).flatten(1) / 8), BYTES),
    "windows": (lambda: ending(nn.Conv1d(2, 3, 2), nn.GroupNorm(1, 3)), WINDOWS),
    "frozen batch norm": (lambda: ending(frozen_norm(), nn.Dropout().eval()), INPUTS),
    "freezing itself": (lambda: Freezing(nn.BatchNorm1d(6), nn.Linear(6, 3)), INPUTS),
    "embedding": (lambda: ending(nn.Embedding(13, 2)), TOKENS),
    "sparse embedding": (lambda: ending(nn.Embedding(13, 2, sparse=True)), TOKENS),
    "embedding with a norm": (lambda: ending(nn.Embedding(13, 2, max_norm=1)), TOKENS),
    "lstm": (Packed, TOKENS),
    "attention": (attention, TOKENS),
    "tied": (Tied, INPUTS),
    "cosine": (lambda: After(lambda rows: rows / rows.norm(dim=1, keepdim=True)), INPUTS),
    "centred": (lambda: After(lambda rows: rows - rows.mean(dim=0)), INPUTS),
    "gated": (Gated, INPUTS),
    "branching": (lambda: After(lambda rows: rows if rows.sum() > 20 else rows / 2), INPUTS),
    "in place": (lambda: After(lambda rows: rows.mul_(0.5)), INPUTS),
    "tuple": (lambda: Wrapped(lambda scores: (scores, -scores)), INPUTS),
    "dict": (lambda: Wrapped(lambda scores: {"other": -scores, "logits": scores}), INPUTS),
    "scripted": (scripted, INPUTS),
}


def made(name):
    make, inputs = ZOO[name]
    torch.manual_seed(0)
    with torch.no_grad():
        (model := make())(torch.tensor(inputs[:3]))  # Lazy layers take shape.
    return model, inputs


def scores_in(output):
    if isinstance(output, torch.Tensor):
        return output
    return output[0] if isinstance(output, tuple) else output["logits"]


def usual_loss(output, labels):
    return cross_entropy(scores_in(output), labels)


def step(model, optimiser, inputs, client, loss=usual_loss):
    optimiser.zero_grad()
    rows = client == HOLDERS
    loss(model(torch.tensor(inputs[rows])), torch.tensor(LABELS[rows])).backward()
    optimiser.step()


def plainly(name, make_optimiser=SGD, loss=usual_loss):
    """D-PSGD on the ring, with a module and an optimiser for each client."""
    models = [made(name)[0] for _ in range(5)]
    if name == "freezing itself":
        models = [each.train() for each in models]
    optimisers = [make_optimiser(each.parameters()) for each in models]
    for _ in range(ROUNDS):
        for client, (own, optimiser) in enumerate(zip(models, optimisers, strict=True)):
            step(own, optimiser, ZOO[name][1], client, loss)
        states = [copy.deepcopy(each.state_dict()) for each in models]
        for client, own in enumerate(models):
            near = [states[(client + offset) % 5] for offset in (-1, 0, 1)]
            own.load_state_dict({key: sum(each[key] for each in near) / 3 for key in near[0]})
    return torch.stack(
        [torch.cat([each.flatten() for each in own.state_dict().values()]) for own in models]
    )


@pytest.mark.parametrize("name", ZOO)
def test_a_model_trains_as_in_plain_torch(name):
    model, inputs = made(name)
    result = run(scenario("dpsgd", model, RING, inputs=inputs))
    torch.testing.assert_close(weights_of(result), plainly(name), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), made(name)[0].state_dict(), rtol=0, atol=0)
    own = result.model(client=2).model
    for rows in (inputs[-90:], inputs[-1:]):
        wanted = scores_in(own(torch.tensor(rows))).argmax(dim=1).tolist()
        assert [each.label for each in result.predict(rows, client=2)] == wanted


def test_a_scripted_model_can_be_sent_to_an_actor():
    model, inputs = made("scripted")
    run(scenario("dpsgd", model, RING))
    rows = torch.tensor(inputs)
    assert torch.equal(pickle.loads(pickle.dumps(model))(rows), model(rows))


def test_a_model_in_eval_mode_as_a_whole_trains_but_for_its_frozen_layers():
    model = nn.Sequential(frozen_norm(), nn.BatchNorm1d(6), nn.Linear(6, 3)).eval()
    frozen, trained, _ = run(scenario("dpsgd", model, RING)).model().model
    assert not frozen.running_mean.any()
    assert trained.running_mean.all()


def warming(parameters):
    optimiser = torch.optim.SGD(parameters, RATE, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimiser, 0.01, total_iters=5)
    optimiser.register_step_post_hook(lambda *_: scheduler.step())
    return optimiser


def in_groups(parameters):
    first, *others = parameters
    return torch.optim.AdamW([{"params": [first], "weight_decay": 2}, {"params": others}], 0.01)


def squared_error(scores, labels):
    return (scores - torch.eye(3)[labels]).square().mean()


def two_heads(output, labels):
    return cross_entropy(output[0], labels) + 0.1 * output[1].square().mean()


ADAMW, SLOWLY = partial(torch.optim.AdamW, lr=0.01), {"learning_rate": 0.01}
RECIPES = {
    "decay": ("tied", {"weight_decay": 0.1}, partial(SGD, weight_decay=0.1)),
    "momentum": ("mlp", {"options": {"momentum": 0.9}}, partial(SGD, momentum=0.9)),
    "adam": (
        "tied",
        {"optimiser": "adam", "weight_decay": 0.1, **SLOWLY},
        partial(torch.optim.Adam, lr=0.01, weight_decay=0.1),
    ),
    "adamw": ("mlp", {"optimiser": "adamw", **SLOWLY}, ADAMW),
    "adamw with decay": (
        "tied",
        {"optimiser": "adamw", "weight_decay": 0.5, **SLOWLY},
        partial(ADAMW, weight_decay=0.5),
    ),
    "adamw with none": (
        "mlp",
        {"optimiser": "adamw", "weight_decay": 0, **SLOWLY},
        partial(ADAMW, weight_decay=0),
    ),
    "a class": ("lstm", {"optimiser": "torch.optim:AdamW", **SLOWLY}, ADAMW),
    "groups": ("mlp", {"optimiser": in_groups}, in_groups),
    "scheduler": ("mlp", {"optimiser": warming}, warming),
    "scheduler alone": ("lstm", {"optimiser": warming}, warming),
    "squared error": ("mlp", {"loss": squared_error}, SGD),
    "two heads": ("tuple", {"loss": two_heads}, SGD),
    "weighted": ("mlp", {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))}, SGD),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_optimiser_or_a_loss_acts_as_in_plain_torch(recipe):
    name, keys, optimiser = RECIPES[recipe]
    model, inputs = made(name)
    found = weights_of(run(scenario("dpsgd", model, RING, {"learner": keys}, inputs)))
    wanted = plainly(name, optimiser, keys.get("loss", usual_loss))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


class Watched(LEARNERS.built_in_class("sgd")):
    """It reads each training's result at once, so no two clients are trained together."""

    trainings: ClassVar[list] = []

    def train(self, start, age=None):
        if steps := super().train(start, age):
            self.trainings.append((self.setup.address, start.copy(), self.trained))
        return steps


@pytest.mark.parametrize("method", METHODS)
def test_every_training_of_every_method_is_a_step_of_plain_torch(method):
    model, inputs = made("cosine")
    keys = {"gossip.protocol": method, "learner.optimiser": warming}
    Watched.trainings.clear()
    watched = run(scenario(Watched, model, RING, keys, inputs))
    batched = run(scenario("sgd", model, RING, keys, inputs))
    assert torch.equal(weights_of(batched), weights_of(watched))
    assert len(Watched.trainings) >= 5 * ROUNDS / 2
    optimisers = [warming(model.parameters()) for _ in range(5)]
    for client, start, trained in Watched.trainings:
        nn.utils.vector_to_parameters(torch.tensor(start), model.parameters())
        step(model, optimisers[client], inputs, client)
        wanted = nn.utils.parameters_to_vector(model.parameters()).detach()
        np.testing.assert_allclose(trained, wanted, rtol=0, atol=1e-5)


def noise(rows):
    return rows + torch.randn_like(rows) + random.random() + np.random.rand()


UNSTEADY = {
    "dense": (lambda: ending(nn.Linear(6, 7), nn.Sigmoid()), INPUTS),
    "dropout": (lambda: normalised(nn.Dropout2d(0.3), nn.Dropout(0.2)), IMAGES),
    "noise": (lambda: After(noise), INPUTS),
}


@pytest.mark.parametrize(
    ("method", "name"),
    [(method, "dense") for method in METHODS]
    + [("dpsgd", "dropout"), ("gossip-learning", "noise")],
)
def test_no_bit_depends_on_checkpoints_actors_or_evaluations(method, name):
    make, inputs = UNSTEADY[name]
    learner = {"batch": 10, "epochs": 1, "optimiser": warming}
    keys = {"gossip": {"protocol": method, "codec": "int8"}, "learner": learner}
    usual = scenario("sgd", make, RING, keys, inputs)
    draws = torch.get_rng_state(), random.getstate()
    wanted = weights_of(run(usual))
    assert wanted.isfinite().all()
    apart = run(usual.replace({"runtime.actors": 3, "evaluation": {"points": 7, "sample": 2}}))
    assert torch.equal(weights_of(apart), wanted)
    with always_rolling_back(25):
        restored = run(usual)
    assert restored.summary["recoveries"]["rollbacks"] > 1
    assert torch.equal(weights_of(restored), wanted)
    assert torch.equal(draws[0], torch.get_rng_state())
    assert draws[1] == random.getstate()
