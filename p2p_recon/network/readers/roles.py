"""What the names of a table's columns mean."""

import re
from typing import NamedTuple

from p2p_recon.network.readers.attributes import TIME_UNIT, plain_name

_NODE = r"(?:node|vertex|host|user|peer|client|device|person|id)"
# In order of preference, since `start` and `end` may as well name nodes.
_END_NAMES = [
    (
        rf"{_NODE}?(?:source|src|from|sender|origin){_NODE}*",
        rf"{_NODE}?(?:target|tgt|dst|dest|destination|to|receiver){_NODE}*",
    ),
    (rf"{_NODE}+(?:1|a|i|u){_NODE}?", rf"{_NODE}+(?:2|b|j|v){_NODE}?"),
    ("i", "j"),
    ("u", "v"),
    ("a", "b"),
    (rf"start{_NODE}+", rf"end{_NODE}+"),
]
_TIME_NAMES = {
    "start": rf"(?:t|time|contact)?(?:start|begin|onset|up)(?:time)?{TIME_UNIT}",
    "end": rf"(?:t|time|contact)?(?:end|stop|finish|terminus|down)(?:time)?{TIME_UNIT}",
    "duration": rf"(?:contact)?duration{TIME_UNIT}",
    "time": rf"(?:t$|ts$|time|timestamp|datetime|contacttime){TIME_UNIT}",
}


class Column(NamedTuple):
    place: int
    unit: str = ""


def find_roles(names: list[str]) -> dict[str, Column]:
    """The columns that hold an edge's `source` and `target`, and those that hold its times."""
    plain = [plain_name(name) for name in names]

    def find(pattern: str) -> Column | None:
        for place, name in enumerate(plain):
            if match := re.fullmatch(pattern, name):
                return Column(place, match[1] if match.lastindex else "")
        return None

    roles = {role: column for role, pattern in _TIME_NAMES.items() if (column := find(pattern))}
    for tail_name, head_name in _END_NAMES:
        if (tail := find(tail_name)) and (head := find(head_name)):
            return roles | {"source": tail, "target": head}
    return roles


def names_both_ends(names: list[str]) -> bool:
    return "source" in find_roles(names)
