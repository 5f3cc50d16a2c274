"""The interface between a protocol and the engine.

A peer is a state machine: it has no I/O, no clock, no global random state and no Ray. Each input
comes with a `Step`, which tells the time and collects the outputs. A peer with nothing to say sets
no timer; that is how a run is seen to settle.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from p2p_recon.core.arrays import Floats, Ids, Images, Integers
from p2p_recon.core.codec import Codec, codec_of
from p2p_recon.core.errors import RunError
from p2p_recon.core.head import Predictor, by_prototypes
from p2p_recon.core.prototypes import Prototypes
from p2p_recon.core.units import Budget
from p2p_recon.core.workload import Task, TaskSchedule
from p2p_recon.scenario.schema import Gossip, LearnerSettings

T = TypeVar("T")

BeatUse: TypeAlias = Literal["none", "news", "always"]
"""Whether a protocol has no beat, sets it while it has news, or speaks on every one."""
State: TypeAlias = dict[str, Any]
"""Plain data: whatever msgpack can write, with text for keys."""


@dataclass(frozen=True, slots=True)
class PeerSetup:
    """What a peer knows before anything has happened."""

    address: int
    seed: int
    classes: int
    """Field classes are numbered from 0 to this, less one."""
    dimension: int
    every_us: int
    incarnation: int = 0
    """Rises each time that the peer starts again without its memory."""
    codec_name: str = "float32"
    budget: Budget | None = None
    """A client's, in bytes. An aggregator is told it, but isn't held to it."""
    growth: float | Literal["auto"] = "auto"
    exchange: Literal["push", "pull", "both"] = "push"
    fanout: int | Literal["all", "auto"] = "auto"
    _commons: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    _learner: LearnerSettings = field(default=LearnerSettings(), repr=False)
    _course: TaskSchedule | None = field(default=None, repr=False)
    _outfit: Any = field(default=None, compare=False, repr=False)
    _wants_contributions: bool = field(default=False, repr=False)
    _is_robust: bool = field(default=False, repr=False)
    _sends_patches: bool = field(default=True, repr=False)
    _paced_over_us: int | None = field(default=None, repr=False)

    @property
    def codec(self) -> Codec:
        return codec_of(self.codec_name, self.dimension)


def shared_on_host(setup: PeerSetup, make: Callable[[Codec], T]) -> T:
    """One object for all the peers of a Host. It may save memory and work, but tell no news.

    It has `state` and `restore`, as a peer has, and a peer's state may refer to its own.
    """
    if make not in setup._commons:
        setup._commons[make] = make(setup.codec)
    shared: T = setup._commons[make]
    return shared


@dataclass(frozen=True, slots=True, eq=False)
class Mission:
    """What a client has just seen, a row an example. An example is its class and its id."""

    classes: Integers
    ids: Ids
    embeddings: Floats
    images: Images | None = None
    """In place of the embeddings, which then have no columns, for a peer that `takes_images`."""
    _task: Task | None = None


@dataclass(slots=True)
class LinkView:
    """What a socket would tell of an outgoing link."""

    round_trip_us: int
    """The longest that a short message and its answer take, if neither has to queue."""
    bandwidth_bit_s: int
    free_at_us: int = 0
    """When the bytes sent so far will have left."""


Outgoing: TypeAlias = tuple[int, bytes, int, int]
"""A neighbour, a payload, and the bytes of that which are vectors and which are ids."""


@dataclass(slots=True)
class Step:
    """The time and the links at one input, and the place for the peer's outputs."""

    now_us: int
    links: Mapping[int, LinkView]
    """The neighbours that can be sent to now."""
    budget_left: float = math.inf
    """The bytes that can be sent now. Each `send` lowers it."""
    messages: list[Outgoing] = field(default_factory=list)
    timers: list[tuple[int, int]] = field(default_factory=list)
    duplicate_bytes: int = 0

    def is_sending(self, neighbour: int) -> bool:
        """Whether earlier messages to this neighbour are still queued."""
        return self.links[neighbour].free_at_us > self.now_us

    def send(self, neighbour: int, payload: bytes, *, vectors: int = 0, ids: int = 0) -> None:
        """`vectors` and `ids` say how many of the bytes are those. The rest count as control.

        A message that is over `budget_left` waits for a rate, and is withheld under a total.
        """
        if neighbour not in self.links:
            cause = (
                f"a peer sent to {neighbour!r} with no link to it; step.links has those that are up"
            )
            raise RunError(cause)
        if not isinstance(payload, bytes):
            raise RunError(f"a peer sent {type(payload).__name__}; only bytes can travel")
        size = len(payload)
        if vectors < 0 or ids < 0 or vectors + ids > size:
            cause = f"{vectors} bytes of vectors and {ids} of ids"
            raise RunError(f"a peer said that a message of {size} bytes has {cause}")
        if size <= self.budget_left:
            self.budget_left -= size
        self.messages.append((neighbour, payload, vectors, ids))

    def count_duplicate(self, size: int) -> None:
        """Report that so many bytes of the message just received brought nothing new."""
        self.duplicate_bytes += int(size)

    def set_timer(self, at_us: int, tag: int = 0) -> None:
        """Have `on_timer` called with `tag` at this time."""
        self.timers.append((int(at_us), tag))


