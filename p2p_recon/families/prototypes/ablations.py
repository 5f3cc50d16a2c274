"""Federated Reconnaissance's two other ways of merging means."""

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.learner import LearnerSetup
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import Saved
from p2p_recon.families.prototypes.learner import Learner


class Stored(Learner):
    """This is Federated Reconnaissance's second variant, which sends and keeps every embedding."""

    traits = Traits(
        ("batches",), ("means", "embeddings", "single examples"), {"gossip.protocol": "central"}
    )
    _stored: Saved[dict[int, list[Floats]]]

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._stored = {}

    def batches(self, ids: list[int]) -> list[list[int]]:
        return [[example] for example in ids]

    def merge_mean(self, label: int, old: Floats, count: int, mean: Floats, added: int) -> Floats:
        self._stored.setdefault(label, []).append(mean)
        merged: Floats = np.mean(self._stored[label], axis=0, dtype=np.float64)
        return merged


class SquaredStep(Learner):
    """This ablation merges as the code published with Federated Reconnaissance does.

    There a client first moves its copy of a prototype by n/(k+n) of the way to its batch's mean.
    The server then takes that for the batch's mean, and moves by the same share of that way.
    """

    traits = Stored.traits._replace(needs=("merge rule",), gives=("means", "embeddings"))

    def merge_mean(self, label: int, old: Floats, count: int, mean: Floats, added: int) -> Floats:
        moved = super().merge_mean(label, old, count, mean, added)
        return super().merge_mean(label, old, count, moved, added)
