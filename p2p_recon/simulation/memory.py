"""How much memory a run will take, so that one which can't fit is refused before it starts.

The constants are bytes, fitted to `benchmarks/settling.py` at 1,000 clients and more.
"""

from typing import NamedTuple

from p2p_recon.basics.errors import InputError
from p2p_recon.basics.machine import free_memory
from p2p_recon.data.dataset import Dataset
from p2p_recon.data.missions import expected_observations
from p2p_recon.gossip.central import CentralClient
from p2p_recon.gossip.codec import Codec
from p2p_recon.gossip.log.entries import MOST_BUNDLED_BYTES
from p2p_recon.gossip.log.peer import LogPeer
from p2p_recon.gossip.matching import MatchingPeer
from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.table_peer import TablePeer
from p2p_recon.gossip.thrifty.peer import ThriftyPeer
from p2p_recon.gossip.wire import ID_BYTES
from p2p_recon.results.record import MAX_STORED_NUMBERS
from p2p_recon.scenario.schema import Scenario
from p2p_recon.scenario.units import SECOND_US, format_bytes

_DRIVER_CLIENT, _DRIVER_LINK, _DRIVER_OBSERVATION = 2_000, 1_500, 400
_HOST_CLIENT, _HOST_LINK, _HOST_OBSERVATION = 3_000, 3_000, 600
_PARAMETERS = {"conv4": 114_000, "conv3": 98_000, "resnet18": 11_200_000}


class Need(NamedTuple):
    """Beyond what Python and the data set take."""

    driver: float
    """The graph, the plan, the references and the results."""
    hosts: float
    """The peers, their links and their messages."""


def check_memory(scenario: Scenario, protocol: type[Peer], dataset: Dataset, links: float) -> None:
    need, given = estimate(scenario, protocol, dataset, links), scenario.runtime.memory
    size, room, where = sum(need), free_memory(), "this machine has {} free"
    if given is not None:
        room, where = given, "runtime.memory is {}"
    elif size > room and scenario.runtime.engine == "ray":
        from p2p_recon.engine.ray_session import cluster_memory

        cluster = cluster_memory()
        if cluster is not None and need.driver <= room:
            room, where = cluster, "the Ray cluster has {}"
    if size > room:
        cluster_advice = ", or a larger cluster" if scenario.runtime.engine == "ray" else ""
        anyway = "set" if given is None else "raise"
        raise InputError(
            f"{scenario.clients.count:,} clients with {scenario.gossip.protocol_name} would need "
            f"about {format_bytes(size)} of memory, {format_bytes(need.driver)} of it in the "
            f"driver, but {where.format(format_bytes(room))}. Use fewer clients, links or "
            f"numbers{cluster_advice}; or {anyway} runtime.memory to try anyway",
            key="clients.count" if scenario.topology.generator else "topology",
        )


def estimate(scenario: Scenario, protocol: type[Peer], dataset: Dataset, links: float) -> Need:
    """`links` counts a two-way link once. What a user's own protocol keeps is left out."""
    clients, gossip = scenario.clients.count, scenario.gossip
    dimension = (gossip.projection or dataset.dimension(scenario.backbone)) * (1 + gossip.variance)
    observations = expected_observations(scenario.missions, dataset, clients)
    classes = min(dataset.field_classes, observations)
    driver = clients * _DRIVER_CLIENT + links * _DRIVER_LINK + observations * _DRIVER_OBSERVATION
    driver += 4 * min(clients * classes * dimension, MAX_STORED_NUMBERS)
    hosts = clients * _HOST_CLIENT + links * _HOST_LINK
    hosts += observations * (_HOST_OBSERVATION + 4 * dimension)
    # Clients that end with equal tables share one, but a run that is cut short may have no two.
    table = 8 * classes * dimension
    is_cut_short = scenario.runtime.until_us is not None or scenario.gossip.budget is not None
    if issubclass(protocol, MatchingPeer):
        protocol, classes = protocol.carrier, classes * len(dataset.domain_names)
    if issubclass(protocol, LogPeer):
        hosts += _logs(scenario, dataset, dimension, observations) + table * clients * is_cut_short
    elif issubclass(protocol, ThriftyPeer):
        missions = observations / scenario.missions.classes / scenario.missions.examples
        hosts += classes * (clients * 500 + links * 150)
        hosts += table * (clients if is_cut_short else min(clients, missions))
    elif issubclass(protocol, TablePeer):
        hosts += clients * 8 * dimension * (dataset.field_classes + classes)
    elif issubclass(protocol, CentralClient):
        hosts += clients * classes * (4 * dimension + 250)
    elif protocol.takes_images:
        hosts += clients * _networks(scenario, dataset, dimension)
    return Need(driver, hosts)


def _networks(scenario: Scenario, dataset: Dataset, dimension: int) -> float:
    """A client's models, their copies on the way and at the aggregator, and its exemplars."""
    parameters = dimension * scenario.learner.hidden
    parameters = (
        _PARAMETERS.get(scenario.backbone.name, parameters) if dataset.has_images else parameters
    )
    model = 4 * (parameters + len(dataset.class_names) * dimension)
    exemplars = min(scenario.learner.exemplars, len(dataset.labels)) * dataset.inputs[0].nbytes
    models = 4 + len(dataset.domain_names)
    return float(models * model + exemplars * (scenario.learner.name == "icarl"))


def _logs(scenario: Scenario, dataset: Dataset, dimension: int, observations: float) -> float:
    """One copy of the entries, each client's keys, and the copies that wait on links."""
    missions, network, clients = scenario.missions, scenario.network, scenario.clients.count
    examples = 1 if scenario.learner.name == "stored" else missions.examples
    size = Codec(scenario.gossip.codec, dimension).size + ID_BYTES * examples
    contributions, patches = observations / examples, observations * missions.reshare / 2
    entries = patches + contributions / max(1, min(missions.classes, MOST_BUNDLED_BYTES // size))
    span_us = max(
        1, observations / missions.examples / missions.classes / clients * missions.every_us
    )
    log_bytes = (contributions + patches) * size
    every_us = SECOND_US if scenario.gossip.every_us == "auto" else scenario.gossip.every_us
    beat_bytes = log_bytes * min(1, every_us / span_us)
    flight_us = network.latency_us + 2 * beat_bytes * SECOND_US / network.bandwidth_bit_s
    in_flight = log_bytes * min(1, flight_us / max(span_us, every_us))
    if budget := scenario.gossip.budget:
        budget = budget.with_floor(dataset.floor_bytes(dimension))
        in_flight = min(in_flight, budget.bytes_by(int(span_us + flight_us)))
    return (contributions + patches) * (2 * size + 8 * dimension) + clients * (
        30 * entries + in_flight
    )
