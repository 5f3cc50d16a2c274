"""Regret at fixed beats and with `auto`, on a fixed graph and on a contact trace.

python benchmarks/pacing.py TRACE [--seeds 0 1 2]

TRACE is the Haggle trace of Cambridge's students, in The ONE's format: 36 devices over 11 days.
"""

import argparse
import tempfile
from pathlib import Path

from blobs import write_blobs

from p2p_recon import Scenario, run_sweep

METHODS = {
    "average": {"gossip.protocol": "average"},
    "flood, both ways": {"gossip.protocol": "flood", "gossip.exchange": "both"},
    "thrifty": {"gossip.protocol": "thrifty"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trace", type=Path)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
options = parser.parse_args()
networks = {
    "fixed": ({"clients.count": 30, "missions.every": "1min"}, ["200ms", "1s", "5s"]),
    "trace": ({"topology.file": options.trace, "missions.every": "60h"}, ["1s", "1min", "10min"]),
}
with tempfile.TemporaryDirectory() as folder:
    base = Scenario(
        data={"source": write_blobs(Path(folder, "blobs.npz"), 60, 70, 64), "test_per_class": 10},
        gossip={"codec": "int8", "budget": "100kB"},
        runtime={"engine": "local"},
    )
    for name, (keys, beats) in networks.items():
        axes = {"method": METHODS, "gossip.every": [*beats, "auto"]}
        means = run_sweep(base.replace(keys), axes, options.seeds).means
        print(f"{name}: isolated's regret is {100 * means['isolated_regret'][0]:.1f} points")
        for method, every, regret, margin in zip(
            *(means[column] for column in (*axes, "regret", "regret_ci")), strict=True
        ):
            print(f"  {method:<18}{every:<7}{100 * regret:5.1f} ± {100 * margin:.1f}", flush=True)
