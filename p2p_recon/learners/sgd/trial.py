"""A trial step before the run. It refuses what can't train, and finds the quickest sound way."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from p2p_recon.core.arrays import Integers
from p2p_recon.core.errors import InputError
from p2p_recon.data.backbones.device import seeded_torch
from p2p_recon.learners.sgd.network import Network, as_tensor, blaming
from p2p_recon.learners.sgd.trainer import Batches, ClientOptimiser, Trainer

TRIAL_EXAMPLES = 4
_TOLERANCE = 1e-3


def tried(network: Network, inputs: NDArray[Any], labels: Integers, batch: int) -> Network:
    """Fill in what a step on a few examples shows. `network` has no buffers listed yet."""
    if not network.parameters:
        raise InputError("has no parameter to train", key="learner.model")
    examples, targets = as_tensor(inputs), torch.from_numpy(labels)
    with seeded_torch(0, "cpu"), torch.enable_grad():
        network, activations = _after_a_pass(network, examples, targets)
        if network.optimiser is not None:
            with blaming("learner.optimiser", "a step"):
                weights = torch.tensor(network.initial[: network.trainable])
                ClientOptimiser(network, "cpu").step(weights, torch.zeros_like(weights), 1)
        numbers = activations * batch // len(labels) + 3 * sum(network.sizes)
        together = replace(network, numbers_a_step=numbers)
        if cause := _why_not_together(together, examples, targets):
            return replace(network, notes=(f"clients train one at a time, since {cause}",))
        return together


def _after_a_pass(
    network: Network, examples: torch.Tensor, targets: torch.Tensor
) -> tuple[Network, int]:
    """Return the network with what one pass shows of it, and the numbers in its activations."""
    module, sizes = copy.deepcopy(network.module).train(), list[int]()
    weights = {each.untyped_storage().data_ptr() for each in module.parameters()}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.numel() * (tensor.untyped_storage().data_ptr() not in weights))
        return tensor

    draws = torch.get_rng_state()
    with (
        blaming("learner.model", "training"),
        torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
    ):
        scores = module(examples)
    is_random = not torch.equal(draws, torch.get_rng_state())
    if not (isinstance(scores, torch.Tensor) and scores.requires_grad):
        raise InputError("must give scores that have gradients, in training", key="learner.model")
    with blaming("learner.model" if network.loss is None else "learner.loss", "a step"):
        loss = network.loss or torch.nn.functional.cross_entropy
        torch.autograd.backward(loss(scores, targets).mean())
    if loss(scores.detach(), targets).requires_grad:
        cause = "must read no parameter, since each client has its own; see learner.weight_decay"
        raise InputError(cause, key="learner.loss")
    changed = {
        name: before.shape
        for name, before in network.module.named_buffers()
        if not torch.equal(before, module.get_buffer(name))
    }
    can_pad = network.loss is None and not (is_random or changed)
    if can_pad:
        padded = module(torch.cat([examples, torch.zeros_like(examples)]))
        can_pad = _is_near(padded[: len(scores)], scores)
    return replace(network, buffers=changed, has_dropout=is_random, can_pad=can_pad), sum(sizes)


def _why_not_together(
    network: Network, examples: torch.Tensor, targets: torch.Tensor
) -> str | None:
    trainer = Trainer(network, "cpu")
    inputs, labels = (torch.stack([each, each.flip(0)]) for each in (examples, targets))

    def outcome(way: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        weights = torch.from_numpy(np.stack([network.initial, network.initial / 2]))
        rngs = [np.random.default_rng(seed) for seed in range(2)]
        return way(weights, Batches(inputs, labels, rngs)), weights

    with blaming("learner.model", "a step"):
        wanted = outcome(trainer.one_at_a_time)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")
            is_same = all(map(_is_near, outcome(trainer.together), wanted))
    except Exception:  # Each operation that `vmap` lacks raises its own kind.
        return "torch.vmap can't take the model or the loss"
    return None if is_same else "the model gives other results under torch.vmap"


def _is_near(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    found, wanted = found.detach().nan_to_num(), wanted.detach().nan_to_num()
    return bool((found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max())
