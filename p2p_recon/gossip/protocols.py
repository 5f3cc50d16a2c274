"""The protocols by name."""

from dataclasses import dataclass

from p2p_recon.gossip.central import Aggregator, CentralClient
from p2p_recon.gossip.isolated import IsolatedPeer
from p2p_recon.gossip.ledger import LedgerPeer
from p2p_recon.gossip.naive import NaivePeer
from p2p_recon.gossip.peer import Peer


@dataclass(frozen=True)
class Roles:
    client: type[Peer]
    aggregator: type[Peer] | None = None


PROTOCOLS = {
    "ledger": Roles(LedgerPeer),
    "central": Roles(CentralClient, Aggregator),
    "naive": Roles(NaivePeer),
    "isolated": Roles(IsolatedPeer),
}
