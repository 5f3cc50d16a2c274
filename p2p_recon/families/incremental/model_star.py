"""`central` for learners that share models: federated averaging over links that lose messages.

A client sends each update until it is acknowledged, and none is taken twice. An acknowledgement may
wait for minutes behind a model that goes the other way, so silence alone is answered with a short
question, and a model is sent again only once the other side says that it lacks it.

When a learner trains at each mission, the aggregator pushes every average to all. Invariants:
- The aggregator sends its latest model until that is acknowledged, with the exemplars that came
  since the last one that was.
- Every message names its sender's incarnation. A client that has lost its memory says so with an
  empty update, and is sent everything again.

When a learner trains in rounds, an active client checks the average out and its update in, so one
that asks for nothing costs nothing. Invariants:
- A client predicts with the last average that it fetched, never with what it made of that alone.
- Requests and updates are numbered by the round of the whole run, so a restart reuses no number.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from p2p_recon.core import messages as wire
from p2p_recon.core.messages import Count, Messages, Number, within
from p2p_recon.core.model import Model, weighted_mean
from p2p_recon.core.peer import Beat, PeerSetup, Retry, Step, can_ever_send, has_total
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import Saved
from p2p_recon.core.workload import Mission, TaskSchedule
from p2p_recon.families.domains.round_learner import RoundLearner
from p2p_recon.families.domains.rounds import HEADER_BYTES, Identity, RoundClient, WholeModel
from p2p_recon.families.incremental.exemplars import Exemplar
from p2p_recon.families.incremental.model_learner import ModelLearner
from p2p_recon.families.incremental.model_peer import ModelPeer, PackedModel
from p2p_recon.scenario.schema import setting

UNASKED = 0
"""An acknowledgement has this where an answer to a question has that question's number."""
_DEADLINE = 1


class SentExemplar(NamedTuple):
    label: Number
    id: Annotated[int, within(0, 2**64 - 1)]
    pixels: bytes

    def is_consistent(self, setup: PeerSetup) -> bool:
        classes = max(setup.classes, setup.learner.model.classes.max(initial=0) + 1)
        shape = setup.learner.setup.prepared.input_shape
        return bool(self.label < classes and len(self.pixels) == math.prod(shape))


class Update(NamedTuple):
    """This is a client's result of one mission, trained from the average `trained_from`."""

    incarnation: Number
    number: Number
    trained_from: Number
    model: PackedModel | None
    exemplars: tuple[SentExemplar, ...]


class UpdateAck(NamedTuple):
    """The aggregator names the latest update that it has taken from this client."""

    incarnation: Number
    taken: Annotated[int, within(-1)]
    question: Number


class Average(NamedTuple):
    """This holds the aggregator's model, and the exemplars that came after revision `since`."""

    incarnation: Number
    since: Number
    revision: Number
    model: PackedModel
    exemplars: tuple[SentExemplar, ...]


class AverageAck(NamedTuple):
    incarnation: Number
    revision: Number
    question: Number


class Ask(NamedTuple):
    """This message asks whether the last long message has come."""

    incarnation: Number
    question: Number


class CheckOut(NamedTuple):
    """This requests one identity's average, unless that is from before the round `earliest`."""

    number: Number
    attempt: Number
    identity: Identity
    earliest: Number


class CheckedOut(NamedTuple):
    """This answers a `CheckOut` with the average, or with None if there is no suitable one."""

    number: Count
    model: WholeModel | None


class CheckIn(NamedTuple):
    """A client hands in the model that it trained in one round, with its count of examples."""

    number: Number
    identity: Identity
    examples: Count
    model: WholeModel


_TO_AVERAGER = Messages({21: Update, 24: AverageAck, 25: Ask}, names={24: "model-ack"})
_TO_UPDATER = Messages({22: UpdateAck, 23: Average, 25: Ask}, names={23: "model"})
_TO_SERVER = Messages({25: Ask, 26: CheckOut, 28: CheckIn})
_TO_CLIENT = Messages({22: UpdateAck, 27: CheckedOut})


