"""The append-only log that `ledger` and `flood` keep, and the peer that writes and reads it.

An entry is a key and a body, and never changes. A body is batches, each of one class. Under a
positive key they are contributions from one mission. Under a negative one, the only batch is a
patch: the embedding of an example that is claimed more than once, for readers to subtract.

If the head reads a scatter matrix, a mission is one entry, and its body ends with the root of its
batches' scatter. So whoever holds a mean also holds the scatter about it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, TypeVar

import msgpack
import numpy as np
import xxhash
from numpy.typing import NDArray
from scipy.sparse import csr_array

from p2p_recon.core import messages as wire
from p2p_recon.core.arrays import Floats, Integers
from p2p_recon.core.codec import Codec
from p2p_recon.core.peer import Beat, Peer, PeerSetup, Step
from p2p_recon.core.plugins import Traits, listed
from p2p_recon.core.run_size import RunSize
from p2p_recon.core.state import Saved
from p2p_recon.core.units import SECOND_US
from p2p_recon.core.workload import Mission
from p2p_recon.families.prototypes.records import Batch, is_root
from p2p_recon.families.prototypes.scatter import ScatterMatrix, pack_root, unpack_root
from p2p_recon.families.prototypes.table import Prototypes, SeenExamples

Key: TypeAlias = int
Example: TypeAlias = tuple[int, int]
"""An example is identified by its class and its id."""

KEY_TYPE = np.dtype("<i8")
MOST_BUNDLED_BYTES = 2_000
"""A mission's contributions share entries up to this size, since most work is done by the entry."""
_CLIENT_BITS, _SEQUENCE_BITS = 20, 24


def contribution_key(client: int, incarnation: int, sequence: int) -> Key:
    """Build a contribution's key. The limits on clients and observations prevent overflow."""
    return (incarnation << _SEQUENCE_BITS | sequence) << _CLIENT_BITS | client


def client_of(keys: Integers) -> Integers:
    return keys & (1 << _CLIENT_BITS) - 1


def patch_key(label: int, example: int) -> Key:
    """Build a patch's key from its example alone, so that a reader fetches only one holder's."""
    return ~(xxhash.xxh3_64_intdigest(wire.pack_ids([label, example])) >> 1)


def pack_keys(keys: Iterable[Key]) -> bytes:
    return np.fromiter(keys, KEY_TYPE).tobytes()


def pack_body(rows: Iterable[Batch], *root: bytes) -> bytes:
    body: bytes = msgpack.packb([*(field for row in rows for field in row), *root])
    return body


def split_bodies(joined: bytes) -> Iterator[bytes]:
    reader = msgpack.Unpacker(max_buffer_size=max(1, len(joined)))
    reader.feed(joined)
    while (start := reader.tell()) < len(joined):
        reader.skip()
        yield joined[start : reader.tell()]


def are_entries(keys: bytes, bodies: bytes, setup: PeerSetup) -> bool:
    """Say whether a message's keys and bodies are sound entries."""
    try:
        read = [msgpack.unpackb(body, use_list=False) for body in split_bodies(bodies)]
    except (ValueError, TypeError, msgpack.UnpackException):
        return False
    if len(read) * KEY_TYPE.itemsize != len(keys):
        return False
    for key, fields in zip(np.frombuffer(keys, KEY_TYPE).tolist(), read, strict=True):
        root = None
        if setup.terms.wants_scatter and key >= 0 and type(fields) is tuple and fields:
            fields, root = fields[:-1], fields[-1]
            if type(root) is not bytes:
                return False
        if not wire.are_rows(Batch, fields, setup):
            return False
        rows = zip(fields[::3], fields[1::3], strict=True)
        examples = [(label, each) for label, ids in rows for each in wire.unpack_ids(ids)]
        is_own_patch = len(examples) == 1 and key == patch_key(*examples[0])
        if len(set(examples)) < len(examples) or (key < 0 and not is_own_patch):
            return False
        freedom = len(examples) - len(fields[::3])
        if root is not None and not is_root(root, freedom, setup.codec):
            return False
    return True


