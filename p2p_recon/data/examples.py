"""A user's own examples, a row each: in memory, in an `.npz` file or in a table.

Every such source becomes `Examples`, whose optional columns say how to split the rows, who holds
them, which domain they are of, and when they are seen.
"""

import io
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
from PIL import Image

from p2p_recon.core.arrays import Floats, Ids, Images, Integers
from p2p_recon.core.errors import InputError
from p2p_recon.core.streams import digest
from p2p_recon.core.workload import (
    Dataset,
    ObservationLog,
    classes_of_path,
    content_ids,
    last_of_each_class,
    last_share_of_each,
)
from p2p_recon.data.archives import ZIP_ERRORS, composed, source_error
from p2p_recon.data.photos.decoding import as_picture, middle_square
from p2p_recon.data.photos.listing import SPLIT_OF, tested_split
from p2p_recon.data.photos.source import SIDE
from p2p_recon.data.photos.table import parse_times
from p2p_recon.data.tables import (
    as_array,
    as_float32,
    check_finite,
    column_named,
    is_missing,
    read_table,
)
from p2p_recon.scenario.data import (
    CONV4_STRIDE,
    INPUT_NAMES,
    LABEL_NAMES,
    PYTHON,
    Data,
    InMemory,
    column_names,
    is_frame,
    is_inputs_and_labels,
    is_pair,
)
from p2p_recon.scenario.fields import as_list

MAX_BYTES = 4_000_000_000
MAX_STORED_BYTES = 200_000_000
"""A run folder keeps a copy of data from Python up to this size."""
_ROWS_AT_ONCE = 8192
_OPTIONAL = {
    "split": ["split"],
    "client": ["client"],
    "domain": ["domain", "domains"],
    "time": ["time"],
}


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

    def as_npz(self, settings: Data) -> bytes | None:
        """Return a file that gives the same run with these settings, unless it is too large."""
        arrays = {"embeddings" if self.inputs.ndim == 2 else "images": self.inputs} | self.columns
        arrays[settings.label_column or "labels"] = arrays.pop("label")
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
        key = settings.label_column, settings.ignore_columns, settings.image_size, settings.inputs
        if key not in source.converted:
            examples = _of_object(source.given, settings, f"the {source[len(PYTHON) :]}")
            source.converted[key] = replace(examples, title="data from Python")
        return cast(Examples, source.converted[key])
    if source.startswith(PYTHON):
        cause = f"was a {source[len(PYTHON) :]} in Python, which this folder has no copy of"
        raise source_error(f"{cause}; give the same data again, as data.source")
    if source.lower().endswith(".npz"):
        return of_arrays(ArraysInFile(Path(source)), settings, Path(source).name, source)
    return of_table(Path(source), settings, Path(source).name)


def clients_in(settings: Data) -> set[str]:
    """Return the clients that the data names. Only a table that has any is read for this."""
    if not isinstance(settings.source, InMemory):
        names = [at for at in column_names(settings.source) if at not in settings.ignore_columns]
        if "client" not in map(str.lower, names):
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


def _roles(names: list[str], settings: Data) -> dict[str, str]:
    """Return the name that each of the label and the optional columns has among these."""
    names, label = [at for at in names if at not in settings.ignore_columns], settings.label_column
    roles = {"label": column_named(label, names, "data.label_column")} if label else {}
    for role, spellings in {"label": [] if label else LABEL_NAMES, **_OPTIONAL}.items():
        found = [at for at in names if at.lower() in spellings and at not in roles.values()]
        found = [at for at in found if at == "labels"] or found
        if len(found) > 1:
            key = "data.label_column" if role == "label" else "data.ignore_columns"
            raise InputError(f"both {found[0]!r} and {found[1]!r} could be the {role}", key=key)
        roles |= {role: found[0]} if found else {}
    return roles


