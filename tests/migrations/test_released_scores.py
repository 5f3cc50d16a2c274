"""A run that version 0.2 began ends with the head, the references and the loss that it had."""

import json
import shutil

import pytest
from helpers import CHECKOUT

from p2p_recon import Scenario, run

STORED = CHECKOUT / "tests/stored/0.2/scores"
RELEASED = json.loads((STORED / "released.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.usefixtures("without_report")
def test_a_resumed_run_is_scored_as_it_began(name, tmp_path):
    expected = RELEASED[name]
    shutil.copy(STORED / f"{name}.msgpack", tmp_path / "checkpoint.msgpack")
    scenario = Scenario(**expected["keys"]).replace({"data.source": STORED / "rows.npz"})
    result = run(scenario, out=tmp_path, resume=True)
    assert result.summary["recoveries"]["resumes"] == 1
    for key in ("accuracy", "cross_entropy", "regret"):
        assert result.summary[key] == pytest.approx(expected[key], rel=1e-3)
    assert result.metrics["cross_entropy"] == pytest.approx(expected["losses"], rel=1e-3)
