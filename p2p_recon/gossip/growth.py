"""How much a class must have grown to be worth sending again.

A mean's squared error falls as 1 ÷ count, so for a given number of sends the regret is least when
each comes at a fixed multiple of the last count. No peer knows how long the run will be, so under a
budget that multiple rises as the budget drains.
"""

import math

from p2p_recon.gossip.pacing import has_total
from p2p_recon.gossip.peer import PeerSetup, Step

_ROW_OVERHEAD = 16


def tables_left(setup: PeerSetup, bytes_left: float, classes_known: int) -> float:
    """How many more times every class could be received. A total keeps some for unseen classes."""
    tables = bytes_left / (setup.classes * (setup.codec.size + _ROW_OVERHEAD))
    return tables - (1 - classes_known / setup.classes if has_total(setup) else 0)


def growth_needed(
    setup: PeerSetup, step: Step, thrift: float, spent: float, classes_known: int
) -> float:
    """`thrift` is what is needed with one table left, and `spent` the average client's bytes."""
    if setup.growth != "auto":
        return setup.growth
    if setup.budget is None:
        return 0
    tables = tables_left(setup, setup.budget.bytes_by(step.now_us) - spent, classes_known)
    return thrift / tables if tables > 0 else math.inf
