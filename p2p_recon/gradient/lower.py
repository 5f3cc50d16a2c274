"""Lower: each client trains on its mission alone, and the aggregator averages. So it forgets."""

from p2p_recon.basics.arrays import Images, Integers
from p2p_recon.gradient.classifier import Classifier
from p2p_recon.gradient.star.client import AveragingClient
from p2p_recon.gradient.training import Lesson, steps_in, train

EPOCHS = 50


class LowerClient(AveragingClient):
    def learn(self, images: Images, labels: Integers, seed: int) -> Classifier:
        settings = self.setup._learner
        steps = steps_in(settings.epochs or EPOCHS, len(labels), settings)
        lesson = Lesson(images, labels, steps, seed)
        return train(self.model.with_classes(labels), lesson, settings, self.outfit)
