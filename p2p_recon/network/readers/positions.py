"""This module reads moving nodes, which have a contact while they are in range of each other.

They come as tables of `time node x y`, or as ns-2's movement scripts.
"""

import math
import re

import numpy as np

from p2p_recon.core.cells import Row, are_numbers, to_number
from p2p_recon.core.units import SECOND_US
from p2p_recon.network.motion import (
    check_positions,
    contacts_in_range,
    sample_times,
    tracks_to_draw,
)
from p2p_recon.network.raw_graph import EARTH_RADIUS_M
from p2p_recon.network.readers.builder import Builder
from p2p_recon.network.readers.rows import MAX_TITLE_ROWS, Column
from p2p_recon.network.readers.source import Source, find_origin, quote, read_time

Waypoint = tuple[float, float, float, float]
"""A waypoint is a time in seconds, and x, y and z in metres. Nodes go straight between them."""

_USUAL_ROLES = {role: Column(place) for place, role in enumerate(("time", "node", "x", "y", "z"))}
_FARTHEST_M, _LONGEST_S = 1e15, 1e15

_COMMAND = re.compile(
    r'(?:\$ns_\s+at\s+(?P<time>\S+)\s+"\s*\\?)?\$node_\((?P<node>\w+)\)\s+'
    r'(?:set\s+(?P<axis>[XYZ])_\s+(?P<value>[^\s";]+)'
    r'|setdest\s+(?P<x>\S+)\s+(?P<y>\S+)\s+(?P<speed>[^\s";]+))\s*"?\s*(?:;\s*)?(?:#.*)?'
)


def find_bounds(rows: list[Row]) -> int | None:
    """Find the row that opens The ONE's movements: the least and greatest time, x, y and any z."""
    for index, row in enumerate(rows[: min(MAX_TITLE_ROWS, len(rows) - 1)]):
        if are_numbers(row.cells):
            widths = len(row.cells), len(rows[index + 1].cells)
            return index if widths in ((6, 4), (8, 4), (8, 5)) else None
    return None


def read_positions(
    source: Source,
    rows: list[Row],
    roles: dict[str, Column] | None = None,
    *,
    bounds: Row | None = None,
) -> Builder:
    """Read rows of positions, in The ONE's columns unless `roles` are given.

    The ONE's times count from the least in `bounds`.
    """
    columns = roles or _USUAL_ROLES
    tracks: dict[str, list[Waypoint]] = {}
    for row in rows:
        cells = {role: row.cell(column.place) for role, column in columns.items()}
        if not cells["node"] or (not roles and len(row.cells) not in (4, 5)):
            raise source.error(f"expected 'time node x y' (got {quote(row)})", row.line)
        time = read_time(source, cells["time"], row.line, columns["time"].unit)
        given = cells["x"], cells["y"], cells.get("z") or "0"
        x, y, z = (_read_metres(source, cell, row.line) for cell in given)
        tracks.setdefault(cells["node"], []).append((time, x, y, z))
    if not tracks:
        raise source.error("holds no positions")
    if roles and any(len(row.cells) > len(roles) for row in rows):
        source.note("ignored the columns other than the time, the node, x, y and z")
    if _are_degrees(source, tracks):
        tracks = _in_metres(tracks)
    first = min(time for track in tracks.values() for time, *_ in track)
    if bounds:
        origin = min(first, read_time(source, bounds.cells[0], bounds.line))
    else:
        origin = find_origin(source, [(first, first)])
    for node, track in tracks.items():
        tracks[node] = sorted({(time - origin, x, y, z) for time, x, y, z in track})
        if len({time for time, *_ in tracks[node]}) < len(tracks[node]):
            raise source.error(f"{quote(node)} is in two places at one time")
    return _linked_in_range(source, "positions", tracks)


def _are_degrees(source: Source, tracks: dict[str, list[Waypoint]]) -> bool:
    """Tell whether x and y are longitude and latitude, and refuse those that only may be."""
    source.used_keys.add("coordinates")
    places = np.array([waypoint[1:3] for track in tracks.values() for waypoint in track])
    largest, given = np.abs(places).max(axis=0), source.options.coordinates
    if given == "degrees" and (largest > (180, 90)).any():
        raise source.error(
            "in degrees, x is a longitude of up to 180 and y a latitude of up to 90; "
            "`topology.columns: [time, node, y, x]` swaps them"
        )
    # Degrees that are read as metres put every node in range of every other.
    is_one_spot = math.hypot(*np.ptp(places, axis=0)) <= max(1, source.options.range_m or 0)
    if not given and is_one_spot and (np.sort(largest) <= (90, 180)).all() and (places % 1).any():
        raise source.error(
            "are x and y degrees? As metres, they put all the nodes at one spot. Set "
            "`topology.coordinates` to degrees, where x is the longitude, or to metres"
        )
    return given == "degrees"


