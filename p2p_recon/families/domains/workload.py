"""The workload `domains`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

import numpy as np
from pydantic import BeforeValidator, Field

from p2p_recon.core.arrays import Integers
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.plugins import Traits, listed
from p2p_recon.core.streams import Stream
from p2p_recon.core.workload import PlannedMission, Task, TaskSchedule, Workload, WorkloadSetup
from p2p_recon.data.workloads import MAX_DRAWS, Shares, rows_by_client, shared_out, shuffled
from p2p_recon.scenario.data import as_sequence
from p2p_recon.scenario.schema import setting


def _as_order(given: object) -> object:
    if given in ("same", "shuffled"):
        return given
    if not isinstance(given, list | tuple) or not given or isinstance(given[0], str):
        raise ValueError("must be same, shuffled, or sequences such as [[a, b], [b, a]]")
    sequences = tuple(map(as_sequence, given))
    if len(set(map(len, sequences))) > 1:
        raise ValueError("must hold sequences of one length")
    return sequences


Order = Annotated[
    Literal["same", "shuffled"] | tuple[tuple[str, ...], ...], BeforeValidator(_as_order)
]


class Domains(Workload):
    """This has each client meet one domain after another, and train on each for some rounds."""

    @dataclass(frozen=True)
    class Options(Shares):
        domains: Any = setting("data.domains")
        order: Order = listed(
            "same",
            "The order in which clients meet domains: `same` for all, `shuffled` for each, or a "
            "list of sequences that are dealt to the clients in turn.",
        )
        rounds: Annotated[int, Field(ge=1, le=10_000)] = listed(
            10, "The number of training rounds on each domain."
        )
        active: float = setting("missions.active")

    traits = Traits(needs=("domain labels",), gives=("domains",))
    schedule: TaskSchedule

    def __init__(self, setup: WorkloadSetup) -> None:
        super().__init__(setup)
        options, names, clients = setup.options, setup.dataset.domain_names, setup.clients
        usual = options.domains if isinstance(options.domains, tuple) else names
        dealt = options.order if isinstance(options.order, tuple) else (usual,)
        for name in sorted({name for sequence in dealt for name in sequence} - set(names)):
            cause = f"{name!r} is not among data.domains; {suggest(name, names)}"
            raise InputError(cause, key="missions.order")
        if clients * len(dealt[0]) * max(options.rounds, setup.dataset.field_classes) > MAX_DRAWS:
            cause = f"clients × stages × rounds, or × classes, is over the limit of {MAX_DRAWS:,}"
            raise InputError(cause, key="clients.count")
        orders = [list(map(names.index, dealt[client % len(dealt)])) for client in range(clients)]
        if options.order == "shuffled":
            rng = Stream(setup.seed, "order")
            orders = [shuffled(order, rng) for order in orders]
        stages = len(dealt[0])
        self.schedule = TaskSchedule(stages, options.rounds, setup.every_us, len(names), orders)

    def missions(self) -> Iterator[PlannedMission]:
        """Give a mission for each client and stage. It may have no rows."""
        setup, orders, visits = self.setup, self.schedule.orders, defaultdict(list)
        for client, order in enumerate(orders):
            for stage, domain in enumerate(order):
                visits[domain].append((stage, client))
        rows_of: dict[tuple[int, int], Integers] = {}
        rows, domains = setup.dataset.distinct(setup.rows), cast(Integers, setup.dataset.domains)
        for domain, visitors in visits.items():
            own, rng = rows[domains[rows] == domain], Stream(setup.seed, "shares", domain)
            shares = shared_out(own, setup.labels[own], len(visitors), setup.options.alpha, rng)
            rows_of |= zip(visitors, shares, strict=True)
        if (log := setup.dataset.observation_log) is not None:
            held = rows_by_client(log.only(np.isin(log.rows, setup.rows)), setup.client_names)
            for stage, client in rows_of:
                own = held[client]
                rows_of[stage, client] = own[domains[own] == orders[client][stage]]
        for stage in range(self.schedule.stages):
            start_us, active = self.schedule.start_us(stage), self._active_rounds(stage)
            for client, order in enumerate(orders):
                task = Task(stage, order[stage], tuple(active[client]))
                yield PlannedMission(start_us, client, rows_of[stage, client], task)

    def _active_rounds(self, stage: int) -> list[list[int]]:
        clients, rng = self.setup.clients, Stream(self.setup.seed, "active", stage)
        rounds: list[list[int]] = [[] for _ in range(clients)]
        for number in range(self.schedule.rounds):
            idle = list(range(clients))
            for _ in range(max(1, math.floor(self.setup.options.active * clients + 0.5))):
                rounds[rng.take(idle)].append(number)
        return rounds

    def evaluation_times(
        self, missions: list[PlannedMission], last_us: int, rounds: int = 1
    ) -> list[int]:
        schedule, evaluated = self.schedule, self.schedule.evaluated_rounds(self.setup.every_round)
        return [
            schedule.end_us(stage, number)
            for stage in range(schedule.stages)
            for number in evaluated
        ]
