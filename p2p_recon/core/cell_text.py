"""This module finds the delimiter of a table, and reads the numbers in its cells."""

import math
import re
from collections.abc import Sequence

# This leaves out 1,000, which may as well be a thousand.
DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS_COMMAS = re.compile(r"[-+]?\d{1,3}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,})")
_THOUSANDS_POINTS = re.compile(r"[-+]?\d{1,3}(?:\.\d{3})+,\d+")
_EXACT_BELOW = 2**53


def commonest_delimiter(lines: Sequence[str]) -> str:
    """Count a sign once on each line, so that decimal commas can't outvote the delimiter."""
    return max("\t;|,", key=lambda sign: sum(sign in line for line in lines))


def to_number(value: object) -> float | None:
    """Return a finite number, written with a decimal point or comma, or else None."""
    text = str(value).replace("\N{MINUS SIGN}", "-")
    if "," in text:
        if _THOUSANDS_COMMAS.fullmatch(text):
            text = text.replace(",", "")
        elif DECIMAL_COMMA.fullmatch(text) or _THOUSANDS_POINTS.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def to_whole(text: str) -> int | None:
    """Return a whole number, also as `numpy.savetxt` writes it (1.000e+00), or else None."""
    if text.isdecimal() and len(text) < 100:
        return int(text)
    number = to_number(text)
    if number is None or not number.is_integer() or abs(number) >= _EXACT_BELOW:
        return None
    return int(number)
