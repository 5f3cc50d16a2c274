"""pFedDIL (Li et al., ECCV 2024): a pool of models, each with a head that knows its own task.

A model's identity is the task that it was last trained on. So clients on one task always average,
whether they have added a model for it or gone on with an old one. A task whose identity is in the
pool goes on with that model.

An auxiliary head gives the chance that an input is from its model's task, and not a decoy. It is a
`Model` with one row, which has no weights of its own if it shares the model's layers.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, logsumexp
from torch.nn import functional

from p2p_recon.core.arrays import Floats
from p2p_recon.core.classifier import Classifier
from p2p_recon.core.learner import LearnerSetup
from p2p_recon.core.model import Model
from p2p_recon.core.plugins import listed
from p2p_recon.core.scoring import Queries
from p2p_recon.core.state import Saved
from p2p_recon.families.domains.domain_prototypes import selected
from p2p_recon.families.domains.fedavg import FedAvg, Strength
from p2p_recon.families.domains.round_learner import TaskData
from p2p_recon.families.incremental.training import (
    TrainingBatch,
    TrainingJob,
    as_array,
    features_of,
    linear,
    train,
)
from p2p_recon.families.prototypes.table import Prototypes
from p2p_recon.scenario.fields import Fraction, LearningRate

MOST_FITTED = 500
_ITERATIONS = 30
_DOUBT = -2.0
"""A head with no example gives this logit, so its model answers only if no other claims to."""


def binary_loss(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return the logistic loss, in which both sides count the same whatever their sizes."""
    return (functional.softplus(-own).mean() + functional.softplus(other).mean()) / 2


def doubtful(head: Model) -> Model:
    row = np.zeros_like(head.head)
    row[0, -1] = _DOUBT
    return replace(head, head=row)


def refitted(head: Model, own: Floats, decoys: Floats) -> Model:
    """Refit a head by logistic regression, with a penalty that fades as examples grow."""
    signed = np.pad(np.vstack([own, decoys]), ((0, 0), (0, 1)), constant_values=1).astype(float)
    signed[len(own) :] *= -1
    penalty = np.append(np.full(own.shape[1], 1 / len(own)), 0)

    def loss_and_slope(row: Floats) -> tuple[float, Floats]:
        margins = signed @ row
        loss = float(penalty @ np.square(row) - log_expit(margins).mean())
        return loss, 2 * penalty * row - expit(-margins) @ signed / len(signed)

    start, options = head.head[0].astype(float), {"maxiter": _ITERATIONS}
    found = minimize(loss_and_slope, start, method="L-BFGS-B", jac=True, options=options)  # type: ignore[call-overload]
    return replace(head, head=found.x[None].astype(np.float32))


