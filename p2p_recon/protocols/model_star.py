"""Getting a long message across. It is sent again only once the other side says that it lacks it.

An acknowledgement may wait for minutes behind a model that goes the other way, so silence alone
is answered with a short question.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from p2p_recon.core.arrays import Images, Integers
from p2p_recon.core.head import Logits, Predictor, Queries
from p2p_recon.core.model import LOSSLESS, Exemplar, Model, average, exemplars_of
from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.core.streams import derive_seed
from p2p_recon.learners.training import InitialModel, logits_of
from p2p_recon.protocols import wire
from p2p_recon.protocols.pacing import Beat, Retry, can_ever_send, has_total
from p2p_recon.protocols.wire import Kind, array_of, fields, optional, whole

UNASKED = 0
"""In an acknowledgement, where an answer to a question has that question's number."""


class Message(NamedTuple):
    payload: bytes
    vectors: int = 0
    """Bytes of weights and of pixels."""
    ids: int = 0


@dataclass(slots=True)
class Delivery:
    incarnation: int
    """The sender's."""
    sends: int = 0
    on_the_way: int | None = None
    retry: Retry = field(default_factory=Retry)

    def press(self, step: Step, to: int, item: int, message: Callable[[], Message]) -> None:
        """Call once a beat until the other side has the message that is numbered `item`."""
        if not self.retry.take_turn(step, to):
            return
        if item == self.on_the_way:
            step.send(to, wire.encode(Kind.ASK, self.incarnation, self.sends))
            return
        self.on_the_way, self.sends = item, self.sends + 1
        payload, vectors, ids = message()
        step.send(to, payload, vectors=vectors, ids=ids)
        self.retry.expect_answer(step, to, len(payload))

    def answered(self, question: int) -> None:
        self.retry.answered()
        if question == self.sends:
            self.on_the_way = None

    def state(self) -> tuple[Any, ...]:
        return astuple(self)

    @classmethod
    def restored(cls, state: list[Any]) -> Self:
        incarnation, sends, on_the_way, retry = state
        return cls(incarnation, sends, on_the_way, Retry(*retry))


class NetworkPeer(Peer):
    takes_images = True
    keeps_means = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.initial_model: InitialModel = setup._outfit
        self.model = self.initial_model.model
        """The one that it predicts with."""

    def prototypes(self) -> Prototypes:
        is_field = self.model.classes < self.setup.classes
        no_means = np.empty((is_field.sum(), 0))
        return Prototypes(self.model.classes[is_field], no_means, self.model.counts[is_field])

    def predictor(self, prototypes: Prototypes) -> Predictor:
        model = self.model

        def answer(queries: Queries) -> Logits:
            images = cast(Images, queries.inputs)
            values = queries.remembered(
                model.key, lambda: logits_of(model, images, self.initial_model)
            )
            return Logits(model.classes, values)

        return answer


