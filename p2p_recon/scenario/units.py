"""Values with units, as people type them and as they are shown."""

import re
from datetime import timedelta
from decimal import Decimal

SECOND_US = 1_000_000

_DURATIONS_US = {"d": 86_400 * SECOND_US, "h": 3_600 * SECOND_US, "min": 60 * SECOND_US}
_DURATIONS_US |= {"s": SECOND_US, "ms": 1_000, "us": 1}
_DURATION_SPELLINGS = {
    **dict.fromkeys(["day", "days"], "d"),
    **dict.fromkeys(["hr", "hour", "hours"], "h"),
    **dict.fromkeys(["m", "mins", "minute", "minutes"], "min"),
    **dict.fromkeys(["sec", "secs", "second", "seconds"], "s"),
    **dict.fromkeys(["\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], "us"),
}
_PREFIXES = {"G": 10**9, "M": 10**6, "k": 10**3, "": 1}
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*([^\d,]*)")
_DATA_UNIT = re.compile(r"((?i:[kmg]i?)?)((?i:bits?|bytes?|b))((?i: ?/ ?s| ?/ ?sec|ps)?)")
_LARGEST = 10**15


def split_quantity(value: object, example: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"expected a value such as {example}")
    number = Decimal(match[1])
    if number < 0:
        raise ValueError("can't be negative")
    return number, match[2]


def spelt_out(value: object) -> object:
    """`2e3` as `2000`, for a key that takes a whole number. Anything else stays as it is."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return f"{Decimal(value):f}"
    return value


def parse_duration(value: object) -> int:
    """Whole microseconds, which are the simulator's ticks."""
    if isinstance(value, timedelta):
        value = f"{value // timedelta(microseconds=1)}us"
    number, unit = split_quantity(value, "20ms, 1.5s or 10min")
    if not unit:
        if number:
            raise ValueError(f"needs a unit, as in {number}s or {number}ms")
        return 0
    unit = _DURATION_SPELLINGS.get(unit.lower(), unit.lower())
    if unit not in _DURATIONS_US:
        raise ValueError(f"has an unknown unit; use one of {', '.join(_DURATIONS_US)}")
    if number * _DURATIONS_US[unit] > _LARGEST:
        raise ValueError("is over the limit of 31 years")
    return round(number * _DURATIONS_US[unit])


def format_duration(duration_us: int) -> str:
    if not duration_us:
        return "0s"
    unit = next(unit for unit, size in _DURATIONS_US.items() if duration_us % size == 0)
    return f"{duration_us // _DURATIONS_US[unit]}{unit}"


def bits_in(unit: str, *, per_second: bool) -> int | None:
    """`b` is a bit and `B` a byte; `k` is 1,000 and `Ki` 1,024. None for any other kind of unit."""
    match = _DATA_UNIT.fullmatch(unit)
    if not match or bool(match[3]) != per_second:
        return None
    prefix, base = match[1].lower(), match[2]
    scale: int = (1024 if prefix.endswith("i") else 1000) ** " kmg".index(prefix[:1] or " ")
    return scale * (8 if base == "B" or base.lower().startswith("byte") else 1)


def with_prefix(count: int, unit: str) -> str:
    """Exactly, with the largest prefix that allows that."""
    prefix = next(prefix for prefix, size in _PREFIXES.items() if (count or 1) % size == 0)
    return f"{count // _PREFIXES[prefix]}{prefix}{unit}"


def parse_bandwidth(value: object) -> int:
    """Bits a second."""
    number, unit = split_quantity(value, "1Mbit/s or 125kB/s")
    if (bits := bits_in(unit, per_second=True)) is None:
        raise ValueError("needs a unit of bits or bytes a second, as in 1Mbit/s or 125kB/s")
    if not 1 <= (rate := round(number * bits)) <= _LARGEST:
        raise ValueError("must be from 1bit/s to 1000000Gbit/s")
    return rate


def parse_size(value: object) -> int:
    """In bytes."""
    number, unit = split_quantity(value, "16GB")
    bits = bits_in(unit, per_second=False) if unit else None
    if bits is None or number * bits < 8:
        raise ValueError("must be a size with its unit, such as 16GB")
    return int(number * bits / 8)


def format_bandwidth(bits_per_s: int) -> str:
    return with_prefix(bits_per_s, "bit/s")


def parse_ratio(value: object) -> float:
    number, unit = split_quantity(value, "0.1 or 10%")
    if unit not in ("", "%"):
        raise ValueError("expected a value such as 0.1 or 10%")
    return float(number / 100 if unit else number)


def parse_fraction(value: object) -> float:
    if (fraction := parse_ratio(value)) > 1:
        raise ValueError("must be from 0 to 1, or from 0% to 100%")
    return fraction


def parse_distance(value: object) -> float:
    """Metres."""
    return _scaled(value, {"m": 1, "km": 1000}, "250m or 1.5km")


def parse_speed(value: object) -> float:
    """Metres a second."""
    return _scaled(value, {"m/s": 1, "km/h": 1 / 3.6}, "10m/s or 36km/h")


def _scaled(value: object, scales: dict[str, float], example: str) -> float:
    number, unit = split_quantity(value, example)
    if number and unit.lower() not in scales:
        raise ValueError(f"needs a unit, as in {example}")
    return float(number) * scales.get(unit.lower(), 1)


def byte_scale(size: float) -> tuple[str, int]:
    """The unit that suits a size, and the bytes in one of it."""
    prefix = next((prefix for prefix, scale in _PREFIXES.items() if size >= scale), "")
    return f"{prefix}B", _PREFIXES[prefix]


def format_bytes(size: float) -> str:
    unit, scale = byte_scale(size)
    return f"{size / scale:.{1 if scale > 1 else 0}f} {unit}"
