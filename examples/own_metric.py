"""A metric: the share of the field classes that a client classifies well enough."""

from dataclasses import dataclass

import numpy as np

from p2p_recon import Metric, option


class Mastered(Metric):
    @dataclass
    class Options:
        level: float = option(0.8, "The accuracy at which a class counts as mastered.")

    def measure(self, client):
        labels, is_right = self.setup.labels, client.predictions == self.setup.labels
        accuracies = [is_right[labels == label].mean() for label in range(self.setup.classes)]
        return {"mastered": np.mean(np.array(accuracies) >= self.setup.options.level)}
