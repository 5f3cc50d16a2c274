"""This module reads the arrays and tables that a finished run is asked to classify."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.errors import InputError
from p2p_recon.data.examples import ArraysInFile
from p2p_recon.data.tables import MAX_MAGNITUDE, read_features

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
    """Return an array, a tensor, an .npy or an .npz's array `name`, and what messages call it."""
    if is_path(given):
        path = Path(given).expanduser()
        if path.suffix.lower() == ".npy":
            return _read_npy(path), str(path)
        with _without_key():
            return ArraysInFile(path)[name], f"{path}: '{name}'"
    if hasattr(given, "detach"):
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
        given = given.numpy()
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
    path = Path(given).expanduser() if is_path(given) else None
    if hasattr(given, "columns") or (path and path.suffix.lower() in _TABLES):
        with _without_key():
            rows, place = read_features(path or given, features), str(path or "the table")
    elif path and not holds_array(path):
        cause = "the run was on vectors, so give an .npy, an .npz, or a CSV or Parquet table"
        raise InputError(f"{path}: {cause}")
    else:
        rows, place = as_array(given, "embeddings")
    if rows.dtype.kind not in "biuf" or rows.ndim not in (1, 2) or rows.shape[-1] != width:
        found = f"{rows.dtype} {list(rows.shape)}"
        raise InputError(f"{place} must be numbers of shape [n, {width}], not {found}")
    with np.errstate(over="ignore"):
        vectors: Floats = np.atleast_2d(rows).astype(np.float32, copy=False)
    if not (is_sound := (np.abs(vectors) <= MAX_MAGNITUDE).all(axis=1)).all():
        cause = f"NaN, infinity or a number beyond ±{MAX_MAGNITUDE:g}"
        raise InputError(f"{place} holds {cause} in row {is_sound.argmin()}")
    return vectors
