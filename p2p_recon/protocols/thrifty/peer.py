"""The `thrifty` peer, and how it fetches and spreads versions. docs/thrifty.md explains it.

Invariants:
- A peer publishes once what it could add would grow the count by `growth`. Until then it hands that
  on to its parent, so examples meet where the version came from.
- Any peer may publish, so none has a role that another can't take over.
- A peer says that it has a rank only if it can afford to send it, and reminds the neighbour until
  that fetches it, passes, or has as much. A pass is never answered, so talk ends.
- A peer fetches a class from one neighbour at a time, and asks until the block comes.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BeforeValidator, Field, PlainSerializer

from p2p_recon.core.packets import EVERYONE
from p2p_recon.core.peer import Beat, Peer, PeerSetup, Retry, Step
from p2p_recon.core.plugins import Traits, option
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import format_duration, parse_duration
from p2p_recon.core.workload import Mission
from p2p_recon.protocols import wire
from p2p_recon.protocols.pacing import has_total
from p2p_recon.protocols.thrifty import matrix
from p2p_recon.protocols.thrifty.finish import LEDGER_BEAT, QUIET, Finisher
from p2p_recon.protocols.thrifty.outbox import HELD, Outbox
from p2p_recon.protocols.thrifty.pace import (
    BLOCK,
    BUNDLE,
    FETCH,
    GATHER,
    HAVE,
    HELLO,
    KINDS,
    MESSAGES,
    PASS,
    REMIND,
    Hello,
    Pace,
    Turn,
    pace_of,
    pace_without_budget,
)
from p2p_recon.protocols.thrifty.versions import (
    MARKS,
    MOST_SLOTS,
    SLOTS,
    Block,
    Holding,
    Holdings,
    Version,
    Versions,
    capacity_of,
    rank_from,
)

_FORGETTING = 0.15


@dataclass(slots=True)
class Neighbour:
    """This holds what a peer remembers of one neighbour, for the length of one contact."""

    news_rate: float
    """This is the recent share of our announcements that were news to the neighbour."""
    offers: list[int]
    """The neighbour can send us this rank of each class."""
    content: list[int]
    """This is the highest rank of each class that the neighbour has said it doesn't need."""
    told: list[int]
    """This is the highest rank of each class that we have said we don't need."""
    wants: dict[int, int] = field(default_factory=dict)
    """This maps each class that the neighbour is waiting for to the rank that it has."""
    open: set[int] = field(default_factory=set)
    """In these classes the neighbour may need our version, or waits for our answer."""
    just_told: set[int] = field(default_factory=set)
    """These classes were announced since our last beat, so it is too soon for a reminder."""
    retry: Retry = field(default_factory=Retry)

    def record_news(self, was_news: bool) -> None:
        self.news_rate += _FORGETTING * (was_news - self.news_rate)


_ALWAYS_WORTH_FETCHING = 0.1
"""This much growth is fetched whatever the budget, since its publisher could afford it."""
_SUPPLIERS_LOAD = 3
"""A supplier may be serving others too, so its answers may take so many times as long."""


@dataclass(slots=True)
class _Fetch:
    """This is a request for one class that hasn't been answered."""

    supplier: int
    retry: Retry


class Fetcher(Stateful):
    """This decides which offers a peer takes up, and from whom."""

    __slots__ = ("_holdings", "_neighbours", "outbox", "pending")
    pending: Saved[dict[int, _Fetch]]

    def __init__(self, holdings: Holdings, neighbours: dict[int, Neighbour]) -> None:
        self._holdings, self._neighbours = holdings, neighbours
        self.pending = {}
        self.outbox: Outbox | None = None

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
        """Request a class from the best offerer, or on a retry from the next neighbour."""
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
        if self.outbox:  # Both the request and its answer are held.
            fetch.retry.answer_due_us += 3 * self.outbox.hold_us(turn.step, label)
        if turn.pace.byte_us:
            fetch.retry.answer_due_us += int(size * turn.pace.byte_us)
        turn.note(fetch.supplier, FETCH, label, version.rank)

    def receive(self, turn: Turn, sender: int, label: int, rank: int, block: Block) -> bool:
        """Take in a fetched or pushed block, and say whether it changed the version."""
        holding, fetch = self._holdings[label], self.pending.get(label)
        was_fetched = fetch is not None and fetch.supplier == sender
        # A broadcast block that was meant for another peer may not build on this one's version.
        is_overheard = self.outbox and self.outbox.is_broadcast and not was_fetched
        if is_taken := not (is_overheard and holding.rank_after(block) != rank) and holding.take(
            block
        ):
            holding.parent = sender if holding.version.rank == rank else None
            self.pending.pop(label, None)
        else:
            turn.step.count_duplicate(block.size)
            if was_fetched and is_worth_fetching(turn, holding.version, rank):
                turn.note(sender, FETCH, label, 0)  # It overlaps ours: ask for the whole.
        if was_fetched:  # A supplier waits for no thanks.
            told, ours = self._neighbours[sender].told, holding.version.rank
            if told[label] < (shared := rank if rank < ours else ours):
                told[label] = shared
        return is_taken


