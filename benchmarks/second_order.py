"""The heads `lda` and `ridge` on the scenario cifar100, for docs/second-order.md.

The parts that choose a setting (`shrinkage`, `stagger`, `tuning` and `candidates`) never read the
test rows, and hold out a fifth of the training rows in their place.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from star_heads import Client, Layer

import p2p_recon
from p2p_recon.core.codec import Codecs, Int4, Int8
from p2p_recon.core.progress import Progress
from p2p_recon.families.prototypes.heads.second_order import LEAST_SHRINKAGE, auto_shrinkage
from p2p_recon.families.prototypes.scatter import ScatterMatrix
from p2p_recon.results.report import style
from p2p_recon.runner.assets import make_assets
from p2p_recon.runner.pipeline import planned

TUNING_SEED = 10
FEW_EVALUATIONS = {"evaluation": {"points": 1, "sample": 2}}
HOSTILE = {
    "network.loss": 0.1,
    "faults": [{"kind": "churn", "share": 0.2, "until": "30s", "downtime": "3s", "memory": "kept"}],
}


def star(method, penalty):
    options = {"method": method, "penalty": penalty}
    return {"head": Layer, "gossip.protocol": Client, "gossip.options": options}


def gradients(rounds, rate=0.3, steps=15):
    learner = {"name": "gossip-learning", "learning_rate": rate, "rounds": rounds}
    learner |= {"options": {"steps": steps, "decay": 0.01, "reference_epochs": 0}}
    return {"head": "nearest-mean", "learner": learner, "gossip.protocol": "gossip-learning"}


EXACT = {"gossip.codec": "float32"}
METHODS = {
    "Nearest mean, star": {"head": "nearest-mean", "gossip.protocol": "central"},
    "FedCOF, star": star("fedcof", 0.01),
    "Fed3R, star": star("fed3r", 0.01),
    "Nearest mean, thrifty": {"head": "nearest-mean"},
    "lda, thrifty": {},
    "ridge, thrifty": {"head": "ridge"},
    "lda, central": {"gossip.protocol": "central"},
    **{f"Linear layer by gossip-learning, {at} rounds": gradients(at) for at in (10, 30, 100)},
}


def embedded():
    with p2p_recon.Scenario.load("cifar100")._raw.loaded() as loaded:
        plan, dataset = planned(loaded)
        return make_assets(plan, dataset, Progress()).embeddings, dataset.labels, dataset.is_test


def run(data, changes, seed):
    rows, labels, is_test = data
    source = {"embeddings": rows, "labels": labels, "split": np.where(is_test, "test", "train")}
    keys = p2p_recon.Scenario.load("cifar100")._raw.document | {"backbone": None, "seed": seed}
    keys |= {"data": {"source": source, "base_classes": 0}, "runtime": {"engine": "local"}}
    return p2p_recon.run(p2p_recon.Scenario(**keys).replace(changes))


def held_out(data):
    rows, labels = (each[~data[2]] for each in data[:2])
    return rows, labels, np.random.default_rng(0).permutation(len(rows)) < len(rows) // 5


def lda_accuracy(means, covariance, share, queries, truth):
    """Classify with a covariance that is shrunk towards its diagonal."""
    variances = np.where(covariance.diagonal() > 0, covariance.diagonal(), 1)
    weights = np.linalg.solve((1 - share) * covariance + share * np.diag(variances), means.T)
    answers = (queries @ weights - (weights.T * means).sum(axis=1) / 2).argmax(axis=1)
    return np.mean(answers == truth)


def training_rows(data):
    """Give each data set's name, its training rows and labels, and how often to split those."""
    with p2p_recon.Scenario(data={"source": "spambase"})._raw.loaded() as loaded:
        spam = planned(loaded)[1]
    yield "Spambase", spam.inputs[~spam.is_test], spam.labels[~spam.is_test], 30
    for load in (load_wine, load_breast_cancer, load_digits):
        rows, labels = load(return_X_y=True)
        is_kept = np.random.default_rng(0).random(len(rows)) >= 0.3
        yield load.__name__.removeprefix("load_"), rows[is_kept], labels[is_kept], 30
    yield "CIFAR-100", *held_out(data)[:2], 1


