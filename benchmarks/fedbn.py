"""FedBN, `dpsgd` and training alone on four sets of digits. It needs $P2P_RECON_DATA/digits.

Each set goes to two clients, and each client is scored on test rows of its own. A method's learning
rate is chosen on validation rows, with a seed that isn't reported. `--out` keeps finished runs.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from p2p_recon import Scenario, run

SETS = {"MNIST": "mnist", "FEMNIST": "femnist_digits", "USPS": "usps", "SVHN": "svhn"}
GROUP, TRAINED, SCORED, SIDE = 2, 192, 450, 16
TUNING_SEED, SEEDS, RATES = 100, (0, 1, 2), (0.03, 0.1, 0.3, 1, 3, 10)
METHODS = {
    "FedBN": {"learner.options.private": "normalisation"},
    "dpsgd": {},
    "dpsgd, fine-tuned": {"learner.options.fine_tune": 5, "learner.options.fine_tune_scale": 0.1},
    "alone": {"gossip.protocol": "isolated"},
}


def network():
    def block(before, after):
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    dense = nn.Linear(32 * (SIDE // 4) ** 2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), *dense)


def resized(pixels):
    image = Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("RGB"), np.float32).transpose(2, 0, 1) / 255


def rows_of(seed):
    """Draw each client's rows. Tuning is scored on other rows of the sets' training parts."""
    rng, rows = np.random.default_rng(seed), []
    for number, name in enumerate(SETS.values()):
        with np.load(Path(os.environ["P2P_RECON_DATA"], f"digits/{name}.npz")) as file:
            train, test = (
                list(zip(file[f"{part}_images"], file[f"{part}_labels"], strict=True))
                for part in ("train", "test")
            )
        rng.shuffle(train)
        rng.shuffle(test)
        scored = train[GROUP * TRAINED :] if seed == TUNING_SEED else test
        for split, held, count in (("train", train, TRAINED), ("test", scored, SCORED)):
            for place, (pixels, label) in enumerate(held[: GROUP * count]):
                rows.append((resized(pixels), label, GROUP * number + place // count, split))
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip(("inputs", "labels", "client", "split"), columns, strict=True))


def measure(method, rate, seed):
    """Return each client's accuracy on its own rows, and the bytes that a client sent."""
    source = rows_of(seed)
    scenario = Scenario(
        seed=seed,
        data={"source": source, "test_examples": 5},
        missions={"mode": "static"},
        learner={"name": "dpsgd", "model": network, "batch": 32, "epochs": 1, "rounds": 40},
        topology="complete",
        network={"bandwidth": "100Mbit/s"},
        evaluation={"points": 1},
        runtime={"engine": "local"},
    ).replace({"learner.learning_rate": rate, "learner.options.reference_epochs": 0})
    result, accuracies = run(scenario.replace(METHODS[method])), []
    for client in range(GROUP * len(SETS)):
        own = (source["client"] == client) & (source["split"] == "test")
        answers = [each.label for each in result.predict(source["inputs"][own], client=client)]
        accuracies.append(100 * np.mean(answers == source["labels"][own]))
    return {"accuracies": accuracies, "bytes": result.summary["bytes_per_client"]}


def kept(method, rate, seed):
    path = options.out / f"{method}-{rate}-{seed}.json"
    if not path.exists():
        path.write_text(json.dumps(measure(method, rate, seed)))
    return json.loads(path.read_text())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/fedbn"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)
table = [["Method", "Rate", *SETS, "Mean", "MB sent by a client"], ["---"] * (len(SETS) + 4)]
for method in METHODS:
    tried = {rate: np.mean(kept(method, rate, TUNING_SEED)["accuracies"]) for rate in RATES}
    print(method, "on validation rows:", *(f"{rate}: {each:.1f}%" for rate, each in tried.items()))
    runs = [kept(method, rate := max(tried, key=tried.get), seed) for seed in SEEDS]
    by_set = np.reshape([each["accuracies"] for each in runs], (len(SEEDS), -1, GROUP)).mean(axis=2)
    cells = (f"{each.mean():.1f} ± {each.std(ddof=1):.1f}" for each in (*by_set.T, by_set.mean(1)))
    table.append([method, str(rate), *cells, f"{runs[0]['bytes'] / 1e6:.1f}"])
for row in table:
    print("|", " | ".join(row), "|")
