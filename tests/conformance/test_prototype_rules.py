"""Each protocol for prototypes keeps its promise against numpy, and heads match scikit-learn."""

import numpy as np
import pytest
import torch
from awkward import CLASSES, CLIENT_SIZES, NETWORKS, learner_for, method, on_table, table
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from p2p_recon import run
from p2p_recon.core.registry import PROTOCOLS

TABLE = table()
IS_TRAIN = TABLE["split"] == "train"
FEATURES, SPREAD = TABLE["x"].astype(float), TABLE["x"].std(axis=0)


def plain(is_held):
    rows = [is_held & (TABLE["y"] == label) for label in range(CLASSES)]
    return np.array([FEATURES[each].mean(axis=0) for each in rows]), np.sum(rows, axis=1)


POOLED_MEANS, POOLED_COUNTS = plain(IS_TRAIN)
OWN = [plain(TABLE["client"] == str(client)) for client in range(len(CLIENT_SIZES))]


def error_of(means, wanted):
    """This is in deviations of each feature, so that the smallest unit counts too."""
    return np.abs((means - wanted) / SPREAD).max()


def exact(means, counts):
    assert (counts == POOLED_COUNTS).all()
    assert error_of(means, POOLED_MEANS) < 1e-4


def most_and_none_twice(means, counts):
    assert (counts <= POOLED_COUNTS).all()
    assert counts.mean() >= 0.85 * POOLED_COUNTS.mean()
    assert error_of(means, POOLED_MEANS) < 0.2


def none_twice(means, counts):
    assert (counts <= POOLED_COUNTS).all()
    within_the_clients_means(means, counts)


def tends_to_pooled(means, counts):
    assert error_of(means, POOLED_MEANS) < 0.01


def within_the_clients_means(means, counts):
    own = np.array([each for each, _ in OWN])
    assert error_of(means, means.clip(own.min(axis=0), own.max(axis=0))) < 1e-4


def only_its_own(means, counts):
    assert (counts == [each for _, each in OWN]).all()
    assert error_of(means, [each for each, _ in OWN]) < 1e-4


PROMISES = {
    "ledger": (exact, exact, exact),
    "central": (exact, exact, exact),
    "thrifty": (most_and_none_twice,) * 3,
    "flood": (exact, exact, none_twice),
    "push-sum": (tends_to_pooled, within_the_clients_means, within_the_clients_means),
    "average": (within_the_clients_means,) * 3,
    "naive": (within_the_clients_means,) * 3,
    "isolated": (only_its_own,) * 3,
}
"""These are on a clean network, with repeats and with loss, as docs/protocols.md gives them."""


def test_every_protocol_for_prototypes_has_a_promise():
    assert {name for name in PROTOCOLS.built_in if learner_for(name) == "prototypes"} == {*PROMISES}


def test_the_table_has_equal_rows_within_and_between_clients():
    assert len(np.unique(FEATURES[IS_TRAIN], axis=0)) < 0.7 * IS_TRAIN.sum()


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("protocol", PROMISES)
def test_a_protocol_keeps_its_promise(protocol, network):
    found = run(method(protocol).replace(network=NETWORKS[network])).prototypes
    PROMISES[protocol][list(NETWORKS).index(network)](found["means"], found["counts"])


@pytest.mark.parametrize("protocol", ["ledger", "central", "thrifty"])
@pytest.mark.parametrize(
    ("head", "theirs"),
    [
        ("nearest-mean", make_pipeline(StandardScaler(), NearestCentroid())),
        ("lda", LinearDiscriminantAnalysis()),
    ],
    ids=["nearest-mean", "lda"],
)
def test_a_head_answers_as_scikit_learn_does(head, theirs, protocol):
    result = run(on_table(head=head, gossip={"protocol": protocol}, network=NETWORKS["loss"]))
    tested = TABLE["x"][~IS_TRAIN]
    wanted = theirs.fit(FEATURES[IS_TRAIN], TABLE["y"][IS_TRAIN]).predict(tested)
    assert np.mean([each.nearest for each in result.predict(tested)] == wanted) >= 0.97


@pytest.mark.parametrize("head", ["nearest-mean", "lda"])
def test_the_cross_entropy_is_torchs_on_the_clients_own_scores(head):
    result = run(on_table(head=head, evaluation={"cross_entropy": True}))
    scores = result.model()(torch.tensor(TABLE["x"][~IS_TRAIN]))
    plain = torch.nn.functional.cross_entropy(scores, torch.tensor(TABLE["y"][~IS_TRAIN]))
    assert result.summary["cross_entropy"]["mean"] == pytest.approx(plain.item(), abs=1e-4)
