"""Getting each version to every peer about once: announce it, and send it to those who fetch it.

Invariants:
- A peer says that it has a rank only if it can afford to send it, and reminds the neighbour until
  that fetches it, passes, or has as much. A pass is never answered. So the fleet falls silent.
- A peer fetches a class from one neighbour at a time, and asks until the block comes.
"""

from dataclasses import astuple, dataclass
from typing import Any

import xxhash

from p2p_recon.gossip.pacing import Retry
from p2p_recon.gossip.thrifty.holding import Block, Holding, Holdings
from p2p_recon.gossip.thrifty.neighbour import Neighbour
from p2p_recon.gossip.thrifty.slots import MARKS
from p2p_recon.gossip.thrifty.turn import Turn
from p2p_recon.gossip.wire import Kind

_ALWAYS_WORTH_FETCHING = 0.1
"""A growth that is fetched whatever the budget, since its publisher could afford it."""
_WORTH_PUSHING = 0.1
_SURELY_HUNGRY = 0.88


@dataclass(slots=True)
class _Fetch:
    supplier: int
    retry: Retry


class Spreader:
    __slots__ = ("_fetches", "_gives_up", "_holdings", "neighbours")

    def __init__(self, holdings: Holdings, *, gives_up: bool) -> None:
        """`gives_up` on a silent neighbour, which may have spent its budget."""
        self._holdings, self._gives_up = holdings, gives_up
        self.neighbours: dict[int, Neighbour] = {}
        self._fetches: dict[int, _Fetch] = {}

    def meet(self, address: int, links: int) -> None:
        held = {label for label, holding in self._holdings.items() if holding.rank}
        self.neighbours[address] = Neighbour(hunger=1 / max(1, links - 1), open=held)

    def part(self, address: int) -> None:
        del self.neighbours[address]
        for holding in self._holdings.values():
            if holding.parent == address:
                holding.parent = None  # It may come back without its memory, as our child.
        self._fetches = {at: each for at, each in self._fetches.items() if each.supplier != address}

    def digest(self) -> int:
        ranks = sorted((label, each.rank) for label, each in self._holdings.items() if each.rank)
        return xxhash.xxh32_intdigest(repr(ranks).encode())

    def is_fetching(self, label: int) -> bool:
        return label in self._fetches

    @property
    def has_work(self) -> bool:
        waited_for = (
            each.wants or (each.open and not self._is_hopeless(each.retry))
            for each in self.neighbours.values()
        )
        return bool(self._fetches) or any(waited_for)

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
            elif kind == Kind.BLOCK:
                self._receive(turn, sender, label, rank, Block(*block))
        if is_answer:
            neighbour.record_news(was_news=kind in (Kind.FETCH, Kind.PASS))

    def on_beat(self, turn: Turn) -> None:
        for label, fetch in list(self._fetches.items()):
            turn.classes.add(label)
            if self._is_hopeless(fetch.retry):
                del self._fetches[label]
                for neighbour in self.neighbours.values():
                    del neighbour.offers[label]
            elif fetch.retry.take_turn(turn.step, fetch.supplier):
                self._ask(turn, label)
        for address, neighbour in self.neighbours.items():
            self._remind(turn, address, neighbour)
            turn.classes |= neighbour.open

    def note_change(self, turn: Turn, label: int) -> None:
        turn.changed.add(label)
        for neighbour in self.neighbours.values():
            neighbour.open.add(label)

    def fetch_if_behind(self, turn: Turn, label: int) -> None:
        if label not in self._fetches:
            self._ask(turn, label)

    def tell(self, turn: Turn, label: int, *, is_ours: bool) -> None:
        """Say what each neighbour is owed. Nobody else can have a version that is ours."""
        holding = self._holdings[label]
        for address, neighbour in self.neighbours.items():
            if label not in neighbour.open:
                continue
            offer, content = neighbour.offers[label], neighbour.content[label]
            is_behind = content < holding.rank and (
                not content or holding.count >= (1 + turn.pace.reluctance) * (content // MARKS)
            )
            can_send = turn.has_room_for(holding.size)
            if neighbour.told[label] < holding.rank and can_send:
                if is_behind and self._should_push(turn, neighbour, label, is_ours):
                    turn.send_block(address, label, holding.last, holding.rank)
                elif is_behind or neighbour.told[label] < offer <= holding.rank:
                    is_thanks = address == holding.parent and not is_behind
                    turn.note(address, Kind.PASS if is_thanks else Kind.HAVE, label, holding.rank)
                    if is_behind:
                        turn.set_aside(neighbour.hunger * holding.size)
                neighbour.told[label] = holding.rank
                neighbour.just_told.add(label)
            if neighbour.told[label] < offer and not _is_worth_fetching(turn, holding, offer):
                turn.note(address, Kind.PASS, label, offer)
                neighbour.told[label] = offer
            if neighbour.told[label] >= offer and not (
                is_behind and (can_send or turn.pace.is_refilled)
            ):
                neighbour.open.discard(label)

    def _should_push(self, turn: Turn, neighbour: Neighbour, label: int, is_ours: bool) -> bool:
        """A push saves a round trip, and is wasted if the neighbour has heard from another."""
        holding = self._holdings[label]
        has_base = max(neighbour.told[label], neighbour.content[label]) >= holding.base_rank
        if label not in turn.changed or not has_base:
            return False
        if turn.pace.reluctance:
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

    def _ask(self, turn: Turn, label: int) -> None:
        """The best offer first, and on a retry the next neighbour in turn."""
        holding, fetch = self._holdings[label], self._fetches.pop(label, None)
        offers = {
            address: neighbour.offers[label]
            for address, neighbour in self.neighbours.items()
            if _is_worth_fetching(turn, holding, neighbour.offers[label])
        }
        if not offers:
            return
        if fetch is None:
            fetch = _Fetch(max(offers, key=offers.__getitem__), Retry())
        else:
            fetch.supplier = min((at for at in offers if at > fetch.supplier), default=min(offers))
        self._fetches[label] = fetch
        queued = sum(each.supplier == fetch.supplier for each in self._fetches.values())
        # The supplier may be serving others, and other classes that it has since heard of.
        size = 3 * queued * holding.codec.size
        fetch.retry.expect_answer(turn.step, fetch.supplier, size)
        fetch.retry.answer_due_us += int(size * turn.pace.byte_us)
        turn.note(fetch.supplier, Kind.FETCH, label, holding.rank)

    def serve(self, turn: Turn) -> None:
        """Those who have least come first. Under a rate, the rest wait until it has paid."""
        wants = (
            (rank, address, label)
            for address, neighbour in self.neighbours.items()
            for label, rank in neighbour.wants.items()
        )
        for rank, address, label in sorted(wants):
            holding, neighbour = self._holdings[label], self.neighbours[address]
            is_on_its_way = neighbour.content[label] >= holding.rank and turn.step.is_sending(
                address
            )
            if rank < holding.rank and not is_on_its_way:
                if turn.has_room_for(holding.size):
                    turn.send_block(address, label, holding.block_for(rank), holding.rank)
                    neighbour.content[label] = max(neighbour.content[label], holding.rank)
                    neighbour.told[label] = max(neighbour.told[label], holding.rank)
                elif turn.pace.is_refilled:
                    continue
            del neighbour.wants[label]

    def _receive(self, turn: Turn, sender: int, label: int, rank: int, block: Block) -> None:
        holding, fetch = self._holdings[label], self._fetches.get(label)
        was_fetched = fetch is not None and fetch.supplier == sender
        if holding.take(block):
            holding.parent = sender if holding.rank == rank else None
            self._fetches.pop(label, None)
            self.note_change(turn, label)
        else:
            turn.step.count_duplicate(block.size)
            if was_fetched and _is_worth_fetching(turn, holding, rank):
                turn.note(sender, Kind.FETCH, label, 0)  # It overlaps ours: ask for the whole.
        if was_fetched:
            told = self.neighbours[sender].told
            told[label] = max(told[label], min(rank, holding.rank))

    def state(self) -> list[Any]:
        neighbours = [[address, each.state()] for address, each in self.neighbours.items()]
        return [neighbours, [[label, *astuple(each)] for label, each in self._fetches.items()]]

    def restore(self, state: list[Any]) -> None:
        self.neighbours = {address: Neighbour.restored(each) for address, each in state[0]}
        self._fetches = {label: _Fetch(at, Retry(*retry)) for label, at, retry in state[1]}


def _is_worth_fetching(turn: Turn, holding: Holding, rank: int) -> bool:
    """Without a threshold, rivals that differ by an example or two would each sweep the fleet."""
    if rank <= holding.rank or not holding.rank:
        return rank > holding.rank
    if gain := rank // MARKS - holding.count:
        return gain >= min(turn.pace.price / 2, _ALWAYS_WORTH_FETCHING) * holding.count
    return holding.last.slots.bit_count() >= turn.pace.price * holding.count
