"""The one loop of SGD that the gradient methods share, and their models' predictions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.basics.arrays import Floats, Images, Integers
from p2p_recon.basics.errors import RunError
from p2p_recon.basics.machine import reused_memory
from p2p_recon.embedding.backbone import FrozenBackbone
from p2p_recon.embedding.device import seeded_torch
from p2p_recon.embedding.networks import (
    as_input,
    dense_network,
    load_weights,
    loaded_network,
    weights_of,
)
from p2p_recon.embedding.pretraining import MOMENTUM
from p2p_recon.gradient.classifier import Classifier, weighted_mean
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.scenario.learner import Learner

RATE = 0.01
EPOCHS_A_RATE = 30
"""After so many, the rate falls to a tenth."""


class Batch(NamedTuple):
    """What a method's own term of the loss can read."""

    network: nn.Module
    head: Callable[[torch.Tensor], torch.Tensor]
    rows: Integers
    """Among the lesson's images."""
    features: torch.Tensor
    logits: torch.Tensor
    companions: torch.Tensor
    """The features of the lesson's companions."""


Penalty: TypeAlias = Callable[[Batch], torch.Tensor]


class Lesson(NamedTuple):
    images: Images
    """Or, on a frozen backbone, their embeddings."""
    labels: Integers
    steps: int
    seed: int
    penalty: Penalty | None = None
    companions: Callable[[Integers], torch.Tensor] | None = None
    """From a batch's rows, more inputs for the same pass, which only the penalty reads."""
    parameters: Sequence[torch.Tensor] = ()
    """The penalty's own, which are trained alongside."""
    pulls: Sequence[tuple[float, Classifier]] = ()
    """Each adds its weight × the squared distance from its model to the loss."""
    rate: float | None = None
    longest_gradient: float | None = None


def steps_in(epochs: int, examples: int, settings: Learner) -> int:
    return epochs * math.ceil(examples / settings.batch)


def train(model: Classifier, lesson: Lesson, settings: Learner, outfit: Outfit) -> Classifier:
    """Cross-entropy over all the model's classes, which include the lesson's."""
    device, rate = outfit.device, lesson.rate or settings.learning_rate or RATE
    truth = torch.tensor(model.classes.searchsorted(lesson.labels), device=device)
    with seeded_torch(lesson.seed, device), reused_memory():
        network = network_of(model, outfit)
        # Batch norm can't take its statistics from a single image.
        network.train(len(truth) > 1)
        head = torch.tensor(model.head, device=device, requires_grad=True)
        classify = partial(linear, head)
        add_pulls = _pulling(lesson.pulls, network, head)
        parameters = [*network.parameters(), head, *lesson.parameters]
        optimiser = torch.optim.SGD(
            parameters,
            momentum=MOMENTUM,
            nesterov=True,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        for epoch, rows in itertools.islice(_batches(lesson, settings), lesson.steps):
            optimiser.param_groups[0]["lr"] = rate * 0.1 ** (epoch // EPOCHS_A_RATE)
            inputs = as_input(lesson.images[rows], device)
            if lesson.companions:
                inputs = torch.cat([inputs, lesson.companions(rows)])
            features, companions = network(inputs).tensor_split([len(rows)])
            loss = functional.cross_entropy(logits := classify(features), truth[rows])
            if lesson.penalty:
                loss = loss + lesson.penalty(
                    Batch(network, classify, rows, features, logits, companions)
                )
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            add_pulls()
            if lesson.longest_gradient:
                nn.utils.clip_grad_norm_(parameters, lesson.longest_gradient, foreach=True)
            optimiser.step()
    if not head.isfinite().all():
        raise RunError("training diverged; lower learner.learning_rate")
    return replace(model, weights=model.weights | weights_of(network), head=as_array(head))


def _pulling(
    pulls: Sequence[tuple[float, Classifier]], network: nn.Module, head: torch.Tensor
) -> Callable[[], None]:
    """Together they are one pull to their weighted mean, whose gradient needs no autograd."""
    if not (total := sum(weight for weight, _ in pulls)):
        return lambda: None
    mean = weighted_mean(pulls)
    pairs = [(each, mean.weights[name]) for name, each in network.named_parameters()]
    anchors = [(each, each.new_tensor(array)) for each, array in (*pairs, (head, mean.head))]

    def add() -> None:
        for parameter, anchor in anchors:
            assert parameter.grad is not None
            parameter.grad.add_(parameter.detach() - anchor, alpha=2 * total)

    return add


def _batches(lesson: Lesson, settings: Learner) -> Iterator[tuple[int, Integers]]:
    """Of even sizes, so that none is a remnant too small for batch norm."""
    luck, count = np.random.default_rng(lesson.seed), len(lesson.labels)
    parts = max(1, min(steps_in(1, count, settings), count // 2))
    for epoch in itertools.count():
        yield from ((epoch, rows) for rows in np.array_split(luck.permutation(count), parts))


def linear(head: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    return functional.linear(features, head[:, :-1], head[:, -1])


def as_array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().cpu().numpy()


def network_of(model: Classifier, outfit: Outfit) -> nn.Module:
    if outfit.has_images:
        return loaded_network(outfit.backbone, model.weights).to(outfit.device)
    with torch.random.fork_rng(devices=[]):
        network = dense_network(outfit.image_shape[0], model.head.shape[1] - 1)
    load_weights(network, model.weights)
    return network.to(outfit.device)


def features_of(model: Classifier, images: Images, outfit: Outfit) -> Floats:
    if outfit.has_images:
        return FrozenBackbone(outfit.backbone, model.weights, outfit.device)(images)
    return as_array(network_of(model, outfit)(as_input(images, outfit.device)))


def logits_of(model: Classifier, images: Images, outfit: Outfit) -> Floats:
    return model.logits(features_of(model, images, outfit))
