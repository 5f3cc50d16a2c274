"""A protocol: pass each new example on to each neighbour with the chance `p`."""

from dataclasses import dataclass

import msgpack
import numpy as np

from p2p_recon import Peer, Prototypes, Saved, option


class Rumor(Peer):
    @dataclass
    class Options:
        p: float = option(0.5, "The chance of passing an example on to a neighbour.")

    known: Saved[dict[tuple[int, int], bytes]]
    rng: Saved[np.random.Generator]

    def __init__(self, setup):
        super().__init__(setup)
        self.known, self.rng = {}, np.random.default_rng([setup.seed, setup.address])

    def on_mission(self, step, mission):
        for row, vector in enumerate(map(self.setup.codec.encode, mission.embeddings)):
            self.hear(step, int(mission.classes[row]), int(mission.ids[row]), vector)

    def on_message(self, step, sender, payload):
        self.hear(step, *msgpack.unpackb(payload))

    def hear(self, step, label, example, vector):
        if (label, example) not in self.known:
            self.known[label, example] = vector
            for neighbour in step.links:
                if self.rng.random() < self.setup.options.p:
                    payload = msgpack.packb([label, example, vector])
                    step.send(neighbour, payload, vectors=len(vector))

    def prototypes(self):
        vectors = self.setup.codec.decode(b"".join(self.known.values()))
        return Prototypes.of_examples([label for label, _ in self.known], vectors)
