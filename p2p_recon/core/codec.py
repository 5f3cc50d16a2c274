"""How a vector travels. Its length in bytes depends on its dimension alone."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from p2p_recon.core.arrays import Floats

_FLOAT_TYPES = {"float32": "<f4", "float16": "<f2"}
_BITS = {"float32": 32, "float16": 16, "int8": 8, "int4": 4}
_SCALE_BYTES = 8


@dataclass(frozen=True)
class Codec:
    """The integer codecs round a vector to even steps from its least number to its greatest."""

    name: str
    dimension: int

    @cached_property
    def size(self) -> int:
        """The bytes of one vector."""
        scale = 0 if self.name in _FLOAT_TYPES else _SCALE_BYTES
        return scale + -(-self.dimension * _BITS[self.name] // 8)

    @cached_property
    def precision(self) -> float:
        """About the most that a number is off, as a share of its vector's range."""
        if self.name in _FLOAT_TYPES:
            return float(np.finfo(_FLOAT_TYPES[self.name]).eps)
        return 0.5 / ((1 << _BITS[self.name]) - 1)

    def encode(self, vectors: Floats) -> bytes:
        """One vector, or a row for each."""
        rows = np.asarray(vectors).reshape(-1, self.dimension)
        if self.name in _FLOAT_TYPES:
            return rows.astype(_FLOAT_TYPES[self.name], copy=False).tobytes()
        top = 2 ** _BITS[self.name] - 1
        scales = np.empty((len(rows), 2), dtype="<f4")
        scales[:, 0] = rows.min(axis=1)
        raised = rows - scales[:, :1]
        scales[:, 1] = raised.max(axis=1) / top
        steps = np.rint(raised / np.where(scales[:, 1:] > 0, scales[:, 1:], 1))
        levels = steps.clip(0, top).astype(np.uint8)
        if self.name == "int4":
            levels[:, : self.dimension - 1 : 2] |= levels[:, 1::2] << 4
            levels = levels[:, ::2]
        return np.concatenate([scales.view(np.uint8), levels], axis=1).tobytes()

    def decode(self, packed: bytes) -> Floats:
        """A float32 row for each vector."""
        if self.name in _FLOAT_TYPES:
            numbers = np.frombuffer(packed, dtype=_FLOAT_TYPES[self.name])
            return numbers.astype(np.float32, copy=False).reshape(-1, self.dimension)
        rows = np.frombuffer(packed, dtype=np.uint8).reshape(-1, self.size)
        scales, levels = rows[:, :_SCALE_BYTES].copy().view("<f4"), rows[:, _SCALE_BYTES:]
        if self.name == "int4":
            levels = np.stack([levels & 15, levels >> 4], axis=2)
            levels = levels.reshape(len(rows), 2 * levels.shape[1])[:, : self.dimension]
        vectors: Floats = scales[:, :1] + scales[:, 1:] * levels
        return vectors


codec_of = cache(Codec)
