"""Ids that survive resizing and recompression: the DCT hash of Zauner (2010), known as pHash."""

import numpy as np
from PIL import Image
from scipy.fft import dctn

from p2p_recon.core.arrays import Ids, Integers

MOST_DIFFERING_BITS = 4
"""Of 64. benchmarks/perceptual.py measures what other values miss and confuse."""

_SIDE, _FREQUENCIES = 32, 8


def perceptual_hash(image: Image.Image) -> int:
    """A bit for each of the lowest frequencies: whether it is stronger than their median."""
    grey = np.asarray(image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS), float)
    lowest = dctn(grey)[:_FREQUENCIES, :_FREQUENCIES].round(3)  # A flat image's are all rounding.
    return int.from_bytes(np.packbits(lowest > np.median(lowest)).tobytes())


def shared_ids(
    ids: Ids, evaluations: Ids, labels: Integers, most_bits: int = MOST_DIFFERING_BITS
) -> Ids:
    """Each image takes the id of the first original in its class that looks like it, or is one.

    Only originals are compared with, so a slow pan of a camera doesn't become one example.
    """
    shared = ids.copy()
    originals: dict[int, list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        earlier = originals.setdefault(label, [])
        is_alike = np.bitwise_count(evaluations[earlier] ^ evaluations[row]) <= most_bits
        if is_alike.any():
            shared[row] = ids[earlier[is_alike.argmax()]]
        else:
            earlier.append(row)
    return shared
