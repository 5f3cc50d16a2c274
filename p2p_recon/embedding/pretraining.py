"""Pretraining conv4 on episodes of the base classes, as in prototypical networks."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.arrays import Images, Integers
from p2p_recon.cache import Arrays
from p2p_recon.embedding.conv4 import as_input, build_conv4, weights_of
from p2p_recon.progress import Update
from p2p_recon.scenario.schema import Pretraining
from p2p_recon.streams import Stream


class Episode(NamedTuple):
    images: Images
    """Class after class, each with its support and then its queries."""
    classes: int
    support: int
    queries: int
    labels: tuple[int, ...] = ()
    """Of each class, among all that pretraining draws from."""


def draw_episodes(
    images: Images, labels: Integers, settings: Pretraining, *, quarter_turns: bool
) -> Iterator[Episode]:
    """k-shot augmentation: each episode draws its own numbers of support and query examples."""
    luck = Stream(settings.seed, "episodes")
    rows_of = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    classes = [(rows, turns) for rows in rows_of for turns in range(4 if quarter_turns else 1)]
    ways = min(settings.classes, len(classes))
    smallest = min(map(len, rows_of))
    choices = settings.max_shots - settings.min_shots + 1
    for _ in range(settings.episodes):
        support = min(settings.min_shots + luck.below(choices), smallest - 1)
        queries = min(settings.min_shots + luck.below(choices), smallest - support)
        unused_classes, blocks = list(enumerate(classes)), []
        drawn = []
        for _ in range(ways):
            label, (rows, turns) = luck.take(unused_classes)
            drawn.append(label)
            unused_rows = list(rows)
            chosen = [luck.take(unused_rows) for _ in range(support + queries)]
            blocks.append(np.rot90(images[chosen], turns, axes=(2, 3)))
        yield Episode(np.concatenate(blocks), ways, support, queries, tuple(drawn))


def pretrain(
    episodes: Iterator[Episode],
    channels: int,
    classes: int,
    settings: Pretraining,
    device: str,
    update: Update,
) -> Arrays:
    with (
        torch.random.fork_rng(devices=[0] if device == "cuda" else []),
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
    ):
        torch.manual_seed(settings.seed)
        network = build_conv4(channels).to(device)
        parameters = list(network.parameters())
        head = None
        if settings.loss == "classification":
            head = nn.LazyLinear(classes, device=device)
            parameters += head.parameters()
        optimiser = torch.optim.Adam(parameters, settings.learning_rate)
        schedule = torch.optim.lr_scheduler.StepLR(optimiser, settings.halve_every, gamma=0.5)
        losses: deque[float] = deque(maxlen=50)
        for number, episode in enumerate(episodes, 1):
            embeddings = network(as_input(episode.images, device))
            embeddings = functional.dropout(embeddings, settings.dropout)
            if head is None:
                loss = episode_loss(embeddings, episode)
            else:
                truth = torch.tensor(episode.labels, device=device)
                truth = truth.repeat_interleave(episode.support + episode.queries)
                loss = functional.cross_entropy(head(embeddings), truth)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            schedule.step()
            losses.append(loss.item())
            status = f"episode {number}/{settings.episodes}, loss {np.mean(losses):.2f}"
            update(number / settings.episodes, status)
    return weights_of(network)


def episode_loss(embeddings: torch.Tensor, episode: Episode) -> torch.Tensor:
    """Cross-entropy of the softmax over negative squared distances to the support means."""
    by_class = embeddings.reshape(episode.classes, episode.support + episode.queries, -1)
    prototypes = by_class[:, : episode.support].mean(dim=1)
    queries = by_class[:, episode.support :].flatten(0, 1)
    distances = (queries[:, None] - prototypes).square().sum(dim=2)
    truth = torch.arange(episode.classes, device=embeddings.device)
    return functional.cross_entropy(-distances, truth.repeat_interleave(episode.queries))
