"""DANN (Ganin et al., 2016) under FedAvg: a domain discriminator behind a gradient reversal.

With no replay a client has one domain at a time, so the other is that of its decoys.
"""

from functools import partial

import torch
from torch import nn

from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains.auxiliary import binary_loss
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.training import Batch, Lesson

_HIDDEN = 64


class Dann(FedAvg):
    usual_strength = 0.01

    def parts(self) -> nn.ModuleDict:
        layers = nn.Linear(self.width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1)
        return nn.ModuleDict({"discriminator": nn.Sequential(*layers)})

    def train(self, work: Work, lesson: Lesson) -> Classifier:
        parts = self.parts_of(self.model)

        def penalty(batch: Batch) -> torch.Tensor:
            own, other = (reversal(at, self.strength) for at in (batch.features, batch.companions))
            return binary_loss(parts["discriminator"](own), parts["discriminator"](other))

        lesson = lesson._replace(
            penalty=penalty,
            companions=partial(self.some_decoys, work),
            parameters=list(parts.parameters()),
        )
        return self.with_parts(super().train(work, lesson), parts)


def reversal(features: torch.Tensor, strength: float) -> torch.Tensor:
    """The same numbers, whose gradient is multiplied by −strength."""
    return (1 + strength) * features.detach() - strength * features
