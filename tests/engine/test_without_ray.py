"""What can be checked of a run's shares, code and imports without starting Ray."""

import subprocess
import sys

from helpers import save_scenario

from p2p_recon.engine.ray_resources import cpu_share, equal_share


def test_automatic_shares_fit_however_the_free_gpus_are_split():
    def room(share, pieces):
        return sum(round(piece * 10_000) // round(share * 10_000) for piece in pieces)

    for actors in range(1, 200):
        assert 0 < cpu_share(actors, cpus=2) * actors <= 1 + 1e-9
        for pieces in ([1], [1, 1, 1], [0, 1, 0.0001], [0.3]):
            share = equal_share(actors, sum(pieces), len(pieces))
            assert room(share, pieces) >= actors > room(share + 0.0001, pieces)
        for pieces in ([1, 0.5], [0.75, 0.75], [0.4, 0.4, 0.4], [0.9, 0.2, 0.1]):
            assert room(equal_share(actors, sum(pieces), len(pieces)), pieces) >= actors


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
