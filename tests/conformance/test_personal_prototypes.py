"""`personal-prototypes` against numpy."""

import numpy as np
import pytest
from interruptions import interrupted
from sgd_helpers import HOLDERS, INPUTS, LABELS

from p2p_recon import Scenario, run

SHIFTED = INPUTS + np.float32(0.5) * HOLDERS.clip(0)[:, None]
TESTED, TRUTH = SHIFTED[HOLDERS < 0], LABELS[HOLDERS < 0]


def scenario(name="personal-prototypes", keys=None, **options):
    split = np.where(HOLDERS < 0, "test", "train")
    source = {"inputs": SHIFTED, "labels": LABELS, "split": split}
    return Scenario(
        data={"source": source | {"client": np.where(HOLDERS < 0, "", HOLDERS.astype(str))}},
        missions={"mode": "static"},
        learner={"name": name, "options": options},
        topology="ring",
        evaluation={"points": 2},
        runtime={"engine": "local"},
    ).replace(keys)


def means_of(is_held):
    labels = np.unique(LABELS[is_held]).tolist()
    return {label: SHIFTED[is_held & (label == LABELS)].mean(axis=0) for label in labels}


@pytest.mark.parametrize("own_classes", [False, True])
@pytest.mark.parametrize("protocol", ["ledger", "central"])
def test_a_client_answers_with_its_own_means_blended_in(protocol, own_classes):
    keys = {"gossip.protocol": protocol, "data.standardise": False}
    result = run(scenario(keys=keys, own_weight=0.3, own_classes=own_classes))
    shared, accuracies = means_of(HOLDERS >= 0), []
    for client in range(5):
        own = means_of(client == HOLDERS)
        labels = list(own if own_classes else shared)
        means = np.array([0.7 * shared[at] + 0.3 * own.get(at, shared[at]) for at in labels])
        np.testing.assert_allclose(result.prototypes["means"][client, labels], means, atol=1e-5)
        answers = np.array(labels)[np.square(TESTED[:, None] - means).sum(axis=2).argmin(axis=1)]
        assert [each.nearest for each in result.predict(TESTED, client=client)] == answers.tolist()
        accuracies.append(np.mean(answers == TRUTH))
    assert result.summary["accuracy"]["mean"] == pytest.approx(np.mean(accuracies))
    plain = run(scenario("prototypes", keys)).summary
    assert result.summary["bytes"] == plain["bytes"]
    assert result.summary["accuracy"]["isolated"] == plain["accuracy"]["isolated"]


@pytest.mark.parametrize("head", ["scatter", "lda", "class-variance"])
def test_a_head_with_a_covariance_takes_the_blend(head):
    plain = run(scenario("prototypes", {"head": head})).summary["accuracy"]
    assert run(scenario(keys={"head": head}, own_weight=0)).summary["accuracy"] == plain
    result = run(scenario(keys={"head": head}, own_classes=True))
    assert {each.nearest for each in result.predict(TESTED, client=0)} <= {*LABELS[HOLDERS == 0]}


def test_a_clients_own_means_are_in_checkpoints(tmp_path):
    with interrupted(10):
        run(scenario(), out=tmp_path / "run")
    resumed = run(scenario(), out=tmp_path / "run", resume=True)
    np.testing.assert_array_equal(resumed.prototypes["means"], run(scenario()).prototypes["means"])


@pytest.mark.parametrize("keys", [{}, {"gossip.codec": "int8"}])
def test_exactness_is_that_of_the_shared_table(keys):
    plain = run(scenario("prototypes", keys)).summary["exact"]
    summary = run(scenario(keys=keys, own_classes=True)).summary
    assert summary["exact"] == plain
    assert plain["means"] == summary["reach"][0]["exact"] == (not keys)