def shrinkage(data):
    """Let the diagonal count for k examples a dimension, with few examples a class and with all."""
    weights = np.array([0.25, 0.5, 1, 2, 4, 8])
    print("k =", *weights)
    for name, rows, labels, splits in training_rows(data):
        for most in (10, len(rows)):
            found = []
            for seed in range(splits):
                order = np.random.default_rng(seed).permutation(len(rows))
                held, rest = np.split(order, [len(rows) // 5])
                kept = np.concatenate([rest[labels[rest] == each][:most] for each in set(labels)])
                means = p2p_recon.Prototypes.of_examples(labels[kept], rows[kept]).means
                offsets, freedom = rows[kept] - means[labels[kept]], len(kept) - len(means)
                covariance, prior = offsets.T @ offsets / freedom, weights * rows.shape[1]
                found += [
                    lda_accuracy(means, covariance, share, rows[held], labels[held])
                    for share in np.maximum(LEAST_SHRINKAGE, prior / (prior + freedom))
                ]
            accuracies = 100 * np.reshape(found, (splits, -1)).mean(axis=0)
            print(f"{name}, up to {most} a class:", *accuracies.round(1), flush=True)


def stagger(data):
    for length in (0, 4, 16, 64):
        changes = {"gossip.options.stagger": length} | FEW_EVALUATIONS
        summary = run(held_out(data), changes, TUNING_SEED).summary
        floors, accuracy = summary["bytes_per_client"] / summary["floor"], summary["accuracy"]
        print(f"stagger {length}: {floors:.1f} floors, {accuracy['mean']:.2%}", flush=True)


def tuning(data):
    trials = [star("fedcof", at) for at in (0.001, 0.003, 0.01, 0.03, 0.1)]
    trials += [star("fed3r", at) for at in (0.01, 10, 100, 1000)]
    trials += [gradients(40, rate, steps) for rate in (0.03, 0.1, 0.3, 1) for steps in (4, 15)]
    for changes in trials:
        summary = run(held_out(data), changes | FEW_EVALUATIONS, TUNING_SEED).summary
        print(f"{summary['accuracy']['mean']:.2%}", changes, flush=True)


def candidates(data):
    """Compare ways to send the matrix, given exact means."""
    rows, labels, is_held = held_out(data)
    queries, truth, rows, labels = rows[is_held], labels[is_held], rows[~is_held], labels[~is_held]
    means, side = p2p_recon.Prototypes.of_examples(labels, rows).means, rows.shape[1]
    offsets = (rows - means[labels])[np.random.default_rng(0).permutation(len(rows))]
    whole = ScatterMatrix(len(rows) - len(means), offsets)
    covariance = whole.matrix() / whole.freedom

    def show(name, estimate, size, freedom=whole.freedom):
        accuracy = lda_accuracy(means, estimate, auto_shrinkage(side, freedom), queries, truth)
        least = np.linalg.eigvalsh(estimate).min()
        print(f"{accuracy:.1%} {size / means.size:5.1f} floors, least {least:8.1e}  {name}")

    show("exact", covariance, 2 * side * (side + 1))
    for count in (700, 1500):
        show(f"{count} vectors", offsets[:count].T @ offsets[:count] / count, 0, count)
    variances, axes = np.linalg.eigh(covariance)
    for rank in (64, 128):
        low = axes[:, -rank:] * variances[-rank:] @ axes[:, -rank:].T
        show(
            f"rank {rank} and a diagonal",
            low + np.diag(np.diag(covariance - low)),
            (rank + 4) * side,
        )
    scales = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    for bits, kind in ((8, Int8), (4, Int4)):
        top, codec = 2 ** (bits - 1) - 1, Codecs(kind)[side]
        rounded = np.rint(covariance / scales * top) / top * scales
        show(f"correlations in {bits} bits", rounded, side * (side - 1) * bits / 16 + 4 * side)
        root = ScatterMatrix.unpack(packed := whole.pack(codec), whole.freedom, codec)
        show(f"root in {bits} bits", root.matrix() / whole.freedom, len(packed))


def methods(data, seeds):
    points = {}
    for name, changes in METHODS.items():
        runs = [run(data, changes | FEW_EVALUATIONS, seed).summary for seed in seeds]
        accuracies = [100 * at["accuracy"]["mean"] for at in runs]
        floors = statistics.fmean(at["bytes_per_client"] / at["floor"] for at in runs)
        points[name] = floors, statistics.fmean(accuracies)
        spread = f"{min(accuracies):.2f} to {max(accuracies):.2f}"
        print(f"| {name} | {floors:,.1f} | {points[name][1]:.2f} | {spread} |", flush=True)
    draw(points)


def draw(points):
    figure = style.new_figure(7.2, 4.4)
    axes = figure.add_subplot(xscale="log", xlabel="Floors sent per client (a floor is 51.2 kB)")
    by_sgd = [point for name, point in points.items() if name.startswith("Linear")]
    axes.plot(
        *zip(*by_sgd, strict=True), "<-", color=style.GREEN, label="Linear layer by gossip-learning"
    )
    others = {name: point for name, point in points.items() if point not in by_sgd}
    for (name, point), marker in zip(others.items(), "sD^sovP", strict=True):
        has_server = "star" in name or "central" in name
        colours = {"color": style.ORANGE if has_server else style.BLUE, "ms": 8, "ls": ""}
        axes.plot(*point, marker=marker, mfc="none" if has_server else None, label=name, **colours)
    axes.set_ylabel("Final accuracy, %")
    axes.set_title("Hollow markers need a server", size=10, loc="left")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    style.tidy_axes(axes)
    style.save(figure, Path(__file__).parents[1] / "docs/second-order.svg", "svg")


def agreement(data, seeds):
    """Compare the exact ways with scikit-learn, under loss and crashes."""
    rows, labels, is_test = data
    for protocol in ("ledger", "central"):
        for seed in seeds:
            changes = EXACT | HOSTILE | FEW_EVALUATIONS | {"gossip.protocol": protocol}
            result = run(data, changes, seed)
            seen = np.unique(result.observations["example"])
            means = p2p_recon.Prototypes.of_examples(labels[seen], rows[seen]).means
            scaled = rows / (rows[seen] - means[labels[seen]]).std(axis=0, dtype=float)
            share = auto_shrinkage(rows.shape[1], len(seen) - len(means))
            model = LinearDiscriminantAnalysis("lsqr", share).fit(scaled[seen], labels[seen])
            expected = model.predict(scaled[is_test])
            shares = [
                np.mean(
                    [at.nearest for at in result.predict(rows[is_test], client=client)] == expected
                )
                for client in range(0, 100, 11)
            ]
            print(f"{protocol}, seed {seed}: at least {min(shares):.2%}", flush=True)


def timing(data):
    for protocol in ("thrifty", "central", "ledger"):
        changes = {"gossip.protocol": protocol}
        for head in ("nearest-mean", "lda", "ridge"):
            result = run(data, changes | {"head": head}, 0)
            seconds, count = result.summary["seconds"]["evaluate"], len(result.metrics["time"])
            print(f"{protocol}, {head}: {seconds:.1f} s for {count} evaluations", flush=True)


def unknown(data):
    """Learn half of the classes, and tell the test images of the others from theirs."""
    rows, labels, is_test = data
    for head in ("nearest-mean", "lda"):
        learnt = [each[labels < 50] for each in data]
        found = run(learnt, {"head": head} | FEW_EVALUATIONS, 0).predict(rows[is_test], unknown=0)
        area = roc_auc_score(labels[is_test] >= 50, [each.distance for each in found])
        print(f"{head}: AUROC {area:.3f}")


if __name__ == "__main__":
    every_part = shrinkage, stagger, tuning, candidates, methods, agreement, timing, unknown
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, default=3, help="for methods and agreement")
    arguments, everything = parser.parse_args(), embedded()
    for part in map(parts.get, arguments.parts):
        if part in (methods, agreement):
            part(everything, range(arguments.seeds))
        else:
            part(everything)
