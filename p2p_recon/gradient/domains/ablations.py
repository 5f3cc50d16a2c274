"""pFedDIL, each time without one of its parts."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from p2p_recon.basics.arrays import Floats
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.auxiliary import binary_loss
from p2p_recon.gradient.domains.pfeddil import PFedDil
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.training import Batch, Lesson, train
from p2p_recon.prototypes.exam import Queries


class NoMigration(PFedDil):
    def intensities(self) -> dict[int, float]:
        return {}


class NoCorrelation(PFedDil):
    """Every model counts the same, in migration and in prediction. Selection is as it was."""

    def intensities(self) -> dict[int, float]:
        return {identity: 1 / len(self.matches) for identity in self.matches}

    def claim(self, identity: int, queries: Queries) -> Floats:
        return np.zeros(1, np.float32)


class NoSharedLayers(PFedDil):
    """Each auxiliary head has a whole network of its own, which only its client trains."""

    def new_head(self) -> Classifier:
        return replace(super().new_head(), weights=self.initial.weights)

    def layers_under_head(self, identity: int) -> Classifier:
        return self.heads[identity]

    def train(self, work: Work, lesson: Lesson) -> Classifier:
        def penalty(batch: Batch) -> torch.Tensor:
            return binary_loss(batch.logits, batch.head(batch.companions))

        # With one class the cross-entropy is 0, which leaves the penalty.
        own = lesson._replace(
            labels=0 * lesson.labels, penalty=penalty, companions=partial(self.some_decoys, work)
        )
        self.heads[self.identity] = train(
            self.heads[self.identity], own, self.settings, self.outfit
        )
        return self.migrate(work, lesson)