def is_worth_fetching(turn: Turn, version: Version, rank: int) -> bool:
    """Say whether a rank gains enough to fetch, lest nearly equal rivals each sweep the fleet."""
    if rank <= version.rank or not version.rank:
        return rank > version.rank
    price, count = turn.pace.price, version.count
    if gain := rank // MARKS - count:
        return gain >= _ALWAYS_WORTH_FETCHING * count or gain >= price / 2 * count
    return version.last_count >= price * count


_WORTH_PUSHING = 0.1
"""A push of a wholly new class may be expected to waste at most this, at the price of bytes."""
_SURELY_NEWS = 0.88
"""One push in vain takes a neighbour's `news_rate` below this."""


class Spreader(Stateful):
    """This gets each version to every peer about once, by announcing it and serving fetches."""

    __slots__ = ("_classes", "_gives_up", "_holdings", "fetcher", "may_be_wanted", "neighbours")
    neighbours: Saved[dict[int, Neighbour]]
    fetcher: Saved[Fetcher]
    may_be_wanted: Saved[bool]
    """This is false only if no neighbour is waiting to be served."""

    def __init__(self, holdings: Holdings, classes: int, *, gives_up: bool) -> None:
        """Set up. With `gives_up`, drop a silent neighbour, which may have spent its budget."""
        self._holdings, self._classes, self._gives_up = holdings, classes, gives_up
        self.may_be_wanted, self.neighbours = False, {}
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
        """Compare digests, so that peers which meet with the same ranks needn't list them."""
        neighbour = self.neighbours[sender]
        if digest == self.digest():
            for label, holding in self._holdings.items():
                neighbour.content[label] = neighbour.told[label] = holding.version.rank
        turn.classes |= neighbour.open

    def on_ranks(self, turn: Turn, sender: int, message: tuple[Any, ...]) -> None:
        """Handle a message: its kind, then rows of a class, a count, a mark and perhaps a block."""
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
            if kind == FETCH:
                neighbour.wants[label], self.may_be_wanted = rank, True
            elif kind != PASS:
                if neighbour.offers[label] < rank:
                    neighbour.offers[label] = rank
                if holding.best_offer < rank:
                    holding.best_offer = rank
                neighbour.wants.pop(label, None)
            if kind == BLOCK:
                block = Block(message[at], message[at + 1])
                at += 2
                if self.fetcher.receive(turn, sender, label, rank, block):
                    self.note_change(turn, label)
            elif kind == REMIND:
                told[label] = 0
        if is_answer:
            neighbour.record_news(kind in (FETCH, PASS))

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
        """Tell each neighbour our news of a class. With `is_ours`, nobody else has the version."""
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
                    kind = PASS if address == holding.parent else HAVE
                    turn.note(address, kind, label, rank)
                told[label] = rank
                neighbour.just_told.add(label)
            if told[label] < offer and not is_worth_fetching(turn, version, offer):
                turn.note(address, PASS, label, offer)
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
            turn.note(address, HAVE, label, version.rank)
            if turn.pace.byte_us:
                turn.set_aside(neighbour.news_rate * version.size)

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
                turn.note(address, REMIND, label, rank)

    def serve(self, turn: Turn) -> None:
        """Answer requests, lowest rank first. Under a rate, the rest wait until it has paid."""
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


