"""Times the suite's cases on this checkout and on another commit, in turns: COMMIT [CASE ...]."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import CASES

CHECKOUT = Path(__file__).resolve().parent.parent
QUICK = ["ours", "ledger-1k", "hostile-1k", "thrifty-1k", "ours-28", "ours-84"]


def measure(tree, case):
    """Each tree runs its own copy of the script, on its own copy of the package."""
    script, *arguments = CASES[case].command.split()
    command = [sys.executable, tree / "benchmarks" / script, *arguments]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tree)})
    return json.loads(output.splitlines()[-1])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("commit")
parser.add_argument("cases", nargs="*", default=QUICK, help=f"of: {', '.join(CASES)}")
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as other:
    archive = subprocess.check_output(["git", "archive", options.commit], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
    print(f"case, median CPU seconds of {options.commit} and of this checkout, and their ratio")
    for case in options.cases:
        runs = {Path(other): [], CHECKOUT: []}
        for turn in range(options.repeats):
            for tree in list(runs)[:: (-1) ** turn]:
                runs[tree].append(measure(tree, case))
        then, now = (statistics.median(run["cpu_s"] for run in each) for each in runs.values())
        differs = len({run.get("fingerprint") for each in runs.values() for run in each}) > 1
        print(
            f"{case:12}{then:8.2f}{now:8.2f}{now / then:7.3f}",
            "fingerprints differ" * differs,
            flush=True,
        )