def of_table(given: Any, settings: Data, title: str) -> Examples:
    roles: dict[str, str] = {}

    def choose(header: list[str]) -> tuple[list[str], list[str]]:
        left_out = [
            column_named(at, header, "data.ignore_columns") for at in settings.ignore_columns
        ]
        roles.update(_roles([name for name in header if name not in left_out], settings))
        if "label" not in roles:
            cause = f"say which column holds the labels; the header is {header!r:.200}"
            raise InputError(cause, key="data.label_column")
        return [at for at in header if at not in ("", *left_out, *roles.values())], [
            *roles.values()
        ]

    table = read_table(given, choose, title)
    columns = {role: table.others[name] for role, name in roles.items()}
    if isinstance(given, Path) and given.suffix.lower() != ".parquet":
        columns["label"] = _numbers_if_plain(columns["label"])
    used = [repr(name) for role, name in roles.items() if role != "label"]
    notes = (f"{title}: {', '.join(used)} obeyed, and not among the features",) * bool(used)

    def place(row: int, role: str) -> str:
        return f"{table.place(row)}, column {roles[role]!r}"

    names = table.names if len(set(table.names)) > 1 else table.names[:1]
    return Examples(
        title, table.features, _checked(columns, place), place, names, table.notes + notes
    )


def _numbers_if_plain(cells: NDArray[np.str_]) -> NDArray[Any]:
    """Labels such as 3 and 3.0 are integers, and those such as 007 stay text."""
    texts, places = np.unique(cells, return_inverse=True)
    found = [re.fullmatch(r"(0|-?[1-9]\d{0,17})([.,]0+)?", text) for text in texts.tolist()]
    return np.array([int(at[1]) for at in found if at])[places] if all(found) else cells


def _of_object(given: Any, settings: Data, title: str) -> Examples:
    if is_frame(given):
        return of_table(given, settings, title)
    if isinstance(given, Mapping):
        return of_arrays({str(name): each for name, each in given.items()}, settings, title, title)
    if is_inputs_and_labels(given):
        return of_arrays({"inputs": given[0], "labels": given[1]}, settings, title, title)
    if is_pair(given):
        halves = [
            _of_object(each, settings, f"the {name} set")
            for each, name in zip(given, ("train", "test"), strict=True)
        ]
        return _joined(*halves)
    if hasattr(given, "dtype") or not (hasattr(given, "__getitem__") or hasattr(given, "__iter__")):
        wanted = (
            "a dict of arrays with their labels, a data frame, a Dataset, or a train and test pair"
        )
        raise source_error(f"must be a name, a path, {wanted}, not a {type(given).__name__}")
    items = [given[row] for row in range(len(given))] if hasattr(given, "__len__") else list(given)
    if not items or not all(isinstance(item, Mapping) or len(as_list(item)) == 2 for item in items):
        raise source_error(f"{title} must give pairs of an input and a label, or dicts")
    names = items[0] if isinstance(items[0], Mapping) else {"inputs": 0, "labels": 1}
    arrays = {
        name: [item[name if names is items[0] else at] for item in items]
        for name, at in names.items()
    }
    return of_arrays(arrays, settings, title, title)


def _joined(train: Examples, test: Examples) -> Examples:
    if train.inputs.shape[1:] != test.inputs.shape[1:] or train.features != test.features:
        shapes = (each.features or list(each.inputs.shape[1:]) for each in (train, test))
        raise source_error(
            "the train set has the inputs {!s:.99}, and the test set {!s:.99}".format(*shapes)
        )
    sizes, columns = [len(train.inputs), len(test.inputs)], {}
    for role in {**train.columns, **test.columns}:
        parts = (at.columns.get(role, np.full(len(at.inputs), "")) for at in (train, test))
        columns[role] = np.concatenate(list(parts))
    columns["split"] = np.repeat(["train", "test"], sizes)

    def place(row: int, role: str) -> str:
        half, row = (train, row) if row < sizes[0] else (test, row - sizes[0])
        return half.place(row, role if role in half.columns else "label")

    inputs = np.concatenate([train.inputs, test.inputs])
    return Examples("the train and test sets", inputs, columns, place, train.features, train.notes)


