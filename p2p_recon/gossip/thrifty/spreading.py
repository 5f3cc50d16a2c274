"""Getting each version to every peer about once: announce it, and send it to those who fetch it.

Invariant: a peer says that it has a rank only if it can afford to send it, and reminds the
neighbour until that fetches it, passes, or has as much. A pass is never answered, so talk ends.
"""

from typing import Any

import xxhash

from p2p_recon.gossip.pacing import Retry
from p2p_recon.gossip.thrifty.fetching import Fetcher, is_worth_fetching
from p2p_recon.gossip.thrifty.holding import Holdings
from p2p_recon.gossip.thrifty.neighbour import Neighbour
from p2p_recon.gossip.thrifty.pace import Pace
from p2p_recon.gossip.thrifty.slots import MARKS, rank_from
from p2p_recon.gossip.thrifty.turn import Turn
from p2p_recon.gossip.thrifty.version import Block, Version
from p2p_recon.gossip.wire import Kind

_WORTH_PUSHING = 0.1
"""The most that a push may be expected to waste, at the price of bytes, for a wholly new class."""
_SURELY_HUNGRY = 0.88
"""One push in vain takes a neighbour below this."""


class Spreader:
    __slots__ = ("_classes", "_gives_up", "_holdings", "fetcher", "may_be_wanted", "neighbours")

    def __init__(self, holdings: Holdings, classes: int, *, gives_up: bool) -> None:
        """`gives_up` on a silent neighbour, which may have spent its budget."""
        self._holdings, self._classes, self._gives_up = holdings, classes, gives_up
        self.may_be_wanted = False
        """False only if no neighbour is waiting to be served."""
        self.neighbours: dict[int, Neighbour] = {}
        self.fetcher = Fetcher(holdings, self.neighbours)

    def meet(self, address: int, links: int) -> None:
        held = {label for label, holding in self._holdings.items() if holding.version.rank}
        offers, content, told = ([0] * self._classes for _ in range(3))
        self.neighbours[address] = Neighbour(1 / max(1, links - 1), offers, content, told, {}, held)

    def part(self, address: int) -> None:
        del self.neighbours[address]
        for holding in self._holdings.values():
            if holding.parent == address:
                holding.parent = None  # It may come back without its memory, as our child.
        self.fetcher.forget(address)

    def digest(self) -> int:
        ranks = ((label, each.version.rank) for label, each in self._holdings.items())
        return xxhash.xxh32_intdigest(repr(sorted(each for each in ranks if each[1])).encode())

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
                neighbour.content[label] = neighbour.told[label] = holding.version.rank
        turn.classes |= neighbour.open

    def on_ranks(self, turn: Turn, sender: int, message: tuple[Any, ...]) -> None:
        """The message is its kind, then rows of a class, a count, a mark and perhaps a block."""
        kind, neighbour, is_answer = message[0], self.neighbours[sender], False
        at, content, told = 1, neighbour.content, neighbour.told
        while at < len(message):
            label, rank = message[at], rank_from(message[at + 1], message[at + 2])
            at += 3
            holding = self._holdings[label]
            if content[label] < holding.version.rank == told[label]:
                is_answer = True
            turn.classes.add(label)
            neighbour.open.add(label)
            if content[label] < rank:
                content[label] = rank
            if kind == Kind.FETCH:
                neighbour.wants[label], self.may_be_wanted = rank, True
            elif kind != Kind.PASS:
                if neighbour.offers[label] < rank:
                    neighbour.offers[label] = rank
                if holding.best_offer < rank:
                    holding.best_offer = rank
                neighbour.wants.pop(label, None)
            if kind == Kind.BLOCK:
                block = Block(message[at], message[at + 1])
                at += 2
                if self.fetcher.receive(turn, sender, label, rank, block):
                    self.note_change(turn, label)
            elif kind == Kind.REMIND:
                told[label] = 0
        if is_answer:
            neighbour.record_news(kind == Kind.FETCH or kind == Kind.PASS)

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
        version, pace = holding.version, turn.pace
        rank = version.rank
        for address, neighbour in self.neighbours.items():
            if label not in neighbour.open:
                continue
            theirs, offer, told = neighbour.content[label], neighbour.offers[label], neighbour.told
            is_behind = theirs < rank and (
                not pace.reluctance or _is_far_behind(pace.reluctance, version, theirs)
            )
            can_send = (is_behind or told[label] < rank) and turn.has_room_for(version.size)
            if told[label] < rank and can_send:
                if is_behind:
                    self._announce(turn, address, label, version, is_ours)
                elif told[label] < offer <= rank:
                    kind = Kind.PASS if address == holding.parent else Kind.HAVE
                    turn.note(address, kind, label, rank)
                told[label] = rank
                neighbour.just_told.add(label)
            if told[label] < offer and not is_worth_fetching(turn, version, offer):
                turn.note(address, Kind.PASS, label, offer)
                told[label] = offer
            if told[label] >= offer and not (is_behind and (can_send or pace.is_refilled)):
                neighbour.open.discard(label)

    def _announce(
        self, turn: Turn, address: int, label: int, version: Version, is_ours: bool
    ) -> None:
        neighbour = self.neighbours[address]
        if label in turn.changed and _should_push(turn.pace, neighbour, label, version, is_ours):
            turn.send_block(address, label, version.last, version.rank)
        else:
            turn.note(address, Kind.HAVE, label, version.rank)
            if turn.pace.byte_us:
                turn.set_aside(neighbour.hunger * version.size)

    def _remind(self, turn: Turn, address: int, neighbour: Neighbour) -> None:
        labels = sorted(neighbour.open - neighbour.just_told)
        overdue = [
            (label, version.rank)
            for label, version in ((label, self._holdings[label].version) for label in labels)
            if neighbour.content[label] < version.rank <= neighbour.told[label]
            and label not in neighbour.wants
            and turn.has_room_for(version.size)
        ]
        neighbour.just_told.clear()
        retry = neighbour.retry
        if overdue and not self._is_hopeless(retry) and retry.take_turn(turn.step, address):
            for label, rank in overdue:
                turn.note(address, Kind.REMIND, label, rank)

    def serve(self, turn: Turn) -> None:
        """Those who have least come first. Under a rate, the rest wait until it has paid."""
        wants, self.may_be_wanted = [], False
        for address, neighbour in self.neighbours.items():
            if neighbour.wants:
                for label, rank in neighbour.wants.items():
                    wants.append((rank, address, label))
        wants.sort()
        for rank, address, label in wants:
            version, neighbour = self._holdings[label].version, self.neighbours[address]
            was_sent = neighbour.content[label] >= version.rank
            if rank < version.rank and not (was_sent and turn.step.is_sending(address)):
                if turn.has_room_for(version.size):
                    turn.send_block(address, label, version.block_for(rank), version.rank)
                    if not was_sent:
                        neighbour.content[label] = version.rank
                    if neighbour.told[label] < version.rank:
                        neighbour.told[label] = version.rank
                elif turn.pace.is_refilled:
                    self.may_be_wanted = True
                    continue
            del neighbour.wants[label]

    def state(self) -> list[Any]:
        neighbours = [[address, each.state()] for address, each in self.neighbours.items()]
        return [neighbours, self.fetcher.state()]

    def restore(self, state: list[Any]) -> None:
        self.neighbours.update((address, Neighbour.restored(each)) for address, each in state[0])
        self.fetcher.restore(state[1])
        self.may_be_wanted = True


def _should_push(
    pace: Pace, neighbour: Neighbour, label: int, version: Version, is_ours: bool
) -> bool:
    """A push saves a round trip, and is wasted if the neighbour has heard from another."""
    if not is_ours and neighbour.hunger < _SURELY_HUNGRY:
        novelty = version.last_count / version.count
        if (1 - neighbour.hunger) * pace.price > _WORTH_PUSHING * novelty:
            return False
    has_base = max(neighbour.told[label], neighbour.content[label]) >= version.base_rank
    return has_base and not pace.reluctance


def _is_far_behind(reluctance: float, version: Version, rank: int) -> bool:
    """By enough for a reluctant peer to serve it."""
    return not rank or version.count >= (1 + reluctance) * (rank // MARKS)
