"""A protocol with typed messages: offer each neighbour a random example until it has them all."""

from collections import defaultdict
from typing import NamedTuple

from p2p_recon import Beat, Label, Messages, Peer, Prototypes, Retry, Saved, Stream, Vector


class Example(NamedTuple):
    label: Label
    id: int
    vector: Vector


class Thanks(NamedTuple):
    label: Label
    id: int


class Courier(Peer):
    messages = Messages({1: Example, 2: Thanks})
    vectors: Saved[dict[tuple[int, int], bytes]]
    confirmed: Saved[dict[int, set[tuple[int, int]]]]
    retries: Saved[dict[int, Retry]]
    rng: Saved[Stream]
    beat: Saved[Beat]

    def __init__(self, setup):
        super().__init__(setup)
        self.vectors, self.confirmed, self.retries = {}, defaultdict(set), {}
        self.rng, self.beat = Stream(setup.seed, "courier", setup.address), Beat(setup)

    def on_link_up(self, step, neighbour):
        self.confirmed[neighbour] = set()  # It may have lost its memory meanwhile.
        self.retries[neighbour] = Retry()
        self.beat.request(step)

    def on_mission(self, step, mission):
        keys = zip(mission.classes.tolist(), mission.ids.tolist(), strict=True)
        self.vectors.update(
            zip(keys, map(self.setup.codec.encode, mission.embeddings), strict=True)
        )
        self.beat.request(step)

    def on_timer(self, step, tag):
        self.beat.fired()
        for neighbour in step.links:
            if news := sorted(self.vectors.keys() - self.confirmed[neighbour]):
                self.beat.request(step)
                if self.retries[neighbour].take_turn(step, neighbour):
                    key = self.rng.take(news)
                    payload = self.messages.encode(Example(*key, self.vectors[key]))
                    step.send(neighbour, payload, vectors=self.setup.codec.size)

    def on_message(self, step, sender, payload):
        match self.messages.decode(payload):
            case Example(label, example, vector):
                self.vectors[label, example] = vector
                step.send(sender, self.messages.encode(Thanks(label, example)))
                self.beat.request(step)
            case Thanks(label, example):
                self.retries[sender].answered()
        self.confirmed[sender].add((label, example))

    def prototypes(self):
        vectors = self.setup.codec.decode(b"".join(self.vectors.values()))
        return Prototypes.of_examples([label for label, _ in self.vectors], vectors)
