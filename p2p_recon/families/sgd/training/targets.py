"""How a model is trained on targets: in what units, in what shape, and at what rate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from p2p_recon.core.arrays import Arrays, Floats
from p2p_recon.core.tasks import LearningTask
from p2p_recon.data.space import Scaling
from p2p_recon.families.sgd.training.layers import as_tensor, scores_of

_MOST_MEASURED_NUMBERS, _POWER_STEPS = 10_000_000, 20


class SteadyRate(NamedTuple):
    """This finds a learning rate at which a built-in model's last layer can't overshoot.

    A batch's curvature is about that of all the rows, and more if it has the longest of them.
    """

    usual: float
    of_all_rows: float
    of_longest_row: float
    outputs: int

    @classmethod
    def fit(
        cls, module: nn.Sequential, inputs: NDArray[Any], task: LearningTask, usual: float
    ) -> "SteadyRate":
        *hidden, last = module[-1].children()
        stride = 1 + len(inputs) * max(inputs[0].size, last.in_features) // _MOST_MEASURED_NUMBERS  # type: ignore[type-var, operator]
        with torch.no_grad():
            features = nn.Sequential(*module[:-1], *hidden)(as_tensor(inputs[::stride]))
        rows = nn.functional.pad(features, (0, 1), value=1).double().numpy()
        direction = np.random.default_rng(0).normal(size=rows.shape[1])
        for _ in range(_POWER_STEPS):
            direction = rows.T @ (rows @ (direction / np.linalg.norm(direction))) / len(rows)
        curvatures = np.linalg.norm(direction), np.square(rows).sum(axis=1).max()
        # Rounding keeps the last bits, which vary with threads, out of the rate.
        of_all, of_longest = (float(f"{task.curvature * each:.3g}") for each in curvatures)
        return cls(usual, of_all, of_longest, int(last.out_features))  # type: ignore[arg-type]

    def at(self, batch: int) -> float:
        """The loss is a mean over the outputs, so each would learn slower among more of them."""
        return self.outputs * min(self.usual, 1 / (self.of_all_rows + self.of_longest_row / batch))


@dataclass(frozen=True, eq=False)
class ModelTargets:
    """Clients hold targets in the user's units, a row for each example. This suits a model."""

    task: LearningTask
    scaling: Scaling | None
    """If this is set, the model learns targets with a mean of 0 and a deviation of 1."""
    shape: tuple[int, ...]
    """A user's loss gets each example's targets in this shape."""
    dtype: torch.dtype
    rate: SteadyRate | None

    def loss_on(self, device: str) -> Callable[[Any, torch.Tensor], torch.Tensor]:
        """Return the task's own loss."""
        centre, deviation = (
            torch.tensor(each, dtype=torch.float32, device=device)
            for each in self.scaling or (0, 1)
        )

        def loss(output: Any, targets: torch.Tensor) -> torch.Tensor:
            outputs = scores_of(output).reshape(targets.shape)
            mean: torch.Tensor = self.task.loss(outputs, (targets - centre) / deviation)
            return mean

        return loss

    def for_own_loss(self, targets: Any) -> Any:
        """A transform may have made them into anything, which then stays as it is."""
        is_tensor = isinstance(targets, torch.Tensor)
        return targets.reshape(-1, *self.shape).to(self.dtype) if is_tensor else targets

    def in_own_units(self, outputs: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return self.scaling.undone(outputs) if self.scaling else outputs

    def mean_loss(self, outputs: Floats, targets: Floats) -> float:
        """Return the task's loss in the units that the model learns, from those of the user."""
        with np.errstate(all="ignore"):
            if self.scaling:
                outputs, targets = self.scaling(outputs), self.scaling(targets)
            return float(self.task.losses(outputs, targets).mean())

    def step_scale(self, batch: int) -> float:
        """Return the factor of the usual learning rate, for a step on so many examples."""
        return self.rate.at(batch) / self.rate.usual if self.rate else 1

    def state(self) -> Arrays:
        """Return the buffers of the layer `OwnUnits`, if a finished model needs one."""
        parts = self.scaling._asdict() if self.scaling else {}
        return {f"own_units.{name}": each.astype(np.float32) for name, each in parts.items()}
