"""A client of the aggregator. When active it checks the model out, trains it and checks it in.

Invariants:
- It predicts with the last average that it fetched, and never with what it made of that alone.
- Requests and updates are numbered by the round of the whole run, so a restart reuses no number.
- It asks until it is answered. An update is sent again only if the aggregator lacks it.
"""

from dataclasses import astuple
from typing import Any, NamedTuple

from p2p_recon.gossip import screening, wire
from p2p_recon.gossip.pacing import Beat, Retry, can_ever_send
from p2p_recon.gossip.peer import Mission, PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind
from p2p_recon.gradient.rounds.client import Client
from p2p_recon.gradient.rounds.member import HEADER_BYTES
from p2p_recon.gradient.rounds.server import Server
from p2p_recon.gradient.star.delivery import Delivery, Message


class _Update(NamedTuple):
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
        self._update: _Update | None = None

    def on_mission(self, step: Step, mission: Mission) -> None:
        self._awaited = 0
        super().on_mission(step, mission)

    def on_round(self, step: Step, is_active: bool) -> None:
        if is_active and not self._awaited:
            self._ask(step)

    def on_closing(self, step: Step) -> None:
        self._ask(step)

    def _ask(self, step: Step) -> None:
        self._awaited = self.course.number_at(step.now_us)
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
            Kind.CHECKED_OUT: screening.fields(screening.count, screening.optional(self.is_model)),
            Kind.UPDATE_ACK: screening.fields(*[screening.number] * 3),
        }
        return screening.is_message(payload, kinds)

    def _take(self, step: Step, model: Any) -> None:
        assert self.work is not None
        number, self._awaited = self._awaited, 0
        if model is not None:
            self.method.adopt(self.unpack(model))
        if self.round == self.course.rounds:
            self.finish()
            return
        fields = Kind.CHECK_IN, number, self.method.identity, len(self.work)
        ready_us = step.now_us + self.setup._learner.training_time_us
        self._update = _Update(number, ready_us, self.message(self.learn(), *fields))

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
        return self.course.number_at(self.course.start_us(self.work.task.stage))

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
            self._update = _Update(number, ready_us, Message(*message))
        self._beat.is_set = state["beat"]
