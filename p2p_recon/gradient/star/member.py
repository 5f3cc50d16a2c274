"""What the aggregator and its clients share: a model, exemplars, and a message that has both."""

from collections.abc import Sequence

from p2p_recon.basics.streams import derive_seed
from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import Beat
from p2p_recon.gossip.peer import PeerSetup, State, Step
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
