"""What is measured at each evaluation."""

import math
from typing import NamedTuple


class Score(NamedTuple):
    """NaN where there is nothing to test."""

    base: float
    field: float
    """On the field classes that anyone has seen."""
    known_field: float = math.nan
    """On those that this peer has heard of."""
    cross_entropy: float = math.nan
    """The mean of that on base classes, and on the field classes that this peer has heard of."""
    pool: float = math.nan
    by_domain: tuple[float, ...] = ()
    """`field` is their mean."""

    @property
    def accuracy(self) -> float:
        return mean_of_defined(self.base, self.field)

    @property
    def accuracy_on_known(self) -> float:
        return mean_of_defined(self.base, self.known_field)


def mean_of_defined(*values: float) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


class Point(NamedTuple):
    """One evaluation, and one row of metrics.csv. An undefined accuracy is NaN."""

    time: float
    bytes: int
    bytes_per_client: float
    accuracy_mean: float
    accuracy_min: float
    accuracy_max: float
    accuracy_base: float
    accuracy_field: float
    accuracy_pooled: float
    accuracy_isolated: float
    accuracy_known: float
    accuracy_aggregator: float
    sampling_error: float
    clients_running: int
    clients_evaluated: int
    cross_entropy: float
    cross_entropy_pooled: float
