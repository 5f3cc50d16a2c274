"""A learner: softmax regression on the embeddings, which the aggregator averages."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from p2p_recon import ModelLearner, Saved, option


class Softmax(ModelLearner):
    @dataclass
    class Options:
        steps: int = option(10, "Steps of gradient descent at each mission.")
        rate: float = option(0.001, "The learning rate.")

    error: Saved[float] = 0.0

    def train(self, model, mission, seed):
        inputs = np.column_stack([mission.embeddings, np.ones(len(mission.classes))])
        truth = model.classes == mission.classes[:, None]
        head = model.head.copy()
        for row in np.flatnonzero(truth.any(axis=0) & (model.counts == 0)):
            mean = mission.embeddings[truth[:, row]].mean(axis=0)
            head[row] = [*mean, -mean @ mean / 2]  # A new class starts as its nearest mean.
        for _ in range(self.setup.options.steps):
            chances = softmax(inputs @ head.T, axis=1)
            head -= self.setup.options.rate * (chances - truth).T @ inputs / len(inputs)
        self.error += np.mean(1 - softmax(inputs @ head.T, axis=1)[truth])
        return replace(model, head=head)

    def counters(self):
        return {"training_error": self.error}
