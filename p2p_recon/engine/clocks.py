"""The ways to move a fleet through time: two on the virtual clock, and the wall clock."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from p2p_recon.core.units import SECOND_US
from p2p_recon.engine.evaluation import PartialMetrics
from p2p_recon.engine.fleet import Fleet, MessageBatch, Worker, call_all
from p2p_recon.engine.lockstep import Windows
from p2p_recon.engine.plan import GRACE_US, Plan
from p2p_recon.engine.wall_clock import WallStatus

Observer: TypeAlias = Callable[[int, list[PartialMetrics]], None]
"""Told the time, and the tallies that have come in since it was last called."""

_PROGRESS_STEPS = 500
_POLL_EVERY_S, _LOCKSTEP_POLL_EVERY_S = 0.1, 0.25
_LEAST_GRACE_S = 10


class Ending(NamedTuple):
    is_quiet: bool
    time_us: int
    worst_lag_us: int | None = None


def run_virtual(
    fleet: Fleet, plan: Plan, observe: Observer, lookahead_us: int, interval_s: float
) -> Ending | None:
    """Advance in windows so short that nothing sent in one can arrive in it.

    Idle time is skipped, and a Host is called only for the windows in which it has an event. Its
    batches wait until then, so that a window costs one call for each busy Host and no more.

    After `leg_s` real seconds it pauses and returns None, and then every message is with a Host.
    """
    windows, next_us = _windows(plan, lookahead_us), call_all(fleet, Worker.next_us)
    pause_at, is_paused = time.monotonic() + interval_s, False
    waiting: dict[int, list[MessageBatch]] = {}
    while (start_us := min(next_us)) <= plan.until_us and not is_paused:
        end_us = windows.end_us(start_us)
        busy = [host for host, time_us in enumerate(next_us) if time_us < end_us]
        left_s = pause_at - time.monotonic()
        reports = fleet.call(
            Worker.advance, {host: (end_us, waiting.pop(host, []), left_s) for host in busy}
        )
        is_paused = time.monotonic() >= pause_at
        for host, (time_us, _, _) in reports.items():
            next_us[host] = time_us
        for _, batches, tallies in reports.values():
            for host, arrival_us, batch in batches:
                waiting.setdefault(host, []).append(batch)
                next_us[host] = min(next_us[host], arrival_us)
            observe(int(start_us), tallies)
    if start_us == math.inf:
        return Ending(True, max(call_all(fleet, Worker.last_event_us)))
    fleet.call(Worker.advance, {host: (0, batches) for host, batches in waiting.items()})
    return Ending(False, plan.until_us) if start_us > plan.until_us else None


def run_lockstep(
    fleet: Fleet, plan: Plan, observe: Observer, lookahead_us: int, interval_s: float
) -> Ending | None:
    """The same windows, with Hosts that trade their messages directly. The driver only polls."""
    hosts, windows = range(len(fleet)), _windows(plan, lookahead_us)
    others = {host: [other for other in hosts if other != host] for host in hosts}
    fleet.call(
        Worker.prepare_lockstep, {host: (others[host], windows, interval_s) for host in hosts}
    )
    call_all(fleet, Worker.start_lockstep)
    while True:
        time.sleep(min(_LOCKSTEP_POLL_EVERY_S, interval_s))
        answers = call_all(fleet, Worker.poll_lockstep)
        start_us = min(start_us for start_us, _, _ in answers)
        observe(int(min(start_us, plan.until_us)), [one for *_, each in answers for one in each])
        if start_us == math.inf:
            return Ending(True, max(call_all(fleet, Worker.last_event_us)))
        if start_us > plan.until_us:
            return Ending(False, plan.until_us)
        if all(is_paused for _, is_paused, _ in answers):
            return None


def _windows(plan: Plan, lookahead_us: int) -> Windows:
    return Windows(min(lookahead_us, max(1, plan.until_us // _PROGRESS_STEPS)), plan.until_us)


def run_wall(fleet: Fleet, plan: Plan, observe: Observer) -> Ending:
    """Let the Hosts run by themselves, and poll until they are quiet or out of time."""
    runtime = plan.scenario.runtime
    deadline_us = math.inf if runtime.until_us is None else runtime.until_us
    call_all(fleet, Worker.prepare_wall, runtime.speed, deadline_us)
    call_all(fleet, Worker.start_wall)
    started = time.monotonic()

    def poll() -> tuple[int, list[WallStatus]]:
        time.sleep(_POLL_EVERY_S)
        answers = call_all(fleet, Worker.poll)
        clock_us = int((time.monotonic() - started) * runtime.speed * SECOND_US)
        observe(
            clock_us, [partial_metrics for _, tallies in answers for partial_metrics in tallies]
        )
        return clock_us, [status for status, _ in answers]

    statuses: list[WallStatus] = []
    while True:
        earlier, (clock_us, statuses) = statuses, poll()
        if statuses == earlier and _is_quiet(statuses):
            break
        if any(status.planned_left for status in statuses):
            continue
        if deadline_us == math.inf:
            # Counted from when the plan really ended: a high speed can leave Hosts behind.
            deadline_us = clock_us + max(GRACE_US, int(_LEAST_GRACE_S * runtime.speed * SECOND_US))
        if clock_us >= deadline_us:
            break
    call_all(fleet, Worker.stop_wall)
    while not _all_received(statuses := poll()[1]):
        pass
    is_quiet = _is_quiet(statuses)
    end_us = max(0 if is_quiet else int(deadline_us), *call_all(fleet, Worker.last_event_us))
    return Ending(is_quiet, end_us, max(status.worst_lag_us for status in statuses))


def _all_received(statuses: list[WallStatus]) -> bool:
    return sum(status.posted - status.received for status in statuses) == 0


def _is_quiet(statuses: list[WallStatus]) -> bool:
    return _all_received(statuses) and all(status.next_us == math.inf for status in statuses)
