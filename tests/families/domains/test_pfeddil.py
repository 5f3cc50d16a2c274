"""pFedDIL step by step, and each of its baselines, on one client with no engine."""

import os
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from helpers import in_domains, round_learners
from scipy.special import expit, softmax

from p2p_recon import Scenario
from p2p_recon.core.codec import Codecs, Float32
from p2p_recon.core.learner import Deployment, LearnerSetup
from p2p_recon.core.scoring import Queries
from p2p_recon.core.workload import Task
from p2p_recon.data.backbones.preparation import pretrained_weights
from p2p_recon.data.sources import load_dataset
from p2p_recon.families.domains.adversarial import reversal
from p2p_recon.families.domains.decoys import decoys_of
from p2p_recon.families.domains.round_learner import TaskData
from p2p_recon.families.incremental.training import (
    TrainingJob,
    features_of,
    linear,
    logits_of,
    train,
)


class OneClient:
    def __init__(self, scenario, most=10**6):
        (self.keys, plugins, _), self.most, self.stage = scenario._raw.load(), most, 0
        self.data = data = load_dataset(self.keys.data)
        start = data.has_images and pretrained_weights(data, self.keys.backbone, "cpu", None)
        kind, options = plugins.learner.kind, plugins.learner.options
        self.initial_model = kind.prepare(Deployment(data, None, start or None, options, self.keys))
        self.method = kind(
            LearnerSetup(0, 0, data.field_classes, 0, 0, options, self.initial_model)
        )

    def rows(self, domain, test=False):
        is_own = self.data.domains == self.data.domain_names.index(domain)
        rows = np.flatnonzero(is_own & (self.data.is_test == test))
        return np.random.default_rng(0).permutation(rows)[: self.most]

    def work(self, domain, test=False):
        rows, number = self.rows(domain, test), self.data.domain_names.index(domain)
        return TaskData(
            Task(self.stage, number, ()), self.data.inputs[rows], self.data.labels[rows], 7
        )

    def meet(self, *domains, rounds=3):
        for domain in domains:
            if self.method.begin(work := self.work(domain)):
                for number in range(rounds):
                    self.method.adopt(self.method.learn(work, number, number / rounds))
                self.method.finish(work)
            self.stage += 1
        return self.method

    def logits(self, domain):
        rows = self.rows(domain, test=True)
        return self.method.logits(
            Queries(len(rows), self.data.inputs[rows], self.data.domains[rows])
        )

    def accuracy(self, domain):
        return np.mean(self.logits(domain).argmax(axis=1) == self.work(domain, test=True).labels)


def one_client(source, name, **learner):
    return OneClient(in_domains(source, name, learner=learner, data={"domains": "all"}))


def distance(one, other):
    arrays = zip([one.head, *one.weights.values()], [other.head, *other.weights.values()])  # noqa: B905
    return sum(np.square(a - b).sum() for a, b in arrays)


def test_the_auxiliary_head_tells_its_own_style_from_those_that_it_has_never_seen():
    client = OneClient(Scenario.load("styles").replace(learner={"learning_rate": 0.01}))
    method = client.meet("chalk")
    assert (own := method.match(0, client.work("chalk", test=True))) > 0.7
    for unseen in ("ink", "outline", "pencil"):
        assert method.match(0, client.work(unseen, test=True)) < own - 0.2


def test_the_auxiliary_head_tells_mnist_from_unseen_digits():
    if not Path(os.environ.get("P2P_RECON_DATA", "/nowhere"), "digits").is_dir():
        pytest.skip("needs digits/ under $P2P_RECON_DATA")
    client = OneClient(Scenario.load("digits").replace(learner={"learning_rate": 0.01}), 1500)
    method = client.meet("mnist")
    assert method.match(0, client.work("mnist", test=True)) > 0.75
    for unseen in ("femnist", "usps", "svhn"):
        assert method.match(0, client.work(unseen, test=True)) < 0.4


def test_step_1_the_match_is_the_heads_mean_output_on_the_task(shifted):
    client = one_client(shifted, "pfeddil")
    method, work = client.meet("a"), client.work("b")
    weights, (*row, bias) = method._pool[0].weights, method.heads[0].head[0]
    inputs = (work.inputs - work.inputs.mean(1, keepdims=True)) / work.inputs.std(1, keepdims=True)
    hidden = np.maximum(0, inputs @ weights["1.weight"].T + weights["1.bias"])
    method.begin(work)
    assert method.matches == {0: pytest.approx(expit(hidden @ row + bias).mean(), rel=1e-4)}


@pytest.mark.parametrize(("threshold", "pool"), [(0, {3}), (0.5, {1, 3}), (1, {0, 1, 3})])
def test_step_2_a_task_that_matches_goes_on_with_that_model(shifted, threshold, pool):
    method = one_client(shifted, "pfeddil", **{"lambda": threshold}).meet("a", "b", "twin")
    assert method._pool.keys() == method.heads.keys() == pool


def test_step_3_pulls_are_the_sum_of_weighted_squared_distances(shifted):
    client = one_client(shifted, "disjoint")
    pool, work = client.meet("a", "b")._pool, client.work("c")
    pulls = [(0.3, pool[0]), (0.05, pool[1])]

    def by_autograd(batch):
        # The head is out of a penalty's reach, but for what it makes of a unit vector.
        bias = batch.head(torch.zeros(1, 32))
        rows = torch.cat([batch.head(torch.eye(32)) - bias, bias]).T
        total = 0
        for weight, model in pulls:
            total += weight * (rows - torch.tensor(model.head)).square().sum()
            for name, each in batch.network.named_parameters():
                total += weight * (each - torch.tensor(model.weights[name])).square().sum()
        return total

    job = TrainingJob(work.inputs, work.labels, 5, 0)
    pulled, expected, free = (
        train(client.initial_model.model, each, client.keys.learner, client.initial_model)
        for each in (job._replace(pulls=pulls), job._replace(penalty=by_autograd), job)
    )
    assert distance(pulled, expected) < 1e-8 * distance(pulled, free)


