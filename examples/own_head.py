"""A head: the nearest prototype by a Minkowski distance."""

from dataclasses import dataclass

from scipy.spatial.distance import cdist

from p2p_recon import Head, Logits, option


class Minkowski(Head):
    @dataclass
    class Options:
        p: float = option(1.0, "The order of the norm: 1 is Manhattan, and 2 is Euclidean.")

    def classify(self, field):
        table = self.setup.base.joined(field)
        distances = cdist(self.setup.queries, table.means, "minkowski", p=self.setup.options.p)
        return Logits(table.classes, -distances)
