"""`gossip.merge`, and the merge that withstands faulty clients."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.plugins import listed
from p2p_recon.families.prototypes.table import Prototypes

_STEPS = 30
_SMOOTHING = 1e-6
"""This share of the median distance keeps a step finite where the estimate meets a point."""


@dataclass(frozen=True)
class Merge:
    """The `Options` of a protocol that keeps contributions extend these."""

    merge: Literal["mean", "robust"] = listed(
        "mean",
        "How `ledger` and `flood` merge contributions. "
        "[`robust`](bad-peers.md#the-robust-merge) withstands faulty clients, but is not exact.",
    )


def robust_means(contributions: Prototypes, origins: Integers) -> Floats:
    """Return the means of `gossip.merge: robust`: the geometric median of each class's clients.

    No client weighs more than the median one, whatever count it claims. So while fewer than a
    quarter of a class's clients are faulty, they hold under half of its weight, and can move it
    only so far (Pillutla, Kakade and Harchaoui, 2022).
    """
    rows = []
    for label in np.unique(contributions.classes):
        own = contributions.classes == label
        counts, clients = contributions.counts[own], np.unique(origins[own], return_inverse=True)[1]
        weights = np.bincount(clients, counts)
        means = np.zeros((len(weights), contributions.means.shape[1]))
        np.add.at(means, clients, contributions.means[own] * (counts / weights[clients])[:, None])
        most = np.quantile(weights, 0.5, method="lower")
        rows.append(geometric_median(means, np.minimum(weights, most)))
    return np.reshape(rows, (len(rows), contributions.means.shape[1]))


def geometric_median(points: Floats, weights: Floats) -> Floats:
    """Run Weiszfeld's steps from each coordinate's median, which no outlier can drag away."""
    estimate: Floats = np.median(points, axis=0)
    for _ in range(_STEPS):
        distances = np.linalg.norm(points - estimate, axis=1)
        if not (least := _SMOOTHING * np.median(distances)):
            break
        pulls = weights / np.maximum(distances, least)
        estimate = pulls @ points / pulls.sum()
    return estimate
