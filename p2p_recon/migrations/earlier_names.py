"""The earlier names and layouts of `Saved` attributes."""

from collections.abc import Collection
from typing import Any

_MADE_PRIVATE = (
    *("round", "degree"),  # SyncPeer
    *("exemplars", "missions"),  # ModelLearner
    *("pool", "identity", "is_carried_over", "counts", "work"),  # RoundLearner
)


def with_todays_names(values: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Rename the values of a state that was stored by version 0.3 or before."""
    for old in _MADE_PRIVATE:
        if (name := f"_{old}") in wanted and name not in values and old in values:
            values[name] = values[old]
    for holding in values.get("_holdings", {}).values() if "_spreader" in wanted else ():
        for name in ("handed_on", "pool_slots"):  # Until version 0.2, thrifty's sets were bitmaps.
            if isinstance(bits := holding[name], int):
                holding[name] = [slot for slot in range(bits.bit_length()) if bits >> slot & 1]
    return _in_one_star(values, set(wanted))


def _in_one_star(values: dict[str, Any], wanted: set[str]) -> dict[str, Any]:
    """Lay out the client and the aggregator of means, and the aggregator of models, as today."""
    if {"_unreceipted", "_delivery"} <= wanted and "_delivery" not in values:
        values["_delivery"] = {"retry": values["_retry"]}
    if {"_published", "_counted", "_clients"} <= wanted:
        for client in values["_clients"].values():
            client.setdefault("delivery", {"retry": client.get("retry")})
    if {"_added_in", "_taken"} <= wanted and "_taken" not in values:
        values["_taken"] = {address: each["taken"] for address, each in values["_clients"].items()}
        values["_averages"] = values["_revision"]
    return values
