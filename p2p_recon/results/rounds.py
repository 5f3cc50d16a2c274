"""rounds.csv: Federated Reconnaissance's three evaluations, round by round."""

from typing import NamedTuple

from p2p_recon.core.scoring import Point, Score
from p2p_recon.core.units import SECOND_US
from p2p_recon.engine.plan import Plan


class Eval(NamedTuple):
    """This is a row of rounds.csv: one of Federated Reconnaissance's three evaluations."""

    round: int
    eval: int
    time: float
    bytes_per_client: float
    accuracy: float
    accuracy_base: float
    accuracy_field: float
    cross_entropy: float


def evals_of(plan: Plan, points: list[Point], means: list[tuple[Score, Score]]) -> list[Eval]:
    """Return the rows of rounds.csv. With no aggregator, the clients' mean stands in for it."""
    *planned, last = zip(points, means, strict=True)
    by_time = {point.time: (point, scores) for point, scores in planned}
    rows = []
    for number, kind, time_us in plan.evals:
        found = last if time_us is None else by_time.get(time_us / SECOND_US, last)
        point, (clients, aggregator) = found
        if kind == 1:
            score = clients._replace(field=clients.known_field)
        else:
            score = clients if plan.aggregator is None else aggregator
        measures = score.accuracy, score.base, score.field, score.cross_entropy
        rows.append(Eval(number, kind, point.time, point.bytes_per_client, *measures))
    return rows
