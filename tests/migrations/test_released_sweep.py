"""A sweep that version 0.2 finished, which must go on under that version's defaults."""

import shutil

import numpy as np
import pytest
from helpers import CHECKOUT

from p2p_recon import Scenario, open_sweep, run_sweep

STORED = CHECKOUT / "tests/stored/0.2/sweep"
AXES = {
    "method": {
        "thrifty": {"gossip.protocol": "thrifty", "head": "lda"},
        "choco": {"learner": {"name": "choco", "rounds": 5}, "gossip.codec": "top-k"},
    }
}


def base():
    """The rows repeat, and have mixed units."""
    labels = np.arange(90) % 2
    rows = np.stack([labels + np.arange(90) % 5, 100 * (np.arange(90) % 7)], axis=1)
    return Scenario(
        data={"source": (rows, labels), "test_per_class": 5},
        missions={"mode": "static"},
        clients={"count": 5},
        evaluation={"points": 1},
        runtime={"engine": "local"},
    )


@pytest.fixture
def half_done(tmp_path, monkeypatch):
    monkeypatch.setattr("p2p_recon.sweep.api.write_report", lambda *_: None)
    folder = shutil.copytree(STORED, tmp_path / "sweep")
    for cell in open_sweep(folder).table["cell"][1::2]:
        shutil.rmtree(folder / "cells" / cell)
    return folder


def test_its_cells_are_kept_and_the_rest_run_as_they_would_have(half_done):
    stored = open_sweep(STORED).table
    for _ in range(2):
        table = run_sweep(base(), AXES, 2, out=half_done).table
        assert [version == "0.2.0" for version in table["p2p_recon_version"]] == [True, False] * 2
        for column in ("fingerprint", "bytes_per_client", "accuracy"):
            assert table[column].tolist() == stored[column].tolist()


def test_running_older_cells_again_takes_the_new_defaults_for_good(half_done):
    fresh = run_sweep(base(), AXES, 2).table["fingerprint"].tolist()
    assert not set(fresh) & set(open_sweep(STORED).table["fingerprint"])
    for rerun_older in (True, False):
        table = run_sweep(base(), AXES, 2, out=half_done, rerun_older=rerun_older).table
        assert table["fingerprint"].tolist() == fresh
