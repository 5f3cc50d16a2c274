"""`naive`: the paper's Algorithm 1 between peers, with no bookkeeping. It exists to show the harm.

On each beat a client sends its whole table to one random neighbour, who takes it as new examples.
Every echo is counted again, so counts grow exponentially, the first examples drown out all later
ones, and the fleet never falls silent.
"""

from p2p_recon.gossip.table_peer import TablePeer
from p2p_recon.prototypes.means import Prototypes


class NaivePeer(TablePeer):
    def merge(self, rows: Prototypes) -> None:
        self.absorb(rows)
