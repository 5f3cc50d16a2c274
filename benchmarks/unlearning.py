"""Unlearning, drift and bounded memory: `unlearn`, `drift`, `memory`, or `cost OTHER_CHECKOUT`.

It needs the digits under $P2P_RECON_DATA, and takes their 16 × 16 grey pixels as embeddings.
"""

import gc
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np

from p2p_recon import Metric, PeerSetup, Scenario, run
from p2p_recon.runner.assets import load_data
from p2p_recon.scenario.plugins import choose

CLIENTS, LEAVER, RETRACTION_S, VALIDATION_ROWS = 100, 0, 300, 1000
TUNING_SEED, SEED, WINDOW_S, DRIFT_S = 1, 0, 60, 180
METHODS = {
    "gossip-learning": {"options": {"partitions": 1}},
    "epidemic": {"fanout": 1},
    "dpsgd": {},
}
RATES, STEPS = (0.1, 0.3, 1.0), (5, 20)


def digits(*domains):
    """Return the columns of a table of these domains."""
    keys = {"source": "digits", "domains": list(domains), "image_size": 16}
    data = load_data(choose({"data": keys})[0])
    return {
        "embeddings": data.inputs.mean(axis=1, dtype=np.float32).reshape(-1, 256) / 255,
        "labels": data.class_names[data.labels],
        "split": np.where(data.is_test, "test", "train"),
        "domains": np.array(data.domain_names)[data.domains],
    }


def on(columns, path, **keys):
    np.savez(path, **columns)
    data = {"source": path, "base_classes": 0}
    return Scenario(data=data, runtime={"engine": "local"}).replace(**keys)


def unlearn(folder):
    table, rng = digits("usps"), np.random.default_rng(0)
    del table["domains"]
    trained = np.flatnonzero(table["split"] == "train")
    table["split"][rng.choice(trained, VALIDATION_ROWS, replace=False)] = "val"
    owners = np.where(
        table["split"] == "train", rng.integers(CLIENTS, size=len(table["split"])), -1
    )
    table["clients"] = np.where(owners < 0, "", owners.astype(str))
    fleet = {
        "clients": {"count": CLIENTS},
        "topology": {"generator": "random_regular", "d": 4},
        "missions": {"mode": "static"},
        "gossip": {"codec": "int8", "every": "1s"},
        "evaluation": {"points": 2, "sample": 10},
    }
    whole, targets = on(table, folder / "whole.npz", **fleet), {}
    print("head: accuracy, kB per client plain and revisable, then kB and seconds to unlearn")
    for head in ("nearest-mean", "lda"):
        plain = run(whole.replace(head=head)).summary
        retractions = [{"at": f"{RETRACTION_S}s", "clients": [LEAVER]}]
        result = run(whole.replace(head=head, retractions=retractions))
        summary, metrics = result.summary, result.metrics
        before = metrics["bytes_per_client"][metrics["time"] < RETRACTION_S]
        assert summary["exact"]["counts"]
        assert before[-1] == before[-2]
        targets[head] = summary["accuracy"]["mean"], summary["validation"]["accuracy"]
        print(
            f"{head}: {targets[head][0]:.1%}, {plain['bytes_per_client'] / 1e3:,.1f}, "
            f"{before[-1] / 1e3:,.1f}, {(summary['bytes_per_client'] - before[-1]) / 1e3:,.2f}, "
            f"{summary['time'] - RETRACTION_S:.1f}",
            flush=True,
        )
    rest = {name: column[owners != LEAVER] for name, column in table.items()}
    retrain(on(rest, folder / "rest.npz", **fleet), targets)


def retrain(scenario, targets):
    """Tune gossip SGD for the fewest bytes to each accuracy, on other rows and another seed."""

    def train(setting, seed, rounds):
        method, rate, steps = setting
        options = {"steps": steps, "reference_epochs": 0}
        learner = {"name": method, "model": "linear", "learning_rate": rate, "options": options}
        keys = {"learner.rounds": rounds, "evaluation.points": rounds, "seed": seed}
        return run(scenario.replace(keys, learner=learner, gossip=METHODS[method])).metrics

    def cost(metrics, column, target):
        for row in np.flatnonzero(metrics[column] >= target):
            return metrics["bytes_per_client"][row], metrics["time"][row]
        return math.inf, -metrics[column].max()

    tuned = {
        each: train(each, TUNING_SEED, 20) for each in itertools.product(METHODS, RATES, STEPS)
    }
    print("gossip SGD from the start, to each head's accuracy: setting, kB per client, seconds")
    for head, (target, validated) in targets.items():
        costs = {each: cost(tuned[each], "validation_accuracy", validated) for each in tuned}
        best = min(costs, key=costs.get)
        size, seconds = cost(train(best, SEED, 60), "accuracy_mean", target)
        print(f"{head}: {best}, {size / 1e3:,.1f}, {seconds:.1f}", flush=True)


