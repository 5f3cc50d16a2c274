"""FedCOF and Fed3R as published: one upload to a server, which sends back a linear layer."""

from dataclasses import dataclass

import msgpack
import numpy as np

import p2p_recon
from p2p_recon.families.prototypes.scatter import ScatterMatrix

DEADLINE_US = 5_000_000


class Server(p2p_recon.Peer):
    def __init__(self, setup):
        super().__init__(setup)
        self.batches, self.scatter = [], np.zeros((setup.dimension, setup.dimension))

    def on_message(self, step, sender, payload):
        if not self.batches:
            step.set_timer(DEADLINE_US)
        classes, counts, means, root = msgpack.unpackb(payload)
        self.batches += zip(classes, counts, self.setup.codec.decode(means), strict=True)
        if root:
            self.scatter += ScatterMatrix.unpack(
                root, sum(counts) - len(counts), self.setup.codec
            ).matrix()

    def on_timer(self, step, tag):
        labels, sizes, means = map(np.array, zip(*self.batches, strict=True))
        options, identity = self.setup.options, np.eye(self.setup.dimension)
        counts, holders = np.bincount(labels, sizes), np.bincount(labels)
        sums = np.eye(len(counts))[labels].T @ (sizes[:, None] * means)
        if options.method == "fed3r":
            moments = self.scatter + (means.T * sizes) @ means + options.penalty * identity
        else:
            offsets = means - (sums / counts[:, None])[labels]
            weights = sizes * ((counts - 1) / np.maximum(1, holders - 1))[labels]
            moments = (offsets.T * weights) @ offsets + options.penalty * (
                counts - 1
            ).sum() * identity
            moments += np.outer(sums.sum(axis=0), sums.sum(axis=0)) / counts.sum()
        layer = np.linalg.solve(moments, sums.T).T
        packed = self.setup.codec.encode(layer / np.linalg.norm(layer, axis=1, keepdims=True))
        step.broadcast(packed, vectors=len(packed))

    def prototypes(self):
        return p2p_recon.Prototypes.of_rows({}, self.setup.dimension)


class Client(p2p_recon.Peer):
    """Its table holds the layer's weights in place of means, for the head `Layer`."""

    @dataclass(frozen=True)
    class Options:
        method: str = "fed3r"
        penalty: float = p2p_recon.option(0.01, "Fed3R's λ, or FedCOF's shrinkage of each class.")

    aggregator, layer = Server, b""

    def on_mission(self, step, mission):
        table, codec = (
            p2p_recon.Prototypes.of_examples(mission.classes, mission.embeddings),
            self.setup.codec,
        )
        root = b""
        if self.setup.options.method == "fed3r":
            classes = (mission.embeddings[mission.classes == at] for at in table.classes)
            root = ScatterMatrix.of_classes(classes, codec.dimension).pack(codec)
        fields = table.classes.tolist(), table.counts.tolist(), codec.encode(table.means), root
        step.broadcast(msgpack.packb(fields))

    def on_message(self, step, sender, payload):
        self.layer = payload

    def prototypes(self):
        rows = self.setup.codec.decode(self.layer)
        return p2p_recon.Prototypes(np.arange(len(rows)), rows, np.ones(len(rows), int))


class Layer(p2p_recon.Head):
    def classify(self, field):
        return p2p_recon.Logits(
            field.classes, self.setup.queries @ field.means.T.astype(np.float32)
        )
