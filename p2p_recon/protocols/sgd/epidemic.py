"""`epidemic`: Epidemic Learning, as EL-Local (de Vos et al., 2023, arXiv 2310.01972).

Each round, a client trains, sends its model to s clients drawn at random, and takes the plain mean
of its own model and those that it received.

Departures from the paper:
- The paper assumes that anyone can reach anyone. Here the draw is among a client's neighbours, so
  the paper's method needs `topology.generator: complete`.
- A client can't know who has drawn it, so it waits out its patience in every round.
"""

from dataclasses import dataclass
from typing import Literal

from p2p_recon.core.arrays import Floats
from p2p_recon.core.peer import Step
from p2p_recon.core.plugins import option
from p2p_recon.protocols.sgd.peer import Received, SyncPeer


class EpidemicPeer(SyncPeer):
    @dataclass(frozen=True)
    class Options(SyncPeer.Options):
        fanout: int | Literal["all", "auto"] = option("auto", key="gossip.fanout")

    needs_two_way_links, ignores = False, ("growth", "exchange")

    def targets(self, step: Step) -> list[int]:
        """Draw s neighbours. By default s is the paper's ⌈log₂ n⌉, for n − 1 neighbours."""
        neighbours, given = sorted(step.links), self.setup.options.fanout
        count = {"auto": len(neighbours).bit_length(), "all": len(neighbours)}.get(given, given)
        return [self.rng.take(neighbours) for _ in range(min(count, len(neighbours)))]

    def mix(self, own: Floats, received: dict[int, Received]) -> Floats:
        return sum((theirs.weights for theirs in received.values()), own) / (1 + len(received))

    def counters(self) -> dict[str, float]:
        return {"rounds": super().counters()["rounds"]}
