"""The ledger's log, and the prototypes that follow from it.

Invariants:
- The log only grows, and holds each key once. An entry never changes.
- A class's count is the size of the union of its contributions' ids, so it is never too high.
- A class's mean is exact when every example that several contributions claim has its patch.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from p2p_recon.arrays import Floats
from p2p_recon.gossip import wire
from p2p_recon.gossip.codec import Codec

Key: TypeAlias = tuple[int, ...]


class Contribution(NamedTuple):
    """The mean of some examples of one class. Ids and mean stay as they were on the wire."""

    client: int
    incarnation: int
    sequence: int
    label: int
    ids: bytes
    mean: bytes

    @property
    def key(self) -> Key:
        return self[:3]

    @property
    def id_bytes(self) -> int:
        return len(self.ids)


class Patch(NamedTuple):
    """The embedding of one example that is claimed more than once, for readers to subtract.

    Its key names the example and not the publisher, so a reader fetches one holder's patch only.
    """

    label: int
    example: int
    embedding: bytes

    @property
    def key(self) -> Key:
        return self[:2]

    @property
    def id_bytes(self) -> int:
        return wire.ID_BYTES


Entry: TypeAlias = Contribution | Patch


def entry_from(fields: Sequence[Any]) -> Entry:
    return Patch(*fields) if len(fields) == len(Patch._fields) else Contribution(*fields)


@dataclass(slots=True)
class _ClassAccount:
    contributions: list[Contribution] = field(default_factory=list)
    claims: Counter[int] = field(default_factory=Counter)
    patches: list[Patch] = field(default_factory=list)
    cached_mean: Floats | None = None

    def mean(self, codec: Codec) -> Floats:
        if self.cached_mean is None:
            # Sorted, so that the sum doesn't depend on the order of arrival.
            terms = [
                (len(each.ids) // wire.ID_BYTES, each.mean) for each in sorted(self.contributions)
            ]
            terms += [
                (1 - self.claims[patch.example], patch.embedding)
                for patch in sorted(self.patches)
                if self.claims[patch.example] > 1
            ]
            weights = np.array([weight for weight, _ in terms], dtype=np.float64)
            vectors = codec.decode(b"".join(vector for _, vector in terms))
            self.cached_mean = weights @ vectors / weights.sum()
        return self.cached_mean


class Log:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.positions: dict[Key, int] = {}
        self._accounts: defaultdict[int, _ClassAccount] = defaultdict(_ClassAccount)

    def append(self, entry: Entry) -> list[int]:
        """Add an entry unless it is held. Return the ids in it that are now claimed repeatedly."""
        if entry.key in self.positions:
            return []
        self.positions[entry.key] = len(self.entries)
        self.entries.append(entry)
        account = self._accounts[entry.label]
        account.cached_mean = None
        if isinstance(entry, Patch):
            account.patches.append(entry)
            return []
        ids = wire.unpack_ids(entry.ids)
        account.contributions.append(entry)
        account.claims.update(ids)
        return [example for example in ids if account.claims[example] > 1]

    def count(self, label: int) -> int:
        return len(self._accounts[label].claims)

    def claims(self, label: int, example: int) -> int:
        return self._accounts[label].claims[example]

    def rows(self, codec: Codec) -> dict[int, tuple[Floats, int]]:
        """The mean and the count of each class."""
        return {
            label: (account.mean(codec), len(account.claims))
            for label, account in self._accounts.items()
            if account.contributions
        }
