"""The data set, and the `Workload` interface, which says who sees which of its rows and when."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from p2p_recon.core.arrays import Floats, Ids, Images, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.plugins import Plugin, Traits
from p2p_recon.core.streams import digest


class ObservationLog(NamedTuple):
    """A log lists a table's observations: which row was seen, and by whom or when, or both."""

    rows: Integers
    clients: NDArray[np.str_] | None
    times_us: Integers | None

    def only(self, is_kept: NDArray[np.bool_]) -> "ObservationLog":
        clients, times_us = self.clients, self.times_us
        return ObservationLog(
            self.rows[is_kept],
            None if clients is None else clients[is_kept],
            None if times_us is None else times_us[is_kept],
        )


class TensorType(NamedTuple):
    """This is the shape and the type of one of a user's tensors."""

    shape: tuple[int, ...]
    dtype: str


class Redraw(Protocol):
    """This reads training examples again from a source that has a random transform."""

    def __call__(self, inputs: NDArray[Any], ids: Ids, seed: int) -> NDArray[Any]:
        """Return a new draw of a batch, with its shape and type. The seed decides the draw."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set holds labelled inputs, one per row, split into training and test."""

    title: str
    inputs: NDArray[Any]
    """These are images of uint8, or float32 vectors [n, d], or a user's tensors of any shape."""
    ids: Ids
    """Rows of one class and one id are one example. The ids' bits are well mixed."""
    names: NDArray[Any]
    """The source calls each row by this name, which is a number or a relative path."""
    labels: Integers
    is_test: NDArray[np.bool_]
    class_names: NDArray[Any]
    field_classes: int
    """Labels below this are field classes, and the rest are base classes."""
    quarter_turns: bool = False
    """If true, an image turned by quarter turns makes new classes for pretraining."""
    domains: Integers | None = None
    """This gives each row's domain. With domains there are no base classes."""
    domain_names: tuple[str, ...] = ()
    observation_log: ObservationLog | None = None
    notes: tuple[str, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    """This maps each unreadable image to the reason that it was skipped."""
    feature_names: list[str] | None = None
    has_own_split: bool = False
    """If true, a user's source says which rows are for testing."""
    preprocessing: str | None = None
    """This is a pretrained model's preprocessing, as JSON, if the images are meant for one."""
    awaits_resizing: bool = False
    """If true, images are kept small, and are resized for the pretrained model when embedded."""
    tensors: TensorType | None = None
    """If this is set, the inputs are the user's tensors as they are, or their embeddings."""
    redraw: Redraw | None = None
    content_digest: str | None = None
    """This is a hash of the inputs, where the ids don't depend on them."""
    units: Literal["same", "mixed", "unknown"] = "same"
    """This is what the source says of its features' units. A table's named columns are mixed."""

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4 and self.tensors is None

    def flattened(self) -> Floats:
        """Return each row as a vector of float32, without a copy where that is possible."""
        return self.inputs.reshape(len(self.inputs), -1).astype(np.float32, copy=False)

    def dimension(self, backbone: Any) -> int:
        """Return the numbers in an embedding, given the scenario's `backbone` section."""
        shape = self.inputs.shape
        return int(backbone.dimension(shape[2]) if self.has_images else math.prod(shape[1:]))

    @property
    def base_classes(self) -> int:
        return len(self.class_names) - self.field_classes

    def floor_bytes(self, dimension: int) -> int:
        """Return the bytes for a client to receive each field prototype, at a byte per number."""
        return self.field_classes * dimension

    def training_rows(self, *, field: bool) -> Integers:
        return np.flatnonzero(~self.is_test & ((self.labels < self.field_classes) == field))

    def distinct(self, rows: Integers) -> Integers:
        """Return the first row of each example among these. An example is a class and an id."""
        examples = np.stack([self.labels[rows].astype(np.uint64), self.ids[rows]], axis=1)
        return rows[np.sort(np.unique(examples, axis=0, return_index=True)[1])]

    def example_numbers(self) -> Integers:
        """Return a number for each row, which it shares with the other rows of its example."""
        order = np.lexsort((self.ids, self.labels))
        numbers = np.zeros(len(order), np.int64)
        numbers[order[1:]] = np.cumsum(
            (np.diff(self.ids[order]) != 0) | (np.diff(self.labels[order]) != 0)
        )
        return numbers

    @property
    def cells(self) -> Integers:
        """Return a number for each row that tells its class and its domain."""
        return self.labels + len(self.class_names) * (0 if self.domains is None else self.domains)

    @property
    def digest(self) -> str:
        """Return a hash that tells one copy of a data set from another."""
        content = {"content": np.array(self.content_digest)} if self.content_digest else {}
        return digest({"ids": self.ids, "labels": self.cells, "is_test": self.is_test} | content)

    def with_rows(self, rows: Integers) -> Self:
        """Return a data set of only these rows, which must be in rising order."""
        columns = ["inputs", "ids", "names", "labels", "is_test"]
        columns += [] if self.domains is None else ["domains"]
        kept = {name: getattr(self, name)[rows] for name in columns}
        observation_log = self.observation_log and self.observation_log.only(
            np.isin(self.observation_log.rows, rows)
        )
        observation_log = observation_log and observation_log._replace(
            rows=rows.searchsorted(observation_log.rows)
        )
        return replace(self, **kept, observation_log=observation_log)

    def leaks(self) -> list[tuple[Any, Any]]:
        """Pair the name of each test row that training has too, in any class, with its copy's."""
        trained = np.flatnonzero(~self.is_test)
        leaked = np.flatnonzero(self.is_test & np.isin(self.ids, self.ids[trained]))
        trained = trained[self.ids[trained].argsort(kind="stable")]
        copies = trained[self.ids[trained].searchsorted(self.ids[leaked])]
        return list(zip(self.names[leaked].tolist(), self.names[copies].tolist(), strict=True))

    def with_field_classes(self, count: int) -> Self:
        is_kept = (self.labels < count) | (self.labels >= self.field_classes)
        labels = self.labels[is_kept]
        return replace(
            self.with_rows(np.flatnonzero(is_kept)),
            labels=np.where(labels < count, labels, labels - (self.field_classes - count)),
            class_names=np.delete(self.class_names, slice(count, self.field_classes)),
            field_classes=count,
        )


def classes_of_path(given: ArrayLike, settings: Any) -> tuple[NDArray[Any], Integers]:
    """Return the classes' names, with the base classes last, and each row's label."""
    names, ranks = np.unique(given, return_inverse=True)
    if (base := settings.base_classes) >= len(names):
        cause = f"{base} leaves no field class: {settings.source} has {len(names)} classes"
        raise InputError(f"{cause}; set fewer, or 0", key="data.base_classes")
    return np.roll(names, -base), (ranks - base) % len(names)


def content_ids(contents: NDArray[Any] | list[bytes]) -> Ids:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)


