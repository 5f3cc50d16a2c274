"""Everything that is decided before a run starts: a pure function of the scenario and the data."""

from dataclasses import dataclass

from p2p_recon.data.dataset import Dataset
from p2p_recon.data.missions import PlannedMission, plan_missions
from p2p_recon.gossip.protocols import PROTOCOLS
from p2p_recon.network.graph import Graph, aggregator_star, client_graph
from p2p_recon.scenario.loading import replace_key
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.units import SECOND_US

GRACE_US = 600 * SECOND_US
"""How long a run may go on after its last mission, unless `runtime.until` says otherwise."""

_EVALUATED_SPANS = 5


@dataclass(frozen=True, eq=False)
class Plan:
    scenario: Scenario
    graph: Graph
    missions: list[PlannedMission]
    missions_cut: int
    """Those that `runtime.until` leaves no time for."""
    evaluations_us: list[int]
    """Those that fall after the end of the run are not made."""
    until_us: int

    @property
    def regret_times_us(self) -> list[int]:
        return [time_us for time_us in self.evaluations_us if time_us <= self.missions[-1].time_us]

    @property
    def clients(self) -> int:
        return self.scenario.clients.count

    @property
    def aggregator(self) -> int | None:
        return self.clients if self.clients in self.graph else None


def plan_graph(scenario: Scenario) -> tuple[Scenario, Graph]:
    """The graph, and the scenario with the number of clients that a topology file has set."""
    has_aggregator = PROTOCOLS[scenario.gossip.protocol].aggregator is not None
    file_sets_count = scenario.topology.file and "count" not in scenario.clients.model_fields_set
    if has_aggregator and not file_sets_count:
        return scenario, aggregator_star(scenario.clients.count)
    graph = client_graph(scenario)
    scenario = replace_key(scenario, "clients.count", len(graph))
    return scenario, aggregator_star(len(graph)) if has_aggregator else graph


def make_plan(scenario: Scenario, graph: Graph, dataset: Dataset) -> Plan:
    drawn = plan_missions(scenario.missions, dataset, scenario.clients.count, scenario.seed)
    until_us = scenario.runtime.until_us
    if until_us is None:
        until_us = drawn[-1].time_us + GRACE_US
    missions = [mission for mission in drawn if mission.time_us <= until_us]
    times_us = _evaluation_times(missions, scenario.evaluation.points)
    return Plan(scenario, graph, missions, len(drawn) - len(missions), times_us, until_us)


def _evaluation_times(missions: list[PlannedMission], points: int) -> list[int]:
    """The middles of equal slices from the first mission to the last, and on at the same pace.

    The two ends would bias the regret: at the instant of a mission, no other client can know of it.
    """
    if not missions:
        return []
    first_us, span_us = missions[0].time_us, missions[-1].time_us - missions[0].time_us
    slices = range(points * _EVALUATED_SPANS)
    return sorted({first_us + span_us * (2 * index + 1) // (2 * points) for index in slices})
