"""How much a class must have grown to be worth sending again.

A mean's squared error falls as 1 ÷ count, so for a given number of sends the regret is least when
each comes at a fixed multiple of the last count. No peer knows how long the run will be, so under a
budget that multiple rises as the budget drains, and the budget is never quite used up.
"""

import math

from p2p_recon.gossip.peer import PeerSetup, Step

_ROW_OVERHEAD = 16


class Growth:
    __slots__ = ("_setup", "_table_bytes", "_thrift", "_without_budget")

    def __init__(self, setup: PeerSetup, thrift: float, *, without_budget: float) -> None:
        """`thrift` is the growth asked for when one more table is all that is affordable."""
        self._setup, self._thrift, self._without_budget = setup, thrift, without_budget
        self._table_bytes = setup.classes * (setup.codec.size + _ROW_OVERHEAD)

    def share(self, step: Step, spent: float, classes_known: int) -> float:
        """`spent` is the peer's estimate of the bytes that the average client has cost so far."""
        setup = self._setup
        if setup.growth != "auto":
            return setup.growth
        if setup.budget is None:
            return self._without_budget
        tables_left = (setup.budget.bytes_by(step.now_us) - spent) / self._table_bytes
        if not setup.budget.is_rate:
            tables_left -= 1 - classes_known / setup.classes  # Kept for the classes to come.
        return self._thrift / tables_left if tables_left > 0 else math.inf
