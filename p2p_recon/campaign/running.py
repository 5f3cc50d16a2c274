"""Putting a protocol through the trials of some seeds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from p2p_recon.basics.errors import InputError
from p2p_recon.campaign.checker import BrokenPromiseError, Checker
from p2p_recon.campaign.trial import DATASET, EXAMPLES, draw_scenario, plan_trial
from p2p_recon.engine.agenda import LINKS, MESSAGE, MISSION, START, STOP, Event
from p2p_recon.engine.host import Host
from p2p_recon.engine.specs import HostSpec, host_specs
from p2p_recon.gossip.peer import Peer
from p2p_recon.gossip.protocols import loaded_protocol
from p2p_recon.network.link import LINK_DROPS, frame_defect
from p2p_recon.planning.plan import Plan
from p2p_recon.planning.sightings import sightings_of
from p2p_recon.prototypes.exam import Exam
from p2p_recon.scenario.units import SECOND_US

MAX_EVENTS = 300_000
_PATIENCE_US = 3_600 * SECOND_US
_LOOK_EVERY_US = 30 * SECOND_US
_REPEAT_EVERY = 10

_NO_EXAM = cast(Exam, None)
"""The check makes no evaluation."""


def check_protocol(
    protocol: type[Peer] | str,
    seeds: int | Iterable[int] = 200,
    *,
    exact: bool = True,
    settle: bool = True,
) -> dict[str, int]:
    """Put a protocol through seeded faults, and return how many of each kind it met.

    `seeds` is a number of them, or the seeds themselves. With `exact=False`, counts need only stay
    within what was seen. With `settle=False`, the peers need not fall silent.

    Raises AssertionError at the first seed that fails, which fails in the same way alone.
    """
    met: Counter[str] = Counter()
    with loaded_protocol(protocol) as code:
        for seed in seeds if isinstance(seeds, Iterable) else range(seeds):
            try:
                met.update(Campaign(code.kind, exact, settle).try_seed(int(seed)))
            except Exception as error:
                cause = f"{describe_failure(seed, error)}; replay it with seeds=[{seed}]"
                raise AssertionError(cause) from error
    if not met:
        raise InputError("needs at least one seed", key="seeds")
    return dict(met)


def describe_failure(seed: int, error: Exception) -> str:
    kind = "" if isinstance(error, BrokenPromiseError) else f"{type(error).__name__}: "
    return ", ".join([f"seed {seed}: {kind}{error}", *getattr(error, "__notes__", [])])


@dataclass(frozen=True)
class Campaign:
    protocol: type[Peer]
    exact: bool
    settle: bool

    def try_seed(self, seed: int, tell: Callable[[str], None] | None = None) -> Counter[str]:
        """`tell` gets a line for each event."""
        plan = plan_trial(draw_scenario(seed, self.protocol), self.protocol)
        host, events, only_counted = self._play(plan, tell)
        if seed % _REPEAT_EVERY == 0 and self.traces(seed) != _traces(host):
            cause = "two runs differ; does the protocol use a clock or a random state of its own?"
            raise BrokenPromiseError(cause)
        met = Counter({"seeds": 1, "events": events, "classes exact in count only": only_counted})
        met.update(f"{incident.fault.kind} faults" for incident in plan.outages.incidents)
        drops = host.traffic.drops
        met.update({f"messages {cause.replace('_', ' ')}": drops[cause] for cause in LINK_DROPS})
        return met

    def traces(self, seed: int) -> list[int]:
        """A hash of each peer's events."""
        plan = plan_trial(draw_scenario(seed, self.protocol), self.protocol)
        return _traces(self._play(plan, None)[0])

    def _play(self, plan: Plan, tell: Callable[[str], None] | None) -> tuple[Host, int, int]:
        host = trial_host(plan)
        checker, events = Checker(plan, host, exact=self.exact), 0

        def run_until(end_us: int) -> None:
            nonlocal events
            while host.agenda.next_us <= end_us:
                events += 1
                if events > MAX_EVENTS:
                    raise BrokenPromiseError(
                        f"the peers are still busy after {MAX_EVENTS:,} events"
                    )
                event = host.step()
                if tell:
                    tell(_describe_event(event, host))
                checker.after_event(event)

        healed_us = plan.last_planned_us
        run_until(healed_us)
        checker.note_survivors()
        for end_us in range(healed_us + _LOOK_EVERY_US, healed_us + _PATIENCE_US, _LOOK_EVERY_US):
            run_until(end_us)
            if host.agenda.next_us == math.inf or (not self.settle and _passes(checker)):
                break
        if self.settle and host.agenda.first():
            raise BrokenPromiseError("the peers still talk an hour after the last fault")
        return host, events, checker.at_end()


def trial_host(plan: Plan) -> Host:
    sightings = sightings_of(plan, DATASET, DATASET.inputs)
    (spec,) = host_specs(plan, [list(plan.links)], DATASET, EXAMPLES, sightings)
    return Host(HostSpec(spec.peers, evaluations_us=[]), np.asarray, _NO_EXAM)


def _passes(checker: Checker) -> bool:
    try:
        checker.at_end()
    except BrokenPromiseError:
        return False
    return True


def _traces(host: Host) -> list[int]:
    return [seat.trace for seat in host.seats.values()]


def _describe_event(event: Event, host: Host) -> str:
    time_us, kind, source, _, peer, content = event
    seat = host.seats[peer]
    if kind == MESSAGE:
        what = f"{len(content[0])} bytes from {source} {frame_defect(content, time_us) or ''}"
    elif kind == LINKS:
        what = f"links now to {sorted(seat.links)}"
    elif kind == STOP:
        what = f"stops, memory {'lost' if content else 'kept'}"
    else:
        what = {START: "starts", MISSION: "mission"}.get(kind, "timer")
    counts = {label: count for label, (_, count) in seat.prototypes().rows().items()}
    return f"{time_us / SECOND_US:11.6f} s  peer {peer}  {what:<30} counts {counts}"
