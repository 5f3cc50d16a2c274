"""The simulator's bytes beside those of the engine `sockets`, and those that loopback carries.

The interface's counters hold all of its traffic, so run this in a network namespace of its own:

    unshare -rn sh -c 'ip link set lo up && python benchmarks/sockets.py'
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from blobs import write_blobs

from p2p_recon import Scenario, run

CLIENTS = LINKS = 6
SGD = {"learner": {"name": "dpsgd", "rounds": 20}, "missions": {"mode": "static"}}
MISSIONS = {"missions": {"every": "2s", "count": 10}}
CASES: dict[str, dict[str, Any]] = {
    "ledger": MISSIONS | {"gossip": {"protocol": "ledger"}},
    "thrifty": MISSIONS | {"gossip": {"protocol": "thrifty"}},
    "dpsgd": SGD,
}


class Count(NamedTuple):
    messages: int
    payloads: int
    total: int
    """This is the run's own count, with `network.header`."""
    interface: int
    packets: int
    seconds: float


def measure(scenario: Scenario, **runtime: Any) -> Count:
    before = psutil.net_io_counters(pernic=True)["lo"]
    summary = run(scenario.replace(runtime=runtime)).summary
    after, total = psutil.net_io_counters(pernic=True)["lo"], summary["bytes"]["sent"]
    if (summary["worst_lag"] or 0) > summary["every"] and total:
        print(f"The machine is busy: an event ran {summary['worst_lag']:.1f} s late.")
    return Count(
        summary["messages"]["sent"],
        total - summary["bytes_by_content"].get("headers", 0),
        total,
        after.bytes_sent - before.bytes_sent,
        after.packets_sent - before.packets_sent,
        summary["seconds"]["simulate"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = write_blobs(Path(folder, "blobs.npz"), classes=10, rows=200, dimension=64)
        data = {"source": source, "base_classes": 0}
        base = Scenario(seed=given.seed, data=data, clients={"count": CLIENTS}, topology="ring")
        silent = base.replace(MISSIONS | {"gossip": {"protocol": "isolated"}})
        opening, idle = (measure(silent, engine="sockets", speed=speed) for speed in (1000, 2))
        beating = (idle.interface - opening.interface) / (idle.seconds - opening.seconds)
        print(f"A link takes {opening.interface / LINKS:,.0f} bytes to open and close, ", end="")
        print(f"and {beating / LINKS:.0f} a second when idle.\n")
        print(
            "| Method | Messages, simulated | Messages, real | Payloads, simulated "
            "| Payloads, real | Difference | Interface | Packets | Header | Simulated with it |"
        )
        for name in given.cases:
            scenario = base.replace(CASES[name])
            model, real = measure(scenario, engine="local"), measure(scenario, engine="sockets")
            header = round((real.interface - real.payloads) / real.messages)
            fitted = measure(scenario.replace({"network.header": header}), engine="local")
            print(
                f"| `{name}` | {model.messages:,} | {real.messages:,} | {model.payloads:,} "
                f"| {real.payloads:,} | {real.payloads / model.payloads - 1:+.1%} "
                f"| {real.interface:,} | {real.packets:,} | {header} | {fitted.total:,} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
