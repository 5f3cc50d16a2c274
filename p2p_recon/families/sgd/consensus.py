"""Scoring in gossip SGD, which also measures how far apart the clients' weights are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.learner import Knowledge
from p2p_recon.core.scoring import Score
from p2p_recon.engine.scorer import Scorer
from p2p_recon.engine.test_set import TestSums
from p2p_recon.families.sgd.interface import GradientLearner

MOST_COMPARED_WEIGHTS = 10_000
"""The distance between larger models is estimated from this many evenly spaced weights."""


class WeightSpread(NamedTuple):
    """This sums up how far apart some clients' weights are. Hosts' parts can be combined."""

    clients: int
    """This counts the clients whose weights are finite. Only those are measured."""
    diverged: int
    mean: Floats
    squares: float
    """This is the sum of the clients' squared distances from their mean."""

    @classmethod
    def of(cls, models: Sequence[Floats]) -> Self:
        finite = [each for each in models if np.isfinite(each).all()]
        if not finite:
            return cls(0, len(models), np.empty(0), 0.0)
        stride = math.ceil(len(finite[0]) / MOST_COMPARED_WEIGHTS)
        scale = math.sqrt(len(finite[0]) / len(finite[0][::stride]))
        mean = np.divide(sum(each[::stride].astype(np.float64) for each in finite), len(finite))
        squares = sum(float(np.square(each[::stride] - mean).sum()) for each in finite)
        return cls(len(finite), len(models) - len(finite), scale * mean, scale**2 * squares)

    @staticmethod
    def columns(parts: Sequence["WeightSpread"]) -> dict[str, float]:
        """Return the root mean square distance from the mean model, and the diverged clients."""
        distance, sound = math.nan, [part for part in parts if part.clients]
        if clients := sum(part.clients for part in sound):
            mean = sum(part.clients * part.mean for part in sound) / clients
            between = (part.clients * np.square(part.mean - mean).sum() for part in sound)
            distance = math.sqrt((sum(part.squares for part in sound) + sum(between)) / clients)
        diverged = sum(part.diverged for part in parts)
        return {"consensus_distance": distance, "clients_diverged": diverged}


class WeightScorer(Scorer):
    def _score(self, sums: TestSums, time_us: int, known: Knowledge) -> Score:
        score = super()._score(sums, time_us, known)
        is_finite = len(sums.answered) or math.isnan(score.cross_entropy)
        return score if is_finite else score._replace(cross_entropy=math.inf)

    def fleet_part(self, learners: Sequence[GradientLearner]) -> WeightSpread:
        spread = WeightSpread.of([each.weights[: sum(each.sizes)] for each in learners])
        return spread._replace(diverged=sum(each.has_diverged() for each in learners))

    def fleet_columns(self, parts: Sequence[Sequence[Any]]) -> dict[str, float]:
        spreads = (WeightSpread._make(part) for part in parts)
        return WeightSpread.columns([each._replace(mean=np.asarray(each.mean)) for each in spreads])