def _in_metres(tracks: dict[str, list[Waypoint]]) -> dict[str, list[Waypoint]]:
    """Turn degrees and heights into metres east, north and up from the first position."""
    from scipy.spatial.transform import Rotation

    _, first_east, first_north, _ = next(iter(tracks.values()))[0]
    turn = Rotation.from_euler("zy", [-first_east, first_north], degrees=True)
    placed = {}
    for node, track in tracks.items():
        times, east, north, height = np.array(track).T
        east, north = np.radians([east, north])
        outward = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        up, x, y = turn.apply(np.transpose(outward)).T * (EARTH_RADIUS_M + height)
        placed[node] = list(zip(times, x, y, up - EARTH_RADIUS_M, strict=True))
    return placed


def _read_metres(source: Source, text: str, line: int) -> float:
    if (number := to_number(text)) is None or abs(number) > _FARTHEST_M:
        raise source.error(f"expected a number of metres (got {quote(text)})", line)
    return number


def _linked_in_range(
    source: Source, file_format: str, tracks: dict[str, list[Waypoint]]
) -> Builder:
    """Link nodes in range. A node is absent before its first waypoint, and stays at its last."""
    options = source.options
    source.used_keys |= {"range", "every", "duration"}
    if options.range_m is None:
        raise source.error(
            f"holds the positions of {len(tracks):,} nodes, and no links. How far does a radio "
            "reach? Set it, as in `topology.range: 100m`"
        )
    every_us, end_us = options.every_us or SECOND_US, options.duration_us
    if end_us is None:
        last_s = min(_LONGEST_S, max(track[-1][0] for track in tracks.values()))
        end_us = round(last_s * SECOND_US) + every_us
    try:
        times = sample_times(every_us, end_us)
        check_positions(len(tracks), len(times))
        places = np.empty((len(times), len(tracks), 3))
        for number, track in enumerate(tracks.values()):
            when, *axes = np.array(track).T
            places[:, number] = np.transpose([np.interp(times, when, at, np.nan) for at in axes])
        contacts = contacts_in_range(places, times, options.range_m)
    except ValueError as error:
        raise source.error(str(error)) from None
    builder, names = Builder(source, file_format), list(tracks)
    for name, drawn in zip(names, tracks_to_draw(places, times), strict=True):
        _, x, y, _ = tracks[name][0]
        builder.add_node(name, {"x": x, "y": y})
        builder.declared[name]["track"] = drawn
    for (one, other), spans in contacts.items():
        builder.add_edge(names[one], names[other], contacts=spans)
    source.note(f"looked at the positions every {every_us / SECOND_US:g}s (`topology.every`)")
    return builder


def read_ns2(source: Source) -> Builder:
    """Read a movement script, as setdest, BonnMotion and SUMO write it. No Tcl is ever run."""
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
            start[found["axis"]] = _read_metres(source, found["value"], line)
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
    return _linked_in_range(source, "ns2", tracks)


def _move(
    source: Source, track: list[Waypoint], time: float, command: re.Match[str], line: int
) -> None:
    """Add a command to a node's track, and end any move that is under way."""
    _, x, y, z = track[-1]
    if track[-1][0] > time:
        when, *axes = zip(track[-2], track.pop(), strict=True)
        x, y, z = (float(np.interp(time, when, axis)) for axis in axes)
    track.append((time, x, y, z))
    if command["axis"]:
        place = {"X": x, "Y": y, "Z": z}
        place[command["axis"]] = _read_metres(source, command["value"], line)
        track.append((time, place["X"], place["Y"], place["Z"]))
        return
    to_x, to_y, speed = (_read_metres(source, command[name], line) for name in ("x", "y", "speed"))
    if speed > 0:
        track.append((time + math.dist((x, y), (to_x, to_y)) / speed, to_x, to_y, z))
