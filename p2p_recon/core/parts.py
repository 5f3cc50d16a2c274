"""Inputs of several parts, which a model gets as a tuple or a dict of tensors.

They are kept as a structured array with a field for each part, so that their rows are chosen,
joined and stored as those of any array are. A tuple's fields are named `0`, `1` and so on.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OF_A_TOKENIZER = "input_ids", "attention_mask", "token_type_ids", "position_ids"


def has_parts(given: Any) -> bool:
    """Say whether one example's input is a dict, or a tuple with an array or a tensor in it."""
    if isinstance(given, tuple):
        return any(getattr(each, "ndim", 0) for each in given)
    return isinstance(given, Mapping) or (isinstance(given, np.void) and bool(given.dtype.names))


def with_tokens_gathered(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put what a Hugging Face tokenizer gave under `inputs`, beside the other keys."""
    if _OF_A_TOKENIZER[0] not in list(columns):
        return columns
    others = dict(columns)
    tokens = {name: others.pop(name) for name in _OF_A_TOKENIZER if name in others}
    return others | {"inputs": tokens}


def shape_of(rows: NDArray[Any]) -> Any:
    """Return a row's shape as a list, or that of each of its parts."""
    return map_parts(lambda part: list(part.shape[1:]), rows)


def type_of(rows: NDArray[Any]) -> Any:
    """Return the type of an array as plain data, which `numpy.dtype` takes."""
    if (names := rows.dtype.names) is None:
        return rows.dtype.name
    formats = [f"{rows[name].shape[1:] or ''}{rows[name].dtype.name}" for name in names]
    return {"names": list(names), "formats": formats}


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
