"""`squared-step`: the merge of the code published with Federated Reconnaissance, as an ablation.

There a client first moves its copy of a prototype by n/(k+n) of the way to its batch's mean. The
server then takes that for the batch's mean, and moves by the same share of that way.
"""

from p2p_recon.basics.arrays import Floats
from p2p_recon.gossip.central import Aggregator, CentralClient


class SquaredStepAggregator(Aggregator):
    def absorb(self, label: int, mean: Floats, count: int) -> None:
        old, share = self.table.means[label], count / (self.table.counts[label] + count)
        super().absorb(label, old + share * (mean - old), count)


class SquaredStepClient(CentralClient):
    aggregator = SquaredStepAggregator
