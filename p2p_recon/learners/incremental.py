"""What the peers that hold a whole network share.

A client trains on its mission and on the exemplars, while distillation holds the old classes'
outputs near those of the model that it began with. The aggregator averages, then trains on the
exemplars. The linear head predicts.

No fleet could have that, so it is a bound and not a method. It learns and sends nothing.
"""

import numpy as np
import torch
from torch.nn import functional

from p2p_recon.core.arrays import Images, Integers
from p2p_recon.core.model import Model, as_examples
from p2p_recon.core.peer import State
from p2p_recon.learners.training import (
    Penalty,
    TrainingJob,
    logits_of,
    steps_in,
    train,
)
from p2p_recon.protocols.isolated import IsolatedPeer
from p2p_recon.protocols.model_star import AveragingClient, AveragingServer, NetworkPeer

LOWER_EPOCHS = 50


class LowerClient(AveragingClient):
    def learn(self, images: Images, labels: Integers, seed: int) -> Model:
        settings = self.setup._learner
        steps = steps_in(settings.epochs or LOWER_EPOCHS, len(labels), settings)
        job = TrainingJob(images, labels, steps, seed)
        return train(self.model.with_classes(labels), job, settings, self.initial_model)


EPOCHS = 30
TEMPERATURE = 2


class IcarlServer(AveragingServer):
    def refine(self, model: Model, seed: int) -> Model:
        settings = self.setup._learner
        images, labels = as_examples(list(self.memory), self.initial_model.image_shape)
        job = TrainingJob(images, labels, settings.server_steps, seed)
        return train(model, job, settings, self.initial_model)


class IcarlClient(AveragingClient):
    aggregator = IcarlServer

    def learn(self, images: Images, labels: Integers, seed: int) -> Model:
        settings, old = self.setup._learner, self.model
        kept_images, kept_labels = as_examples(list(self.memory), self.initial_model.image_shape)
        images, labels = np.concatenate([images, kept_images]), np.append(labels, kept_labels)
        model = old.with_classes(labels)
        taught = torch.tensor(
            logits_of(old, images, self.initial_model), device=self.initial_model.device
        )
        penalty = distillation(taught, model.classes.searchsorted(old.classes))
        steps = steps_in(settings.epochs or EPOCHS, len(labels), settings)
        return train(
            model, TrainingJob(images, labels, steps, seed, penalty), settings, self.initial_model
        )


def distillation(taught: torch.Tensor, columns: Integers) -> Penalty:
    """`taught` has the old model's logits, which are those `columns` of the new one's."""
    targets = (taught / TEMPERATURE).softmax(dim=1)
    return lambda batch: functional.cross_entropy(
        batch.logits[:, columns] / TEMPERATURE, targets[batch.rows]
    )


class UpperPeer(NetworkPeer):
    needs_two_way_links = False
    ignores = IsolatedPeer.ignores

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        return