class LongMessage(NamedTuple):
    """This holds a long message, and how many of its bytes are weights or pixels, and ids."""

    payload: bytes
    vectors: int = 0
    ids: int = 0


def _long(payload: bytes, model: PackedModel, exemplars: Sequence[Any] = ()) -> LongMessage:
    pixels = sum(len(each.pixels) for each in exemplars)
    return LongMessage(payload, model.size + pixels, wire.ID_BYTES * len(exemplars))


@dataclass(slots=True)
class Delivery:
    """A delivery gets one long message after another across a lossy link."""

    incarnation: int
    """This is the sender's incarnation."""
    sends: int = 0
    on_the_way: int | None = None
    retry: Retry = field(default_factory=Retry)

    def deliver(self, step: Step, to: int, item: int, message: Callable[[], LongMessage]) -> None:
        """Send the message numbered `item`, or ask after it. Call once per beat until it comes."""
        if not self.retry.take_turn(step, to):
            return
        if item == self.on_the_way:
            step.send(to, _TO_SERVER.encode(Ask(self.incarnation, self.sends)))
            return
        self.on_the_way, self.sends = item, self.sends + 1
        payload, vectors, ids = message()
        step.send(to, payload, vectors=vectors, ids=ids)
        self.retry.expect_answer(step, to, len(payload))

    def answered(self, question: int) -> None:
        self.retry.answered()
        if question == self.sends:
            self.on_the_way = None


class _Queued(NamedTuple):
    """This holds an update that hasn't been acknowledged, and when its training is over."""

    number: int
    ready_us: int
    message: LongMessage


class Uploader(ModelPeer):
    """This is a client of the star, which sends its updates in order."""

    _queue: Saved[list[_Queued]]
    _delivery: Saved[Delivery]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._queue, self._delivery, self._beat = [], Delivery(setup.incarnation), Beat(setup)

    def _enqueue(self, step: Step, number: int, message: LongMessage) -> None:
        self._queue.append(
            _Queued(number, step.now_us + self.setup.options.training_time_us, message)
        )

    def _on_ack(self, ack: UpdateAck) -> None:
        self._queue = [each for each in self._queue if each.number > ack.taken]
        self._delivery.answered(ack.question)

    def _upload(self, step: Step) -> None:
        if self._queue and step.links:
            (aggregator,), (number, ready_us, message) = step.links, self._queue[0]
            if can_ever_send(self.setup, step, len(message.payload)):
                self._beat.request(step)
                if step.now_us >= ready_us:
                    self._delivery.deliver(step, aggregator, number, lambda: message)


@dataclass(slots=True)
class _Client:
    """This holds what the aggregator knows of one client."""

    delivery: Delivery
    incarnation: int = 0
    revision: int = 0
    """This is the number of the last average that it has acknowledged."""
    taken: int = -1
    """This is the number of the client's latest update that has come."""


