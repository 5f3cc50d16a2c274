"""Runs every speed benchmark, and writes their tables into the manual.

Each run is a process of its own. Cases take turns, so that a machine's slow spells fall on all.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from cases import CASES, GROUPS, tables
from rivals import rivals_python

HERE = Path(__file__).resolve().parent
PAGES = [HERE.parent / "docs" / name for name in ("performance.md", "gossip-sgd-results.md")]
POLL_EVERY_S = 1.0


def measure(case):
    """What the workload reports, with the CPU time and memory of any processes that it starts."""
    script, *arguments = case.command.split()
    python = rivals_python() if case.is_rival else sys.executable
    children_cpu_s, together = {}, 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([python, HERE / script, *arguments], stdout=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                children = process.children(recursive=True)
                children_cpu_s |= {each.pid: sum(each.cpu_times()[:2]) for each in children}
                sizes = [each.memory_info() for each in (process, *children)]
                private = sum(size.rss - size.shared for size in sizes)
                together = max(together, private + max(size.shared for size in sizes))
            time.sleep(POLL_EVERY_S)
        if ended[1]:
            raise subprocess.SubprocessError(f"{case.command} failed")
        output.seek(0)
        facts = json.loads(output.read().splitlines()[-1])
    facts["cpu_s"] += sum(children_cpu_s.values())
    return facts | {"memory": max(together, ended[2].ru_maxrss * 1024)}


def medians(runs):
    """A fact that isn't a number, such as a fingerprint, must be the same in every run."""
    facts = {"runs": len(runs)}
    for name in runs[0]:
        values = [run[name] for run in runs]
        if isinstance(values[0], int | float):
            facts[name] = statistics.median(values)
        else:
            (facts[name],) = set(values)
    return facts


def write_pages(written):
    for path in PAGES:
        page = path.read_text(encoding="utf-8")
        for name, table in written.items():
            before, mark, rest = page.partition(f"<!-- suite.py: {name} -->\n")
            page = before + mark + table + "\n\n" + rest.partition("\n\n")[2] if mark else page
        path.write_text(page, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="CASE",
        help=f"a table ({', '.join(GROUPS)}) or a case: {', '.join(CASES)}",
    )
    parser.add_argument("--repeats", type=int, default=3, help="the longest cases run once")
    options = parser.parse_args()
    names = [case for name in options.names for case in GROUPS.get(name, [name])]
    if unknown := set(names) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    runs = {name: [] for name in names or CASES}
    for turn in range(options.repeats):
        for name in (name for name in runs if not (turn and CASES[name].is_long)):
            runs[name].append(measure(CASES[name]))
            print(name, json.dumps(runs[name][-1]), file=sys.stderr)
    # A table is written only from one run of the suite, since machines differ from day to day.
    written = tables({name: medians(each) for name, each in runs.items()})
    print(*written.values(), sep="\n\n")
    write_pages(written)


if __name__ == "__main__":
    main()
