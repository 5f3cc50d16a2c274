"""FedProto against plain torch: its rule, its answers, its references, and what it refuses."""

import copy

import numpy as np
import pytest
import torch
from interruptions import always_rolling_back
from sgd_helpers import KITE, RATE, ROUNDS, held, scenario
from torch import nn
from torch.nn import functional

from p2p_recon import InputError, open_run, run


def models(width=4):
    torch.manual_seed(0)
    deep = nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, width), nn.Tanh(), nn.Linear(width, 3)
    return [nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)), nn.Sequential(*deep)]


def fedproto(keys=None, model=None):
    return scenario("fedproto", model or models(), KITE, keys)


def means_of(network, client):
    inputs, labels = held(client)
    embeddings = network[:-1](inputs).detach()
    return {c: embeddings[labels == c] for c in labels.unique().tolist()}


def plain(pull=1.0, weighted=False, momentum=0.0, loss=functional.cross_entropy):
    """Return each client's network, and the shared prototypes."""
    networks, shared = [copy.deepcopy(models()[client % 2]) for client in range(5)], {}
    optimisers = [torch.optim.SGD(each.parameters(), RATE, momentum) for each in networks]
    for _ in range(ROUNDS):
        for client, (network, optimiser) in enumerate(zip(networks, optimisers, strict=True)):
            inputs, labels = held(client)
            embeddings = network[:-1](inputs)
            pairs = zip(labels.tolist(), embeddings.detach(), strict=True)
            targets = torch.stack([shared.get(label, own) for label, own in pairs])
            optimiser.zero_grad()
            gap = functional.mse_loss(embeddings, targets)
            (loss(network[-1](embeddings), labels) + pull * gap).backward()
            optimiser.step()
        sent = [means_of(network, client) for client, network in enumerate(networks)]
        rows = {c: [each[c] for each in sent if c in each] for c in range(3)}
        shared = {
            c: torch.cat([it if weighted else it.mean(0, keepdim=True) for it in own]).mean(0)
            for c, own in rows.items()
        }
    return networks, shared


def assert_networks(result, networks):
    for client, network in enumerate(networks):
        found = result.model(client).embedding.model.state_dict()
        torch.testing.assert_close(found, network.state_dict(), rtol=0, atol=1e-5)


def accuracy(networks, prototypes_of):
    (inputs, labels), hits = held(-1), []
    for client, network in enumerate(networks):
        prototypes = prototypes_of(client)
        nearest = torch.cdist(network[:-1](inputs), torch.stack([*prototypes.values()])).argmin(1)
        hits.append((torch.tensor([*prototypes])[nearest] == labels).float().mean())
    return float(np.mean(hits))


def own_loss(output, labels, model):
    assert isinstance(model, nn.Sequential)
    return functional.cross_entropy(output, labels, label_smoothing=0.2)


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"gossip.protocol": "central"}, {}),
        ({"learner.lambda": 3, "network.repeat": 0.3}, {"pull": 3}),
        (
            {"learner.weighted": True, "learner.momentum": 0.5, "learner.training_time": "5s"},
            {"weighted": True, "momentum": 0.5},
        ),
        (
            {"gossip.protocol": "central", "learner.loss": own_loss, "learner.weighted": True},
            {"weighted": True, "loss": lambda *batch: own_loss(*batch, nn.Sequential())},
        ),
    ],
    ids=["star", "ledger", "weighted", "own-loss"],
)
def test_it_equals_plain_torch(keys, rule):
    result, (networks, shared) = run(fedproto(keys)), plain(**rule)
    assert_networks(result, networks)
    assert (networks[0][0].weight - plain(pull=0)[0][0][0].weight).abs().max() > 1e-3

    def prototypes_of(client):
        return {label: shared[label] for label in held(client)[1].unique().tolist()}

    for client in range(5):
        wanted = torch.stack([*prototypes_of(client).values()])
        found = result.model(client).nearest.prototypes
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)
    assert result.summary["accuracy"]["mean"] == pytest.approx(accuracy(networks, prototypes_of))


def test_isolated_is_each_network_alone_with_its_own_means():
    networks, _ = plain(pull=0)
    alone = accuracy(
        networks, lambda at: {c: rows.mean(0) for c, rows in means_of(networks[at], at).items()}
    )
    result = run(fedproto({"gossip.protocol": "isolated", "learner.options.reference_epochs": 1}))
    assert_networks(result, networks)
    found = result.summary["accuracy"]
    assert (found["mean"], found["isolated"]) == pytest.approx((alone, alone))
    assert not any("lambda" in note for note in result.summary["notes"])
    assert found["pooled"] > 0.8


