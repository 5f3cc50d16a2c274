"""Five clients with few classes each, and the plain torch that gossip SGD is checked against."""

import copy

import networkx as nx
import numpy as np
import torch
from torch import nn

import p2p_recon
from p2p_recon.core.registry import SGD_METHODS

RATE, ROUNDS = 0.3, 8
KITE = nx.Graph([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4)])
METHODS = [*SGD_METHODS, "fedavg"]
_RNG = np.random.default_rng(0)
HOLDERS = np.repeat([0, 1, 2, 3, 4, -1], [12, 20, 9, 16, 12, 90])
LABELS = np.where(HOLDERS < 0, np.arange(len(HOLDERS)), HOLDERS + (_RNG.random(159) < 0.1)) % 3
INPUTS = (2.5 * np.eye(6)[LABELS] + _RNG.normal(size=(len(LABELS), 6))).astype(np.float32)


def held(client):
    """Client −1 holds the test set."""
    return torch.tensor(INPUTS[client == HOLDERS]), torch.tensor(LABELS[client == HOLDERS])


def scenario(name, model, topology, keys=None, inputs=INPUTS):
    """Each step is on all of a client's examples, so that no draw decides a result."""
    split = np.where(HOLDERS < 0, "test", "train")
    source = {"inputs": inputs, "labels": LABELS, "split": split, "client": HOLDERS.clip(0)}
    learner = {"name": name, "model": model, "rounds": ROUNDS, "learning_rate": RATE}
    return p2p_recon.Scenario(
        data={"source": source},
        missions={"mode": "static"},
        learner=learner | {"options": {"reference_epochs": 0}},
        topology=topology,
        evaluation={"points": 3},
        runtime={"engine": "local"},
    ).replace(keys)


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def gradient(model, weights, inputs, labels):
    model = copy.deepcopy(model)
    nn.utils.vector_to_parameters(weights.clone(), model.parameters())
    loss = nn.functional.cross_entropy(model(inputs), labels)
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


def gradients(model, rows):
    """Each client's gradient at its own row of weights."""
    return torch.stack([gradient(model, row, *held(client)) for client, row in enumerate(rows)])


def assert_equal(result, rows):
    torch.testing.assert_close(weights_of(result), rows, rtol=0, atol=1e-5)
    assert (rows - rows.mean()).abs().max() > 0.1


def weights_of(result):
    """Every client's state, buffers included, as a row."""
    states = (result.model(client).model.state_dict() for client in range(5))
    return torch.stack([torch.cat([at.flatten() for at in each.values()]) for each in states])
