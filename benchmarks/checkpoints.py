"""What a checkpoint costs on the workload of settling.py: CLIENTS PROTOCOL EVERY."""

import sys
import tempfile
import time
from pathlib import Path

from blobs import write_blobs
from settling import BASE_CLASSES, DIMENSION, EXAMPLES, FIELD_CLASSES, TESTS, scenario_for

from p2p_recon import run
from p2p_recon.engine.driver import Driver

clients, protocol, every = sys.argv[1:]
checkpoint = Driver._checkpoint


def timed(*arguments):
    started, was_made = time.monotonic(), checkpoint(*arguments)
    size = Path(folder, "out/checkpoint.msgpack").stat().st_size
    print(f"{time.monotonic() - started:.1f} s, {size / 1e6:.1f} MB")
    return was_made


Driver._checkpoint = timed
with tempfile.TemporaryDirectory() as folder:
    shape = BASE_CLASSES + FIELD_CLASSES, EXAMPLES + TESTS, DIMENSION
    scenario = scenario_for(
        write_blobs(Path(folder, "a.npz"), *shape), int(clients), protocol, False
    )
    run(scenario.replace({"runtime.checkpoint_every": every}), out=Path(folder, "out"))
