"""FedProx (Li et al., 2020): FedAvg, with μ/2 ‖w − g‖² holding a client near the last average."""

from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.training import Lesson


class FedProx(FedAvg):
    usual_strength = 0.1

    def train(self, work: Work, lesson: Lesson) -> Classifier:
        return super().train(work, lesson._replace(pulls=[(self.strength / 2, self.model)]))
