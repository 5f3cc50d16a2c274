"""What packets cost: 80 clients on a 4-regular graph learn 40 classes of 64 numbers, in `int8`.

Each argument is a protocol and any changes, as in `thrifty,network.broadcast=true`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from blobs import write_blobs

from p2p_recon import Scenario, run

USUAL = [
    "thrifty",
    "thrifty,network.header=28,gossip.options.hold=0,gossip.growth=60%",
    "thrifty,network.header=28",
    "thrifty,network.header=28,network.broadcast=true",
    "flood,network.header=28",
    "flood,network.header=28,network.broadcast=true",
    "central",
    "central,network.header=28",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", default=USUAL)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
options = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    base = Scenario(
        data={"source": write_blobs(Path(folder, "blobs.npz"), 60, 220, 64)},
        clients={"count": 80},
        missions={"every": "1min"},
        topology={"generator": "random_regular", "d": 4},
        gossip={"codec": "int8"},
        runtime={"engine": "local"},
    )
    print("messages per client, floors, share of isolated's regret")
    for case in options.cases:
        protocol, *changes = case.split(",")
        keys = {"gossip.protocol": protocol} | dict(each.split("=") for each in changes)
        runs = [run(base.replace(keys, seed=seed)).summary for seed in options.seeds]
        messages = statistics.fmean(at["messages"]["sent"] / at["clients"] for at in runs)
        floors = statistics.fmean(at["bytes_per_client"] / at["floor"] for at in runs)
        share = sum(at["regret"] for at in runs) / sum(at["isolated_regret"] for at in runs)
        print(f"{messages:7,.0f}{floors:7.1f}{share:7.1%}  {case}", flush=True)
