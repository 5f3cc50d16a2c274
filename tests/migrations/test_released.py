"""What version 0.1 gave for each protocol, learner and mode of missions.

tests/stored has a checkpoint of each that that version wrote, and results.json has what it ended
with. Neither is ever made again: each must go on resuming, to those results.
"""

import json
import shutil

import pytest
from helpers import CHECKOUT
from pictures import bitmaps, write_files

from p2p_recon import Scenario, run
from p2p_recon.core.registry import LEARNERS, PROTOCOLS, SGD_METHODS, WORKLOADS
from p2p_recon.engine.checkpoint import read_checkpoint

pytestmark = pytest.mark.usefixtures("without_report")

STORED = CHECKOUT / "tests/stored"
RESULTS = json.loads((STORED / "results.json").read_text())


def keys_of(name):
    return read_checkpoint(STORED / f"{name}.msgpack").keys


def test_every_protocol_learner_and_mode_is_there():
    assert RESULTS.keys() == {path.stem for path in STORED.glob("*.msgpack")}
    keys = list(map(keys_of, RESULTS))
    later = {"sgd", *SGD_METHODS, "personal-prototypes", "fedproto"}
    assert {each["gossip"]["protocol"] for each in keys} == PROTOCOLS.built_in.keys() - later
    assert {each["learner"]["name"] for each in keys} == LEARNERS.built_in.keys() - later
    assert {each["missions"]["mode"] for each in keys} == WORKLOADS.built_in.keys() - {
        "static",
        "stream",
    }


@pytest.mark.parametrize("name", RESULTS)
def test_a_resumed_run_ends_as_it_did(name, tmp_path):
    keys, expected = keys_of(name), RESULTS[name]
    source = CHECKOUT / "tests" / keys["data"]["source"]
    if has_images := source.suffix != ".npz":
        source = write_files(tmp_path / "pictures", bitmaps())
    (out := tmp_path / "out").mkdir()
    shutil.copy(STORED / f"{name}.msgpack", out / "checkpoint.msgpack")
    if has_images:
        shutil.copy(STORED / "backbone.safetensors", out)
    scenario = Scenario(**keys).replace({"data.source": source})
    summary = run(scenario, out=out, resume=True).summary

    assert summary["recoveries"]["resumes"] == 1
    assert summary["fingerprint"] == expected["fingerprint"]
    assert summary["bytes"]["sent"] == expected["bytes"]
    # Training magnifies the last bits, which differ with the processor.
    is_trained = has_images or LEARNERS.built_in_class(keys["learner"]["name"]).takes_images
    found = summary["accuracy"] | {"regret": summary["regret"]}
    assert found == pytest.approx(expected["accuracy"], abs=0.1 if is_trained else 1e-9)
