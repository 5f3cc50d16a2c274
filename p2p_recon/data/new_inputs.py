"""This module reads the arrays and tables that a finished run is asked to classify."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.dataset import TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.data.examples import ArraysInFile
from p2p_recon.data.feature_tables import MAX_MAGNITUDE, read_features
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


def as_array(given: Any, name: str) -> tuple[NDArray[Any], str]:
    """Read an array, a tensor, an .npy or an .npz, and say what messages call it.

    Of an .npz this takes the array `name`, or else any that is named as inputs are.
    """
    if is_path(given):
        path = Path(given).expanduser()
        if path.suffix.lower() == ".npy":
            return _read_npy(path), str(path)
        with _without_key():
            arrays = ArraysInFile(path)
            found = (key for key in arrays if key.lower() in INPUT_NAMES)
            name = name if name in list(arrays) else next(found, name)
            return arrays[name], f"{path}: '{name}'"
    if hasattr(given, "detach"):
        given = (given.float() if "bfloat" in str(given.dtype) else given).detach().cpu()
        given = given.numpy()
    elif hasattr(given, "toarray"):
        given = given.toarray()
    try:
        return np.asarray(given), "the array"
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the inputs don't make one array: {error}") from None


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}") from None
    except (ValueError, MemoryError, SyntaxError, TokenError) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path}: holds Python objects, which are never unpickled") from None
        raise InputError(f"{path}: not a readable .npy: {error}") from None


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


def _read(given: Any, features: list[str] | None, kind: str) -> tuple[NDArray[Any], str]:
    path = Path(given).expanduser() if is_path(given) else None
    if hasattr(given, "columns") or (path and path.suffix.lower() in _TABLES):
        with _without_key():
            return read_features(path or given, features), str(path or "the table")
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
