"""How the time of a run in rounds grows with its classes, and how much of it is evaluation.

python benchmarks/rounds.py 100 1000
"""

import sys
import tempfile
import time
from pathlib import Path

from blobs import write_blobs

from p2p_recon import Scenario, run

for classes in map(int, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as folder:
        source = write_blobs(Path(folder, "blobs.npz"), classes + 20, 30, 64)
        scenario = Scenario(
            data={"source": source, "test_per_class": 10},
            missions={"mode": "rounds"},
            runtime={"engine": "local"},
        )
        started = time.process_time()
        summary = run(scenario).summary
    print(
        f"{classes:,} classes: {time.process_time() - started:.1f} CPU seconds, of which "
        f"{summary['seconds']['evaluate']:.1f} evaluating; regret {summary['regret']:.10f}"
    )
