"""What users put on edges. A bare number is in seconds or in bits a second; text has its unit."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from p2p_recon.core import units
from p2p_recon.core.units import FOREVER, UNIX_SECONDS_FROM
from p2p_recon.network.faults import Span

_EARTH_RADIUS_KM = 6371
_FIBRE_US_PER_KM = 5
"""Light in glass goes at two thirds of its speed in a vacuum."""


def parse_time(value: object) -> int:
    return units.parse_duration(_with_unit(value, "s"))


def _parse_bandwidth(value: object) -> int:
    return units.parse_bandwidth(_with_unit(value, "bit/s"))


def _with_unit(value: object, unit: str) -> object:
    return f"{float(value):.6f}{unit}" if isinstance(value, Real) else value


def parse_contacts(contacts: Any) -> list[Span]:
    try:
        pairs = [(start, end) for start, end in contacts]
    except (TypeError, ValueError):
        raise ValueError("must be a list of (start, end)") from None
    if any(isinstance(start, Real) and float(start) >= UNIX_SECONDS_FROM for start, _ in pairs):
        raise ValueError("look like Unix times; count them from the start of the run")
    spans = [
        (parse_time(start), FOREVER if end in (None, math.inf) else parse_time(end))
        for start, end in pairs
    ]
    if any(end < start for start, end in spans):
        raise ValueError("can't end before they start")
    return spans


_QUALITIES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "latency": ("latency_us", parse_time),
    "bandwidth": ("bandwidth_bit_s", _parse_bandwidth),
    "loss": ("loss", units.parse_fraction),
}
_CONTACTS = {"contacts": ("contacts", parse_contacts)}
BEST: dict[str, Callable[[Iterable[Any]], Any]] = {"latency": min, "bandwidth": max, "loss": min}
ATTRIBUTES = frozenset(_QUALITIES | _CONTACTS)


def parse_edge(given: Mapping[str, Any], *, with_qualities: bool) -> dict[str, Any]:
    """An edge's values under the names that `Topology` uses. Others are ignored."""
    values = {}
    for name, (field, parse) in (_QUALITIES | _CONTACTS if with_qualities else _CONTACTS).items():
        if given.get(name) is not None:
            try:
                values[field] = parse(given[name])
            except ValueError as error:
                raise ValueError(f"its {name} {error} (got {repr(given[name])[:60]})") from None
    return values


def differ(edges: list[dict[str, Any]]) -> bool:
    """Whether merging these would have to choose between values."""
    fields = (field for field, _ in _QUALITIES.values())
    return any(len({edge[field] for edge in edges if field in edge}) > 1 for field in fields)


def merge_edges(edges: list[dict[str, Any]]) -> dict[str, Any]:
    """One link for several between the same pair: the best of each value, and all contacts."""
    merged: dict[str, Any] = {}
    for name, (field, _) in _QUALITIES.items():
        if given := [edge[field] for edge in edges if field in edge]:
            merged[field] = BEST[name](given)
    if all("contacts" in edge for edge in edges):
        merged["contacts"] = [span for edge in edges for span in edge["contacts"]]
    return merged


def fibre_latency_us(one: tuple[float, float], other: tuple[float, float]) -> int:
    """Along the great circle between two (longitude, latitude)."""
    (east, north), (other_east, other_north) = (map(math.radians, place) for place in (one, other))
    haversine = math.sin((other_north - north) / 2) ** 2
    haversine += math.cos(north) * math.cos(other_north) * math.sin((other_east - east) / 2) ** 2
    return round(2 * _EARTH_RADIUS_KM * math.asin(min(1, math.sqrt(haversine))) * _FIBRE_US_PER_KM)
