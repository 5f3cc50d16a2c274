"""How the peers of gossip SGD go on in a run that began with version 0.2, which has no timetable.

There a client waits by its own links, and trains only when it can send or has new examples.
"""

from p2p_recon.core.peer import PeerSetup, Step, can_ever_send
from p2p_recon.core.state import State
from p2p_recon.core.units import SECOND_US
from p2p_recon.core.workload import Mission
from p2p_recon.families.sgd.alone import LoneTrainer
from p2p_recon.families.sgd.fedavg import FedAvgAggregator, FedAvgClient
from p2p_recon.families.sgd.gossip_learning import GossipLearningPeer
from p2p_recon.families.sgd.peers import HEADER_BYTES, SgdPeer, SyncPeer, Timetable, patience_of


def wait_us(setup: PeerSetup, step: Step, *sizes: int) -> int:
    """Allow for messages of these sizes to cross the slowest link in turn, and for the patience."""
    total_us = round(patience_of(setup.options) * setup.every_us)
    for size in sizes:
        bits = 8 * setup.packets.cost(size) * SECOND_US
        links = step.links.values()
        total_us += max(link.round_trip_us + bits // link.bandwidth_bit_s for link in links)
    return total_us


class _Sgd(SgdPeer):
    def can_pay(self, step: Step, size: int) -> bool:
        """Spread a total budget only with `gossip.every: auto`."""
        setup = self.setup
        if not (size and setup.budget and setup.has_total and setup.pacing_span_us):
            return size <= step.room
        kept = setup.budget.amount * (1 - step.now_us / setup.pacing_span_us)
        return max(size, kept) <= step.room


class _Sync(_Sgd, SyncPeer):
    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self._timetable = Timetable((), 0, owed_rounds=-1)

    def _patience_us(self, step: Step) -> int:
        return wait_us(self.setup, step, self.compressor.size() + HEADER_BYTES)

    def _train(self, step: Step) -> None:
        self._round = self._round or 1
        super()._train(step)
        if self._is_idle:
            self.learner.train(self.learner.weights)

    def _stay_silent(self, step: Step, size: int) -> None:
        """Skip the round, unless there are models to mix."""
        if not step.links and any(held[-1][1] for held in self._inbox.values()):
            self._degree = 0
            self._await_models(step)
        elif step.links and can_ever_send(self.setup, step, size):
            self._request_beat(step)
        else:
            if self._in_training > self._in_weights:
                self.learner.adopt()
                self._in_weights = self._in_training
            self._is_idle = True
            if self.learner.examples > self._in_training:
                self._train(step)


class _Lone(LoneTrainer, _Sync):
    """A client trained to the end at once, and kept no state."""

    def on_mission(self, step: Step, mission: Mission) -> None:
        self.learner.fit()

    def restore(self, state: State) -> None:
        if state:
            super().restore(state)


class _FedAvgAggregator(FedAvgAggregator):
    def _deadline_us(self, step: Step) -> int:
        return step.now_us + wait_us(self.setup, step, self.compressor.size() + HEADER_BYTES)


class _FedAvgClient(FedAvgClient, _Sync):
    aggregator = _FedAvgAggregator

    def _patience_us(self, step: Step) -> int:
        there, back = (each.size() + HEADER_BYTES for each in (self.compressor, self._downlink))
        return wait_us(self.setup, step, there, there, back)


class _GossipLearning(GossipLearningPeer, _Sgd):
    def _is_on(self, step: Step) -> bool:
        can_send = bool(step.links) and can_ever_send(self.setup, step, self._size)
        return can_send and super()._is_on(step)

    def _stay_silent(self, step: Step) -> None:
        """A client that couldn't send didn't train."""

    def counters(self) -> dict[str, float]:
        return {}


EARLIER_PEERS = {
    LoneTrainer: _Lone,
    FedAvgClient: _FedAvgClient,
    GossipLearningPeer: _GossipLearning,
    SyncPeer: _Sync,
    SgdPeer: _Sgd,
}
