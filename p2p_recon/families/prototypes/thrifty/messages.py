"""What `thrifty` sends, but for the messages about the matrix."""

from typing import Annotated, Any, NamedTuple

from p2p_recon import Label, Messages, Number, Vector, within
from p2p_recon.families.prototypes.thrifty.settings import settings_of
from p2p_recon.families.prototypes.thrifty.slots import MARKS, is_packed

EVERYONE = -1
"""A part of a bundle that has this in place of a neighbour is for all."""
RELAY_BYTES = 1_400
"""Rows are relayed in messages of about this size, so the next hop can start early."""
_Size = Annotated[int, lambda size, setup: 0 <= size <= settings_of(setup).capacity]
_Mark = Annotated[int, within(0, MARKS - 1)]


class Hello(NamedTuple):
    """This message holds a hash of the sender's ranks, with which a contact begins."""

    digest: Number


class Rank(NamedTuple):
    """This is one class's version, named by its count of examples and a mark that hashes them."""

    label: Label
    size: _Size
    mark: _Mark


class RankedBlock(NamedTuple):
    """This message holds a block, and the rank that it makes of the sender's version."""

    label: Label
    size: _Size
    mark: _Mark
    slots: Annotated[bytes, lambda packed, setup: is_packed(packed, settings_of(setup).capacity)]
    mean: Vector


_ShortIds = Annotated[bytes, lambda packed, setup: is_packed(packed, settings_of(setup).short_ids)]


class Gathered(NamedTuple):
    """This message holds examples that the version lacks, on their way to where it came from."""

    label: Label
    short_ids: _ShortIds
    mean: Vector


class Claimed(NamedTuple):
    """This message names the examples of an overlapping block that nobody else has brought."""

    label: Label
    short_ids: _ShortIds


class Receipt(NamedTuple):
    """This message says that a gathered block has come, by a hash of its short ids."""

    label: Label
    digest: Number


class Part(NamedTuple):
    """This is one message in a bundle. It is for the neighbour that it names, or with −1 all."""

    to: Annotated[int, within(EVERYONE)]
    message: Annotated[bytes, lambda message, setup: _PARTS.is_sound(message, setup)]


HELLO, HAVE, REMIND, PASS, FETCH, BLOCK, GATHER = range(14, 21)
BUNDLE, CLAIM, AGAIN, RECEIPT = 30, 37, 38, 39
RANK_KINDS = HAVE, REMIND, PASS, FETCH
_ROWS: dict[int, Any] = {BLOCK: RankedBlock, GATHER: Gathered, RECEIPT: Receipt}
_ROWS |= dict.fromkeys(RANK_KINDS, Rank) | dict.fromkeys((CLAIM, AGAIN), Claimed)
_NAMES = {HAVE: "have", REMIND: "remind", PASS: "pass", FETCH: "fetch", BLOCK: "block"}
_NAMES |= {GATHER: "gather", BUNDLE: "bundle", CLAIM: "claim", AGAIN: "again"}
_PARTS = Messages({}, rows=_ROWS)
MESSAGES = Messages({HELLO: Hello}, rows=_ROWS | {BUNDLE: Part}, names=_NAMES)
"""Rows are packed and read as flat tuples, since making a record of each would be slow."""
