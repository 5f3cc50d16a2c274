"""The loss that meta-trains OML's encoder (Javed and White, 2019)."""

import torch
from torch import nn
from torch.nn import functional

from p2p_recon.data.backbones.pretraining import Episode, Loss, support_and_queries
from p2p_recon.families.incremental.oml import OML_OUTPUTS, OML_RATE

_SPARSE_BIAS = -2.0
"""OML needs embeddings that are mostly 0, and takes very long to find that out for itself."""


class OmlLoss(Loss):
    """The queries' cross-entropy once a zero linear head has had SGD on the support.

    Such a head is a sum of its steps, in order, each an error times an example. So its output needs
    only the products of examples, and the gradient through all the steps is cheap.
    """

    def prepare(self, network: nn.Module, *_: object) -> None:
        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
        nn.init.constant_(norms[-1].bias, _SPARSE_BIAS)

    def __call__(self, embeddings: torch.Tensor, episode: Episode) -> torch.Tensor:
        support, queries, truth = support_and_queries(embeddings, episode)
        examples = support.flatten(0, 1)
        targets = functional.one_hot(truth[:: episode.queries], max(OML_OUTPUTS, len(support)))
        products = examples @ examples.T
        steps = examples.new_zeros(0, targets.shape[1])
        for number, row in enumerate(products):
            error = targets[number // episode.support] - (row[:number] @ steps).softmax(dim=0)
            steps = torch.cat([steps, OML_RATE * error[None]])
        return functional.cross_entropy(queries @ examples.T @ steps[:, : len(support)], truth)
