"""What clients and the aggregator share in a run with domains.

It reads its place in the timetable from the time, so rounds that pass while it is down are missed.

It only answers, so a client that asks for nothing costs nothing.

Invariants:
- It predicts with the last average that it fetched, and never with what it made of that alone.
- Requests and updates are numbered by the round of the whole run, so a restart reuses no number.
- It asks until it is answered. An update is sent again only if the aggregator lacks it.

A trained model starts with a weight of its examples. At each mix a client keeps an equal part of
every weight that it holds, and sends one to each neighbour with its model. It does so for every
identity, so a model gets past clients that are on another task.

Invariant: within a round and with no loss, an identity's weights add up to the examples trained on,
and its weighted models to their weighted sum. So each client's model tends to the server's average.
A message that is lost or repeated only shifts weight, so nothing is acknowledged.
"""

from abc import abstractmethod
from bisect import bisect_right
from dataclasses import astuple
from typing import Any, ClassVar, NamedTuple

import numpy as np

from p2p_recon.core.head import Logits, Predictor
from p2p_recon.core.model import LOSSLESS, Model, weighted_mean
from p2p_recon.core.peer import Mission, Peer, PeerSetup, State, Step
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.core.streams import Stream, derive_seed
from p2p_recon.learners.fedavg import FedAvg, TaskData
from p2p_recon.learners.methods import BY_NAME
from p2p_recon.protocols import wire
from p2p_recon.protocols.isolated import IsolatedPeer
from p2p_recon.protocols.model_star import UNASKED, Delivery, Message
from p2p_recon.protocols.pacing import Beat, Retry, can_ever_send
from p2p_recon.protocols.wire import Kind

HEADER_BYTES = 32
"""The most that a message has beside its model."""


