"""The one loop of SGD that the gradient methods share, and their models' predictions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from p2p_recon.core.arrays import Floats, Images, Integers
from p2p_recon.core.errors import RunError
from p2p_recon.core.machine import reused_memory
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import listed
from p2p_recon.data.backbones.backbone import FrozenBackbone
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.data.backbones.networks import (
    as_input,
    dense_network,
    load_weights,
    loaded_network,
    weights_of,
)
from p2p_recon.data.backbones.pretraining import MOMENTUM
from p2p_recon.families.incremental.averaging import weighted_mean
from p2p_recon.families.incremental.model_learner import InitialModel
from p2p_recon.scenario.fields import BatchSize, Epochs, LearningRate, WeightDecay

TEMPERATURE = 2  # Distillation divides both models' logits by this.
EPOCHS_A_RATE = 30
"""The learning rate falls to a tenth after this many epochs."""
_NESTEROV = partial(torch.optim.SGD, momentum=MOMENTUM, nesterov=True, fused=True)


@dataclass(frozen=True)
class SgdOptions:
    """These are the options that every gradient method has. A method gives its own defaults."""

    epochs: Epochs = listed(
        1,
        "The epochs that a client trains on a mission; `null` is 30 for `icarl`, 50 for "
        "`lower`, and with domains 1 per round.",
    )
    batch: BatchSize = listed(64, "Images per step of SGD.")
    learning_rate: LearningRate = listed(
        0.01,
        "The learning rate of SGD; `null` is 0.01, 0.03 for `oml`, and with domains the "
        "[method's own](domains.md#learners).",
    )
    weight_decay: WeightDecay = listed(1e-3, "The weight decay.")


class TrainingBatch(NamedTuple):
    network: nn.Module
    head: Callable[[torch.Tensor], torch.Tensor]
    rows: Integers
    """These are the batch's rows among the job's images."""
    features: torch.Tensor
    logits: torch.Tensor
    companions: torch.Tensor


Penalty: TypeAlias = Callable[[TrainingBatch], torch.Tensor]


class TrainingJob(NamedTuple):
    images: Images
    """On a frozen backbone, `images` holds embeddings."""
    labels: Integers
    steps: int
    seed: int
    penalty: Penalty | None = None
    companions: Callable[[Integers], torch.Tensor] | None = None
    """Given a batch's rows, this returns more inputs for the same pass, for the penalty alone."""
    parameters: Sequence[torch.Tensor] = ()
    """These are the penalty's own parameters, which are trained alongside."""
    pulls: Sequence[tuple[float, Model]] = ()
    """Each pull adds its weight × the squared distance from its model to the loss."""
    rate: float | None = None
    longest_gradient: float | None = None


def steps_in(epochs: int, examples: int, settings: SgdOptions) -> int:
    return epochs * math.ceil(examples / settings.batch)


def train(
    model: Model, job: TrainingJob, settings: SgdOptions, initial_model: InitialModel
) -> Model:
    """Train by SGD on cross-entropy over all the model's classes, which include the job's."""
    device, rate = initial_model.device, job.rate or settings.learning_rate
    truth = torch.tensor(model.classes.searchsorted(job.labels), device=device)
    with seeded_torch(job.seed, device), reused_memory():
        network = network_of(model, initial_model)
        # Batch norm can't take its statistics from a single image.
        network.train(len(truth) > 1)
        head = torch.tensor(model.head, device=device, requires_grad=True)
        classify = partial(linear, head)
        pull = sum(weight for weight, _ in job.pulls)
        anchors = _anchors(weighted_mean(job.pulls), network, head) if pull else []
        parameters = [*network.parameters(), head, *job.parameters]
        optimiser = _NESTEROV(parameters, weight_decay=settings.weight_decay)
        for epoch, rows in itertools.islice(_batches(job, settings), job.steps):
            optimiser.param_groups[0]["lr"] = rate * 0.1 ** (epoch // EPOCHS_A_RATE)
            inputs = as_input(job.images[rows], device)
            if job.companions:
                inputs = torch.cat([inputs, job.companions(rows)])
            features, companions = network(inputs).tensor_split([len(rows)])
            loss = functional.cross_entropy(logits := classify(features), truth[rows])
            if job.penalty:
                batch = TrainingBatch(network, classify, rows, features, logits, companions)
                loss = loss + job.penalty(batch)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            for parameter, anchor in anchors:  # The pulls add up to one, to their weighted mean.
                assert parameter.grad is not None
                parameter.grad.add_(parameter.detach() - anchor, alpha=2 * pull)
            if job.longest_gradient:
                nn.utils.clip_grad_norm_(parameters, job.longest_gradient, foreach=True)
            optimiser.step()
    if not head.isfinite().all():
        raise RunError("training diverged; lower learner.learning_rate")
    return replace(model, weights=model.weights | weights_of(network), head=as_array(head))


def _anchors(mean: Model, network: nn.Module, head: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    pairs = [(each, mean.weights[name]) for name, each in network.named_parameters()]
    return [(each, each.new_tensor(array)) for each, array in (*pairs, (head, mean.head))]


def _batches(job: TrainingJob, settings: SgdOptions) -> Iterator[tuple[int, Integers]]:
    """Yield batches of even sizes, so that none is a remnant too small for batch norm."""
    rng, count = np.random.default_rng(job.seed), len(job.labels)
    parts = max(1, min(steps_in(1, count, settings), count // 2))
    for epoch in itertools.count():
        yield from ((epoch, rows) for rows in np.array_split(rng.permutation(count), parts))


def linear(head: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    return functional.linear(features, head[:, :-1], head[:, -1])


def as_array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().cpu().numpy()


def network_of(model: Model, initial_model: InitialModel) -> nn.Module:
    if initial_model.has_images:
        return loaded_network(initial_model.backbone, model.weights).to(initial_model.device)
    with torch.random.fork_rng(devices=[]):
        network = dense_network(initial_model.input_shape[0], model.head.shape[1] - 1)
    load_weights(network, model.weights)
    return network.to(initial_model.device)


def features_of(model: Model, images: Images, initial_model: InitialModel) -> Floats:
    if initial_model.has_images:
        return FrozenBackbone(initial_model.backbone, model.weights, initial_model.device)(images)
    return as_array(network_of(model, initial_model)(as_input(images, initial_model.device)))


def logits_of(model: Model, images: Images, initial_model: InitialModel) -> Floats:
    return model.logits(features_of(model, images, initial_model))
