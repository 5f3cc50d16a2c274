"""What the aggregator and its clients share: a model, exemplars, and a message that has both."""

import math
from collections.abc import Sequence

from p2p_recon.basics.streams import derive_seed
from p2p_recon.gossip import screening, wire
from p2p_recon.gossip.pacing import Beat
from p2p_recon.gossip.peer import PeerSetup, State, Step
from p2p_recon.gossip.screening import array_of, fields, optional, whole
from p2p_recon.gossip.wire import Kind
from p2p_recon.gradient.classifier import LOSSLESS, Classifier
from p2p_recon.gradient.exemplars import Exemplar
from p2p_recon.gradient.peer import NetworkPeer
from p2p_recon.gradient.star.delivery import Message


class StarMember(NetworkPeer):
    ignores = ("growth", "exchange", "fanout")

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.memory = self.outfit.memory
        self.beat = Beat(setup)

    def message(
        self, kind: int, numbers: Sequence[int], model: Classifier, exemplars: list[Exemplar]
    ) -> Message:
        packed = model.pack(self.setup.codec_name)
        payload = wire.encode(kind, self.setup.incarnation, *numbers, packed, exemplars)
        vectors = sum(map(len, packed[-1])) + sum(len(each.pixels) for each in exemplars)
        return Message(payload, vectors, wire.ID_BYTES * len(exemplars))

    def is_sound(self, payload: bytes) -> bool:
        classes = max(self.setup.classes, int(self.outfit.model.classes.max()) + 1)
        number, size = screening.number, math.prod(self.outfit.image_shape)

        def model(field: object) -> bool:
            return self.outfit.model.is_packed(field, self.setup.codec_name, classes)

        def pixels(field: object) -> bool:
            return type(field) is bytes and len(field) == size

        exemplars = array_of(fields(screening.label(classes), whole(0, 2**64 - 1), pixels))
        kinds: dict[int, screening.Check] = {Kind.ASK: fields(number, number)}
        if self.aggregator is None:
            kinds[Kind.UPDATE] = fields(number, number, number, optional(model), exemplars)
            kinds[Kind.MODEL_ACK] = fields(number, number, number)
        else:
            kinds[Kind.MODEL] = fields(number, number, number, model, exemplars)
            kinds[Kind.UPDATE_ACK] = fields(number, whole(-1), number)
        return screening.is_message(payload, kinds)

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
