"""The interface between a protocol and the engine.

A peer is a state machine: it has no I/O, no clock, no global random state and no Ray. Each input
comes with a `Step`, which tells the time and collects the outputs. A peer with nothing to say sets
no timer; that is how a run is seen to settle.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from p2p_recon.arrays import Floats, Ids, Integers
from p2p_recon.prototypes.means import Prototypes
from p2p_recon.prototypes.nearest_mean import Predictor, nearest_mean

State: TypeAlias = dict[str, Any]
"""Plain data: whatever msgpack can write, with text for keys."""


@dataclass(frozen=True, slots=True)
class PeerSetup:
    address: int
    seed: int
    classes: int
    """Field classes are numbered from 0 to this, less one."""
    dimension: int
    every_us: int
    incarnation: int = 0
    """Rises each time that the peer starts again without its memory."""


@dataclass(frozen=True, slots=True, eq=False)
class Mission:
    """What a client has just seen, a row an example. An example is its class and its id."""

    classes: Integers
    ids: Ids
    embeddings: Floats


class LinkView(Protocol):
    """What a socket would tell of an outgoing link."""

    @property
    def free_at_us(self) -> int:
        """When the bytes sent so far will have left."""

    @property
    def round_trip_us(self) -> int:
        """The longest that a short message and its answer take, if neither has to queue."""


@dataclass(slots=True)
class Step:
    now_us: int
    links: Mapping[int, LinkView]
    messages: list[tuple[int, bytes]] = field(default_factory=list)
    timers: list[tuple[int, int]] = field(default_factory=list)

    def is_sending(self, neighbour: int) -> bool:
        return self.links[neighbour].free_at_us > self.now_us

    def send(self, neighbour: int, payload: bytes) -> None:
        self.messages.append((neighbour, payload))

    def set_timer(self, at_us: int, tag: int = 0) -> None:
        self.timers.append((at_us, tag))


class Peer(ABC):
    """One participant. It ignores any kind of input whose method it doesn't override."""

    def __init__(self, setup: PeerSetup) -> None:
        self.setup = setup

    def on_link_up(self, step: Step, neighbour: int) -> None:
        return

    def on_link_down(self, step: Step, neighbour: int) -> None:
        return

    def on_mission(self, step: Step, mission: Mission) -> None:
        return

    def on_timer(self, step: Step, tag: int) -> None:
        return

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        """Messages may be lost, repeated or overtaken. None comes over a link that is down."""
        return

    @abstractmethod
    def prototypes(self) -> Prototypes:
        """What the peer knows of the field classes now, in order of class."""

    def predictor(self) -> Predictor:
        return nearest_mean(self.prototypes())

    def counters(self) -> dict[str, int]:
        """Anything that the protocol wants summed over all peers in the summary."""
        return {}

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None:
        """Make a new peer with the same setup carry on as the one that gave `state`."""
