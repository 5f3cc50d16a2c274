"""FedProto on MNIST at its authors' settings. It needs $P2P_RECON_DATA/digits/mnist.npz.

It runs through the star and with no server, beside training alone and `fedavg`. Each client is
scored on test rows of its own. Nothing is tuned. `--out` keeps finished runs.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from p2p_recon import Scenario, run

CLIENTS, WAYS, SHOTS, TESTED, CHANNELS = 20, (2, 5), (99, 100), 40, (18, 20, 22)
METHODS = {
    "FedProto, star": {"gossip.protocol": "central"},
    "FedProto, no server": {"gossip.protocol": "ledger"},
    "Training alone": {"gossip.protocol": "isolated"},
    "fedavg": {"learner.name": "fedavg"},
}


def network(channels):
    first = nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()
    second = nn.Conv2d(10, channels, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(16 * channels, 50), nn.ReLU())


class Network(nn.Module):
    """The embedding is taken before the last dropout."""

    def __init__(self, channels):
        super().__init__()
        self.body, self.head = network(channels), nn.Sequential(nn.Dropout(), nn.Linear(50, 10))

    def forward(self, images):
        embedding = self.body(images)
        return self.head(embedding), embedding


def rows_of(seed):
    """Deal each class's images in turn, so that clients share one only when none is left."""
    rng = np.random.default_rng(seed)
    ways, shots = (rng.integers(*span, CLIENTS, endpoint=True) for span in (WAYS, SHOTS))
    classes, parts = [rng.choice(10, count, replace=False) for count in ways], []
    with np.load(Path(os.environ["P2P_RECON_DATA"], "digits/mnist.npz")) as file:
        for split, counts in (("train", shots), ("test", [TESTED] * CLIENTS)):
            images, labels = file[f"{split}_images"], file[f"{split}_labels"].astype(int)
            left = [rng.permutation(np.flatnonzero(labels == label)) for label in range(10)]
            for client, count in enumerate(counts):
                for label in classes[client]:
                    rows, left[label] = left[label][:count], np.roll(left[label], -count)
                    inputs = ((images[rows, None] / 255 - 0.1307) / 0.3081).astype(np.float32)
                    parts.append((inputs, labels[rows], [client] * count, [split] * count))
    columns = map(np.concatenate, zip(*parts, strict=True))
    return dict(zip(("inputs", "labels", "client", "split"), columns, strict=True))


def measure(method, rounds, seed):
    """Return each client's accuracies on its own rows, and the bytes that were sent."""
    source, has_prototypes = rows_of(seed), method != "fedavg"
    models = [partial(Network, channels) for channels in CHANNELS]
    scenario = Scenario(
        seed=seed,
        data={"source": source, "test_examples": 5},
        missions={"mode": "static"},
        learner={"name": "fedproto", "rounds": rounds, "epochs": 1, "batch": 4},
        network={"bandwidth": "100Mbit/s"},
        evaluation={"points": 1},
        runtime={"engine": "local"},
    )
    keys = {"learner.learning_rate": 0.01, "learner.momentum": 0.5, "learner.reference_epochs": 0}
    keys["learner.model"] = models if has_prototypes else models[1]
    result, by_scores, by_prototypes = run(scenario.replace(keys | METHODS[method])), [], []
    for client in range(CLIENTS):
        own = (source["client"] == client) & (source["split"] == "test")
        inputs, labels = torch.tensor(source["inputs"][own]), source["labels"][own]
        classifier = result.model(client)
        model = classifier.embedding.model if has_prototypes else classifier.model
        by_scores.append(100 * np.mean(model(inputs)[0].argmax(1).numpy() == labels))
        if has_prototypes:
            by_prototypes.append(100 * np.mean(classifier(inputs).argmax(1).numpy() == labels))
    return {
        "prototypes": by_prototypes,
        "scores": by_scores,
        "bytes": result.summary["bytes"]["sent"],
        "bytes_per_client": result.summary["bytes_per_client"],
    }


def kept(method, seed):
    path = options.out / f"{method}-{options.rounds}-{seed}.json"
    if not path.exists():
        path.write_text(json.dumps(measure(method, options.rounds, seed)))
    return json.loads(path.read_text())


def accuracy_cell(runs, way):
    if not runs[0][way]:
        return ""
    means = [np.mean(each[way]) for each in runs]
    return f"{np.mean(means):.1f}" + (f" ± {np.std(means, ddof=1):.1f}" if len(runs) > 1 else "")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--out", type=Path, default=Path("runs/fedproto"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)
found = [{method: kept(method, seed) for method in METHODS} for seed in range(options.seeds)]
print("| Method | By prototypes | By scores | MB sent by a client | MB sent in all |")
print("|---" * 5 + "|")
for method in METHODS:
    runs = [each[method] for each in found]
    sizes = (np.mean([each[key] for each in runs]) / 1e6 for key in ("bytes_per_client", "bytes"))
    cells = [accuracy_cell(runs, way) for way in ("prototypes", "scores")]
    print("|", " | ".join([method, *cells, *(f"{size:.2f}" for size in sizes)]), "|")
