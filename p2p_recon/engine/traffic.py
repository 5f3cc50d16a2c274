"""Counts of messages and bytes. Always: sent + repeated = delivered + dropped + in flight."""

from collections.abc import Iterable

FATES = ("sent", "repeated", "delivered", "dropped", "in_flight")


class Traffic:
    def __init__(self) -> None:
        self.messages = dict.fromkeys(FATES, 0)
        self.bytes = dict.fromkeys(FATES, 0)

    def count(self, fate: str, payload: bytes) -> None:
        self.messages[fate] += 1
        self.bytes[fate] += len(payload)


def total_traffic(parts: Iterable[Traffic]) -> Traffic:
    total = Traffic()
    for part in parts:
        for fate in FATES:
            total.messages[fate] += part.messages[fate]
            total.bytes[fate] += part.bytes[fate]
    return total
