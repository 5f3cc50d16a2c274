"""Unfinished runs of gossip SGD that version 0.2 stored, and what that version ended with."""

import json
import shutil

import pytest
from helpers import CHECKOUT
from sgd_helpers import scenario, weights_of

from p2p_recon import run

STORED = CHECKOUT / "tests/stored/0.2/sgd"
MEETINGS = [(index % 5, (index + 1) % 5, 3 * index, 3 * index + 5) for index in range(10)]
OVER_TIME = {"missions": {"mode": "staggered", "classes": 1, "examples": 7}, "data.base_classes": 0}
STORED_RUNS = {
    "dpsgd": ("dpsgd", MEETINGS, {"learner.rounds": None, "network.loss": 0.1}),
    "choco": ("choco", "ring", {"gossip.codec": "top-k", "network.bandwidth": "500bit/s"}),
    "epidemic": ("epidemic", "complete", {"gossip": {"every": "auto", "budget": "1kB"}}),
    "gossip-learning": ("gossip-learning", MEETINGS, OVER_TIME | {"gossip.options.partitions": 2}),
    "fedavg": ("fedavg", "ring", {"network.loss": 0.1}),
    "isolated": ("dpsgd", "ring", OVER_TIME | {"gossip.protocol": "isolated"}),
}


@pytest.mark.usefixtures("without_report")
@pytest.mark.parametrize("name", STORED_RUNS)
def test_a_run_goes_on_with_the_timing_that_it_began_with(name, tmp_path):
    method, topology, keys = STORED_RUNS[name]
    shutil.copy(STORED / f"{name}.msgpack", tmp_path / "checkpoint.msgpack")
    result = run(scenario(method, "linear", topology, keys), out=tmp_path, resume=True)

    expected = json.loads((STORED / "results.json").read_text())[name]
    assert result.summary["recoveries"]["resumes"] == 1
    assert result.metrics["time"].tolist() == expected["times"]
    assert result.summary["fingerprint"] == expected["fingerprint"]
    assert weights_of(result).norm().item() == pytest.approx(expected["norm"], rel=1e-4)
