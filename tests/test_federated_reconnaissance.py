"""The definitions of Hendryx et al., 2021."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2p_recon.embedding.conv4 import build_conv4
from p2p_recon.embedding.pretraining import Episode, episode_loss
from p2p_recon.prototypes.means import Prototypes, RunningMeans
from p2p_recon.prototypes.nearest_mean import Queries


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12))
def test_equation_11_the_online_mean_equals_the_mean_of_all_embeddings(batch_sizes):
    rng = np.random.default_rng(0)
    embeddings, labels = (
        rng.normal(size=(sum(batch_sizes), 5)),
        rng.integers(3, size=sum(batch_sizes)),
    )
    table = RunningMeans(classes=3, dimension=5)
    for rows in np.split(np.arange(len(labels)), np.cumsum(batch_sizes)[:-1]):
        table.absorb(Prototypes.of_examples(labels[rows], embeddings[rows]))
    assert table.prototypes().classes.tolist() == sorted(set(labels))
    for label, (mean, count) in table.prototypes().rows().items():
        assert count == (labels == label).sum()
        np.testing.assert_allclose(mean, embeddings[labels == label].mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("offset", [0, 10_000])
def test_the_prediction_is_the_nearest_of_all_known_prototypes(offset):
    rng = np.random.default_rng(0)
    points, means = rng.normal(offset, 1, (1200, 6)), rng.normal(offset, 1, (9, 6))
    field, base = (
        Prototypes.of_examples(rows, means[rows]) for rows in np.split(np.arange(9), [5])
    )
    nearest = np.linalg.norm(points[:, None] - means, axis=2).argmin(axis=1)
    assert Queries(points, base).classify(field).tolist() == nearest.tolist()


@pytest.mark.parametrize(("shape", "numbers"), [((1, 28, 28), 64), ((3, 84, 84), 1600)])
def test_conv4_has_the_papers_sizes(shape, numbers):
    assert build_conv4(shape[0])(torch.zeros(2, *shape)).shape == (2, numbers)


def test_the_episode_loss_is_cross_entropy_over_negative_squared_distances():
    # Supports 0 and 2 with the query 1.5; supports 2 and 4 with the query 2.
    embeddings = torch.tensor([[0.0], [2.0], [1.5], [2.0], [4.0], [2.0]])
    expected = (np.log1p(np.exp(0.25 - 2.25)) + np.log(2)) / 2
    loss = episode_loss(embeddings, Episode(None, classes=2, support=2, queries=1))
    assert loss.item() == pytest.approx(expected)
