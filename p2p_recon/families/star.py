"""The star: one reliable exchange between clients and an aggregator, over links that lose messages.

An `Uploader` sends numbered updates up to a `Collector`, and a `Publisher` sends numbered revisions
down to each `Subscriber`. A family takes the directions that it needs, and adds the bodies of its
messages and its rule for merging them.

Invariants:
- An update or a revision is sent until it is acknowledged, and no update is merged twice.
- A subscriber takes a revision only if it has the one that this follows on from.
- An acknowledgement may wait for minutes behind a model that goes the other way. So silence is
  answered with a short question, and a long message is sent again only once it is known to be lost.
- Between a publisher and a subscriber, every message names its sender's incarnation. When that
  rises, the sender has lost its memory, and the other side starts over with it.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple

from p2p_recon.core.messages import Messages, Number, within
from p2p_recon.core.peer import Beat, Peer, PeerSetup, Retry, Step, can_ever_send
from p2p_recon.core.state import Saved

UNASKED = 0
"""An acknowledgement has this where an answer to a question has that question's number."""


class Ask(NamedTuple):
    """This message asks whether the last long message has come."""

    incarnation: Number
    question: Number


class UpdateAck(NamedTuple):
    """The aggregator names the latest update that it has taken from this client."""

    incarnation: Number
    taken: Annotated[int, within(-1)]
    question: Number


class Parcel(NamedTuple):
    """This is a payload, with how many of its bytes are vectors and how many are ids."""

    payload: bytes
    vectors: int = 0
    ids: int = 0


@dataclass(slots=True)
class Delivery:
    sends: int = 0
    on_the_way: int | None = None
    """This is the number of a long message that may still come."""
    retry: Retry = field(default_factory=Retry)

    def answered(self, question: int = UNASKED) -> None:
        self.retry.answered()
        if question == self.sends:
            self.on_the_way = None


class StarPeer(Peer):
    receives: ClassVar[Messages]
    """These are the other end's `messages`. A peer's own are those that it sends."""

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        self._read(step, sender, self.receives.decode(payload), len(payload))

    def is_sound(self, payload: bytes) -> bool:
        return self.receives.is_sound(payload, self.setup)

    @abstractmethod
    def _read(self, step: Step, sender: int, message: Any, size: int) -> None:
        """Handle any message that isn't about revisions. It came in `size` bytes."""

    def _start_over(self, other: int) -> None:
        """Forget what the other side had, since it has lost its memory."""

    def _deliver(
        self,
        step: Step,
        to: int,
        delivery: Delivery,
        make: Callable[[], Parcel],
        number: int | None = None,
    ) -> None:
        """Send a message, or ask after a long one by its `number`. Call this once per beat."""
        if not delivery.retry.take_turn(step, to):
            return
        if number is not None and number == delivery.on_the_way:
            step.send(to, self.messages.encode(Ask(self.setup.incarnation, delivery.sends)))
            return
        delivery.on_the_way, delivery.sends = number, delivery.sends + 1
        payload, vectors, ids = make()
        step.send(to, payload, vectors=vectors, ids=ids)
        delivery.retry.expect_answer(step, to, len(payload))


class Collector(StarPeer):
    """This aggregator merges each update once. An update is a message that has a `number`."""

    charts_counters = False
    first_number: ClassVar[int] = 1
    _taken: Saved[dict[int, int]]
    """This holds the number of each client's latest update."""
    _averages: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._taken, self._averages = {}, 0

    @abstractmethod
    def _merge(self, step: Step, sender: int, update: Any) -> None:
        """Merge an update that is new, or keep it for the next average."""

    def _read(self, step: Step, sender: int, message: Any, size: int) -> None:
        if isinstance(message, Ask):
            self._acknowledge(step, sender, message.question)
            return
        if message.number > self._latest_of(sender):
            self._taken[sender] = message.number
            self._merge(step, sender, message)
        else:
            step.count_duplicate(size)
        self._acknowledge(step, sender, UNASKED)

    def _latest_of(self, client: int) -> int:
        return self._taken.get(client, self.first_number - 1)

    def _acknowledge(self, step: Step, client: int, question: int) -> None:
        ack = UpdateAck(self.setup.incarnation, self._latest_of(client), question)
        step.send(client, self.messages.encode(ack))

    def _start_over(self, other: int) -> None:
        self._taken.pop(other, None)

    def counters(self) -> dict[str, float]:
        return {"averages": self._averages}


@dataclass(slots=True)
class Subscription:
    revision: int = 0
    """The client has acknowledged this revision."""
    incarnation: int = 0
    delivery: Delivery = field(default_factory=Delivery)