def of_arrays(arrays: Mapping[str, Any], settings: Data, title: str, where: str) -> Examples:
    lower = {name.lower(): name for name in arrays}
    name = next((lower[each] for each in INPUT_NAMES if each in lower), "embeddings")
    roles = {"label": "labels"} | _roles([each for each in arrays if each != name], settings)
    for wanted in (name, roles["label"]):
        if wanted in settings.ignore_columns:
            raise InputError(f"{wanted!r} is needed from {title}", key="data.ignore_columns")
        if wanted not in list(arrays) and not isinstance(arrays, ArraysInFile):
            raise source_error(f"{title} needs the key {wanted!r}, and has {list(arrays)!r:.200}")
    given, features = arrays[name], None
    inputs: NDArray[Any]
    if is_frame(given):
        features, inputs, *_ = read_table(given, lambda header: (header, []), f"{where}, {name!r}")
    else:
        inputs = (
            _vectors(given, where, name)
            if settings.has_embeddings
            else _images(given, settings, where, name)
        )
    if "feature_names" in list(arrays) and np.shape(arrays["feature_names"]) == inputs.shape[1:]:
        features = features or list(map(str, arrays["feature_names"]))
    columns = {role: as_column(arrays[at], len(inputs), where, at) for role, at in roles.items()}
    unread = [
        at
        for at in arrays
        if at not in (name, "feature_names", *roles.values(), *settings.ignore_columns)
    ]
    notes = (f"{title}: ignored the arrays {', '.join(map(repr, unread))[:200]}",) * bool(unread)

    def place(row: int, role: str) -> str:
        return f"{where}: row {row} of {roles[role]!r}"

    return Examples(title, inputs, _checked(columns, place), place, features, notes)


def _vectors(given: Any, where: str, name: str) -> Floats:
    array = as_array(given, f"{where}, {name!r}")
    if (
        array.ndim < 2
        or not array.size
        or array.dtype.kind not in "biuf"
        or (array.ndim > 2 and name == "embeddings")
    ):
        cause = f"{name!r} must be numbers of shape [n, d], not {array.dtype} {list(array.shape)}"
        raise source_error(cause, where)
    vectors = as_float32(array.reshape(len(array), -1))
    check_finite(vectors, lambda row, column: f"{where}: row {row} of {name!r}, column {column},")
    return vectors


def _images(given: Any, settings: Data, where: str, name: str) -> Images:
    """Return square images of one size: their own if they share one, unless a size is set."""
    images = []
    for row, each in enumerate(given):
        image = (
            np.asarray(each if each.mode == "L" else each.convert("RGB"))
            if isinstance(each, Image.Image)
            else as_array(each, where)
        )
        image = image[None] if image.ndim == 2 else image
        is_last = image.ndim == 3 and (
            (isinstance(each, Image.Image) and each.mode != "L") or len(image) not in (1, 3)
        )
        image = image.transpose(2, 0, 1) if is_last else image
        if image.ndim != 3 or len(image) not in (1, 3) or image.dtype.kind not in "biuf":
            cause = f"must be an image with 1 or 3 channels, not {image.dtype} {list(image.shape)}"
            raise source_error(f"{where}: row {row} of {name!r} {cause}")
        images.append(image)
    if not images:
        raise source_error(f"{name!r} is empty", where)
    scale = 255 if all(at.dtype != np.uint8 and at.max() <= 1 for at in images) else 1
    shapes = {image.shape for image in images}
    (_, height, width), channels = images[0].shape, max(shape[0] for shape in shapes)
    own_side = (
        max(min(height, width), CONV4_STRIDE) if len({at[1:] for at in shapes}) == 1 else SIDE
    )
    squares = np.empty(
        (len(images), channels, side := settings.image_size or own_side, side), np.uint8
    )
    for row, image in enumerate(images):
        if not 0 <= image.min() <= image.max() <= 255:
            cause = "has pixels outside 0 to 1 and 0 to 255; leave out any normalisation, or set"
            raise source_error(f"{where}: row {row} of {name!r} {cause} data.inputs: vectors")
        pixels = image if image.dtype == np.uint8 else np.rint(image * scale).astype(np.uint8)
        is_fit = pixels.shape[1:] == (side, side)
        squares[row] = pixels if is_fit else middle_square(as_picture(pixels), side)[:channels]
    return squares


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


