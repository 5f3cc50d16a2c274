"""A model with how it is trained, which every client is given before the run."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.dataset import Redraw
from p2p_recon.families.sgd.training.layers import scores_of
from p2p_recon.families.sgd.training.optimiser import MakeOptimiser, MakeScheduler
from p2p_recon.families.sgd.training.targets import ModelTargets

Loss: TypeAlias = Callable[..., torch.Tensor]
Batch: TypeAlias = tuple[NDArray[Any], NDArray[Any]]
"""A batch has inputs, and their labels or targets."""
TRIAL_EXAMPLES = 5


@dataclass(frozen=True, eq=False)
class Network:
    """This is a model, how it is trained, and which of its tensors make up its flat weights.

    The fields from `device` on are filled in by the trial.
    """

    module: nn.Module
    classes: int
    parameters: dict[str, torch.Size]
    """These are the shapes of the parameters that are trained, which come first."""
    resting: frozenset[str]
    """These layers stay in eval mode during training."""
    loss: Loss | None
    """None is the task's own loss."""
    targets: ModelTargets | None
    """This is None for classification."""
    transform: Callable[..., Any] | None
    optimiser: MakeOptimiser | None
    scheduler: MakeScheduler | None
    max_grad_norm: float | None
    learning_rate: float
    penalty: float
    """This much of each weight is added to its gradient."""
    batch: int
    clients: int
    even_share: float
    """Each client has this many examples if they are dealt evenly."""
    redraw: Redraw | None
    sample: Batch
    """The trial runs on these examples."""
    device: str | None = None
    buffers: dict[str, torch.Size] = field(default_factory=dict)
    """These are the buffers that training changes. Other tensors are the same for all clients."""
    fewest_rows: int = 1
    is_random: bool = True
    can_batch: bool = False
    can_pad: bool = False
    """If true, an example's loss doesn't depend on the rest of its batch."""
    activations: int = 0
    """A step keeps this many numbers for each example."""
    optimiser_bytes: int = 0
    notes: tuple[str, ...] = ()
    set_by_clients: tuple[str, ...] = ()
    """Each client gives these buffers its own values, so they are among the flat weights too."""

    @property
    def has_plain_loss(self) -> bool:
        """Whether the loss is the cross-entropy, on labels that no transform can have changed."""
        return self.loss is None and self.transform is None and self.targets is None

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return self.parameters | self.buffers

    @cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes.values()]

    @cached_property
    def initial(self) -> Floats:
        weights = torch.cat([each.detach().flatten().float() for each in self.tensors(self.module)])
        return weights.numpy()

    def valid(self, weights: Floats) -> Floats:
        """Return weights, or rows of them, with no variance that a codec has taken below zero."""
        return weights if self._least is None else np.maximum(weights, self._least)

    @cached_property
    def _least(self) -> Floats | None:
        least = [0 if name.endswith("running_var") else -np.inf for name in self.shapes]
        return np.repeat(np.array(least, np.float32), self.sizes) if 0 in least else None

    def state_dict(self, weights: Floats) -> Arrays:
        """Return the module's state with these weights, whose memory the arrays share."""
        parts = np.split(self.valid(weights), np.cumsum(self.sizes)[:-1])
        state = {}
        for name, (place, usual) in self._state.items():
            values = usual if place is None else parts[place].reshape(usual.shape)
            if values.dtype != usual.dtype and usual.dtype.kind != "f":
                values = np.nan_to_num(values).round()
            state[name] = np.asarray(values, usual.dtype)
        return state | (self.targets.state() if self.targets else {})

    @cached_property
    def frozen(self) -> Arrays:
        """These are the entries of the state that are parameters, and aren't trained."""
        named = self.module.named_parameters(remove_duplicate=False)
        names = (name for name, each in named if not each.requires_grad and name in self._state)
        return {name: self._state[name][1] for name in names}

    @cached_property
    def _state(self) -> dict[str, tuple[int | None, NDArray[Any]]]:
        """Give each entry of the state its place among the tensors that travel, and its value."""
        places = {id(each): place for place, each in enumerate(self.tensors(self.module))}
        entries = self.module.state_dict(keep_vars=True).items()
        return {name: (places.get(id(each)), each.numpy(force=True)) for name, each in entries}

    def tensors(self, module: nn.Module) -> list[torch.Tensor]:
        """Return the tensors of the flat weights, in this network's module or a copy of it."""
        named = dict(module.named_parameters()) | dict(module.named_buffers())
        return [named[name] for name in self.shapes]

    def set_mode(self, module: nn.Module, *, is_training: bool) -> None:
        module.train(is_training)
        for name, layer in module.named_modules():
            if name in self.resting:
                layer.training = False


def loss_on(network: Network, device: str) -> Loss:
    """Return the function from the model's output and the labels to one number."""
    loss, targets = network.loss, network.targets
    if loss is None and targets:
        return targets.loss_on(device)
    if loss is None:
        return lambda output, labels: nn.functional.cross_entropy(scores_of(output), labels)
    own = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
    suited = targets.for_own_loss if targets else lambda labels: labels
    return lambda output, labels, **read: own(output, suited(labels), **read).mean()
