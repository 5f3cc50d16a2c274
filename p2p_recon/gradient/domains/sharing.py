"""Sharing: common front layers, and a head a domain. It is told every test example's domain."""

from dataclasses import replace

from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.disjoint import Disjoint
from p2p_recon.gradient.domains.work import Work


class Sharing(Disjoint):
    usual_rate = 0.1

    def begin(self, work: Work) -> bool:
        front, self.identity = self.model, work.task.domain
        self.adopt(replace(front, head=self.model.head))
        return True

    def front_for(self, model: Classifier) -> Classifier:
        return self.model
