"""`epidemic` beside `dpsgd` on a fixed graph of the same degree. It needs $P2P_RECON_DATA/digits.

96 clients hold MNIST by Dirichlet 0.1. Each method's learning rate is chosen on a seed that isn't
reported, by the mean accuracy over the run. Both send the same bytes in a round.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from scipy import stats

from p2p_recon import Scenario, run

CLIENTS, ROUNDS, TUNING_SEED, RATES, LEVELS = 96, 200, 100, (0.03, 0.1, 0.3, 1), (0.8, 0.85, 0.88)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--degree", type=int, default=7)
parser.add_argument("--seeds", type=int, default=5)
options = parser.parse_args()
with np.load(Path(os.environ["P2P_RECON_DATA"], "digits/mnist.npz")) as file:
    source = {
        "images": np.concatenate([file["train_images"], file["test_images"]]),
        "labels": np.append(file["train_labels"], file["test_labels"]),
        "split": np.repeat(
            ["train", "test"], [len(file["train_labels"]), len(file["test_labels"])]
        ),
    }
base = Scenario(
    data={"source": source, "test_examples": 50},
    clients={"count": CLIENTS},
    missions={"mode": "static", "skew": "dirichlet", "alpha": 0.1},
    learner={"name": "sgd", "model": "mlp", "hidden": 32, "batch": 16, "rounds": ROUNDS},
    network={"bandwidth": "100Mbit/s"},
    evaluation={"points": 50, "sample": 48},
    runtime={"engine": "local"},
).replace({"learner.options": {"steps": 3, "reference_epochs": 0}})
METHODS = {
    "dpsgd": {"topology": {"generator": "random_regular", "d": options.degree}},
    "epidemic": {"topology": "complete", "gossip.fanout": options.degree},
}


def curve(name, rate, seed):
    keys = METHODS[name] | {"learner.name": name, "learner.learning_rate": rate}
    metrics = run(base.replace(keys, seed=seed)).metrics
    return metrics["time"], metrics["accuracy_mean"]


def mean_over_time(times, accuracies):
    return np.trapezoid(accuracies, times) / np.ptp(times)


def rounds_to(level, times, accuracies):
    """Return when a line through the evaluations first reaches the level."""
    if not (at := np.argmax(accuracies >= level)):
        return np.nan
    return np.interp(level, accuracies[at - 1 : at + 1], times[at - 1 : at + 1])


def with_interval(values):
    return f"{np.mean(values):.2f} ± {stats.sem(values) * stats.t.ppf(0.975, len(values) - 1):.2f}"


rounds = {}
for name in METHODS:
    rate = max(RATES, key=lambda rate, name=name: mean_over_time(*curve(name, rate, TUNING_SEED)))
    curves = [curve(name, rate, seed) for seed in range(options.seeds)]
    rounds[name] = np.array([[rounds_to(level, *each) for each in curves] for level in LEVELS])
    print(f"{name}: rate {rate}, final {with_interval([100 * at[-1] for _, at in curves])}%")
for level, fixed, drawn in zip(LEVELS, *rounds.values(), strict=True):
    both = f"dpsgd {with_interval(fixed)}, epidemic {with_interval(drawn)}"
    print(f"rounds to {level:.0%}: {both}, ratio {with_interval(fixed / drawn)}")