class Averager(ModelPeer):
    """This aggregator averages once every linked client has reported, or on a deadline."""

    messages = _TO_UPDATER
    charts_counters = False
    _clients: Saved[dict[int, _Client]]
    _updates: Saved[list[tuple[int, Model]]]
    _offered: Saved[list[Exemplar]]
    _added_in: Saved[dict[tuple[int, int], int]]
    """This holds the revision in which each exemplar came."""
    _revision: Saved[int]
    _deadline_us: Saved[int]
    _last_averaged: Saved[int]
    _has_late_update: Saved[bool]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.learner: ModelLearner = setup.learner
        self._clients, self._updates, self._offered, self._added_in = {}, [], [], {}
        self._revision = self._deadline_us = self._last_averaged = 0
        self._has_late_update, self._beat = False, Beat(setup)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        new = _Client(Delivery(self.setup.incarnation))
        self._clients.setdefault(neighbour, new).delivery.retry.answered()
        self._publish(step, [neighbour])

    def on_timer(self, step: Step, tag: int) -> None:
        if tag != _DEADLINE:
            self._beat.fired()
        elif self._updates and step.now_us >= self._deadline_us:
            self._average()
        self._publish(step, list(step.links))

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message, ours = _TO_AVERAGER.decode(payload), self.setup.incarnation
        if message.incarnation > self._clients[sender].incarnation:
            self._clients[sender] = _Client(Delivery(ours), message.incarnation)
        client = self._clients[sender]
        match message:
            case Update(_, number, trained_from, model, _):
                if number <= client.taken:
                    step.count_duplicate(len(payload))
                elif model is not None:
                    self._has_late_update |= trained_from < self._revision
                    self._offered += map(Exemplar._make, message.exemplars)
                    self._take(step, sender, self.unpack(model))
                client.taken = max(client.taken, number)
                step.send(sender, _TO_UPDATER.encode(UpdateAck(ours, client.taken, UNASKED)))
            case Ask(_, question):
                step.send(sender, _TO_UPDATER.encode(UpdateAck(ours, client.taken, question)))
            case AverageAck(_, revision, question):
                client.revision = max(client.revision, revision)
                client.delivery.answered(question)
        if any(each.revision != self._revision for each in self._clients.values()):
            self._beat.request(step)

    def is_sound(self, payload: bytes) -> bool:
        return _TO_AVERAGER.is_sound(payload, self.setup)

    def _take(self, step: Step, sender: int, model: Model) -> None:
        self._updates.append((sender, model))
        if step.links.keys() <= {client for client, _ in self._updates}:
            self._average()
        elif len(self._updates) == 1:
            self._deadline_us = step.now_us + self.setup.options.wait_us
            step.set_timer(self._deadline_us, _DEADLINE)

    def _average(self) -> None:
        self._revision += 1
        learner, before = self.learner, self.learner.exemplars
        learner.exemplars = before.plus(self._offered)
        self._added_in |= {each[:2]: self._revision for each in learner.exemplars.beyond(before)}
        updates = [model for _, model in sorted(self._updates, key=lambda each: each[0])]
        # A late update knows nothing of those in the last average, so they count again.
        earlier = [replace(learner.model, counts=0 * learner.model.counts)] * self._last_averaged
        seed = learner.seed_of(self._revision)
        learner.model = learner.merge(updates + earlier * self._has_late_update, seed)
        self._last_averaged, self._has_late_update = len(updates), False
        self._updates, self._offered = [], []

    def _publish(self, step: Step, addresses: list[int]) -> None:
        for address in addresses:
            client = self._clients[address]
            is_spent = has_total(self.setup) and client.delivery.retry.is_hopeless
            if client.revision != self._revision and not is_spent:
                self._beat.request(step)
                news = partial(self._news_since, client.revision)
                client.delivery.deliver(step, address, self._revision, news)

    def _news_since(self, since: int) -> LongMessage:
        model, kept = self.pack(self.learner.model), self.learner.exemplars.kept
        new = tuple(SentExemplar(*at) for at in kept if self._added_in.get(at[:2], 0) > since)
        message = Average(self.setup.incarnation, since, self._revision, model, new)
        return _long(_TO_UPDATER.encode(message), model, new)

    def counters(self) -> dict[str, int]:
        return {"averages": self._revision}


