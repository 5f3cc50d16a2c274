"""Reading the arrays and tables that a finished run is asked to classify."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.dataset import TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.data import inputs
from p2p_recon.data.archives import ArraysInFile, read_npy
from p2p_recon.data.columns import NAMES_ROWS
from p2p_recon.data.feature_tables import Table, column_named, open_table
from p2p_recon.data.inputs import MAX_MAGNITUDE
from p2p_recon.scenario.data import INPUT_NAMES

_TABLES = (".csv", ".tsv", ".txt", ".parquet")


def is_path(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def holds_array(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


@contextmanager
def _without_key() -> Iterator[None]:
    """The readers blame `data.source`, which these inputs are no part of."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).removeprefix(f"{error.key}: ")) from None


@_without_key()
def as_array(given: Any, name: str) -> tuple[NDArray[Any], str]:
    """Read an array, a tensor, an .npy or an .npz, and say what messages call it.

    Of an .npz this takes the array `name`, or else any that is named as inputs are.
    """
    if not is_path(given):
        try:
            return inputs.as_array(given, "the array"), "the array"
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"the inputs don't make one array: {error}") from None
    if (path := Path(given).expanduser()).suffix.lower() == ".npy":
        return read_npy(path), str(path)
    if name not in list(arrays := ArraysInFile(path)):
        name = next((key for key in arrays if key.lower() in INPUT_NAMES), name)
    return arrays[name], f"{path}: '{name}'"


def as_vectors(given: Any, width: int, features: list[str] | None) -> Floats:
    """Return rows of `width` finite numbers. `features` names the columns to take of a table."""
    rows, place = _read(given, features, "vectors")
    if rows.ndim > 2 and math.prod(rows.shape[1:]) == width:  # The run's own were flattened too.
        rows = rows.reshape(len(rows), width)
    return _checked(rows, TensorType((width,), "float32"), place)


def as_tensors(given: Any, wanted: TensorType, features: list[str] | None) -> NDArray[Any]:
    """Return rows of the shape and the type that the run's own had."""
    rows, place = _read(given, features, "tensors")
    return _checked(rows, wanted, place)


@_without_key()
def _read(given: Any, features: list[str] | None, kind: str) -> tuple[NDArray[Any], str]:
    path = Path(given).expanduser() if is_path(given) else None
    if hasattr(given, "columns") or (path and path.suffix.lower() in _TABLES):
        table = open_table(path) if path else Table(given, "the data frame")
        wanted = features or itertools.filterfalse(NAMES_ROWS.fullmatch, table.named_columns())
        names = [column_named(name, table.header, table.title) for name in wanted]
        return table.features(names)[1], str(path or "the table")
    if path and not holds_array(path):
        cause = f"the run was on {kind}, so give an .npy, an .npz, or a CSV or Parquet table"
        raise InputError(f"{path}: {cause}")
    return as_array(given, "embeddings")


def _checked(rows: NDArray[Any], wanted: TensorType, place: str) -> NDArray[Any]:
    if rows.dtype.kind not in "biuf" or wanted.shape not in (rows.shape, rows.shape[1:]):
        shape, found = ", ".join(map(str, wanted.shape)), f"{rows.dtype} {list(rows.shape)}"
        raise InputError(f"{place} must be numbers of shape [n, {shape}], not {found}")
    rows = rows.reshape(-1, *wanted.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = rows.astype(wanted.dtype, copy=False)
    if converted.dtype.kind == "f":
        is_sound = np.abs(converted) <= np.float32(MAX_MAGNITUDE)
        cause = f"NaN, infinity or a number beyond ±{MAX_MAGNITUDE:g}"
    else:
        is_sound, cause = converted == rows, f"a number that the run's {wanted.dtype} can't hold"
    if not is_sound.all():
        raise InputError(f"{place} holds {cause} in row {np.argwhere(~is_sound)[0, 0]}")
    return converted
