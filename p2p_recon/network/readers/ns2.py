"""ns-2's movement scripts, as setdest, BonnMotion and SUMO write them. No Tcl is ever run."""

import math
import re

import numpy as np

from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.positions import Waypoint, linked_in_range, read_metres
from p2p_recon.network.readers.source import Source, quote
from p2p_recon.network.readers.times import read_time

_COMMAND = re.compile(
    r'(?:\$ns_\s+at\s+(?P<time>\S+)\s+"\s*\\?)?\$node_\((?P<node>\w+)\)\s+'
    r'(?:set\s+(?P<axis>[XYZ])_\s+(?P<value>[^\s";]+)'
    r'|setdest\s+(?P<x>\S+)\s+(?P<y>\S+)\s+(?P<speed>[^\s";]+))\s*"?\s*(?:;\s*)?(?:#.*)?'
)


def read_ns2(source: Source) -> Builder:
    starts: dict[str, dict[str, float]] = {}
    moves: dict[str, list[tuple[float, int, re.Match[str]]]] = {}
    for line, text in source.lines():
        text = text.strip()
        if text.startswith("#") or "god_" in text:  # ns-2's god only counts hops.
            continue
        if not (found := _COMMAND.fullmatch(text)):
            cause = (
                f"expected a node's `set X_`, `set Y_`, `set Z_` or `setdest` (got {quote(text)})"
            )
            raise source.error(cause, line)
        start = starts.setdefault(found["node"], {})
        if found["time"] or not found["axis"]:
            time = max(0.0, read_time(source, found["time"] or 0, line))
            moves.setdefault(found["node"], []).append((time, line, found))
        else:
            start[found["axis"]] = read_metres(source, found["value"], line)
    if not starts:
        raise source.error("holds no positions")
    tracks = {}
    for node, start in starts.items():
        if not start.keys() >= {"X", "Y"}:
            source.note("a node with no `set X_` or `set Y_` starts at 0, as in ns-2")
        x, y, z = (start.get(axis, 0.0) for axis in "XYZ")
        tracks[node] = track = [(0.0, x, y, z)]
        for time, line, found in sorted(moves.get(node, ())):
            _move(source, track, time, found, line)
    return linked_in_range(source, "ns2", tracks)


def _move(
    source: Source, track: list[Waypoint], time: float, command: re.Match[str], line: int
) -> None:
    """A command ends any move that is under way."""
    _, x, y, z = track[-1]
    if track[-1][0] > time:
        when, *axes = zip(track[-2], track.pop(), strict=True)
        x, y, z = (float(np.interp(time, when, axis)) for axis in axes)
    track.append((time, x, y, z))
    if command["axis"]:
        place = {
            "X": x,
            "Y": y,
            "Z": z,
            command["axis"]: read_metres(source, command["value"], line),
        }
        track.append((time, place["X"], place["Y"], place["Z"]))
        return
    to_x, to_y, speed = (read_metres(source, command[name], line) for name in ("x", "y", "speed"))
    if speed > 0:
        track.append((time + math.dist((x, y), (to_x, to_y)) / speed, to_x, to_y, z))
