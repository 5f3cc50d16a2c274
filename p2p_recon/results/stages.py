"""What a run with domains adds: domains.csv, and the measures of docs/domains.md."""

import math
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.planning.plan import Plan
from p2p_recon.prototypes.exam import Score, mean_of_defined
from p2p_recon.results.ascent import Ascent, Point
from p2p_recon.scenario.units import SECOND_US

NEAR = 0.01
"""A method has converged once it is within this of where it ends."""


class DomainRow(NamedTuple):
    time: float
    stage: int
    round: int
    bytes_per_client: float
    domain: str
    accuracy: float


class _Look(NamedTuple):
    """One evaluation."""

    round: int
    point: Point
    pool: float
    by_domain: Floats
    by_place: Floats
    """The clients' mean on each one's own first domain, its second, and so on."""


class Stages:
    def __init__(self, plan: Plan, names: tuple[str, ...], ascent: Ascent, is_quiet: bool) -> None:
        assert plan.course is not None
        course, self._names, self._orders = plan.course, names, plan.orders
        self._rounds, self._points = course.rounds, ascent.points
        *planned, last = zip(ascent.points, ascent.clients_scores, strict=True)
        by_time = {point.time: (point, scores) for point, scores in planned}
        rounds = course.evaluated_rounds(plan.scenario.evaluation.every_round)
        # A fleet that has fallen silent stays as it is. A stage that was cut short is left out.
        ends_us = map(course.end_us, range(course.stages))
        whole = [
            at
            for at, end_us in enumerate(ends_us)
            if (is_quiet and not plan.missions_cut) or end_us / SECOND_US <= last[0].time
        ]
        self._looks = [
            [
                self._look(each, course.end_us(stage, each) / SECOND_US, by_time, last)
                for each in rounds
            ]
            for stage in whole
        ]

    def _look(self, number: int, time: float, by_time: dict[float, Any], last: Any) -> _Look:
        point, scores = by_time.get(time, last)
        marks: dict[int, Score] = scores
        by_place = [
            [score.by_domain[at] for at in self._orders[client]] for client, score in marks.items()
        ]
        return _Look(
            min(number + 1, self._rounds),
            point._replace(time=time),
            mean_of_defined(*(score.pool for score in marks.values())),
            _column_means([score.by_domain for score in marks.values()], len(self._names)),
            _column_means(by_place, len(self._orders[0])),
        )

    def rows(self) -> list[DomainRow]:
        return [
            DomainRow(
                look.point.time, stage, look.round, look.point.bytes_per_client, name, accuracy
            )
            for stage, looks in enumerate(self._looks, 1)
            for look in looks
            for name, accuracy in zip(self._names, look.by_domain.tolist(), strict=True)
        ]

    def summary(self) -> dict[str, Any]:
        ends, final = [looks[-1] for looks in self._looks], self._points[-1]
        places = [end.by_place.tolist() for end in ends]
        forgotten = [
            max(row[place] for row in places[place:-1]) - places[-1][place]
            for place in range(len(places) - 1)
        ]
        near = (at for at in self._points if at.accuracy_mean >= final.accuracy_mean - NEAR)
        is_shared = all(order == self._orders[0] for order in self._orders)
        return {
            "names": list(self._names),
            "sequence": [self._names[at] for at in self._orders[0]] if is_shared else None,
            "matrix": [end.by_domain.tolist() for end in ends],
            "pool_sizes": [end.pool for end in ends],
            "pool_size": ends[-1].pool if ends else math.nan,
            "average_accuracy": mean_of_defined(
                *(mean_of_defined(*row[: at + 1]) for at, row in enumerate(places))
            ),
            "stage_accuracy": mean_of_defined(*(row[at] for at, row in enumerate(places))),
            "forgetting": mean_of_defined(*forgotten),
            "rounds_to_converge": sum(map(_rounds_to_converge, range(len(ends)), self._looks))
            if ends
            else math.nan,
            "bytes_to_converge": next((point.bytes_per_client for point in near), math.nan),
        }


def _rounds_to_converge(stage: int, looks: list[_Look]) -> int:
    enough = looks[-1].by_place[stage] - NEAR
    return next((look for look in looks if look.by_place[stage] >= enough), looks[-1]).round


def _column_means(rows: list[Any], columns: int) -> Floats:
    return np.array([mean_of_defined(*(row[at] for row in rows)) for at in range(columns)])
