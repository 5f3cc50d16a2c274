"""Domain-matched prototypes, against plain means over the rows of each domain."""

from dataclasses import astuple

import numpy as np
import pytest
from helpers import in_domains
from scipy.stats import norm

from p2p_recon import open_run, run
from p2p_recon.families.domains.domain_prototypes import overlap, selected
from p2p_recon.families.prototypes.head import HeadSetup
from p2p_recon.families.prototypes.heads.covariance import OwnCovariance
from p2p_recon.families.prototypes.table import Prototypes, Residuals


@pytest.mark.parametrize("protocol", ["ledger", "central", "flood"])
def test_each_table_is_the_plain_mean_of_its_domains(shifted, tmp_path, without_report, protocol):
    crash = {"kind": "crash", "clients": [1], "at": "320s", "until": "330s", "memory": "kept"}
    changes = {"data": {"domains": ["a", "b", "twin"]}, "gossip": {"protocol": protocol}}
    if protocol != "flood":
        changes |= {"network": {"loss": 0.3, "repeat": 0.2, "reorder": 0.2}, "faults": [crash]}
    run(in_domains(shifted, "domain-prototypes", **changes), out=tmp_path)
    result, source = open_run(tmp_path), np.load(shifted)
    rows, found = result.observations["example"], result.prototypes
    assert result.summary["exact"]["counts"]
    assert result.summary["exact"]["means"]
    assert found["domains"].tolist() == ["a", "b", "twin"]
    for table, domains in enumerate([("a", "twin"), ("b",)]):
        for label in range(4):
            own = rows[
                np.isin(source["domains"][rows], domains) & (source["labels"][rows] == label)
            ]
            assert (found["domain_counts"][:, table, label] == len(own)).all()
            expected = source["embeddings"][own].mean(axis=0)
            assert np.allclose(found["domain_means"][:, table, label], expected, atol=1e-5)
    assert not found["domain_counts"][:, 2].any()


@pytest.mark.parametrize("protocol", ["ledger", "thrifty"])
@pytest.mark.parametrize("head", ["nearest-mean", "own-covariance"])
@pytest.mark.parametrize("with_logits", [False, True])
def test_matching_tells_apart_what_one_mean_a_class_blurs(shifted, protocol, head, with_logits):
    changes = {"gossip": {"protocol": protocol}, "evaluation": {"cross_entropy": with_logits}}
    accuracy = run(in_domains(shifted, "domain-prototypes", head=head, **changes)).summary[
        "accuracy"
    ]
    assert accuracy["min"] > 0.99 > 0.7 > accuracy["pooled"]


@pytest.mark.parametrize("shift", [0, 0.5, 2, 8])
def test_the_match_is_the_overlap_of_two_gaussians(shift):
    labels, examples = np.arange(8000) % 2, np.random.default_rng(0).normal(size=(8000, 3))
    known = Prototypes(np.arange(2), np.array([[shift + 0.05, 0, 0]] * 2), np.full(2, 10**6))
    assert overlap(labels, examples, known) == pytest.approx(2 * norm.cdf(-shift / 2), abs=0.04)


def test_few_wide_examples_neither_hide_a_shift_nor_make_one_up():
    rng, labels = np.random.default_rng(0), np.arange(300) // 3
    known = Prototypes.of_examples(labels.repeat(20), rng.normal(size=(6000, 500)))
    examples = rng.normal(size=(300, 500))
    assert overlap(labels, examples, known) > 0.8 > 0.2 > overlap(labels, examples + 0.4, known)
    assert overlap(labels + 100, examples, known) == overlap(labels[::3], examples[::3], known) == 0


def test_selection_at_its_edges():
    assert [selected({4: 0.0, 2: 0.5}, at) for at in (0, 0.5, 0.51)] == [2, 2, None]
    assert selected({4: 1.0}, 1) is selected({}, 0) is None


@pytest.mark.parametrize("missions", [1, 2])
@pytest.mark.parametrize("examples", [12, 90])
def test_own_covariance_is_linear_discriminants_with_the_holders_covariance(examples, missions):
    rng, labels = np.random.default_rng(0), np.arange(examples) % 3
    mixing, queries, means = (rng.normal(size=(rows, 20)) for rows in (20, 50, 4))
    own = rng.normal(size=(examples, 20)) @ mixing
    means[:3] = own.reshape(-1, 3, 20).mean(axis=0)
    covariance = np.mean([np.cov(own[labels == label].T) for label in range(3)], axis=0)
    share = max(0.2, 20 / (20 + examples - 3))
    covariance = (1 - share) * covariance + share * np.diag(np.diag(covariance))
    offsets = queries[:, None] - means
    expected = -np.einsum("qci,ij,qcj->qc", offsets, np.linalg.inv(covariance), offsets) / 2
    batches = list(zip(np.split(labels, missions), np.split(own, missions), strict=True))
    parts = [astuple(Prototypes.of_examples(*batch))[:3] for batch in batches]
    contributions = Prototypes(*map(np.concatenate, zip(*parts, strict=True)))
    residuals = [Residuals.of_examples(*batch) for batch in batches]
    table = Prototypes(np.arange(4), means, np.ones(4, int), contributions, residuals=residuals)
    quick, whole = (
        OwnCovariance(HeadSetup(queries, None, None, None, None, wanted)).classify(table)
        for wanted in (False, True)
    )
    assert np.array_equal(quick, expected.argmax(axis=1))
    assert np.allclose(np.diff(whole.values), np.diff(expected), atol=1e-4)
