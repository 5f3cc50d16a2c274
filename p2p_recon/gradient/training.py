"""The one loop of SGD that the gradient methods share, and their models' predictions."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from p2p_recon.arrays import Floats, Images, Integers
from p2p_recon.embedding.backbone import FrozenBackbone
from p2p_recon.embedding.device import seeded_torch
from p2p_recon.embedding.networks import as_input, loaded_network, weights_of
from p2p_recon.embedding.pretraining import MOMENTUM
from p2p_recon.errors import RunError
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.machine import reused_memory
from p2p_recon.scenario.learner import Learner

RATE = 0.01
EPOCHS_A_RATE = 30
"""After so many, the rate falls to a tenth."""

Penalty: TypeAlias = Callable[[torch.Tensor, Integers], torch.Tensor]
"""A method's own term of the loss, from a batch's logits and its rows among the images."""


class Lesson(NamedTuple):
    images: Images
    labels: Integers
    steps: int
    seed: int
    penalty: Penalty | None = None


def steps_in(epochs: int, examples: int, settings: Learner) -> int:
    return epochs * math.ceil(examples / settings.batch)


def train(model: Classifier, lesson: Lesson, settings: Learner, outfit: Outfit) -> Classifier:
    """Cross-entropy over all the model's classes, which include the lesson's."""
    device, rate = outfit.device, settings.learning_rate or RATE
    truth = torch.tensor(model.classes.searchsorted(lesson.labels), device=device)
    with seeded_torch(lesson.seed, device), reused_memory():
        network = loaded_network(outfit.backbone, model.weights).to(device)
        # Batch norm can't take its statistics from a single image.
        network.train(len(truth) > 1)
        head = torch.tensor(model.head, device=device, requires_grad=True)
        optimiser = torch.optim.SGD(
            [*network.parameters(), head],
            momentum=MOMENTUM,
            nesterov=True,
            weight_decay=settings.weight_decay,
        )
        for epoch, rows in itertools.islice(_batches(lesson, settings), lesson.steps):
            optimiser.param_groups[0]["lr"] = rate * 0.1 ** (epoch // EPOCHS_A_RATE)
            embeddings = network(as_input(lesson.images[rows], device))
            logits = functional.linear(embeddings, head[:, :-1], head[:, -1])
            loss = functional.cross_entropy(logits, truth[rows])
            if lesson.penalty:
                loss = loss + lesson.penalty(logits, rows)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
    if not head.isfinite().all():
        raise RunError("training diverged; lower learner.learning_rate")
    return replace(model, weights=weights_of(network), head=head.detach().cpu().numpy())


def _batches(lesson: Lesson, settings: Learner) -> Iterator[tuple[int, Integers]]:
    """Of even sizes, so that none is a remnant too small for batch norm."""
    luck, count = np.random.default_rng(lesson.seed), len(lesson.labels)
    parts = max(1, min(steps_in(1, count, settings), count // 2))
    for epoch in itertools.count():
        yield from ((epoch, rows) for rows in np.array_split(luck.permutation(count), parts))


def logits_of(model: Classifier, images: Images, outfit: Outfit) -> Floats:
    embeddings = FrozenBackbone(outfit.backbone, model.weights, outfit.device)(images)
    return embeddings @ model.head[:, :-1].T + model.head[:, -1]
