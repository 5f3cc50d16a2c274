"""What a peer remembers of one neighbour, for the length of one contact."""

from dataclasses import astuple, dataclass, field
from typing import Any, Self

from p2p_recon.gossip.pacing import Retry

_FORGETTING = 0.15


@dataclass(slots=True)
class Neighbour:
    hunger: float
    """How often our news has been news to it, lately."""
    offers: list[int]
    """By class, the rank that it can send us."""
    content: list[int]
    """By class, the highest rank that it has said it doesn't need."""
    told: list[int]
    """By class, the highest rank that we have said we don't need."""
    wants: dict[int, int] = field(default_factory=dict)
    """For each class that it is waiting for, the rank that it has."""
    open: set[int] = field(default_factory=set)
    """The classes in which it may need our version, or waits for our answer."""
    just_told: set[int] = field(default_factory=set)
    """Since our last beat, so it is too soon for a reminder."""
    retry: Retry = field(default_factory=Retry)

    def record_news(self, was_news: bool) -> None:
        self.hunger += _FORGETTING * (was_news - self.hunger)

    def state(self) -> list[Any]:
        ranks = self.offers, self.content, self.told
        classes = sorted(self.wants.items()), sorted(self.open), sorted(self.just_told)
        return [self.hunger, *ranks, *classes, astuple(self.retry)]

    @classmethod
    def restored(cls, state: list[Any]) -> Self:
        hunger, offers, content, told, wants, open_classes, just_told, retry = state
        classes = dict(wants), set(open_classes), set(just_told)
        return cls(hunger, offers, content, told, *classes, Retry(*retry))
