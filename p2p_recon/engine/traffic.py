"""Counts of messages and bytes. Always: sent + repeated = delivered + dropped + in flight."""

from collections import Counter
from collections.abc import Iterable

from p2p_recon.network.link import LINK_DROPS, REFUSALS

FATES = ("sent", "repeated", "delivered", "dropped", "in_flight")


class Traffic:
    def __init__(self) -> None:
        self.messages = dict.fromkeys(FATES, 0)
        self.bytes = dict.fromkeys(FATES, 0)
        self.drops = dict.fromkeys((*LINK_DROPS, *REFUSALS), 0)
        """The dropped messages, by cause."""
        self.contents = {"vectors": 0, "ids": 0}
        """Of the bytes sent. The rest are control."""
        self.waste = {"duplicate_bytes": 0, "withheld_messages": 0, "withheld_bytes": 0}
        """Delivered to no purpose, or never sent for lack of budget."""
        self.messages_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_delivered_on: Counter[tuple[int, int]] = Counter()

    def count(self, fate: str, size: int) -> None:
        self.messages[fate] += 1
        self.bytes[fate] += size

    def count_link(self, link: tuple[int, int], messages: int, size: int) -> None:
        """All that was sent on it."""
        self.messages["sent"] += messages
        self.bytes["sent"] += size
        self.messages_sent_on[link], self.bytes_sent_on[link] = messages, size

    def count_dropped(self, cause: str, size: int) -> None:
        self.count("dropped", size)
        self.drops[cause] += 1

    def count_withheld(self, size: int) -> None:
        self.waste["withheld_messages"] += 1
        self.waste["withheld_bytes"] += size

    def bytes_by_content(self) -> dict[str, int]:
        return {**self.contents, "control": self.bytes["sent"] - sum(self.contents.values())}

    def bytes_by_use(self) -> dict[str, int]:
        duplicate = self.waste["duplicate_bytes"]
        return {
            "useful": self.bytes["delivered"] - duplicate,
            "duplicate": duplicate,
            "dropped": self.bytes["dropped"],
            "in_flight": self.bytes["in_flight"],
        }

    def bytes_sent_by(self) -> Counter[int]:
        sent: Counter[int] = Counter()
        for (source, _), size in self.bytes_sent_on.items():
            sent[source] += size
        return sent


def total_traffic(parts: Iterable[Traffic]) -> Traffic:
    total = Traffic()
    for part in parts:
        for name, counts in vars(part).items():
            sums = getattr(total, name)
            for key, count in counts.items():
                sums[key] += count
    return total
