"""A run is refused if what its method must send can cross none of its links.

Such a run would give the isolated clients' results under another method's name. A link with a loss
of 100% is taken to be dead on purpose.
"""

import statistics
from typing import Any, NamedTuple

import numpy as np

from p2p_recon.core.codec import Codecs
from p2p_recon.core.errors import InputError
from p2p_recon.core.messages import ID_BYTES
from p2p_recon.core.model import InitialModel
from p2p_recon.core.streams import Stream
from p2p_recon.core.units import SECOND_US, counted, format_bytes
from p2p_recon.core.workload import Dataset
from p2p_recon.engine.plan import Plan
from p2p_recon.families.prototypes.ledger import LEAST_DATA_BYTES
from p2p_recon.families.prototypes.scatter import root_size
from p2p_recon.families.sgd.compression import Compressor
from p2p_recon.families.sgd.peers import SgdPeer, SyncPeer
from p2p_recon.migrations.earlier_defaults import EARLIER
from p2p_recon.network.crossing import arrival_chance, openings, sending_us
from p2p_recon.network.link import LinkSpec
from p2p_recon.scenario.schema import Network

_HOPELESS, _SOUND = 0.01, 0.95
"""A message is hopeless below the first chance of arriving, and advice aims for the second."""
_MOST_RETRIES = 100


class _Message(NamedTuple):
    noun: str
    size: int
    is_broadcast: bool = False


def check_deliverable(plan: Plan, dataset: Dataset, prepared: Any, dimension: int) -> None:
    """Refuse a run in which the message is hopeless on every link, and none can expect one.

    `dimension` is the length of the vectors that peers hold.
    """
    if plan.scenario.began_with in EARLIER or "budget" in plan.protocol.ignores:
        return
    if (message := _needed_message(plan, dataset, prepared, dimension)) is None:
        return
    end_us = plan.training_end_us or plan.until_us
    links = [link for own in plan.links.values() for link in own.values() if _is_live(link, end_us)]
    retries = 0 if message.is_broadcast else plan.scenario.network.retries
    best: tuple[float, Network] | None = None
    for link in links:
        expected = 0.0
        for network, length_us in openings(link, message.size, end_us):
            chance = arrival_chance(network, message.size, retries)
            # A peer tries about once a beat, and never while the last try is still leaving.
            tries = 1 + length_us // max(plan.every_us, sending_us(network, message.size))
            if chance >= _HOPELESS or (expected := expected + chance * tries) >= 1:
                return
            if network.loss < 1 and (best is None or chance > best[0]):
                best = chance, network
    if best:
        raise _always_lost(message, *best, plan.scenario.network)
    if links:
        raise _always_cut_off(message, links, plan.scenario.network)


def _is_live(link: LinkSpec, end_us: int) -> bool:
    return link.uptime[0][0] <= end_us and link.network.loss < 1


def _needed_message(plan: Plan, dataset: Dataset, prepared: Any, dimension: int) -> _Message | None:
    """Return the longest kind of message that the method can't do without, at its least size."""
    codecs, protocol = Codecs(plan.plugins.codec.kind, plan.plugins.codec.options), plan.protocol
    if issubclass(protocol, SgdPeer):
        compressor = Compressor(codecs, prepared.initial, prepared.sizes, Stream(0, "codec"), False)
        trip = max(protocol.trips(plan.plugins.protocol.options, compressor, degree=2))
        is_for_all = issubclass(protocol, SyncPeer) and trip.copies == 1 and not protocol.aggregator
        return _Message("model", trip.size, is_for_all and plan.scenario.network.broadcast)
    if isinstance(prepared, InitialModel):
        return _Message("model", sum(map(len, prepared.model.pack(codecs)[-1])))
    if not (plan.plugins.give("means") and plan.missions):
        return None
    codec = codecs[dimension]
    if plan.plugins.head.kind.reads_scatter:
        held = [mission.rows for mission in plan.missions]
        if not plan.plugins.give("contributions"):  # A log has a root for each mission.
            held = [np.unique(np.concatenate(held))]
        freedom = statistics.median_low(len(rows) - len(set(dataset.labels[rows])) for rows in held)
        if (size := root_size(freedom, codec)) > codec.size:
            return _Message("scatter matrix", size)
    is_whole = plan.scenario.gossip.budget is None and not plan.plugins.give("one push")
    if is_whole and plan.plugins.give("batches"):
        # A mission's means travel together, with their examples' ids.
        size = statistics.median_low(
            codec.size * len(set(dataset.labels[mission.rows])) + ID_BYTES * len(mission.rows)
            for mission in plan.missions
        )
        if plan.plugins.give("contributions"):
            size = min(size, LEAST_DATA_BYTES)
        return _Message("batch of means", max(size, codec.size))
    return _Message("prototype", codec.size)


def _always_lost(message: _Message, chance: float, network: Network, usual: Network) -> InputError:
    packets = counted(network.packets.number(message.size), "packet")
    odds = f"1 in {1 / chance:,.0f}" if chance > 1e-6 else "under 1 in a million"
    cause = (
        f"no {message.noun} would cross a link: it takes {format_bytes(message.size)} in "
        f"{packets}, and with a loss of {100 * network.loss:.3g}% its chance is {odds}"
    )
    candidates = range(_MOST_RETRIES + 1)
    enough = (each for each in candidates if arrival_chance(network, message.size, each) >= _SOUND)
    if (retries := next(enough, None)) is None:
        key = "network.loss" if network.loss == usual.loss else "topology"
        return InputError(f"{cause}. No network.retries would mend that; lower the loss", key=key)
    if message.is_broadcast:
        also = f", and network.retries to {retries}" if retries > usual.retries else ""
        advice = f"A broadcast is never sent again, so set network.broadcast to false{also}"
        return InputError(f"{cause}. {advice}", key="network.broadcast")
    return InputError(f"{cause}. Set network.retries to {retries}", key="network.retries")


def _always_cut_off(message: _Message, links: list[LinkSpec], usual: Network) -> InputError:
    """Name the contact that comes closest to carrying the message."""
    contacts = ((end - start, link.at(start)) for link in links for start, end in link.uptime)
    length_us, network = max(
        ((length_us, network) for length_us, network in contacts if network.loss < 1),
        key=lambda each: each[0] / (sending_us(each[1], message.size) + each[1].latency_us),
        default=(0, usual),
    )
    needed_us = sending_us(network, message.size) + network.latency_us
    cause = (
        f"no {message.noun} would cross a link: its {format_bytes(message.size)} take "
        f"{needed_us / SECOND_US:,.4g} s to arrive, and the best contact lasts "
        f"{length_us / SECOND_US:,.4g} s"
    )
    if network.latency_us >= length_us:
        key = "network.latency" if network.latency_us == usual.latency_us else None
        advice = "Lower the latency"
    else:
        key = "network.bandwidth" if network.bandwidth_bit_s == usual.bandwidth_bit_s else None
        advice = "Raise the bandwidth, choose a smaller gossip.codec"
    advice += ", or lengthen the contacts with topology.min_contact"
    return InputError(f"{cause}. {advice}", key=key or "topology.min_contact")
