"""How the peers of gossip SGD go on in a run that began with version 0.2, which has no timetable.

There a client waits by its own links, and trains only when it can send or has new examples.
"""

from typing import Any

from p2p_recon.core.peer import PeerSetup, Step, can_ever_send
from p2p_recon.core.units import SECOND_US

_USUAL_PATIENCE = 0.5


def can_pay(setup: PeerSetup, step: Step, size: int) -> bool:
    """Spread a total budget only with `gossip.every: auto`."""
    if not (setup.budget and setup.pacing_span_us):
        return True
    return setup.budget.amount * (1 - step.now_us / setup.pacing_span_us) <= step.room


def wait_us(setup: PeerSetup, step: Step, *sizes: int) -> int:
    """Allow for messages of these sizes to cross the slowest link in turn, and for the patience."""
    total_us = round(getattr(setup.options, "patience", _USUAL_PATIENCE) * setup.every_us)
    for size in sizes:
        bits = 8 * setup.packets.cost(size) * SECOND_US
        links = step.links.values()
        total_us += max(link.round_trip_us + bits // link.bandwidth_bit_s for link in links)
    return total_us


def sits_out(peer: Any, step: Step, size: int) -> bool:
    """Let a `SyncPeer` that can't send skip the round, unless it has models to mix."""
    if not step.links and any(held[-1][1] for held in peer._inbox.values()):
        peer.degree = 0
        return False
    if step.links and can_ever_send(peer.setup, step, size):
        peer._request_beat(step)
        return True
    if peer._in_training > peer._in_weights:
        peer.learner.adopt()
        peer._in_weights = peer._in_training
    peer._is_idle = True
    if peer.learner.examples > peer._in_training:
        peer._train(step)
    return True