class Entry:
    """An entry holds a log entry's decoded body, so that it is decoded only once."""

    __slots__ = ("claims", "key", "labels", "number", "root", "rows")

    def __init__(self, number: int, key: Key, body: bytes) -> None:
        self.number, self.key = number, key
        read = msgpack.unpackb(body)
        self.root: bytes = read.pop() if len(read) % len(Batch._fields) else b""
        fields = iter(read)
        self.rows = [Batch(*row) for row in zip(fields, fields, fields, strict=True)]
        self.labels = frozenset(row.label for row in self.rows if key >= 0)
        self.claims: frozenset[Example] = frozenset(
            (row.label, example)
            for row in self.rows
            for example in wire.unpack_ids(row.ids)
            if key >= 0
        )


_STEPS = 30
_SMOOTHING = 1e-6
"""This share of the median distance keeps a step finite where the estimate meets a point."""


def robust_means(contributions: Prototypes, origins: Integers) -> Floats:
    """Return the geometric median of each class's clients' means, in order of class.

    No client weighs more than the median one, whatever count it claims. So while fewer than a
    quarter of a class's clients are faulty, they hold under half of its weight, and can move it
    only so far (Pillutla, Kakade and Harchaoui, 2022).
    """
    rows = []
    for label in np.unique(contributions.classes):
        own = contributions.classes == label
        counts, clients = contributions.counts[own], np.unique(origins[own], return_inverse=True)[1]
        weights = np.bincount(clients, counts)
        means = np.zeros((len(weights), contributions.means.shape[1]))
        np.add.at(means, clients, contributions.means[own] * (counts / weights[clients])[:, None])
        most = np.quantile(weights, 0.5, method="lower")
        rows.append(geometric_median(means, np.minimum(weights, most)))
    return np.reshape(rows, (len(rows), contributions.means.shape[1]))


def geometric_median(points: Floats, weights: Floats) -> Floats:
    """Run Weiszfeld's steps from each coordinate's median, which no outlier can drag away."""
    estimate: Floats = np.median(points, axis=0)
    for _ in range(_STEPS):
        distances = np.linalg.norm(points - estimate, axis=1)
        if not (least := _SMOOTHING * np.median(distances)):
            break
        pulls = weights / np.maximum(distances, least)
        estimate = pulls @ points / pulls.sum()
    return estimate


_MOST_REMEMBERED = 16


