"""`sgd`: a client's examples and model in gossip SGD. The protocol says when it trains."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from p2p_recon.core.arrays import Floats, Ids, Integers
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.errors import RunError
from p2p_recon.core.evaluation import UNKNOWN, Answers, Logits, Queries
from p2p_recon.core.gradient import GradientLearner
from p2p_recon.core.learner import Deployment, LearnerSetup, without_means
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import option
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.core.state import Saved, State
from p2p_recon.core.streams import derive_seed
from p2p_recon.core.workload import Mission
from p2p_recon.learners.sgd.network import Network, Standardise, build_module, loss_of, optimiser_of
from p2p_recon.learners.sgd.trainer import ClientOptimiser, Trainer, Training
from p2p_recon.learners.sgd.trial import TRIAL_EXAMPLES, tried
from p2p_recon.scenario.fields import as_list

FEWEST_FITTING_STEPS = 100


@dataclass(frozen=True)
class SgdSettings:
    """Each of these without a description is described under its scenario key."""

    model: Any = option(None, key="learner.model")
    loss: Any = option("cross-entropy", key="learner.loss")
    optimiser: Any = option("sgd", key="learner.optimiser")
    hidden: int = option(256, key="learner.hidden")
    rounds: int | None = option(None, key="learner.rounds")
    epochs: int | None = option(None, key="learner.epochs")
    batch: int = option(64, key="learner.batch")
    learning_rate: float = option(0.1, key="learner.learning_rate")
    weight_decay: float = option(0.0, key="learner.weight_decay")
    training_time_us: int = option(0, key="learner.training_time")
    steps: Annotated[int, Field(ge=1, le=10**6)] = option(
        1, "The steps in one training, unless `learner.epochs` is given."
    )
    momentum: Annotated[float, Field(ge=0, lt=1)] = option(0.0, "The momentum of `sgd`.")
    decay: Annotated[float, Field(ge=0, le=1e6)] = option(
        0.0, "The learning rate is divided by 1 + this × the steps behind a model."
    )
    slowdowns: Annotated[
        tuple[Annotated[float, Field(ge=0, le=1e6)], ...],
        BeforeValidator(as_list),
        Field(min_length=1),
    ] = option((1.0,), "Factors of `learner.training_time`, dealt to the clients in turn.")
    inputs: Literal["auto", "pixels", "embeddings"] = option(
        "auto", "What the model gets of an image. `auto` is pixels, unless the backbone is frozen."
    )
    standardise: bool | Literal["auto"] = option(
        "auto",
        "Whether inputs get a mean of 0 and a deviation of 1. `auto` is the built-in models'.",
    )
    reference_epochs: Annotated[int, Field(ge=0, le=10_000)] = option(
        20, "The epochs that pooled and isolated train for. 0 leaves them out."
    )

    @property
    def standardises(self) -> bool:
        is_built_in = self.model in (None, "linear", "mlp")
        return is_built_in if self.standardise == "auto" else self.standardise


class Sgd(GradientLearner):
    Options = SgdSettings
    traits = GradientLearner.traits._replace(
        defaults={"gossip.protocol": "dpsgd", "learner.weight_decay": 0, "evaluation.sample": 20}
    )
    options: SgdSettings
    rng: Saved[np.random.Generator]
    optimiser: Saved[ClientOptimiser | None]
    _inputs: Saved[NDArray[Any] | None]
    _labels: Saved[Integers]
    _ids: Saved[Ids]
    _unread: Saved[Integers]
    """These rows are left of the current pass over the examples, in their shuffled order."""
    _steps: Saved[int]
    _fitted: Saved[int]
    """The latest `fit` was on this many examples."""
    _weights: Saved[Floats | None]
    """This is None while the client predicts with `_adopted`."""
    _trained: Saved[Floats | None]
    _adopted: Training | None = None
    _training: Training | None = None
    _trainer: Trainer

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        network: Network = setup.prepared
        cache = {} if setup.host_cache is None else setup.host_cache
        if Trainer not in cache:
            cache[Trainer] = Trainer(network, setup.device)
        self._trainer, self.options = cache[Trainer], setup.options
        self.initial = _read_only(network.initial)
        self.sizes = network.sizes[: len(network.parameters)]
        slowdown = self.options.slowdowns[setup.address % len(self.options.slowdowns)]
        self.training_time_us = round(slowdown * self.options.training_time_us)
        seed = derive_seed(setup.seed, "training", setup.address, setup.incarnation)
        self.rng = np.random.default_rng(seed)
        self.optimiser = ClientOptimiser(network, setup.device) if network.optimiser else None
        self._inputs, self._ids = None, np.empty(0, np.uint64)
        self._labels = self._unread = np.empty(0, np.int64)
        self._steps = self._fitted = 0
        self._weights = self._trained = self.initial

    @classmethod
    def takes_pixels(cls, scenario: Any, options: Any) -> bool:
        is_auto = options.inputs == "auto"
        return not scenario.backbone.is_frozen if is_auto else bool(options.inputs == "pixels")

    @classmethod
    def conflicts(cls, scenario: Any) -> Iterator[tuple[str, str]]:
        learner = scenario.learner
        if learner.options.get("momentum") and learner.optimiser != "sgd":
            yield "learner.options.momentum", "is sgd's; give your optimiser its own"
        if learner.options.get("steps", 1) != 1 and learner.epochs:
            yield "learner.options.steps", "can't be given beside learner.epochs"
        if learner.options.get("inputs") == "pixels" and scenario.backbone.is_frozen:
            yield "learner.options.inputs", f"pixels would leave {scenario.backbone.name} unused"

    @classmethod
    def prepare(cls, deployment: Deployment) -> Network:
        """Make the one model that all start from. It is trained on any base classes' examples."""
        dataset, options, seed = deployment.dataset, deployment.options, deployment.scenario.seed
        shape, classes = dataset.inputs.shape[1:], len(dataset.class_names)
        module = build_module(
            options.model,
            options.hidden,
            shape,
            classes,
            derive_seed(seed, "model"),
            options.standardises,
        )
        rows = np.flatnonzero(~dataset.is_test)
        if isinstance(module[0], Standardise):
            module[0].fit(dataset.inputs, rows)
        network = Network(
            module,
            classes,
            {name: each.shape for name, each in module.named_parameters() if each.requires_grad},
            {},
            loss_of(options.loss),
            optimiser_of(options.optimiser, options.learning_rate, options.momentum),
            options.learning_rate,
            options.weight_decay,
        )
        rows = rows[np.linspace(0, len(rows) - 1, TRIAL_EXAMPLES).astype(int)]
        network = tried(network, dataset.inputs[rows], dataset.labels[rows], options.batch)
        rows = dataset.training_rows(field=False)
        if not (len(rows) and deployment.scenario.evaluation.base):
            return network
        usual = replace(options, reference_epochs=SgdSettings.reference_epochs)
        base = cls(LearnerSetup(0, derive_seed(seed, "base"), classes, 0, 0, usual, network))
        base._add(dataset.inputs[rows], dataset.labels[rows], dataset.ids[rows])
        base.fit()
        note = (
            "the model starts trained on the base classes, and clients have no example of them, so "
            "it will forget them; evaluation.base: false leaves them out"
        )
        return replace(
            network, module=base._trainer.loaded(base.weights), notes=(*network.notes, note)
        )

    @property
    def examples(self) -> int:
        return len(self._labels)

    @property
    def batch_size(self) -> int:
        return max(2, min(self.options.batch, len(self._labels)))  # Batch norm needs two rows.

    def observe(self, mission: Mission, known: Callable[[], Prototypes]) -> Mission | None:
        if not len(mission.ids):
            return None
        self._catch_up()  # A training that has begun doesn't see the new examples.
        self._add(cast(NDArray[Any], mission.images), mission.classes, mission.ids)
        return mission

    def _add(self, inputs: NDArray[Any], labels: Integers, ids: Ids) -> None:
        """Keep the examples that are new. One that is seen again counts once."""
        if self._inputs is not None:
            inputs = np.concatenate([self._inputs, inputs])
        labels, ids = np.concatenate([self._labels, labels]), np.concatenate([self._ids, ids])
        order = np.lexsort((ids, labels))
        is_first = np.append(True, (np.diff(ids[order]) != 0) | (np.diff(labels[order]) != 0))
        kept = slice(None) if is_first.all() else np.sort(order[is_first])
        self._inputs, self._labels, self._ids = inputs[kept], labels[kept], ids[kept]
        self._unread = self._unread[:0]

    def next_batch(self) -> tuple[NDArray[Any], Integers]:
        """Draw from one shuffled pass after another. A client with one batch always gives that."""
        assert self._inputs is not None
        if (size := self.batch_size) == len(self._labels):
            return self._inputs, self._labels
        while len(self._unread) < size:
            self._unread = np.concatenate([self._unread, self.rng.permutation(len(self._labels))])
        rows, self._unread = self._unread[:size], self._unread[size:]
        return self._inputs[rows], self._labels[rows]

    @property
    def weights(self) -> Floats:
        if self._weights is None:
            self._weights, self._adopted = self._trainer.result(cast(Training, self._adopted)), None
        return _read_only(self._weights)

    def adopt(self, weights: Floats | None = None) -> None:
        if weights is not None and np.shape(weights) != self.initial.shape:
            wanted = f"a flat array of {len(self.initial):,} weights"
            raise RunError(f"a peer must give {wanted}, not the shape {np.shape(weights)}")
        self._weights = self._trained if weights is None else np.asarray(weights, np.float32).view()
        self._adopted = self._training if self._weights is None else None

    def train(self, start: Floats, age: int | None = None) -> int:
        options, age = self.options, self._steps if age is None else age
        steps = self._steps_in(options.epochs * self.examples) if options.epochs else options.steps
        steps *= bool(self.examples)
        self._begin(start, [1 / (1 + options.decay * (age + step)) for step in range(steps)])
        return steps

    def fit(self) -> None:
        """Train as many epochs on each new example, with a learning rate that falls to nothing."""
        if self.examples > self._fitted:
            epochs = self.options.reference_epochs or SgdSettings.reference_epochs
            steps = self._steps_in(epochs * (self.examples - self._fitted))
            steps, self._fitted = max(steps, FEWEST_FITTING_STEPS), self.examples
            self._begin(self.weights, np.linspace(1, 0, steps, endpoint=False).tolist())
            self.adopt()

    def _steps_in(self, examples: int) -> int:
        return math.ceil(examples / min(self.options.batch, max(1, self.examples)))

    def _begin(self, start: Floats, scales: Sequence[float]) -> None:
        self._catch_up()  # Every training draws its batches, whether or not its result is read.
        self._training, self._trained = (
            self._trainer.begin(self.setup.address, self, start, scales),
            None,
        )
        self._steps += len(scales)

    @property
    def trained(self) -> Floats:
        self._catch_up()
        return _read_only(cast(Floats, self._trained))

    def _catch_up(self) -> None:
        if self._training is not None:
            self._trained, self._training = self._trainer.result(self._training), None

    def state(self) -> State | None:
        self._catch_up()
        self._weights = self.weights
        return super().state()

    def summarise(self, table: Prototypes) -> Prototypes:
        counts = np.bincount(self._labels)
        return without_means(counts.nonzero()[0], counts[counts > 0])

    def predict(self, known: Prototypes, queries: Queries) -> Answers:
        weights, inputs = self.weights, cast(NDArray[Any], queries.inputs)
        if not (queries.count and np.isfinite(weights).all()):
            return np.full(queries.count, UNKNOWN)
        logits = self._trainer.logits(weights, inputs)
        if not np.isfinite(logits).all():
            return np.full(queries.count, UNKNOWN)
        return Logits(np.arange(logits.shape[1]), logits)

    def final_classifier(self, known: Prototypes) -> Classifier | None:
        """Give the whole module's weights, under a head that has no columns."""
        classes = np.arange(self._trainer.network.classes)
        weights = self._trainer.network.state_dict(self.weights)
        return Classifier([Model(weights, classes, np.empty((len(classes), 0)), 0 * classes)])

    def counters(self) -> dict[str, float]:
        return {"steps": self._steps}


def _read_only(weights: Floats) -> Floats:
    weights.setflags(write=False)
    return weights
