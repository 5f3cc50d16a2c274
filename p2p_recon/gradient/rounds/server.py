"""The aggregator. At each round's end it averages the updates of each identity, by their examples.

It only answers, so a client that asks for nothing costs nothing.
"""

from typing import NamedTuple

from p2p_recon.gossip import screening, wire
from p2p_recon.gossip.peer import PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind
from p2p_recon.gradient.classifier import LOSSLESS, Classifier, weighted_mean
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.rounds.member import Member
from p2p_recon.gradient.star.delivery import UNASKED


class _Update(NamedTuple):
    client: int
    number: int
    identity: int
    examples: int
    model: Classifier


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
        number, identity = screening.number, screening.label(self.course.domains)
        kinds = {
            Kind.CHECK_OUT: screening.fields(number, number, identity, number),
            Kind.CHECK_IN: screening.fields(number, identity, screening.count, self.is_model),
            Kind.ASK: screening.fields(number, number),
        }
        return screening.is_message(payload, kinds)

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
            every_us = self.course.every_us
            step.set_timer((self.course.number_at(step.now_us) + 1) * every_us - 1)
        self._updates.append(update)

    def on_timer(self, step: Step, tag: int) -> None:
        updates, self._updates = sorted(self._updates, key=lambda each: each[:2]), []
        for identity in sorted({update.identity for update in updates}):
            own = [update for update in updates if update.identity == identity]
            parts: list[tuple[float, Classifier]] = [(each.examples, each.model) for each in own]
            number, examples = self._averaged.get(identity, [0, 0])
            self._averaged[identity] = [
                self.course.number_at(step.now_us),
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
