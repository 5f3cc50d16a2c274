"""Dealing examples out unevenly."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from scipy.special import gammaincinv, softmax

from p2p_recon.basics.arrays import Floats, Integers
from p2p_recon.basics.streams import Stream

T = TypeVar("T")

MAX_DRAWS = 10_000_000
"""Of parties × classes, and with domains also of clients × stages × rounds."""


def shared_out(
    rows: Integers, labels: Integers, parties: int, alpha: float, luck: Stream
) -> Iterator[Integers]:
    """Each party's rows. Its share of a class is drawn from a Dirichlet distribution."""
    owners = np.empty(len(rows), np.int64)
    for label in np.unique(labels):
        places = shuffled(np.flatnonzero(labels == label).tolist(), luck)
        ends = np.cumsum(dirichlet(alpha, parties, luck))[:-1] * len(places)
        owners[places] = ends.searchsorted(np.arange(len(places)) + luck.uniform())
    order = owners.argsort(kind="stable")
    return iter(np.split(rows[order], owners[order].searchsorted(np.arange(1, parties))))


def dirichlet(alpha: float, count: int, luck: Stream) -> Floats:
    """Gamma(α) is Gamma(α + 1) × U^(1/α), whose logarithm can't underflow."""
    first, second = np.reshape([luck.uniform() or 0.5 for _ in range(2 * count)], (2, count))
    shares: Floats = softmax(np.log(gammaincinv(alpha + 1, first)) + np.log(second) / alpha)
    return shares


def shuffled(items: Sequence[T], luck: Stream) -> list[T]:
    left = list(items)
    return [luck.take(left) for _ in items]