def dataset_of(examples: Examples, settings: Data) -> Dataset:
    names, labels = classes_of_path(examples.columns["label"], settings)
    notes, is_test = list(examples.notes), given_split(examples, labels)
    if "domain" in examples.columns:
        notes.append(f"{examples.title} has domains, which only data.domains: all would use")
    if not (has_own_split := is_test is not None):
        is_test = _last_rows(labels, names, examples, settings)
    assert is_test is not None
    return Dataset(
        title=examples.title,
        inputs=examples.inputs,
        ids=ids_of(examples.inputs),
        names=np.arange(len(labels)),
        labels=labels,
        is_test=is_test,
        class_names=names,
        field_classes=len(names) - settings.base_classes,
        observation_log=observation_log(examples, is_test if has_own_split else None),
        notes=tuple(
            notes
            + _held_back_notes(examples, labels >= len(names) - settings.base_classes, is_test)
        ),
        has_own_split=has_own_split,
        feature_names=examples.features,
    )


def ids_of(inputs: NDArray[Any]) -> Ids:
    """Hash each row. Adding 0 turns −0 into 0, so that equal rows get equal ids."""
    starts = range(0, len(inputs), _ROWS_AT_ONCE)
    return np.concatenate([content_ids(inputs[at : at + _ROWS_AT_ONCE] + 0) for at in starts])


def _last_rows(
    labels: Integers, names: NDArray[Any], examples: Examples, settings: Data
) -> NDArray[np.bool_]:
    if settings.test_share is not None:
        return last_share_of_each(labels, settings.test_share)
    if (sizes := np.bincount(labels)).min() <= settings.test_per_class:
        raise InputError(
            f"{settings.test_per_class} leaves nothing to learn class "
            f"{names[sizes.argmin()].item()!r} from: it has {sizes.min()} rows in {examples.title}",
            key="data.test_per_class",
        )
    return last_of_each_class(labels, settings.test_per_class)


def given_split(examples: Examples, labels: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Return which rows are for testing, if the examples say. Every class needs some."""
    if (column := examples.columns.get("split")) is None:
        return None
    texts, firsts, places = np.unique(column, return_index=True, return_inverse=True)
    splits = [SPLIT_OF.get(text.lower()) for text in texts.tolist()]
    if None in splits:
        row = int(firsts[splits.index(None)])
        raise source_error(
            f"{examples.place(row, 'split')} must be train, val or test, not {column[row].item()!r}"
        )
    is_test: NDArray[np.bool_] = (np.array(splits) == tested_split(set(splits)))[places]
    for use, is_used in (("test", is_test), ("training", ~is_test)):
        if (is_lacking := ~np.isin(labels, labels[is_used])).any():
            row = int(is_lacking.argmax())
            name = examples.columns["label"][row].item()
            cause = f"the class {name!r} begins here, and has no {use} example"
            raise source_error(
                f"{examples.place(row, 'split')}: {cause}; give it one, or leave it out"
            )
    return is_test


def observation_log(examples: Examples, is_test: NDArray[np.bool_] | None) -> ObservationLog | None:
    """Every row that isn't known to be for testing must have each of these columns that exists."""
    rows = np.arange(len(examples.inputs)) if is_test is None else np.flatnonzero(~is_test)
    given = {
        role: examples.columns[role][rows]
        for role in ("client", "time")
        if role in examples.columns
    }
    for role, column in given.items():
        if (is_empty := column == "").any():
            cause = "is empty, which only a row whose split is test may be"
            raise source_error(f"{examples.place(int(rows[is_empty.argmax()]), role)} {cause}")
    times_us = None
    if "time" in given:
        texts, firsts, places = np.unique(given["time"], return_index=True, return_inverse=True)
        where = (examples.place(row, "time") for row in rows[firsts].tolist())
        times_us = np.array(parse_times(texts.tolist(), where), np.int64)[places]
    return ObservationLog(rows, given.get("client"), times_us) if given else None


def _held_back_notes(
    examples: Examples, is_base: NDArray[np.bool_], is_test: NDArray[np.bool_]
) -> list[str]:
    if not examples.columns.keys() & {"client", "time"}:
        return []
    tested, known = is_test.sum() * ("split" not in examples.columns), (is_base & ~is_test).sum()
    notes = [
        f"{tested:,} rows are kept for testing, and no client sees them; a split would say which"
    ]
    return notes * bool(tested) + [
        f"{known:,} rows are of base classes, and no client sees them"
    ] * bool(known)