class StarMember(NetworkPeer):
    ignores = ("growth", "exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.memory = self.initial_model.memory
        self.beat = Beat(setup)

    def message(
        self, kind: int, numbers: Sequence[int], model: Model, exemplars: list[Exemplar]
    ) -> Message:
        packed = model.pack(self.setup.codec_name)
        payload = wire.encode(kind, self.setup.incarnation, *numbers, packed, exemplars)
        vectors = sum(map(len, packed[-1])) + sum(len(each.pixels) for each in exemplars)
        return Message(payload, vectors, wire.ID_BYTES * len(exemplars))

    def is_sound(self, payload: bytes) -> bool:
        classes = max(self.setup.classes, int(self.initial_model.model.classes.max()) + 1)
        number, size = wire.number, math.prod(self.initial_model.image_shape)

        def model(field: object) -> bool:
            return self.initial_model.model.is_packed(field, self.setup.codec_name, classes)

        def pixels(field: object) -> bool:
            return type(field) is bytes and len(field) == size

        exemplars = array_of(fields(wire.label(classes), whole(0, 2**64 - 1), pixels))
        kinds: dict[int, wire.Check] = {Kind.ASK: fields(number, number)}
        if self.aggregator is None:
            kinds[Kind.UPDATE] = fields(number, number, number, optional(model), exemplars)
            kinds[Kind.MODEL_ACK] = fields(number, number, number)
        else:
            kinds[Kind.MODEL] = fields(number, number, number, model, exemplars)
            kinds[Kind.UPDATE_ACK] = fields(number, whole(-1), number)
        return wire.is_message(payload, kinds)

    def answer(self, step: Step, to: int, kind: int, held: int, question: int) -> None:
        step.send(to, wire.encode(kind, self.setup.incarnation, held, question))

    def seed_of(self, number: int) -> int:
        setup = self.setup
        return derive_seed(setup.seed, "training", setup.address, setup.incarnation, number)

    def state(self) -> State:
        return {
            "model": self.model.pack(LOSSLESS),
            "memory": list(self.memory),
            "beat": self.beat.is_set,
        }

    def restore(self, state: State) -> None:
        self.model = self.model.unpack(state["model"], LOSSLESS)
        self.memory = self.memory.plus(state["memory"])
        self.beat.is_set = state["beat"]


_DEADLINE = 1


@dataclass(slots=True)
class _Client:
    delivery: Delivery
    incarnation: int = 0
    revision: int = 0
    """Of the model that it has acknowledged."""
    taken: int = -1
    """The number of its latest update that has come."""


class AveragingServer(StarMember):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._revision = self._deadline_us = 0
        self._last_averaged, self._has_late_update = 0, False
        self._clients: dict[int, _Client] = {}
        self._updates: list[tuple[int, Model]] = []
        self._offered: list[Sequence[Any]] = []
        self._added_in: dict[tuple[int, int], int] = {}
        """The revision in which each exemplar came."""

    def refine(self, model: Model, seed: int) -> Model:
        """What a method does with the average before it is sent."""
        return model

    def on_link_up(self, step: Step, neighbour: int) -> None:
        new = _Client(Delivery(self.setup.incarnation))
        self._clients.setdefault(neighbour, new).delivery.retry.answered()
        self._publish(step, [neighbour])

    def on_timer(self, step: Step, tag: int) -> None:
        if tag != _DEADLINE:
            self.beat.fired()
        elif self._updates and step.now_us >= self._deadline_us:
            self._average()
        self._publish(step, list(step.links))

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        kind, incarnation, *fields = wire.decode(payload)
        if incarnation > self._clients[sender].incarnation:
            self._clients[sender] = _Client(Delivery(self.setup.incarnation), incarnation)
        client = self._clients[sender]
        match kind, *fields:
            case (Kind.UPDATE, number, trained_from, model, exemplars):
                if number <= client.taken:
                    step.count_duplicate(len(payload))
                elif model is not None:
                    self._has_late_update |= trained_from < self._revision
                    self._take(step, sender, model, exemplars)
                client.taken = max(client.taken, number)
                self.answer(step, sender, Kind.UPDATE_ACK, client.taken, UNASKED)
            case (Kind.ASK, question):
                self.answer(step, sender, Kind.UPDATE_ACK, client.taken, question)
            case (Kind.MODEL_ACK, revision, question):
                client.revision = max(client.revision, revision)
                client.delivery.answered(question)
            case _:
                raise wire.WireError("not a message for an averaging aggregator")
        if any(each.revision != self._revision for each in self._clients.values()):
            self.beat.request(step)

    def _take(self, step: Step, sender: int, model: Any, exemplars: Any) -> None:
        self._updates.append((sender, self.model.unpack(model, self.setup.codec_name)))
        self._offered += exemplars
        if step.links.keys() <= {client for client, _ in self._updates}:
            self._average()
        elif len(self._updates) == 1:
            self._deadline_us = step.now_us + self.setup._learner.wait_us
            step.set_timer(self._deadline_us, _DEADLINE)

    def _average(self) -> None:
        self._revision += 1
        before, self.memory = self.memory, self.memory.plus(self._offered)
        self._added_in |= {each[:2]: self._revision for each in self.memory.beyond(before)}
        updates = [model for _, model in sorted(self._updates, key=lambda each: each[0])]
        # A late update knows nothing of those in the last average, so they count again.
        earlier = [replace(self.model, counts=0 * self.model.counts)] * self._last_averaged
        mean = average(updates + earlier * self._has_late_update, self.model)
        self.model = self.refine(mean, self.seed_of(self._revision))
        self._last_averaged, self._has_late_update = len(updates), False
        self._updates, self._offered = [], []

    def _publish(self, step: Step, addresses: list[int]) -> None:
        for address in addresses:
            client = self._clients[address]
            is_spent = has_total(self.setup) and client.delivery.retry.is_hopeless
            if client.revision != self._revision and not is_spent:
                self.beat.request(step)
                news = partial(self._news_since, client.revision)
                client.delivery.press(step, address, self._revision, news)

    def _news_since(self, revision: int) -> Message:
        new = [each for each in self.memory if self._added_in.get(each[:2], 0) > revision]
        return self.message(Kind.MODEL, (revision, self._revision), self.model, new)

    def counters(self) -> dict[str, int]:
        return {"averages": self._revision}

    def state(self) -> State:
        return super().state() | {
            "numbers": [self._revision, self._deadline_us],
            "late": [self._last_averaged, self._has_late_update],
            "clients": [
                [at, each.delivery.state(), each.incarnation, each.revision, each.taken]
                for at, each in self._clients.items()
            ],
            "updates": [[at, model.pack(LOSSLESS)] for at, model in self._updates],
            "offered": self._offered,
            "added": [[*example, revision] for example, revision in self._added_in.items()],
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._revision, self._deadline_us = state["numbers"]
        self._last_averaged, self._has_late_update = state["late"]
        for address, delivery, *numbers in state["clients"]:
            self._clients[address] = _Client(Delivery.restored(delivery), *numbers)
        self._updates = [(at, self.model.unpack(each, LOSSLESS)) for at, each in state["updates"]]
        self._offered = state["offered"]
        self._added_in = {(label, example): at for label, example, at in state["added"]}


class _Queued(NamedTuple):
    number: int
    ready_us: int
    message: Message


class AveragingClient(StarMember):
    aggregator = AveragingServer

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._their_incarnation = self._revision = self._trained = 0
        self._delivery = Delivery(setup.incarnation)
        self._unacknowledged: list[_Queued] = []
        if setup.incarnation:
            empty = wire.encode(Kind.UPDATE, setup.incarnation, 0, 0, None, [])
            self._unacknowledged.append(_Queued(0, 0, Message(empty)))

    @abstractmethod
    def learn(self, images: Images, labels: Integers, seed: int) -> Model:
        """What `self.model` becomes by a mission, which `self.memory` doesn't hold yet."""

    def on_link_up(self, step: Step, neighbour: int) -> None:
        self._delivery.retry.answered()
        self._upload(step)

    def on_mission(self, step: Step, mission: Mission) -> None:
        assert mission.images is not None
        self._trained += 1
        model = self.learn(mission.images, mission.classes, self.seed_of(self._trained))
        seen = np.bincount(model.classes.searchsorted(mission.classes), None, len(model.classes))
        self.model, before = replace(model, counts=model.counts + seen), self.memory
        self.memory = before.plus(exemplars_of(mission.classes, mission.ids, mission.images))
        update = replace(model, counts=seen), self.memory.beyond(before)
        ready_us = step.now_us + self.setup._learner.training_time_us
        message = self.message(Kind.UPDATE, [self._trained, self._revision], *update)
        self._unacknowledged.append(_Queued(self._trained, ready_us, message))
        self._upload(step)

    def on_timer(self, step: Step, tag: int) -> None:
        self.beat.fired()
        self._upload(step)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        kind, incarnation, *fields = wire.decode(payload)
        if incarnation > self._their_incarnation:
            self._their_incarnation, self._revision = incarnation, 0
        match kind, *fields:
            case (Kind.UPDATE_ACK, taken, question):
                self._unacknowledged = [at for at in self._unacknowledged if at.number > taken]
                self._delivery.answered(question)
            case (Kind.ASK, question):
                self.answer(step, sender, Kind.MODEL_ACK, self._revision, question)
            case (Kind.MODEL, since, revision, model, exemplars):
                if since <= self._revision < revision:
                    self.model = self.model.unpack(model, self.setup.codec_name)
                    self._revision, self.memory = revision, self.memory.plus(exemplars)
                else:
                    step.count_duplicate(len(payload))
                self.answer(step, sender, Kind.MODEL_ACK, self._revision, UNASKED)
            case _:
                raise wire.WireError("not a message for an averaging client")
        self._upload(step)

    def _upload(self, step: Step) -> None:
        if not (self._unacknowledged and step.links):
            return
        (aggregator,), (number, ready_us, message) = step.links, self._unacknowledged[0]
        if not can_ever_send(self.setup, step, len(message.payload)):
            return
        self.beat.request(step)
        if step.now_us >= ready_us:
            self._delivery.press(step, aggregator, number, lambda: message)

    def state(self) -> State:
        return super().state() | {
            "numbers": [self._their_incarnation, self._revision, self._trained],
            "unacknowledged": self._unacknowledged,
            "delivery": self._delivery.state(),
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._their_incarnation, self._revision, self._trained = state["numbers"]
        self._unacknowledged = [
            _Queued(number, ready_us, Message(*message))
            for number, ready_us, message in state["unacknowledged"]
        ]
        self._delivery = Delivery.restored(state["delivery"])