def places_in_class(labels: Integers) -> Integers:
    """Count, for each row, the earlier rows that have its label."""
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    places = np.empty(len(labels), dtype=np.int64)
    places[order] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[order]]
    return places


def last_of_each_class(labels: Integers, count: int) -> NDArray[np.bool_]:
    return places_in_class(labels[::-1])[::-1] < count


def last_share_of_each(groups: Integers, share: float) -> NDArray[np.bool_]:
    """Mark the last share of each group's rows: at least one for a share above 0, but never all."""
    sizes = np.bincount(groups)[groups]
    counts = np.minimum(np.maximum(np.rint(share * sizes), share > 0), sizes - 1)
    return places_in_class(groups) >= sizes - counts  # type: ignore[no-any-return]


_EVALUATED_SPANS = 5


class TaskSchedule(NamedTuple):
    """This is the timetable of a run with domains, which every client knows.

    A stage is one domain for each client: some rounds of training, then a closing round in which
    nobody trains and the last models get round. Rounds count from 0.
    """

    stages: int
    rounds: int
    every_us: int
    domains: int
    orders: list[list[int]]
    """This is the sequence of domains that each client meets."""

    def start_us(self, stage: int, round_: int = 0) -> int:
        return self.every_us * (1 + stage * (self.rounds + 1) + round_)

    def end_us(self, stage: int, round_: int | None = None) -> int:
        """Return the last instant of a round, or of the stage."""
        return self.start_us(stage, 1 + (self.rounds if round_ is None else round_)) - 1

    def number_at(self, time_us: int) -> int:
        """Return the round's number in the whole run, from 1. Messages carry it."""
        return time_us // self.every_us

    def evaluated_rounds(self, one_in: int) -> list[int]:
        return [*range(one_in - 1, self.rounds - 1, one_in), self.rounds]


