"""What a protocol must keep to in a trial. Of a peer, the checker sees only its prototypes.

After every event, a peer counts no example twice, and none that no chain of delivered messages
could have brought it. In the end, the clients of each component agree on all that survived in it:
what they saw since they last lost their memory, and what they held when the last fault was over.
"""

from collections import Counter
from typing import TypeAlias

import networkx as nx
import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.campaign.trial import CLASSES, EXAMPLES
from p2p_recon.engine.agenda import MESSAGE, MISSION, STOP, Event
from p2p_recon.engine.host import Host
from p2p_recon.network.link import frame_defect
from p2p_recon.network.spans import FOREVER
from p2p_recon.planning.plan import Plan
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.results.references import TOLERANCE, on_classes

_PRESENT = 1e-4
"""The least weight in a mean that is an example, and not rounding."""

Rows: TypeAlias = set[int]


class BrokenPromiseError(AssertionError):
    pass


class Checker:
    def __init__(self, plan: Plan, host: Host, *, exact: bool) -> None:
        self._plan, self._host, self._is_exact = plan, host, exact
        self._within_reach = np.zeros((len(plan.links), CLASSES, EXAMPLES), dtype=np.bool_)
        self._rows_seen = {(at, client): rows for at, client, rows, _ in plan.missions}
        self._sightings: Counter[int] = Counter()
        self._remembered: dict[int, Rows] = {peer: set() for peer in plan.links}
        for time_us, client, rows, _ in plan.missions:
            self._sightings.update(rows.tolist())
            if time_us >= plan.outages.remembers_from_us(client, FOREVER):
                self._remembered[client].update(rows.tolist())
        self._survivors: list[tuple[list[int], Rows]] = []

    def after_event(self, event: Event) -> None:
        time_us, kind, source, _, peer, content = event
        within_reach = self._within_reach[peer]
        if kind == MISSION:
            within_reach.flat[self._rows_seen[time_us, peer]] = True
        elif kind == MESSAGE and not frame_defect(content, time_us):
            within_reach |= self._within_reach[source]
        elif kind == STOP and content:
            within_reach[:] = False
        held = self._host.seats[peer].prototypes()
        possible = within_reach[held.classes]
        if self._is_exact:
            is_present = held.means > _PRESENT
            if (is_present & ~possible).any():
                cause = "an example that no message could have brought it; do peers share state?"
                raise BrokenPromiseError(f"peer {peer} has {cause}")
            possible = is_present
            if not self._plan.protocol.delivers_everything:
                self._check_plain(peer, held)
        for label, count, most in zip(held.classes, held.counts, possible.sum(axis=1), strict=True):
            if count > most:
                raise BrokenPromiseError(
                    f"peer {peer} counts {count} examples of class {label}, "
                    f"but can have only {most} distinct ones"
                )

    @staticmethod
    def _check_plain(peer: int, held: Prototypes) -> None:
        """With no exact end to compare, every mean on the way must be that of its count."""
        weights = held.means * held.counts[:, None]
        if (np.minimum(np.abs(weights), np.abs(weights - 1)) > _PRESENT).any():
            cause = f"its examples weigh {np.round(weights, 4).tolist()}"
            raise BrokenPromiseError(f"peer {peer} has a mean that isn't plain: {cause}")

    def note_survivors(self) -> None:
        """Call once the last fault is over."""
        plan = self._plan
        if plan.wiring.graph.is_directed():
            return  # With no way back, a peer can't know what has arrived.
        lasting: nx.Graph[int] = nx.Graph()
        lasting.add_nodes_from(peer for peer, seat in self._host.seats.items() if seat.is_running)
        for source, links in plan.links.items():
            lasting.add_edges_from(
                (source, to) for to in links if links[to].uptime[-1][1] == FOREVER
            )
        for component in map(sorted, nx.connected_components(lasting)):
            # In a star, what a client has of others is only a copy of the aggregator's.
            keepers = component if plan.aggregator is None else [plan.aggregator]
            survived = self._seen_in(component).union(*map(self._rows_of, keepers))
            clients = [peer for peer in component if peer != plan.aggregator]
            self._survivors.append((clients, survived))

    def at_end(self) -> int:
        """Return the number of classes of which only the count could be exact."""
        only_counted = 0
        for clients, survived in self._survivors if self._is_exact else []:
            if not self._plan.protocol.delivers_everything:
                self._check_classes(clients, survived)
                continue
            for client in clients:
                self._check_counts(client, survived)
                if np.abs(self._means_of(client) - self._means_of(clients[0])).max() > TOLERANCE:
                    raise BrokenPromiseError(f"clients {clients[0]} and {client} end apart")
            only_counted += self._check_means(clients) if clients else 0
        return only_counted

    def _check_classes(self, clients: list[int], survived: Rows) -> None:
        for client in clients:
            known = self._host.seats[client].prototypes().classes.tolist()
            if missing := {row // EXAMPLES for row in survived}.difference(known):
                raise BrokenPromiseError(f"client {client} ends without class {min(missing)}")

    def _check_counts(self, client: int, survived: Rows) -> None:
        if missing := survived - self._rows_of(client):
            label, example = divmod(min(missing), EXAMPLES)
            raise BrokenPromiseError(
                f"client {client} ends without {len(missing)} of the {len(survived)} examples "
                f"that survived, such as example {example} of class {label}"
            )
        held = self._host.seats[client].prototypes()
        if (held.counts != (held.means > _PRESENT).sum(axis=1)).any():
            raise BrokenPromiseError(f"client {client} ends with counts that are too low")

    def _check_means(self, clients: list[int]) -> int:
        """An example may weigh more only if it was seen repeatedly, and no witness remembers it."""
        means, witnessed = self._means_of(clients[0]), self._seen_in(clients)
        uneven = 0
        for label, mean in enumerate(means):
            weights = mean[np.abs(mean) > TOLERANCE]
            if not len(weights) or np.abs(weights - 1 / len(weights)).max() <= TOLERANCE:
                continue
            heavy = (label * EXAMPLES + np.flatnonzero(mean > weights.min() + TOLERANCE)).tolist()
            is_mean = abs(weights.sum() - 1) <= TOLERANCE and weights.min() > 0
            if not is_mean or any(row in witnessed or self._sightings[row] < 2 for row in heavy):
                raise BrokenPromiseError(
                    f"client {clients[0]} ends with a wrong mean of class {label}: "
                    f"its examples weigh {np.round(weights, 4).tolist()}"
                )
            uneven += 1
        return uneven

    def _seen_in(self, peers: list[int]) -> Rows:
        return set().union(*(self._remembered[peer] for peer in peers))

    def _means_of(self, peer: int) -> Floats:
        return on_classes(self._host.seats[peer].prototypes(), np.arange(CLASSES))[0]

    def _rows_of(self, peer: int) -> Rows:
        return set(np.flatnonzero(self._means_of(peer) > _PRESENT).tolist())