class Peer(ABC):
    """One participant. It ignores any kind of input whose method it doesn't override."""

    needs_two_way_links: ClassVar[bool] = True
    """If true, a graph with one-way links is refused before the run."""
    delivers_everything: ClassVar[bool] = True
    """If false, the fault check demands every class in the end, but not every example."""
    ignores: ClassVar[tuple[str, ...]] = ()
    """The `gossip` keys that make no difference to it. A run notes any of them that is set."""
    aggregator: ClassVar["type[Peer] | None"] = None
    """If set, the graph is a star of these peers round one peer of that class."""
    keeps_contributions: ClassVar[bool] = False
    """Whether its prototypes can have their `contributions`, as the head `scatter` needs."""
    keeps_means: ClassVar[bool] = True
    """If false, its prototypes have no columns, and only tell which classes it can predict."""
    takes_images: ClassVar[bool] = False
    """If true, it runs a network of its own, and its missions aren't embedded."""

    def __init__(self, setup: PeerSetup) -> None:
        self.setup = setup

    @classmethod
    def _beat_use(cls, gossip: Gossip) -> BeatUse:
        return "none" if "every_us" in cls.ignores else "news"

    def on_link_up(self, step: Step, neighbour: int) -> None:
        return

    def on_link_down(self, step: Step, neighbour: int) -> None:
        return

    def on_mission(self, step: Step, mission: Mission) -> None:
        return

    def on_timer(self, step: Step, tag: int) -> None:
        return

    def on_message(self, step: Step, sender: int, payload: bytes) -> None:
        """Messages may be lost, repeated or overtaken, but none outlives its contact."""
        return

    def is_sound(self, payload: bytes) -> bool:
        """Asked before `on_message` in a run with faulty clients. A false drops the message."""
        return True

    @abstractmethod
    def prototypes(self) -> Prototypes:
        """What the peer knows of the field classes now, in order of class."""

    def predictor(self, prototypes: Prototypes) -> Predictor:
        """How it classifies, given the prototypes that it has just reported."""
        return by_prototypes(prototypes)

    def _pool_size(self) -> int:
        """With domains: the models, or the tables of prototypes, that it keeps apart."""
        return 1

    def counters(self) -> Mapping[str, float]:
        """Anything that the protocol wants summed over all peers in the summary."""
        return {}

    def state(self) -> State | None:
        """For a checkpoint, and for a crash that keeps the memory. None allows no checkpoint."""
        return None

    def restore(self, state: State) -> None:
        """Make a new peer with the same setup carry on as the one that gave `state`."""
        raise RunError(f"{type(self).__name__} gives a state, so it needs a restore method too")
