"""The aggregator of `central` on a revisable log, and the messages of that star.

Invariants:
- A batch that shares an example with another is taken only after its origin's single of that
  example, which lasts as long. So every mean is plain at every moment.
- A withdrawal revises the table at once, so no table that is held or sent has what it voids.
- A client that has dropped its table is sent a whole one, revised after its withdrawals came.
- Expiry alone sets no timer beyond the plan's last event. From shortly before that, the table says
  what will expire while the run may still be settling.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from p2p_recon.core import messages as wire
from p2p_recon.core.messages import Label, Messages, Number, PackedIds
from p2p_recon.core.peer import PATIENCE, PeerSetup, Step
from p2p_recon.core.state import Saved
from p2p_recon.families.prototypes.central import UNGREETED, MergedAck
from p2p_recon.families.prototypes.entries import pack_keys
from p2p_recon.families.prototypes.revisable.entries import Body, Entry
from p2p_recon.families.prototypes.revisable.log import RevisableLog
from p2p_recon.families.prototypes.revisable.outlook import (
    NEVER,
    Marks,
    Outlook,
    Piece,
    Stage,
    Staged,
    end_us,
    marks_of,
    pieces_of,
)
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.families.star import Parcel, Publisher, Subscription

_EXPIRY = 1
"""The timer with this tag fires when the table has aged."""
_MATRIX_BEATS = 5
"""A scatter matrix is dear, so it is published at most once in so many beats."""


class Upload(NamedTuple):
    incarnation: Number
    drops: Number
    """The client has dropped its table so many times."""
    bodies: tuple[Body, ...]


class Shared(NamedTuple):
    """Another batch has these examples, so the uploaded one waits for their singles."""

    label: Label
    ids: PackedIds


class Receipt(NamedTuple):
    incarnation: Number
    drops: Number
    whole_from: Number
    """Revisions from this one on follow all that made the client drop its table."""
    keys: PackedIds
    shared: tuple[Shared, ...]


class Merged(NamedTuple):
    """This message holds what was published after the revision `since`."""

    incarnation: Number
    since: Number
    revision: Number
    withdrawals: tuple[Body, ...]
    classes: tuple[Staged, ...]
    scatter: tuple[Piece, ...] | None


TO_AGGREGATOR = Messages({54: Upload, 8: MergedAck})
TO_CLIENT = Messages({55: Receipt, 56: Merged})


class RevisableAggregator(Publisher):
    """This keeps its clients' entries, and publishes their table once a beat."""

    messages, receives, acknowledgement = TO_CLIENT, TO_AGGREGATOR, MergedAck
    sends_whole_vectors, sends_long_messages = True, False
    log: Saved[RevisableLog]
    _outlook: Saved[Outlook]
    _published: Saved[dict[int, tuple[int, Marks]]]
    """This holds the revision at which each class last changed, and its marks."""
    _matrix: Saved[tuple[int, Marks]]
    _matrix_due_us: Saved[int]
    _announced: Saved[dict[int, int]]
    """This holds the revision that has each withdrawal, by key."""
    _drops: Saved[dict[int, tuple[int, int]]]
    """These are the `drops` and `whole_from` of each client's receipts."""
    _revised: Saved[tuple[int, int, int] | None]
    """The table was last revised when `_progress` was this."""
    _reach_us: Saved[int]
    """The table has a stage for every expiry up to this time."""
    _wake_us: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.log, self._outlook = RevisableLog(setup), Outlook(setup)
        self._published, self._announced, self._drops = {}, {}, {}
        self._matrix, self._matrix_due_us = (0, ()), 0
        self._revised, self._reach_us, self._wake_us = (0, 0, 0), 0, NEVER

    def expire(self, now_us: int) -> None:
        self.log.expire(now_us)
        self._outlook.expire(now_us)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self.expire(step.now_us)
        if self.setup.incarnation:  # The client must learn to upload everything again.
            self._clients.setdefault(neighbour, Subscription(UNGREETED))
        super().on_link_up(step, neighbour)
        self._look_ahead(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        self.expire(step.now_us)
        super().on_message(step, sender, payload)
        self._look_ahead(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self.expire(step.now_us)
        if tag == _EXPIRY and step.now_us >= self._wake_us:
            self._wake_us = NEVER
        self._look_ahead(step)
        if tag != _EXPIRY:
            self._beat.fired()
            if self._revised != self._progress():
                self._revise(step)
            super().on_timer(step, tag)
        self._set_wake(step)

    def _progress(self) -> tuple[int, int, int]:
        return self.log.size, len(self.log.entries), self._reach_us

    def _look_ahead(self, step: Step) -> None:
        """Ask for a beat if the table is out of date, or may be so by the end of the run."""
        if self.setup.forget_after_us and self.log.entries:
            now_us, last_us = step.now_us, self.setup.last_planned_us
            if now_us + self.setup.every_us + self._longest_trip_us(step) > self._reach_us:
                margin_us = self._margin_us(step)
                if now_us + margin_us >= last_us:
                    # The longer that a run takes to settle, the further this goes, so that it does.
                    self._reach_us = max(last_us, 2 * now_us - last_us) + 2 * margin_us
        if self._revised != self._progress():
            self._beat.request(step)

    def _longest_trip_us(self, step: Step) -> int:
        return max((link.round_trip_us for link in step.links.values()), default=0)

    def _margin_us(self, step: Step) -> int:
        """Return about the time that a revision takes to be made, sent and acknowledged."""
        return 2 * (self.setup.every_us + self._longest_trip_us(step))

    def _set_wake(self, step: Step) -> None:
        if self.setup.forget_after_us and self.log.entries and not self._reach_us:
            expiry_us = min(end_us(each, self.setup) for each in self.log.entries.values())
            wake_us = min(expiry_us, self.setup.last_planned_us - self._margin_us(step))
            if wake_us < self._wake_us:
                self._wake_us = wake_us
                step.set_timer(wake_us, _EXPIRY)

    def _start_over(self, other: int) -> None:
        self._drops.pop(other, None)

    def _read(self, step: Step, sender: int, message: Upload, size: int) -> None:
        # A client that uploads has not spent its total, however long it has been silent.
        retry = self._clients[sender].delivery.retry
        retry.unanswered = min(retry.unanswered, PATIENCE - 1)
        keys, shared, has_withdrawn = [], [], False
        for entry in map(self.log.read, message.bodies):
            if lacking := self._lacks_singles(entry):
                shared += lacking
            else:
                keys.append(entry.key)
            if lacking or not self.log.add(entry):
                step.count_duplicate(len(entry.body))
            else:
                has_withdrawn |= entry.is_withdrawal
        has_dropped = message.drops > self._drops.get(sender, (0, 0))[0]
        if has_withdrawn or has_dropped:
            self._revise(step, is_urgent=True)
            self._beat.request(step)
        if has_dropped:
            self._revision += 1
            self._drops[sender] = message.drops, self._revision
        drops, whole_from = self._drops.get(sender, (0, 0))
        receipt = Receipt(self.setup.incarnation, drops, whole_from, pack_keys(keys), (*shared,))
        step.send(sender, TO_CLIENT.encode(receipt), ids=sum(len(each.ids) for each in shared))

    def _lacks_singles(self, entry: Entry) -> list[Shared]:
        if not entry.batched or entry.key in self.log.entries:
            return []
        lacking = []
        for label in entry.rows:
            ids = [each for of_class, each in entry.batched if of_class == label]
            shared = {each for _, each in self.log.batched(label, ids)}
            for other in self.log.entries.values() if shared else ():
                is_sibling = (other.origin, other.time_us) == (entry.origin, entry.time_us)
                if is_sibling and label in other.rows and not other.batched:
                    shared -= other.ids
            if shared:
                lacking.append(Shared(label, wire.pack_ids(sorted(shared))))
        return lacking

    def _revise(self, step: Step, is_urgent: bool = False) -> None:
        """Make a revision of whatever differs from what the clients will have by now."""
        self._revised, revision = self._progress(), self._revision + 1
        entries, by_class = self.log.entries.values(), defaultdict(list)
        for entry in entries:
            for label in entry.rows:
                by_class[label].append(entry)

        def changed(members: Iterable[Entry], old: Marks) -> Marks | None:
            marks = marks_of(members, self.setup, self._reach_us)
            return None if marks == tuple(it for it in old if it[0] > step.now_us) else marks

        classes: dict[int, Marks] = {}
        for label in sorted(by_class.keys() | self._published.keys()):
            marks = changed(by_class[label], self._published.get(label, (0, ()))[1])
            if marks is not None:
                classes[label], self._published[label] = marks, (revision, marks)
        matrix = None
        if self.setup.terms.wants_scatter:
            matrix = changed((each for each in entries if each.rows), self._matrix[1])
        if matrix is not None:
            if is_urgent or self._reach_us or step.now_us >= self._matrix_due_us:
                self._matrix = revision, matrix
                self._matrix_due_us = step.now_us + _MATRIX_BEATS * self.setup.every_us
            else:
                matrix = self._revised = None
        withdrawals = (each.key for each in entries if each.is_withdrawal)
        self._announced = {key: self._announced.get(key, revision) for key in withdrawals}
        if classes or matrix is not None or revision in self._announced.values():
            self._revision = revision
            self._work_out(classes, matrix)

    def _work_out(self, classes: dict[int, Marks], matrix: Marks | None) -> None:
        """Put the vectors of these stages in the table, by ageing a copy of the log."""
        starts_us = {end for marks in (*classes.values(), matrix or ()) for end, _ in marks[:-1]}
        tables = {0: self.log.prototypes()}
        if starts_us:
            ahead = RevisableLog(self.setup)
            ahead.restore(self.log.state())
            for start_us in sorted(starts_us):
                ahead.expire(start_us)
                tables[start_us] = ahead.prototypes()

        def stages(marks: Marks) -> list[tuple[int, Prototypes]]:
            ends_us = [end for end, _ in marks]
            return [(end, tables[at]) for at, end in zip([0, *ends_us], ends_us, strict=False)]

        def stage(label: int, until_us: int, table: Prototypes) -> Stage:
            row = table.classes.searchsorted(label)
            return Stage(
                until_us, int(table.counts[row]), self.setup.codec.encode(table.means[row])
            )

        self._outlook.update(
            [Staged(it, tuple(stage(it, *each) for each in stages(classes[it]))) for it in classes],
            None if matrix is None else pieces_of(stages(matrix), self.setup),
        )

    def _publish_to(self, step: Step, address: int) -> None:
        client = self._clients[address]
        if 0 < client.revision < self._drops.get(address, (0, 0))[1]:
            client.revision = 0
        super()._publish_to(step, address)
        if self._revised is None:  # The matrix is waiting for its turn.
            self._beat.request(step)

    def _news_since(self, since: int) -> Parcel:
        held = self._outlook.classes
        announced = (key for key, revision in self._announced.items() if revision > since)
        withdrawals = [self.log.entries[key] for key in announced if key in self.log.entries]
        classes = tuple(
            Staged(label, held.get(label, ()))
            for label, (revision, _) in sorted(self._published.items())
            if revision > since and (since or label in held)
        )
        scatter = self._outlook.scatter if self._matrix[0] > since else None
        bodies = tuple(each.body for each in withdrawals)
        merged = Merged(self.setup.incarnation, since, self._revision, bodies, classes, scatter)
        vectors = self.setup.codec.size * sum(len(each.stages) for each in classes)
        vectors += sum(len(each.root) for each in scatter or ())
        return Parcel(TO_CLIENT.encode(merged), vectors, sum(each.id_bytes for each in withdrawals))

    def known_classes(self) -> Iterable[int]:
        return self.log.classes()

    def prototypes(self) -> Prototypes:
        return self.log.prototypes()
