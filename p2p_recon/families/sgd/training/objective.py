"""From a batch to its loss, by way of a user's transform, model and loss."""

import copy
import inspect
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.data.backbones.device import seeded_everything
from p2p_recon.families.sgd.training.layers import Convert, as_tensor, scores_of
from p2p_recon.families.sgd.training.network import Network, loss_on

_READABLE = "model", "start", "inputs"
"""A loss is given each of these that it has a parameter for."""


class Objective(nn.Module):
    """This is a module with its loss, so that `functional_call` sets the weights that both read."""

    def __init__(self, network: Network, module: nn.Module, device: str) -> None:
        super().__init__()
        self._network, self._device, self._loss = network, device, loss_on(network, device)
        *before, self.model = module.children()
        # A transform gets pixels as floats, before they are standardised.
        count = int(network.transform is not None and any(type(it) is Convert for it in before))
        self.before_transform = nn.Sequential(*before[:count])
        self.after_transform = nn.Sequential(*before[count:])
        self.reads = [
            each.name
            for each in _parameters_of(getattr(network.loss, "__wrapped__", network.loss))[2:]
            if each.name in _READABLE and (each.default is each.empty or each.default is None)
        ]
        self._transforms_labels = _takes_labels(network.transform)
        self.start: nn.Module | None = None
        self.start_tensors: list[torch.Tensor] = []
        """These hold the flat weights that a training began with, if the loss reads those."""
        if "start" in self.reads:
            start = _frozen_copy(module)
            *_, self.start = start.children()
            self.start_tensors = network.tensors(start)

    def prepared(
        self, rows: NDArray[Any], labels: NDArray[Any], rng: np.random.Generator
    ) -> tuple[Any, Any]:
        """Return a training batch as tensors, after any transform, whose draws `rng` decides."""
        batch = as_tensor(rows, self._device), as_tensor(labels, self._device)
        if (transform := self._network.transform) is None:
            return batch
        inputs = self.before_transform(batch[0])
        with seeded_everything(int(rng.integers(2**62)), self._device):
            if not self._transforms_labels:
                return transform(inputs), batch[1]
            if not isinstance(changed := transform(inputs, batch[1]), tuple | list):
                raise TypeError("a transform that takes the labels must return (inputs, labels)")
        inputs, targets = changed
        return inputs, targets

    def forward(self, inputs: Any, labels: Any = None) -> torch.Tensor:
        """Return the loss of a prepared batch, or with no labels its scores."""
        output = self.model(inputs := self.after_transform(inputs))
        if labels is None:
            return scores_of(output)
        return self._loss_of(output, labels, inputs, self.start)

    def tested(self, rows: NDArray[Any], labels: NDArray[Any]) -> tuple[Any, torch.Tensor]:
        """Return the output and the loss outside any training, where `start` is the model."""
        inputs = self.after_transform(self.before_transform(as_tensor(rows, self._device)))
        output = self.model(inputs)
        return output, self._loss_of(output, as_tensor(labels, self._device), inputs, self.model)

    def _loss_of(self, output: Any, labels: Any, inputs: Any, start: Any) -> torch.Tensor:
        known = dict(zip(_READABLE, (self.model, start, inputs), strict=True))
        return self._loss(output, labels, **{name: known[name] for name in self.reads})


def _parameters_of(code: Any) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(code.forward if isinstance(code, nn.Module) else code)
    except (TypeError, ValueError):  # Compiled code has no signature.
        return []
    return list(signature.parameters.values())


def _takes_labels(transform: Any) -> bool:
    """Say whether it needs two arguments, or takes `*inputs` as torchvision's `v2` does."""
    parameters = _parameters_of(transform)
    needed = [it for it in parameters if it.kind < it.VAR_POSITIONAL and it.default is it.empty]
    return len(needed) > 1 or any(it.kind == it.VAR_POSITIONAL for it in parameters[:1])


def _frozen_copy(module: nn.Module) -> nn.Module:
    """Copy a module in eval mode. It shares the parameters that no training changes."""
    shared = {id(each): each for each in module.parameters() if not each.requires_grad}
    frozen = copy.deepcopy(module, shared).eval()
    for parameter in frozen.parameters():
        parameter.detach_()
    return frozen
