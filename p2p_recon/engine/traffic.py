"""The count of every message and byte of a run."""

from collections import Counter
from collections.abc import Iterable

from p2p_recon.core.state import Saved, Stateful
from p2p_recon.engine.slot import PeerSlot
from p2p_recon.network.link import LINK_DROPS, REFUSALS

FATES = ("sent", "repeated", "delivered", "dropped", "in_flight")
_OF_PACKETS = ("packets", "retries", "header_bytes", "retry_bytes")


class Traffic(Stateful):
    """This counts messages and bytes, so that sent + repeated = delivered + dropped + in flight."""

    messages: Saved[dict[str, int]]
    bytes: Saved[dict[str, int]]
    drops: Saved[dict[str, int]]
    contents: Saved[dict[str, int]]
    waste: Saved[dict[str, int]]

    def __init__(self) -> None:
        self.messages = dict.fromkeys(FATES, 0)
        self.bytes = dict.fromkeys(FATES, 0)
        self.drops = dict.fromkeys((*LINK_DROPS, *REFUSALS), 0)
        self.contents = {"vectors": 0, "ids": 0}
        """This counts the bytes sent that are vectors and ids. The rest are control."""
        self.waste = {"duplicate_bytes": 0, "withheld_messages": 0, "withheld_bytes": 0}
        self.waste |= dict.fromkeys(_OF_PACKETS, 0)
        """This counts what was delivered to no purpose, never sent, or sent for the link's sake."""
        self.messages_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_sent_on: Counter[tuple[int, int]] = Counter()
        self.bytes_delivered_on: Counter[tuple[int, int]] = Counter()

    def count(self, fate: str, size: int) -> None:
        self.messages[fate] += 1
        self.bytes[fate] += size

    def count_slot(self, slot: PeerSlot) -> None:
        """Add what a slot and its links have counted for themselves, which is quicker."""
        address = slot.spec.address
        for target, link in slot.outgoing.items():
            self.messages["sent"] += link.messages_sent
            self.messages_sent_on[ends := (address, target)] = link.messages_sent
            self.bytes_sent_on[ends] = link.bytes_sent
        for source, size in slot.bytes_from.items():
            self.bytes_delivered_on[source, address] = size
            self.bytes["delivered"] += size

    def count_dropped(self, cause: str, size: int) -> None:
        self.count("dropped", size)
        self.drops[cause] += 1

    def count_packets(self, sizes: list[int], again: list[int], header: int, links: int) -> None:
        """Count one sending. A packet that is sent again stands for one that was lost."""
        counts = len(sizes) + len(again), len(again), header * len(sizes), sum(again)
        for name, count in zip(_OF_PACKETS, counts, strict=True):
            self.waste[name] += count
        self.bytes["sent"] += sum(sizes) + sum(again)
        self.bytes["dropped"] += sum(again)
        # Each link of a broadcast has counted the message, which was sent only once.
        self.messages["sent"] -= links - 1
        self.messages["repeated"] += links - 1
        self.bytes["repeated"] += (links - 1) * sum(sizes)

    def bytes_by_content(self) -> dict[str, int]:
        links = {"headers": self.waste["header_bytes"], "retries": self.waste["retry_bytes"]}
        control = self.bytes["sent"] - sum(self.contents.values()) - sum(links.values())
        return {**self.contents, "control": control, **(links if self.waste["packets"] else {})}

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
