"""The learner that gossip SGD drives: its model is one vector, which a protocol has it train.

A training's result is worked out only when it is first read. By then other clients of the Host have
begun theirs, and all are worked out together. So read a result no sooner than it is needed.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.learner import Learner
from p2p_recon.core.plugins import Traits

MOST_COMPARED_WEIGHTS = 10_000
"""The distance between larger models is estimated from this many evenly spaced weights."""


class GradientLearner(Learner):
    """This learner keeps its examples, and trains a model on them whenever its peer asks.

    Weights are flat float32 arrays. They are shared without copying, and so are read-only.
    """

    traits = Traits(needs=("classes",), gives=("gradients",))
    takes_images = True
    initial: Floats
    """Every client starts with these weights."""
    sizes: Sequence[int]
    """These are the sizes of the trained parameters, which come first. Buffers follow them."""
    training_time_us: int
    """One training takes this client this long."""

    @classmethod
    @abstractmethod
    def takes_pixels(cls, scenario: Any, options: Any) -> bool:
        """Say whether the model is given images themselves, so that no backbone is needed."""

    @property
    @abstractmethod
    def examples(self) -> int:
        """Return the number of distinct examples that the client holds."""

    @property
    @abstractmethod
    def weights(self) -> Floats:
        """Return the weights that the client predicts with."""

    @abstractmethod
    def adopt(self, weights: Floats | None = None) -> None:
        """Predict with these weights from now on, or by default with `trained`, left unread."""

    @abstractmethod
    def train(self, start: Floats, age: int | None = None) -> int:
        """Begin one training from these weights, and return its number of steps.

        `age` is the steps behind them, which the learning rate decays by. It defaults to the
        client's own.
        """

    @property
    @abstractmethod
    def trained(self) -> Floats:
        """Return the result of the latest training."""

    @abstractmethod
    def fit(self) -> None:
        """Train to the end on what has been observed, as pooled does, and adopt that."""

    def repeat_schedule(self, trainings: int, clients: int) -> None:
        """Have a reference begin any schedule again where one client's would end.

        A client makes this many trainings, and this learner holds the examples of so many clients.
        """

    def has_diverged(self) -> bool:
        """Say whether training has blown up, so that the weights are of no use."""
        return not np.isfinite(self.weights).all()


class WeightSpread(NamedTuple):
    """This sums up how far apart some clients' weights are. Hosts' parts can be combined."""

    clients: int
    """This counts the clients whose weights are finite. Only those are measured."""
    diverged: int
    mean: Floats
    squares: float
    """This is the sum of the clients' squared distances from their mean."""

    @classmethod
    def of(cls, models: Sequence[Floats]) -> Self:
        finite = [each for each in models if np.isfinite(each).all()]
        if not finite:
            return cls(0, len(models), np.empty(0), 0.0)
        stride = math.ceil(len(finite[0]) / MOST_COMPARED_WEIGHTS)
        scale = math.sqrt(len(finite[0]) / len(finite[0][::stride]))
        mean = np.divide(sum(each[::stride].astype(np.float64) for each in finite), len(finite))
        squares = sum(float(np.square(each[::stride] - mean).sum()) for each in finite)
        return cls(len(finite), len(models) - len(finite), scale * mean, scale**2 * squares)

    @staticmethod
    def columns(parts: Sequence["WeightSpread"]) -> dict[str, float]:
        """Return the root mean square distance from the mean model, and the diverged clients."""
        distance, sound = math.nan, [part for part in parts if part.clients]
        if clients := sum(part.clients for part in sound):
            mean = sum(part.clients * part.mean for part in sound) / clients
            between = (part.clients * np.square(part.mean - mean).sum() for part in sound)
            distance = math.sqrt((sum(part.squares for part in sound) + sum(between)) / clients)
        diverged = sum(part.diverged for part in parts)
        return {"consensus_distance": distance, "clients_diverged": diverged}
