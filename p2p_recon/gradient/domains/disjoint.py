"""Disjoint: a model a domain, each from the start. It is told every test example's domain."""

import numpy as np

from p2p_recon.arrays import Floats
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.work import Work
from p2p_recon.prototypes.exam import Queries


class Disjoint(FedAvg):
    def begin(self, work: Work) -> bool:
        self.identity = work.task.domain
        self.adopt(self.model)
        return True

    def logits(self, queries: Queries) -> Floats:
        """A domain that it hasn't met goes to the latest model."""
        logits = super().logits(queries)
        for domain, model in self.pool.items():
            rows = np.flatnonzero(queries.domains == domain)
            logits[rows] = model.logits(self.features(self.front_for(model), queries)[rows])
        return logits

    def front_for(self, model: Classifier) -> Classifier:
        """The model whose layers come before this one's head."""
        return model
