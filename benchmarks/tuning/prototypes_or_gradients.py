"""Tunes each method of the sweep `prototypes-or-gradients` with the same number of trials.

From a method's first values, it tries the others of one key after another, and keeps any that is
better. A trial's score is the mean final accuracy over both networks and two budgets, on a seed
that the sweep doesn't use.
"""

import argparse
import statistics

from p2p_recon import Scenario, run

SEED, TRIALS, BUDGETS = 100, 11, ("20kB", "200kB")
NETWORKS = (
    {},
    {"topology.file": "one_haggle_cambridge_students.tsv", "missions.every": "274h"},
)


def sparse(share):
    return {"gossip.codec": "top-k", "gossip.codec_options": {"share": share, "values": "float16"}}


def values(key, *given):
    return [{key: value} for value in given]


CODECS = [*values("gossip.codec", "int8", "int4"), sparse(0.1), sparse(0.02)]
SGD = [
    CODECS,
    values("learner.learning_rate", 0.1, 0.03, 0.3),
    values("learner.options.steps", 5, 2, 15),
    values("learner.options.decay", 0, 0.01),
]
CHOICES = {
    "thrifty": [
        values("gossip.codec", "int8", "int4", "float16"),
        values("gossip.growth", "auto", "10%", "30%", "100%", "300%"),
        values("gossip.every", "auto", "100ms", "1s", "10s", "1min"),
    ],
    "gossip-learning": [*SGD, values("gossip.options.partitions", 1, 4, 16)],
    "dpsgd": [*SGD, [{}, {"gossip.options.order": "mix-first"}, {"gossip.options.patience": 0.1}]],
    "epidemic": [*SGD, values("gossip.fanout", 1, 2, "all")],
    "choco": [*SGD, values("gossip.options.gamma", 0.3, 0.1, 1)],
}


def score(method, chosen):
    base = Scenario.load("usps").replace(
        {"runtime.engine": "local", "evaluation.points": 1, "evaluation.sample": 2}, seed=SEED
    )
    if method == "thrifty":
        base = base.replace({"gossip.protocol": method})
    else:
        base = base.replace({"learner.name": method, "learner.options.reference_epochs": 0})
    for keys in chosen:
        base = base.replace(keys)
    return statistics.fmean(
        run(base.replace(network | {"gossip.budget": budget})).summary["accuracy"]["mean"]
        for network in NETWORKS
        for budget in BUDGETS
    )


def tune(method):
    choices = CHOICES[method]
    assert 1 + sum(len(each) - 1 for each in choices) == TRIALS
    best = [each[0] for each in choices]
    best_score = score(method, best)
    for place, (_, *others) in enumerate(choices):
        for trial in [[*best[:place], other, *best[place + 1 :]] for other in others]:
            if (found := score(method, trial)) > best_score:
                best, best_score = trial, found
            print(f"  {method} {found:.1%} {trial[place]}", flush=True)
    print(f"{method}: {best_score:.1%} with {best}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=CHOICES)
    for name in parser.parse_args().methods:
        tune(name)
