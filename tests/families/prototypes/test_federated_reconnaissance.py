"""The definitions of Hendryx et al., 2021."""

import numpy as np
import pytest
import torch
from helpers import assert_holds, sightings, small
from hypothesis import given
from hypothesis import strategies as st

from p2p_recon import run
from p2p_recon.data.backbones.pretraining import Episode, Prototypical
from p2p_recon.families.incremental.oml_loss import OmlLoss
from p2p_recon.families.prototypes.head import HeadSetup
from p2p_recon.families.prototypes.heads.nearest_mean import NearestMeanHead
from p2p_recon.families.prototypes.learner import Learner, SquaredStep
from p2p_recon.families.prototypes.table import Prototypes


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12))
def test_equation_11_the_online_mean_equals_the_mean_of_all_embeddings(batch_sizes):
    rng = np.random.default_rng(0)
    embeddings, labels = (
        rng.normal(size=(sum(batch_sizes), 5)),
        rng.integers(3, size=sum(batch_sizes)),
    )
    learner, means, counts = Learner(None), np.zeros((3, 5)), np.zeros(3, int)
    for rows in np.split(np.arange(len(labels)), np.cumsum(batch_sizes)[:-1]):
        for label, new in Prototypes.of_examples(labels[rows], embeddings[rows]).rows().items():
            means[label] = learner.merge_mean(label, means[label], counts[label], *new)
            counts[label] += new[1]
    for label in set(labels):
        np.testing.assert_allclose(means[label], embeddings[labels == label].mean(0), atol=1e-12)


@pytest.mark.parametrize("offset", [0, 10_000])
def test_the_prediction_is_the_nearest_of_all_known_prototypes(offset):
    rng = np.random.default_rng(0)
    points, means = rng.normal(offset, 1, (1200, 6)), rng.normal(offset, 1, (9, 6))
    field, base = (
        Prototypes.of_examples(rows, means[rows]) for rows in np.split(np.arange(9), [5])
    )
    nearest = np.linalg.norm(points[:, None] - means, axis=2).argmin(axis=1)
    head = NearestMeanHead(HeadSetup(points, base.means, base.classes, base))
    assert head.classify(field).tolist() == nearest.tolist()


def test_the_episode_loss_is_cross_entropy_over_negative_squared_distances():
    # Supports 0 and 2 with the query 1.5; supports 2 and 4 with the query 2.
    embeddings = torch.tensor([[0.0], [2.0], [1.5], [2.0], [4.0], [2.0]])
    expected = (np.log1p(np.exp(0.25 - 2.25)) + np.log(2)) / 2
    loss = Prototypical()(embeddings, Episode(None, None, support=2, queries=1))
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("protocol", ["central", "ledger", "flood"])
def test_storing_every_embedding_gives_the_online_means_for_more_bytes(blobs, protocol):
    loss = 0 if protocol == "flood" else 0.2
    scenario = small(
        blobs, missions={"examples": 5}, gossip={"protocol": protocol}, network={"loss": loss}
    )
    online, stored = run(scenario), run(scenario.replace(learner={"name": "stored"}))
    assert_holds(stored, 0, [row[2:] for row in sightings(stored)], blobs)
    np.testing.assert_allclose(stored.prototypes["means"], online.prototypes["means"], atol=1e-5)
    assert stored.summary["accuracy"] == online.summary["accuracy"]
    sent = (result.summary["bytes_by_content"]["vectors"] for result in (stored, online))
    assert next(sent) > next(sent)


def test_the_squared_step_takes_a_mean_of_0_and_4_for_1():
    assert SquaredStep(None).merge_mean(0, np.array([0.0]), 1, np.array([4.0]), 1) == 1


def test_the_squared_step_counts_rightly_and_misplaces_the_means(blobs):
    exact = run(small(blobs, learner={"name": "squared-step"})).summary["exact"]
    assert exact["counts"]
    assert exact["largest_mean_error"] > 0.05


def test_omls_loss_and_gradient_are_those_of_plain_sgd_through_a_head():
    embeddings = torch.tensor(np.random.default_rng(0).normal(size=(3, 4, 5)) * 3).requires_grad_()
    head = torch.zeros(1000, 5, dtype=torch.float64, requires_grad=True)
    for label in range(3):
        for example in embeddings[label, :3]:
            loss = torch.nn.functional.cross_entropy(head @ example, torch.tensor(label))
            head = head - 0.03 * torch.autograd.grad(loss, head, create_graph=True)[0]
    expected = torch.nn.functional.cross_entropy(embeddings[:, 3] @ head[:3].T, torch.arange(3))
    found = OmlLoss()(embeddings.flatten(0, 1), Episode(None, None, support=3, queries=1))
    assert found.item() == pytest.approx(expected.item())
    torch.testing.assert_close(*(torch.autograd.grad(at, embeddings) for at in (found, expected)))
