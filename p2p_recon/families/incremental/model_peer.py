"""What the peers that carry a learner's model share."""

from typing import Annotated, ClassVar, NamedTuple

from p2p_recon.core.messages import Number, _is_rising, are_vectors
from p2p_recon.core.model import Model
from p2p_recon.core.peer import ALL_GOSSIP_KEYS, Peer, PeerSetup
from p2p_recon.core.plugins import Traits
from p2p_recon.core.state import State


class PackedModel(NamedTuple):
    """This is a model as `Model.pack` gives it."""

    classes: Annotated[tuple[Number, ...], _is_rising]
    counts: tuple[Number, ...]
    tensors: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.tensors))

    def is_consistent(self, setup: PeerSetup) -> bool:
        """Say whether the model is finite, and has the layers of the learner's own model."""
        own, codecs = setup.learner.model, setup.codecs
        sizes = [own.weights[name].size for name in own.learnt]
        sizes.append(len(self.classes) * own.head.shape[1])
        return (
            0 < len(self.classes) == len(self.counts)
            and self.classes[-1] < max(setup.classes, own.classes.max(initial=0) + 1)
            and len(sizes) == len(self.tensors)
            and all(map(are_vectors, self.tensors, map(codecs.__getitem__, sizes)))
        )


class ModelPeer(Peer):
    """This is a peer that has no prototypes, since its learner holds all that is known."""

    ignores: ClassVar[tuple[str, ...]] = ("growth", "exchange", "fanout")

    def pack(self, model: Model) -> PackedModel:
        return PackedModel._make(model.pack(self.setup.codecs))

    def unpack(self, packed: PackedModel) -> Model:
        own: Model = self.setup.learner.model
        return own.unpack(packed, self.setup.codecs)


class SilentPeer(ModelPeer):
    """This peer leaves everything to a learner that keeps its own model."""

    traits, needs_two_way_links, ignores = Traits(), False, ALL_GOSSIP_KEYS

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        """Do nothing, since this peer has no state."""
