"""Short example ids. A set of them is a bitmap in an integer, and Rice-coded gaps on the wire.

An example has the same slot everywhere, and a mean holds at most one example a slot. So sets that
share no slot share no example. Two examples with one slot cost one of them, never a double count.
"""

from collections.abc import Iterator
from functools import lru_cache

import xxhash

SLOTS = 4096
MARKS = 128


def slot_of(example: int) -> int:
    return example % SLOTS


def slots_in(slots: int) -> Iterator[int]:
    while slots:
        lowest = slots & -slots
        yield lowest.bit_length() - 1
        slots ^= lowest


def rank_of(slots: int) -> int:
    """Orders sets by size, and those of one size by a mark that hashes them."""
    mark = xxhash.xxh3_64_intdigest(slots.to_bytes(SLOTS // 8, "little")) % MARKS
    return slots.bit_count() * MARKS + mark


@lru_cache(maxsize=65_536)  # A fleet stores each rank many times, and so holds one object for it.
def rank_from(count: int, mark: int) -> int:
    return count * MARKS + mark


def pack_slots(slots: int) -> bytes:
    """Four bits of width, then each gap: its high part as ones and a zero, then its low bits."""
    width = max(0, (SLOTS // (slots.bit_count() + 1)).bit_length() - 1)
    bits, last = [f"{width:04b}"], -1
    for slot in slots_in(slots):
        high, low = divmod(slot - last - 1, 1 << width)
        bits.append("1" * high + f"{low:0{width + 1}b}")
        last = slot
    text = "".join(bits)
    size = -(-len(text) // 8)
    return int(text.ljust(8 * size, "1"), 2).to_bytes(size)


def most_slot_bytes(count: int) -> int:
    return min(2 * count, SLOTS // 4) + 1


@lru_cache(maxsize=4096)  # Every peer of a Host reads the same bytes at about the same time.
def unpack_slots(packed: bytes) -> int:
    text = f"{int.from_bytes(packed):0{8 * len(packed)}b}"
    width, start = int(text[:4], 2), 4
    slots, slot = 0, -1
    while (zero := text.find("0", start)) >= 0:
        end = zero + 1 + width
        slot += 1 + ((zero - start) << width) + int(text[zero:end], 2)
        slots, start = slots | 1 << slot, end
    return slots


def are_slots(packed: object) -> bool:
    """Whether these bytes from a message are a set that `unpack_slots` can read."""
    if type(packed) is not bytes or not 0 < len(packed) <= most_slot_bytes(SLOTS):
        return False
    if 1 << (packed[0] >> 4) > SLOTS:
        return False
    slots = unpack_slots.__wrapped__(packed)
    return 0 < slots < 1 << SLOTS and pack_slots(slots) == packed
