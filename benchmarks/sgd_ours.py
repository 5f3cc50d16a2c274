"""The gossip-learning workload in p2p-recon: a whole `run`, less the references."""

import numpy as np
import sgd
from stopwatch import stopwatch

import p2p_recon


def simulate(name, work, rounds):
    is_test = work.holders < 0
    source = {
        "inputs": work.inputs,
        "labels": work.labels,
        "split": np.where(is_test, "test", "train"),
        "client": np.maximum(work.holders, 0),
    }
    scenario = p2p_recon.Scenario(
        data={"source": source},
        missions={"mode": "static"},
        topology=work.graph,
        network={"bandwidth": "100Mbit/s"},
        learner={
            "name": "gossip-learning",
            "model": work.model,
            "rounds": rounds,
            "batch": sgd.BATCHES[name],
            "learning_rate": sgd.RATES[name],
            "weight_decay": sgd.WEIGHT_DECAY,
            "options": {"reference_epochs": 0},
        },
        gossip={"options": {"weighting": "equal"}},  # gossipy's handler averages so.
        evaluation={"points": 1, "sample": 2},
        runtime={"engine": "local"},
    )
    return p2p_recon.run(scenario).summary


def main():
    options = sgd.options_of(__doc__)
    simulate(options.model, sgd.workload(options.model, 30, 0), 1)  # This makes the late imports.
    work = sgd.workload(options.model, options.clients, options.seed)
    with stopwatch() as facts:
        summary = simulate(options.model, work, sgd.ROUNDS)
        facts["messages"] = summary["messages"]["delivered"]
        facts["accuracy"] = summary["accuracy"]["mean"]


if __name__ == "__main__":
    main()
