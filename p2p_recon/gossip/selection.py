"""Which neighbours a baseline talks to: `gossip.fanout` of them, at random."""

from p2p_recon.basics.streams import Stream
from p2p_recon.gossip.peer import PeerSetup


class Selection:
    def __init__(self, setup: PeerSetup, usual_fanout: int | None) -> None:
        """A fan-out of None is every neighbour."""
        self.luck = Stream(setup.seed, "peer", setup.address)
        named = {"auto": usual_fanout, "all": None}
        self._fanout = setup.fanout if isinstance(setup.fanout, int) else named[setup.fanout]
        self.pushes, self.pulls = setup.exchange != "pull", setup.exchange != "push"

    def pick(self, neighbours: list[int]) -> list[int]:
        count = min(self._fanout or len(neighbours), len(neighbours))
        return [self.luck.take(neighbours) for _ in range(count)]
