"""The designs that `thrifty` was chosen over. designs.yaml is their sweep."""

import msgpack

from p2p_recon import Peer, Prototypes
from p2p_recon.families.prototypes.thrifty.peer import ThriftyPeer


class AdoptAndAdd(ThriftyPeer):
    """No gathering: add your own examples to what you hold, and offer that if it has grown."""

    def _begin(self, step):
        turn = super()._begin(step)
        growth = self.setup.options.growth
        turn.pace = turn.pace._replace(growth=0, gathers=False, reluctance=growth)
        return turn

    def _finish(self, turn, *, is_late=False, is_lull=False):
        super()._finish(turn, is_lull=is_lull)


class AlwaysPush(ThriftyPeer):
    """No announcements: a new block goes to every neighbour that isn't known to have it."""

    def _begin(self, step):
        turn = super()._begin(step)
        turn.pace = turn.pace._replace(price=0)
        return turn


class TreeOfSums(Peer):
    """Each link of a spanning tree carries the sum of its side, whenever that has grown.

    It has no ids and no repair, so a reshare counts twice and a broken link splits the fleet.
    """

    def __init__(self, setup):
        super().__init__(setup)
        self.is_in_tree, self.branches = setup.address == 0, set()
        self.parts, self.told = {}, {}

    def on_link_up(self, step, neighbour):
        if self.setup.address == 0:
            step.send(neighbour, msgpack.packb("join"))

    def on_mission(self, step, mission):
        seen = Prototypes.of_examples(mission.classes, mission.embeddings)
        for label, (mean, count) in seen.rows().items():
            parts = self.parts.setdefault(label, {})
            total, before = parts.get(None, (0, 0))
            parts[None] = total + count * mean, before + count
            self.tell(step, label)

    def on_message(self, step, sender, payload):
        match msgpack.unpackb(payload):
            case "join" if not self.is_in_tree:
                self.is_in_tree = True
                for other in step.links:
                    step.send(other, msgpack.packb("joined" if other == sender else "join"))
                self.branches.add(sender)
            case "joined":
                self.branches.add(sender)
            case [label, count, mean]:
                part = count * self.setup.codec.decode(mean)[0], count
                self.parts.setdefault(label, {})[sender] = part
                self.tell(step, label)

    def tell(self, step, label):
        for branch in sorted(self.branches):
            side = [part for source, part in self.parts[label].items() if source != branch]
            count = sum(count for _, count in side)
            if count > self.told.get((branch, label), 0) * (1 + self.setup.growth):
                self.told[branch, label] = count
                mean = self.setup.codec.encode(sum(total for total, _ in side) / count)
                step.send(branch, msgpack.packb([label, count, mean]), vectors=len(mean))

    def prototypes(self):
        rows = {}
        for label, parts in self.parts.items():
            total, count = map(sum, zip(*parts.values(), strict=True))
            rows[label] = total / count, count
        return Prototypes.of_rows(rows, self.setup.dimension)
