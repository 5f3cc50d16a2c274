"""`average`: gossip learning. Neighbours average their means, each weighted by its age.

A class's age is the examples that it has learned from along its longest history: a mission adds to
it, and a merge keeps the greater. So counts don't explode, but an example's weight in a mean
depends on the routes that it took, and one that two clients saw is learned twice.
"""

import numpy as np

from p2p_recon.gossip.table_peer import TablePeer
from p2p_recon.prototypes.means import Prototypes


class AveragePeer(TablePeer):
    def merge(self, rows: Prototypes) -> None:
        ages = np.maximum(self.weights[rows.classes], rows.counts)
        self.absorb(rows)
        self.weights[rows.classes] = ages
