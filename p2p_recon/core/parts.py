"""Inputs of several parts, which a model gets as a tuple or a dict of tensors.

They are kept as a structured array with a field for each part, so that their rows are chosen,
joined and stored as those of any array are. A tuple's fields are named `0`, `1` and so on.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def joined(parts: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Make one array of parts that have the same number of rows."""
    fields = [(name, part.dtype, part.shape[1:]) for name, part in parts.items()]
    rows = np.empty(len(next(iter(parts.values()))), fields)
    for name, part in parts.items():
        rows[name] = part
    return rows


def map_parts(function: Callable[[NDArray[Any]], Any], inputs: NDArray[Any]) -> Any:
    """Apply a function to a plain array, or to each part, to give a tuple or a dict."""
    if (names := inputs.dtype.names) is None:
        return function(inputs)
    parts = {name: function(inputs[name]) for name in names}
    is_tuple = names == tuple(map(str, range(len(names))))
    return tuple(parts.values()) if is_tuple else parts