class Task(NamedTuple):
    """This is one client's part in one stage."""

    stage: int
    domain: int
    active: tuple[int, ...]
    """The client trains in these rounds."""


class PlannedMission(NamedTuple):
    """This is some rows of the data set that one client sees at one time."""

    time_us: int
    client: int
    rows: Integers
    task: Task | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Mission:
    """A mission is what a client has just seen, one row per example, each known by class and id."""

    classes: Integers
    ids: Ids
    embeddings: Floats
    images: Images | None = None
    """A learner that `takes_images` gets these, and embeddings with no columns."""
    task: Task | None = None
    """With domains, this is the client's part in the stage that begins."""
    _rows: Integers | None = None
    """Where the embeddings are in the Host's array, so that they needn't be kept twice."""


class RoundEvaluation(NamedTuple):
    """This is one of the three evaluations that Federated Reconnaissance makes round by round."""

    round: int
    kind: int
    """This is the paper's Eval 0, 1 or 2."""
    time_us: int | None
    """A time of None stands for the end of the run."""


class WorkloadSetup(NamedTuple):
    """This holds what a workload draws its missions from."""

    clients: int
    seed: int
    every_us: int
    """This is the value of `missions.every`."""
    rows: Integers
    """These are the rows that missions may hold, which are the field classes' training examples."""
    labels: Integers
    """This is the class of every row of the data set."""
    options: Any
    dataset: Dataset
    client_names: list[str]
    regions: Callable[[int], list[int]]
    """This cuts the graph into a number of connected parts, and returns each client's part."""
    points: int
    """This is the value of `evaluation.points`."""
    every_round: int
    """This is the value of `evaluation.every_round`."""


class Workload(Plugin):
    """A workload decides who sees which examples and when. It runs once, before the simulation."""

    setup: WorkloadSetup
    traits = Traits(gives=("classes",))
    holds_data: ClassVar[bool] = False
    """If true, a client that joins late or loses its memory is given its examples again."""
    schedule: TaskSchedule | None = None
    """A workload that gives `domains` has this timetable."""

    @abstractmethod
    def missions(self) -> Iterable[Sequence[Any]]:
        """Give `(time_us, client, rows)` for each mission, in any order."""

    def end_us(self, missions: list[PlannedMission]) -> int:
        """Return when the clients' work ends."""
        if self.schedule is None:
            return missions[-1].time_us
        return self.schedule.end_us(self.schedule.stages - 1)

    def regret_end_us(self, missions: list[PlannedMission]) -> int:
        """Return the end of the time over which regret is averaged and a budget is paced."""
        return missions[-1].time_us if missions else 0

    def test_rows(self) -> Integers:
        """Return the rows that clients are tested on. No mission may hold any of them."""
        return np.flatnonzero(self.setup.dataset.is_test)

    def round_evaluations(self, missions: list[PlannedMission]) -> list[RoundEvaluation]:
        """Return the evaluations for rounds.csv, if missions come in rounds."""
        return []

    def evaluation_times(
        self, missions: list[PlannedMission], last_us: int, rounds: int = 1
    ) -> list[int]:
        """Choose one time in each equal slice from the first mission to the last, and go on so.

        Contacts or faults that go on for longer, until `last_us`, get twice as many evaluations
        again, and one at each doubling of the time until the first of those.
        """
        if not missions:
            return []
        first_us, points = missions[0].time_us, self.setup.points
        span_us = missions[-1].time_us - first_us
        times_us = {first_us + after_us for after_us in _one_a_slice(span_us, points, rounds)}
        if (rest_us := last_us - (paced_us := max(times_us))) > 0:
            times_us |= {paced_us + rest_us * step // (2 * points) for step in range(2 * points)}
            doubled_us = (max(1, paced_us) << power for power in range(last_us.bit_length()))
            times_us |= {time_us for time_us in doubled_us if time_us < rest_us // (2 * points)}
        return sorted(times_us)


def _one_a_slice(span_us: int, points: int, rounds: int) -> Iterator[int]:
    """Give the slices' middles, each moved within its slice to a phase of its own in a round.

    At the instant of a mission no other client can know of it, so the ends of the span would bias
    the regret. So would middles that keep step with the rounds.
    """
    in_step = math.gcd(rounds, points)
    for index in range(points * _EVALUATED_SPANS):
        tick = index * rounds + (rounds - in_step) // 2 + index * in_step // points % in_step
        yield span_us * (2 * tick + 1) // (2 * points * rounds)