def _should_push(
    pace: Pace, neighbour: Neighbour, label: int, version: Version, is_ours: bool
) -> bool:
    """Decide whether to push, which saves a round trip but is wasted if another peer was first."""
    if not is_ours and neighbour.news_rate < _SURELY_NEWS:
        novelty = version.last_count / version.count
        if (1 - neighbour.news_rate) * pace.price > _WORTH_PUSHING * novelty:
            return False
    has_base = max(neighbour.told[label], neighbour.content[label]) >= version.base_rank
    return has_base and not pace.reluctance


def _is_far_behind(reluctance: float, version: Version, rank: int) -> bool:
    """Say whether a neighbour's rank is so far behind that even an overloaded peer serves it."""
    return not rank or version.count >= (1 + reluctance) * (rank // MARKS)


_STAGGER_BEATS = 16
_WITH_RANKS = HAVE, FETCH, BLOCK, PASS, REMIND
_Duration = Annotated[
    int, Field(gt=0), BeforeValidator(parse_duration), PlainSerializer(format_duration)
]


class ThriftyPeer(Peer):
    """This gathers the examples that a class's version lacks, and publishes them when they pay."""

    @dataclass(frozen=True)
    class Options:
        growth: float | Literal["auto"] = option("auto", key="gossip.growth")
        hold: Annotated[float, Field(ge=0, le=10)] | Literal["auto"] = option(
            "auto", "News of a class waits for company, for this share of the class's age."
        )
        slots: Annotated[int, Field(ge=SLOTS, le=MOST_SLOTS)] = option(
            SLOTS, "The most examples in a class's mean. More lose fewer, and take longer ids."
        )
        stagger: Annotated[float, Field(ge=0, le=1e6)] | Literal["auto"] = option(
            "auto",
            "For so many beats from the start, one client publishes each class and gathers it.",
        )
        exact_after: _Duration | None = option(
            None, "After this long with no mission or new version, finish exact, as `ledger` does."
        )

    traits = Traits(needs=("means",), gives=("scatter",))
    delivers_everything, ignores = False, ("exchange", "fanout")
    _holdings: Saved[dict[int, Holding]]
    _spreader: Saved[Spreader]
    _for_next_beat: Saved[set[int]]
    _bytes_sent: Saved[int]
    _bytes_received: Saved[int]
    _versions: Saved[int]
    _beat: Saved[Beat]
    _outbox: Saved[Outbox | None]
    finisher: Saved[Finisher | None]
    _sharer: Saved[matrix.MatrixSharer | None]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        (versions := setup.shared(Versions)).capacity = capacity_of(setup)
        self._holdings = holdings = Holdings(versions)
        self._spreader = Spreader(holdings, setup.classes, gives_up=has_total(setup))
        self._steady_pace = None if setup.budget else pace_without_budget(setup)
        self._for_next_beat = set()
        self._bytes_sent = self._bytes_received = self._versions = 0
        self._beat = Beat(setup)
        self._outbox = self._spreader.fetcher.outbox = Outbox.if_of_use(setup)
        if (beats := getattr(setup.options, "stagger", "auto")) == "auto":
            beats = _STAGGER_BEATS * setup.wants_scatter
        self._stagger_us = float(beats) * setup.every_us
        quiet_us = getattr(setup.options, "exact_after", None)
        self.finisher = Finisher(setup, holdings, quiet_us) if quiet_us else None
        self._sharer = matrix.MatrixSharer(setup, holdings) if setup.wants_scatter else None

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._spreader.meet(neighbour, len(step.links))
        if self._outbox:
            self._outbox.met_us = step.now_us
        if step.now_us:
            step.send(neighbour, MESSAGES.encode(Hello(self._spreader.digest())))
        self._for_next_beat.update(at for at, each in self._holdings.items() if each.unpublished)
        self._keep_talking(step)
        if self.finisher:
            self.finisher.run(self.finisher.ledger.on_link_up, step, neighbour)
        if self._sharer:
            self._sharer.on_link_up(step, neighbour)

    def on_link_down(self, step: Step, neighbour: int) -> None:
        self._spreader.part(neighbour)
        if self._outbox:
            self._outbox.forget(neighbour)
        self._keep_talking(step)
        if self.finisher:
            self.finisher.run(self.finisher.ledger.on_link_down, step, neighbour)
        if self._sharer:
            self._sharer.on_link_down(step, neighbour)

    def on_mission(self, step: Step, mission: Mission) -> None:
        turn, labels = self._begin(step), mission.classes.tolist()
        rows = zip(labels, mission.ids.tolist(), mission.embeddings, strict=True)
        for label, example, embedding in rows:
            self._holdings[label].see(example, embedding)
        turn.classes.update(labels)
        if self._sharer:
            self._sharer.on_mission()
        if self.finisher and labels:
            self.finisher.note_examples(step, labels)
        self._finish(turn, is_late=False)

    def on_timer(self, step: Step, tag: int) -> None:
        if self._outbox and tag == HELD:
            self._outbox.send_due(step, self._is_still_needed)
            self._count_sent(step)
            return
        if self.finisher and tag in (QUIET, LEDGER_BEAT):
            self.finisher.on_timer(step, tag)
            return
        if self._sharer and tag == matrix.MATRIX_BEAT:
            self._sharer.on_timer(step)
            return
        self._beat.fired()
        if self._outbox and not self._outbox.allows_a_beat(step):
            self._keep_talking(step)
            return
        turn = self._begin(step)
        turn.classes, self._for_next_beat = self._for_next_beat, set()
        has_told = self._outbox and any(at.just_told for at in self._spreader.neighbours.values())
        self._spreader.on_beat(turn)
        self._finish(turn, is_late=False)
        if self._outbox and (has_told or any(turn.rows())):
            self._outbox.await_answers(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message = wire.decode(payload)
        if self._steady_pace is None:
            hearers = len(step.links) if self.setup.packets.broadcast else 1
            self._bytes_received += self.setup.packets.cost(len(payload)) // hearers
        if self._sharer and message[0] in matrix.KINDS:
            self._sharer.on_message(step, sender, payload)
            return
        if self.finisher and message[0] not in KINDS:
            self.finisher.run(self.finisher.ledger.on_message, step, sender, payload)
            return
        self._spreader.neighbours[sender].retry.answered()
        turn = self._begin(step)
        self._read(turn, sender, message)
        self._finish(turn, is_late=turn.pace.reluctance > 0)

    def _read(self, turn: Turn, sender: int, message: tuple[Any, ...]) -> None:
        if message[0] in _WITH_RANKS:
            self._spreader.on_ranks(turn, sender, message)
        elif message[0] == GATHER:
            for label, slots, mean in zip(message[1::3], message[2::3], message[3::3], strict=True):
                if not self._holdings[label].take_into_pool(block := Block(slots, mean)):
                    turn.step.count_duplicate(block.size)
                turn.classes.add(label)
        elif message[0] == HELLO:
            self._spreader.on_hello(turn, sender, message[1])
        elif message[0] == BUNDLE:
            for to, part in zip(message[1::2], message[2::2], strict=True):
                if to in (EVERYONE, self.setup.address):
                    self._read(turn, sender, wire.decode(part))
                else:
                    turn.step.count_duplicate(len(part))
        else:
            raise wire.WireError("not a message of the thrifty protocol")

    def _is_still_needed(self, neighbour: int, kind: int, row: tuple[Any, ...]) -> bool:
        """Say whether a row that was held has been overtaken by nothing since."""
        if kind == FETCH:
            fetch = self._spreader.fetcher.pending.get(row[0])
            return fetch is not None and fetch.supplier == neighbour
        offer = self._spreader.neighbours[neighbour].offers[row[0]]
        return kind != BLOCK or offer < rank_from(row[1], row[2])

    def is_sound(self, payload: bytes) -> bool:
        if self.finisher and self.finisher.ledger.is_sound(payload):
            return True
        if self._sharer and matrix.MESSAGES.is_sound(payload, self.setup):
            return True
        return MESSAGES.is_sound(payload, self.setup)

    def _begin(self, step: Step) -> Turn:
        if self._steady_pace is not None:
            return Turn(step, self._steady_pace)
        traffic = self._bytes_sent, self._bytes_received
        turn = Turn(step, pace_of(self.setup, step, *traffic, len(self._holdings)))
        if self._outbox:
            turn.set_aside(self._outbox.size)
        if self._sharer:
            turn.set_aside(self._sharer.reserve(step))
        return turn

    def _finish(self, turn: Turn, *, is_late: bool) -> None:
        """Act on the touched classes, smallest first. With `is_late`, news waits for the beat."""
        spreader, fetcher = self._spreader, self._spreader.fetcher
        if spreader.may_be_wanted:
            spreader.serve(turn)
        labels = turn.classes
        for label in sorted(labels, key=self._urgency) if len(labels) > 1 else labels:
            holding, is_ours = self._holdings[label], False
            if holding.best_offer > holding.version.rank and label not in fetcher.pending:
                fetcher.ask(turn, label)
            if (holding.own_slots or holding.pool_slots) and label not in fetcher.pending:
                is_ours = self._contribute(turn, label)
            if is_late and not is_ours:
                self._for_next_beat.add(label)
            else:
                spreader.tell(turn, label, is_ours=is_ours)
        if self._outbox:
            self._outbox.hold(turn, self._is_still_needed)
        else:
            turn.end()
        if self.finisher and turn.changed:
            self.finisher.note_news(turn.step)
        if self._steady_pace is None:
            self._count_sent(turn.step)
        if self._sharer and turn.changed:
            self._sharer.on_counts(turn.step)
        if not self._beat.is_set:
            self._keep_talking(turn.step)

    def _count_sent(self, step: Step) -> None:
        self._bytes_sent += sum(self.setup.packets.cost(len(each[1])) for each in step.messages)

    def _urgency(self, label: int) -> tuple[int, int]:
        return self._holdings[label].version.rank, label

    def _contribute(self, turn: Turn, label: int) -> bool:
        """Publish what the version lacks, or hand it on. Say whether there is a new version."""
        holding = self._holdings[label]
        if not (unpublished := holding.unpublished):
            return False
        if not turn.has_room_for(holding.version.codec.size):
            if turn.pace.is_refilled:
                self._for_next_beat.add(label)
            return False
        count = holding.version.count
        if self._stagger_us and self._is_early(turn.step, label, holding):
            self._for_next_beat.add(label)
        elif not count or unpublished.bit_count() >= turn.pace.growth * count:
            holding.publish()
            self._versions += 1
            self._spreader.note_change(turn, label)
            return True
        parent = holding.parent
        if parent is None or parent not in turn.step.links or not turn.pace.gathers:
            return False
        if block := holding.hand_on():
            turn.send_to_gather(parent, label, block)
        return False

    def _is_early(self, step: Step, label: int, holding: Holding) -> bool:
        """Say whether publishing must wait, at the start of a run in which clients stagger.

        In the first half, a client is first with a class by a chance in proportion to its examples.
        Those times are logarithmic, so it is well ahead of the second however many have the class.
        It gathers until three quarters of the time, and nobody else publishes before the end.
        """
        if (share := step.now_us / self._stagger_us) >= 1 or holding.version.count:
            return share < (0.75 if holding.parent is None else 1)
        draw = 1 - Stream(self.setup.seed, "stagger", self.setup.address, label).uniform()
        return 2 * share < 1 - math.log(holding.unpublished.bit_count() / draw, MOST_SLOTS)

    def _keep_talking(self, step: Step) -> None:
        if not self._beat.is_set and (self._for_next_beat or self._spreader.has_work):
            self._beat.request(step)

    def prototypes(self) -> Prototypes:
        holdings = self._holdings.items()
        rows = {at: each.row() for at, each in holdings if each.version.count or each.own_slots}
        table = Prototypes.of_rows(rows, self.setup.dimension)
        if self._sharer:
            table = replace(table, scatter=self._sharer.scatter())
        return self.finisher.improved(table) if self.finisher else table

    def known_classes(self) -> list[int]:
        known = [at for at, each in self._holdings.items() if each.version.count or each.own_slots]
        return [*known, *self.finisher.ledger.known_classes()] if self.finisher else known

    def counters(self) -> dict[str, int]:
        return {"versions": self._versions}
