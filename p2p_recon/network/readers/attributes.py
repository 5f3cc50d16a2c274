"""From the names and units that files use to the attributes that a `Reading` has."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from p2p_recon.core import units
from p2p_recon.network.readers.numbers import to_number
from p2p_recon.network.readers.source import Source, quote

TIME_UNIT = r"(?:in)?(us|ms|s|sec|seconds|min|minutes|h|hours|d|days|)"
_QUANTITY_NAMES = {
    "latency": re.compile(rf"(?:link)?(?:latency|delay){TIME_UNIT}"),
    "bandwidth": re.compile(
        r"(?:link)?(?:bandwidth|bw|capacity|speed)(?:in)?([kmg]?(?:bps|b/s|bits?(?:/s|ps)?)|)"
    ),
    "loss": re.compile(r"(?:packet)?loss(?:rate)?(%|pct|percent|)"),
}
# What a format uses to lay out or to draw an edge. None of it could matter to a run.
_STRUCTURE = re.compile(
    r"id|key|source|target|from|to|directed|dir|contacts|data|attributes|linkspeed(?:raw|units)"
    r"|label|colou?r|style|graphics|pos|c|w|l"
)
_EXAMPLE_UNITS = {"latency": "ms", "bandwidth": "Mbit/s"}
_CAPACITY_IN_BITS_FROM = 1e6


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Latency (ms)`, `latency_ms` and `latencyMs` are one name."""
    return re.sub(r"[^\w/%]|_", "", name.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))


@lru_cache(maxsize=1024)
def quantity_named(name: str) -> tuple[str, str] | None:
    """The edge attribute that a name stands for, and the unit in the name, if any."""
    for quantity, pattern in _QUANTITY_NAMES.items():
        if match := pattern.fullmatch(plain_name(name)):
            unit = re.sub(r"(bits?)$", r"\1/s", match[1])
            if re.search(r"B(ps|/s)", name):
                unit = unit.replace("b", "B")
            return quantity, "%" if quantity == "loss" and unit else unit
    return None


def is_read(name: str) -> bool:
    """Whether an edge's attribute has a meaning here, or could have none."""
    return bool(quantity_named(name) or _STRUCTURE.fullmatch(plain_name(name)))


def node_attributes(source: Source, given: Mapping[str, Any]) -> dict[str, Any]:
    named = {plain_name(name): value for name, value in given.items() if value not in (None, "")}

    def first(*names: str) -> Any:
        return next((named[name] for name in names if name in named), None)

    found: dict[str, Any] = {}
    if isinstance(label := first("label", "name"), str | int | float):
        found["label"] = str(label)
    place = first("latitude", "lat"), first("longitude", "lon", "lng", "long")
    if place != (None, None):
        latitude, longitude = map(to_number, place)
        if latitude is None or longitude is None or abs(latitude) > 90 or abs(longitude) > 180:
            source.note("left out a node's incomplete or impossible coordinates")
        else:
            found |= {"latitude": latitude, "longitude": longitude}
    if position := _position(named.get("pos", [first("x"), first("y")])):
        found["pos"] = position
    return found


def _position(given: object) -> tuple[float, float] | None:
    parts = re.findall(r"[^\s,!()\[\]]+", given) if isinstance(given, str) else given
    if not isinstance(parts, list) or len(parts) < 2:
        return None
    x, y = map(to_number, parts[:2])
    return None if x is None or y is None else (x, y)


def edge_attributes(source: Source, given: Mapping[str, Any], line: int | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in [*_zoo_speed(given), *given.items()]:
        meaning = quantity_named(name)
        if not meaning or meaning[0] in found or value in (None, ""):
            continue
        quantity, unit = meaning
        if (number := to_number(value)) is not None:
            unit = unit or _missing_unit(source, quantity, name, number)
            if number > 0 and not unit and quantity in _EXAMPLE_UNITS:
                key = f"topology.{quantity}_unit: {_EXAMPLE_UNITS[quantity]}"
                cause = f"{quote(name)} is {number:g}, but in what unit? Set one, as in `{key}`"
                source.defer_doubt(cause, line)
                continue
            value = f"{number}{unit}"
        try:
            found[quantity] = _parse(quantity, str(value))
        except ValueError:
            source.note(f"left out an unusable value of {quote(name)}")
    return found


def _zoo_speed(given: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The Topology Zoo gives a speed in bits a second, or as a number and a prefix."""
    if "LinkSpeedRaw" in given:
        return [("LinkSpeed (bit/s)", given["LinkSpeedRaw"])]
    if "LinkSpeed" in given and "LinkSpeedUnits" in given:
        return [(f"LinkSpeed ({str(given['LinkSpeedUnits'])[:1]}bit/s)", given["LinkSpeed"])]
    return []


def _missing_unit(source: Source, quantity: str, name: str, number: float) -> str:
    source.used_keys.add(f"{quantity}_unit")
    if quantity == "latency":
        return source.options.latency_unit or ""
    if quantity == "loss":
        return ""
    is_in_bits = plain_name(name) == "capacity" and number >= _CAPACITY_IN_BITS_FROM
    if is_in_bits and not source.options.bandwidth_unit:
        source.note("took a capacity of a million or more to be in bit/s")
        return "bit/s"
    return source.options.bandwidth_unit or ""


def _parse(quantity: str, text: str) -> float:
    if quantity == "latency":
        return units.parse_duration(text) / units.SECOND_US
    return units.parse_bandwidth(text) if quantity == "bandwidth" else units.parse_fraction(text)
