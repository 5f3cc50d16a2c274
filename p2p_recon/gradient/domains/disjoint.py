"""Disjoint: a model a domain. It is told every test example's domain.

A new model starts from the latest, as pFedDIL's starts from a match. From random weights it would
be no upper bound, since a short stage can't learn a hard domain.
"""

import numpy as np

from p2p_recon.basics.arrays import Floats
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.work import Work
from p2p_recon.prototypes.exam import Queries


class Disjoint(FedAvg):
    usual_rate = 0.03

    def begin(self, work: Work) -> bool:
        latest, self.identity = self.model, work.task.domain
        self.pool.setdefault(self.identity, latest)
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