class Publisher(StarPeer):
    acknowledgement: ClassVar[type[Any]]
    """This kind of message has a client's `revision`, and the `question` that it answers."""
    sends_long_messages: ClassVar[bool] = True
    """If false, an unanswered revision is sent again with no question first."""
    _clients: Saved[dict[int, Subscription]]
    _revision: Saved[int]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._clients, self._revision, self._beat = {}, 0, Beat(setup)

    @abstractmethod
    def _news_since(self, since: int) -> Parcel:
        """Return what brings a client from this revision to the latest."""

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._clients.setdefault(neighbour, Subscription()).delivery.retry.answered()
        self._publish_to(step, neighbour)

    def on_timer(self, step: Step, tag: int) -> None:
        if not tag:
            self._beat.fired()
        for address in step.links:
            self._publish_to(step, address)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message = self.receives.decode(payload)
        if message.incarnation > self._clients[sender].incarnation:
            self._clients[sender] = Subscription(incarnation=message.incarnation)
            self._start_over(sender)
        client = self._clients[sender]
        if isinstance(message, self.acknowledgement):
            client.revision = max(client.revision, message.revision)
            client.delivery.answered(message.question)
        else:
            self._read(step, sender, message, len(payload))
        if client.revision != self._revision:
            self._beat.request(step)

    def _publish_to(self, step: Step, address: int) -> None:
        client = self._clients[address]
        if client.revision == self._revision:
            return
        if not (self.setup.has_total and client.delivery.retry.is_hopeless):
            self._beat.request(step)
            news = partial(self._news_since, max(0, client.revision))
            number = self._revision if self.sends_long_messages else None
            self._deliver(step, address, client.delivery, news, number)


class Client(StarPeer):
    """A client speaks when its link comes up, and on the beats that it asks for."""

    _delivery: Saved[Delivery]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._delivery, self._beat = Delivery(), Beat(setup)

    @abstractmethod
    def _speak(self, step: Step) -> None:
        """Send whatever is due, and ask for a beat while anything is unanswered."""

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._delivery.retry.answered()
        self._speak(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        self._speak(step)


class _Queued(NamedTuple):
    number: int
    ready_us: int
    """The update's training is over at this time."""
    parcel: Parcel


class Uploader(Client):
    """This client sends its updates in order, each until a `Collector` has acknowledged it."""

    _queue: Saved[list[_Queued]]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._queue = []

    def _enqueue(self, number: int, ready_us: int, parcel: Parcel) -> None:
        self._queue.append(_Queued(number, ready_us, parcel))

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        super().on_message(step, sender, payload)
        self._speak(step)

    def _read(self, step: Step, sender: int, message: Any, size: int) -> None:
        self._queue = [each for each in self._queue if each.number > message.taken]
        self._delivery.answered(message.question)

    def _speak(self, step: Step) -> None:
        if self._queue and step.links:
            (aggregator,), (number, ready_us, parcel) = step.links, self._queue[0]
            if can_ever_send(self.setup, step, len(parcel.payload)):
                self._beat.request(step)
                if step.now_us >= ready_us:
                    self._deliver(step, aggregator, self._delivery, lambda: parcel, number)


class Subscriber(Client):
    """This client adopts what a `Publisher` sends, and acknowledges the revision that it has."""

    news: ClassVar[tuple[type[Any], ...]]
    """These kinds of message lead from the revision `since` to `revision`."""
    _their_incarnation: Saved[int]
    _revision: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._their_incarnation = self._revision = 0

    @abstractmethod
    def _adopt(self, step: Step, news: Any, size: int, *, follows_on: bool) -> None:
        """Take in news. Unless it follows on, it is a repeat or comes after a gap."""

    @abstractmethod
    def _acknowledgement(self, question: int) -> tuple[Any, ...]:
        """Return the message that names the client's revision."""

    def _follows_on(self, news: Any) -> bool:
        return bool(news.since <= self._revision < news.revision)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message = self.receives.decode(payload)
        if message.incarnation > self._their_incarnation:
            self._their_incarnation, self._revision = message.incarnation, 0
            self._start_over(sender)
        if isinstance(message, self.news):
            follows_on = self._follows_on(message)
            self._adopt(step, message, len(payload), follows_on=follows_on)
            if follows_on:
                self._revision = message.revision
            step.send(sender, self.messages.encode(self._acknowledgement(UNASKED)))
        elif isinstance(message, Ask):
            step.send(sender, self.messages.encode(self._acknowledgement(message.question)))
        else:
            self._read(step, sender, message, len(payload))
