"""rounds.csv: the three evaluations of Federated Reconnaissance, round by round."""

from typing import NamedTuple

from p2p_recon.planning.plan import Plan
from p2p_recon.results.ascent import Ascent
from p2p_recon.scenario.units import SECOND_US


class Eval(NamedTuple):
    round: int
    eval: int
    time: float
    bytes_per_client: float
    accuracy: float
    accuracy_base: float
    accuracy_field: float
    cross_entropy: float


def evals_of(plan: Plan, ascent: Ascent) -> list[Eval]:
    """With no aggregator, the clients' mean stands in for it."""
    *planned, last = zip(ascent.points, ascent.scores, strict=True)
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
