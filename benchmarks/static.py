"""Static data: how near `thrifty` ends to pooled, and for what share of `ledger`'s bytes.

Each client's examples of a class are off its centre in a way of their own, so leaving a client out
shows. Each argument is a case, as in `examples=4000,clients=50,network.loss=0.1`.
"""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import yaml

from p2p_recon import Scenario, Workload, run

USUAL = [
    *(f"examples={examples}" for examples in (200, 1000, 4000, 20_000)),
    *(f"clients={clients}" for clients in (4, 8, 60, 200)),
    "examples=200,clients=200",
    "examples=200,clients=4",
    "examples=20000,clients=200",
    "clients=60,topology.generator=ring",
    "clients=60,topology.generator=barabasi_albert",
    "topology.generator=complete",
    "examples=200,width=512",
    "examples=200,width=512,gossip.codec=int8",
    "examples=200,classes=40",
    "alpha=0.1",
    "reshare=0.02",
    "reshare=0.3",
    "examples=200,reshare=0.3",
    "clients=200,reshare=0.3",
    "network.loss=0.2",
    "examples=200,network.loss=0.2",
    "network.broadcast=true",
    "network.bandwidth=50kbit/s",
    "head=lda",
]
SHAPE = {"examples": 4000, "clients": 20, "classes": 4, "width": 16, "alpha": 100, "reshare": 0}
TESTS = 2000


def scenario_for(seed: int, **shape: Any) -> Scenario:
    """`alpha` is that of a Dirichlet split, and `reshare` the share that a second client holds."""
    rng = np.random.default_rng(seed)
    clients, classes, width = shape["clients"], shape["classes"], shape["width"]
    count = shape["examples"] + TESTS // classes
    labels = np.repeat(np.arange(classes), count)
    shares = rng.dirichlet(np.full(clients, shape["alpha"]), classes)
    owners = np.concatenate([rng.choice(clients, count, p=each) for each in shares])
    centres = rng.normal(size=(classes, width)) * 2.4 / width**0.5
    offsets = rng.normal(size=(clients, classes, width)) * 0.8
    rows = centres[labels] + offsets[owners, labels] + rng.normal(size=(len(labels), width))
    is_test = np.arange(len(labels)) % count >= shape["examples"]
    is_reshared = rng.random(len(labels)) < shape["reshare"]
    seconds = np.where(is_reshared, rng.integers(clients, size=len(labels)), -1)

    class Held(Workload):
        def missions(self) -> Iterator[tuple[int, int, Any]]:
            for client in range(clients):
                if len(
                    own := np.flatnonzero(((owners == client) | (seconds == client)) & ~is_test)
                ):
                    yield 0, client, own

    split = np.where(is_test, "test", "train")
    return Scenario(
        seed=seed,
        data={"source": {"x": rows.astype("f4"), "y": labels, "split": split}, "base_classes": 0},
        clients={"count": clients},
        missions={"mode": Held},
        runtime={"engine": "local"},
    )


def measure(case: str, seed: int) -> tuple[float, float, float]:
    keys = {key: yaml.safe_load(value) for key, value in (at.split("=") for at in case.split(","))}
    shape = {name: keys.pop(name, usual) for name, usual in SHAPE.items()}
    scenario = scenario_for(seed, **shape)
    result = run(scenario.replace(keys | {"gossip.protocol": "thrifty"}))
    shared = {key: value for key, value in keys.items() if not key.startswith("gossip.options")}
    ledger = run(scenario.replace(shared | {"gossip.protocol": "ledger"})).summary
    summary = result.summary
    assert summary["settled"]
    assert summary["exact"]["largest_count_excess"] == 0
    return (
        100 * (summary["accuracy"]["pooled"] - summary["accuracy"]["mean"]),
        result.prototypes["counts"].mean() / shape["examples"],
        summary["bytes"]["sent"] / ledger["bytes"]["sent"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=USUAL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11])
    given = parser.parse_args()
    print("points under pooled and share counted, for the worst seed; share of ledger's bytes")
    for case in given.cases:
        gaps, counted, costs = zip(*(measure(case, at) for at in given.seeds), strict=True)
        cost = statistics.fmean(costs)
        print(f"{max(gaps):5.1f}{min(counted):8.1%}{cost:6.0%}  {case}", flush=True)


if __name__ == "__main__":
    main()
