"""What a peer can afford to send, and to whom a baseline sends it.

A class is worth sending again once it has grown enough. A mean's squared error falls as 1 ÷ count,
so for a given number of sends the regret is least when each comes at a fixed multiple of the last
count. No peer knows how long the run will be, so under a budget that multiple rises as it drains.
"""

import math
from dataclasses import dataclass
from typing import Literal

from p2p_recon.core.peer import PeerSetup, Step
from p2p_recon.core.plugins import listed
from p2p_recon.core.state import Saved, Stateful
from p2p_recon.core.streams import Stream
from p2p_recon.scenario.fields import Count, Ratio

_CLASS_OVERHEAD = 16


def tables_left(setup: PeerSetup, bytes_left: float, classes_known: int) -> float:
    """Count how many more times every class could be received. A total saves for unseen classes."""
    tables = bytes_left / (setup.classes * (setup.codec.size + _CLASS_OVERHEAD))
    return tables - (1 - classes_known / setup.classes if setup.has_total else 0)


@dataclass(frozen=True)
class Growth:
    """A protocol's `Options` extend these to take `gossip.growth` as the built-ins do."""

    growth: Ratio | Literal["auto"] = listed(
        "auto",
        "A class is sent again once its count has grown by this share. More saves bytes, and "
        "leaves prototypes staler. `auto` follows the budget.",
    )


def growth_needed(
    setup: PeerSetup, step: Step, thrift: float, spent: float, classes_known: int
) -> float:
    """Return the share by which a class must grow before it is sent again.

    `thrift` is that share with one table left, and `spent` is the average client's bytes.
    """
    if setup.options.growth != "auto":
        return float(setup.options.growth)
    if setup.budget is None:
        return 0
    tables = tables_left(setup, setup.budget.bytes_by(step.now_us) - spent, classes_known)
    return thrift / tables if tables > 0 else math.inf


class Selection(Stateful):
    """This chooses the neighbours that a baseline talks to, at random."""

    @dataclass(frozen=True)
    class Options(Growth):
        exchange: Literal["push", "pull", "both"] = listed(
            "push",
            "Whether a baseline protocol sends to the neighbours that it picks, asks them, or "
            "both.",
        )
        fanout: Count | Literal["all", "auto"] = listed(
            "auto",
            "The number of neighbours that a baseline protocol picks at once. `auto` is `all` for"
            " `flood`, and otherwise 1.",
        )

    rng: Saved[Stream]

    def __init__(self, setup: PeerSetup, usual_fanout: int | None) -> None:
        """Set up the choice. A fan-out of None means every neighbour."""
        self.rng, options = Stream(setup.seed, "peer", setup.address), setup.options
        self._fanout = {"auto": usual_fanout, "all": None}.get(options.fanout, options.fanout)
        self.pushes, self.pulls = options.exchange != "pull", options.exchange != "push"

    def pick(self, neighbours: list[int]) -> list[int]:
        count = min(self._fanout or len(neighbours), len(neighbours))
        return [self.rng.take(neighbours) for _ in range(count)]
