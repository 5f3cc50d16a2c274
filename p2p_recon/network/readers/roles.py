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
    "timeset": "timeset|(?:time)?intervals?",
    "timestamps": "timestamps",
}
_POSITION_NAMES = {
    "time": rf"(?:t$|ts$|time|timestamp|datetime|timestep(?:time)?){TIME_UNIT}",
    "node": rf"{_NODE}+|name|vehicle(?:id)?",
    **{axis: rf"(?:pos|position|vehicle)?{axis}(?:m|pos)?" for axis in "xyz"},
}


class Column(NamedTuple):
    place: int
    unit: str = ""


def find_roles(names: list[str]) -> dict[str, Column]:
    """The columns that hold an edge's `source` and `target`, and those that hold its times."""
    roles = _find(names, _TIME_NAMES)
    for tail_name, head_name in _END_NAMES:
        if len(ends := _find(names, {"source": tail_name, "target": head_name})) == 2:
            return roles | ends
    return roles


def position_roles(names: list[str]) -> dict[str, Column] | None:
    """The columns `time`, `node`, `x`, `y` and any `z`, if the table is one of moving nodes."""
    roles = _find(names, _POSITION_NAMES)
    return roles if roles.keys() >= {"time", "node", "x", "y"} else None


def _find(names: list[str], patterns: dict[str, str]) -> dict[str, Column]:
    """For each role, the first column whose name fits its pattern."""
    found: dict[str, Column] = {}
    for role, pattern in patterns.items():
        for place, name in enumerate(names):
            if match := re.fullmatch(pattern, plain_name(name)):
                found.setdefault(role, Column(place, match[1] if match.lastindex else ""))
    return found


def names_both_ends(names: list[str]) -> bool:
    return "source" in find_roles(names)
