"""What `thrifty`'s options came to until version 0.2, which a run that began then goes on with."""

import math
from typing import Any

from p2p_recon.core.peer import PeerSetup
from p2p_recon.core.streams import Stream

VERSIONS = "0.1", "0.2"


def values_of(setup: PeerSetup) -> dict[str, Any]:
    headers = min(1, 3 * setup.packets.header / setup.codec.size)
    usual = {
        "slots": 4096,
        "growth": 0.6 + headers * 0.55,
        "hold": max(0.09 * headers, 0.005 if setup.packets.broadcast else 0),
        "stagger": 16 if setup.terms.wants_scatter else 0,
    }
    given = {name: getattr(setup.options, name, "auto") for name in usual}
    values = usual | {name: value for name, value in given.items() if value != "auto"}
    slots = values.pop("slots")
    return values | {
        "capacity": slots,
        "short_ids": slots,
        "quiet": 0,
        "least_gain": 0.1,
        "is_earlier": True,
    }


def is_early(
    setup: PeerSetup, share: float, label: int, count: int, examples: int, has_parent: bool
) -> bool:
    """Say whether publishing must wait, when this share of the stagger has passed."""
    if share >= 1 or count:
        return share < (1 if has_parent else 0.75)
    draw = 1 - Stream(setup.seed, "stagger", setup.address, label).uniform()
    return 2 * share < 1 - math.log(examples / draw, 65_536)
