"""Reading the arrays and tables that a finished run is asked to classify."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Floats
from p2p_recon.core.dataset import Encoding, TensorType
from p2p_recon.core.errors import InputError
from p2p_recon.data import inputs
from p2p_recon.data.archives import ArraysInFile, read_npy
from p2p_recon.data.columns import NAMES_ROWS
from p2p_recon.data.encoding import coded, encoded
from p2p_recon.data.feature_tables import MISSING_ADVICE, Table, as_texts, column_named
from p2p_recon.data.inputs import MAX_MAGNITUDE
from p2p_recon.data.libsvm_files import read_libsvm
from p2p_recon.data.row_files import open_rows
from p2p_recon.scenario.formats import INPUT_NAMES, arrays_by_split, format_of


class NamedRows(NamedTuple):
    rows: Any
    columns: tuple[str, ...] = ()
    """A table with a header has a name for each feature."""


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

    Of an .npz this takes the array `name`, or else any that is named as inputs are. Of
    several splits it takes the last.
    """
    if not is_path(given):
        try:
            return inputs.as_array(given, "the array"), "the array"
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"the inputs don't make one array: {error}") from None
    if (path := Path(given).expanduser()).suffix.lower() == ".npy":
        return read_npy(path), str(path)
    if name not in list(arrays := ArraysInFile(path)):
        by_split = arrays_by_split(arrays)
        stored = [*by_split.values()][-1] if by_split else {key: key for key in arrays}
        name = next((stored[key] for key in stored if key.lower() in INPUT_NAMES), name)
    return arrays[name], f"{path}: '{name}'"


def as_vectors(given: Any, width: int | None, encoding: Encoding) -> Floats:
    """Return rows of `width` finite numbers, or of any. The encoding says how to read a table."""
    rows, place = _read(given, encoding, "vectors")
    width = width or max((1, *rows.shape[-1:]))
    if rows.ndim > 2 and math.prod(rows.shape[1:]) == width:  # The run's own were flattened too.
        rows = rows.reshape(len(rows), width)
    return _checked(rows, TensorType((width,), "float32"), place)


@_without_key()
def with_names(given: Any) -> NamedRows:
    """Read a data frame or a table's file. Any other input comes back as it is, with no names."""
    table: object = None
    if hasattr(given, "columns"):
        table = Table(given, "the data frame")
    elif is_path(given) and (kind := format_of(Path(given))) in ("csv", "parquet", "arff"):
        table = open_rows(Path(given).expanduser(), kind, "auto", [])
    if not isinstance(table, Table):
        return NamedRows(given)
    rows, names = _of_table(table, Encoding(None, {})), tuple(_features_of(table))
    return NamedRows(rows, names if table.has_header and len(names) == rows.shape[1] else ())


def as_tensors(given: Any, wanted: TensorType, encoding: Encoding) -> NDArray[Any]:
    """Return rows of the shape and the type that the run's own had."""
    if (dtype := np.dtype(wanted.dtype)).names:
        return _as_parts(given, dtype)
    rows, place = _read(given, encoding, "tensors")
    return _checked(rows, wanted, place)


@_without_key()
def _as_parts(given: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read a dict, a tuple or an .npz with an array for each part, or a list of single inputs."""
    if is_path(given):
        given = ArraysInFile(Path(given).expanduser())
    elif isinstance(given, tuple):
        given = dict(enumerate(given))
    names, found = list(dtype.names or ()), inputs.parts_in(given, "the inputs") or {}
    if not found.keys() >= set(names):
        raise InputError(f"the inputs must have the parts {names}, not {list(found)!r:.200}")
    parts = {}
    for name in names:
        place, wanted = f"the part {name!r}", TensorType(dtype[name].shape, dtype[name].base.name)
        parts[name] = _checked(inputs.as_array(found[name], place), wanted, place)
    return inputs.as_parts(parts, "the inputs")


@_without_key()
def _read(given: Any, encoding: Encoding, kind: str) -> tuple[NDArray[Any], str]:
    if hasattr(given, "columns"):
        return _of_table(Table(given, "the data frame"), encoding), "the table"
    if not is_path(given) and encoding.categories and (table := _as_table(given, encoding)):
        return _of_table(table, encoding._replace(header=None)), "the rows"
    if not is_path(given) or holds_array(path := Path(given).expanduser()):
        array, place = as_array(given, "embeddings")
        return _filled(array, encoding), place
    names = encoding.columns or []
    if (found := format_of(path) or (encoding.header and "csv")) is None:
        cause = f"the run was on {kind}, so give an .npy, an .npz, or a CSV or Parquet table"
        raise InputError(f"{path}: {cause}, or a file of ARFF, LIBSVM or LEAF's JSON")
    if found == "libsvm":
        indexes = names if all(map(str.isdecimal, names)) else None
        return _filled(read_libsvm(path, indexes)["features"], encoding), str(path)
    rows = open_rows(path, found or "csv", False if encoding.header else "auto", names)
    if isinstance(rows, Table):
        return _of_table(rows, encoding), str(path)
    return _filled(rows["x"], encoding), str(path)


def _as_table(given: Any, encoding: Encoding) -> Table | None:
    """Make a table of rows that have a cell for each of the source's features."""
    import pyarrow

    cells, names = np.atleast_2d(np.array(given, object)), encoding.columns or []
    if cells.shape[1:] != (len(names),):
        return None
    return Table(pyarrow.table(list(map(as_texts, cells.T)), names), "the rows")


def _features_of(table: Table) -> Iterator[str]:
    return itertools.filterfalse(NAMES_ROWS.fullmatch, table.named_columns())


def _of_table(table: Table, encoding: Encoding) -> Floats:
    if encoding.header:
        unlabelled = [name for name in encoding.header if name != "label"]
        layouts = {
            len(each): each for each in (encoding.columns or [], unlabelled, encoding.header)
        }
        if len(table.header) not in layouts:
            cause = f"has {len(table.header)} columns, and the run's had {len(encoding.header)}"
            raise InputError(f"{table.title}: {cause}, with its labels")
        table.header = layouts[len(table.header)]
    wanted = encoding.columns or _features_of(table)
    found = {column_named(name, table.header, table.title): name for name in wanted}
    categorical = [name for name in found if found[name] in encoding.categories]
    try:
        _, numbers, known = coded(table, list(found), categorical, has_gaps=bool(encoding.fills))
    except InputError as error:
        advice = "the run filled no cells, so give them all"
        error.args = (str(error).replace(MISSING_ADVICE, advice),)
        raise
    return encoded(numbers, {found[name]: texts for name, texts in known.items()}, encoding)


def _filled(rows: NDArray[Any], encoding: Encoding) -> NDArray[Any]:
    fills = encoding.fills or []
    if encoding.categories or rows.dtype.kind != "f" or not fills or rows.size % len(fills):
        return rows
    return encoded(rows.reshape(-1, len(fills)), {}, encoding).reshape(rows.shape)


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