class Member(Peer):
    takes_images = True
    keeps_means = False
    ignores: ClassVar[tuple[str, ...]] = ("growth", "exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        assert setup._course is not None
        self.schedule = setup._course
        self.method = BY_NAME[setup._learner.name](setup._learner, setup._outfit)
        self.counts = np.zeros(setup.classes, np.int64)
        """Of the examples that it has seen for itself."""
        self.model_bytes = len(self.message(self.method.initial).payload) + HEADER_BYTES

    def message(self, model: Model, *fields: object) -> Message:
        packed = model.pack(self.setup.codec_name)
        return Message(wire.encode(*fields, packed), sum(map(len, packed[-1])))

    def unpack(self, packed: tuple[object, ...]) -> Model:
        return self.method.initial.unpack(packed, self.setup.codec_name)

    def is_model(self, field: Any) -> bool:
        initial, classes = self.method.initial, self.setup.classes
        return initial.is_packed(field, self.setup.codec_name, classes) and len(field[0]) == classes

    def prototypes(self) -> Prototypes:
        classes = np.arange(self.setup.classes)
        return Prototypes(classes, np.empty((len(classes), 0)), self.counts.copy())

    def predictor(self, prototypes: Prototypes) -> Predictor:
        return lambda queries: Logits(prototypes.classes, self.method.logits(queries))

    def _pool_size(self) -> int:
        return max(1, len(self.method.pool))

    def state(self) -> State:
        return {"method": self.method.state(), "counts": self.counts.tolist()}

    def restore(self, state: State) -> None:
        self.method.restore(state["method"])
        self.counts[:] = state["counts"]


class Client(Member):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.work: TaskData | None = None
        """None between a task's end and the next."""
        self.round = -1
        self.ticks_us = [0]
        """When `on_tick` is called, from a round's start."""

    @abstractmethod
    def on_round(self, step: Step, is_active: bool) -> None:
        """A round of training has begun."""

    def on_closing(self, step: Step) -> None:
        """The stage's last round has begun. Call `finish` once the last average is in."""
        self.finish()

    def on_tick(self, step: Step, tick: int) -> None:
        """Called at each of a round's ticks, which count from 0."""

    def on_mission(self, step: Step, mission: Mission) -> None:
        assert mission._task is not None
        assert mission.images is not None
        self.finish()
        seed = derive_seed(self.setup.seed, "task", self.setup.address, mission._task.stage)
        work = TaskData(mission._task, mission.images, mission.classes, seed)
        if self.method.begin(work):
            self.counts += np.bincount(work.labels, minlength=len(self.counts))
            self.work, self.round = work, -1
            self._keep_time(step, work)

    def on_timer(self, step: Step, tag: int) -> None:
        if self.work is not None and tag == _tag_of(self.work):
            self._keep_time(step, self.work)

    def _keep_time(self, step: Step, work: TaskData) -> None:
        schedule, ticks = self.schedule, len(self.ticks_us)
        number, within_us = divmod(
            step.now_us - schedule.start_us(work.task.stage), schedule.every_us
        )
        last = (schedule.rounds + 1) * ticks - 1
        passed = min(last, number * ticks + bisect_right(self.ticks_us, within_us) - 1)
        number, tick = divmod(passed, ticks)
        if number > self.round:
            self.round = number
            if number < schedule.rounds:
                self.on_round(step, len(work) > 0 and number in work.task.active)
            else:
                self.on_closing(step)
        self.on_tick(step, tick)
        if passed < last:
            number, tick = divmod(passed + 1, ticks)
            at_us = schedule.start_us(work.task.stage, number) + self.ticks_us[tick]
            step.set_timer(at_us, _tag_of(work))

    def learn(self) -> Model:
        assert self.work is not None
        seed = derive_seed(self.work.seed, self.round)
        return self.method.learn(self.work, seed, self.round / self.schedule.rounds)

    def finish(self) -> None:
        if self.work is not None:
            self.method.finish(self.work)
        self.work = None

    def state(self) -> State:
        work = None if self.work is None else self.work.state()
        return super().state() | {"work": work, "round": self.round}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.work, self.round = state["work"] and TaskData.restored(state["work"]), state["round"]


def _tag_of(work: TaskData) -> int:
    """A beat's is 0."""
    return 1 + work.task.stage


class LoneClient(Client):
    needs_two_way_links = False
    ignores = IsolatedPeer.ignores

    def on_round(self, step: Step, is_active: bool) -> None:
        if is_active:
            self.method.adopt(self.learn())


class _Update(NamedTuple):
    client: int
    number: int
    identity: int
    examples: int
    model: Model


class Server(Member):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        # It has no auxiliary heads, so it predicts with the model that it averaged last.
        initial, self.method = self.method.initial, FedAvg(setup._learner, setup._outfit)
        self.method.initial = initial
        self._updates: list[_Update] = []
        self._taken: dict[int, int] = {}
        self._served: dict[int, list[int]] = {}
        """Each client's latest request, and which try of it that was."""
        self._averaged: dict[int, list[int]] = {}
        """For each identity, the round of its latest average and the examples behind it."""
        self._averages = 0

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        match wire.decode(payload):
            case (Kind.CHECK_OUT, number, attempt, identity, earliest):
                served = self._served.get(sender, [0, 0])
                is_on_the_way = number == served[0] and step.is_sending(sender)
                if [number, attempt] > served and not is_on_the_way:
                    self._served[sender] = [number, attempt]
                    self._serve(step, sender, number, identity, earliest)
            case (Kind.CHECK_IN, number, identity, examples, model):
                if number > self._taken.get(sender, 0):
                    self._taken[sender] = number
                    self._take(
                        step, _Update(sender, number, identity, examples, self.unpack(model))
                    )
                else:
                    step.count_duplicate(len(payload))
                self._acknowledge(step, sender, UNASKED)
            case (Kind.ASK, _, question):
                self._acknowledge(step, sender, question)
            case _:
                raise wire.WireError("not a message for an aggregator in rounds")

    def is_sound(self, payload: bytes) -> bool:
        number, identity = wire.number, wire.label(self.schedule.domains)
        kinds = {
            Kind.CHECK_OUT: wire.fields(number, number, identity, number),
            Kind.CHECK_IN: wire.fields(number, identity, wire.count, self.is_model),
            Kind.ASK: wire.fields(number, number),
        }
        return wire.is_message(payload, kinds)

    def _serve(self, step: Step, client: int, number: int, identity: int, earliest: int) -> None:
        if identity in self._averaged and self._averaged[identity][0] >= earliest:
            payload, vectors, _ = self.message(self.method.pool[identity], Kind.CHECKED_OUT, number)
            step.send(client, payload, vectors=vectors)
        else:
            step.send(client, wire.encode(Kind.CHECKED_OUT, number, None))

    def _acknowledge(self, step: Step, client: int, question: int) -> None:
        fields = self.setup.incarnation, self._taken.get(client, 0), question
        step.send(client, wire.encode(Kind.UPDATE_ACK, *fields))

    def _take(self, step: Step, update: _Update) -> None:
        if not self._updates:
            every_us = self.schedule.every_us
            step.set_timer((self.schedule.number_at(step.now_us) + 1) * every_us - 1)
        self._updates.append(update)

    def on_timer(self, step: Step, tag: int) -> None:
        updates, self._updates = sorted(self._updates, key=lambda each: each[:2]), []
        for identity in sorted({update.identity for update in updates}):
            own = [update for update in updates if update.identity == identity]
            parts: list[tuple[float, Model]] = [(each.examples, each.model) for each in own]
            number, examples = self._averaged.get(identity, [0, 0])
            self._averaged[identity] = [
                self.schedule.number_at(step.now_us),
                sum(at.examples for at in own),
            ]
            if any(update.number <= number for update in own):
                # A late update knows nothing of those in the last average, so they count again.
                parts.append((examples, self.method.pool[identity]))
            self.method.identity, self._averages = identity, self._averages + 1
            self.method.adopt(weighted_mean(parts))

    def counters(self) -> dict[str, int]:
        return {"averages": self._averages}

    def state(self) -> State:
        return super().state() | {
            "updates": [[*each[:-1], each.model.pack(LOSSLESS)] for each in self._updates],
            "books": [self._taken, self._served, self._averaged, self._averages],
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._updates = [
            _Update._make([*fields, self.method.initial.unpack(model, LOSSLESS)])
            for *fields, model in state["updates"]
        ]
        self._taken, self._served, self._averaged, self._averages = state["books"]


class _Queued(NamedTuple):
    number: int
    ready_us: int
    message: Message


class StarClient(Client):
    aggregator = Server

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._beat, self._retry, self._delivery = Beat(setup), Retry(), Delivery(setup.incarnation)
        self._awaited = self._tries = 0
        """The number of the request that is open, or 0."""
        self._update: _Queued | None = None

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
        match wire.decode(payload):
            case (Kind.CHECKED_OUT, number, model) if number == self._awaited:
                self._take(step, model)
            case (Kind.CHECKED_OUT, _, _):
                step.count_duplicate(len(payload))
            case (Kind.UPDATE_ACK, _, taken, question):
                if self._update and self._update.number <= taken:
                    self._update = None
                self._delivery.answered(question)
            case _:
                raise wire.WireError("not a message for a client in rounds")
        self._speak(step)

    def is_sound(self, payload: bytes) -> bool:
        kinds = {
            Kind.CHECKED_OUT: wire.fields(wire.count, wire.optional(self.is_model)),
            Kind.UPDATE_ACK: wire.fields(*[wire.number] * 3),
        }
        return wire.is_message(payload, kinds)

    def _take(self, step: Step, model: Any) -> None:
        assert self.work is not None
        number, self._awaited = self._awaited, 0
        if model is not None:
            self.method.adopt(self.unpack(model))
        if self.round == self.schedule.rounds:
            self.finish()
            return
        fields = Kind.CHECK_IN, number, self.method.identity, len(self.work)
        ready_us = step.now_us + self.setup._learner.training_time_us
        self._update = _Queued(number, ready_us, self.message(self.learn(), *fields))

    def _speak(self, step: Step) -> None:
        if not step.links:
            return
        (aggregator,), update = step.links, self._update
        if update and can_ever_send(self.setup, step, len(update.message.payload)):
            self._beat.request(step)
            if step.now_us >= update.ready_us:
                self._delivery.press(step, aggregator, update.number, lambda: update.message)
        if self._awaited and can_ever_send(self.setup, step, HEADER_BYTES):
            self._beat.request(step)
            if self._retry.take_turn(step, aggregator):
                self._tries += 1
                fields = self._awaited, self._tries, self.method.identity, self._earliest()
                step.send(aggregator, wire.encode(Kind.CHECK_OUT, *fields))
                self._retry.expect_answer(step, aggregator, self.model_bytes)

    def _earliest(self) -> int:
        """The round of the oldest average that it wants."""
        if self.work is None or not self.method.is_carried_over:
            return 0
        return self.schedule.number_at(self.schedule.start_us(self.work.task.stage))

    def state(self) -> State:
        return super().state() | {
            "request": [self._awaited, self._tries, astuple(self._retry)],
            "update": self._update,
            "delivery": self._delivery.state(),
            "beat": self._beat.is_set,
        }

    def restore(self, state: State) -> None:
        super().restore(state)
        self._awaited, self._tries, retry = state["request"]
        self._retry, self._delivery = Retry(*retry), Delivery.restored(state["delivery"])
        if state["update"]:
            number, ready_us, message = state["update"]
            self._update = _Queued(number, ready_us, Message(*message))
        self._beat.is_set = state["beat"]


_LEAST_WEIGHT = 1e-30


class MeshClient(Client):
    needs_two_way_links = False
    ignores = (*Client.ignores, "every_us")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        ready_us, parts = setup._learner.training_time_us, setup._learner.mixes + 1
        left_us = self.schedule.every_us - ready_us
        # At the last one, the last mix's messages have had time to come.
        self.ticks_us = sorted({0, *(ready_us + at * left_us // parts for at in range(parts))})
        self._held: dict[int, tuple[float, Model]] = {}

    def on_round(self, step: Step, is_active: bool) -> None:
        self._held = {}
        if is_active and self.work is not None:
            self._hold(self.method.identity, float(len(self.work)), self.learn())

    def on_closing(self, step: Step) -> None:
        """The last round's weights go on mixing."""

    def on_tick(self, step: Step, tick: int) -> None:
        if tick + 1 < len(self.ticks_us):
            if self.ticks_us[tick] >= self.setup._learner.training_time_us:
                self._mix(step)
        elif self.round == self.schedule.rounds:
            self.finish()

    def _mix(self, step: Step) -> None:
        free = [neighbour for neighbour in step.links if not step.is_sending(neighbour)]
        for identity, (weight, model) in sorted(self._held.items()) if free else ():
            if step.budget_left < len(free) * self.model_bytes:  # Then they take turns.
                rng = Stream(self.setup.seed, "turns", self.setup.address, step.now_us, identity)
                free = [rng.take(free) for _ in range(int(step.budget_left) // self.model_bytes)]
            part = max(_LEAST_WEIGHT, weight / (len(free) + 1))
            payload, vectors, _ = self.message(model, Kind.MODEL_SHARE, identity, part)
            for neighbour in free:
                step.send(neighbour, payload, vectors=vectors)
            self._held[identity] = part, model

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        match wire.decode(payload):
            case (Kind.MODEL_SHARE, identity, weight, model):
                self._hold(identity, weight, self.unpack(model))
            case _:
                raise wire.WireError("not a message for a client that mixes models")

    def is_sound(self, payload: bytes) -> bool:
        def is_weight(field: object) -> bool:
            return type(field) is float and 0 < field < wire.MAX_MAGNITUDE

        share = wire.fields(wire.label(self.schedule.domains), is_weight, self.is_model)
        return wire.is_message(payload, {Kind.MODEL_SHARE: share})

    def _hold(self, identity: int, weight: float, model: Model) -> None:
        if old := self._held.get(identity):
            weight, model = weight + old[0], weighted_mean([old, (weight, model)])
        self._held[identity] = weight, model
        if identity == self.method.identity and self.work is not None:
            self.method.adopt(model)

    def state(self) -> State:
        held = [[at, weight, model.pack(LOSSLESS)] for at, (weight, model) in self._held.items()]
        return super().state() | {"held": held}

    def restore(self, state: State) -> None:
        super().restore(state)
        unpack = self.method.initial.unpack
        self._held = {at: (weight, unpack(model, LOSSLESS)) for at, weight, model in state["held"]}
