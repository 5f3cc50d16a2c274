"""The data set: labelled inputs, a row each, split into training and test."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats, Ids, Integers
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.core.measures import ACCURACY, Measure
from p2p_recon.core.streams import digest
from p2p_recon.core.tasks import LearningTask


class ObservationLog(NamedTuple):
    """A log lists a table's observations: which row was seen, and by whom or when, or both."""

    rows: Integers
    clients: NDArray[np.str_] | None
    times_us: Integers | None

    def only(self, is_kept: NDArray[np.bool_]) -> "ObservationLog":
        columns: list[Any] = [None if column is None else column[is_kept] for column in self]
        return ObservationLog(*columns)

    def within(self, rows: Integers) -> "ObservationLog":
        """Return the log of a data set of only these rows, which must be in rising order."""
        log = self.only(np.isin(self.rows, rows))
        return log._replace(rows=rows.searchsorted(log.rows))


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    """This is a name, or for inputs of several parts their `names` and `formats`."""


class Encoding(NamedTuple):
    """This says how a row of the source becomes features. A run stores it, as JSON."""

    columns: list[str] | None
    categories: dict[str, list[str]]
    """Each of these columns becomes one feature for each of its categories."""
    fills: list[float] | None = None
    """Each column has this in place of a missing cell. A category is given by its place."""
    header: list[str] | None = None
    """These are the names that a table with no header was given, with `label` for its labels."""


class Redraw(Protocol):
    """This reads training examples again from a source that has a random transform."""

    def __call__(self, inputs: NDArray[Any], ids: Ids, seed: int) -> NDArray[Any]:
        """Return a new draw of a batch, with its shape and type. The seed decides the draw."""


@dataclass(frozen=True, eq=False)
class Dataset:
    title: str
    inputs: NDArray[Any]
    """These are images of uint8, or float32 vectors [n, d], or a user's tensors of any shape."""
    ids: Ids
    """Rows of one class and one id are one example. The ids' bits are well mixed."""
    names: NDArray[Any]
    """The source calls each row by this name, which is a number or a relative path."""
    labels: Integers
    is_test: NDArray[np.bool_]
    """These rows are kept from training. They include any validation rows."""
    class_names: NDArray[Any]
    field_classes: int
    """Labels below this are field classes, and the rest are base classes."""
    quarter_turns: bool = False
    """If true, an image turned by quarter turns makes new classes for pretraining."""
    domains: Integers | None = None
    """This gives each row's domain. With domains there are no base classes."""
    domain_names: tuple[str, ...] = ()
    observation_log: ObservationLog | None = None
    validation_rows: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    """These rows of `is_test` are scored apart from the others, to choose settings on."""
    owners: ObservationLog | None = None
    """This lists each row that names a client, whether or not it is kept from training."""
    notes: tuple[str, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    """This maps each unreadable image to the reason that it was skipped."""
    feature_names: list[str] | None = None
    encoding: Encoding | None = None
    encoder: "Callable[[Dataset, Integers], Dataset] | None" = None
    """This fits `encoding` to some training rows, and returns the data set with its new inputs."""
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
    task: LearningTask | None = None
    """This is None for classification. With any other task, `labels` number the rows' strata."""
    targets: Floats | None = None
    """With a task, each row has a target for each of `target_names`."""
    target_names: tuple[Any, ...] = ()

    @property
    def measure(self) -> Measure:
        return self.task.measure if self.task else ACCURACY

    @property
    def outputs(self) -> int:
        """Return how many numbers a model gives for each row."""
        return len(self.target_names or self.class_names)

    def targets_of(self, rows: Integers) -> Floats | None:
        return None if self.targets is None else self.targets[rows]

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4 and self.tensors is None

    def flattened(self) -> Floats:
        """Return each row as a vector of float32, without a copy where that is possible."""
        if self.inputs.dtype.names:
            return structured_to_unstructured(self.inputs, np.dtype(np.float32))
        return self.inputs.reshape(len(self.inputs), -1).astype(np.float32, copy=False)

    def dimension(self, backbone: Any) -> int:
        """Return the numbers in an embedding, given the scenario's `backbone` section."""
        shape = self.inputs.shape
        return int(backbone.dimension(shape[2]) if self.has_images else math.prod(shape[1:]))

    @property
    def base_classes(self) -> int:
        return len(self.class_names) - self.field_classes

    def field_class(self, name: str, key: str) -> int:
        """Return the label of a class that a scenario names under a key."""
        names = list(map(str, self.class_names[: self.field_classes].tolist()))
        if name not in names:
            raise InputError(f"{name!r} is no field class; {suggest(name, names)}", key=key)
        return names.index(name)

    def floor_bytes(self, dimension: int) -> int:
        """Return the bytes for a client to receive each field prototype, at a byte per number."""
        return (len(self.target_names) or self.field_classes) * dimension

    @property
    def is_validation(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.labels)), self.validation_rows)

    @property
    def test_rows(self) -> Integers:
        return np.flatnonzero(self.is_test & ~self.is_validation)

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
        is_new = (np.diff(self.ids[order]) != 0) | (np.diff(self.labels[order]) != 0)
        numbers[order[1:]] = np.cumsum(is_new)
        return numbers

    @property
    def cells(self) -> Integers:
        """Return a number for each row that tells its class and its domain."""
        return self.labels + len(self.class_names) * (0 if self.domains is None else self.domains)

    @property
    def digest(self) -> str:
        """Return a hash that tells one copy of a data set from another."""
        content = {"content": np.array(self.content_digest)} if self.content_digest else {}
        content |= {} if self.targets is None else {"targets": self.targets}
        content |= {"validation": self.validation_rows} if len(self.validation_rows) else {}
        return digest({"ids": self.ids, "labels": self.cells, "is_test": self.is_test} | content)

    def with_rows(self, rows: Integers) -> Self:
        """Return a data set of only these rows, which must be in rising order."""
        columns = ["inputs", "ids", "names", "labels", "is_test"]
        columns += [] if self.domains is None else ["domains"]
        columns += [] if self.targets is None else ["targets"]
        kept = {name: getattr(self, name)[rows] for name in columns}
        return replace(
            self,
            **kept,
            observation_log=self.observation_log and self.observation_log.within(rows),
            validation_rows=np.flatnonzero(self.is_validation[rows]),
            owners=self.owners and self.owners.within(rows),
        )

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