class Sums:
    """This computes the prototypes of any subset of some entries, as one sparse product.

    Invariants:
    - A class's count is the size of the union of its contributions' ids, so it is never too high.
    - A class's mean is exact when every example that several contributions claim has its patch.
    - Rows are added in the order of their keys, and one that isn't held weighs exactly 0. So no bit
      of a mean depends on the order of arrival, or on what other peers hold.
    """

    def __init__(
        self, entries: list[Entry], claimants: dict[int, dict[int, list[Entry]]], codec: Codec
    ) -> None:
        self._remembered: dict[bytes, Prototypes] = {}
        self._classes = np.array(sorted(claimants), dtype=np.int64)

        # Examples are numbered class by class. A claim is one entry's, on one example.
        by_class = [claimants[label] for label in self._classes.tolist()]
        examples = [each for of_class in by_class for each in of_class.values()]
        self._class_starts = np.cumsum([0, *map(len, by_class)])[:-1]
        self._claimed = np.repeat(np.arange(len(examples)), np.fromiter(map(len, examples), int))
        self._claimant = np.array([entry.number for each in examples for entry in each], int)

        rows = sorted(
            (row.label, entry.key, entry.number, row)
            for entry in entries
            for row in entry.rows
            if entry.key >= 0 or wire.unpack_ids(row.ids)[0] in claimants.get(row.label, ())
        )
        labels, keys, self._holder = (np.array([row[at] for row in rows], int) for at in range(3))
        self._sizes = np.array([len(row.ids) // wire.ID_BYTES for *_, row in rows], np.float64)
        self._vectors = codec.decode(b"".join(row.mean for *_, row in rows)).astype(np.float64)
        self._row_starts = np.append(np.searchsorted(labels, self._classes), len(rows))
        self._matrix = csr_array(
            (self._sizes.copy(), np.arange(len(rows)), self._row_starts),
            shape=(len(self._classes), len(rows)),
        )

        self._origins = client_of(keys)
        self._patches = (keys < 0).nonzero()[0]
        patched = [(rows[at][0], wire.unpack_ids(rows[at][3].ids)[0]) for at in self._patches]
        names = ((label, each) for label in sorted(claimants) for each in claimants[label])
        number_of = {example: at for at, example in enumerate(names)} if patched else {}
        self._patched = np.array([number_of[example] for example in patched], dtype=np.intp)

    def prototypes(
        self, held: bytes, is_robust: bool, moments: "SecondMoments | None"
    ) -> Prototypes:
        """Merge the entries that `held` marks. Equal subsets share one read-only answer."""
        if held not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            marks = np.frombuffer(held, dtype=np.uint8).astype(np.float64)
            table = self._add_up(marks)
            if is_robust:
                origins = self._origins[self._contributed(marks > 0)]
                table = replace(table, means=robust_means(self.contributions(marks > 0), origins))
            if moments:
                table = replace(table, scatter=self._scatter(table, moments.of(marks > 0)))
            self._remembered[held] = table
            for column in (table.classes, table.means, table.counts):
                column.flags.writeable = False
        return self._remembered[held]

    def _scatter(self, table: Prototypes, moments: Floats) -> ScatterMatrix:
        """Take the patches and the means from second moments, by the weights of `_add_up`."""
        weights, rows = self._matrix.data, self._classes.searchsorted(table.classes)
        totals = np.add.reduceat(weights, self._row_starts[:-1])[rows] if len(rows) else rows
        vectors = np.concatenate([table.means, self._vectors[self._patches]])
        taken = vectors * np.sqrt(np.append(totals, -weights[self._patches]))[:, None]
        return ScatterMatrix(int(totals.sum()) - len(totals), moments - taken.T @ taken, False)

    def contributions(self, held: NDArray[np.bool_]) -> Prototypes:
        rows = self._contributed(held)
        classes = np.repeat(self._classes, np.diff(self._row_starts))[rows]
        return Prototypes(classes, self._vectors[rows], self._sizes[rows].astype(np.int64))

    def _contributed(self, held: NDArray[np.bool_]) -> Integers:
        return np.setdiff1d(held[self._holder].nonzero()[0], self._patches)

    def _add_up(self, held: Floats) -> Prototypes:
        claims = np.bincount(self._claimed, held.take(self._claimant))
        counts = np.add.reduceat(claims > 0, self._class_starts, dtype=np.int64)
        weights = self._matrix.data
        weights[:] = self._sizes
        weights[self._patches] = np.minimum(0, 1 - claims[self._patched])
        weights *= held[self._holder]
        known = counts.nonzero()[0]
        totals = np.add.reduceat(weights, self._row_starts[:-1])[known]
        means = (self._matrix @ self._vectors)[known] / totals[:, None]
        return Prototypes(self._classes[known], means, counts[known])


class SecondMoments:
    """This sums z zᵀ over the examples of any subset of some entries.

    Peers that are evaluated together hold much the same, so it starts from the last subset's sum.
    """

    def __init__(self, entries: dict[int, Entry], codec: Codec) -> None:
        self._entries, self._codec = entries, codec
        self._held: set[int] = set()
        self._total = np.zeros((codec.dimension, codec.dimension))
        self._parts: dict[int, Floats] = {}
        """An entry is kept as its rows, or as their product if it has many."""

    def of(self, held: NDArray[np.bool_]) -> Floats:
        wanted = {at for at in held.nonzero()[0].tolist() if self._entries[at].key >= 0}
        if len(wanted ^ self._held) >= len(wanted):
            self._held, self._total = set(), np.zeros_like(self._total)
        for numbers, add in ((wanted - self._held, np.add), (self._held - wanted, np.subtract)):
            parts, side = list(map(self._part, sorted(numbers))), len(self._total)
            for product in (each for each in parts if len(each) == side):
                add(self._total, product, out=self._total)
            for batch in wire.in_batches((at for at in parts if len(at) < side), len, 8 * side):
                add(self._total, (rows := np.concatenate(batch)).T @ rows, out=self._total)
        self._held = wanted
        return self._total

    def _part(self, number: int) -> Floats:
        if number not in self._parts:
            entry, codec = self._entries[number], self._codec
            sizes = np.array([len(row.ids) // wire.ID_BYTES for row in entry.rows])
            means = codec.decode(b"".join(row.mean for row in entry.rows)) * np.sqrt(sizes)[:, None]
            root = unpack_root(entry.root, int(sizes.sum()) - len(sizes), codec).values
            rows = np.concatenate([means, root])
            self._parts[number] = rows if 4 * len(rows) < codec.dimension else rows.T @ rows
        return self._parts[number]


Numbers: TypeAlias = NDArray[np.signedinteger[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Column = TypeVar("Column", bound=NDArray[Any])


class EntryStore:
    """This holds one copy of every entry that some peer of a Host holds, in columns.

    Each key gets a number when it is first heard of, so a peer's sets are masks, and a message's
    entries are one numpy batch. Numbers depend on which peers share the Host, so no output may.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.capacity = 0
        """This is the length of the columns. It grows by a quarter at a time."""
        self.keys = np.zeros(0, KEY_TYPE)
        self.vector_bytes, self.id_bytes = np.zeros((2, 0), np.int64)
        self.largest = 0
        """This is the size of the largest body, in bytes."""
        self.bodies = np.zeros(0, object)
        """An entry's body is empty until some peer has received it."""
        self.is_contested = np.zeros(0, np.bool_)
        """This marks each entry that has an example which another entry claims too."""
        self.has_contests = False
        self.entries: dict[int, Entry] = {}
        self.claimants: dict[int, dict[int, list[Entry]]] = {}
        """This lists the entries that claim each example, by class and id."""
        self._sorted_keys, self._sorted_numbers = np.zeros(0, KEY_TYPE), np.zeros(0, np.intp)
        self._sums: Sums | None = None

    def numbers(self, packed_keys: bytes) -> Numbers:
        keys = np.frombuffer(packed_keys, KEY_TYPE)
        places = self._sorted_keys.searchsorted(keys)
        found = self._sorted_keys.take(places, mode="clip") if self.capacity else ~keys
        if found.tobytes() != packed_keys:
            self._number(np.unique(keys[found != keys]))
            places = self._sorted_keys.searchsorted(keys)
        return self._sorted_numbers[places]

    def fitted(self, column: Column) -> Column:
        """Return the column, padded with zeros up to the capacity."""
        added = np.zeros(self.capacity - len(column), column.dtype)
        return np.concatenate([column, added])  # type: ignore[return-value]

    def _number(self, new_keys: NDArray[np.int64]) -> None:
        start = len(self._sorted_keys)
        if (end := start + len(new_keys)) > self.capacity:
            self.capacity = end + 16 + end // 4
            self.keys, self.is_contested = self.fitted(self.keys), self.fitted(self.is_contested)
            self.vector_bytes, self.id_bytes = map(self.fitted, (self.vector_bytes, self.id_bytes))
            self.bodies = self.fitted(self.bodies)
            self.bodies[start:] = b""
        self.keys[start:end] = new_keys
        order = new_keys.argsort()
        places = self._sorted_keys.searchsorted(new_keys[order])
        self._sorted_numbers = np.insert(self._sorted_numbers, places, start + order)
        self._sorted_keys = np.insert(self._sorted_keys, places, new_keys[order])

    def add(self, number: int, body: bytes) -> None:
        entry = self.entries[number] = Entry(number, int(self.keys[number]), body)
        self.bodies[number], self.largest = body, max(self.largest, len(body))
        self.vector_bytes[number] = sum(len(row.mean) for row in entry.rows) + len(entry.root)
        self.id_bytes[number] = sum(len(row.ids) for row in entry.rows)
        for label, example in entry.claims:
            claimants = self.claimants.setdefault(label, {}).setdefault(example, [])
            if claimants:
                self.is_contested[[number, claimants[0].number]] = self.has_contests = True
            claimants.append(entry)
        self._sums = None

    def copy_with(self, numbers: Numbers) -> Self:
        """Return a store with the same numbering that holds only these entries."""
        copy = type(self)(self.codec)
        copy._number(self.keys[: len(self._sorted_keys)])
        for number in numbers.tolist():
            copy.add(number, self.bodies[number])
        return copy

    def state(self) -> list[Any]:
        bodies = [(number, self.bodies[number]) for number in self.entries]
        return [self.keys[: len(self._sorted_keys)].tobytes(), bodies]

    def restore(self, state: list[Any]) -> None:
        self._number(np.frombuffer(state[0], KEY_TYPE))
        for number, body in state[1]:
            self.add(number, body)

    @property
    def sums(self) -> Sums:
        if self._sums is None:
            self._sums = Sums(list(self.entries.values()), self.claimants, self.codec)
        return self._sums

    @cached_property
    def moments(self) -> SecondMoments:
        return SecondMoments(self.entries, self.codec)


class Log:
    """A log records which of the store's entries one peer holds, and in what order they came.

    It only grows, and holds each key once. It holds an entry only once it has been given that
    entry's very bytes.
    """

    __slots__ = (
        "_counted_up_to",
        "_counts",
        "_held",
        "_is_counted",
        "_order",
        "_shared",
        "size",
        "store",
    )

    def __init__(self, store: EntryStore) -> None:
        self.store = self._shared = store
        self.size = self._counted_up_to = 0
        self._counts: dict[int, int] = {}
        """These count each class's examples in the log, as far as `count` has read it."""
        self._is_counted = np.zeros(0, np.bool_)
        self._order, self._held = np.zeros(0, np.int32), np.zeros(0, np.bool_)

    def held(self) -> Mask:
        if len(self._held) < self.store.capacity:
            self._held = self.store.fitted(self._held)
            self._order = self.store.fitted(self._order)
        return self._held

    def between(self, start: int, end: int) -> Numbers:
        return self._order[start:end].astype(np.intp)

    def keys(self, numbers: Numbers) -> bytes:
        return self.store.keys[numbers].tobytes()

    def bodies(self, numbers: Numbers) -> bytes:
        return b"".join(self.store.bodies[numbers].tolist())

    def batches(self, numbers: Numbers, most_bytes: int) -> Iterable[Numbers]:
        """Split entries into batches whose vectors and ids fit in `most_bytes`."""
        if 0 < len(numbers) * self.store.largest <= most_bytes:
            return [numbers]
        sizes = (self.store.vector_bytes[numbers] + self.store.id_bytes[numbers]).tolist()
        places = wire.in_batches(range(len(sizes)), sizes.__getitem__, most_bytes)
        return (numbers[each[0] : each[-1] + 1] for each in places)

    def extend(self, keys: bytes, bodies: bytes) -> tuple[Numbers, int]:
        """Append entries, and return the new ones' numbers and the duplicates' size in bytes."""
        return self.append(self.numbers_of_entries(keys, bodies))

    def numbers_of_entries(self, keys: bytes, bodies: bytes) -> Numbers:
        """Return the numbers of entries that have arrived, once the store has their bodies."""
        numbers = self.store.numbers(keys)
        if self.bodies(numbers) != bodies:
            self._enter(numbers, bodies)
        return numbers

    def append(self, numbers: Numbers) -> tuple[Numbers, int]:
        """Extend the log by entries whose bodies are in the store."""
        new, held, duplicate_bytes = numbers, self.held(), 0
        if 1 in (is_old := held[numbers]).tobytes():  # This is quicker than `any`.
            old, new = numbers[is_old], numbers[~is_old]
            sizes = self.store.vector_bytes[old] + self.store.id_bytes[old]
            duplicate_bytes = sum(sizes.tolist())
        held[new] = True
        start, self.size = self.size, self.size + len(new)
        self._order[start : self.size] = new
        return new, duplicate_bytes

    def _enter(self, numbers: Numbers, bodies: bytes) -> None:
        """Add to the store those of these entries that it lacks."""
        held, given = self.held(), zip(numbers.tolist(), split_bodies(bodies), strict=True)
        new = [(number, body) for number, body in given if not held[number]]
        if any(self.store.bodies[number] not in (b"", body) for number, body in new):
            # Two holders' patches can differ in their last bits. This peer keeps the one it got.
            self.store = self.store.copy_with(self.between(0, self.size))
        for number, body in new:
            if number not in self.store.entries:
                self.store.add(number, body)

    def claims(self, label: int, example: int) -> int:
        held, of_class = self.held(), self.store.claimants.get(label, {})
        return sum(1 for entry in of_class.get(example, ()) if held[entry.number])

    def count(self, label: int) -> int:
        store, counts = self.store, self._counts
        if len(self._is_counted) < store.capacity:
            self._is_counted = store.fitted(self._is_counted)
        for number in self.between(self._counted_up_to, self.size).tolist():
            is_contested = store.is_contested[number]
            for claimed, example in store.entries[number].claims:
                rivals = store.claimants[claimed][example] if is_contested else ()
                if not (rivals and any(self._is_counted[entry.number] for entry in rivals)):
                    counts[claimed] = counts.get(claimed, 0) + 1
            self._is_counted[number] = True
        self._counted_up_to = self.size
        return counts.get(label, 0)

    def classes_known(self) -> int:
        held = self.held()
        return sum(
            any(held[entry.number] for each in of_class.values() for entry in each)
            for of_class in self.store.claimants.values()
        )

    def prototypes(self, is_robust: bool = False, with_scatter: bool = False) -> Prototypes:
        moments = self.store.moments if with_scatter else None
        return self.store.sums.prototypes(self.held().tobytes(), is_robust, moments)

    def contributions(self) -> Prototypes:
        return self.store.sums.contributions(self.held())

    def state(self) -> list[Any]:
        """Return the log's order, and its store only if that is a private copy of the Host's."""
        own = None if self.store is self._shared else self.store.state()
        return [self._order[: self.size].astype("<i4").tobytes(), own]

    def restore(self, state: list[Any]) -> None:
        order = np.frombuffer(state[0], "<i4")
        if state[1] is not None:
            self.store = EntryStore(self.store.codec)
            self.store.restore(state[1])
        self.held()[order] = True
        self._order[: len(order)], self.size = order, len(order)


class LogPeer(Peer):
    """This peer writes what it sees into a log, and reads its prototypes from that.

    Invariants:
    - A client that holds an example which is claimed twice also holds a patch for it.
    - A vector is encoded once, by its origin. Everyone, the origin too, keeps those very bytes.
    """

    @dataclass(frozen=True)
    class Options:
        merge: Literal["mean", "robust"] = listed(
            "mean",
            "How `ledger` and `flood` merge contributions. "
            "[`robust`](bad-peers.md#the-robust-merge) withstands faulty clients, but is not "
            "exact.",
        )

    charts_counters, sends_whole_vectors = False, True
    traits = Traits(needs=("means",), gives=("contributions", "batches", "scatter"))
    log: Saved[Log]
    _seen: Saved[SeenExamples]
    _watched: Saved[set[Example]]
    """These are the examples that this client has seen, and has not yet found claimed twice."""
    _held_back: Saved[set[int]]
    """These are the classes that may have examples which only this client uses."""
    _sequence: Saved[int]
    _contributions: Saved[int]
    _patches: Saved[int]
    _beat: Saved[Beat]

    def __init__(self, setup: PeerSetup) -> None:
        super().__init__(setup)
        self.log = Log(setup.shared(EntryStore))
        self._codec = setup.codec
        self._seen = SeenExamples(setup._embeddings)
        self._watched, self._held_back, self._beat = set(), set(), Beat(setup)
        self._sequence = self._contributions = self._patches = self._read_up_to = 0
        self._maybe_unclaimed: dict[int, list[int]] = {}
        """Claims only grow, so an example that was found claimed is not looked at again."""
        self._classes: set[int] = set()
        """These are the classes in the log, as far as `known_classes` has read it."""

    @classmethod
    def memory_needed(cls, size: RunSize) -> float:
        """Estimate the bytes of the log's entries, each client's keys, and the copies on links."""
        missions, network, gossip = (
            size.scenario.missions,
            size.scenario.network,
            size.scenario.gossip,
        )
        batch = size.vector_bytes + wire.ID_BYTES * size.examples_a_batch
        contributions = size.observations / size.examples_a_batch
        patches = size.observations * missions.reshare / 2
        entries = patches + contributions / max(
            1, min(missions.classes, MOST_BUNDLED_BYTES // batch)
        )
        missions_each = size.observations / missions.examples / missions.classes / size.clients
        span_us, log_bytes = (
            max(1, missions_each * missions.every_us),
            (contributions + patches) * batch,
        )
        every_us = SECOND_US if gossip.every_us == "auto" else gossip.every_us
        beat_bytes = log_bytes * min(1, every_us / span_us)
        flight_us = network.latency_us + 2 * beat_bytes * SECOND_US / network.bandwidth_bit_s
        in_flight = log_bytes * min(1, flight_us / max(span_us, every_us))
        if gossip.budget:
            budget = gossip.budget.with_floor(size.dataset.floor_bytes(size.dimension))
            in_flight = min(in_flight, budget.bytes_by(int(span_us + flight_us)))
        each = 30 * entries + in_flight + size.table_bytes * size.is_cut_short
        return float(
            (contributions + patches) * (2 * batch + 8 * size.dimension) + size.clients * each
        )

    def contribute(self, mission: Mission, growth: float = 0) -> None:
        """Publish the unclaimed examples of each class that they would grow by this share."""
        new, rows = self._seen.add(mission), []
        for label, seen in new.items():
            if label in self._maybe_unclaimed:
                self._maybe_unclaimed[label] += seen
            count = self.log.count(label) if growth else 0
            if count and len(self._candidates(label)) < growth * count:
                self._held_back.add(label)
                continue
            unclaimed = self._unclaimed(label)
            if unclaimed and (not count or len(unclaimed) >= growth * count):
                for ids in self.setup.learner.batches(unclaimed):
                    mean = self._codec.encode(self._seen.mean(label, ids))
                    rows.append(Batch(label, wire.pack_ids(ids), mean))
            elif unclaimed:
                self._held_back.add(label)
        for body in self._bodies(rows):
            key = contribution_key(self.setup.address, self.setup.incarnation, self._sequence)
            self.log.extend(pack_keys([key]), body)
            self._sequence += 1
        self._contributions += len(rows)
        examples = [(label, example) for label, ids in new.items() for example in ids]
        if not self.setup.terms.is_private:
            self._watched.update(examples)
            self._patch_where_needed(examples)

    def _bodies(self, rows: list[Batch]) -> Iterable[bytes]:
        if not (rows and self.setup.terms.wants_scatter):
            return map(pack_body, wire.in_batches(rows, lambda row: row.size, MOST_BUNDLED_BYTES))
        batches = ((row.label, wire.unpack_ids(row.ids)) for row in rows)
        scatter = self._seen.scatter(batches, self.setup.dimension)
        return [pack_body(rows, pack_root(scatter, self._codec))]

    def _candidates(self, label: int) -> list[int]:
        if label not in self._maybe_unclaimed:
            self._maybe_unclaimed[label] = list(self._seen.of(label))
        return self._maybe_unclaimed[label]

    def _unclaimed(self, label: int) -> list[int]:
        unclaimed = [each for each in self._candidates(label) if not self.log.claims(label, each)]
        self._maybe_unclaimed[label] = unclaimed
        return unclaimed

    def send_entries(
        self, step: Step, to: Iterable[int] | None, payload: bytes, numbers: Numbers
    ) -> None:
        """Send entries to some neighbours, or with None broadcast them."""
        vectors = sum(self.log.store.vector_bytes[numbers].tolist())
        ids = sum(self.log.store.id_bytes[numbers].tolist())
        if to is None:
            step.broadcast(payload, vectors=vectors, ids=ids)
        for neighbour in to or ():
            step.send(neighbour, payload, vectors=vectors, ids=ids)

    def receive_entries(self, step: Step, numbers: Numbers) -> None:
        new, duplicate_bytes = self.log.append(numbers)
        if duplicate_bytes:
            step.count_duplicate(duplicate_bytes)
        store = self.log.store
        if self._watched and store.has_contests:
            for number in new[store.is_contested[new]].tolist():
                if not self._watched.isdisjoint(claims := store.entries[number].claims):
                    self._patch_where_needed(sorted(self._watched & claims))

    def _patch_where_needed(self, examples: Iterable[Example]) -> None:
        for label, example in examples:
            if self.log.claims(label, example) < 2:
                continue
            self._watched.remove((label, example))
            embedding = self._codec.encode(self._seen.embedding(label, example))
            patch = pack_body([Batch(label, wire.pack_ids([example]), embedding)])
            new, _ = self.log.extend(pack_keys([patch_key(label, example)]), patch)
            self._patches += len(new)

    def prototypes(self) -> Prototypes:
        if self.setup.terms.wants_contributions:
            return replace(self._merged(), contributions=self.log.contributions())
        return self._merged()

    def known_classes(self) -> set[int]:
        entries = self.log.store.entries
        for number in self.log.between(self._read_up_to, self.log.size).tolist():
            self._classes |= entries[number].labels
        self._read_up_to = self.log.size
        return self._classes

    def _merged(self) -> Prototypes:
        merged = self.log.prototypes(
            self.setup.options.merge == "robust", self.setup.terms.wants_scatter
        )
        if not self._held_back:
            return merged
        rows = merged.rows()
        for label in self._held_back:
            if own := self._unclaimed(label):
                mean, count = rows[label]
                total = count * mean + len(own) * self._seen.mean(label, own)
                rows[label] = total / (count + len(own)), count + len(own)
        return replace(Prototypes.of_rows(rows, self.setup.dimension), scatter=merged.scatter)

    def counters(self) -> dict[str, int]:
        return {"contributions": self._contributions, "patches": self._patches}
