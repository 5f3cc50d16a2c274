"""The earlier names of `Saved` attributes."""

from collections.abc import Collection
from typing import Any

_MADE_PRIVATE = {"_round": "round", "_degree": "degree"}


def with_todays_names(values: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Rename the values of a state that was stored by version 0.3 or before."""
    for name, old in _MADE_PRIVATE.items():
        if name in wanted and name not in values and old in values:
            values[name] = values.pop(old)
    return values
