"""Whether bytes are a sound message, told before a peer acts on any part of them.

A *check* takes one field and says whether it is sound. A protocol lists the checks of each kind.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from p2p_recon.gossip import wire
from p2p_recon.gossip.codec import Codec
from p2p_recon.prototypes.means import MAX_COUNT

Check: TypeAlias = Callable[[Any], bool]

MAX_MAGNITUDE = 1e18
"""Its square must fit in float32."""


def is_message(payload: bytes, kinds: Mapping[int, Check]) -> bool:
    """Each kind's check is given all the fields after the kind."""
    try:
        message = wire.decode(payload)
    except wire.WireError:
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
        and not len(field) % wire.ID_BYTES
        and least <= len(field) // wire.ID_BYTES == len(set(wire.unpack_ids(field)))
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