def test_the_other_ways_to_answer_and_the_loss():
    (networks, shared), (inputs, labels) = plain(), held(-1)
    summary = run(fedproto({"learner.own_classes": False})).summary
    assert summary["accuracy"]["mean"] == pytest.approx(accuracy(networks, lambda _: shared))
    losses = [functional.cross_entropy(each(inputs), labels).item() for each in networks]
    assert summary["loss"]["mean"] == pytest.approx(np.mean(losses), abs=1e-5)
    result = run(fedproto({"learner.answers": "scores"}))
    for client in (0, 1):
        answers = [each.label for each in result.predict(inputs.numpy(), client=client)]
        assert answers == networks[client](inputs).argmax(1).tolist()


class Pair(nn.Module):
    """Its embedding isn't the input of its last dense layer."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 4), nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))

    def forward(self, inputs):
        embedding = self.body(inputs)
        return self.head(functional.dropout(embedding, 0.2, self.training)), embedding


@pytest.mark.parametrize("protocol", ["central", "ledger"])
def test_under_faults_it_resumes_and_all_end_with_the_latest_means(protocol):
    crashes = [
        {"kind": "crash", "clients": [1], "at": "2.5s", "until": "4.5s", "memory": "lost"},
        {"kind": "crash", "clients": [2], "at": "3.99s", "until": "5.5s", "memory": "kept"},
    ]
    keys = {"gossip.protocol": protocol, "faults": crashes, "network.loss": 0.3}
    given = fedproto(
        keys | {"learner.own_classes": False, "learner.momentum": 0.5}, [Pair(), "mlp"]
    )
    given = given.replace({"learner.hidden": 4, "learner.batch": 8})
    result = run(given)
    with always_rolling_back(150):
        resumed = run(given)
    assert resumed.summary["fingerprint"] == result.summary["fingerprint"]
    assert resumed.summary["loss"] == result.summary["loss"]
    layers = [result.model(client)[:-2].append(nn.Identity()) for client in range(5)]
    sent = [means_of(each, client) for client, each in enumerate(layers)]
    shared = [torch.stack([it[c].mean(0) for it in sent if c in it]).mean(0) for c in range(3)]
    for client in range(5):
        found = result.model(client).nearest.prototypes
        torch.testing.assert_close(found, torch.stack(shared), rtol=0, atol=1e-5)


def test_a_list_of_modules_runs_from_a_file_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = "nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)"
    code = f"from torch import nn\ndef small():\n    return nn.Sequential({layers})\n"
    (tmp_path / "own_nets.py").write_text(code)
    run(fedproto({"learner.hidden": 5}, ["mlp", "own_nets:small"]), out="run")
    assert "only prototypes travel" in (tmp_path / "run/report.html").read_text()
    result, inputs = open_run("run"), held(-1)[0]
    result.export("one.pt2", client=1)
    answers = [each.label for each in result.predict(inputs.numpy(), client=1)]
    assert torch.export.load("one.pt2").module()(inputs).argmax(1).tolist() == answers


def test_a_client_that_diverges_shares_nothing():
    wild = models()[0]
    wild[0].weight.data *= torch.nan
    result = run(fedproto(model=[*models(), *models(), wild]))
    assert result.summary["metrics"]["clients_diverged"] == 1
    assert result.model(0).nearest.prototypes.isfinite().all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learner.model": models(5)}, "learner.model: has embeddings of the widths 4, 5"),
        ({"learner.model": "linear"}, "learner.model: has no layer to train before its embedding"),
        ({"learner.model": []}, "learner.model: can't be an empty list"),
        ({"learner.name": "dpsgd"}, "learner.model: can't be a list"),
        ({"learner.fine_tune": 1}, "learner.options.fine_tune: isn't for fedproto"),
        ({"gossip.protocol": "thrifty"}, "gossip.protocol: .*try ledger or central"),
        ({"gossip.forget_after": "5s"}, "gossip.forget_after: learner.name is fedproto"),
    ],
)
def test_what_it_cannot_do_is_refused_by_key(keys, message):
    with pytest.raises(InputError, match=message):
        run(fedproto(keys))