class UpdateClient(Uploader):
    """This uploads what its learner made of each mission, and adopts each average that comes."""

    messages = _TO_AVERAGER

    @dataclass(frozen=True)
    class Options:
        training_time_us: int = setting("learner.training_time")
        wait_us: int = setting("learner.wait")

    traits, aggregator = Traits(needs=("weights",)), Averager
    _their_incarnation: Saved[int]
    _revision: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.learner: ModelLearner = setup.learner
        self._their_incarnation = self._revision = 0
        if setup.incarnation:
            empty = _TO_AVERAGER.encode(Update(setup.incarnation, 0, 0, None, ()))
            self._queue.append(_Queued(0, 0, LongMessage(empty)))

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._delivery.retry.answered()
        self._upload(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        (model, exemplars), number = self.learner.update, self.learner.missions
        packed, sent = self.pack(model), tuple(map(SentExemplar._make, exemplars))
        update = Update(self.setup.incarnation, number, self._revision, packed, sent)
        self._enqueue(step, number, _long(_TO_AVERAGER.encode(update), packed, sent))
        self._upload(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self._beat.fired()
        self._upload(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        message, learner = _TO_UPDATER.decode(payload), self.learner
        if message.incarnation > self._their_incarnation:
            self._their_incarnation, self._revision = message.incarnation, 0
        match message:
            case UpdateAck():
                self._on_ack(message)
            case Ask(_, question):
                self._acknowledge(step, sender, question)
            case Average(_, since, revision, model, exemplars):
                if since <= self._revision < revision:
                    learner.model, self._revision = self.unpack(model), revision
                    learner.exemplars = learner.exemplars.plus(exemplars)
                else:
                    step.count_duplicate(len(payload))
                self._acknowledge(step, sender, UNASKED)
        self._upload(step)

    def is_sound(self, payload: bytes) -> bool:
        return _TO_UPDATER.is_sound(payload, self.setup)

    def _acknowledge(self, step: Step, to: int, question: int) -> None:
        ack = AverageAck(self.setup.incarnation, self._revision, question)
        step.send(to, _TO_AVERAGER.encode(ack))


class _CheckedIn(NamedTuple):
    client: int
    number: int
    identity: int
    examples: int
    model: Model


class RoundServer(ModelPeer):
    """At each round's end, this aggregator averages each identity's updates by their examples."""

    messages = _TO_CLIENT
    charts_counters = False
    _updates: Saved[list[_CheckedIn]]
    _taken: Saved[dict[int, int]]
    _served: Saved[dict[int, tuple[int, int]]]
    """This holds each client's latest request, and which attempt at it was served."""
    _averaged: Saved[dict[int, tuple[int, int]]]
    """This holds the round of each identity's latest average, and the examples behind it."""
    _averages: Saved[int]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.learner: RoundLearner = setup.learner
        self.schedule: TaskSchedule = setup.learner.setup.schedule
        self._updates, self._taken, self._served, self._averaged = [], {}, {}, {}
        self._averages = 0

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        match message := _TO_SERVER.decode(payload):
            case CheckOut(number, attempt, _, _):
                served = self._served.get(sender, (0, 0))
                is_on_the_way = number == served[0] and step.is_sending(sender)
                if (number, attempt) > served and not is_on_the_way:
                    self._served[sender] = number, attempt
                    self._serve(step, sender, message)
            case CheckIn(number, identity, examples, model):
                if number > self._taken.get(sender, 0):
                    self._taken[sender] = number
                    self._take(
                        step, _CheckedIn(sender, number, identity, examples, self.unpack(model))
                    )
                else:
                    step.count_duplicate(len(payload))
                self._acknowledge(step, sender, UNASKED)
            case Ask(_, question):
                self._acknowledge(step, sender, question)

    def is_sound(self, payload: bytes) -> bool:
        return _TO_SERVER.is_sound(payload, self.setup)

    def _serve(self, step: Step, client: int, request: CheckOut) -> None:
        is_there = self._averaged.get(request.identity, (-1,))[0] >= request.earliest
        model = self.pack(self.learner.pool[request.identity]) if is_there else None
        payload = _TO_CLIENT.encode(CheckedOut(request.number, model))
        step.send(client, payload, vectors=model.size if model else 0)

    def _acknowledge(self, step: Step, client: int, question: int) -> None:
        ack = UpdateAck(self.setup.incarnation, self._taken.get(client, 0), question)
        step.send(client, _TO_CLIENT.encode(ack))

    def _take(self, step: Step, update: _CheckedIn) -> None:
        if not self._updates:
            step.set_timer((self.schedule.number_at(step.now_us) + 1) * self.schedule.every_us - 1)
        self._updates.append(update)

    def on_timer(self, step: Step, tag: int) -> None:
        updates, self._updates = sorted(self._updates, key=lambda each: each[:2]), []
        now = self.schedule.number_at(step.now_us)
        for identity in sorted({update.identity for update in updates}):
            own = [update for update in updates if update.identity == identity]
            parts: list[tuple[float, Model]] = [(each.examples, each.model) for each in own]
            number, examples = self._averaged.get(identity, (0, 0))
            self._averaged[identity] = now, sum(each.examples for each in own)
            if any(update.number <= number for update in own):
                # A late update knows nothing of those in the last average, so they count again.
                parts.append((examples, self.learner.pool[identity]))
            self.learner.identity, self._averages = identity, self._averages + 1
            self.learner.adopt(weighted_mean(parts))

    def counters(self) -> dict[str, int]:
        return {"averages": self._averages}


class CheckOutClient(RoundClient, Uploader):
    """In each active round, this client fetches the average, trains it and sends it back."""

    messages = _TO_SERVER

    @dataclass(frozen=True)
    class Options:
        training_time_us: int = setting("learner.training_time")

    aggregator = RoundServer
    _awaited: Saved[int]
    """This is the number of the request that is open, or 0."""
    _tries: Saved[int]
    _retry: Saved[Retry]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._awaited, self._tries, self._retry = 0, 0, Retry()

    def on_mission(self, step: Step, mission: Mission) -> None:
        self._awaited = 0
        super().on_mission(step, mission)

    def on_round(self, step: Step, is_active: bool) -> None:
        if is_active and not self._awaited:
            self._ask(step)

    def on_closing(self, step: Step) -> None:
        self._ask(step)

    def _ask(self, step: Step) -> None:
        self._awaited = self.schedule.number_at(step.now_us)
        self._retry.answered()
        self._speak(step)

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._retry.answered()
        self._delivery.retry.answered()
        self._speak(step)

    def on_timer(self, step: Step, tag: int) -> None:
        if tag:
            super().on_timer(step, tag)
        else:
            self._beat.fired()
            self._speak(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        match message := _TO_CLIENT.decode(payload):
            case CheckedOut(number, model) if number == self._awaited:
                self._take(step, model)
            case CheckedOut():
                step.count_duplicate(len(payload))
            case UpdateAck():
                self._on_ack(message)
        self._speak(step)

    def is_sound(self, payload: bytes) -> bool:
        return _TO_CLIENT.is_sound(payload, self.setup)

    def _take(self, step: Step, model: PackedModel | None) -> None:
        number, self._awaited, learner = self._awaited, 0, self.learner
        if model is not None:
            learner.adopt(self.unpack(model))
        if self.round == self.schedule.rounds:
            learner.close_task()
            return
        update = CheckIn(number, learner.identity, len(learner.work or ()), self.pack(self.learn()))
        self._queue.clear()  # An earlier round's update is of no more use.
        self._enqueue(step, number, _long(_TO_SERVER.encode(update), update.model))

    def _speak(self, step: Step) -> None:
        self._upload(step)
        if self._awaited and step.links and can_ever_send(self.setup, step, HEADER_BYTES):
            (aggregator,) = step.links
            self._beat.request(step)
            if self._retry.take_turn(step, aggregator):
                self._tries += 1
                request = CheckOut(
                    self._awaited, self._tries, self.learner.identity, self._earliest()
                )
                step.send(aggregator, _TO_SERVER.encode(request))
                self._retry.expect_answer(step, aggregator, self.model_bytes)

    def _earliest(self) -> int:
        """Return the round of the oldest average that it wants."""
        if self.learner.work is None or not self.learner.is_carried_over:
            return 0
        return self.schedule.number_at(self.schedule.start_us(self.learner.work.task.stage))
