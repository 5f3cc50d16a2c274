"""When a run is evaluated, and on which clients. The protocol has no say in either."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from p2p_recon.basics.streams import Stream
from p2p_recon.data.domains.course import Course
from p2p_recon.data.missions import PlannedMission
from p2p_recon.scenario.schema import Scenario

_EVALUATED_SPANS = 5
_MOST_UNSAMPLED, _USUAL_SAMPLE = 200, 50


def draw_samples(
    scenario: Scenario, times_us: list[int], is_running: Callable[[int, int], bool]
) -> dict[int, set[int]] | None:
    """Running clients, drawn afresh for each time, so that the evaluations' errors cancel."""
    size, clients = scenario.evaluation.sample, scenario.clients.count
    if size == "auto":
        size = _USUAL_SAMPLE if clients > _MOST_UNSAMPLED else "all"
    if size == "all" or size >= clients:
        return None
    samples = {}
    for time_us in times_us:
        drawn = _shuffled(clients, Stream(scenario.seed, "sample", time_us))
        running = (client for client in drawn if is_running(client, time_us))
        samples[time_us] = set(itertools.islice(running, size))
    return samples


def _shuffled(count: int, luck: Stream) -> Iterator[int]:
    """Fisher and Yates's shuffle of a range, at no cost for the part that isn't read."""
    moved: dict[int, int] = {}
    for last in reversed(range(count)):
        place = luck.below(last + 1)
        yield moved.get(place, place)
        moved[place] = moved.get(last, last)


def paced_times(scenario: Scenario, missions: list[PlannedMission], last_us: int) -> list[int]:
    """One in each equal slice from the first mission to the last, and on at the same pace.

    Contacts or faults that go on for longer get twice as many evaluations again, and one at each
    doubling of the time until the first of those.
    """
    if not missions:
        return []
    first_us, span_us = missions[0].time_us, missions[-1].time_us - missions[0].time_us
    points, in_rounds = scenario.evaluation.points, scenario.missions.mode == "rounds"
    rounds = max(1, span_us // scenario.missions.every_us) if in_rounds else 1
    times_us = {first_us + after_us for after_us in _one_a_slice(span_us, points, rounds)}
    if (rest_us := last_us - (paced_us := max(times_us))) > 0:
        times_us |= {paced_us + rest_us * step // (2 * points) for step in range(2 * points)}
        doubled_us = (max(1, paced_us) << doublings for doublings in range(last_us.bit_length()))
        times_us |= {time_us for time_us in doubled_us if time_us < rest_us // (2 * points)}
    return sorted(times_us)


def _one_a_slice(span_us: int, points: int, rounds: int) -> Iterator[int]:
    """The slices' middles, each moved within its slice to a phase of a round that no other has.

    At the instant of a mission no other client can know of it, so the ends of the span would bias
    the regret. So would middles that keep step with the rounds.
    """
    in_step = math.gcd(rounds, points)
    for index in range(points * _EVALUATED_SPANS):
        tick = index * rounds + (rounds - in_step) // 2 + index * in_step // points % in_step
        yield span_us * (2 * tick + 1) // (2 * points * rounds)


def course_times(scenario: Scenario, course: Course) -> list[int]:
    rounds = course.evaluated_rounds(scenario.evaluation.every_round)
    return [course.end_us(stage, each) for stage in range(course.stages) for each in rounds]


class PlannedEval(NamedTuple):
    round: int
    kind: int
    """The paper's Eval 0, 1 or 2."""
    time_us: int | None
    """None is the end of the run."""


def round_evals(scenario: Scenario, missions: list[PlannedMission]) -> list[PlannedEval]:
    """Eval 1 is after a round's missions and before any message; Eval 2, just before the next."""
    times_us = sorted({mission.time_us for mission in missions})
    if scenario.missions.mode != "rounds" or not times_us:
        return []
    evals = [PlannedEval(0, 0, times_us[0] - 1)]
    for time_us, next_us in itertools.zip_longest(times_us, times_us[1:]):
        number = time_us // scenario.missions.every_us
        if time_us in (times_us[0], times_us[-1]) or not number % scenario.evaluation.every_round:
            evals += [
                PlannedEval(number, 1, time_us),
                PlannedEval(number, 2, next_us and next_us - 1),
            ]
    return evals
