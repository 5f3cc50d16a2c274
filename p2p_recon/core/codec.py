"""The `Codec` interface, and the four built-in ways in which a vector travels."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import RunError
from p2p_recon.core.plugins import Plugin


class CodecSetup(NamedTuple):
    dimension: int
    """This is the length of one vector. Each tensor of a model gets a codec of its own size."""
    options: Any = None


class Codec(Plugin):
    """A codec turns vectors into bytes and back. It keeps no state.

    Every vector takes the same number of bytes, and is read from those bytes alone. Protocols rely
    on that to join, split and relay vectors without rounding them again.
    """

    setup: CodecSetup
    precision: ClassVar[float] = 1e-7
    """This is roughly the largest error in a number, as a share of its vector's range."""

    @abstractmethod
    def pack(self, vectors: Floats) -> bytes:
        """Return the bytes of these rows, one after another."""

    @abstractmethod
    def unpack(self, packed: bytes) -> Floats:
        """Return an array with a row for each vector in these bytes."""

    @cached_property
    def dimension(self) -> int:
        return self.setup.dimension

    @cached_property
    def size(self) -> int:
        """Return the bytes per vector, after checking that `pack` and `unpack` agree."""
        vectors = np.sin(np.arange(1, 1 + 2 * self.dimension, dtype=np.float32)).reshape(2, -1)
        first, second = self.pack(vectors[:1].copy()), self.pack(vectors[1:].copy())
        if not (isinstance(first, bytes) and first):
            raise self._broken("pack", f"bytes, not {type(first).__name__} {first!r:.40}")
        if len(first) != len(second):
            raise self._broken("pack", "as many bytes for one vector as for another")
        both, alone = self.unpack(first + second), self.unpack(second)
        if not isinstance(both, np.ndarray) or both.shape != vectors.shape:
            wanted = f"an array of the shape {vectors.shape} for two vectors"
            raise self._broken("unpack", f"{wanted}, not {getattr(both, 'shape', type(both))}")
        if not np.allclose(both[1:], alone, atol=1e-5):
            raise self._broken("unpack", "each row from that row's bytes alone, and no NaN")
        if len(together := self.pack(vectors.copy())) == 2 * len(first):
            error, usual = (abs(read - vectors).max() for read in (self.unpack(together), both))
            if error > max(0.5, 4 * usual):  # Rounding at random may differ a little.
                raise self._broken("pack", "the bytes of one row after those of another")
        return len(first)

    def encode(self, vectors: Floats) -> bytes:
        """Return the bytes of one vector, or of an array with one vector per row."""
        rows = np.array(vectors, order="C").reshape(-1, self.dimension)  # `pack` may change them.
        packed = self.pack(rows) if len(rows) else b""
        if len(packed) != len(rows) * self.size:
            sizes = f"{self.size} bytes for each vector, not {len(packed)} for {len(rows)}"
            raise self._broken("pack", sizes)
        return packed

    def decode(self, packed: bytes) -> Floats:
        """Return a float32 row for each vector."""
        if not packed:
            return np.empty((0, self.dimension), np.float32)
        return self.unpack(packed).astype(np.float32, copy=False)

    def _broken(self, method: str, wanted: str) -> RunError:
        return RunError(f"{type(self).__name__}.{method} must give {wanted}")


class Codecs(dict[int, Codec]):
    """This mapping gives a codec of one kind for vectors of any dimension."""

    def __init__(self, kind: type[Codec], options: Any = None) -> None:
        self.kind, self.options = kind, options

    def __missing__(self, dimension: int) -> Codec:
        return self.setdefault(dimension, self.kind(CodecSetup(dimension, self.options)))


class Float32(Codec):
    dtype: ClassVar[str] = "<f4"
    precision = 2.0**-23

    def pack(self, vectors: Floats) -> bytes:
        return vectors.astype(self.dtype, copy=False).tobytes()

    def unpack(self, packed: bytes) -> Floats:
        return np.frombuffer(packed, self.dtype).reshape(-1, self.dimension)


class Float16(Float32):
    dtype, precision = "<f2", 2.0**-10


class Int8(Codec):
    """This codec rounds a vector to 256 even levels, and sends its least value and the step."""

    top: ClassVar[int] = 255
    precision = 0.5 / top

    def pack(self, vectors: Floats) -> bytes:
        scales = np.empty((len(vectors), 2), dtype="<f4")
        scales[:, 0] = vectors.min(axis=1)
        raised = vectors - scales[:, :1]
        scales[:, 1] = raised.max(axis=1) / self.top
        steps = np.rint(raised / np.where(scales[:, 1:] > 0, scales[:, 1:], 1))
        levels = self.squeezed(steps.clip(0, self.top).astype(np.uint8))
        return np.concatenate([scales.view(np.uint8), levels], axis=1).tobytes()

    def unpack(self, packed: bytes) -> Floats:
        width = -(-self.dimension * self.top.bit_length() // 8)
        rows = np.frombuffer(packed, dtype=np.uint8).reshape(-1, 8 + width)
        scales = rows[:, :8].copy().view("<f4")
        vectors: Floats = scales[:, :1] + scales[:, 1:] * self.spread(rows[:, 8:])
        return vectors

    def squeezed(self, levels: Any) -> Any:
        return levels

    def spread(self, levels: Any) -> Any:
        return levels


class Int4(Int8):
    """This codec rounds a vector to 16 levels, and puts two numbers in each byte."""

    top, precision = 15, 0.5 / 15

    def squeezed(self, levels: Any) -> Any:
        levels[:, : self.dimension - 1 : 2] |= levels[:, 1::2] << 4
        return levels[:, ::2]

    def spread(self, levels: Any) -> Any:
        pairs = np.stack([levels & 15, levels >> 4], axis=2)
        return pairs.reshape(len(levels), -1)[:, : self.dimension]
