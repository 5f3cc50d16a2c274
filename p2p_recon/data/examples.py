"""A user's own examples, a row each: in memory, in an `.npz` file or in a table.

Every such source becomes `Examples`, whose optional columns say how to split the rows, who holds
them, which domain they are of, and when they are seen.
"""

import bisect
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Real
from pathlib import Path
from tokenize import TokenError
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.streams import digest
from p2p_recon.data.archives import ZIP_ERRORS, composed, source_error
from p2p_recon.data.feature_tables import (
    Table,
    as_array,
    column_named,
    every_column,
    index_of_frame,
    is_missing,
    read_table,
)
from p2p_recon.data.inputs import as_images, as_tensors, as_vectors
from p2p_recon.data.items import RandomRows, read_items, without_loader
from p2p_recon.data.row_numbers import names_rows, numbers_rows
from p2p_recon.scenario.data import (
    INPUT_NAMES,
    LABEL_NAMES,
    PYTHON,
    Data,
    InMemory,
    column_names,
    is_frame,
    is_inputs_and_labels,
    is_loader,
    is_one_for_each_client,
    is_pair,
)

MAX_BYTES = 4_000_000_000
MAX_STORED_BYTES = 200_000_000
"""A run folder keeps a copy of data from Python up to this size."""
_OPTIONAL = {
    "split": ["split"],
    "client": ["client"],
    "domain": ["domain", "domains"],
    "time": ["time"],
}
_KEYS_OF_READING = (
    "label_column",
    "id_column",
    "ignore_columns",
    "features",
    "image_size",
    "inputs",
)
_CLIENT_ID = re.compile(r"client.?id", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Examples:
    """Inputs with their labels and any optional columns, as a source gave them."""

    title: str
    inputs: NDArray[Any]
    columns: dict[str, NDArray[Any]]
    """The `label` column holds integers or text. The others hold text, empty if missing."""
    place: Callable[[int, str], str]
    """This says where a row's cell in one of `columns` is, for a message."""
    features: list[str] | None = None
    notes: tuple[str, ...] = ()
    has_one_unit: bool = False
    """This is true of inputs that the source calls embeddings, and of bytes."""
    random: tuple[RandomRows, ...] = ()

    def only(self, rows: Integers, note: str) -> "Examples":
        return replace(
            self,
            inputs=self.inputs[rows],
            columns={role: column[rows] for role, column in self.columns.items()},
            place=lambda row, role: self.place(int(rows[row]), role),
            notes=(*self.notes, note),
        )

    def as_npz(self, settings: Data) -> bytes | None:
        """Return a file that gives the same run, unless the data is too large or is random."""
        if self.random:
            return None
        name = {"images": "images", "tensors": "inputs"}.get(settings.kind_of_inputs, "features")
        if name == "features" and (self.has_one_unit or not settings.standardise):
            name = "embeddings"
        arrays = {name: self.inputs} | self.columns
        arrays[settings.label_column or "labels"] = arrays.pop("label")
        if settings.id_column:
            arrays[settings.id_column] = arrays.pop("id")
        arrays |= {"feature_names": np.array(self.features)} if self.features else {}
        if sum(each.nbytes for each in arrays.values()) > MAX_STORED_BYTES:
            return None
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return content.getvalue()

    @property
    def digest(self) -> str:
        return digest(
            {"inputs": self.inputs, "features": np.array(self.features or ""), **self.columns}
        )


def read_examples(settings: Data) -> Examples:
    source = settings.source
    if isinstance(source, InMemory):
        key = type(settings), *(getattr(settings, name) for name in _KEYS_OF_READING)
        if key not in source.converted:
            examples = _of_object(source.given, settings, f"the {source[len(PYTHON) :]}")
            examples = replace(examples, title="data from Python")
            source.converted[key] = _without_row_numbers(examples, settings)
        return cast(Examples, source.converted[key])
    if source.startswith(PYTHON):
        cause = f"was a {source[len(PYTHON) :]} in Python, which this folder has no copy of"
        raise source_error(f"{cause}; give the same data again, as data.source")
    if source.lower().endswith(".npz"):
        examples = of_arrays(ArraysInFile(Path(source)), settings, Path(source).name, source)
    else:
        examples = of_table(Path(source), settings, Path(source).name)
    return _without_row_numbers(examples, settings)


def _without_the_label(examples: Examples, settings: Data) -> Examples:
    """Leave out a column that repeats the labels, as a frame beside its own labels often has."""
    names, labels = examples.features or [], examples.columns["label"]
    if settings.features == "all" or len(names) < 2 or labels.dtype.kind not in "iu":
        return examples
    is_kept = [not np.array_equal(column, labels) for column in examples.inputs.T]
    return _with_features(examples, is_kept, _copy_of_labels_note)


def _copy_of_labels_note(title: str, names: list[str]) -> str:
    return (
        f"{title}: {', '.join(map(repr, names))} left out, as a copy of the labels; "
        "data.features: all keeps every column"
    )


def _without_row_numbers(examples: Examples, settings: Data) -> Examples:
    """This comes after a train and a test set are joined, since their numbers often run on."""
    names, inputs = examples.features or [], examples.inputs
    if settings.features == "all" or len(names) < 2:
        return examples
    is_kept = [not numbers_rows(name, column) for name, column in zip(names, inputs.T, strict=True)]
    return _with_features(examples, is_kept, _row_numbers_note)


def _with_features(
    examples: Examples, is_kept: list[bool], note: Callable[[str, list[str]], str]
) -> Examples:
    if all(is_kept) or not any(is_kept):
        return examples
    names, inputs = examples.features or [], examples.inputs
    left_out = [name for name, keep in zip(names, is_kept, strict=True) if not keep]
    return replace(
        examples,
        inputs=np.ascontiguousarray(inputs[:, is_kept]),
        features=list(itertools.compress(names, is_kept)),
        notes=(*examples.notes, note(examples.title, left_out)),
    )


def _row_numbers_note(title: str, names: list[str]) -> str:
    return (
        f"{title}: {', '.join(map(repr, names))} left out, as numbers or names of the rows; "
        "data.id_column makes rows of one id one example, and data.features: all keeps every column"
    )


def clients_in(settings: Data) -> set[str]:
    """Return the clients that the data names. Only a table that has any is read for this."""
    if not isinstance(settings.source, InMemory):
        names = column_names(settings.source)
        if not any(name.lower().startswith("client") for name in names):
            return set()
    return set(np.unique(read_examples(settings).columns.get("client", [])).tolist()) - {""}


class ArraysInFile(Mapping[str, NDArray[Any]]):
    """The arrays of an `.npz` file, each read when it is asked for, and never unpickled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as archive:
            self._names = [member.removesuffix(".npy") for member in archive.namelist()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            cause = f"has no array '{name}', only {self._names}; save it with"
            raise source_error(f"{cause} numpy.savez(path, {name}=..., ...)", self._path)
        with self._opened(name) as archive:
            if archive.getinfo(f"{name}.npy").file_size > MAX_BYTES:
                raise source_error(f"'{name}' is over the limit of {MAX_BYTES:,} bytes", self._path)
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)

    @contextmanager
    def _opened(self, name: str = "") -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except (OSError, KeyError, MemoryError, SyntaxError, TokenError, *ZIP_ERRORS) as error:
            cause = f"not a readable .npz: {error}"
            if "allow_pickle" in str(error):
                cause = f"'{name}' holds Python objects, which are never unpickled; convert it "
                cause += f"first, with numpy.array({name}.tolist())"
            raise source_error(cause, self._path) from None


def _roles(names: list[str], settings: Data, *, has_label: bool = True) -> dict[str, str]:
    """Return the name that each of the label and the optional columns has among these."""
    names = [name for name in names if name not in settings.ignore_columns]
    roles, wanted = {}, dict(_OPTIONAL)
    if has_label and settings.label_column:
        roles["label"] = column_named(settings.label_column, names, "data.label_column")
    elif has_label:
        wanted = {"label": list(LABEL_NAMES), **wanted}
    if settings.id_column and settings.id_column.lower() in map(str.lower, names):
        roles["id"] = column_named(settings.id_column, names, "data.id_column")
    if settings.features == "auto" and "client" not in map(str.lower, names):
        wanted["client"] = [name.lower() for name in names if _CLIENT_ID.fullmatch(name)]
    for role, spellings in wanted.items():
        found = [name for name in names if name.lower() in spellings and name not in roles.values()]
        found = [name for name in found if name == "labels"] or found
        if len(found) > 1:
            key = "data.label_column" if role == "label" else "data.ignore_columns"
            raise InputError(f"both {found[0]!r} and {found[1]!r} could be the {role}", key=key)
        roles |= {role: found[0]} if found else {}
    return roles


def _check_id_column(roles: dict[str, str], names: list[str], settings: Data) -> None:
    if settings.id_column and "id" not in roles:
        names = [name for name in names if name not in settings.ignore_columns]
        column_named(settings.id_column, names, "data.id_column")


def _read_columns(
    given: Any, settings: Data, title: str, *, has_label: bool
) -> tuple[Table, dict[str, str]]:
    """Read a table's features, and return the names of its other columns by their roles."""
    roles: dict[str, str] = {}
    indexes: list[str] = []

    def choose(header: list[str], stored_index: list[str]) -> tuple[list[str], list[str]]:
        # Beside a frame of features, a name may be that of one of the other arrays.
        known = set(map(str.lower, header))
        ignored = [name for name in settings.ignore_columns if has_label or name.lower() in known]
        left_out = [column_named(name, header, "data.ignore_columns") for name in ignored]
        names = [name for name in header if name not in ("", *left_out)]
        roles.update(_roles(names, settings, has_label=has_label))
        if has_label and "label" not in roles:
            cause = f"set data.label_column to the column of labels, among {header!r:.200}"
            raise InputError(cause, key="data.label_column")
        if has_label:
            _check_id_column(roles, names, settings)
        names = [name for name in names if name not in roles.values()]
        if settings.features == "auto":
            indexes.extend(name for name in names if name in stored_index or names_rows(name))
        elif not isinstance(given, Path):
            names = [name for name in names if name not in index_of_frame(given)]
        return [name for name in names if name not in indexes], [*roles.values()]

    table = read_table(given, choose, title)
    notes = list(table.notes)
    if used := [repr(name) for role, name in roles.items() if role != "label"]:
        notes.append(f"{title}: {', '.join(used)} obeyed, and not among the features")
    if indexes:
        notes.append(_row_numbers_note(title, indexes))
    return table._replace(notes=tuple(notes)), roles


def of_table(given: Any, settings: Data, title: str) -> Examples:
    table, roles = _read_columns(given, settings, title, has_label=True)
    columns = {role: table.others[name] for role, name in roles.items()}
    if isinstance(given, Path) and given.suffix.lower() != ".parquet":
        columns["label"] = _numbers_if_plain(columns["label"])

    def place(row: int, role: str) -> str:
        return f"{table.place(row)}, column {roles[role]!r}"

    names = table.names if len(set(table.names)) > 1 else table.names[:1]
    has_one_unit = all(name.lower().startswith("embedding") for name in names)
    columns = _checked(columns, place)
    return Examples(title, table.features, columns, place, names, table.notes, has_one_unit)


def _numbers_if_plain(cells: NDArray[np.str_]) -> NDArray[Any]:
    """Labels such as 3 and 3.0 are integers, and those such as 007 stay text."""
    texts, places = np.unique(cells, return_inverse=True)
    found = [re.fullmatch(r"(0|-?[1-9]\d{0,17})([.,]0+)?", text) for text in texts.tolist()]
    return np.array([int(at[1]) for at in found if at])[places] if all(found) else cells


def _of_object(given: Any, settings: Data, title: str, *, is_whole: bool = True) -> Examples:
    """Read data from Python. Two data sets are a train and a test set if they are the whole."""
    if is_frame(given):
        return of_table(given, settings, title)
    if isinstance(given, Mapping):
        return of_arrays({str(name): each for name, each in given.items()}, settings, title, title)
    if is_inputs_and_labels(given):
        labels = settings.label_column or "labels"
        examples = of_arrays({"inputs": given[0], labels: given[1]}, settings, title, title)
        return _without_the_label(examples, settings)
    if is_one_for_each_client(given) and not (is_whole and is_pair(given)):
        parts = {
            str(client): _of_object(each, settings, f"the data of client {client}")
            for client, each in enumerate(given)
        }
        return _joined(parts, "client")
    if is_pair(given):
        halves = {
            split: _of_object(each, settings, f"the {split} set", is_whole=False)
            for split, each in zip(("train", "test"), given, strict=True)
        }
        return _joined(halves | {"test": replace(halves["test"], random=())}, "split")
    if hasattr(given, "dtype") or not (hasattr(given, "__getitem__") or hasattr(given, "__iter__")):
        wanted = (
            "a dict of arrays with their labels, a data frame, a Dataset, or a train and test pair"
        )
        raise source_error(f"must be a name, a path, {wanted}, not a {type(given).__name__}")
    return _of_items(without_loader(given, title) if is_loader(given) else given, settings, title)


def _of_items(source: Any, settings: Data, title: str) -> Examples:
    columns, is_random = read_items(source, title)
    examples = of_arrays(columns, settings, title, title)
    if not (is_random and settings.redraws):
        return examples
    return replace(examples, random=(RandomRows(0, source, _name_of_inputs(columns)),))


def _joined(parts: dict[str, Examples], role: str) -> Examples:
    """Join some sets, whose keys become the column `role`."""
    first, *others = sets = list(parts.values())
    for other in others:
        if first.inputs.shape[1:] != other.inputs.shape[1:] or first.features != other.features:
            one, two = (each.features or list(each.inputs.shape[1:]) for each in (first, other))
            cause = f"{first.title} has the inputs {one!s:.99}, and {other.title} {two!s:.99}"
            raise source_error(cause)
    sizes = [len(each.inputs) for each in sets]
    starts = [0, *itertools.accumulate(sizes[:-1])]
    columns = {
        name: np.concatenate(
            [each.columns.get(name, np.full(len(each.inputs), "")) for each in sets]
        )
        for name in dict.fromkeys(name for each in sets for name in each.columns)
    }
    columns[role] = np.repeat(list(parts), sizes)

    def place(row: int, role: str) -> str:
        number = bisect.bisect(starts, row) - 1
        part = sets[number]
        return part.place(row - starts[number], role if role in part.columns else "label")

    random = tuple(
        rows._replace(first=start + rows.first)
        for start, each in zip(starts, sets, strict=True)
        for rows in each.random
    )
    inputs = np.concatenate([each.inputs for each in sets])
    return replace(first, inputs=inputs, columns=columns, place=place, random=random)


def _name_of_inputs(arrays: Mapping[str, Any]) -> str:
    lower = {name.lower(): name for name in arrays}
    return next((lower[each] for each in INPUT_NAMES if each in lower), "embeddings")


def inputs_as(
    kind: str, given: Any, where: str, name: str, side: int | None
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return the inputs as the `kind` that `data.inputs` names, and any notes."""
    if kind == "images":
        return as_images(given, where, name, side)
    return (as_tensors if kind == "tensors" else as_vectors)(given, where, name), ()


def of_arrays(arrays: Mapping[str, Any], settings: Data, title: str, where: str) -> Examples:
    name = _name_of_inputs(arrays)
    roles = {"label": "labels"} | _roles([each for each in arrays if each != name], settings)
    for wanted in (name, roles["label"]):
        if wanted in settings.ignore_columns:
            raise InputError(f"{wanted!r} is needed from {title}", key="data.ignore_columns")
        if wanted not in list(arrays) and not isinstance(arrays, ArraysInFile):
            raise source_error(f"{title} needs the key {wanted!r}, and has {list(arrays)!r:.200}")
    given, features, found = arrays[name], None, dict[str, Any]()
    inputs: NDArray[Any]
    if not is_frame(given):
        inputs, notes = inputs_as(settings.kind_of_inputs, given, where, name, settings.image_size)
    elif settings.follows_frames_in_pairs:
        table, own = _read_columns(given, settings, f"{where}, {name!r}", has_label=False)
        features, inputs, found, _, notes = table
        roles = own | roles
    else:
        features, inputs, *_, notes = read_table(given, every_column, f"{where}, {name!r}")
    _check_id_column(roles, [*arrays, *(features or ())], settings)
    if "feature_names" in list(arrays) and np.shape(arrays["feature_names"]) == inputs.shape[1:]:
        features = features or list(map(str, arrays["feature_names"]))
    columns = {
        role: as_column(found[key] if key in found else arrays[key], len(inputs), where, key)
        for role, key in roles.items()
    }
    used = name, "feature_names", *roles.values(), *settings.ignore_columns
    if unread := [repr(key) for key in arrays if key not in used]:
        notes += (f"{title}: ignored the arrays {', '.join(unread)[:200]}",)

    def place(row: int, role: str) -> str:
        return f"{where}: row {row} of {roles[role]!r}"

    has_one_unit = name.lower() == "embeddings" or str(getattr(given, "dtype", "")).endswith(
        "uint8"
    )
    return Examples(title, inputs, _checked(columns, place), place, features, notes, has_one_unit)


def as_column(given: Any, rows: int, where: str, name: str) -> NDArray[Any]:
    if isinstance(given, list | tuple):
        given = np.array(
            [at.item() if getattr(at, "shape", 0) in ((), (1,)) else at for at in given], object
        )
    if (column := as_array(given, where)).shape not in ((rows,), (rows, 1)):
        raise source_error(
            f"'{name}' has shape {list(column.shape)}, but there are {rows} rows", where
        )
    return column.ravel()


def _checked(
    columns: dict[str, NDArray[Any]], place: Callable[[int, str], str]
) -> dict[str, NDArray[Any]]:
    checked = {role: _texts(column) for role, column in columns.items() if role != "label"}
    return {"label": as_labels(columns["label"], lambda row: place(row, "label")), **checked}


def as_labels(column: NDArray[Any], place: Callable[[int], str]) -> NDArray[Any]:
    """Return integers if every label is a whole number, and otherwise text."""
    if column.dtype.kind in "iub":
        return column.astype(np.int64) if column.dtype.kind == "b" else column
    texts = _texts(column)
    is_text = np.full(len(column), column.dtype.kind in "SU")
    if column.dtype.kind == "O":
        is_text = np.array([isinstance(each, str | bytes) for each in column])
    is_whole = np.strings.isdecimal(np.strings.lstrip(texts, "-")) & (
        np.strings.str_len(texts) < 19
    )
    if (is_bad := (texts == "") | ~(is_text | is_whole)).any():
        row = int(is_bad.argmax())
        found = texts[row].item() or "missing"
        raise source_error(f"{place(row)} is {found}; labels must be whole numbers or text")
    return texts if is_text.any() else texts.astype(np.int64)


def _texts(column: NDArray[Any]) -> NDArray[np.str_]:
    if column.dtype.kind == "O":
        return np.array(list(map(_text, column)))
    values, places = np.unique(column, return_inverse=True)
    return np.array(list(map(_text, values)))[places]


def _text(value: Any) -> str:
    """A missing value turns a column of integers into floats, so 3.0 is written as 3."""
    if is_missing(value):
        return ""
    if isinstance(value, np.timedelta64 | timedelta):
        return f"{np.timedelta64(value) // np.timedelta64(1, 'us')}us"
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif hasattr(value, "detach"):
        value = value.item()
    is_whole = (
        isinstance(value, Real | np.bool_) and abs(float(value)) < 2**53 and float(value) % 1 == 0
    )
    return str(int(value)) if is_whole else composed(str(value))
