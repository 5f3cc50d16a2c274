"""Getting a long message across. It is sent again only once the other side says that it lacks it.

An acknowledgement may wait for minutes behind a model that goes the other way, so silence alone
is answered with a short question.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Self

from p2p_recon.gossip import wire
from p2p_recon.gossip.pacing import Retry
from p2p_recon.gossip.peer import Step
from p2p_recon.gossip.wire import Kind

UNASKED = 0
"""In an acknowledgement, where an answer to a question has that question's number."""


class Message(NamedTuple):
    payload: bytes
    vectors: int = 0
    """Bytes of weights and of pixels."""
    ids: int = 0


@dataclass(slots=True)
class Delivery:
    incarnation: int
    """The sender's."""
    sends: int = 0
    on_the_way: int | None = None
    retry: Retry = field(default_factory=Retry)

    def press(self, step: Step, to: int, item: int, message: Callable[[], Message]) -> None:
        """Call once a beat until the other side has the message that is numbered `item`."""
        if not self.retry.take_turn(step, to):
            return
        if item == self.on_the_way:
            step.send(to, wire.encode(Kind.ASK, self.incarnation, self.sends))
            return
        self.on_the_way, self.sends = item, self.sends + 1
        payload, vectors, ids = message()
        step.send(to, payload, vectors=vectors, ids=ids)
        self.retry.expect_answer(step, to, len(payload))

    def answered(self, question: int) -> None:
        self.retry.answered()
        if question == self.sends:
            self.on_the_way = None

    def state(self) -> tuple[Any, ...]:
        return astuple(self)

    @classmethod
    def restored(cls, state: list[Any]) -> Self:
        incarnation, sends, on_the_way, retry = state
        return cls(incarnation, sends, on_the_way, Retry(*retry))
