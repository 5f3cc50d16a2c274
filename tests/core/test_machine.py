"""Sharing a machine: its CPU quota, other work on it, and systems where Ray can't be kept in."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import small
from threadpoolctl import threadpool_info

from p2p_recon import run, run_sweep
from p2p_recon.core.machine import blas_threads, usable_cores
from p2p_recon.data.backbones.device import claim_device, torch_threads

IN_A_CONTAINER = """mount -t tmpfs none /sys/fs/cgroup &&
echo '100000 100000' >/sys/fs/cgroup/cpu.max && "$0" -c '
from p2p_recon.core.machine import usable_cores
print(usable_cores())'"""


def test_a_containers_cpu_quota_counts():
    line = ["unshare", "--map-root-user", "--mount", "sh", "-c", IN_A_CONTAINER, sys.executable]
    if (
        sys.platform != "linux"
        or subprocess.run([*line[:3], "true"]).returncode
        or usable_cores() < 2
    ):
        pytest.skip("needs two cores, and leave to make a mount namespace")
    assert subprocess.check_output(line).split() == [b"1"]


def test_torch_and_blas_keep_to_the_cores_that_may_be_used(monkeypatch):
    monkeypatch.setattr("p2p_recon.data.backbones.device.usable_cores", lambda: 1)
    with torch_threads(8):
        claim_device(0)
        assert torch.get_num_threads() == 1
    with blas_threads(1):
        assert {at["num_threads"] for at in threadpool_info() if at["user_api"] == "blas"} == {1}


@pytest.mark.parametrize(("given", "spins"), [({}, False), ({"OMP_WAIT_POLICY": "active"}, True)])
@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP")
def test_torchs_threads_sleep_while_they_wait_unless_the_user_says_otherwise(given, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_DISPLAY_ENV": "verbose", **given}
    program = [sys.executable, "-c", "import p2p_recon.data.backbones.device"]
    said = subprocess.run(program, env=environment, capture_output=True, text=True).stderr
    assert "GOMP_SPINCOUNT" in said
    assert ("GOMP_SPINCOUNT = '0'" not in said) == spins


def test_where_ray_cant_be_kept_private_the_local_engine_runs(blobs, monkeypatch, capsys):
    monkeypatch.setattr("p2p_recon.runner.engines.can_keep_ray_private", lambda: False)
    monkeypatch.setattr("p2p_recon.engine.ray.session.ray_session", None)
    scenario, expected = small(blobs, runtime={"engine": "ray"}), run(small(blobs)).summary
    assert run(scenario, progress=True).summary["fingerprint"] == expected["fingerprint"]
    assert "only on Linux and macOS" in capsys.readouterr().err
    assert run_sweep(scenario).table["fingerprint"].tolist() == [expected["fingerprint"]]
