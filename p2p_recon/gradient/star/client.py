"""A client. It trains at each mission, and predicts with that model until an average comes."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from p2p_recon.basics.arrays import Images, Integers
from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import can_ever_send
from p2p_recon.gossip.peer import Mission, PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.exemplars import exemplars_of
from p2p_recon.gradient.star.delivery import UNASKED, Delivery, Message
from p2p_recon.gradient.star.member import StarMember
from p2p_recon.gradient.star.server import AveragingServer


class _Update(NamedTuple):
    number: int
    ready_us: int
    message: Message


class AveragingClient(StarMember):
    aggregator = AveragingServer

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._their_incarnation = self._revision = self._trained = 0
        self._delivery = Delivery(setup.incarnation)
        self._unacknowledged: list[_Update] = []
        if setup.incarnation:
            empty = wire.encode(Kind.UPDATE, setup.incarnation, 0, 0, None, [])
            self._unacknowledged.append(_Update(0, 0, Message(empty)))

    @abstractmethod
    def learn(self, images: Images, labels: Integers, seed: int) -> Classifier:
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
        self._unacknowledged.append(_Update(self._trained, ready_us, message))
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
            _Update(number, ready_us, Message(*message))
            for number, ready_us, message in state["unacknowledged"]
        ]
        self._delivery = Delivery.restored(state["delivery"])
