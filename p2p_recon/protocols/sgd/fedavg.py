"""`fedavg` on the model of gossip SGD: the star (McMahan et al., 2017, arXiv 1602.05629).

Each round, clients train from the aggregator's model and send how theirs changed. The aggregator
adds the mean change, weighted by examples, and answers with its model.

Departures from the paper:
- Every client is sent each model, since every client is evaluated. With `missions.active`, each
  sends its change with that chance, and otherwise a few bytes.
- A sparse codec applies to the changes only. The aggregator's model then travels in float32.
- After its patience, the aggregator averages the changes that it has. A client that gets no answer
  goes on from its own model. An aggregator that loses its memory starts the training again.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from p2p_recon.core.arrays import Floats
from p2p_recon.core.codec import Codecs, Float32
from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.plugins import option
from p2p_recon.core.state import Saved
from p2p_recon.protocols.sgd.compression import Compressor
from p2p_recon.protocols.sgd.peer import Received, RoundModel, SgdPeer, SyncPeer, transfer_us
from p2p_recon.protocols.wire import Messages, Number


class Update(NamedTuple):
    """This message holds the change in a client's weights. With no examples, it holds no bytes."""

    round: Number
    examples: Number
    change: bytes


TO_AGGREGATOR = Messages({43: Update})


def _downlink(peer: SgdPeer) -> Compressor:
    codecs = peer.setup.codecs
    dense = Codecs(Float32) if peer.compressor.is_sparse or codecs is None else codecs
    return peer.new_compressor(dense, peer.setup.options.error_feedback)


class FedAvgAggregator(SgdPeer):
    _updates: Saved[dict[int, Update]]
    _averages: Saved[int]
    _downlink: Saved[Compressor]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._updates, self._averages, self._downlink = {}, 0, _downlink(self)

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        if not self._updates and step.links:
            patience_us = round(self.setup.options.patience * self.setup.every_us)
            wait_us = transfer_us(self.setup, step, self.compressor.size()) + patience_us
            step.set_timer(step.now_us + wait_us, self._averages)
        self._updates[sender] = TO_AGGREGATOR.decode(payload)
        if len(self._updates) >= len(step.links):
            self.on_timer(step, self._averages)

    def on_timer(self, step: Step, tag: int) -> None:
        if tag != self._averages:
            return
        updates, self._updates, weights = sorted(self._updates.items()), {}, self.learner.weights
        total = sum(update.examples for _, update in updates)
        for _, (_, examples, change) in updates:
            if examples:
                weights = weights + examples / total * self.compressor.unpack(change, None)
        self.learner.adopt(weights)
        self._averages += 1
        packed, rounds = self._downlink.pack_model(weights), {at.round for _, at in updates}
        answers = {at: SyncPeer.messages.encode(RoundModel(at, 0, packed)) for at in rounds}
        for client, update in updates:
            if client in step.links:
                step.send(client, answers[update.round], vectors=len(packed))

    def is_sound(self, payload: bytes) -> bool:
        if not TO_AGGREGATOR.is_sound(payload, self.setup):
            return False
        _, examples, change = TO_AGGREGATOR.decode(payload)
        return not examples or self.compressor.is_sound(change)

    def counters(self) -> dict[str, float]:
        return {"averages": self._averages}


class FedAvgClient(SyncPeer):
    @dataclass(frozen=True)
    class Options(SyncPeer.Options):
        active: float = option(1.0, key="missions.active")

    aggregator = FedAvgAggregator
    _start: Saved[Floats]
    """The next change is measured from these weights."""

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._start, self._downlink = self.learner.initial, _downlink(self)

    def send_round(self, step: Step, targets: list[int]) -> None:
        is_active = self.rng.chance(self.setup.options.active)
        examples = self.learner.examples * is_active
        change = self.compressor.pack_change(self.outgoing() - self._start) if examples else b""
        payload = TO_AGGREGATOR.encode(Update(self.round, examples, change))
        step.send(targets[0], payload, vectors=len(change))

    def patience_us(self, step: Step) -> int:
        """Allow for the change to go, for the aggregator's own wait, and for its model to come."""
        there_us = transfer_us(self.setup, step, self.compressor.size())
        return (
            there_us
            + super().patience_us(step)
            + transfer_us(self.setup, step, self._downlink.size())
        )

    def read(self, sender: int, messages: list[RoundModel]) -> Received:
        return Received(self._downlink.unpack(messages[-1].weights, None), 0)

    def mix(self, own: Floats, received: dict[int, Received]) -> Floats:
        self._start = next((theirs.weights for theirs in received.values()), own)
        return self._start

    def has_sound_weights(self, message: Any) -> bool:
        return self._downlink.is_sound(message.weights)
