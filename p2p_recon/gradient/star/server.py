"""The aggregator. It averages once every linked client has sent an update, or on a deadline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import has_total
from p2p_recon.gossip.peer import PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind
from p2p_recon.gradient.classifier import LOSSLESS, Classifier, average
from p2p_recon.gradient.star.delivery import UNASKED, Delivery, Message
from p2p_recon.gradient.star.member import StarMember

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
        self._updates: list[tuple[int, Classifier]] = []
        self._offered: list[Sequence[Any]] = []
        self._added_in: dict[tuple[int, int], int] = {}
        """The revision in which each exemplar came."""

    def refine(self, model: Classifier, seed: int) -> Classifier:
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