class PFedDil(FedAvg):
    """This matches each task against its pool, trains the best model, and mixes all to predict."""

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        learning_rate: LearningRate = listed(0.03)
        strength: Strength = listed(0.01)
        threshold: Fraction = listed(0.5, name="lambda")

    heads: Saved[dict[int, Model]]
    """These are the auxiliary heads, which are never sent."""
    matches: Saved[dict[int, float]]
    """This is the matching intensity ρ of the task with each earlier model."""

    def __init__(self, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self.heads, self.matches = {}, {}

    def begin(self, work: TaskData) -> bool:
        self.matches = {identity: self.match(identity, work) for identity in self._pool}
        self.earlier, model = dict(self._pool), self.model
        self._identity, self._is_carried_over = work.task.domain, False
        if self._identity in self._pool:
            return True
        head = self.new_head()
        if (best := selected(self.matches, self.settings.threshold)) is not None:
            model, head, self._is_carried_over = self._pool.pop(best), self.heads.pop(best), True
        elif any(self.matches.values()):
            model = self._pool[max(self.matches, key=self.matches.__getitem__)]
        self.adopt(model)
        self.heads[self._identity] = head if len(work) else doubtful(head)
        return True

    def match(self, identity: int, work: TaskData) -> float:
        if not len(work):
            return 0.0
        features = features_of(self.layers_under_head(identity), work.inputs, self.initial_model)
        return float(expit(self.heads[identity].logits(features)).mean())

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        head = self.heads[self._identity]
        row = torch.tensor(head.head, device=self.initial_model.device, requires_grad=True)

        def penalty(batch: TrainingBatch) -> torch.Tensor:
            return binary_loss(linear(row, batch.features), linear(row, batch.companions))

        job = self.with_decoys(work, job._replace(penalty=penalty, parameters=[row]))
        model = self.migrate(work, job)
        self.heads[self._identity] = replace(head, head=as_array(row))
        return model

    def migrate(self, work: TaskData, job: TrainingJob) -> Model:
        pulls = [
            (self.settings.strength * rho, self.earlier[identity])
            for identity, rho in self.intensities().items()
        ]
        return super().train(work, job._replace(pulls=pulls))

    def finish(self, work: TaskData) -> None:
        """Refit the auxiliary head, since the layers under it have been averaged meanwhile."""
        if len(work):
            rows = np.random.default_rng(work.seed).permutation(len(work))[:MOST_FITTED]
            layers = self.layers_under_head(self._identity)
            own = features_of(layers, work.inputs[rows], self.initial_model)
            decoys = features_of(layers, self.decoys(work)[rows], self.initial_model)
            self.heads[self._identity] = refitted(self.heads[self._identity], own, decoys)

    def logits(self, queries: Queries) -> Floats:
        """Mix the models' predictions for each input, by their normalised claims on it."""
        if len(self._pool) < 2:
            return super().logits(queries)
        terms = [
            log_softmax(model.logits(self.features(model, queries)), axis=1)
            + self.claim(identity, queries)
            for identity, model in self._pool.items()
        ]
        return logsumexp(terms, axis=0)

    def final_classifier(self, known: Prototypes) -> Classifier:
        if len(self._pool) < 2:
            return super().final_classifier(known)
        gates = [
            replace(self.heads[identity], weights=self.layers_under_head(identity).weights)
            for identity in self._pool
        ]
        return Classifier(list(self._pool.values()), gates)

    def claim(self, identity: int, queries: Queries) -> Floats:
        """Return the logarithm of the auxiliary head's output."""
        features = self.features(self.layers_under_head(identity), queries)
        return log_expit(self.heads[identity].logits(features))

    def intensities(self) -> dict[int, float]:
        return self.matches

    def layers_under_head(self, identity: int) -> Model:
        return self._pool[identity]

    def new_head(self) -> Model:
        """Make an auxiliary head, the same for every client so that all pull the layers one way."""
        width, one_class = self.width + 1, np.zeros(1, np.int64)
        row = np.random.default_rng(0).uniform(-1, 1, (1, width)) / width**0.5
        return Model({}, one_class, row.astype(np.float32), one_class)


class NoMigration(PFedDil):
    """This ablation leaves out the pull towards earlier models."""

    @dataclass(frozen=True)
    class Options(FedAvg.Options):
        learning_rate: LearningRate = listed(0.03)
        threshold: Fraction = listed(0.5, name="lambda")

    def intensities(self) -> dict[int, float]:
        return {}


class NoCorrelation(PFedDil):
    """Every model counts the same, in migration and in prediction. Selection is as it was."""

    def intensities(self) -> dict[int, float]:
        return {identity: 1 / len(self.matches) for identity in self.matches}

    def claim(self, identity: int, queries: Queries) -> Floats:
        return np.zeros(1, np.float32)

    def final_classifier(self, known: Prototypes) -> Classifier:
        return super().final_classifier(known)._replace(gates=())


class NoSharedLayers(PFedDil):
    """Each auxiliary head has a whole network of its own, which only its client trains."""

    def new_head(self) -> Model:
        return replace(super().new_head(), weights=self._initial.weights)

    def layers_under_head(self, identity: int) -> Model:
        return self.heads[identity]

    def train(self, work: TaskData, job: TrainingJob) -> Model:
        def penalty(batch: TrainingBatch) -> torch.Tensor:
            return binary_loss(batch.logits, batch.head(batch.companions))

        # With one class the cross-entropy is 0, which leaves the penalty.
        own = self.with_decoys(work, job._replace(labels=0 * job.labels, penalty=penalty))
        head = self.heads[self._identity]
        self.heads[self._identity] = train(head, own, self.settings, self.initial_model)
        return self.migrate(work, job)
