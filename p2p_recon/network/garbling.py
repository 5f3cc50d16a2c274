"""What a client with a broken encoder makes of a message that ends in a vector."""

from collections.abc import Callable
from typing import Any

import msgpack

from p2p_recon.basics.streams import Stream


def garbled(payload: bytes, vector_bytes: int, luck: Stream) -> bytes:
    """It is cut short; or its vector is NaN, in any codec; or that has the wrong size."""
    match luck.below(3):
        case 0:
            return payload[: 1 + luck.below(max(1, len(payload) - 1))]
        case 1:
            return _with_last_bytes(
                payload, lambda old: old[:-vector_bytes].ljust(len(old), b"\xff")
            )
    return _with_last_bytes(payload, lambda old: old[:-1])


def _with_last_bytes(payload: bytes, change: Callable[[bytes], bytes]) -> bytes:
    def is_changed(fields: list[Any]) -> bool:
        for at, field in reversed(list(enumerate(fields))):
            if isinstance(field, bytes) and field:
                fields[at] = change(field)
                return True
            if isinstance(field, list) and is_changed(field):
                return True
        return False

    try:
        message = [msgpack.unpackb(payload, strict_map_key=False)]
    except (ValueError, TypeError):  # A user's protocol need not send msgpack.
        return change(payload)
    changed: bytes = msgpack.packb(message[0]) if is_changed(message) else change(payload)
    return changed
