"""What must hold for every registered learner and protocol. A new one is tested once it has a name.

The files beside this one compare each family's own rules with plain torch, numpy or scikit-learn.
"""

import functools

import numpy as np
import pytest
import torch
from awkward import NETWORKS, UNITS, method, methods
from helpers import assert_balanced

from p2p_recon import InputError, run

pytestmark = pytest.mark.parametrize("name", methods())


@functools.cache
def result_of(name, network="clean"):
    return run(method(name).replace(network=NETWORKS[network]))


def source_of(result):
    return result.scenario.to_dict()["data"]["source"]


def plain_accuracy(result, client):
    """Score a client's own classifier on the raw test rows, with nothing but torch."""
    source, hits = source_of(result), []
    is_test = source["split"] == "test"
    if not result.scenario.to_dict()["evaluation"]["base"] and "images" in source:
        is_test &= source["y"] >= 2
    domains = source.get("domain", np.full(len(is_test), None))
    for domain in dict.fromkeys(domains.tolist()):
        try:
            model = result.model(client)
        except InputError:
            model = result.model(client, domain=domain)
        rows = is_test & (domains == domain)
        with torch.no_grad():
            scores = model(torch.tensor(source.get("x", source.get("images"))[rows]))
        hits.append(np.array(model.classes)[scores.argmax(1)] == source["y"][rows])
    return np.mean(hits)


@pytest.mark.parametrize("network", ["clean", "loss"])
def test_the_accuracy_is_that_of_each_clients_own_classifier(name, network):
    result = result_of(name, network)
    plain = [plain_accuracy(result, client) for client in range(result.summary["clients"])]
    assert result.summary["accuracy"]["mean"] == pytest.approx(np.mean(plain), abs=0.005)
    assert_balanced(result.summary)


def test_every_training_row_is_one_example(name):
    result = result_of(name)
    source = source_of(result)
    is_given = (source["split"] == "train") & (source["y"] >= 2 * ("images" in source))
    assert result.summary["examples"]["distinct"] == is_given.sum()


def test_a_features_unit_changes_nothing(name):
    if "x" not in source_of(usual := result_of(name)):
        pytest.skip("it takes only images")
    other = run(method(name, units=UNITS[::-1]))
    assert other.summary["accuracy"] == pytest.approx(usual.summary["accuracy"], abs=0.02)
    assert usual.summary["accuracy"]["mean"] > 0.75


def test_repeated_messages_do_no_harm(name):
    clean, repeated = (result_of(name, network).summary for network in ("clean", "repeats"))
    assert repeated["messages"]["repeated"] or not clean["messages"]["sent"]
    assert repeated["accuracy"] == pytest.approx(clean["accuracy"], abs=0.02)
    for counter in clean["counters"].keys() & {"averages", "rounds"}:
        assert repeated["counters"][counter] == clean["counters"][counter]
