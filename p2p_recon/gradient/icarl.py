"""Federated iCaRL (Rebuffi et al., 2017), as Federated Reconnaissance adapts it.

A client trains on its mission and on the exemplars, while distillation holds the old classes'
outputs near those of the model that it began with. The aggregator averages, then trains on the
exemplars. The linear head predicts.
"""

import numpy as np
import torch
from torch.nn import functional

from p2p_recon.basics.arrays import Images, Integers
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.exemplars import as_examples
from p2p_recon.gradient.star.client import AveragingClient
from p2p_recon.gradient.star.server import AveragingServer
from p2p_recon.gradient.training import Lesson, Penalty, logits_of, steps_in, train

EPOCHS = 30
TEMPERATURE = 2


class IcarlServer(AveragingServer):
    def refine(self, model: Classifier, seed: int) -> Classifier:
        settings = self.setup._learner
        images, labels = as_examples(list(self.memory), self.outfit.image_shape)
        lesson = Lesson(images, labels, settings.server_steps, seed)
        return train(model, lesson, settings, self.outfit)


class IcarlClient(AveragingClient):
    aggregator = IcarlServer

    def learn(self, images: Images, labels: Integers, seed: int) -> Classifier:
        settings, old = self.setup._learner, self.model
        kept_images, kept_labels = as_examples(list(self.memory), self.outfit.image_shape)
        images, labels = np.concatenate([images, kept_images]), np.append(labels, kept_labels)
        model = old.with_classes(labels)
        taught = torch.tensor(logits_of(old, images, self.outfit), device=self.outfit.device)
        penalty = distillation(taught, model.classes.searchsorted(old.classes))
        steps = steps_in(settings.epochs or EPOCHS, len(labels), settings)
        return train(model, Lesson(images, labels, steps, seed, penalty), settings, self.outfit)


def distillation(taught: torch.Tensor, columns: Integers) -> Penalty:
    """`taught` has the old model's logits, which are those `columns` of the new one's."""
    targets = (taught / TEMPERATURE).softmax(dim=1)
    return lambda batch: functional.cross_entropy(
        batch.logits[:, columns] / TEMPERATURE, targets[batch.rows]
    )