def test_step_3_migration_holds_a_model_near_those_that_match(shifted):
    def moved(name):
        pool = one_client(shifted, name, strength=1, **{"lambda": 1}).meet("a", "twin")._pool
        return distance(pool[0], pool[3])

    assert moved("pfeddil") < moved("pfeddil-no-migration") / 3


@pytest.mark.parametrize("name", ["pfeddil", "pfeddil-no-shared-layers", "pfeddil-no-correlation"])
def test_a_prediction_mixes_the_models_by_their_normalised_auxiliary_outputs(shifted, name):
    client = one_client(shifted, name)
    method, inputs = client.meet("a", "b", "c"), client.work("b", test=True).inputs
    claims = []
    for identity, model in method._pool.items():
        head = method.heads[identity]
        assert bool(head.weights) == (name == "pfeddil-no-shared-layers")
        layers = replace(model, weights=head.weights or model.weights)
        claims.append(expit(head.logits(features_of(layers, inputs, client.initial_model))))
    shares = 1 / 3 if name.endswith("correlation") else claims / np.sum(claims, axis=0)
    each = [
        softmax(logits_of(model, inputs, client.initial_model), 1)
        for model in method._pool.values()
    ]
    expected = np.sum(shares * np.array(each), axis=0)
    assert softmax(client.logits("b"), axis=1) == pytest.approx(expected, abs=1e-5)


def test_the_auxiliary_head_is_trained_alongside_and_is_no_part_of_the_model(shifted):
    client = one_client(shifted, "pfeddil")
    client.method.begin(work := client.work("a"))
    before, model = client.method.heads[0], client.method.learn(work, 0, 0)
    assert distance(before, client.method.heads[0]) > 0.1
    assert model.weights.keys() == client.initial_model.model.weights.keys()
    assert model.head.shape == (4, 33)


def test_source_only_stops_and_fedavg_goes_on(shifted):
    kept, moved = (one_client(shifted, name) for name in ("source-only", "fedavg"))
    for client in (kept, moved):
        client.meet("a", "b")
    assert min(kept.accuracy("a"), moved.accuracy("b")) > 0.95
    assert max(kept.accuracy("b"), moved.accuracy("a")) < 0.5


@pytest.mark.parametrize(("name", "is_untouched"), [("disjoint", True), ("sharing", False)])
def test_a_later_domain_moves_the_front_layers_of_sharing_only(shifted, name, is_untouched):
    client = one_client(shifted, name)
    head, before = client.meet("a")._pool[0].head, client.logits("a")
    assert client.meet("b")._pool[0].head is head
    assert np.array_equal(client.logits("a"), before) == is_untouched
    assert min(client.accuracy("a"), client.accuracy("b")) > 0.9


def test_fedprox_stays_near_the_average_and_without_its_term_is_fedavg(shifted):
    def after_a_round(name, **learner):
        return one_client(shifted, name, **learner).meet("a", rounds=1).model

    start, plain = one_client(shifted, "fedavg").initial_model.model, after_a_round("fedavg")
    assert distance(after_a_round("fedprox", strength=0), plain) == 0
    assert distance(after_a_round("fedprox", strength=2), start) < distance(plain, start) / 4


def test_dann_reverses_the_gradient_and_sends_its_discriminator(shifted):
    features = torch.tensor([[2.0, 3.0]], requires_grad=True)
    (output := linear(torch.tensor([[5.0, 7.0, 0.0]]), reversal(features, 0.5))).backward()
    assert (output.item(), features.grad.tolist()) == (31, [[-2.5, -3.5]])
    method, name = one_client(shifted, "dann").meet("a"), "parts.discriminator.0.weight"
    sent = method._initial.unpack(method.model.pack(Codecs(Float32)), Codecs(Float32))
    assert not np.allclose(sent.weights[name], method._initial.weights[name])


def test_fedcils_replay_keeps_a_domain_that_it_forgets_without(shifted):
    def kept(strength):
        client = one_client(shifted, "fedcil", strength=strength, learning_rate=0.03)
        client.meet("a", "b", rounds=8)
        assert client.accuracy("b") > 0.9
        return client.accuracy("a")

    assert kept(1) > kept(0) + 0.25


@pytest.mark.parametrize("name", round_learners())
def test_a_method_goes_on_from_its_plain_state(shifted, name):
    one, other = one_client(shifted, name), one_client(shifted, name)
    one.meet("a", rounds=1).begin(work := one.work("b"))
    one.method._work = work
    other.method.restore(msgpack.unpackb(msgpack.packb(one.method.state())))
    one.method.adopt(one.method.learn(work, 1, 0))
    other.method.adopt(other.method.learn(other.method._work, 1, 0))
    assert np.array_equal(one.logits("a"), other.logits("a"))


@pytest.mark.parametrize("shape", [(9, 1, 16, 16), (600, 3, 17, 17), (9, 5)])
def test_decoys_are_seeded_and_all_differ_from_their_examples(shape):
    inputs = np.random.default_rng(0).integers(256, size=shape)
    inputs = inputs.astype(np.uint8 if len(shape) > 2 else np.float32)
    decoys = decoys_of(inputs, 1)
    assert (decoys.shape, decoys.dtype) == (inputs.shape, inputs.dtype)
    assert (decoys != inputs).reshape(len(inputs), -1).any(axis=1).all()
    assert np.array_equal(decoys, decoys_of(inputs, 1))
    assert not np.array_equal(decoys, decoys_of(inputs, 2))
