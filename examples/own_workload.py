"""A workload: a few scouts see everything, one class after another."""

from dataclasses import dataclass

import numpy as np

from p2p_recon import Workload, option


class Scouts(Workload):
    @dataclass
    class Options:
        scouts: int = option(2, "How many clients see examples. The others only listen.")

    def missions(self):
        setup = self.setup
        scouts, labels = min(setup.options.scouts, setup.clients), setup.labels[setup.rows]
        for number, label in enumerate(np.unique(labels)):
            for client, rows in enumerate(np.array_split(setup.rows[labels == label], scouts)):
                yield number * setup.every_us, client, rows
