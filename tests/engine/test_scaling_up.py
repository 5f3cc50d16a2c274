"""A cluster that has no worker until one is asked for."""

import subprocess

import pytest
from cluster import BIN, head_node, second_node
from helpers import command, read_summary, run, save_scenario

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("without_report")]


def test_a_run_asks_a_cluster_of_no_cpus_and_waits_its_stated_time(tmp_path, blobs):
    scenario = save_scenario(tmp_path / "a.yaml", blobs, runtime={"actors": 1})
    (tmp_path / "sweep.yaml").write_text("base: a.yaml")
    with head_node(cpus=0) as (environment, address):
        options = {"env": environment | {"RAY_ADDRESS": address}, "text": True, "cwd": tmp_path}
        hasty = command("sweep", "sweep.yaml", "--set=runtime.cluster_wait=1s")
        refused = subprocess.run(hasty, capture_output=True, **options)
        assert refused.returncode == 2
        assert "in 1 s: it has no CPU, and added no node" in refused.stderr

        patient = command("run", scenario, "--out", "out")
        with subprocess.Popen(patient, stderr=subprocess.PIPE, **options) as process:
            try:
                assert any("Waiting up to 300 s" in line for line in process.stderr)
                status = [BIN / "ray", "status"]  # It shows the demand that an autoscaler sees.
                while "{'CPU': 0.25}" not in subprocess.check_output(status, **options):
                    assert process.poll() is None
                with second_node(address, []):
                    assert process.wait(120) == 0
            finally:
                process.kill()
    local = run(tmp_path / "local", blobs)
    assert read_summary(tmp_path / "out")["fingerprint"] == local["fingerprint"]
