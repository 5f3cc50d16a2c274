"""A client's distinct examples, which grow in time that is linear in their number."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids, Integers

Columns: TypeAlias = tuple[NDArray[Any], ...]


class ExampleStore:
    def __init__(self) -> None:
        self._keys = set[tuple[int, int]]()
        self._columns: Columns = ()

    def add(self, inputs: NDArray[Any], labels: Integers, ids: Ids, *more: NDArray[Any]) -> Columns:
        """Keep the examples that are new, and return these columns of all."""
        start, new = len(self._keys), []
        for row, key in enumerate(zip(labels.tolist(), ids.tolist(), strict=True)):
            if key not in self._keys:
                self._keys.add(key)
                new.append(row)
        end, rows = len(self._keys), slice(None) if len(new) == len(ids) else new
        added = tuple(column[rows] for column in (inputs, labels, ids, *more))
        if not self._columns:
            self._columns = added  # They are full, so they are never written to.
        elif new:
            if end > len(self._columns[0]):
                self._columns = tuple(_with_room(each[:start], end) for each in self._columns)
            for column, values in zip(self._columns, added, strict=True):
                column[start:end] = values
        return tuple(column[:end] for column in self._columns)


def _with_room(column: NDArray[Any], least: int) -> NDArray[Any]:
    larger = np.empty((max(least, len(column) * 3 // 2), *column.shape[1:]), column.dtype)
    larger[: len(column)] = column
    return larger
