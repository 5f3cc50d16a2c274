"""Data as researchers really have it, and every registered method, for the conformance suite."""

import functools
from contextlib import suppress

import numpy as np
from helpers import planned

from p2p_recon import InputError, Scenario
from p2p_recon.core.registry import LEARNERS, PROTOCOLS

CLASSES, CLIENT_SIZES, TESTED = 3, (7, 35, 60, 138), 120
UNITS = np.array([1e-3, 1, 1, 1e3, 30, 1])
NETWORKS = {
    "clean": {},
    "repeats": {"repeat": 0.5},
    "loss": {"loss": 0.2, "jitter": "30ms"},
}


def table(units=UNITS):
    """Unequal clients with features in mixed units, of which the largest are only noise.

    Features are rounded coarsely, so that many rows are equal.
    """
    rng, rows = np.random.default_rng(0), sum(CLIENT_SIZES) + TESTED
    labels = np.arange(rows) % CLASSES
    features = np.round(rng.normal(0, 0.45, (rows, 6)))
    features[:, :CLASSES] += 1.5 * np.eye(CLASSES)[labels]
    holders = np.repeat([*"0123", ""], [*CLIENT_SIZES, TESTED])
    return {
        "x": (features * units).astype(np.float32),
        "y": labels,
        "client": holders,
        "split": np.where(holders == "", "test", "train"),
    }


def pictures():
    """Four classes of patterns, of which the first two are base classes."""
    rng, labels = np.random.default_rng(0), np.arange(96) % 4
    patterns = np.kron(rng.integers(64, 192, (4, 3, 2, 2)), np.ones((8, 8)))
    images = (patterns[labels] + rng.normal(0, 40, (96, 3, 16, 16))).clip(0, 255)
    split = np.where(np.arange(96) < 64, "train", "test")
    return {"images": images.astype(np.uint8), "y": labels, "split": split}


def on_table(units=UNITS, **changes):
    scenario = Scenario(
        data={"source": table(units)},
        missions={"mode": "static"},
        topology="ring",
        evaluation={"points": 2},
        runtime={"engine": "local"},
    )
    return scenario.replace(**changes)


def _on_domains(units):
    source = table(units)
    source["domain"] = np.array(["a", "b"])[np.arange(len(source["y"])) // CLASSES % 2]
    return Scenario(
        data={"source": source, "domains": "all"},
        learner={"hidden": 16, "batch": 16, "epochs": 2, "learning_rate": 0.1},
        missions={"rounds": 3},
        topology="ring",
        runtime={"engine": "local"},
    )


def _on_pictures(units):
    return Scenario(
        data={"source": pictures(), "base_classes": 2},
        backbone={"pretraining": {"episodes": 4, "classes": 2, "max_shots": 2}},
        learner={"epochs": 2, "batch": 16, "exemplars": 8, "server_steps": 2},
        clients={"count": 2},
        missions={"mode": "rounds", "classes": 2, "examples": 8, "every": "5min"},
        network={"bandwidth": "100Mbit/s"},
        evaluation={"points": 2},
        runtime={"engine": "local"},
    )


def scenario_of(learner, protocol=None, units=UNITS):
    """Return a method on the first workload that it takes, or None if it takes none."""
    keys = {"learner.name": learner} | ({"gossip.protocol": protocol} if protocol else {})
    for workload in (on_table, _on_domains, _on_pictures):
        with suppress(InputError):
            if (plan := planned(scenario := workload(units).replace(keys))).training_end_us:
                return scenario.replace({"learner.rounds": 40})
            is_endless = plan.use_of_beats == "always" and not plan.schedule
            return scenario.replace({"runtime.until": "60s"}) if is_endless else scenario
    return None


@functools.cache
def learner_for(protocol):
    return next(name for name in LEARNERS.built_in if scenario_of(name, protocol))


def methods():
    """Name every learner with its own protocol, and every protocol with a learner that suits it."""
    protocols = PROTOCOLS.built_in.keys() - LEARNERS.built_in.keys()
    return [*LEARNERS.built_in, *sorted(protocols)]


def method(name, units=UNITS):
    if name in LEARNERS.built_in:
        return scenario_of(name, None, units)
    return scenario_of(learner_for(name), name, units)
