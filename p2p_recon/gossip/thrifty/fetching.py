"""The receiving side of spreading: which offers a peer takes up, and from whom.

Invariant: a peer fetches a class from one neighbour at a time, and asks until the block comes.
"""

from dataclasses import astuple, dataclass
from typing import Any

from p2p_recon.gossip.pacing import Retry
from p2p_recon.gossip.thrifty.holding import Holdings
from p2p_recon.gossip.thrifty.neighbour import Neighbour
from p2p_recon.gossip.thrifty.slots import MARKS
from p2p_recon.gossip.thrifty.turn import Turn
from p2p_recon.gossip.thrifty.version import Block, Version
from p2p_recon.gossip.wire import Kind

_ALWAYS_WORTH_FETCHING = 0.1
"""A growth that is fetched whatever the budget, since its publisher could afford it."""
_SUPPLIERS_LOAD = 3
"""A supplier may be serving others too, so its answers may take so many times as long."""


@dataclass(slots=True)
class _Fetch:
    supplier: int
    retry: Retry


class Fetcher:
    __slots__ = ("_holdings", "_neighbours", "pending")

    def __init__(self, holdings: Holdings, neighbours: dict[int, Neighbour]) -> None:
        self._holdings, self._neighbours = holdings, neighbours
        self.pending: dict[int, _Fetch] = {}
        """By class."""

    def forget(self, supplier: int) -> None:
        self.pending = {at: each for at, each in self.pending.items() if each.supplier != supplier}

    def ask_again(self, turn: Turn, *, gives_up: bool) -> None:
        for label, fetch in list(self.pending.items()):
            turn.classes.add(label)
            if gives_up and fetch.retry.is_hopeless:
                del self.pending[label]
                for neighbour in self._neighbours.values():
                    neighbour.offers[label] = 0
            elif fetch.retry.take_turn(turn.step, fetch.supplier):
                self.ask(turn, label)

    def ask(self, turn: Turn, label: int) -> None:
        """The best offer first, and on a retry the next neighbour in turn."""
        version, fetch = self._holdings[label].version, self.pending.pop(label, None)
        offers = {}
        for address, neighbour in self._neighbours.items():
            offer = neighbour.offers[label]
            if offer > version.rank and is_worth_fetching(turn, version, offer):
                offers[address] = offer
        if not offers:
            return
        if fetch is None:
            fetch = _Fetch(max(offers, key=offers.__getitem__), Retry())
        else:
            fetch.supplier = min((at for at in offers if at > fetch.supplier), default=min(offers))
        self.pending[label] = fetch
        size = 0
        for each in self.pending.values():
            if each.supplier == fetch.supplier:
                size += _SUPPLIERS_LOAD * version.codec.size
        fetch.retry.expect_answer(turn.step, fetch.supplier, size)
        if turn.pace.byte_us:
            fetch.retry.answer_due_us += int(size * turn.pace.byte_us)
        turn.note(fetch.supplier, Kind.FETCH, label, version.rank)

    def receive(self, turn: Turn, sender: int, label: int, rank: int, block: Block) -> bool:
        """Fetched or pushed. True if it changed the version."""
        holding, fetch = self._holdings[label], self.pending.get(label)
        was_fetched = fetch is not None and fetch.supplier == sender
        if is_taken := holding.take(block):
            holding.parent = sender if holding.version.rank == rank else None
            self.pending.pop(label, None)
        else:
            turn.step.count_duplicate(block.size)
            if was_fetched and is_worth_fetching(turn, holding.version, rank):
                turn.note(sender, Kind.FETCH, label, 0)  # It overlaps ours: ask for the whole.
        if was_fetched:  # A supplier waits for no thanks.
            told, ours = self._neighbours[sender].told, holding.version.rank
            if told[label] < (shared := rank if rank < ours else ours):
                told[label] = shared
        return is_taken

    def state(self) -> list[Any]:
        return [[label, *astuple(each)] for label, each in self.pending.items()]

    def restore(self, state: list[Any]) -> None:
        self.pending = {label: _Fetch(supplier, Retry(*retry)) for label, supplier, retry in state}


def is_worth_fetching(turn: Turn, version: Version, rank: int) -> bool:
    """Without a threshold, rivals that differ by an example or two would each sweep the fleet."""
    if rank <= version.rank or not version.rank:
        return rank > version.rank
    price, count = turn.pace.price, version.count
    if gain := rank // MARKS - count:
        return gain >= _ALWAYS_WORTH_FETCHING * count or gain >= price / 2 * count
    return version.last_count >= price * count
