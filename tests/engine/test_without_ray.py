"""What can be checked of a run's shares, code and imports without starting Ray."""

import subprocess
import sys

from helpers import save_scenario

from p2p_recon.engine.ray_resources import cpu_share, equal_share, gpu_share


def test_automatic_shares_are_the_largest_that_pack():
    def room(share, gpus):
        whole, rest = divmod(round(gpus * 10_000), 10_000)
        return whole * (10_000 // share) + rest // share

    for actors in range(1, 60):
        assert 0 < cpu_share(actors, cpus=2) * actors <= 1 + 1e-9
        for gpus in (0.4, 1, 1.5, 2, 3, 8):
            share = round(equal_share(actors, gpus) * 10_000)
            assert room(share, gpus) >= actors > room(share + 1, gpus)
        assert gpu_share(equal_share(actors, 3), actors, 3) == equal_share(actors, 3)


def test_local_runs_and_sweeps_import_neither_ray_nor_torch(tmp_path, blobs):
    (tmp_path / "mine.py").write_text(
        "import p2p_recon\n"
        "class Mine(p2p_recon.Metric):\n"
        "    def measure(self, client): return {'mine': 1}"
    )
    changes = {"missions__count": 1, "evaluation__metrics": ["mine:Mine"]}
    save_scenario(tmp_path / "a.yaml", blobs, **changes)
    (tmp_path / "sweep.yaml").write_text("base: a.yaml")
    program = """import sys
from p2p_recon.cli import main
assert main(["run", "a.yaml", "--out", "run"]) == 0
assert main(["run", "a.yaml", "--out", "run", "--resume"]) == 0
assert main(["run", "a.yaml", "--set=runtime.memory=1kB"]) == 2
assert main(["sweep", "sweep.yaml", "--out", "sweep"]) == 0
assert not {"ray", "torch"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
