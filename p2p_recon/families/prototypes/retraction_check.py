"""The fault check for prototypes, with retractions and `gossip.forget_after` among its events.

It works out what counts from the missions and the scenario, with none of a peer's or a reference's
code. A set of sightings is a number, with a bit for each. docs/own-protocol.md has the demands.

It makes three excuses, and counts each:
- Nobody can take a mean apart. So if an example is withdrawn, and the client that saw it is gone or
  has lost its memory, the rest of that class in that mission may be lost too.
- A retraction binds a component only if one of its peers has known of it.
- A star's clients may keep what expired after their aggregator's last event, and the plan's.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, reduce
from operator import and_, or_
from typing import Any, NamedTuple

from p2p_recon.core.retraction import Retraction
from p2p_recon.engine.events import MESSAGE, MISSION, RETRACTION, STOP, TIMER, Event
from p2p_recon.engine.host import Host
from p2p_recon.engine.plan import Plan
from p2p_recon.families.fault_check import InvariantError, lasting_components
from p2p_recon.families.fault_scenarios import EXAMPLES, UNIT_VECTORS, draw_retractions
from p2p_recon.families.prototypes.fault_check import Checker, PrototypeCheck, Rows
from p2p_recon.network.link import frame_defect

_NUMBER_OF = {each: number for number, each in enumerate(UNIT_VECTORS.ids[:EXAMPLES].tolist())}


class Sighting(NamedTuple):
    client: int
    time_us: int
    label: int
    id: int

    @property
    def row(self) -> int:
        return self.label * EXAMPLES + _NUMBER_OF[self.id]


class _Memory:
    """This is what has happened to a peer since it last lost its memory."""

    def __init__(self) -> None:
        self.seen = self.within_reach = self.known_void = 0
        self.retractions_within_reach: set[Retraction] = set()
        self.rows: Rows = set()
        self.held: set[tuple[int, int]] = set()
        """It has held each of these examples, by way of one of the sightings beside it."""


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def _named(row: int) -> str:
    return f"example {row % EXAMPLES} of class {row // EXAMPLES}"


class RetractionChecker(Checker):
    def __init__(self, plan: Plan, host: Host, *, exact: bool) -> None:
        super().__init__(plan, host, exact=exact)
        self._all = [
            Sighting(client, mission.time_us, label, each)
            for client, slot in host.slots.items()
            for mission in slot.spec.missions
            for label, each in zip(mission.classes.tolist(), mission.ids.tolist(), strict=True)
        ]
        self._of_row: dict[int, int] = defaultdict(int)
        batches: dict[tuple[int, ...], int] = defaultdict(int)
        for bit, each in enumerate(self._all):
            self._of_row[each.row] |= 1 << bit
            batches[each[:3]] |= 1 << bit
        self._batches = list(batches.values())
        self._sightings = Counter(each.row for each in self._all)
        self._voided = cache(self._voided_by)
        self._memories: dict[int, _Memory] = defaultdict(_Memory)
        self._now_us = self._revised_us = plan.last_planned_us

    def _where(self, test: Callable[[Sighting], bool]) -> int:
        return _union(1 << bit for bit, each in enumerate(self._all) if test(each))

    def _voided_by(self, retraction: Retraction) -> int:
        time_us, client, ids = retraction
        return self._where(
            lambda it: it.time_us <= time_us and (it.client == client or it.id in ids)
        )

    def _aged(self, now_us: int) -> int:
        age_us = self._plan.scenario.gossip.forget_after_us
        return self._where(lambda each: now_us - each.time_us >= age_us) if age_us else 0

    def _rows(self, sightings: int) -> Rows:
        return {row for row, mask in self._of_row.items() if mask & sightings}

    def _with_batches(self, sightings: int) -> int:
        return _union(batch for batch in self._batches if batch & sightings)

    def _is_copy(self, peer: int) -> bool:
        """Say whether a peer holds only a copy of an aggregator's table."""
        return self._plan.aggregator not in (None, peer)

    def after_event(self, event: Event) -> None:
        time_us, kind, source, _, peer, content = event
        slot, memory = self._slots[peer], self._memories[peer]
        is_delivered = kind == MESSAGE and not frame_defect(content, time_us)
        if kind == MISSION:
            memory.seen |= self._where(lambda each: each[:2] == (peer, time_us))
            memory.within_reach |= memory.seen
        elif kind == RETRACTION:
            _, retraction = slot.spec.retractions[content]
            memory.known_void |= self._voided(retraction)
            memory.retractions_within_reach.add(retraction)
        elif is_delivered:
            memory.within_reach |= self._memories[source].within_reach
            memory.retractions_within_reach |= self._memories[source].retractions_within_reach
        elif kind == STOP and content:
            memory = self._memories[peer] = _Memory()
        self._now_us = max(self._now_us, time_us)
        if peer == self._plan.aggregator and (is_delivered or kind == TIMER):
            self._revised_us = max(self._revised_us, time_us)
        slot.expire(time_us)
        self._check_held(peer, time_us, is_delivered)

    def _check_held(self, peer: int, now_us: int, has_heard: bool) -> None:
        memory, rows, aged = self._memories[peer], self._rows_of(peer), self._aged(now_us)
        if has_heard and self._is_exact and not self._is_copy(peer):
            for row in memory.rows - rows:
                self._infer_from_loss(memory, self._of_row[row], aged)
        unwithdrawn = memory.within_reach & ~memory.known_void
        if invented := rows - self._rows(memory.within_reach):
            cause = "which no message could have brought it; do peers share state?"
            raise InvariantError(f"peer {peer} has {_named(min(invented))}, {cause}")
        if withdrawn := rows - self._rows(unwithdrawn):
            cause = "though it has known of its withdrawal"
            raise InvariantError(f"peer {peer} has {_named(min(withdrawn))}, {cause}")
        expired = rows - self._rows(unwithdrawn & ~aged)
        if self._is_copy(peer):  # A copy may lag, but not until all of a class is too old.
            young = {row // EXAMPLES for row in rows & self._rows(memory.within_reach & ~aged)}
            expired = {row for row in expired if row // EXAMPLES not in young}
        if expired:
            raise InvariantError(f"peer {peer} has {_named(min(expired))}, which has expired")
        self._within_reach[peer] = False
        self._within_reach[peer].flat[list(self._rows(unwithdrawn))] = True
        self._check_table(peer)
        possible = unwithdrawn & ~aged
        memory.held |= {(row, self._of_row[row] & possible) for row in rows - memory.rows}
        memory.rows = rows

    def _infer_from_loss(self, memory: _Memory, sightings: int, aged: int) -> None:
        """A peer that drops a young example knows of one of the retractions that explain it."""
        if not sightings & memory.within_reach & aged:
            suspects = self._with_batches(sightings & memory.within_reach)
            voided = map(self._voided, memory.retractions_within_reach)
            if causes := [each for each in voided if each & suspects]:
                memory.known_void |= reduce(and_, causes)

    def note_survivors(self) -> None:
        """Leave this to the end, since what survives depends on when that is."""

    def at_end(self) -> Counter[str]:
        plan, met = self._plan, Counter[str]()
        facts = [fact for each in plan.retractions for fact in each.facts()]
        withdrawn, aged = _union(map(self._voided, facts)), self._aged(self._now_us)
        broken = self._with_batches(_union(self._voided(each) for each in facts if each.ids))
        alive, self._survivors = ~(withdrawn | aged), []
        for slot in self._slots.values():
            slot.expire(self._now_us)
        for component in lasting_components(plan, self._slots):
            clients = [peer for peer in component if peer != plan.aggregator]
            memories = [self._memories[peer] for peer in component]
            remembered = _union(each.seen for each in memories)
            for client in clients:
                self._remembered[client] = self._rows(self._memories[client].seen & alive)
            due, excused = self._rows(remembered & alive), set[int]()
            for peer in (peer for peer in component if not self._is_copy(peer)):
                for row, sightings in self._memories[peer].held:
                    if not sightings & ~alive:
                        (excused if sightings & broken & ~remembered else due).add(row)
            self._survivors.append((clients, due))
            if clients and self._is_exact:
                known_void = _union(each.known_void for each in memories)
                met.update(self._check_void(component, known_void, withdrawn))
                lost = excused - due - self._rows_of(clients[0])
                met["examples lost with a batch whose client forgot it"] += len(lost)
                met["examples that had to survive"] += len(due)
        met["examples that had to go"] += len(self._rows(~alive) - self._rows(alive))
        met["seeds with expiry"] += bool(aged)
        for each in plan.retractions:
            kind = "clients" if each.clients else "examples" if each.label is None else "labels"
            met[f"retractions of {kind}"] += 1
        met.update(super().at_end())
        return met

    def _check_void(self, component: list[int], known_void: int, withdrawn: int) -> Counter[str]:
        aged, unheard, late = self._aged(self._now_us), set(), set()
        for peer in component:
            rows = self._rows_of(peer)
            too_old = self._aged(self._revised_us) if self._is_copy(peer) else aged
            if void := rows - self._rows(~(known_void | too_old)):
                raise InvariantError(f"peer {peer} ends with {_named(min(void))}, which is void")
            unheard |= rows - self._rows(~(withdrawn | too_old))
            late |= rows - self._rows(~(withdrawn | aged)) - unheard
        return Counter(
            {
                "examples kept where their retraction never came": len(unheard),
                "examples kept that expired after the aggregator's last event": len(late),
            }
        )


class RetractionCheck(PrototypeCheck):
    checker = RetractionChecker

    def scenario(self, seed: int) -> dict[str, Any]:
        return draw_retractions(super().scenario(seed))
