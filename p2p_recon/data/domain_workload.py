"""Who meets which domain when, with which of its rows, and in which rounds each client trains."""

import math

from p2p_recon.core.arrays import Integers
from p2p_recon.core.dataset import Dataset
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.streams import Stream
from p2p_recon.core.workload import Task, TaskSchedule
from p2p_recon.data.workloads import MAX_DRAWS, PlannedMission, shared_out, shuffled
from p2p_recon.scenario.schema import Missions, Scenario


def plan_schedule(scenario: Scenario, dataset: Dataset) -> tuple[TaskSchedule, list[list[int]]]:
    """And each client's sequence of domains."""
    settings, names, given = scenario.missions, dataset.domain_names, scenario.data.domains
    usual = given if isinstance(given, tuple) else names
    dealt = settings.order if isinstance(settings.order, tuple) else (usual,)
    for name in sorted({name for sequence in dealt for name in sequence} - set(names)):
        cause = f"{name!r} is not among data.domains; {suggest(name, names)}"
        raise InputError(cause, key="missions.order")
    clients, stages = scenario.clients.count, len(dealt[0])
    if clients * stages * max(settings.rounds, dataset.field_classes) > MAX_DRAWS:
        cause = f"clients × stages × rounds, or × classes, is over the limit of {MAX_DRAWS:,}"
        raise InputError(cause, key="clients.count")
    orders = [list(map(names.index, dealt[client % len(dealt)])) for client in range(clients)]
    if settings.order == "shuffled":
        rng = Stream(scenario.seed, "order")
        orders = [shuffled(order, rng) for order in orders]
    return TaskSchedule(stages, settings.rounds, settings.every_us, len(names)), orders


def plan_tasks(
    schedule: TaskSchedule, orders: list[list[int]], settings: Missions, dataset: Dataset, seed: int
) -> list[PlannedMission]:
    """One for each client and stage, in order of time. It may have no rows."""
    visits: dict[int, list[tuple[int, int]]] = {}
    for client, order in enumerate(orders):
        for stage, domain in enumerate(order):
            visits.setdefault(domain, []).append((stage, client))
    rows_of: dict[tuple[int, int], Integers] = {}
    rows = dataset.distinct(dataset.training_rows(field=True))
    assert dataset.domains is not None
    for domain, visitors in visits.items():
        own, rng = rows[dataset.domains[rows] == domain], Stream(seed, "shares", domain)
        shares = shared_out(own, dataset.labels[own], len(visitors), settings.alpha, rng)
        rows_of |= zip(visitors, shares, strict=True)
    missions = []
    for stage in range(schedule.stages):
        active = _active_rounds(settings, len(orders), Stream(seed, "active", stage))
        for client, order in enumerate(orders):
            task = Task(stage, order[stage], tuple(active[client]))
            missions.append(
                PlannedMission(schedule.start_us(stage), client, rows_of[stage, client], task)
            )
    return missions


def _active_rounds(settings: Missions, clients: int, rng: Stream) -> list[list[int]]:
    rounds: list[list[int]] = [[] for _ in range(clients)]
    for number in range(settings.rounds):
        idle = list(range(clients))
        for _ in range(max(1, math.floor(settings.active * clients + 0.5))):
            rounds[rng.take(idle)].append(number)
    return rounds
