"""The learner that gossip SGD drives: its model is one vector, which a protocol has it train.

A training's result is worked out only when it is first read. By then other clients of the Host have
begun theirs, and all are worked out together. So read a result no sooner than it is needed.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.learner import BaseLearner
from p2p_recon.core.peer import Peer
from p2p_recon.core.plugins import Traits
from p2p_recon.core.workload import Mission


class GradientLearner(BaseLearner):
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

    @property
    @abstractmethod
    def examples(self) -> int:
        """Return the number of distinct examples that the client holds."""

    @property
    @abstractmethod
    def weights(self) -> Floats:
        """Return the weights that the client predicts with."""

    @abstractmethod
    def take_mission(self, mission: Mission, peer: Peer | None = None) -> Mission | None:
        """Keep a mission's examples. A reference's learner has no peer."""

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


class Timetable(NamedTuple):
    """This tells a peer of gossip SGD how a round was fitted into a beat."""

    trips_us: tuple[int, ...]
    """A round's messages, one after another, take at most these times on any link."""
    spare_us: int
    """A client can wait this much longer than that, and still be in time for the next beat."""
    owed_rounds: int = 0
    """A client that waits for whole beats goes on until this round, even past the planned end."""
