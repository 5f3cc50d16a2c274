"""What pretraining minimises. Each takes an episode's embeddings."""

import torch
from torch.nn import functional

from p2p_recon.data.backbones.episodes import Episode
from p2p_recon.scenario.schema import OML_OUTPUTS, OML_RATE


def prototypical_loss(embeddings: torch.Tensor, episode: Episode) -> torch.Tensor:
    """Cross-entropy of the softmax over negative squared distances to the support means."""
    support, queries, truth = _split(embeddings, episode)
    distances = (queries[:, None] - support.mean(dim=1)).square().sum(dim=2)
    return functional.cross_entropy(-distances, truth)


def oml_loss(embeddings: torch.Tensor, episode: Episode) -> torch.Tensor:
    """The queries' cross-entropy once a zero linear head has had SGD on the support, in order.

    Such a head is a sum of its steps, each an error times an example. So its output needs only the
    products of examples, and the gradient through all the steps is cheap.
    """
    support, queries, truth = _split(embeddings, episode)
    examples = support.flatten(0, 1)
    targets = functional.one_hot(truth[:: episode.queries], max(OML_OUTPUTS, len(support)))
    products = examples @ examples.T
    steps = examples.new_zeros(0, targets.shape[1])
    for number, row in enumerate(products):
        error = targets[number // episode.support] - (row[:number] @ steps).softmax(dim=0)
        steps = torch.cat([steps, OML_RATE * error[None]])
    return functional.cross_entropy(queries @ examples.T @ steps[:, : len(support)], truth)


def _split(
    embeddings: torch.Tensor, episode: Episode
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The support by class, the queries, and the queries' places among the classes."""
    by_class = embeddings.reshape(-1, episode.support + episode.queries, embeddings.shape[1])
    truth = torch.arange(len(by_class), device=embeddings.device).repeat_interleave(episode.queries)
    return by_class[:, : episode.support], by_class[:, episode.support :].flatten(0, 1), truth
