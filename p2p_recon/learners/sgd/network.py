"""From `learner.model` to a network, and what a trial run shows about how it can be trained."""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.errors import InputError
from p2p_recon.data.backbones.device import seeded_torch

Loss: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
MakeOptimiser: TypeAlias = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
_OPTIMISERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_MOST_SCALING_NUMBERS = 10_000_000


class Standardise(nn.Module):
    """This fixed layer gives each feature, or each channel, a mean of 0 and a deviation of 1."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape[0], *[1] * len(shape[1:])))
        self.register_buffer("deviation", torch.ones_like(self.mean))

    def fit(self, inputs: NDArray[Any], rows: NDArray[Any]) -> None:
        stride = math.ceil(len(rows) * inputs[0].size / _MOST_SCALING_NUMBERS)
        sample = as_tensor(inputs[rows[::stride]])
        deviation, mean = torch.std_mean(sample.transpose(0, 1).flatten(1), dim=1, correction=0)
        self.mean.view(-1).copy_(mean)
        self.deviation.view(-1).copy_(deviation.where(deviation > 0, 1))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (inputs - self.mean) / self.deviation


def as_tensor(inputs: NDArray[Any], device: str = "cpu") -> torch.Tensor:
    """Convert pixels to numbers from 0 to 1. Vectors pass as they are."""
    tensor = torch.from_numpy(np.require(inputs, requirements=("C", "W"))).to(device)
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor.float()


@contextmanager
def blaming(key: str, doing: str) -> Iterator[None]:
    """Turn an error in a user's model, loss or optimiser into one that names its key."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        said = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{doing} raised {type(error).__name__}: {said}", key=key) from error


def build_module(
    given: Any, hidden: int, shape: tuple[int, ...], classes: int, seed: int, standardises: bool
) -> nn.Sequential:
    """Build the model as `model`, after any `standardise`. A module that is given is copied."""
    width = math.prod(shape)
    with seeded_torch(seed, "cpu"), blaming("learner.model", "making the model"):
        if given in (None, "linear"):
            model = nn.Sequential(nn.Flatten(), nn.Linear(width, classes))
        elif given == "mlp":
            layers = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, classes)
            model = nn.Sequential(nn.Flatten(), *layers)
        elif isinstance(given, nn.Module):
            model = copy.deepcopy(given)  # type: ignore[assignment]
        else:
            model = given(shape[0], classes) if _needs_arguments(given) else given()
        if not isinstance(model, nn.Module):
            cause = f"must give an nn.Module, not {type(model).__name__}"
            raise InputError(cause, key="learner.model")
        with torch.no_grad(), blaming("learner.model", f"an input of the shape {[2, *shape]}"):
            scores = model.cpu().float().eval()(torch.zeros(2, *shape))  # Lazy layers take shape.
    if not isinstance(scores, torch.Tensor) or scores.shape != (2, classes):
        found = list(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
        cause = f"must give a score for each of {classes} classes, but for 2 inputs gives {found}"
        raise InputError(cause, key="learner.model")
    first = {"standardise": Standardise(shape)} if standardises else {}
    return nn.Sequential(OrderedDict(first | {"model": model}))


def restored_module(
    given: Any, hidden: int, shape: tuple[int, ...], classes: int, weights: Arrays
) -> nn.Sequential:
    """Build a finished run's model again, with a client's weights."""
    module = build_module(given, hidden, shape, classes, 0, "standardise.mean" in weights)
    with blaming("learner.model", "loading the run's weights"):
        module.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    return module


def _needs_arguments(make: Callable[..., Any]) -> bool:
    try:
        inspect.signature(make).bind()
    except TypeError:
        return True
    return False


def loss_of(given: Any) -> Loss | None:
    """Return a user's loss, or None for the cross-entropy."""
    if given == "cross-entropy":
        return None
    with blaming("learner.loss", "making the loss"):
        loss: Loss = given() if isinstance(given, type) else copy.deepcopy(given)
    return loss


def optimiser_of(given: Any, rate: float, momentum: float) -> MakeOptimiser | None:
    """Return what makes a client's optimiser, or None for plain SGD, which keeps no state."""
    if given == "sgd":
        return partial(torch.optim.SGD, lr=rate, momentum=momentum) if momentum else None
    make: Any = _OPTIMISERS[given] if isinstance(given, str) else given
    return partial(make, lr=rate) if isinstance(make, type) else make


@dataclass(frozen=True, eq=False)
class Network:
    """This is a model, how it is trained, and which of its tensors make up its flat weights."""

    module: nn.Module
    classes: int
    parameters: dict[str, torch.Size]
    """These are the shapes of the parameters that are trained, which come first."""
    buffers: dict[str, torch.Size]
    """These are the buffers that training changes. Other tensors are the same for all clients."""
    loss: Loss | None
    optimiser: MakeOptimiser | None
    learning_rate: float
    weight_decay: float
    has_dropout: bool = True
    can_pad: bool = False
    """If true, an example's loss doesn't depend on the rest of its batch."""
    numbers_a_step: int | None = None
    """This counts a client's weights and activations, and is None if `vmap` refuses the model."""
    notes: tuple[str, ...] = ()

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return self.parameters | self.buffers

    @cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes.values()]

    @cached_property
    def trainable(self) -> int:
        return sum(self.sizes[: len(self.parameters)])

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
        for name, (at, usual) in self._state.items():
            values = usual if at is None else parts[at].reshape(usual.shape)
            is_counter = values.dtype != usual.dtype
            state[name] = (
                np.asarray(np.nan_to_num(values).round(), usual.dtype) if is_counter else values
            )
        return state

    @cached_property
    def _state(self) -> dict[str, tuple[int | None, NDArray[Any]]]:
        """Give each entry of the state its place among the tensors that travel, and its value."""
        places = {id(each): at for at, each in enumerate(self.tensors(self.module))}
        entries = self.module.state_dict(keep_vars=True).items()
        return {name: (places.get(id(each)), each.numpy(force=True)) for name, each in entries}

    def tensors(self, module: nn.Module) -> list[torch.Tensor]:
        """Return the tensors of the flat weights, in this network's module or a copy of it."""
        return [*map(module.get_parameter, self.parameters), *map(module.get_buffer, self.buffers)]
