"""Until version 0.3, a Host kept four of its traffic's counts as attributes of its own."""

from p2p_recon.core.state import Saved, State, Stateful
from p2p_recon.engine.traffic import Traffic


class _Counts(Stateful):
    _bytes_sent: Saved[int] = 0
    _vector_bytes: Saved[int] = 0
    _id_bytes: Saved[int] = 0
    _delivered: Saved[int] = 0


def add_earlier_counts(traffic: Traffic, state_of_host: State) -> None:
    (counts := _Counts()).restore(state_of_host)
    traffic.bytes["sent"] += counts._bytes_sent
    traffic.contents["vectors"] += counts._vector_bytes
    traffic.contents["ids"] += counts._id_bytes
    traffic.messages["delivered"] += counts._delivered
    # Nothing was counted of packets, or of the causes of drops that came with them.
    traffic.waste = Traffic().waste | traffic.waste
    traffic.drops = Traffic().drops | traffic.drops