def stream(folder, *domains, duration_s):
    missions = {"mode": "stream", "duration": f"{duration_s}s", "every": "10s"}
    scenario = on(digits(*domains), folder / "a.npz", missions=missions, clients={"count": 10})
    return scenario.replace({"data.domains": list(domains), "gossip.forget_after": f"{WINDOW_S}s"})


def drift(folder):
    scenario = stream(folder, "usps", "mnist", duration_s=DRIFT_S + 3 * WINDOW_S)
    scenario = scenario.replace({"evaluation.points": 36})
    print("accuracy of the clients (and of pooled) before, and within one and two windows")
    for change in ({"swap": [0, 1], "domain": "usps"}, {"domain": "mnist"}):
        drifting = scenario.replace({"missions.drift": [change | {"at": f"{DRIFT_S}s"}]})
        runs = {
            "forgets": drifting,
            "has no past": scenario.replace({"missions.drift": [change | {"at": "0s"}]}),
            "never forgets": drifting.replace({"gossip.forget_after": None}),
        }
        for name, each in runs.items():
            metrics = run(each).metrics
            rows = metrics["time"].searchsorted(DRIFT_S + WINDOW_S * np.arange(3)) - 1
            mean, pooled = metrics["accuracy_mean"][rows], metrics["accuracy_pooled"][rows]
            texts = (f"{one:.1%} ({other:.1%})" for one, other in zip(mean, pooled, strict=True))
            print(change, name, *texts, sep=", ", flush=True)


class Memory(Metric):
    """This adds up every object that a peer leads to, as if it shared none with other peers."""

    def measure(self, client):
        seen, pending, size = set(), [client.peer], 0
        while pending:
            each = pending.pop()
            is_code = isinstance(each, type | types.ModuleType | types.FunctionType | PeerSetup)
            if id(each) not in seen and not is_code:
                seen.add(id(each))
                size += sys.getsizeof(each)
                pending += gc.get_referents(each)
        return {"memory": size}


def memory(folder):
    print("protocol: the most kB per client in 5 and in 50 minutes, and their ratio")
    scenario = stream(folder, "usps", duration_s=300).replace({"evaluation.metrics": Memory})
    for protocol in ("ledger", "central"):
        keys = ({"gossip.protocol": protocol, "missions.duration": f"{n}min"} for n in (5, 50))
        short, long = (run(scenario.replace(each)).metrics["memory"].max() for each in keys)
        print(f"{protocol}: {short / 1e3:,.0f}, {long / 1e3:,.0f}, {long / short:.2f}", flush=True)


def plain_runs(folder):
    """Print the CPU seconds and the bytes of runs that neither retract nor forget."""
    rng, found = np.random.default_rng(0), {}
    table = {"embeddings": rng.normal(size=(10_000, 64)), "labels": np.arange(10_000) % 50}
    scenario = on(table, folder / "a.npz", clients={"count": 100}, missions={"reshare": 0.1})
    run(scenario.replace(clients={"count": 2}, missions={"count": 1}))
    for protocol in ("ledger", "central"):
        started = time.process_time()
        summary = run(scenario.replace(gossip={"protocol": protocol})).summary
        found[protocol] = time.process_time() - started, summary["bytes"]["sent"]
    print(json.dumps(found))


def cost(folder, other):
    trees = {Path(other).resolve(): [], Path(__file__).resolve().parent.parent: []}
    for turn in range(5):
        for tree in list(trees)[:: (-1) ** turn]:
            command, path = [sys.executable, __file__, "plain_runs"], {"PYTHONPATH": str(tree)}
            trees[tree].append(json.loads(subprocess.check_output(command, env=os.environ | path)))
    print("protocol: the least CPU seconds of the other checkout and of this; ratio of bytes")
    for protocol in ("ledger", "central"):
        then, now = (min(each[protocol] for each in runs) for runs in trees.values())
        print(f"{protocol}: {then[0]:.2f}, {now[0]:.2f}; {now[1] / then[1]:.3f}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (unlearn, drift, memory, cost, plain_runs)}
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
