"""Names for the array types that recur."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.int64]
Ids: TypeAlias = NDArray[np.uint64]
Images: TypeAlias = NDArray[np.uint8]
"""Images have the shape [n, channels, height, width]."""
Arrays: TypeAlias = dict[str, NDArray[Any]]
Columns: TypeAlias = dict[str, NDArray[Any]]


def as_columns(names: Sequence[str], rows: Iterable[Sequence[object]]) -> Columns:
    rows = list(rows)
    return {name: np.array([row[index] for row in rows]) for index, name in enumerate(names)}
