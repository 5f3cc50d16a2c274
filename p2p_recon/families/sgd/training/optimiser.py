"""From `learner.optimiser` to each client's own torch optimiser, and its state as plain data."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from p2p_recon.core.errors import InputError

MakeOptimiser: TypeAlias = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
_OPTIMISERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def own_rate(given: Any) -> float | None:
    """Return the default learning rate of an adaptive optimiser, for which SGD's is too high."""
    kind = _OPTIMISERS[given] if isinstance(given, str) else given
    if not isinstance(kind, type) or issubclass(kind, torch.optim.SGD):
        return None
    default = getattr(inspect.signature(kind).parameters.get("lr"), "default", None)
    return default if isinstance(default, float) else None


def optimiser_of(
    given: Any, rate: float, momentum: float, weight_decay: float
) -> tuple[MakeOptimiser | None, float]:
    """Return what makes a client's optimiser, and the decay that is left to add to its gradient.

    Plain SGD keeps no state, and so needs no optimiser.
    """
    if given == "sgd":
        make = partial(torch.optim.SGD, lr=rate, momentum=momentum) if momentum else None
        return make, weight_decay
    kind = _OPTIMISERS[given] if isinstance(given, str) else given
    if not isinstance(kind, type):
        return kind, weight_decay
    is_given = weight_decay or isinstance(given, str)
    if is_given and "weight_decay" in inspect.signature(kind).parameters:
        return partial(kind, lr=rate, weight_decay=weight_decay), 0
    return partial(kind, lr=rate), weight_decay


class ClientOptimiser:
    """This is one client's optimiser, over the parameters of the module that clients share."""

    def __init__(self, make: MakeOptimiser, parameters: list[torch.Tensor]) -> None:
        self._make = partial(make, parameters.copy())
        self._optimiser, self._steps = self._make(), 0
        self.schedule_steps = math.inf
        """After this many steps, an optimiser that may have a scheduler begins again."""
        self._may_have_hooks = not isinstance(getattr(make, "func", make), type)
        if not isinstance(self._optimiser, torch.optim.Optimizer):
            cause = f"must give a torch optimiser, not {type(self._optimiser).__name__}"
            raise InputError(cause, key="learner.optimiser")
        held = {id(each) for group in self._optimiser.param_groups for each in group["params"]}
        if not held <= set(map(id, parameters)):
            cause = "must use the parameters that it is given, since each client has its own"
            raise InputError(cause, key="learner.optimiser")

    def step(self) -> None:
        if self._may_have_hooks and self._steps >= self.schedule_steps:
            self._optimiser, self._steps = self._make(), 0
        self._optimiser.step()
        self._steps += 1

    @property
    def nbytes(self) -> int:
        values = (each for state in self._optimiser.state.values() for each in state.values())
        return sum(each.nbytes for each in values if isinstance(each, torch.Tensor))

    def state(self) -> dict[int | str, Any]:
        """Give the state of each parameter under its number, beside the groups and the steps."""
        whole = self._optimiser.state_dict()
        groups = [
            {name: value for name, value in group.items() if not callable(value)}
            for group in whole["param_groups"]
        ]
        state = whole["state"] | {"groups": groups, "steps": self._steps}
        return dict(_converted(state, torch.Tensor, lambda tensor: tensor.numpy(force=True)))

    def restore(self, state: dict[int | str, Any]) -> None:
        state = _converted(state, np.ndarray, torch.from_numpy)
        self._steps = state.pop("steps", 0)
        # A scheduler in a hook can't be reached, so steps with no gradient bring it up to date.
        for _ in range(self._steps if self._may_have_hooks else 0):
            self._optimiser.step()
        groups = self._optimiser.state_dict()["param_groups"]
        for group, stored in zip(groups, state.pop("groups", ()), strict=False):
            group.update(stored)
        self._optimiser.load_state_dict({"state": state, "param_groups": groups})


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _converted(each, kind, convert) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_converted(each, kind, convert) for each in value)
    return convert(value) if isinstance(value, kind) else value
