"""Getting each version to every peer about once: announce it, and send it to those who fetch it.

Invariant: a peer says that it has a rank only if it can afford to send it, and reminds the
neighbour until that fetches it, passes, or has as much. A pass is never answered, so talk ends.
"""

from typing import Any

import xxhash

from p2p_recon.gossip.pacing import Retry
from p2p_recon.gossip.thrifty.fetching import Fetcher, is_worth_fetching
from p2p_recon.gossip.thrifty.holding import Block, Holding, Holdings
from p2p_recon.gossip.thrifty.neighbour import Neighbour
from p2p_recon.gossip.thrifty.slots import MARKS
from p2p_recon.gossip.thrifty.turn import Turn
from p2p_recon.gossip.wire import Kind

_WORTH_PUSHING = 0.1
"""The most that a push may be expected to waste, at the price of bytes, for a wholly new class."""
_SURELY_HUNGRY = 0.88
"""One push in vain takes a neighbour below this."""


class Spreader:
    __slots__ = ("_gives_up", "_holdings", "fetcher", "neighbours")

    def __init__(self, holdings: Holdings, *, gives_up: bool) -> None:
        """`gives_up` on a silent neighbour, which may have spent its budget."""
        self._holdings, self._gives_up = holdings, gives_up
        self.neighbours: dict[int, Neighbour] = {}
        self.fetcher = Fetcher(holdings, self.neighbours)

    def meet(self, address: int, links: int) -> None:
        held = {label for label, holding in self._holdings.items() if holding.rank}
        self.neighbours[address] = Neighbour(hunger=1 / max(1, links - 1), open=held)

    def part(self, address: int) -> None:
        del self.neighbours[address]
        for holding in self._holdings.values():
            if holding.parent == address:
                holding.parent = None  # It may come back without its memory, as our child.
        self.fetcher.forget(address)

    def digest(self) -> int:
        ranks = sorted((label, each.rank) for label, each in self._holdings.items() if each.rank)
        return xxhash.xxh32_intdigest(repr(ranks).encode())

    @property
    def has_work(self) -> bool:
        waited_for = (
            each.wants or (each.open and not self._is_hopeless(each.retry))
            for each in self.neighbours.values()
        )
        return bool(self.fetcher.pending) or any(waited_for)

    def _is_hopeless(self, retry: Retry) -> bool:
        return self._gives_up and retry.is_hopeless

    def on_hello(self, turn: Turn, sender: int, digest: int) -> None:
        """Peers that meet with the same ranks needn't list them."""
        neighbour = self.neighbours[sender]
        if digest == self.digest():
            for label, holding in self._holdings.items():
                neighbour.content[label] = neighbour.told[label] = holding.rank
        turn.classes |= neighbour.open

    def on_ranks(self, turn: Turn, sender: int, kind: Kind, rows: list[tuple[Any, ...]]) -> None:
        neighbour, is_answer = self.neighbours[sender], False
        for label, count, mark, *block in rows:
            rank = count * MARKS + mark
            ours = self._holdings[label].rank
            is_answer |= neighbour.content[label] < ours == neighbour.told[label]
            turn.classes.add(label)
            neighbour.open.add(label)
            neighbour.content[label] = max(neighbour.content[label], rank)
            if kind == Kind.FETCH:
                neighbour.wants[label] = rank
            elif kind != Kind.PASS:
                neighbour.offers[label] = max(neighbour.offers[label], rank)
                neighbour.wants.pop(label, None)
            if kind == Kind.REMIND:
                neighbour.told[label] = 0
            elif block and self.fetcher.receive(turn, sender, label, rank, Block(*block)):
                self.note_change(turn, label)
        if is_answer:
            neighbour.record_news(was_news=kind in (Kind.FETCH, Kind.PASS))

    def on_beat(self, turn: Turn) -> None:
        self.fetcher.ask_again(turn, gives_up=self._gives_up)
        for address, neighbour in self.neighbours.items():
            self._remind(turn, address, neighbour)
            turn.classes |= neighbour.open

    def note_change(self, turn: Turn, label: int) -> None:
        turn.changed.add(label)
        for neighbour in self.neighbours.values():
            neighbour.open.add(label)

    def tell(self, turn: Turn, label: int, *, is_ours: bool) -> None:
        """Say what each neighbour is owed. Nobody else can have a version that is ours."""
        holding = self._holdings[label]
        for address, neighbour in self.neighbours.items():
            if label not in neighbour.open:
                continue
            is_behind = _is_behind(turn, holding, neighbour.content[label])
            offer, can_send = neighbour.offers[label], turn.has_room_for(holding.size)
            if neighbour.told[label] < holding.rank and can_send:
                if is_behind:
                    self._announce(turn, address, label, is_ours)
                elif neighbour.told[label] < offer <= holding.rank:
                    kind = Kind.PASS if address == holding.parent else Kind.HAVE
                    turn.note(address, kind, label, holding.rank)
                neighbour.told[label] = holding.rank
                neighbour.just_told.add(label)
            if neighbour.told[label] < offer and not is_worth_fetching(turn, holding, offer):
                turn.note(address, Kind.PASS, label, offer)
                neighbour.told[label] = offer
            may_be_served = is_behind and (can_send or turn.pace.is_refilled)
            if neighbour.told[label] >= offer and not may_be_served:
                neighbour.open.discard(label)

    def _announce(self, turn: Turn, address: int, label: int, is_ours: bool) -> None:
        holding, neighbour = self._holdings[label], self.neighbours[address]
        if self._should_push(turn, neighbour, label, is_ours):
            turn.send_block(address, label, holding.last, holding.rank)
        else:
            turn.note(address, Kind.HAVE, label, holding.rank)
            turn.set_aside(neighbour.hunger * holding.size)

    def _should_push(self, turn: Turn, neighbour: Neighbour, label: int, is_ours: bool) -> bool:
        """A push saves a round trip, and is wasted if the neighbour has heard from another."""
        holding = self._holdings[label]
        has_base = max(neighbour.told[label], neighbour.content[label]) >= holding.base_rank
        if label not in turn.changed or not has_base or turn.pace.reluctance:
            return False
        if is_ours or neighbour.hunger >= _SURELY_HUNGRY:
            return True
        novelty = holding.last.slots.bit_count() / holding.count
        return (1 - neighbour.hunger) * turn.pace.price <= _WORTH_PUSHING * novelty

    def _remind(self, turn: Turn, address: int, neighbour: Neighbour) -> None:
        overdue = [
            label
            for label in sorted(neighbour.open - neighbour.just_told)
            if neighbour.content[label] < self._holdings[label].rank <= neighbour.told[label]
            and label not in neighbour.wants
            and turn.has_room_for(self._holdings[label].size)
        ]
        neighbour.just_told.clear()
        retry = neighbour.retry
        if overdue and not self._is_hopeless(retry) and retry.take_turn(turn.step, address):
            for label in overdue:
                turn.note(address, Kind.REMIND, label, self._holdings[label].rank)

    def serve(self, turn: Turn) -> None:
        """Those who have least come first. Under a rate, the rest wait until it has paid."""
        wants = (
            (rank, address, label)
            for address, neighbour in self.neighbours.items()
            for label, rank in neighbour.wants.items()
        )
        for rank, address, label in sorted(wants):
            holding, neighbour = self._holdings[label], self.neighbours[address]
            was_sent = neighbour.content[label] >= holding.rank
            if rank < holding.rank and not (was_sent and turn.step.is_sending(address)):
                if turn.has_room_for(holding.size):
                    turn.send_block(address, label, holding.block_for(rank), holding.rank)
                    neighbour.content[label] = max(neighbour.content[label], holding.rank)
                    neighbour.told[label] = max(neighbour.told[label], holding.rank)
                elif turn.pace.is_refilled:
                    continue
            del neighbour.wants[label]

    def state(self) -> list[Any]:
        neighbours = [[address, each.state()] for address, each in self.neighbours.items()]
        return [neighbours, self.fetcher.state()]

    def restore(self, state: list[Any]) -> None:
        self.neighbours.update((address, Neighbour.restored(each)) for address, each in state[0])
        self.fetcher.restore(state[1])


def _is_behind(turn: Turn, holding: Holding, rank: int) -> bool:
    """By enough for this peer to serve it."""
    if not rank or rank >= holding.rank:
        return rank < holding.rank
    return holding.count >= (1 + turn.pace.reluctance) * (rank // MARKS)
