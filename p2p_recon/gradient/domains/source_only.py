"""Source-Only: FedAvg on a client's first domain, and nothing after it."""

from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.work import Work


class SourceOnly(FedAvg):
    usual_rate = 0.03

    def begin(self, work: Work) -> bool:
        return work.task.stage == 0
