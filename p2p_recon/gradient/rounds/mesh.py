"""A client with no server: neighbours average the models of each identity by push-sum.

A trained model starts with a weight of its examples. At each mix a client keeps an equal part of
every weight that it holds, and sends one to each neighbour with its model. It does so for every
identity, so a model gets past clients that are on another task.

Invariant: within a round and with no loss, an identity's weights add up to the examples trained on,
and its weighted models to their weighted sum. So each client's model tends to the server's average.
A message that is lost or repeated only shifts weight, so nothing is acknowledged.
"""

from p2p_recon.basics.streams import Stream
from p2p_recon.gossip import screening, wire
from p2p_recon.gossip.peer import PeerSetup, State, Step
from p2p_recon.gossip.wire import Kind
from p2p_recon.gradient.classifier import LOSSLESS, Classifier, weighted_mean
from p2p_recon.gradient.rounds.client import Client

_LEAST_WEIGHT = 1e-30


class MeshClient(Client):
    needs_two_way_links = False
    ignores = (*Client.ignores, "every_us")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        ready_us, parts = setup._learner.training_time_us, setup._learner.mixes + 1
        left_us = self.course.every_us - ready_us
        # At the last one, the last mix's messages have had time to come.
        self.ticks_us = sorted({0, *(ready_us + at * left_us // parts for at in range(parts))})
        self._held: dict[int, tuple[float, Classifier]] = {}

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
        elif self.round == self.course.rounds:
            self.finish()

    def _mix(self, step: Step) -> None:
        free = [neighbour for neighbour in step.links if not step.is_sending(neighbour)]
        for identity, (weight, model) in sorted(self._held.items()) if free else ():
            if step.budget_left < len(free) * self.model_bytes:  # Then they take turns.
                luck = Stream(self.setup.seed, "turns", self.setup.address, step.now_us, identity)
                free = [luck.take(free) for _ in range(int(step.budget_left) // self.model_bytes)]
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
            return type(field) is float and 0 < field < screening.MAX_MAGNITUDE

        share = screening.fields(screening.label(self.course.domains), is_weight, self.is_model)
        return screening.is_message(payload, {Kind.MODEL_SHARE: share})

    def _hold(self, identity: int, weight: float, model: Classifier) -> None:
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
