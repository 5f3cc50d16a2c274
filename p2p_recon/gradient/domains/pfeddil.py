"""pFedDIL (Li et al., ECCV 2024): a pool of models, each with a head that knows its own task.

A model's identity is the task that it was last trained on. So clients on one task always average,
whether they have added a model for it or gone on with an old one. A task whose identity is in the
pool goes on with that model.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.special import expit, log_expit, log_softmax, logsumexp

from p2p_recon.basics.arrays import Floats
from p2p_recon.gossip.peer import State
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.domains import auxiliary
from p2p_recon.gradient.domains.fedavg import FedAvg, packed, unpacked
from p2p_recon.gradient.domains.work import Work
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.gradient.training import Batch, Lesson, as_array, features_of, linear
from p2p_recon.prototypes.exam import Queries
from p2p_recon.prototypes.matching import selected
from p2p_recon.scenario.learner import Learner


class PFedDil(FedAvg):
    usual_rate, usual_strength = 0.03, 0.01

    def __init__(self, settings: Learner, outfit: Outfit) -> None:
        super().__init__(settings, outfit)
        self.heads: dict[int, Classifier] = {}
        """The auxiliary ones, which are never sent."""
        self.matches: dict[int, float] = {}
        """Of the task with each earlier model: the matching intensity ρ."""

    def begin(self, work: Work) -> bool:
        self.matches = {identity: self.match(identity, work) for identity in self.pool}
        self.earlier, model = dict(self.pool), self.model
        self.identity, self.is_carried_over = work.task.domain, False
        if self.identity in self.pool:
            return True
        head = self.new_head()
        if (best := selected(self.matches, self.settings.threshold)) is not None:
            model, head, self.is_carried_over = self.pool.pop(best), self.heads.pop(best), True
        elif any(self.matches.values()):
            model = self.pool[max(self.matches, key=self.matches.__getitem__)]
        self.adopt(model)
        self.heads[self.identity] = head if len(work) else auxiliary.doubtful(head)
        return True

    def match(self, identity: int, work: Work) -> float:
        if not len(work):
            return 0.0
        features = features_of(self.layers_under_head(identity), work.inputs, self.outfit)
        return float(expit(self.heads[identity].logits(features)).mean())

    def train(self, work: Work, lesson: Lesson) -> Classifier:
        head = self.heads[self.identity]
        row = torch.tensor(head.head, device=self.outfit.device, requires_grad=True)

        def penalty(batch: Batch) -> torch.Tensor:
            return auxiliary.binary_loss(linear(row, batch.features), linear(row, batch.companions))

        lesson = lesson._replace(
            penalty=penalty, companions=partial(self.some_decoys, work), parameters=[row]
        )
        model = self.migrate(work, lesson)
        self.heads[self.identity] = replace(head, head=as_array(row))
        return model

    def migrate(self, work: Work, lesson: Lesson) -> Classifier:
        pulls = [(self.strength * rho, self.earlier[at]) for at, rho in self.intensities().items()]
        return super().train(work, lesson._replace(pulls=pulls))

    def finish(self, work: Work) -> None:
        """The layers under the head have been averaged since it was last trained."""
        if len(work):
            rows = np.random.default_rng(work.seed).permutation(len(work))[: auxiliary.MOST_FITTED]
            layers = self.layers_under_head(self.identity)
            both = (features_of(layers, at[rows], self.outfit) for at in (work.inputs, work.decoys))
            self.heads[self.identity] = auxiliary.refitted(self.heads[self.identity], *both)

    def logits(self, queries: Queries) -> Floats:
        """Of the models' predictions, mixed for each input by their normalised claims on it."""
        if len(self.pool) < 2:
            return super().logits(queries)
        terms = [
            log_softmax(model.logits(self.features(model, queries)), axis=1)
            + self.claim(at, queries)
            for at, model in self.pool.items()
        ]
        return logsumexp(terms, axis=0)

    def claim(self, identity: int, queries: Queries) -> Floats:
        """The logarithm of the auxiliary head's output."""
        features = self.features(self.layers_under_head(identity), queries)
        return log_expit(self.heads[identity].logits(features))

    def intensities(self) -> dict[int, float]:
        return self.matches

    def layers_under_head(self, identity: int) -> Classifier:
        return self.pool[identity]

    def new_head(self) -> Classifier:
        return auxiliary.new_head(self.initial)

    def state(self) -> State:
        return super().state() | {"heads": packed(self.heads), "matches": [*self.matches.items()]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.heads, self.matches = unpacked(state["heads"], self.new_head()), dict(state["matches"])
