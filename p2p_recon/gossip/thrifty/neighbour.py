"""What a peer remembers of one neighbour, for the length of one contact."""

from collections import Counter
from dataclasses import astuple, dataclass, field
from typing import Any, Self

from p2p_recon.gossip.pacing import Retry

_FORGETTING = 0.15


@dataclass(slots=True)
class Neighbour:
    hunger: float
    """How often our news has been news to it, lately."""
    offers: Counter[int] = field(default_factory=Counter)
    """By class, the rank that it can send us."""
    content: Counter[int] = field(default_factory=Counter)
    """By class, the highest rank that it has said it doesn't need."""
    told: Counter[int] = field(default_factory=Counter)
    """By class, the highest rank that we have said we don't need."""
    wants: Counter[int] = field(default_factory=Counter)
    """For each class that it is waiting for, the rank that it has."""
    open: set[int] = field(default_factory=set)
    """The classes in which it may need our version, or waits for our answer."""
    just_told: set[int] = field(default_factory=set)
    """Since our last beat, so it is too soon for a reminder."""
    retry: Retry = field(default_factory=Retry)

    def record_news(self, was_news: bool) -> None:
        self.hunger += _FORGETTING * (was_news - self.hunger)

    def state(self) -> list[Any]:
        ranks = [
            sorted(each.items()) for each in (self.offers, self.content, self.told, self.wants)
        ]
        return [self.hunger, ranks, sorted(self.open), sorted(self.just_told), astuple(self.retry)]

    @classmethod
    def restored(cls, state: list[Any]) -> Self:
        hunger, ranks, open_classes, just_told, retry = state
        offers, content, told, wants = (Counter(dict(each)) for each in ranks)
        return cls(
            hunger, offers, content, told, wants, set(open_classes), set(just_told), Retry(*retry)
        )
