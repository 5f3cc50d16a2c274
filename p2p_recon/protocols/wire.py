"""The envelope of every message, and the packed columns inside. docs/wire-format.md has the bytes.

No length depends on the value of a float, so traffic is the same on every processor.

A *check* takes one field and says whether it is sound. A protocol lists the checks of each kind.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import msgpack
import numpy as np

from p2p_recon.core.codec import Codec
from p2p_recon.core.prototypes import MAX_COUNT, Prototypes

T = TypeVar("T")

VERSION = 1
ID_BYTES = 8
RELAY_BYTES = 1_400
"""What is relayed at once goes in messages of about this size, so the next hop can start early."""


class Kind:
    """Plain integers: an enum's members take several times as long to look up."""

    OFFER = 1
    WANT = 2
    DATA = 3
    ACK = 4
    UPLOAD = 5
    RECEIPT = 6
    MERGED = 7
    MERGED_ACK = 8
    TABLE = 9
    SHARES = 10
    PULL = 11
    RELAY = 12
    TAIL = 13
    HELLO = 14
    HAVE = 15
    REMIND = 16
    PASS = 17
    FETCH = 18
    BLOCK = 19
    GATHER = 20
    UPDATE = 21
    UPDATE_ACK = 22
    MODEL = 23
    MODEL_ACK = 24
    ASK = 25
    CHECK_OUT = 26
    CHECKED_OUT = 27
    CHECK_IN = 28
    MODEL_SHARE = 29


class WireError(ValueError):
    """The bytes are not a message of this version."""


_pack: Callable[[object], bytes] = msgpack.Packer().pack
"""Making one costs more than a short message. It holds the GIL, so threads can share it."""


def encode(*kind_and_fields: object) -> bytes:
    return _pack((VERSION, *kind_and_fields))


def decode(payload: bytes) -> tuple[Any, ...]:
    """The kind, then the fields. Arrays come back as tuples."""
    try:
        message = msgpack.unpackb(payload, use_list=False)
    except (ValueError, TypeError) as error:
        raise WireError(f"not msgpack: {error}") from None
    if not isinstance(message, tuple) or len(message) < 2:
        raise WireError("not an array of version, kind and fields")
    if message[0] != VERSION:
        raise WireError(f"version {message[0]!r}, where {VERSION} was expected")
    return message[1:]


def in_batches(
    items: Iterable[T], size_of: Callable[[T], int], most_bytes: int
) -> Iterator[list[T]]:
    """Cut wherever a batch would pass a size. One item alone may."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def pack_ids(ids: Iterable[int]) -> bytes:
    return np.fromiter(ids, dtype="<u8").tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(packed, dtype="<u8").tolist()
    return ids


def pack_table(table: Prototypes, codec: Codec) -> tuple[list[int], list[int], bytes]:
    return table.classes.tolist(), table.counts.tolist(), codec.encode(table.means)


def unpack_table(table: tuple[Any, ...], codec: Codec) -> Prototypes:
    classes, counts, means = table
    return Prototypes(
        np.array(classes, dtype=np.int64), codec.decode(means), np.array(counts, dtype=np.int64)
    )


Check: TypeAlias = Callable[[Any], bool]

MAX_MAGNITUDE = 1e18
"""Its square must fit in float32."""


def is_message(payload: bytes, kinds: Mapping[int, Check]) -> bool:
    """Each kind's check is given all the fields after the kind."""
    try:
        message = decode(payload)
    except WireError:
        return False
    return type(message[0]) is int and message[0] in kinds and kinds[message[0]](message[1:])


def whole(least: int = 0, most: int = MAX_COUNT) -> Check:
    return lambda field: type(field) is int and least <= field <= most


number, count = whole(), whole(1)


def label(classes: int) -> Check:
    return whole(0, classes - 1)


def optional(check: Check) -> Check:
    return lambda field: field is None or check(field)


def fields(*checks: Check) -> Check:
    return lambda given: (
        type(given) is tuple
        and len(given) == len(checks)
        and all(check(field) for check, field in zip(checks, given, strict=True))
    )


def array_of(check: Check) -> Check:
    return lambda given: type(given) is tuple and all(map(check, given))


def rows_of(*checks: Check) -> Check:
    """Fields that repeat, with no array round them."""
    row, width = fields(*checks), len(checks)
    return lambda given: (
        type(given) is tuple
        and len(given) > 0
        and all(row(given[at : at + width]) for at in range(0, len(given), width))
    )


def distinct_ids(least: int = 0) -> Check:
    """Or keys, which have the same size."""
    return lambda field: (
        type(field) is bytes
        and not len(field) % ID_BYTES
        and least <= len(field) // ID_BYTES == len(set(unpack_ids(field)))
    )


def vectors(codec: Codec, rows: int = 1) -> Check:
    def check(field: Any) -> bool:
        if type(field) is not bytes or len(field) != rows * codec.size:
            return False
        with np.errstate(all="ignore"):
            return bool((np.abs(codec.decode(field), dtype=np.float32) <= MAX_MAGNITUDE).all())

    return check


def rising_labels(classes: int) -> Check:
    return lambda given: array_of(label(classes))(given) and _is_rising(given)


def table(classes: int, codec: Codec) -> Check:
    def check(given: Any) -> bool:
        return (
            fields(rising_labels(classes), array_of(count), lambda _: True)(given)
            and len(given[0]) == len(given[1])
            and vectors(codec, len(given[0]))(given[2])
        )

    return check


def _is_rising(values: Sequence[int]) -> bool:
    return list(values) == sorted(set(values))
