"""The gossip-learning workload that p2p-recon and gossipy share. It needs $P2P_RECON_DATA.

Both get the same rows on the same clients, the same graph and the same initial model. Run this file
for scikit-learn's logistic regression on the pooled rows, with the interpreter of `rivals.py`.
"""

import argparse
import os
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np
import torch
from torch import nn

DEGREE, ROUNDS, WEIGHT_DECAY = 20, 100, 1e-3
RATES = {"linear": 1.0, "mlp": 0.5, "cnn": 0.1}
BATCHES = {"linear": 64, "mlp": 64, "cnn": 32}
"""A client of Spambase has 41 rows, so each step is on all of them."""


class Workload(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    holders: np.ndarray
    """This is each row's client, or −1 for a test row."""
    graph: nx.Graph
    model: nn.Module


def options_of(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", choices=RATES)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    return parser.parse_args()


def small_cnn():
    layers = [nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))


def workload(name, clients, seed):
    data, rng = Path(os.environ["P2P_RECON_DATA"]), np.random.default_rng(seed)
    torch.manual_seed(seed)
    if name == "cnn":
        with np.load(data / "digits/mnist.npz") as file:
            images = np.concatenate([file["train_images"], file["test_images"]])
            inputs, labels = images[:, None], np.append(file["train_labels"], file["test_labels"])
        model, tested = small_cnn(), 500
    else:
        lines = (data / "spambase/spambase.data").read_text().splitlines()
        rows = np.loadtxt(lines[-4601:], np.float32, delimiter=",")  # Some copies have a header.
        inputs, labels = (rows[:, :-1] - rows[:, :-1].mean(0)) / rows[:, :-1].std(0), rows[:, -1]
        hidden = nn.Sequential(nn.Linear(57, 32), nn.ReLU(), nn.Linear(32, 2))
        model, tested = hidden if name == "mlp" else nn.Linear(57, 2), len(rows) // 10
    order = rng.permutation(len(labels))
    # A fleet of over 100 holds the rows several times, so that each client has as many.
    held = np.resize(order[tested:], (len(order) - tested) * max(1, clients // 100))
    holders = np.append(np.full(tested, -1), np.arange(len(held)) * clients // len(held))
    order = np.append(order[:tested], held)
    graph = nx.random_regular_graph(DEGREE, clients, seed)
    return Workload(inputs[order], labels[order].astype(np.int64), holders, graph, model)


if __name__ == "__main__":
    from sklearn.linear_model import LogisticRegression

    inputs, labels, holders, *_ = workload("linear", 100, options_of(__doc__).seed)
    pooled = LogisticRegression(max_iter=1000).fit(inputs[holders >= 0], labels[holders >= 0])
    print(f"{pooled.score(inputs[holders < 0], labels[holders < 0]):.4f}")
