"""When a run is evaluated, and on which clients. The protocol has no say in either."""

from typing import NamedTuple

from p2p_recon.data.missions import PlannedMission
from p2p_recon.scenario.schema import Scenario
from p2p_recon.streams import Stream

_EVALUATED_SPANS = 5
_MOST_UNSAMPLED, _USUAL_SAMPLE = 200, 50


class Sample(NamedTuple):
    """Clients drawn afresh for each time, so that the errors of a run's evaluations cancel."""

    seed: int
    size: int
    clients: int

    def at(self, time_us: int) -> set[int]:
        """Floyd's algorithm: every set of this size is as likely as any other."""
        luck, chosen = Stream(self.seed, "sample", time_us), set[int]()
        for last in range(self.clients - self.size, self.clients):
            drawn = luck.below(last + 1)
            chosen.add(last if drawn in chosen else drawn)
        return chosen


def sample_for(scenario: Scenario) -> Sample | None:
    size, clients = scenario.evaluation.sample, scenario.clients.count
    if size == "auto":
        size = _USUAL_SAMPLE if clients > _MOST_UNSAMPLED else "all"
    return None if size == "all" or size >= clients else Sample(scenario.seed, size, clients)


def paced_times(missions: list[PlannedMission], points: int, last_us: int) -> list[int]:
    """The middles of equal slices from the first mission to the last, and on at the same pace.

    The two ends would bias the regret: at the instant of a mission, no other client can know of it.
    Contacts or faults that go on for longer get twice as many evaluations again, and one at each
    doubling of the time until the first of those.
    """
    if not missions:
        return []
    first_us, span_us = missions[0].time_us, missions[-1].time_us - missions[0].time_us
    slices = range(points * _EVALUATED_SPANS)
    times_us = {first_us + span_us * (2 * index + 1) // (2 * points) for index in slices}
    if (rest_us := last_us - (paced_us := max(times_us))) > 0:
        times_us |= {paced_us + rest_us * step // (2 * points) for step in range(2 * points)}
        doubled_us = (max(1, paced_us) << doublings for doublings in range(last_us.bit_length()))
        times_us |= {time_us for time_us in doubled_us if time_us < rest_us // (2 * points)}
    return sorted(times_us)


def round_times(missions: list[PlannedMission]) -> set[int]:
    """Just before each round, and at it: after its missions, and before any message arrives."""
    return {mission.time_us - before for mission in missions for before in (0, 1)}
