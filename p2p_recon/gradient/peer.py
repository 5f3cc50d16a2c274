"""What the peers that hold a whole network share."""

from typing import cast

import numpy as np

from p2p_recon.basics.arrays import Images
from p2p_recon.gossip.peer import Peer, PeerSetup
from p2p_recon.gradient.outfit import Outfit
from p2p_recon.gradient.training import logits_of
from p2p_recon.prototypes.exam import Predictor, Queries
from p2p_recon.prototypes.heads import Logits
from p2p_recon.prototypes.means import Prototypes


class NetworkPeer(Peer):
    takes_images = True
    keeps_means = False

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.outfit: Outfit = setup._outfit
        self.model = self.outfit.model
        """The one that it predicts with."""

    def prototypes(self) -> Prototypes:
        is_field = self.model.classes < self.setup.classes
        no_means = np.empty((is_field.sum(), 0))
        return Prototypes(self.model.classes[is_field], no_means, self.model.counts[is_field])

    def predictor(self, prototypes: Prototypes) -> Predictor:
        model = self.model

        def answer(queries: Queries) -> Logits:
            images = cast(Images, queries.inputs)
            values = queries.remembered(model.key, lambda: logits_of(model, images, self.outfit))
            return Logits(model.classes, values)

        return answer
