"""Upper: every client starts with a network that was trained on all classes at once.

No fleet could have that, so it is a bound and not a method. It learns and sends nothing.
"""

from p2p_recon.gossip.isolated import IsolatedPeer
from p2p_recon.gossip.peer import State
from p2p_recon.gradient.peer import NetworkPeer


class UpperPeer(NetworkPeer):
    needs_two_way_links = False
    ignores = IsolatedPeer.ignores

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        return
