"""A model's embedding, and the term of the loss that pulls it towards the shared prototypes.

A client's copy of the shared prototypes is a buffer of its network. So the trainer needs to know
nothing of them, and a training keeps those that it began with.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import InputError
from p2p_recon.families.sgd.training.blame import blaming
from p2p_recon.families.sgd.training.building import copied
from p2p_recon.families.sgd.training.layers import as_tensor, scores_of
from p2p_recon.families.sgd.training.network import Loss, Network

SHARED = "model.shared"
"""This buffer has a row for each class: its prototype, and then 1 if it has one."""
_KEY = "learner.model"


def output_and_embedding(model: nn.Module, inputs: Any) -> tuple[Any, torch.Tensor]:
    """Take the embedding that a model gives beside its scores, or its last dense layer's input."""
    taken: list[Any] = [None]
    hooks = [
        layer.register_forward_pre_hook(lambda _, given: taken.extend(given))
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        output = model(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if isinstance(output, tuple | list) and len(output) == 2:
        taken.append(output[1])
    elif isinstance(output, Mapping) and "embedding" in output:
        taken.append(output["embedding"])
    embedding = taken[-1]
    if not (isinstance(embedding, torch.Tensor) and embedding.ndim > 1):
        advice = "end it with an nn.Linear, or have it return (scores, embedding)"
        raise InputError(f"gives no embedding with a row for each input; {advice}", key=_KEY)
    return output, embedding.flatten(1)


class Embedded(NamedTuple):
    logits: torch.Tensor
    output: Any
    """This is what the user's model returned."""
    embedding: torch.Tensor
    shared: torch.Tensor | None
    """This is None in eval mode, where the loss has no pull."""


class WithPrototypes(nn.Module):
    shared: torch.Tensor

    def __init__(self, model: nn.Module, classes: int, width: int) -> None:
        super().__init__()
        self.own = model
        self.register_buffer("shared", torch.zeros(classes, width + 1))

    def forward(self, inputs: Any) -> Embedded:
        output, embedding = output_and_embedding(self.own, inputs)
        shared = self.shared if self.training else None
        return Embedded(scores_of(output), output, embedding, shared)


class PulledLoss(nn.Module):
    """This adds the pull to the cross-entropy, or to a user's loss, which sees only their model."""

    def __init__(self, loss: Loss | None, strength: float) -> None:
        super().__init__()
        self.__wrapped__, self._strength = loss, strength

    def forward(self, given: Embedded, labels: Any, **read: Any) -> torch.Tensor:
        if self.__wrapped__ is None:
            loss = nn.functional.cross_entropy(given.logits, labels)
        else:
            read |= {name: each.own for name, each in read.items() if name != "inputs"}
            loss = self.__wrapped__(given.output, labels, **read).mean()
        if given.shared is None:
            return loss
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            cause = "must leave each example one class, whose prototype pulls it"
            raise InputError(cause, key="learner.transform")
        rows = given.shared[labels]
        gaps = (given.embedding - rows[:, :-1]) * rows[:, -1:]
        return loss + self._strength * gaps.square().mean()


def with_pull(network: Network, strength: float, device: str) -> Network:
    """Return a network that is yet to be tried, with a place for the prototypes and their pull."""
    module, (rows, _) = copied(network.module).to(device).eval(), network.sample
    with torch.enable_grad(), blaming(_KEY, "finding the embedding"):
        _, embedding = output_and_embedding(module[-1], module[:-1](as_tensor(rows, device)))  # type: ignore[index]
    if len(embedding) != len(rows):
        cause = f"for {len(rows)} inputs gives an embedding of the shape {list(embedding.shape)}"
        raise InputError(f"{cause}; have it return (scores, embedding)", key=_KEY)
    if not embedding.requires_grad:
        cause = "has no layer to train before its embedding, so the pull could change nothing"
        raise InputError(f"{cause}; use mlp, or learner.name: prototypes", key=_KEY)
    model = network.module.get_submodule("model")
    network.module.model = WithPrototypes(model, network.classes, embedding.shape[1])

    def renamed(name: str) -> str:
        return name.replace("model", "model.own", 1)

    return replace(
        network,
        parameters={renamed(name): shape for name, shape in network.parameters.items()},
        resting=frozenset(map(renamed, network.resting)),
        loss=PulledLoss(network.loss, strength),
        set_by_clients=(SHARED,),
    )


def width_of(network: Network) -> int:
    return network.shapes[SHARED][1] - 1


def shared_in(network: Network, weights: Floats) -> Floats:
    """Return a view of that buffer in the flat weights."""
    place = list(network.shapes).index(SHARED)
    start = sum(network.sizes[:place])
    return weights[start : start + network.sizes[place]].reshape(network.shapes[SHARED])


class Embedding(nn.Module):
    """In a finished client's classifier, this layer gives the embedding of its `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> torch.Tensor:
        return output_and_embedding(self.model, inputs)[1].float()


class NearestPrototype(nn.Module):
    """This layer's scores are negative squared distances, up to a constant for each input."""

    prototypes: torch.Tensor

    def __init__(self, prototypes: Floats) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.tensor(prototypes, dtype=torch.float32))

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return 2 * embedding @ self.prototypes.T - self.prototypes.square().sum(dim=1)
