"""Times whole commands as a user runs them, and prints the table of docs/performance.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOCAL = "--set runtime.engine=local"
# Scenarios that hold nothing but a file of $P2P_RECON_DATA/topologies.
NETWORKS = {"cogentco": "zoo_Cogentco.gml", "cambridge": "one_haggle_cambridge_students.tsv"}
# The arguments, whether the cache starts empty, and the exit status on a machine with no GPU.
CASES = [
    ("--help", False, 0),
    ("run", True, 0),
    ("run", False, 0),
    (f"run {LOCAL}", False, 0),
    ("run --set clients.gpu_fraction=1", False, 2),
    ("run omniglot", True, 0),
    ("run omniglot", False, 0),
    (f"run omniglot {LOCAL}", False, 0),
    ("run cogentco.yaml", False, 0),
    ("run cambridge.yaml", False, 0),
    (f"run cambridge.yaml {LOCAL}", False, 0),
]


def time_once(arguments: str, cache: str, status: int) -> tuple[float, float | None]:
    """Seconds for the whole command, and of those, simulating."""
    with tempfile.TemporaryDirectory() as folder:
        for name, file in NETWORKS.items():
            path = Path(os.environ["P2P_RECON_DATA"], "topologies", file).absolute()
            keys = {"topology": {"file": str(path)}, "runtime": {"engine": "ray"}}
            Path(folder, f"{name}.yaml").write_text(json.dumps(keys))
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "p2p_recon", *arguments.split()],
            cwd=folder,
            env=os.environ | {"P2P_RECON_CACHE": cache},
            capture_output=True,
            text=True,
        )
        elapsed = time.monotonic() - started
        if done.returncode != status:
            sys.exit(done.stderr)
        for summary in Path(folder).glob("runs/*/summary.json"):
            return elapsed, json.loads(summary.read_text())["seconds"]["simulate"]
        return elapsed, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    if "P2P_RECON_DATA" not in os.environ:
        parser.error("set P2P_RECON_DATA to the folder that holds omniglot/ and topologies/")
    print("| `p2p-recon ...` | Cache | Seconds | Of which simulating |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as caches:
        cache = caches
        for arguments, is_cold, status in CASES:
            times = []
            for _ in range(repeats):
                cache = tempfile.mkdtemp(dir=caches) if is_cold else cache
                times.append(time_once(arguments, cache, status))
            total = statistics.median(elapsed for elapsed, _ in times)
            simulating = [seconds for _, seconds in times if seconds is not None]
            cells = [f"`{arguments}`" + " (refused)" * bool(status), "", f"{total:.2f}", ""]
            if simulating:
                cells[1] = "empty" if is_cold else "filled"
                cells[2:] = f"{total:.0f}", f"{statistics.median(simulating):.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
