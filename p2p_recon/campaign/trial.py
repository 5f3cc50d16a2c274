"""The small, hostile scenario that a seed stands for.

Example i of a class has the i-th unit vector for its embedding. So a mean shows which examples are
in it, and how often, and any protocol can be checked from its prototypes alone.
"""

from typing import Any, TypeVar

import numpy as np

from p2p_recon.basics.streams import Stream
from p2p_recon.data.dataset import Dataset, content_ids
from p2p_recon.gossip.peer import Peer
from p2p_recon.planning.plan import Plan, make_cast, make_plan
from p2p_recon.scenario.checking import check_scenario

T = TypeVar("T")

CLASSES, EXAMPLES = 2, 12
_STORM_MS = 20_000

_EMBEDDINGS = np.tile(np.eye(EXAMPLES, dtype=np.float32), (CLASSES, 1))
DATASET = Dataset(
    title="unit vectors",
    inputs=_EMBEDDINGS,
    ids=content_ids(_EMBEDDINGS),
    names=np.arange(CLASSES * EXAMPLES),
    labels=np.repeat(np.arange(CLASSES), EXAMPLES),
    is_test=np.zeros(CLASSES * EXAMPLES, dtype=np.bool_),
    class_names=np.arange(CLASSES),
    field_classes=CLASSES,
)


class _Dice(Stream):
    def pick(self, *choices: T) -> T:
        return choices[self.below(len(choices))]

    def spell(self, longest_ms: int = 8_000) -> tuple[str, str]:
        start_ms = self.below(_STORM_MS)
        return f"{start_ms}ms", f"{start_ms + 1 + self.below(longest_ms)}ms"


def draw_scenario(seed: int, protocol: type[Peer]) -> dict[str, Any]:
    dice = _Dice(seed, "trial")
    clients = 2 + dice.below(5)
    is_one_way = not protocol.needs_two_way_links and seed % 5 == 4
    return {
        "seed": seed,
        "missions": {
            "classes": dice.pick(1, 2),
            "examples": dice.pick(2, 3, 5),
            "every": f"{dice.pick(300, 1000, 2000) * clients}ms",
            "reshare": dice.pick(0, 0.3, 0.6),
        },
        "topology": {"links": _draw_links(dice, clients), "directed": is_one_way},
        "network": {
            "latency": dice.pick("0s", "20ms", "400ms"),
            "jitter": dice.pick("0s", "50ms", "1500ms"),
            "bandwidth": dice.pick("2kbit/s", "20kbit/s", "1Mbit/s"),
            "loss": dice.pick(0, 0.1, 0.4),
            "burst": dice.pick("0s", "2s"),
            "repeat": dice.pick(0, 0.3),
            "reorder": dice.pick(0, 0.3),
            "reorder_delay": "4s",
            "corrupt": dice.pick(0, 0.1),
        },
        "faults": [_draw_fault(dice, clients, protocol) for _ in range(1 + dice.below(5))],
        "gossip": {"every": dice.pick("500ms", "1s", "3s")},
    }


def plan_trial(document: dict[str, Any], protocol: type[Peer]) -> Plan:
    return make_plan(make_cast(check_scenario(document), protocol), DATASET)


def _draw_links(dice: _Dice, clients: int) -> list[list[Any]]:
    """A tree that is up in the end, and other links that may not be."""
    tree = [(dice.below(client), client) for client in range(1, clients)]
    others = [(dice.below(clients), dice.below(clients)) for _ in range(dice.below(2 * clients))]
    links: list[list[Any]] = []
    for pair in tree + others:
        if dice.chance(0.6):
            links.append([*pair])
            continue
        for start, end in (dice.spell(4_000) for _ in range(4)):
            links.append([*pair, start, start if dice.chance(0.2) else end])
        if pair in tree:
            links.append([*pair, dice.spell()[1], None])
    return links


def _draw_fault(dice: _Dice, clients: int, protocol: type[Peer]) -> dict[str, Any]:
    at, until = dice.spell()
    spell, one = {"at": at, "until": until}, {"clients": [dice.below(clients)]}
    crash = {"kind": "crash", "memory": dice.pick("kept", "lost", "lost")}
    churn = {"kind": "churn", "share": 0.3, "downtime": "1s"}
    return dice.pick(
        {"kind": "partition", "groups": dice.pick(2, 3), **spell},
        {"kind": "offline", **one, **spell},
        {"kind": "join", **one, "at": at},
        {"kind": "slow", **one, **spell},
        {**crash, **one, **spell},
        {**crash, **one, "at": at},
        {**crash, "clients": "aggregator" if protocol.aggregator else "50%", **spell},
        {**churn, "memory": dice.pick(None, "kept", "lost"), **spell},
    )
